"""However a reader is walked, and wherever it is taken, frame i is the i-th of a sequential decode."""

import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import processes
import psutil
import pytest
import torch

import sureframe
from sureframe import VideoReader

import numbered
from truth import (
    BROKEN,
    DEGRADED,
    GOOD,
    difference,
    numbers,
    rgb,
    sequential,
    shown,
    with_empty_sample,
    write,
)

H264 = GOOD / "h264.mp4"


def walk(count, seed):
    """Loops with several steps, in both directions, between jumps."""
    rng = random.Random(seed)
    for step in (1, 3, -1, 0, 1, 11):
        start = rng.randrange(count)
        yield from (number for number in (start + step * at for at in range(9)) if 0 <= number < count)


@pytest.mark.parametrize(
    "name",
    [
        "av1.mp4",
        "h264_edit_list.mp4",
        "h264_intra_refresh.mp4",
        "h264_one_frame.mp4",
        "h264_open_gop.mp4",
        "h264_raw.h264",
        "h264_setup_change.mkv",
        "hevc_open_gop.mkv",
        "mpeg2.ts",
        "mpeg4_b_frames.avi",
        "vp9.webm",
    ],
)
def test_any_walk_gives_the_frames_of_a_sequential_decode(name):
    truth = numbers([rgb(frame) for frame in sequential(GOOD / name)])
    with VideoReader(GOOD / name) as reader:
        assert len(reader) == len(truth)
        assert numbers(list(reader)) == truth
        wanted = list(walk(len(truth), name))
        assert numbers([reader[number] for number in wanted]) == [truth[number] for number in wanted]
        assert [
            number for at in range(0, len(truth), 7) for number in numbers(reader[at : at + 7].frames)
        ] == truth


def test_keys_are_those_of_a_list():
    reader = VideoReader(H264)
    truth = list(range(40))
    for key in (slice(None), slice(5, 100, 7), slice(None, None, -9), slice(-3, None)):
        assert numbers(reader[key].frames) == truth[key]
        assert reader[key].indices.tolist() == truth[key]
    for key in ([3, -1, 3], (3, -1, 3), np.array([3, -1, 3]), torch.tensor([3, -1, 3])):
        assert numbers(reader[key].frames) == [3, 39, 3]
    assert numbers([reader[-2], reader[np.int32(4)], reader[torch.tensor(6)]]) == [38, 4, 6]
    assert reader[5:5].frames.shape == reader[[]].frames.shape == (0, 3, 144, 256)
    for key in (40, -41, [0, 40]):
        with pytest.raises(IndexError, match="has 40 frames"):
            reader[key]
    for key in (1.0, "1", None, [0.5], [[1]], torch.ones(40, dtype=torch.bool)):
        with pytest.raises(TypeError, match="not a frame number"):
            reader[key]


def test_times_and_keyframes_are_the_streams():
    path = GOOD / "h264_variable_rate.mp4"
    frames = list(sequential(path))
    reader = VideoReader(path)
    assert reader.timestamps.tolist() == pytest.approx([frame.time - frames[0].time for frame in frames])
    assert reader.keyframes.tolist() == [number for number, frame in enumerate(frames) if frame.key_frame]
    assert reader.info == sureframe.probe(path)


@pytest.mark.parametrize("name", ["h264_open_gop.mp4", "hevc_open_gop.mkv"])
def test_an_open_gops_keyframe_is_not_one_of_its_leading_frames(name):
    truth = [number for number, frame in enumerate(sequential(GOOD / name)) if frame.key_frame]
    assert VideoReader(GOOD / name).keyframes.tolist() == truth


@pytest.mark.parametrize("layout", ["TCHW", "THWC", "CTHW"])
def test_a_frame_that_was_read_ahead_is_a_slot_of_the_clip(layout):
    crop = sureframe.RandomResizedCrop(32, flip=0.5)
    reader = VideoReader(H264, layout=layout, crop=crop, dtype=torch.float32, mean=0.4, std=0.2)
    assert torch.equal(torch.stack(list(reader), layout.index("T")), reader[:].frames)


def test_changing_a_frame_changes_no_other():
    reader = VideoReader(H264)
    for number in range(20):
        reader[number].zero_()
        assert numbers([reader[number]]) == [number]


def test_a_loop_decodes_each_picture_about_once(pictures_decoded):
    reader = VideoReader(numbered.encode(frames=120, gop=120, size=(48, 64)), isolate=False)
    assert numbers([reader[number] for number in range(120)]) == list(range(120))
    assert len(pictures_decoded) < 135


def test_it_survives_a_killed_worker():
    reader = VideoReader(H264)
    found = []
    for number in range(40):
        if number in (3, 17):
            for worker in processes.workers():
                worker.kill()
        found.append(reader[number])
    assert numbers(found) == list(range(40))


