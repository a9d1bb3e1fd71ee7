"""What ``prepare`` makes of HDR, fields and crops, what it reuses, and what it calls its outputs."""

import functools
import json

import av
import av.filter
import numpy as np
import pyarrow.parquet
import pytest
from commands import command

import sureframe

import kinds
import numbered
from servers import Server
from truth import GOOD, difference, rgb, sequential, shown, write, write_tar

HDR = GOOD / "hevc_hdr.mp4"
TINY = GOOD / "vp9_two_frames.webm"
BT709, BT2020, PQ_OR_HLG = 1, 9, (16, 18)


def prepare(source, out, **options):
    return sureframe.prepare(source, out, isolate=False, **options)


def frames_of(source, out, **options):
    assert prepare(source, out, crf=8, **options).counts["ok"] == 1
    (path,) = out.glob("*.mp4")
    return list(sequential(path))


def sampled(source, **options):
    return sureframe.sample(source, [0], layout="THWC", isolate=False, backends=["pyav"], **options).frames[0]


def test_hdr_is_tone_mapped_unless_it_is_kept_and_the_tags_say_which(tmp_path):
    mapped = frames_of(HDR, tmp_path)[0]
    kept = frames_of(HDR, tmp_path, hdr="keep")[0]
    assert (mapped.color_trc, mapped.color_primaries) == (BT709, BT709)
    assert (kept.color_trc in PQ_OR_HLG, kept.color_primaries) == (True, BT2020)
    assert difference(rgb(mapped), sampled(HDR, hdr="tonemap")).mean() < 4
    assert difference(rgb(kept), rgb(next(sequential(HDR)))).mean() < 4
    assert difference(rgb(mapped), rgb(kept)).mean() > 10


@pytest.mark.parametrize(
    "options",
    [
        {"size": 72, "crop": 64},
        {"crop": (40, 300)},
        {"size": (64, 64), "fit": "pad"},
        {"size": (64, 64)},
        {"square_pixels": False},
    ],
)
def test_an_output_shows_what_a_decoder_with_those_options_gives(tmp_path, options):
    source = GOOD / "h264_anamorphic.mp4"
    assert difference(rgb(frames_of(source, tmp_path, **options)[0]), sampled(source, **options)).mean() < 4


def test_pixels_that_are_not_made_square_keep_their_tag(tmp_path):
    prepare(GOOD / "h264_anamorphic.mp4", tmp_path, square_pixels=False)
    with av.open(tmp_path / "h264_anamorphic.mp4") as new, av.open(GOOD / "h264_anamorphic.mp4") as old:
        assert new.streams.video[0].sample_aspect_ratio == old.streams.video[0].sample_aspect_ratio != 1


@functools.cache
def fields(order, frames=6, rotation=0):
    """A bar that moves 16 pixels to the right from each field to the next."""

    def picture(number):
        frame = np.zeros((96, 256, 3), np.uint8)
        first = 0 if order == "tff" else 1
        frame[first::2, 32 * number : 32 * number + 16] = 255
        frame[1 - first :: 2, 32 * number + 16 : 32 * number + 32] = 255
        return frame

    with numbered.Output("mp4", None) as target:
        stream = target.container.add_stream("libx264", 25, {"flags": "+ildct+ilme", "crf": "8"})
        stream.height, stream.width = 96, 256
        stream.set_display_rotation(rotation)
        graph = av.filter.Graph()
        source = graph.add_buffer(
            width=256, height=96, format="rgb24", time_base=1 / stream.codec_context.rate
        )
        graph.link_nodes(source, graph.add("setfield", order), graph.add("buffersink")).configure()
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(picture(number), "rgb24")
            frame.pts = number
            graph.push(frame)
            target.container.mux(stream.encode(graph.pull()))
        target.container.mux(stream.encode(None))
    return target.data


def bar_in_each_field(frames):
    """The bar's place, counted in its own widths, in the order in which FFmpeg would show the fields."""
    graph = av.filter.Graph()
    first = frames[0]
    source = graph.add_buffer(
        width=first.width, height=first.height, format=first.format, time_base=first.time_base
    )
    graph.link_nodes(source, graph.add("separatefields"), graph.add("buffersink")).configure()
    for frame in [*frames, None]:
        graph.push(frame)
    places = []
    for _ in range(2 * len(frames)):
        columns = rgb(graph.pull()).mean((0, 2)).reshape(16, -1).mean(1)
        places.append(np.flatnonzero(columns > 70).tolist())
    return places


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(
    "options", [{}, {"size": 48}, {"size": (50, 256), "fit": "stretch", "crop": (44, 256)}]
)
def test_video_that_is_not_deinterlaced_keeps_its_fields_their_order_and_its_flag(tmp_path, order, options):
    source = write(tmp_path / "in" / "a.mp4", fields(order))
    frames = frames_of(source, tmp_path / "out", deinterlace=False, **options)
    assert all(frame.interlaced_frame for frame in frames)
    assert bar_in_each_field(frames) == [[place] for place in range(12)]


def test_fields_survive_a_half_turn_and_a_quarter_turn_is_refused(tmp_path):
    upside_down = write(tmp_path / "in" / "a.mp4", fields("tff", rotation=180))
    frames = frames_of(upside_down, tmp_path / "out", deinterlace=False)
    assert bar_in_each_field(frames) == [[15 - place] for place in range(12)]
    sideways = write(tmp_path / "in" / "b.mp4", fields("tff", rotation=90))
    result = prepare(sideways, tmp_path / "other", deinterlace=False, quarantine=tmp_path / "q")
    assert (result.counts["failed"], sureframe.Quarantine(tmp_path / "q").entries()) == (1, [])


