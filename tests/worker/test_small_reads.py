"""Repeated small reads come from videos that a worker keeps open. The truth is the number drawn in each frame."""

import os
import re
import signal

import numpy as np
import pytest
from processes import workers

import sureframe
from sureframe.media.decode.video import Video
from sureframe.routing.grouping import divide
from sureframe.runtime.pool import Claim, Resource, WorkerPool
from sureframe.runtime.process import WorkerLost
from sureframe.runtime.workers import Worker
from sureframe.storage.heartbeat import Stage
from sureframe.worker import open_videos
from sureframe.worker.protocol.messages import ReadRequest

import numbered
from truth import GOOD, eventually, numbers, rgb, sequential, shown, with_empty_sample, write, write_tar


@pytest.fixture
def opens(monkeypatch):
    """Grows whenever this process makes a decoder for an indexed video."""
    found, making = [], Video.new_decoder
    monkeypatch.setattr(Video, "new_decoder", lambda *args: (found.append(1), making(*args))[1])
    return found


def clips(folder, count, **options):
    return [
        write(folder / f"{clip}.mp4", numbered.encode(clip=clip, gop=2, **options)) for clip in range(count)
    ]


@pytest.mark.parametrize("path", sorted(GOOD.iterdir()), ids=lambda path: path.name)
def test_reads_in_any_order_give_what_a_fresh_read_gives(path, decoder):
    count, rng = decoder.probe(path).num_frames, np.random.default_rng(0)
    expected = decoder.sample(path, list(range(count))).frames
    reads = [[count - 1, count - 1], [0, 0], *rng.integers(count, size=(10, 2)).tolist(), [count - 1, 0]]
    with sureframe.Decoder(layout="THWC", backends=["pyav"], isolate=False, workers=1) as keeping:
        for frames in reads:
            clip = keeping.sample(path, frames)
            assert clip.frames.equal(expected[frames])
            assert not clip.warnings


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx-vp9"])
def test_a_long_file_is_opened_once_and_stays_exact(tmp_path, opens, codec):
    noise = np.random.default_rng(0).integers(256, size=(3200, 16, 3), dtype=np.uint8)
    data = numbered.encode(
        codec=codec, frames=3000, gop=6, size=(16, 16), picture=lambda at: noise[at : at + 16]
    )
    path, truth = write(tmp_path / "a.mp4", data), np.stack([rgb(frame) for frame in sequential(data)])
    starts = np.random.default_rng(1).integers(2999, size=(3, 50))
    with sureframe.Decoder(layout="THWC", backends=["pyav"], isolate=False, workers=1) as decoder:
        assert decoder.sample(path, [5, 6]).info.numbering == "table"
        opens.clear()
        for row in [*starts, *starts, np.array([0, 2998, 0])]:
            pairs = np.stack([row, row + 1], 1)
            assert (decoder.sample_batch([path] * len(row), pairs).frames.numpy() == truth[pairs]).all()
    assert len(opens) == 1


def test_files_are_kept_without_an_index_cache(tmp_path, opens):
    (path,) = clips(tmp_path, 1)
    with sureframe.Decoder(layout="THWC", backends=["pyav"], isolate=False, index_cache=False) as decoder:
        for frame in (9, 30, 4, 17, 22):
            assert shown(decoder.sample(path, [frame]).frames) == [(frame, 0)]
        assert len(opens) == 1
        write(path, numbered.encode(clip=5, frames=50))
        assert shown(decoder.sample(path, [45]).frames) == [(45, 5)]


def test_a_batch_mixes_known_new_and_bad_files(tmp_path):
    paths = clips(tmp_path, 3)
    with sureframe.Decoder(layout="THWC", backends=["pyav"], workers=2) as decoder:
        decoder.sample_batch(paths[:2], [0, 1])
        sources = [paths[1], b"", paths[0], paths[2], paths[1], paths[0]]
        batch = decoder.sample_batch(sources, [[row + 3] for row in range(6)])
        assert batch.ok.tolist() == [True, False, True, True, True, True]
        assert shown(batch.frames[batch.ok, 0]) == [(3, 1), (5, 0), (6, 2), (7, 1), (8, 0)]
        assert decoder.stats.samples == {"pyav": 7}
        with pytest.raises(IndexError, match="40 frames"):
            decoder.sample_batch(paths, [[0], [40], [1]])


