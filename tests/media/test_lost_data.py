"""Zeroed sectors and other losses that FFmpeg passes over in silence."""

import contextlib
import functools
import re
import zlib

import av
import numpy as np
import pytest

import sureframe

import numbered
from truth import DEGRADED, GOOD, REPO, numbers, rgb, sequential

FAILING = REPO.parent / "shared" / "failing"
SECTOR = bytes(4096)
NOISE = np.random.default_rng(0).integers(0, 100, (200, 300, 3), np.uint8)


@functools.cache
def noisy(container, codec, frames=12, size=(144, 256), gop=4, **muxing):
    """A clip whose packets are large, since noise doesn't compress."""

    def picture(number):
        return numbered.draw(number, size=size) // 2 + np.roll(NOISE, 91 * number**2)[: size[0], : size[1]]

    options = {"libvpx": {"crf": "4", "b": "9M", "qmax": "8"}, "libsvtav1": {"crf": "8"}}.get(
        codec, {"crf": "14"}
    )
    options = options if codec.startswith("lib") else None
    return numbered.encode(
        container, codec, frames, size=size, gop=gop, picture=picture, options=options, muxing=muxing
    )


def everything(data, **options):
    return sureframe.sample(
        data,
        lambda info: info.num_frames,
        layout="THWC",
        isolate=False,
        index_cache=False,
        backends="pyav",
        **options,
    )


@functools.cache
def checksums(data):
    return {zlib.crc32(rgb(frame).tobytes()) for frame in sequential(data)}


def unmasked_but_changed(clip, sound):
    known = checksums(sound)
    return [
        n
        for n in clip.mask.nonzero().flatten().tolist()
        if zlib.crc32(clip.frames[n].numpy().tobytes()) not in known
    ]


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx", "libvpx-vp9", "libsvtav1"])
def test_a_zeroed_sector_inside_a_packet_leaves_no_changed_frame_unmasked(codec):
    sound, rng = noisy("matroska", codec, 8), np.random.default_rng(0)
    spans = [(at, size) for at, size in numbered.packet_spans(sound) if size > 5000]
    for trial, (at, size) in enumerate(spans[-4:]):
        offset = int(rng.integers(300, size - 4096)) if trial else size - 4096
        clip = everything(numbered.overwrite(sound, at + offset, SECTOR))
        assert (len(clip.frames), clip.info.damage, unmasked_but_changed(clip, sound)) == (8, "damaged", [])
    assert spans


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_zeros_that_pad_whole_pictures_are_not_damage(codec):
    def pad(packet, _):
        data = bytes(packet)
        if codec != "libvpx-vp9" and int.from_bytes(data[:4]) + 4 == len(data):
            data = (len(data) - 4 + 600).to_bytes(4) + data[4:]
        elif codec != "libvpx-vp9" or data[-1] >> 5 == 6:
            return None
        padded = type(packet)(data + bytes(600))
        padded.pts, padded.dts, padded.time_base = packet.pts, packet.dts, packet.time_base
        padded.is_keyframe, padded.duration = packet.is_keyframe, packet.duration
        return padded

    clip = everything(numbered.remux(numbered.encode("mp4", codec, 12), "mp4", pad))
    assert (numbers(clip.frames), clip.warnings) == (list(range(12)), ())


