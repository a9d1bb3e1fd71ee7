"""Re-encoding a mixed dataset."""

import json

import av
import numpy as np
import pyarrow.parquet
import pytest

import sureframe
from sureframe.audit.prepare import convert_file, soundtrack
from sureframe.audit.report.findings import Findings

import kinds
import numbered
import sounds
from truth import (
    BROKEN,
    DEGRADED,
    GOOD,
    class_folders,
    difference,
    numbers,
    rgb,
    sequential,
    shown,
    write,
    write_tar,
)

MIXED = [
    "h264_rotated_270_mirrored.mov",
    "h264_anamorphic.mp4",
    "hevc_hdr.mp4",
    "vp9_odd_size.webm",
    "h264_size_change.ts",
]


def decoded(path):
    return [rgb(frame) for frame in sequential(path)]


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def test_outputs_are_upright_constant_rate_short_gop_h264(tmp_path):
    for name in MIXED:
        write(tmp_path / "in" / "class" / name, GOOD / name)
    before = contents(tmp_path / "in")
    assert sureframe.prepare(tmp_path / "in", tmp_path / "out", size=72, fps=50).counts["ok"] == len(MIXED)
    assert contents(tmp_path / "in") == before
    for name in MIXED:
        path = (tmp_path / "out" / "class" / name).with_suffix(".mp4")
        count = len(list(sequential(GOOD / name)))
        assert shown(decoded(path)) == [(number // 2, kinds.clip_id(name)) for number in range(2 * count)]
        with av.open(path) as container:
            stream = container.streams.video[0]
            facts = (
                stream.name,
                stream.pix_fmt,
                stream.height,
                stream.width,
                stream.average_rate,
                stream.colorspace,
            )
            assert facts == ("h264", "yuv420p", 72, 128, 50, 6)
            assert (
                np.diff([n for n, packet in enumerate(container.demux()) if packet.is_keyframe]).max() <= 12
            )
    sureframe.scan(tmp_path / "out", tmp_path / "q", isolate=False)
    assert Findings(tmp_path / "q").summary()["nvdec"] == {"accepted": len(MIXED)}


def test_the_same_input_gives_the_same_bytes(tmp_path):
    originals = sorted(class_folders(tmp_path / "originals", 2).rglob("*.mp4"))
    for copy in range(24):
        write(tmp_path / "in" / f"{copy}.mp4", originals[copy % 2])
    sureframe.prepare(tmp_path / "in", tmp_path / "out", size=32)
    assert len({path.read_bytes() for path in (tmp_path / "out").glob("*.mp4")}) == 2


def test_colours_and_moments_survive(tmp_path):
    green = np.full((144, 256, 3), (0, 220, 30), np.uint8)
    write(
        tmp_path / "in" / "a.mp4",
        numbered.encode(frames=2, picture=lambda _: green, colorspace=1, full_range=True),
    )
    write(tmp_path / "in" / "b.mp4", GOOD / "h264_variable_rate.mp4")
    sureframe.prepare(tmp_path / "in", tmp_path / "out", fps=10, isolate=False)
    assert difference(decoded(tmp_path / "out" / "a.mp4")[0], green).max() <= 5
    found = numbers(decoded(tmp_path / "out" / "b.mp4"))
    assert (
        found
        == (np.searchsorted(kinds.VARIABLE_TIMES, 100 * np.arange(len(found)), side="right") - 1).tolist()
    )


def test_damaged_files_are_salvaged_with_no_damaged_frame_in_them(tmp_path):
    assert sureframe.prepare(DEGRADED, tmp_path, index_cache=False).counts["degraded"] == 5
    assert numbers(decoded(tmp_path / "damaged_frame.mp4")) == [
        *range(20),
        *[19] * 5,
        *[30] * 5,
        *range(30, 40),
    ]
    assert numbers(decoded(tmp_path / "cut_off_h264.mp4")) == list(range(25))


def test_the_new_manifest_keeps_labels_and_times_and_no_output_replaces_another(tmp_path):
    for name, source in {"a.avi": "mpeg4.avi", "a.mp4": "h264.mp4", "=b, c.webm": "vp9.webm"}.items():
        write(tmp_path / "in" / name, GOOD / source)
    write(tmp_path / "in" / "bad.mp4", BROKEN / "zeros.mp4")
    text = b"path;label;start\na.avi;7;\nbad.mp4;1;\na.mp4;3;0.4\n=b, c.webm;5;\n"
    result = sureframe.prepare(write(tmp_path / "in" / "m.csv", text), tmp_path / "out", isolate=False)
    assert (result.counts["ok"], result.reasons) == (3, {"not_video": 1})
    with sureframe.VideoDataset(
        tmp_path / "out" / "manifest.csv", 1, size=(72, 128), isolate=False
    ) as dataset:
        found = [(item["label"], *shown(item["frames"])[0]) for item in dataset]
    assert found == [
        (7, 0, kinds.clip_id("mpeg4.avi")),
        (3, 10, kinds.clip_id("h264.mp4")),
        (5, 0, kinds.clip_id("vp9.webm")),
    ]


def test_it_resumes_and_redoes_only_what_changed(tmp_path):
    for name in "abc":
        write(tmp_path / "in" / f"{name}.mp4", GOOD / "h264.mp4")

    def examined(**options):
        return sureframe.prepare(tmp_path / "in", tmp_path / "out", isolate=False, **options).examined

    assert examined(shard=(0, 2)) + examined() == 3
    assert examined() == 0
    write(tmp_path / "in" / "a.mp4", GOOD / "hevc.mp4")
    write(tmp_path / "out" / "b.mp4", b"half")
    assert (examined(), examined(size=72)) == (2, 3)


def test_an_output_that_fails_its_check_is_not_put_in_place(tmp_path, monkeypatch):
    encode = convert_file.encode
    monkeypatch.setattr(
        convert_file, "encode", lambda encoding, frames, *rest: encode(encoding, frames[:-1], *rest)
    )
    result = sureframe.prepare(GOOD / "h264.mp4", tmp_path / "out", isolate=False, quarantine=tmp_path / "q")
    assert result.reasons == {"decode_failed": 1}
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [".sureframe", "manifest.csv"]
    assert sureframe.Quarantine(tmp_path / "q").entries() == []


@pytest.mark.parametrize("out", ["in", "in/new", ".", "link", "trap"])
def test_an_output_folder_that_could_touch_a_source_is_refused(tmp_path, out):
    write(tmp_path / "in" / "cat" / "a.mp4", GOOD / "h264.mp4")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    (tmp_path / "trap").mkdir()
    (tmp_path / "trap" / "cat").symlink_to(tmp_path / "in" / "cat")
    before = contents(tmp_path / "in")
    with pytest.raises(ValueError, match="choose another"):
        sureframe.prepare(tmp_path / "in", tmp_path / out)
    assert contents(tmp_path / "in") == before


CAPTIONS = [' Two spaces,  "quotes"\r\nand a line', "=é 猫"]


def described(out, columns, name="manifest.csv"):
    dataset = sureframe.VideoDataset(out / name, 1, columns=columns, size=(72, 128), isolate=False)
    return [(shown(item["frames"])[0], *(item[column] for column in columns)) for item in dataset]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_the_new_manifest_keeps_every_column_with_its_type(tmp_path, form):
    ids = [
        kinds.clip_id(write(tmp_path / "in" / name, GOOD / name).name) for name in ("vp9.webm", "h264.mp4")
    ]
    write(tmp_path / "in" / "bad.mp4", b"")
    rows = [
        {
            "file_name": name,
            "class": "a",
            "label": n,
            "start_time": n * 0.4,
            "caption": caption,
            "tags": [n, 7],
        }
        for n, (name, caption) in enumerate(
            zip(["vp9.webm", "h264.mp4", "bad.mp4"], [*CAPTIONS, ""], strict=True)
        )
    ]
    source = write(tmp_path / "in" / f"m.{form}", "\n".join(map(json.dumps, rows)).encode())
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source, row_group_size=2)
    sureframe.prepare(source, tmp_path / "out", label="class", size=72, isolate=False)
    columns = ["file_name", "class", "original_label", "start_time", "caption", "tags"]
    assert described(tmp_path / "out", columns) == [
        ((0, ids[0]), "vp9.mp4", "a", "0", "0.0", CAPTIONS[0], "[0, 7]"),
        ((10, ids[1]), "h264.mp4", "a", "1", "0.4", CAPTIONS[1], "[1, 7]"),
    ]
    typed = described(tmp_path / "out", columns, f"manifest.{form}")
    assert typed[1] == ((10, ids[1]), "h264.mp4", "a", 1, 0.4, CAPTIONS[1], [1, 7])


def test_captions_survive_from_shards_and_from_a_folders_metadata(tmp_path):
    video = (GOOD / "h264.mp4").read_bytes()
    shard = write_tar(
        tmp_path / "s.tar", {"a.mp4": video, "a.txt": CAPTIONS[0].encode(), "a.json": b'{"n": 3}'}
    )
    sureframe.prepare(shard, tmp_path / "one", size=72, isolate=False)
    assert [row[1:] for row in described(tmp_path / "one", ["txt", "json.n"])] == [(CAPTIONS[0], "3")]
    for name in ("a.mov", "unlisted.mp4"):
        write(tmp_path / "in" / name, video)
    write(tmp_path / "in" / "metadata.csv", f"file_name,caption\na.mov,{CAPTIONS[1]}\n".encode())
    result = sureframe.prepare(tmp_path / "in", tmp_path / "two", size=72, isolate=False)
    assert sum(result.skipped.values()) == 1
    assert [row[1] for row in described(tmp_path / "two", ["caption"])] == [CAPTIONS[1]]


def beeps(path):
    """The times of the beeps by a plain decode, from the first frame's, and the track's rate and channels."""
    first = next(sequential(path)).time
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
    samples, rate = np.concatenate([frame.to_ndarray() for frame in frames], 1), frames[0].sample_rate
    return [frames[0].time - first + onset for onset in sounds.onsets(samples, rate)], rate, len(samples)


@pytest.mark.parametrize(
    ("kind", "timing", "options", "form"),
    [
        (("mp4", "aac"), {}, {"audio": True}, (48000, 2)),
        (("matroska", "libopus"), {"late": 0.3, "gap": (1, 2)}, {"audio": 16000, "fps": 7}, (16000, 1)),
        (("mpegts", "mp2"), {"offset": 100}, {"audio": sureframe.Audio(44100, 2), "fps": 30}, (44100, 2)),
        (("mp4", "aac"), {}, {"audio": sureframe.Audio(rate=None, track=0)}, (48000, 1)),
    ],
)
def test_the_sound_stays_in_step(tmp_path, monkeypatch, kind, timing, options, form):
    monkeypatch.setattr(soundtrack, "_SAMPLES_AT_ONCE", 20_000)  # The sound is then read in several parts.
    for name in "ab":
        write(tmp_path / "in" / f"{name}.mp4", sounds.with_sound(*kind, **timing))
    write(tmp_path / "in" / "silent.mp4", GOOD / "vp9_two_frames.webm")
    assert sureframe.prepare(tmp_path / "in", tmp_path / "out", isolate=False, **options).counts["ok"] == 3
    times, *found = beeps(tmp_path / "out" / "a.mp4")
    assert (times, tuple(found)) == (pytest.approx([frame / 25 for frame in sounds.BEEPS], abs=0.004), form)
    assert (tmp_path / "out" / "a.mp4").read_bytes() == (tmp_path / "out" / "b.mp4").read_bytes()
    assert not sureframe.probe(tmp_path / "out" / "silent.mp4").has_audio


def test_sound_is_off_by_default_and_its_faults_cost_no_frames(tmp_path, monkeypatch, events):
    source, out = write(tmp_path / "in" / "a.mp4", sounds.with_sound("mp4", "aac")), tmp_path / "out"

    def prepared(**options):
        result = sureframe.prepare(source, out, isolate=False, **options)
        return result.counts["ok"], result.examined, sureframe.probe(out / "a.mp4").has_audio

    assert [prepared(), prepared(audio=True), prepared(audio=True)] == [
        (1, 1, False),
        (1, 1, True),
        (1, 0, True),
    ]
    assert prepared(audio=sureframe.Audio(track=1)) == (1, 1, True)
    assert "no audio track 1" in events("audio_damaged")[0]["message"]
    monkeypatch.setattr(soundtrack.Soundtrack, "packets_until", lambda *_: 1 / 0)
    assert (prepared(audio=8000), len(events("audio_damaged"))) == ((1, 1, False), 2)
    with pytest.raises(ValueError, match="audio rate"):
        prepared(audio=12345)