@pytest.mark.parametrize("how", ["in place", "renamed over", "in place with its old date", "relinked"])
def test_a_file_that_changed_is_noticed(tmp_path, how):
    old, new = (numbered.encode("mov", "v210", clip=clip, pix_fmt="yuv422p10le", frames=4) for clip in (1, 2))
    path = tmp_path / "link.mov"
    path.symlink_to(target := write(tmp_path / "a.mov", old))
    with sureframe.Decoder(layout="THWC", backends=["pyav"], isolate=False) as decoder:
        assert [shown(decoder.sample(path, [3]).frames) for _ in range(2)] == [[(3, 1)]] * 2
        before = target.stat()
        if how == "renamed over":
            write(tmp_path / "b", new).replace(target)
        elif how == "relinked":
            path.unlink()
            path.symlink_to(write(tmp_path / "b", new))
        else:
            target.write_bytes(new)
            os.utime(target, ns=(0, before.st_mtime_ns + ("old" not in how)))
        assert shown(decoder.sample_batch([path] * 2, [3]).frames[:, 0]) == [(3, 2)] * 2


def test_a_file_that_grew_went_or_was_damaged_gets_its_own_verdict(tmp_path):
    grown, gone, emptied, _ = paths = clips(tmp_path, 4)
    with sureframe.Decoder(layout="THWC", backends=["pyav"], workers=1) as decoder:
        for _ in range(2):
            decoder.sample_batch(paths, [1])
        write(grown, numbered.encode(frames=60)), gone.unlink(), write(emptied, b"")
        batch = decoder.sample_batch(paths, [[50], [1], [1], [1]])
        assert [error and error.reason for error in batch.errors] == [None, "missing", "empty", None]
        assert numbers(batch.frames[batch.ok, 0]) == [50, 1]
        assert [entry.source for entry in decoder.quarantine.entries()] == [str(emptied)]