@pytest.mark.parametrize(
    ("container", "codec", "muxing"),
    [
        ("matroska", "libx265", {}),
        ("webm", "libvpx-vp9", {"live": "1"}),
        ("avi", "mpeg4", {}),
        ("avi", "libx264", {}),
        ("mpegts", "libx264", {}),
        ("flv", "libx264", {}),
        ("ogg", "libvpx", {"page_duration": "100000"}),
        ("asf", "wmv2", {}),
        ("asf", "mpeg4", {}),
        ("mxf", "mpeg2video", {}),
        ("vob", "mpeg2video", {}),
        ("vcd", "mpeg1video", {}),
        ("rm", "rv20", {}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    ],
)
def test_a_zeroed_sector_anywhere_loses_no_frame_without_a_warning(container, codec, muxing):
    sound = noisy(container, codec, 24, (48, 64), 6, **muxing)
    assert (len(everything(sound).frames), everything(sound).warnings) == (24, ())
    losses = 0
    for at in np.linspace(0, len(sound) - 300, 10, dtype=int).tolist():
        try:
            clip = everything(numbered.overwrite(sound, at, SECTOR)[: len(sound)])
        except sureframe.VideoError:
            continue
        losses += len(clip.frames) < 24
        assert clip.warnings or len(clip.frames) == 24, at
        assert unmasked_but_changed(clip, sound) == [], at
    assert losses


@pytest.mark.parametrize(
    ("container", "codec"),
    [("asf", "wmv2"), ("mxf", "mpeg2video"), ("ogg", "libvpx"), ("rm", "rv20"), ("yuv4mpegpipe", "rawvideo")],
)
def test_junk_or_missing_bytes_lose_no_frame_without_a_warning(container, codec):
    whole = noisy(container, codec, 24, (48, 64), 6)
    junk = np.random.default_rng(0).bytes(4096)
    losses = 0
    for at in (len(whole) // 3, len(whole) // 2, 5 * len(whole) // 6):
        for data in (numbered.overwrite(whole, at, junk), whole[:at] + whole[at + 4096 :], whole[:at]):
            with contextlib.suppress(sureframe.VideoError):
                info = sureframe.probe(data, isolate=False, index_cache=False)
                losses += info.num_frames < 24
                assert info.damage or info.num_frames == 24, at
    assert losses


@pytest.mark.parametrize(
    ("container", "codec", "muxing"),
    [
        ("asf", "wmv2", {"packet_size": "100"}),
        ("mxf_opatom", "mpeg2video", {}),
        ("svcd", "mpeg2video", {}),
        ("dvd", "mpeg2video", {}),
        ("yuv4mpegpipe", "rawvideo", {}),
    ],
)
def test_other_layouts_of_those_containers_are_not_blamed(container, codec, muxing):
    clip = everything(noisy(container, codec, 24, (48, 64), 6, **muxing), on_damage="reject")
    assert (len(clip.frames), clip.warnings) == (24, ())


@pytest.mark.parametrize(
    ("container", "codec"), [("asf", "wmv2"), ("vob", "mpeg2video"), ("ogg", "libvpx"), ("nut", "mpeg4")]
)
def test_a_pause_in_the_timestamps_is_no_loss(container, codec):
    times = [40 * number + 2000 * (number > 5) for number in range(12)]

    def paused(packet, ordinal):
        shift = round((times[ordinal] / 1000 - ordinal / 25) / packet.time_base)
        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift

    clip = everything(numbered.remux(numbered.encode(container, codec, 12), container, paused))
    assert (numbers(clip.frames), clip.warnings) == (list(range(12)), ())


@pytest.mark.parametrize(("container", "codec"), [("nut", "mpeg4"), ("ivf", "libvpx")])
@pytest.mark.parametrize("junk", [SECTOR, b"\xff" * 4096], ids=["zeros", "ones"])
def test_frames_that_a_broken_header_hides_are_a_loss(container, codec, junk):
    whole = noisy(container, codec, 24, (48, 64), 6)
    assert everything(whole).warnings == ()
    for at in (len(whole) // 3, len(whole) // 2):
        info = sureframe.probe(numbered.overwrite(whole, at, junk), isolate=False, index_cache=False)
        assert info.num_frames < 24
        assert info.damage


def test_a_y4m_file_that_is_cut_off_keeps_its_last_whole_frame():
    clip = everything(numbered.encode("yuv4mpegpipe", "rawvideo", 12)[:-100])
    assert (numbers(clip.frames), clip.info.damage) == (list(range(11)), "truncated")
    assert clip.mask.all()


def test_an_ogg_page_that_is_gone_is_a_loss_unless_a_live_capture_starts_after_it():
    whole = noisy("ogg", "libvpx", 24, (48, 64), 6, page_duration="1")
    pages = [b"OggS" + page for page in whole.split(b"OggS")[1:]]
    clip = everything(b"".join(pages[:12] + pages[13:]))
    assert len(clip.frames) < 24
    assert (clip.info.damage, unmasked_but_changed(clip, whole)) == ("damaged", [])
    # The first two pages are headers, and the first six frames are a GOP.
    capture = everything(b"".join(pages[:2] + pages[8:]))
    assert (len(capture.frames), capture.warnings) == (18, ())


@pytest.mark.parametrize("count", [16, 32, 21])
def test_transport_packets_that_are_gone_are_noticed_by_their_counters_or_timestamps(count):
    sound = noisy("mpegts", "libx264", 24, (48, 64), 6)
    clip = everything(sound[: 188 * 90] + sound[188 * (90 + count) :])
    assert (clip.info.damage, unmasked_but_changed(clip, sound)) == ("damaged", [])


def test_a_fragment_whose_samples_point_past_the_end_is_a_loss():
    sound = (GOOD / "h264_fragmented.mp4").read_bytes()
    assert everything(numbered.overwrite(sound, sound.index(b"trun", len(sound) // 2) + 12, b"\4")).warnings


def test_a_segment_that_a_download_left_out_is_a_loss():
    whole = noisy(
        "mp4", "libx264", 24, (48, 64), 6, movflags="frag_keyframe+empty_moov+default_base_moof+skip_trailer"
    )
    starts = [found.start() - 4 for found in re.finditer(b"moof", whole)]
    clip = everything(whole[: starts[2]] + whole[starts[3] :])
    assert (len(clip.frames), clip.info.damage) == (18, "damaged")
    # A download may also start at any segment.
    later = everything(whole[: starts[0]] + whole[starts[1] :])
    assert (len(later.frames), later.warnings) == (18, ())


def test_a_header_that_is_merely_wrong_is_no_damage():
    sound = (GOOD / "mpeg4.avi").read_bytes()
    clip = everything(numbered.overwrite(sound, sound.index(b"strh") + 40, (99).to_bytes(4, "little")))
    assert (clip.info.header_num_frames, len(clip.frames), clip.warnings) == (99, 24, ())


@pytest.mark.parametrize("container", ["hevc", "mpegts"])
def test_hevc_that_is_cut_inside_its_last_picture_has_that_picture_masked(container):
    sound = noisy(container, "libx265", 6)
    assert everything(sound).warnings == ()
    for cut in (188 * 2, 188 * 9):
        clip = everything(sound[:-cut])
        assert (clip.info.damage, unmasked_but_changed(clip, sound)) == ("truncated", [])


def test_padding_between_the_packs_of_a_program_stream_is_no_loss():
    """Each has a jump in its timestamps too, which is the reason to look."""
    first = numbered.encode("vcd", "mpeg1video", 10, muxing={"packetsize": "2324"})
    second = numbered.encode("vcd", "mpeg1video", 10, first=10, muxing={"packetsize": "2324"})
    joined = first + b"\0\0\1\xb9" + bytes(1000) + second
    packs = first + bytes(2 * 2324) + second
    sector_header = b"\0" + b"\xff" * 10 + bytes(13)
    on_disc = b"".join(sector_header + packs[at : at + 2324] + bytes(4) for at in range(0, len(packs), 2324))
    for data in (joined, packs, on_disc):
        clip = everything(data)
        assert (numbers(clip.frames), clip.warnings) == (list(range(20)), ())


def test_a_cut_that_spoils_only_the_motion_of_the_last_hevc_picture_is_noticed():
    def picture(number):
        return np.roll(NOISE.repeat(4, 0).repeat(4, 1)[:96, :128], (3 * number, 5 * number), (0, 1))

    whole = numbered.encode("hevc", "libx265", 4, size=(96, 128), bframes=0, picture=picture, params="qp=45")
    last = len(whole) - whole.rindex(b"\0\0\1")
    for cut in range(2, last - 8):
        assert unmasked_but_changed(everything(whole[:-cut]), whole) == [], cut


def test_an_hevc_picture_that_lacks_its_last_slice_is_masked():
    with numbered.Output("hevc", None) as target:
        options = {"preset": "ultrafast", "x265-params": "log-level=none:slices=2:pools=2:frame-threads=1"}
        stream = target.container.add_stream("libx265", 25, options)
        stream.height, stream.width = numbered.SIZE
        for number in range(3):
            target.container.mux(stream.encode(av.VideoFrame.from_ndarray(numbered.draw(number), "rgb24")))
        target.container.mux(stream.encode(None))
    assert everything(target.data).warnings == ()
    clip = everything(target.data[: target.data.rindex(b"\0\0\1")])
    assert (clip.info.damage, unmasked_but_changed(clip, target.data)) == ("truncated", [])


def test_tolerance_never_moves_a_sound_frame_onto_a_damaged_one(tmp_path):
    path = DEGRADED / "damaged_frame.mp4"  # Frames 20 to 29 are damaged, and 20 is a keyframe.
    for request in ([19], [18, 19], [17, 19, 31], [9, 19, 39]):
        clip = sureframe.sample(path, request, tolerance=0.12, index_cache=tmp_path)
        assert (clip.mask.all(), numbers(clip.frames)) == (True, clip.indices.tolist())


def test_a_row_with_no_usable_frame_is_not_ok_and_blames_no_file():
    sources = [DEGRADED / "damaged_frame.mp4", GOOD / "h264.mp4"]
    with sureframe.Decoder() as decoder:
        batch = decoder.sample_batch(sources, [22, 25])
        assert (batch.ok.tolist(), batch.errors[0].reason, batch.frames[0].any()) == (
            [False, True],
            "damaged",
            False,
        )
        assert decoder.quarantine.entries() == []


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_an_encrypted_file_says_so(codec):
    keys = {"encryption_scheme": "cenc-aes-ctr", "encryption_key": "7" * 32, "encryption_kid": "a" * 32}
    with pytest.raises(sureframe.VideoError) as caught:
        sureframe.probe(numbered.encode("mp4", codec, 10, muxing=keys))
    assert caught.value.reason == "encrypted"


@pytest.mark.skipif(not FAILING.is_dir(), reason="the failing inputs are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("zeroed_sector.mp4", {"damaged_frames": 5}),
        ("zeroed_cluster.mkv", {"num_frames": 43, "truncated": True}),
        ("zeroed_start.avi", {"num_frames": 91, "damage": "damaged"}),
        ("zeroed_packets.ts", {"damaged_frames": 17}),
        ("flipped_fragment.mp4", {"num_frames": 60, "truncated": True}),
        ("cut_off.rm", {"truncated": True}),
        ("long_last_sample.mp4", {"duration": 2}),
        ("container_crop.mkv", {"width": 160, "height": 96}),
        ("container_crop_squeezed.mkv", {"width": 120, "height": 96}),
        ("ycgco_tag.mp4", {"num_frames": 100}),
        ("av1_tagged_dav1.mp4", {"num_frames": 25}),
        ("encrypted_refused.mp4", r"\[encrypted"),
        ("audio_only_ac4.ts", "no_video_stream"),
        ("animated.webp", "animated WebP"),
    ],
)
def test_files_from_other_writers(name, right):
    if isinstance(right, str):
        with pytest.raises(sureframe.VideoError, match=right):
            everything(FAILING / name)
    else:
        info = everything(FAILING / name).info
        assert {field: getattr(info, field) for field in right} == right


def test_several_vp9_pictures_that_lost_their_ends_are_all_masked():
    sound = data = noisy("mp4", "libvpx-vp9")
    for (at, size), lost in zip(numbered.packet_spans(sound)[1::4], (1000, 110), strict=False):
        data = numbered.overwrite(data, at + size - lost, bytes(lost))
    assert unmasked_but_changed(everything(data), sound) == []


def test_recordings_that_are_joined_with_a_pause_between_them_are_sound():
    parts = (
        numbered.encode("mpegts", frames=15, first=n, times=range(n * 200, n * 200 + 600, 40))
        for n in (0, 15)
    )
    clip = everything(b"".join(parts))
    assert (numbers(clip.frames), clip.warnings) == (list(range(30)), ())


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("flv", "libx264"),
        ("ogg", "libvpx"),
        ("matroska", "libx264"),
        ("asf", "wmv2"),
        ("mxf", "mpeg2video"),
        ("vob", "mpeg2video"),
        ("rm", "rv20"),
        ("yuv4mpegpipe", "rawvideo"),
        ("ivf", "libvpx"),
        ("nut", "mpeg4"),
    ],
)
def test_zeros_after_a_whole_file_are_no_loss(container, codec):
    assert everything(numbered.encode(container, codec, 12) + SECTOR).warnings == ()
