"""VideoDataset, VideoLoader and FrameSampler honour or refuse each option: for each, some value changes the result."""

import inspect
import io
import os
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import sureframe
from sureframe import FrameSampler, VideoDataset, VideoLoader, Window
from sureframe.options.keywords import DecoderOptions, EngineOptions
from sureframe.reading.video_read import VideoRead

from own_backends import Counting
from sounds import with_sound
from truth import DEGRADED, GOOD, write

VIDEO = GOOD / "h264.mp4"
USUAL = {"size": (24, 24), "isolate": False, "index_cache": False, "backends": "pyav"}
FLOATS = {"dtype": torch.float32}


def still():
    file = io.BytesIO()
    PIL.Image.new("RGB", (32, 32), "red").save(file, "png")
    return file.getvalue()


# For each of the decoder's options: a value, and a case in which that value shows.
IN_THE_RESULT = {
    "size": ((16, 16), {}),
    "crop": (8, {}),
    "fit": ("pad", {}),
    "antialias": (False, {}),
    "interpolation": ("bicubic", {}),
    "square_pixels": (False, {"source": GOOD / "h264_anamorphic.mp4"}),
    "deinterlace": (True, {"source": GOOD / "h264_interlaced.ts"}),
    "hdr": ("keep", {"source": GOOD / "hevc_hdr.mp4"}),
    "channels": ("gray", {}),
    "images": (False, {"source": still(), "sampler": 1, "images": True}),
    "audio": (8000, {"source": with_sound("mp4", "aac")}),
    "layout": ("THWC", {}),
    "short": ("zeros", {"sampler": sureframe.Timestamps([0, 99])}),
    "tolerance": (0.2, {}),
    "on_damage": ("reject", {"source": DEGRADED / "cut_off_h264.mp4"}),
    "stream": (1, {"source": GOOD / "h264_two_streams.mp4"}),
    "max_pixels": (1000, {}),
    "max_frames": (10, {}),
    "max_output_bytes": (100, {}),
    "backends": ([Counting()], {}),
    "quarantine": ("ledger", {"source": b"<html>"}),
    "index_cache": ("indexes", {}),
    "frame_cache": ("frames", {}),
    "dtype": (torch.float32, {}),
    "mean": (0.5, FLOATS),
    "std": (0.5, FLOATS),
    "device": ("cuda:99", {}),
}
# These change only how the work is done, which other tests show of the engine. Here they must reach it.
IN_THE_ENGINE = {
    "schedule": "fastest",
    "gpu_sessions": 3,
    "gpu_memory": 1 << 30,
    "trust_gpu": True,
    "isolate": True,
    "workers": 7,
    "timeout": 99,
    "retries": 9,
    "storage_options": {"anon": True},
}


def through_dataset(source, sampler, **options):
    with VideoDataset([source], sampler, **options) as dataset:
        return dataset[0]


def through_loader(source, sampler, **options):
    with VideoLoader(VideoDataset([source], sampler, **options), max_failures=1) as loader:
        (batch,) = loader
    return {"frames": batch.frames, "audio": batch.audio}


def through_frame_sampler(source, sampler, **options):
    result = FrameSampler(sampler, **options)({"path": [source]})
    return {"frames": result["frames"], "audio": result.get("audio", [None])[0]}


DECODER_CASES = [
    (through, name)
    for through, options in (
        (through_dataset, DecoderOptions),
        (through_loader, DecoderOptions),
        (through_frame_sampler, EngineOptions),
    )
    for name in sorted(options.__annotations__)
]


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value


@pytest.mark.parametrize(("through", "name"), DECODER_CASES)
def test_each_option_of_the_decoder_is_honoured(through, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if name in IN_THE_ENGINE:
        opened = []

        def note_settings(read):
            opened.append(read._context.settings)
            raise sureframe.StorageError("missing", "there is no need to go on")

        monkeypatch.setattr(VideoRead, "open", note_settings)
        usual = {**USUAL, "backends": None, "schedule": "ordered"}
        for options in (usual, usual, usual | {name: IN_THE_ENGINE[name]}):
            through(VIDEO, 1, **options)
        assert opened[0] == opened[1] != opened[2]
        return

    def observed(**options):
        try:
            result = plain(through(**{"source": VIDEO, "sampler": [9, 12], **USUAL, **case, **options}))
        except (ValueError, sureframe.SureframeError) as error:
            result = str(error)
        return result, os.listdir(), capsys.readouterr().out

    value, case = IN_THE_RESULT[name]
    usual = observed()
    assert isinstance(usual[0], dict)
    assert usual == observed() != observed(**{name: value})


def own_options(entry_point):
    parameters = inspect.signature(entry_point).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.default is not parameter.empty]
    return [name for name in names if name not in DecoderOptions.__annotations__]


