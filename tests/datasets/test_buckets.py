"""Rows go to the bucket of their shape and length, and come out at that size on every rank."""

import functools
import gc
import io
import itertools
import json

import PIL.Image
import pytest
from thread_ranks import on_ranks
from torch.utils.data import ConcatDataset, DataLoader, Subset

import sureframe
from sureframe import AtFps, BucketSampler, RandomCrop, RandomResizedCrop, VideoDataset, VideoLoader, Window

import numbered
from truth import shown, write

USUAL = {"isolate": False, "backends": "pyav"}
WIDE = (32, 64)
TALL = (64, 32)
BUCKETS = {(5, *WIDE): 2, (9, *WIDE): 1, (5, *TALL): 3}
ROWS = [(6, WIDE), (20, WIDE), (12, TALL), (4, WIDE), (8, (64, 128)), (9, WIDE), (5, TALL), (7, WIDE)]
SHAPES = [(5, *WIDE), (9, *WIDE), (5, *TALL), None, (5, *WIDE), (9, *WIDE), (5, *TALL), (5, *WIDE)]


@functools.cache
def video(frames, size, clip=0):
    if size == WIDE:
        return numbered.encode(frames=frames, size=size, clip=clip, options={"qp": "0"})
    return numbered.encode(
        frames=frames,
        size=size,
        picture=lambda _: numbered.draw(0, 0, (128, 128))[: size[0], : size[1]].copy(),
    )


def dataset(sampler=None, bad=(), **options):
    rows = [(video(*row, clip=number), number) for number, row in enumerate(ROWS)]
    return VideoDataset([*rows, *bad], sampler or Window(1), **USUAL, **options)


def shape_of(batch):
    _, frames, _, height, width = batch.frames.shape
    return frames, height, width


def shapes_by_row(data, buckets):
    loader = VideoLoader(data, batch_sampler=BucketSampler(data, buckets, shuffle=False), max_failures=1)
    return {row: shape_of(batch) for batch in loader for row in batch.ids.tolist()}


def test_a_row_goes_to_its_shape_and_the_most_frames_that_it_fills(caplog):
    data = dataset()
    buckets = BucketSampler(data, BUCKETS)
    assert (buckets.counts, buckets.left_out) == ({(5, *WIDE): 3, (9, *WIDE): 2, (5, *TALL): 2}, [3])
    assert "1 of 8 rows are too short" in caplog.text
    batches = list(VideoLoader(data, batch_sampler=buckets))
    assert len(batches) == len(buckets) == 5
    assert {row: shape_of(batch) for batch in batches for row in batch.ids.tolist()} == {
        row: shape for row, shape in enumerate(SHAPES) if shape
    }
    for batch in batches:
        assert batch.mask.all() and len(batch) <= BUCKETS[shape_of(batch)]
        for row, frames, indices in zip(batch.labels.tolist(), batch.frames, batch.indices, strict=True):
            assert ROWS[row][1] != WIDE or shown(frames) == [(index, row) for index in indices.tolist()]


@pytest.mark.parametrize(
    "sampler", [Window(1, stride=3), Window(1, 2, fps=10), AtFps(12.5), Window(1, fps=30), 1]
)
def test_a_bucket_is_the_longest_that_the_sampler_fills_without_padding(sampler):
    rows = [
        {"video": video(20, WIDE), "start": start, "end": end}
        for start, end in ((0, 9), (0.2, 0.6), (0.4, 9))
    ]
    data = VideoDataset(rows, sampler, **USUAL)
    found = shapes_by_row(data, {(frames, *WIDE): 1 for frames in range(2, 30)})
    longer = (
        30
        if sampler == 1
        else type(sampler)(**vars(sampler) | {"max_frames" if isinstance(sampler, AtFps) else "n": 30})
    )
    filled = [
        int(item["mask"].sum()) for item in map(data.with_options(longer, short="edge").__getitem__, range(3))
    ]
    assert [found[row][0] for row in range(3)] == filled


def test_the_aspect_ratio_comes_before_the_size_and_stills_have_their_own_buckets():
    picture = io.BytesIO()
    PIL.Image.new("RGB", (128, 64)).save(picture, "png")
    data = VideoDataset([video(8, (64, 128)), picture.getvalue()], Window(1, fps=60), images=True, **USUAL)
    buckets = {(1, 64, 128): 1, (2, 90, 90): 1, (2, 16, 32): 1, (2, 30, 62): 1}
    assert shapes_by_row(data, buckets) == {0: (2, 30, 62), 1: (1, 64, 128)}


def test_measures_come_from_columns_then_from_a_scan_and_only_then_from_the_files(tmp_path):
    lines = ["path,Height,width,duration,fps", "listed.mp4,64,32,0.2,25", "scanned.mp4,,,,", "new.mp4,,,,"]
    manifest = write(tmp_path / "rows.csv", "\n".join(lines).encode())
    scanned = write(tmp_path / "scanned.mp4", video(9, WIDE))
    write(tmp_path / "new.mp4", video(6, WIDE))
    sureframe.scan([scanned], quarantine=tmp_path / "quarantine", depth="index", isolate=False)
    scanned.unlink()
    data = VideoDataset(manifest, 1, quarantine=tmp_path / "quarantine", **USUAL)
    assert BucketSampler(data, BUCKETS).counts == dict.fromkeys(BUCKETS, 1)
    assert not data.decoder.stats.failures


