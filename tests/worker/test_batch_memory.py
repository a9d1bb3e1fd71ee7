"""Workers write a batch's rows into memory that is reused, but never while anything holds it."""

import gc
import multiprocessing
import os

import psutil
import pytest
from processes import workers

import sureframe
from sureframe.worker.protocol import batch_memory

import numbered
from truth import numbers, shown, write

SIZE = (48, 64)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return [write(folder / f"{clip}.mp4", numbered.encode(clip=clip, size=SIZE)) for clip in range(4)]


@pytest.fixture(scope="module")
def decoder():
    with sureframe.Decoder(size=SIZE, backends=["pyav"], workers=1) as shared:
        yield shared


def batch_of(decoder, paths, frame):
    return decoder.sample_batch(paths, [frame]).frames[:, 0]


def test_a_batch_that_is_dropped_gives_its_memory_to_a_later_one(decoder, paths):
    addresses = set()
    gc.disable()
    try:
        for frame in range(20):
            frames = batch_of(decoder, paths, frame)
            assert shown(frames) == [(frame, clip) for clip in range(4)]
            addresses.add(frames.data_ptr())
    finally:
        gc.enable()
    assert len(addresses) <= 3


@pytest.mark.parametrize("keep", [lambda frames: frames, lambda frames: frames.numpy()[1:].view()])
def test_batches_that_are_kept_never_change_and_hold_few_descriptors(decoder, paths, keep):
    batch_of(decoder, paths, 0)
    before = psutil.Process().num_fds()
    kept = [keep(batch_of(decoder, paths, step % 40)) for step in range(80)]
    assert psutil.Process().num_fds() < before + 20
    assert [numbers(frames)[-1] for frames in kept] == [step % 40 for step in range(80)]


def test_a_batch_outlives_its_decoder_with_no_descriptor_and_can_be_written(paths):
    before = psutil.Process().num_fds()
    with sureframe.Decoder(size=SIZE, workers=1) as own:
        frames = batch_of(own, paths, 7)
    assert psutil.Process().num_fds() <= before
    frames[0] = 0
    assert shown(frames[1:]) == [(7, 1), (7, 2), (7, 3)]


def test_a_failed_row_is_zero_in_memory_that_is_reused(decoder, paths):
    for _ in range(3):
        batch_of(decoder, paths, 39)
    frames = batch_of(decoder, [paths[0], b"", *paths[2:]], 5)
    assert not frames[1].any()


def test_neither_side_of_a_fork_sees_the_others_writes_or_later_batches(decoder, paths):
    context = multiprocessing.get_context("fork")
    written, seen = context.Event(), context.SimpleQueue()
    held = [batch_of(decoder, paths, frame).numpy() for frame in (1, 2, 3)]

    def in_child():
        written.wait(100)
        seen.put([numbers(frames) for frames in held[:2]])
        held[2][:] = 0
        batch_of(decoder, paths, 30)

    child = context.Process(target=in_child)
    child.start()
    held[0][:] = 0
    held[1] = None
    later = [batch_of(decoder, paths, 9) for _ in range(4)]
    written.set()
    child.join()
    assert (child.exitcode, seen.get()) == (0, [[1] * 4, [2] * 4])
    assert [numbers(frames) for frames in (held[2], *later)] == [[3] * 4] + [[9] * 4] * 4


def test_a_worker_neither_maps_nor_keeps_a_batch(paths, tmp_path):
    with sureframe.Decoder(size=SIZE, workers=1) as own:
        address = [batch_of(own, paths, 1) for _ in range(3)][-1].data_ptr()
        with open("/proc/self/maps") as maps:
            (inode,) = (line.split()[4] for line in maps if line.startswith(f"{address:x}-"))
        assert inode != "0"
        for worker in workers():
            with open(f"/proc/{worker.pid}/maps") as maps:
                assert not [line for line in maps if "memfd" in line and line.split()[4] == inode]
            assert inode not in [str(os.stat(entry).st_ino) for entry in os.scandir(f"/proc/{worker.pid}/fd")]


def test_rows_of_another_shape_than_expected_touch_no_other_row(paths, tmp_path):
    larger = write(tmp_path / "a.mp4", numbered.encode(size=(96, 128), frames=2))
    with sureframe.Decoder(workers=1, short="zeros") as own:
        for _ in range(2):
            batch_of(own, paths, 1)
        assert shown(batch_of(own, [larger] * 4, 1)) == [(1, 0)] * 4
        # The larger video has no frame at that time, so its row fails after it has been written.
        for _ in range(2):
            batch = own.sample_batch([paths[1], larger, paths[2], paths[3]], sureframe.Timestamps([1.0]))
            assert batch.ok.tolist() == [True, False, True, True]
            assert shown(batch.frames[batch.ok, 0]) == [(25, 1), (25, 2), (25, 3)]


def test_without_shared_memory_rows_are_copied(decoder, paths, monkeypatch):
    monkeypatch.setattr(batch_memory, "_MOST_DESCRIPTORS", 0)
    kept = [batch_of(decoder, paths, frame) for frame in range(6)]
    assert [shown(frames) for frames in kept] == [[(frame, clip) for clip in range(4)] for frame in range(6)]