DATASET_CASES = {
    "root": ("elsewhere", {}),
    "path": ("other", {}),
    "label": ("kind", {}),
    "start": ("mark", {}),
    "end": ("mark", {}),
    "format": ("dali", {"source": "list.txt", "format": "slowfast"}),
    "split": ("val", {"source": "splits", "split": "train"}),
    "classes": (["dog", "cat"], {}),
    "transform": (torch.neg, {}),
    "seed": (1, {"sampler": sureframe.Uniform(4, "random"), "seed": 0}),
    "on_error": ("raise", {"source": [b""]}),
    "columns": (["kind"], {}),
}


@pytest.mark.parametrize("name", own_options(VideoDataset))
@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, VideoLoader])
def test_each_option_of_a_dataset_is_honoured_in_either_loader(loader, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in ("a.mp4", "splits/train/cat/a.mp4"):
        write(Path(path), VIDEO)
    for path in ("b.mp4", "elsewhere/a.mp4", "splits/val/cat/a.mp4"):
        write(Path(path), GOOD / "h264_mirrored.mov")
    write(Path("rows.csv"), b"path,label,other,kind,mark\na.mp4,cat,b.mp4,7,0.8\n")
    write(Path("list.txt"), b"a.mp4 0 1\n")

    def observed(**options):
        dataset = VideoDataset(**{"source": "rows.csv", "sampler": 2, **USUAL, **case, **options})
        try:
            (batch,) = loader(dataset, **({"max_failures": 1} if loader is VideoLoader else {}))
        except sureframe.VideoError:
            return None
        return plain(batch if isinstance(batch, dict) else [batch.frames, batch.labels, batch.columns])

    value, case = DATASET_CASES[name]
    assert None is not observed() == observed() != observed(**{name: value})


LOADER_CASES = {
    "batch_size": 3,
    "shuffle": True,
    "seed": 1,
    "drop_last": True,
    "on_error": "replace",
    "max_failures": 0,
    "prefetch": 5,
    "distributed": False,
    "sampler": [0, 2],
    "batch_sampler": [[0, 2]],
    "transform_workers": 1,
    "collate": "list",
    "process_group": object(),
    "repeats": 2,
}


@pytest.mark.parametrize("name", own_options(VideoLoader))
def test_each_option_of_a_loader_is_honoured(name, monkeypatch):
    def observed(**options):
        started.clear()
        dataset = VideoDataset([VIDEO, b"", *[VIDEO] * 7], Window(1), transform=process_id, seed=0, **USUAL)
        usual = {"batch_size": 1 if name == "batch_sampler" else 2, "max_failures": 1, "prefetch": 1}
        try:
            loader = VideoLoader(dataset, **usual | options)
            if name == "distributed":
                return len(loader)
            return [plain([batch.frames, batch.ids, batch.indices, len(started)]) for batch in loader]
        except (ValueError, sureframe.FailureBudgetExceeded):
            return None

    def process_id(frames):
        return torch.tensor([os.getpid()])

    started = []
    start = sureframe.datasets.feeds.prefetch.Prefetcher.start
    monkeypatch.setattr(
        "sureframe.datasets.feeds.prefetch.Prefetcher.start", lambda *a: started.append(1) or start(*a)
    )
    if name == "distributed":
        for call, answer in (("is_initialized", True), ("get_rank", 0), ("get_world_size", 2)):
            monkeypatch.setattr(torch.distributed, call, lambda *_, answer=answer: answer)
    assert None is not observed() == observed() != observed(**{name: LOADER_CASES[name]})


@pytest.mark.parametrize("name", own_options(FrameSampler))
def test_each_option_of_a_frame_sampler_is_honoured(name):
    def observed(**options):
        sampler = FrameSampler(sureframe.Uniform(4, "random"), **{"seed": 0, **USUAL, **options})
        return sampler({"path": [VIDEO], "other": [b""]})["indices"].tolist()

    assert observed() == observed() != observed(**{name: {"column": "other", "seed": 1}[name]})
