"""Describes what a release offers, as plain data. test_released.py compares today's answers with stored ones.

To pin a new release, run this file on that release's code:

    python tests/released.py tests/stored/VERSION /data

The second folder must not exist. The stored ledger and records name the videos that are put there.
"""

import dataclasses
import enum
import inspect
import json
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import typer

sys.path.append(str(Path(__file__).parent.parent / "fixtures"))

import sureframe
from sureframe import Uniform, Window
from sureframe.cli.app import app

from truth import BROKEN, DEGRADED, GOOD, cli, write

DATASET = {
    "cat/sound.mp4": GOOD / "h264.mp4",
    "cat/page.mp4": BROKEN / "web_page.mp4",
    "dog/sound.webm": GOOD / "vp9.webm",
    "dog/cut.mp4": DEGRADED / "cut_off_h264.mp4",
}
INDEXED = [GOOD / "h264_open_gop.mp4", GOOD / "h264_raw.h264", DEGRADED / "lost_frame.mp4"]
PICTURES = {
    "h264.mp4": {"size": 24, "crop": 20},
    "hevc_hdr.mp4": {"size": (20, 20), "fit": "pad", "layout": "CTHW"},
    "h264_rotated_90.mov": {"size": (18, 30), "fit": "stretch", "antialias": False},
    "h264_bt709_full_range.mp4": {"crop": (16, 32), "layout": "THWC"},
}


def parameters(call):
    """Each parameter's name, kind and default, in order."""
    return [
        [name, found.kind.name, None if found.default is found.empty else repr(found.default)]
        for name, found in inspect.signature(call).parameters.items()
    ]


def signatures():
    """By dotted name: the parameters of each public callable, and None for any other public member."""
    found = {}
    for name in sureframe.__all__:
        value = getattr(sureframe, name)
        found[name] = None
        if isinstance(value, enum.EnumType):
            found |= {f"{name}.{member.name}={member.value}": None for member in value}
        elif callable(value):
            found[name] = parameters(value)
        if isinstance(value, type) and not isinstance(value, enum.EnumType):
            for member, attribute in vars(value).items():
                if not member.startswith("_"):
                    found[f"{name}.{member}"] = (
                        parameters(attribute) if inspect.isfunction(attribute) else None
                    )
            if dataclasses.is_dataclass(value):
                found |= {f"{name}.{field.name}": None for field in dataclasses.fields(value)}
    return found


def flags(command=None, path="sureframe"):
    """By command and spelling: each flag's or argument's default, and whether it is required."""
    command, found = command or typer.main.get_command(app), {}
    for parameter in command.params:
        for spelling in parameter.opts:
            found[f"{path} {spelling}"] = {"default": parameter.default, "required": parameter.required}
    for name, inner in getattr(command, "commands", {}).items():
        found |= flags(inner, f"{path} {name}")
    return found


def rows():
    """Twelve rows, of which two are bad. Bytes have the same name on every machine."""
    good = [(GOOD / name).read_bytes() for name in ("h264.mp4", "mpeg4.avi", "vp9.webm")]
    return [(b"<html>" if row in (2, 7) else good[row % 3], row) for row in range(12)]


def loader():
    dataset = sureframe.VideoDataset(rows(), Window(2), size=(16, 16), backends="pyav", seed=3)
    return sureframe.VideoLoader(dataset, 4, shuffle=True, seed=5, max_failures=1)


def epoch(batches):
    return [
        {name: getattr(batch, name).tolist() for name in ("ids", "indices", "replaced")} for batch in batches
    ]


def _random_numbers(frames):
    return torch.tensor([torch.randint(1000, ()), np.random.randint(1000), random.randrange(1000)])


def draws():
    """What fixed seeds choose."""
    video, options = GOOD / "h264.mp4", {"size": (16, 16), "backends": "pyav"}
    samplers = {
        "uniform": Uniform(6, "random", seed=1),
        "uniform by time": Uniform(6, "random", "time", seed=2),
        "window": Window(4, 2, seed=3),
        "window at a rate": Window(4, fps=10, seed=4),
    }
    found = {name: sureframe.sample(video, one, **options).indices.tolist() for name, one in samplers.items()}
    with sureframe.VideoDataset(rows(), Window(2), transform=_random_numbers, seed=7, **options) as dataset:
        for number in (0, 3):
            dataset.set_epoch(number)
            items = [dataset[row] for row in (0, 1, 5)]
            found[f"dataset, epoch {number}"] = [[i["indices"].tolist(), i["frames"].tolist()] for i in items]
    with loader() as batches:
        for number in (0, 2):
            batches.set_epoch(number)
            found[f"loader, epoch {number}"] = epoch(batches)
    sampler = sureframe.FrameSampler(Window(2), seed=9, **options)
    found["FrameSampler"] = sampler({"path": [source for source, _ in rows()[:2]]})["indices"].tolist()
    return found


def pictures():
    return {
        name: sureframe.sample(GOOD / name, 2, backends="pyav", **options).frames.numpy()
        for name, options in PICTURES.items()
    }


def write_dataset(folder):
    for name, source in DATASET.items():
        write(folder / "in" / name, source)
    return folder / "in"


def record(target, scratch):
    target.mkdir(parents=True)
    for name, describe in {"signatures": signatures, "flags": flags, "draws": draws}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in describe().items())
        (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    np.savez_compressed(target / "pictures.npz", **pictures())

    with loader() as batches:
        batches.set_epoch(2)
        next(iter(batches))
        (target / "loader_state.json").write_text(json.dumps(batches.state_dict()) + "\n")
    for path in INDEXED:
        sureframe.probe(path.read_bytes(), index_cache=target / "index")

    scratch.mkdir()
    data = write_dataset(scratch)
    sureframe.scan(data, target / "quarantine", index_cache=False)
    options = {"quarantine": target / "quarantine", "crop": 8, "on_damage": "reject", "index_cache": False}
    with sureframe.Decoder(**options) as decoder:
        decoder.sample_batch([b"<html>", b"", INDEXED[2].read_bytes(), data / "absent.mp4"], 1)
        decoder.quarantine.release(b"")
    sureframe.prepare(data, scratch / "prepared", size=32, fps=10, index_cache=False)
    cli("sample", data / "cat", "--out", scratch / "sampled", "--index-cache", "off")
    for name in ("prepared", "sampled"):
        shutil.copytree(scratch / name / ".sureframe", target / name)
    shutil.rmtree(scratch)


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
