"""Preparing spans, copies that are quick to sample, and the manifest of a job in shards."""

import csv

import av
import numpy as np
import pandas
import pytest

import sureframe
from sureframe.audit.prepare import prepared_manifest

import numbered
import sounds
from truth import DEGRADED, numbers, rgb, sequential, write


def prepare(source, out, **options):
    return sureframe.prepare(source, out, isolate=False, **options)


def frames_in(path):
    return [numbered.read(rgb(frame))[0] for frame in sequential(path)]


def rows_of(out):
    with open(out / "manifest.csv", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Four seconds at 25 frames a second, with a keyframe every 10."""
    return write(tmp_path_factory.mktemp("spans") / "long.mp4", numbered.encode(frames=100))


def test_each_span_becomes_a_file_of_just_its_frames(video, tmp_path):
    lines = ["0.4,1,a", "1.02,1.5,b", "0.4,1,c", "3.6,,d", ",,e", "9,10,late"]
    manifest = tmp_path / "in.csv"
    manifest.write_text("path,start,end,label\n" + "".join(f"{video},{line}\n" for line in lines))
    out = tmp_path / "out"
    result = prepare(manifest, out, cut_spans=True)
    assert (result.counts["ok"], result.rows["ok"], result.reasons) == (4, 5, {"out_of_range": 1})

    wanted = [range(10, 25), range(25, 38), range(10, 25), range(90, 100), range(100)]
    rows = rows_of(out)
    assert [frames_in(out / row["path"]) for row in rows] == [list(frames) for frames in wanted]
    names = [row["path"].rpartition("/")[2] for row in rows]
    assert names == ["long_0.4-1.mp4", "long_1.02-1.5.mp4", "long_0.4-1.mp4", "long_3.6-end.mp4", "long.mp4"]
    assert [(row["label"], row["original_start"]) for row in rows[:2]] == [("a", "0.4"), ("b", "1.02")]
    with sureframe.VideoDataset(
        out, sureframe.Fractions([0, 1]), size=numbered.SIZE, isolate=False
    ) as dataset:
        ends = [numbers(item["frames"]) for item in map(dataset.__getitem__, range(5))]
    assert ends == [[frames[0], frames[-1]] for frames in wanted]
    assert prepare(manifest, out, cut_spans=True).examined == 1  # Only the span that failed.


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("named", [{}, {"start": "t0", "end": "t1"}])
def test_no_column_cuts_the_outputs_a_second_time(video, tmp_path, suffix, named):
    start, end = named.values() or ("start_time", "end_time")
    table = pandas.DataFrame({"path": [str(video)], start: [0.4], end: [2.0]})
    manifest = tmp_path / f"in.{suffix}"
    getattr(table, f"to_{suffix}")(manifest, index=False)
    prepare(manifest, tmp_path / "out", cut_spans=True, **named)
    new = tmp_path / "out" / f"manifest.{suffix}"
    with sureframe.VideoDataset(
        new, sureframe.Fractions([0, 1]), size=numbered.SIZE, isolate=False
    ) as dataset:
        assert numbers(dataset[0]["frames"]) == [10, 49]
    if named:
        with pytest.raises(ValueError, match="t0"):
            sureframe.VideoDataset(new, 2, size=32, **named)


def test_a_frame_that_is_held_past_a_spans_edge_is_cut_there(tmp_path):
    """Frame 24 is on screen from 0.96 s to 11 s, as in a screen recording."""
    times = [40 * number + 10_000 * (number >= 25) for number in range(50)]
    source = write(tmp_path / "in" / "a.mp4", numbered.encode(frames=50, times=times))
    rows = [{"path": source, "start": start, "end": start + 0.4} for start in (0.4, 0.8, 5.0, 10.8)]
    prepare(rows, tmp_path / "out", cut_spans=True, fps=25)
    wanted = [[*range(10, 20)], [*range(20, 24), *[24] * 6], [24] * 10, [*[24] * 5, *range(25, 30)]]
    assert [frames_in(tmp_path / "out" / row["path"]) for row in rows_of(tmp_path / "out")] == wanted
    # The file's mean rate is 4 frames a second, which would lose most of this span's.
    prepare(rows[:1], tmp_path / "own", cut_spans=True)
    assert frames_in(tmp_path / "own" / rows_of(tmp_path / "own")[0]["path"]) == wanted[0]


def test_only_the_span_is_decoded(tmp_path):
    """The damage is inside a later picture, so only decoding that would find it."""
    source = write(tmp_path / "in" / "a.mp4", DEGRADED / "damaged_frame.mp4")
    rows = [{"path": source, "start": 0.0, "end": 0.2}]
    assert prepare(rows, tmp_path / "cut", cut_spans=True, index_cache=False).counts["ok"] == 1
    assert prepare(rows, tmp_path / "whole", index_cache=False).counts["degraded"] == 1


def test_a_spans_sound_is_its_own(tmp_path):
    source = write(tmp_path / "in" / "a.mp4", sounds.with_sound("mp4", "aac"))
    prepare([{"path": source, "start": 0.8, "end": 3.0}], tmp_path / "out", cut_spans=True, audio=True)
    (row,) = rows_of(tmp_path / "out")
    with av.open(tmp_path / "out" / row["path"]) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray() for frame in frames], 1)
    found = [frames[0].time + onset for onset in sounds.onsets(samples, frames[0].sample_rate)]
    expected = [(frame - 20) / 25 for frame in sounds.BEEPS if 20 <= frame < 75]
    assert expected
    assert found == pytest.approx(expected, abs=0.004)


def test_no_frame_from_outside_a_span_stands_in_for_a_damaged_one(tmp_path):
    source = DEGRADED / "damaged_frame.mp4"
    info = sureframe.probe(source, isolate=False)
    mask = sureframe.sample(source, range(info.num_frames), isolate=False).mask.tolist()
    first = mask.index(False)
    after = mask.index(True, first)
    rows = [{"path": source, "start": first / 25, "end": end / 25} for end in (after, after + 2)]
    assert prepare(rows, tmp_path, cut_spans=True).reasons["damaged"] >= 1
    (row,) = rows_of(tmp_path)
    assert frames_in(tmp_path / row["path"]) == [after] * (after + 1 - first) + [after + 1]


def test_cutting_spans_is_refused_where_there_are_none(video, tmp_path):
    with pytest.raises(ValueError, match="no row has a span"):
        prepare(video, tmp_path, cut_spans=True)


def test_quick_copies_have_the_same_frames_and_most_are_b_frames(video, tmp_path):
    prepare(video, tmp_path)
    assert prepare(video, tmp_path, fast_read=True).examined == 1
    assert frames_in(tmp_path / "long.mp4") == list(range(100))
    kinds = [frame.pict_type for frame in sequential(tmp_path / "long.mp4")]
    assert kinds.count(av.video.frame.PictureType.B) >= 64
    assert b"cabac=0" in (tmp_path / "long.mp4").read_bytes()


def green_of(path):
    """The first frame's mean, by the standards' arithmetic."""
    frame = next(sequential(path))
    red, blue = (0.2126, 0.0722) if frame.colorspace == 1 else (0.299, 0.114)
    samples = frame.to_ndarray().reshape(6, -1)
    luma = (samples[:4].mean() - 16) / 219
    cb, cr = (samples[4:].mean(axis=1) - 128) / 224
    return 255 * (luma - 2 * (blue * (1 - blue) * cb + red * (1 - red) * cr) / (1 - red - blue))


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m"])
def test_an_unscaled_copy_is_as_bright_as_its_source(tmp_path, matrix):
    ramp = np.linspace(40, 200, 64)[None, :, None] + np.array([20, 0, -20])
    picture = np.broadcast_to(ramp, (48, 64, 3)).astype(np.uint8)
    data = numbered.encode(frames=2, size=(48, 64), picture=lambda _: picture, params=f"colormatrix={matrix}")
    source = write(tmp_path / "in" / "a.mp4", data)
    prepare(source, tmp_path / "out", crf=1)
    assert green_of(tmp_path / "out" / "a.mp4") == pytest.approx(green_of(source), abs=0.4)


def test_the_manifest_is_whole_whichever_shard_writes_last(tmp_path, monkeypatch, events):
    data = numbered.encode(frames=2)
    for number in range(8):
        write(tmp_path / "in" / f"{number}.mp4", data)
    first = prepare(tmp_path / "in", tmp_path / "out", shard=(0, 3))
    (warning,) = events("manifest_incomplete")
    assert warning["waiting"] == 8 - first.counts["ok"]

    # The last shard runs from start to end while the second is about to put its manifest in place.
    write_manifest = prepared_manifest.PreparedManifest.write

    def overtaken(self, record_of):
        monkeypatch.undo()
        assert prepare(tmp_path / "in", tmp_path / "out", shard=(2, 3)).examined
        write_manifest(self, record_of)

    monkeypatch.setattr(prepared_manifest.PreparedManifest, "write", overtaken)
    prepare(tmp_path / "in", tmp_path / "out", shard=(1, 3))
    assert [row["path"] for row in rows_of(tmp_path / "out")] == [f"{number}.mp4" for number in range(8)]
