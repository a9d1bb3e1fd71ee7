"""Windows of large frames lie in memory that is reused, but never while anything holds them."""

import multiprocessing
from collections import deque

import psutil
import pytest
from processes import workers

import sureframe
from sureframe.reading import window_buffer

import kinds
import numbered
from truth import numbers

VIDEO = numbered.encode(frames=120, size=(70, 130), bframes=3)


@pytest.fixture(autouse=True)
def small_frames_count_as_large(monkeypatch):
    monkeypatch.setattr(window_buffer, "_LEAST_RING_BYTES", 0)
    monkeypatch.setattr(window_buffer, "_MOST_NEW_FRAMES", 4)


@pytest.mark.parametrize(("length", "step"), [(5, 1), (4, 4), (2, 3), (9, 2)])
@pytest.mark.parametrize("options", [{}, {"isolate": False}, {"size": 35}], ids=str)
def test_windows_go_round_in_the_same_memory(length, step, options):
    addresses, starts = [], []
    with sureframe.Decoder(backends="pyav", **options) as decoder:
        for clip in decoder.windows(VIDEO, length, step):
            assert numbers(clip.frames) == clip.indices.tolist()
            addresses.append(clip.frames.data_ptr())
            starts.append(clip.indices[0].item())
    assert starts == list(range(0, 121 - length, step))
    assert max(addresses) - min(addresses) < 2 * (length + 8) * 70 * 130 * 3


@pytest.mark.parametrize("keep", [lambda frames: frames, lambda frames: frames.numpy()[1:].view()])
@pytest.mark.parametrize("since", [0, 37])
def test_a_window_that_is_kept_never_changes(keep, since):
    with sureframe.Decoder(backends="pyav") as decoder:
        kept = {
            n: keep(clip.frames)
            for n, clip in enumerate(decoder.windows(VIDEO, 5))
            if n >= since and n % 20 == 17
        }
        deque(decoder.windows(numbered.encode(frames=120, size=(70, 130), first=500), 5), 0)
    assert len(kept) >= 4
    assert all(numbers(frames)[-1] == start + 4 for start, frames in kept.items())


def test_windows_kept_from_many_videos_hold_no_descriptors():
    with sureframe.Decoder(backends="pyav") as decoder:
        kept, before = [next(decoder.windows(VIDEO, 5))], psutil.Process().num_fds()
        kept += [next(decoder.windows(VIDEO, 5)) for _ in range(30)]
        assert psutil.Process().num_fds() <= before
    assert all(numbers(clip.frames) == [0, 1, 2, 3, 4] for clip in kept)


def test_a_forked_childs_window_stays_while_the_parent_goes_on():
    context = multiprocessing.get_context("fork")
    finished, seen = context.Event(), context.SimpleQueue()
    with sureframe.Decoder(backends="pyav") as decoder:
        stream = decoder.windows(VIDEO, 5)
        held = [next(stream).frames.numpy()]
        child = context.Process(target=lambda: finished.wait(100) and seen.put(numbers(held[0])))
        child.start()
        held.clear()
        assert all(numbers(clip.frames) == clip.indices.tolist() for clip in stream)
    finished.set()
    child.join()
    assert seen.get() == [0, 1, 2, 3, 4]


def test_neither_side_of_a_fork_sees_the_others_writes():
    context = multiprocessing.get_context("fork")
    written, seen = context.Event(), context.SimpleQueue()

    def in_child():
        written.wait(100)
        seen.put(numbers(first))
        second[:] = 0

    with sureframe.Decoder(backends="pyav") as decoder:
        stream = decoder.windows(VIDEO, 2, 2)
        first, second = (next(stream).frames.numpy() for _ in range(2))
        child = context.Process(target=in_child)
        child.start()
        first[:] = 0
        written.set()
        child.join()
    assert (seen.get(), numbers(second)) == ([0, 1], [2, 3])


def test_the_stream_survives_its_workers_death_and_damage():
    video, others = (
        kinds.damaged(numbered.encode(frames=120, bframes=0), 80),
        workers(),
    )
    masked = []
    with sureframe.Decoder(backends="pyav", index_cache=False) as decoder:
        for start, clip in enumerate(decoder.windows(video, 3)):
            if start == 30:
                (worker,) = workers() - others
                worker.kill()
            masked += [] if clip.mask[0] else [start]
            assert numbers(clip.frames[clip.mask]) == clip.indices[clip.mask].tolist()
    assert (start, masked) == (117, list(range(80, 90)))