def test_damage_that_a_later_read_meets_is_masked(tmp_path):
    data = numbered.encode()
    at, size = numbered.packet_spans(data)[30]
    path = write(tmp_path / "a.mp4", numbered.overwrite(data, at + size // 2, bytes(64)))
    with sureframe.Decoder(backends=["pyav"], isolate=False) as decoder:
        assert [decoder.sample(path, [frame]).mask.item() for frame in (1, 2, 30, 30)] == [
            True,
            True,
            False,
            False,
        ]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_group_costs_no_row_and_blames_no_file(tmp_path, fate):
    paths, others = clips(tmp_path, 2), workers()
    with sureframe.Decoder(layout="THWC", backends=["pyav"], workers=1, timeout=1) as decoder:
        for _ in range(2):
            decoder.sample_batch(paths, [1])
        (worker,) = workers() - others
        worker.send_signal(fate)
        assert shown(decoder.sample_batch(paths, [7]).frames[:, 0]) == [(7, 0), (7, 1)]
        assert decoder.quarantine.entries(None) == []


def test_a_worker_holds_no_file_between_requests(tmp_path):
    paths, others = clips(tmp_path, 2), workers()
    with sureframe.Decoder(backends=["pyav"], workers=1) as decoder:
        for _ in range(3):
            decoder.sample_batch(paths, [1])
        (worker,) = workers() - others
        assert eventually(lambda: not [file for file in worker.open_files() if file.path.endswith(".mp4")])


def test_only_so_many_videos_stay_open(tmp_path, opens, monkeypatch):
    monkeypatch.setattr(open_videos, "_MOST_VIDEOS", 2)
    paths = clips(tmp_path, 3)
    with sureframe.Decoder(layout="THWC", backends=["pyav"], isolate=False) as decoder:
        for path in paths:
            decoder.sample(path, [9])
        opens.clear()
        for clip in (0, 1, 0, 1, 2, 1, 0):
            assert shown(decoder.sample(paths[clip], [9]).frames) == [(9, clip)]
    assert len(opens) == 4


def test_a_loader_s_later_epochs_equal_its_first_and_read_tar_members(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{clip}.mp4": numbered.encode(clip=clip) for clip in range(5)})
    crop = sureframe.RandomResizedCrop(32, flip=0.5)
    with sureframe.VideoDataset(str(shard), sureframe.Window(2), crop=crop, isolate=False) as dataset:
        loader, epochs = sureframe.VideoLoader(dataset, 4, True, seed=0), []
        for _ in range(3):
            loader.set_epoch(0)
            epochs.append([(batch.ids.tolist(), batch.frames.tolist()) for batch in loader])
    assert epochs[0] == epochs[1] == epochs[2]


def test_a_claim_goes_to_the_worker_that_it_prefers_unless_another_would_be_idle():
    pool, cpu = WorkerPool(object), Claim(Resource(True), 2)
    first, second = pool.first_workers(2)
    for age, prefers in enumerate((second, second, first, second)):
        pool.enqueue(age, age, cpu._replace(prefers=prefers))
    leases = pool.grant()
    assert [(lease.task, lease.worker) for lease in leases] == [(0, second), (2, first)]
    pool.release(leases[1])
    assert [(lease.task, lease.worker) for lease in pool.grant()] == [(1, first)]


def test_a_sampler_function_is_called_once_for_each_sample(tmp_path):
    (path,), choices = clips(tmp_path, 1), iter([[1], [2], [999], [3], [4], list(range(40)) * 9, [5]])
    with sureframe.Decoder(layout="THWC", backends=["pyav"], isolate=False) as decoder:

        def last_frame():
            return numbers(decoder.sample(path, lambda info: next(choices)).frames[-1:])[0]

        assert [last_frame(), last_frame()] == [1, 2]
        with pytest.raises(IndexError):
            last_frame()
        assert [last_frame() for _ in range(4)] == [3, 4, 39, 5]


def test_a_numbering_that_any_reader_disproves_is_dropped(tmp_path):
    path = write(tmp_path / "a.mp4", with_empty_sample())
    with sureframe.Decoder(backends=["pyav"], isolate=False) as decoder:
        assert [decoder.sample(path, [2000]).info.num_frames for _ in range(2)] == [3010] * 2
        assert sum(1 for _ in decoder.windows(path, 1, step=1009)) == 3
        assert decoder.sample(path, [2000]).info.num_frames == 3009


def test_a_change_of_mpeg4_encoder_gives_the_sequential_pixels_in_any_order(tmp_path):
    data = numbered.encode("avi", "mpeg4")
    name = re.search(rb"\0\0\x01\xb2(Lavc[^\0]*)", data)[1]
    half = numbered.packet_spans(data)[20][0]
    data = data[:half] + data[half:].replace(name, b"XviD0050".ljust(len(name)))
    path, truth = write(tmp_path / "a.avi", data), [rgb(frame) for frame in sequential(data)]
    with sureframe.Decoder(layout="THWC", backends=["pyav"], isolate=False) as decoder:
        for frame in (12, 12, 32, 12):
            assert (decoder.sample(path, [frame]).frames[0].numpy() == truth[frame]).all()


def test_the_oldest_claim_is_passed_over_only_so_often():
    pool, cpu, served = WorkerPool(object), Claim(Resource(True), 1), []
    held, idle = pool.first_workers(2)
    pool.take(held)
    for age in range(100):
        pool.enqueue(age, age, cpu._replace(prefers=idle if age else held))
    while leases := pool.grant():
        served.append(leases[0].task)
        pool.release(leases[0])
    assert served.index(0) < 40


@pytest.mark.parametrize("has_frame_cache", [False, True])
def test_a_numbering_that_another_process_disproves_is_dropped(tmp_path, has_frame_cache):
    path = write(tmp_path / "a.mp4", with_empty_sample())
    frame_cache = tmp_path / "frames" if has_frame_cache else None
    with sureframe.Decoder(backends=["pyav"], workers=2, frame_cache=frame_cache) as decoder:

        def counts():
            return {info.num_frames for info in decoder.sample_batch([path] * 4, [2000]).infos}

        assert [counts() for _ in range(4)] == [{3010}] * 4
        sureframe.sample(path, [1009], isolate=False)
        assert counts() == {3009}


def test_a_file_that_is_replaced_after_its_second_crash_is_read_and_not_blamed(tmp_path, monkeypatch):
    (path,) = clips(tmp_path, 1)
    call = Worker.call
    losses = []

    def crashing(worker, request, *rest):
        if not isinstance(request, ReadRequest) or len(losses) == 2:
            return call(worker, request, *rest)
        losses.append(1)
        if len(losses) == 2:
            write(tmp_path / "new", numbered.encode(clip=7)).replace(path)
        worker.stage_of_failure = Stage.FRAMES
        raise WorkerLost("crash", "the decoder was killed by SIGSEGV")

    monkeypatch.setattr(Worker, "call", crashing)
    with sureframe.Decoder(backends=["pyav"], isolate=False) as decoder:
        assert shown(decoder.sample(path, [3]).frames) == [(3, 7)]
        assert decoder.quarantine.entries(None) == []


def test_a_subclass_that_cant_reach_a_worker_is_refused_by_name(tmp_path):
    class Mine(sureframe.Uniform):
        pass

    class MyCrop(sureframe.RandomCrop):
        pass

    paths = clips(tmp_path, 1)
    for sampler in (Mine(2), sureframe.Views(Mine(2), 2), lambda info: Mine(2)):
        with pytest.raises(ValueError, match="Mine is not allowed"):
            sureframe.Decoder(isolate=False).sample_batch(paths, sampler)
    with pytest.raises(ValueError, match="MyCrop is not allowed"):
        sureframe.sample(paths[0], 2, crop=MyCrop(32), isolate=False)


def test_a_batch_takes_no_more_requests_than_workers_however_its_files_are_spread():
    first = [("a", row) for row in range(10)] + [("b", row) for row in range(10, 19)]
    second = [("c", row) for row in range(19, 32)]
    groups = divide({"first": first, "second": second}, 16)
    assert [(group.worker, sorted(group.rows)) for group in groups] == [
        ("first", list(range(16))),
        ("second", list(range(16, 32))),
    ]