class Frames(torch.utils.data.Dataset):
    def __init__(self, readers):
        self.readers = readers

    def __len__(self):
        return 40

    def __getitem__(self, number):
        return torch.stack([reader[number] for reader in self.readers])


def test_readers_of_any_source_survive_a_fork_and_pickling(tmp_path, monkeypatch):
    data = H264.read_bytes()
    monkeypatch.chdir(write(tmp_path / "here" / "a.mp4", data).parent)
    with open("a.mp4", "rb") as file, fsspec.open("a.mp4") as opened:
        readers = [VideoReader(source) for source in ("a.mp4", data, io.BytesIO(data), file, opened)]
    monkeypatch.chdir(tmp_path)
    # Each is in the middle of a loop, with frames read ahead.
    assert [numbers(Frames(readers)[number]) for number in range(6)] == [[number] * 5 for number in range(6)]
    readers += pickle.loads(pickle.dumps(readers))
    loader = torch.utils.data.DataLoader(Frames(readers), None, sampler=range(6, 14), num_workers=2)
    assert [numbers(frames) for frames in loader] == [[number] * 10 for number in range(6, 14)]
    assert numbers(Frames(readers)[6]) == [6] * 10


def test_a_buffer_may_be_used_again_once_it_is_open():
    buffer = bytearray(H264.read_bytes())
    readers = [VideoReader(buffer), VideoReader(memoryview(buffer))]
    buffer[:] = bytes(len(buffer))
    assert numbers(Frames(pickle.loads(pickle.dumps(readers)))[6]) == [6, 6]


def test_threads_share_a_reader():
    reader = VideoReader(H264)
    walks = [list(walk(40, seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda wanted: numbers([reader[number] for number in wanted]), walks))
    assert found == walks


def test_many_readers_share_the_workers_and_hold_no_descriptor(tmp_path):
    clips = [numbered.encode(frames=4, size=(48, 64), clip=clip) for clip in range(3)]
    VideoReader(H264, workers=1)[0]
    before = processes.workers()
    descriptors = psutil.Process().num_fds()
    readers = [VideoReader(write(tmp_path / f"{at}.mp4", clips[at % 3]), workers=1) for at in range(150)]
    for number in range(2):
        assert shown([reader[number] for reader in readers]) == [(number, at % 3) for at in range(150)]
    assert processes.workers() <= before
    assert psutil.Process().num_fds() <= descriptors


def test_a_replaced_file_is_an_error_and_is_not_blamed(tmp_path):
    path = write(tmp_path / "a.mp4", H264)
    reader = VideoReader(path, quarantine=tmp_path / "q")
    reader[0]
    write(tmp_path / "b.mp4", numbered.encode(clip=1)).replace(path)
    with pytest.raises(sureframe.StorageError, match="changed"):
        reader[20]
    assert shown([VideoReader(path, quarantine=tmp_path / "q")[20]]) == [(20, 1)]


@pytest.mark.parametrize("index_cache", [True, False])
@pytest.mark.parametrize("name", ["damaged_frame.mp4", "lost_frame.mp4", "cut_off_h264.mp4"])
def test_damage_is_masked_as_in_a_sample_and_an_unmasked_frame_is_logged(name, index_cache, events):
    reader = VideoReader(DEGRADED / name, index_cache=index_cache)
    frames = list(reader)
    truth = sureframe.sample(DEGRADED / name, list(range(len(reader))), index_cache=False)
    assert reader.info.damage
    assert torch.equal(reader[:].mask, truth.mask)
    assert difference(torch.stack(frames), truth.frames).max() == 0
    assert len(events("damaged_frame")) == int(not truth.mask.all())


def test_the_length_follows_a_corrected_index():
    data = with_empty_sample()
    reader = VideoReader(data, layout="THWC")
    assert len(reader) == 3010
    truth = np.stack([rgb(frame) for frame in sequential(data)])
    assert difference(torch.stack(list(reader)), truth).max() <= 1
    assert len(reader) == len(reader.timestamps) == 3009
    assert len(VideoReader(data, index_cache=False)[1000:].frames) == 2009
    assert VideoReader(data, index_cache=False)[[1009, -1]].indices.tolist() == [1009, 3008]
    with pytest.raises(IndexError, match="has 3009 frames"):
        VideoReader(data, index_cache=False)[[1009, 3009]]


def test_what_cannot_work_is_refused():
    with pytest.raises(sureframe.VideoError):
        VideoReader(BROKEN / "web_page.mp4")
    for name, value in {"tolerance": 2, "short": "zeros", "frame_cache": True}.items():
        with pytest.raises(ValueError, match=name):
            VideoReader(H264, **{name: value})
    with VideoReader(H264) as reader:
        pass
    with pytest.raises(ValueError, match="closed"):
        reader[0]