def test_by_default_no_combing_is_left(tmp_path):
    frames = frames_of(write(tmp_path / "in" / "a.mp4", fields("tff")), tmp_path / "out")
    assert not any(frame.interlaced_frame for frame in frames)
    assert bar_in_each_field(frames[1:-1]) == [[place // 2 * 2] for place in range(2, 10)]


def test_the_command_takes_the_picture_options(tmp_path):
    write(tmp_path / "in" / "hdr.mp4", HDR)
    write(tmp_path / "in" / "fields.mp4", fields("tff"))
    flags = ["--size", 48, "--crop", "32x48", "--hdr", "keep", "--no-deinterlace", "--workers", 1]
    command("prepare", tmp_path / "in", "--out", tmp_path / "out", *flags)
    hdr, interlaced = (next(sequential(tmp_path / "out" / name)) for name in ("hdr.mp4", "fields.mp4"))
    assert (hdr.height, hdr.width, hdr.color_trc in PQ_OR_HLG) == (32, 48, True)
    assert interlaced.interlaced_frame


def listed_in(out):
    return [line.partition(",")[0] for line in (out / "manifest.csv").read_text().splitlines()[1:]]


def test_the_manifest_lists_no_output_that_another_shard_made_under_other_options(tmp_path):
    for number in range(6):
        write(tmp_path / "in" / f"{number}.webm", TINY)
    prepare(tmp_path / "in", tmp_path / "out")
    made = sum(prepare(tmp_path / "in", tmp_path / "out", crop=32, shard=(0, 2)).counts.values())
    widths = [next(sequential(tmp_path / "out" / name)).width for name in listed_in(tmp_path / "out")]
    assert widths == [32] * made


def test_of_an_earlier_releases_outputs_only_those_that_would_differ_are_made_again(tmp_path):
    for name, source in {"plain.webm": TINY, "hdr.mp4": HDR, "fields.mp4": fields("tff")}.items():
        write(tmp_path / "in" / name, source)
    prepare(tmp_path / "in", tmp_path / "out", size=32, hdr="keep", deinterlace=False)
    (path,) = (tmp_path / "out" / ".sureframe").iterdir()
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record in records:
        del record["picture"]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    assert [prepare(tmp_path / "in", tmp_path / "out", size=32).examined for _ in range(2)] == [2, 0]
    assert listed_in(tmp_path / "out") == ["fields.mp4", "hdr.mp4", "plain.mp4"]
    assert next(sequential(tmp_path / "out" / "hdr.mp4")).color_trc == BT709


def test_every_legal_name_gets_an_output_of_its_own(tmp_path):
    names = [
        "a" * 252 + ".ts",
        "b" + "a" * 250 + ".mkv",
        "c" + "a" * 250 + ".mkv",
        "c" + "a" * 250 + ".avi",
        "猫" * 83 + ".mkv",
        "k.mkv",
        "k.mp4/inner.mkv",
        "K.mkv.mp4/inner.mkv",
        "manifest.csv/a.mkv",
        ".sureframe/a.mkv",
    ]
    clips = [numbered.encode(frames=1, size=(48, 64), clip=number) for number in range(len(names) + 1)]
    sources = [write(tmp_path / "in" / name, clips[number]) for number, name in enumerate(names)]
    write_tar(tmp_path / "s.tar", {f"{'d' * 300}/{'e' * 300}.mp4": clips[-1]})
    sources.append(f"tar://{'d' * 300}/{'e' * 300}.mp4::{tmp_path}/s.tar")
    assert prepare(sources, tmp_path / "out").counts["ok"] == len(clips)
    found = [shown([rgb(next(sequential(tmp_path / "out" / name)))]) for name in listed_in(tmp_path / "out")]
    assert found == [[(0, number)] for number in range(len(clips))]


def test_an_output_whose_place_is_taken_fails_alone(tmp_path):
    for name in ("a.webm", "b/c.webm", "d.webm"):
        write(tmp_path / "in" / name, TINY)
    write(tmp_path / "out" / "a.mp4" / "mine.txt", b"mine")
    write(tmp_path / "out" / "b", b"mine")
    assert prepare(tmp_path / "in", tmp_path / "out").reasons == {"unwritable": 2}
    assert listed_in(tmp_path / "out") == ["d.mp4"]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_no_secret_reaches_the_output_folder(tmp_path, form):
    with Server() as server:
        url = server.add("a.mp4", (GOOD / "h264.mp4").read_bytes())
        with_password = url.replace("://", "://me:hunter2@")
        signed = f"{url}?X-Amz-Credential=hunter2&X-Amz-Signature=hunter2"
        rows = [
            {
                "url": source,
                "note": f"From {source} today",
                "more": {"thumbs": [source]},
                "page": f"{url}?v=1",
            }
            for source in (signed, with_password, f"{url}?token=hunter2")
        ]
        manifest = write(tmp_path / f"m.{form}", "\n".join(map(json.dumps, rows)).encode())
        if form == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), manifest)
        prepare(manifest, tmp_path / "out", size=48, path="url")
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes() or "hunter2" in str(path)] == []
    assert [path for path in files if "*" in str(path)] == []
    dataset = sureframe.VideoDataset(
        tmp_path / "out" / f"manifest.{form}", [0], crop=(48, 84), columns=list(rows[0]), isolate=False
    )
    items = [dataset[row] for row in range(3)]
    assert "hunter2" not in str([item[name] for item in items for name in rows[0]])
    assert [item["page"] for item in items] == [f"{url}?v=1"] * 3
    assert [shown(item["frames"]) for item in items] == [[(0, kinds.clip_id("h264.mp4"))]] * 3