def test_a_picture_has_one_frame_whatever_its_duration_and_a_wrong_length_is_reported(tmp_path, caplog):
    PIL.Image.new("RGB", (64, 32)).save(tmp_path / "a.png")
    write(tmp_path / "b.mp4", video(6, WIDE))
    lines = b"path,height,width,duration,fps\na.png,32,64,5,25\nb.mp4,32,64,240,25"
    data = VideoDataset(write(tmp_path / "rows.csv", lines), Window(1, fps=25), images=True, **USUAL)
    assert shapes_by_row(data, {(1, *WIDE): 1, (9, *WIDE): 1}) == {0: (1, *WIDE), 1: (9, *WIDE)}
    assert "fills 6 of its bucket's 9 frames" in caplog.text


def test_a_bucket_with_no_good_row_takes_one_that_is_long_enough():
    rows = [
        {"video": data, "label": label, "height": 32, "width": 64, "num_frames": frames}
        for label, (data, frames) in enumerate(
            [(video(4, WIDE), 4), (b"<html>", 5), (video(20, WIDE, 2), 20)]
        )
    ]
    data = VideoDataset(rows, Window(1), **USUAL)
    buckets = BucketSampler(data, {(frames, *WIDE): 1 for frames in (3, 5, 9)})
    batches = {shape_of(batch)[0]: batch for batch in VideoLoader(data, batch_sampler=buckets)}
    assert (batches[5].labels.tolist(), batches[5].replaced.tolist()) == ([2], [1])
    assert shown(batches[5].frames[0]) == [(index, 2) for index in batches[5].indices[0].tolist()]


@pytest.mark.parametrize(
    "crop", [RandomResizedCrop(16, scale=(0.3, 0.5), ratio=(1, 1)), RandomCrop(16, short_side=24)]
)
def test_a_random_crop_takes_each_buckets_size_and_shape(crop):
    data = dataset(crop=crop)
    for batch in VideoLoader(data, batch_sampler=BucketSampler(data, BUCKETS)):
        _, height, width = shape_of(batch)
        for row, (_, _, rows, columns) in zip(batch.ids.tolist(), batch.boxes.tolist(), strict=True):
            assert shape_of(batch) == SHAPES[row]
            assert columns / rows == pytest.approx(width / height, rel=0.1)
            assert rows < ROWS[row][1][0]


@pytest.mark.parametrize(("shuffle", "repeats"), [(True, 1), (True, 2), (False, 1)])
def test_ranks_share_each_steps_shape_and_an_epoch_ends_on_other_ranks(shuffle, repeats):
    def leg(ranks, sizes, state, steps):
        def job(rank):
            data = Subset(ConcatDataset([dataset(bad=[(b"<html>", 8)]), dataset()]), range(1, 17))
            buckets = BucketSampler(data, dict(zip(BUCKETS, sizes, strict=True)), shuffle)
            loader = VideoLoader(data, batch_sampler=buckets, seed=1, repeats=repeats)
            if state:
                loader.load_state_dict(state)
            return list(itertools.islice(loader, steps)), json.loads(json.dumps(loader.state_dict()))

        results = on_ranks(ranks, job)
        assert len({tuple(map(shape_of, batches)) for batches, _ in results}) == 1
        return [batch for batches, _ in results for batch in batches], results[0][1]

    first, state = leg(2, (2, 1, 3), None, 2)
    rest, _ = leg(3, (1, 1, 2), state, None)
    asked = []
    for batch in first + rest:
        asked += batch.replaced.where(batch.replaced >= 0, batch.ids).tolist()
        assert {SHAPES[label] for label in batch.labels[batch.ok].tolist()} <= {shape_of(batch)}
        assert batch.ok.all() or not shuffle
    owed = [row for row in range(1, 17) if row not in (3, 12)]
    if shuffle:
        assert set(asked) == set(owed) and min(map(asked.count, owed)) == repeats
    else:
        assert sorted(row for row in asked if row >= 0) == owed


def test_a_plain_dataloader_gets_the_same_shapes_in_a_new_order_each_epoch():
    gc.collect()  # A forked child would hang if it freed one of PyAV's filter graphs, whose threads it lacks.
    data = dataset(seed=0)
    loader = DataLoader(
        data, batch_sampler=BucketSampler(data, BUCKETS), num_workers=1, persistent_workers=True
    )
    passes = [
        [(row, batch["frames"].shape) for batch in loader for row in batch["id"].tolist()] for _ in range(2)
    ]
    assert passes[0] != passes[1]
    for found in passes:
        shapes = {row: (frames, height, width) for row, (_, frames, _, height, width) in found}
        assert (len(found), shapes) == (7, {row: shape for row, shape in enumerate(SHAPES) if shape})
    with pytest.raises(TypeError, match="give this BucketSampler to a VideoLoader"):
        list(BucketSampler(Subset(data, [0]), BUCKETS))


@pytest.mark.parametrize(
    ("options", "buckets", "message"),
    [
        ({"crop": 16}, BUCKETS, "each bucket has its own size"),
        ({"sampler": [0, 1]}, BUCKETS, "each bucket has its own length"),
        ({}, {(5, 32): 1}, "frames, height, width"),
        ({}, {}, "frames, height, width"),
        ({}, {(5, 32, 32): 0}, "batch size"),
        ({}, {(99, 32, 32): 1}, "none of the 8 rows fits"),
    ],
)
def test_what_buckets_would_ignore_is_refused(options, buckets, message):
    with pytest.raises(ValueError, match=message):
        BucketSampler(dataset(**options), buckets)
