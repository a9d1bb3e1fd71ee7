"""The DALI backend, on real DALI's CPU operator."""

import io
import itertools
from contextlib import nullcontext
from dataclasses import replace

import av
import numpy as np
import pytest

import sureframe
from sureframe.backends import dali, testclip
from sureframe.backends.headers import HeaderRewriter
from sureframe.backends.nvdec import Nvdec
from sureframe.backends.remux import remux
from sureframe.media.decode.plan import plan
from sureframe.storage.heartbeat import Heartbeat

import kinds
import numbered
from truth import (
    BROKEN,
    DEGRADED,
    GOOD,
    difference,
    needs_dali,
    numbers,
    python,
    rgb,
    run,
    sequential,
    shown,
)

pytestmark = needs_dali
ON_DALI = [name for name in kinds.GOOD if name.startswith(("vp8", "vp9", "mjpeg")) and name != "vp8.ogv"]


@pytest.fixture(scope="module")
def first():
    options = {"size": (72, 128), "fit": "stretch", "index_cache": False}
    with sureframe.Decoder(backends=("dali-cpu", "pyav"), **options) as decoder:
        yield decoder


def opened(data):
    return testclip.open_bytes(data, Heartbeat())


def test_each_sample_falls_back_by_itself(first, events):
    sources = [GOOD / "vp9.webm", GOOD / "h264.mp4", GOOD / "vp9_no_cues.webm", BROKEN / "web_page.mp4"]
    batch = first.sample_batch(sources, 4)
    assert (batch.backends, batch.ok.tolist()) == (
        ["dali-cpu", "pyav", "dali-cpu", None],
        [True] * 3 + [False],
    )
    assert [(event["source"], event["used"]) for event in events("fallback")] == [(str(sources[1]), "pyav")]
    assert [event["reason"] for event in events("quarantined")] == ["not_video"]
    (attempt,) = first.sample(sources[1], 1).attempts
    assert (attempt.backend, attempt.reason, "h264" in attempt.message) == (
        "dali-cpu",
        "unsupported_codec",
        True,
    )


@pytest.mark.parametrize("name", ON_DALI)
def test_sound_files_stay_on_dali_and_come_out_right(first, name):
    count = first.probe(GOOD / name).num_frames
    for request in (list(range(count)), [0], [count - 1, 0, count // 2, 0], [count - 1]):
        clip = first.sample(GOOD / name, request)
        assert (clip.backend, clip.attempts) == ("dali-cpu", ())
        assert shown(clip.frames) == [(kinds.FIRST.get(name, 0) + n, kinds.clip_id(name)) for n in request]


@pytest.mark.parametrize("name", ["cut_off_vp9.mp4", "cut_off_vp9.webm"])
def test_a_truncated_file_never_shows_the_previous_videos_frames(first, name):
    for _ in range(5):
        first.sample(GOOD / "vp9.webm", 8)
        clip = first.sample(DEGRADED / name, 8)
        assert [attempt.reason for attempt in clip.attempts] == ["truncated"]
        assert shown(clip.frames[clip.mask]) == [
            (n, kinds.clip_id(name)) for n in clip.indices[clip.mask].tolist()
        ]


def test_clips_of_mixed_size_and_rate_never_leak_in_any_order(first):
    shapes = [((144, 256), 25, 30), ((160, 256), 60, 9), ((144, 256), 10, 1), ((240, 320), 30, 17)]
    videos = {
        clip: numbered.encode("webm", "libvpx-vp9", frames, clip=clip, size=size, rate=rate)
        for clip, (size, rate, frames) in enumerate(shapes)
    }
    for order in itertools.permutations(videos):
        batch = first.sample_batch([videos[clip] for clip in order], 5)
        assert batch.backends == ["dali-cpu"] * 4
        for clip, frames, indices in zip(order, batch.frames, batch.indices.tolist(), strict=True):
            assert shown(frames) == [(index, clip) for index in indices]


def test_an_error_inside_dali_costs_only_that_sample(first):
    video = (GOOD / "vp9.webm").read_bytes()
    at, size = numbered.packet_spans(video)[20]
    broken = numbered.overwrite(video, at + 10, b"\xff" * (size - 11))
    batch = first.sample_batch([video, broken, video], [5, 25, 35])
    assert batch.backends == ["dali-cpu", "pyav", "dali-cpu"]
    assert batch.mask.tolist() == [[True] * 3, [True, False, True], [True] * 3]
    assert numbers(batch.frames[batch.mask]) == batch.indices[batch.mask].tolist()


def test_loading_dali_does_not_count_against_the_timeout():
    with sureframe.Decoder(backends=("dali-cpu", "pyav"), timeout=1) as decoder:
        assert decoder.sample(GOOD / "vp9.webm", 2).attempts == ()


def test_a_file_that_no_listed_backend_takes_is_not_blamed(tmp_path):
    with sureframe.Decoder(backends=["dali-cpu"], quarantine=tmp_path, crop=8) as decoder:
        (error,) = decoder.sample_batch([GOOD / "h264.mp4"], 2).errors
        assert (type(error), error.reason) == (sureframe.BackendError, "unsupported_codec")
        assert decoder.quarantine.entries() == []


@pytest.mark.parametrize(
    "name", ["h264.mp4", "h264_edit_list.mp4", "h264_interlaced.ts", "hevc.mp4", "vp9.webm"]
)
def test_what_the_gpu_would_be_given_holds_just_the_run_and_numbers_it_rightly(name):
    video = opened((GOOD / name).read_bytes())
    for run_ in plan(video.index, [1, 2, 22, 23]):
        with video.packet_decoder() as packet_decoder:
            headers = HeaderRewriter(packet_decoder, video.index, full_range=False)
            remuxed = remux(packet_decoder, video.index, [run_], headers, allow_hidden=True)
        decoded = numbers([rgb(frame) for frame in sequential(remuxed.data)])
        first = kinds.FIRST.get(name, 0)
        assert [decoded[place] for place in remuxed.wanted] == [first + n for n in run_.frames]
        assert decoded[remuxed.repeat :] == [decoded[remuxed.keyframe]] == [min(decoded)]
        with av.open(io.BytesIO(remuxed.data)) as container:
            assert sum(packet.size > 0 for packet in container.demux()) == len(decoded) <= 11


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_dali_is_given_an_uncropped_stream_marked_as_full_range(codec):
    original = testclip.encoded(testclip.Traits(codec, is_bt709=True, is_unaligned=True))
    video = opened(original)
    with video.packet_decoder() as packet_decoder:
        headers = HeaderRewriter(packet_decoder, video.index, full_range=True)
        remuxed = remux(packet_decoder, video.index, plan(video.index, [10]), headers, allow_hidden=False)
    data = remuxed.data
    (place,) = remuxed.wanted
    frames = list(sequential(data))
    assert len(frames) < 12, "the B-frames that nothing needs are left out"
    assert (frames[place].height, frames[place].width) == (256, 320)
    assert frames[place].color_range == 2
    assert b"\x55\xb9\x81\x02" in data, "Matroska's Range element says full too"
    luma, expected = (
        frame.to_ndarray()[: frame.height] for frame in (frames[place], list(sequential(original))[10])
    )
    assert np.array_equal(luma[headers.region], expected)


@pytest.mark.parametrize("has_hidden_pictures", [False, True])
def test_a_stream_with_hidden_pictures_is_kept_from_the_gpu_operator(has_hidden_pictures):
    video = opened(testclip.encoded(testclip.Traits("vp9", has_hidden_pictures=has_hidden_pictures)))
    refusal = pytest.raises(sureframe.BackendError, match="hidden") if has_hidden_pictures else nullcontext()
    with video.packet_decoder() as packet_decoder, refusal:
        headers = HeaderRewriter(packet_decoder, video.index, full_range=True)
        remuxed = remux(packet_decoder, video.index, plan(video.index, [11]), headers, allow_hidden=False)
        assert [frame.color_range for frame in sequential(remuxed.data)] == [2] * 13


def test_a_run_too_large_to_hold_at_once_is_passed_on():
    index = opened(numbered.encode(frames=40, gop=40, size=(144, 256))).index
    dali.Dali("dali").check(index, range(40))
    with pytest.raises(sureframe.BackendError, match="at once"):
        dali.Dali("dali").check(replace(index, coded_size=(2160, 3840)), range(40))


@pytest.mark.parametrize("is_unaligned", [False, True])
@pytest.mark.parametrize("has_hidden_pictures", [False, True])
def test_the_bt709_test_clips_never_clip(first, is_unaligned, has_hidden_pictures):
    clip = testclip.encoded(testclip.Traits("vp9", False, True, is_unaligned, has_hidden_pictures))
    assert first.sample(clip, 24).attempts == ()


def require_near_the_cpu(picture, size, colorspace=1):
    video = numbered.encode("webm", "libvpx-vp9", 3, size=size, picture=picture, colorspace=colorspace)
    for options in ({}, {"size": 128}):
        clip, cpu = (sureframe.sample(video, 3, backends=[name], **options) for name in ("dali-cpu", "pyav"))
        assert difference(clip.frames, cpu.frames).mean() < 1


@pytest.mark.parametrize("colorspace", [1, 6, 9])
def test_each_colour_matrix_comes_out_within_a_level_of_the_cpus_frames(colorspace):
    rows, columns = np.mgrid[:360, :640]
    waves = np.stack(
        [128 + 90 * np.sin(rows / a + columns / b) for a, b in ((40, 90), (70, -50), (-30, 120))], -1
    )
    require_near_the_cpu(
        lambda number: np.roll(waves, 5 * number, 1).astype(np.uint8), (360, 640), colorspace
    )


@pytest.mark.parametrize(
    ("name", "by_dali", "by_nvdec"),
    [
        ("h264.mp4", None, None),
        ("h264_bt709_full_range.mp4", None, None),
        ("h264_open_gop.mp4", "untrusted_timestamps", None),
        ("hevc_hdr.mp4", "unsupported_color", None),
        ("av1.mp4", "unsupported_codec", None),
        ("mpeg4.avi", "unsupported_codec", "unsupported_codec"),
        ("mjpeg.avi", "unsupported_codec", "unsupported_codec"),
        ("h264_444.mp4", "unsupported_format", "unsupported_format"),
        ("h264_10_bit.mkv", "unsupported_format", "unsupported_format"),
        ("vp9_odd_size.webm", "unsupported_size", "unsupported_size"),
        ("h264_size_change.ts", "size_change", "size_change"),
        ("h264_b_frames.avi", "untrusted_timestamps", "untrusted_timestamps"),
    ],
)
def test_gpu_backends_pass_on_what_they_cant_do_exactly(name, by_dali, by_nvdec):
    index = opened((GOOD / name).read_bytes()).index

    def refusal(backend):
        try:
            backend.check(index, [5, index.info.num_frames - 1] + [15] * (index.info.num_frames > 15))
        except sureframe.BackendError as error:
            return error.reason

    assert (refusal(dali.Dali("dali")), refusal(Nvdec())) == (by_dali, by_nvdec)


@pytest.mark.parametrize("codec", testclip.CODECS)
def test_the_self_test_clip_has_b_frames_and_passes_dalis_checks(codec):
    index = opened(testclip.encoded(testclip.Traits(codec))).index
    assert (index.reorder_depth > 0) == (codec in ("h264", "hevc", "mpeg4", "mpeg2video"))
    assert len(plan(index, testclip.WANTED)) == (len(testclip.WANTED) if codec == "mjpeg" else 2)
    if codec in dali.GPU_CODECS:
        dali.Dali("dali").check(index, testclip.WANTED)


def test_a_forked_child_builds_its_own_pipeline_and_exits_cleanly():
    code = """
        import os, sureframe, torch
        from truth import GOOD, numbers
        torch.set_num_threads(1)
        decoder = sureframe.Decoder(backends=["dali-cpu"], isolate=False, size=(72, 128))
        assert numbers(decoder.sample(GOOD / "vp9.webm", [3]).frames) == [3]
        if not os.fork():
            sys.exit(numbers(decoder.sample(GOOD / "vp9.webm", [17]).frames)[0])
        print(os.waitstatus_to_exitcode(os.wait()[1]))

        options = {"backends": ["dali-cpu"], "isolate": False, "size": (72, 128)}
        dataset = sureframe.VideoDataset([GOOD / "vp9.webm"] * 2, [21], **options)
        for item in torch.utils.data.DataLoader(dataset, num_workers=2):
            print(*numbers(item["frames"][0]))
    """
    assert run(python(code)).stdout.split() == ["17", "21", "21"]


@pytest.mark.parametrize(
    ("colour", "stays"),
    [((0, 255, 0), False), ((255, 0, 255), False), ((255, 255, 255), True), ((0, 0, 0), True)],
)
def test_only_clipping_that_loses_colour_sends_a_sample_on(first, colour, stays):
    def picture(number):
        drawn = numbered.draw(number)
        drawn[72:] = colour
        return drawn

    video = numbered.encode("webm", "libvpx-vp9", 2, picture=picture, colorspace=1, full_range=stays)
    assert (first.sample(video, 2).backend == "dali-cpu") == stays
