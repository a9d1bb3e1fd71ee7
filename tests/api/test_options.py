"""An option is honoured or refused, and never ignored. A new option fails these tests until it has a case."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import json
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np
import pytest
import structlog
import torch
import typer
from typer.testing import CliRunner

import sureframe
from sureframe.api.decoder import reader_of
from sureframe.api.tensor_converter import ALL_GROUPS
from sureframe.backends import PyAV
from sureframe.backends.nvdec import Nvdec
from sureframe.cli import doctor
from sureframe.cli.app import app
from sureframe.media.picture.encoding import encode_image
from sureframe.options.groups import WorkerGroup
from sureframe.options.keywords import DecoderOptions, ProbeOptions, ResultKeywords
from sureframe.options.settings import make_settings
from sureframe.reading import engine
from sureframe.routing.shared import Runtime
from sureframe.runtime.scheduler import Scheduler
from sureframe.runtime.workers import Worker
from sureframe.worker.protocol.messages import SelfTestRequest

import numbered
from servers import Server
from sounds import with_sound
from truth import BROKEN, DEGRADED, GOOD, write

H264 = GOOD / "h264.mp4"
TWO_FRAMES = GOOD / "vp9_two_frames.webm"
DAMAGED = DEGRADED / "cut_off_h264.mp4"
OPTIONS = list(inspect.signature(sureframe.Decoder).parameters)
_names = itertools.count()


@functools.cache
def interlaced():
    def combed(number):
        picture = numbered.draw(number)
        picture[1::2] = numbered.draw(number + 4)[1::2]
        return picture

    return numbered.encode("h264", frames=6, picture=combed, params="interlaced=1:tff=1")


def still():
    return encode_image(numbered.draw(0), "png")


class Own(PyAV):
    name = "own"


class Device(PyAV):
    name = "device"
    accelerated = True


def new_device():
    """Shared workers remember a backend by its name, and this one has yet to start up."""
    device = Device()
    device.name = f"device{next(_names)}"
    return device


@dataclass
class Case:
    """With ``others``, the option at ``value`` does something else than at ``start``, or else at its default."""

    value: object
    source: object = H264
    others: dict = field(default_factory=dict)
    start: object = None
    shows_in: str = "result"
    """Also ``files`` that are written, or the ``work`` that is asked of the workers."""


SCALED = {"size": 50}
FLOATS = {"dtype": torch.float32}
# Windows use a device only for a video that is shorter than one window.
ON_DEVICE = {"source": TWO_FRAMES, "others": {"backends": lambda: [new_device(), "pyav"]}}
CASES = {
    "size": Case(50),
    "crop": Case(50),
    "fit": Case("pad", others={"size": (50, 50)}),
    "antialias": Case(False, others=SCALED),
    "interpolation": Case("bicubic", others=SCALED),
    "channels": Case("gray"),
    "images": Case(True, still),
    "square_pixels": Case(False, GOOD / "h264_anamorphic.mp4"),
    "deinterlace": Case(True, interlaced),
    "hdr": Case("keep", GOOD / "hevc_hdr.mp4"),
    "audio": Case(8000, lambda: with_sound("matroska", "flac")),
    "layout": Case("CTHW"),
    "dtype": Case(torch.uint16),
    "mean": Case(0.5, others=FLOATS),
    "std": Case(0.5, others=FLOATS),
    "short": Case("zeros", TWO_FRAMES),
    "device": Case("cuda"),
    "backends": Case([Own()]),
    "schedule": Case("fastest", **ON_DEVICE),
    "gpu_sessions": Case(3, **ON_DEVICE, shows_in="work"),
    "gpu_memory": Case(1 << 30, **ON_DEVICE, shows_in="work"),
    "trust_gpu": Case(True, TWO_FRAMES, {"backends": ["nvdec"]}),
    "isolate": Case(True, shows_in="work"),
    "workers": Case(1, start=37, shows_in="work"),
    "timeout": Case(33, shows_in="work"),
    "retries": Case(1, "unavailable", start=0),
    "on_damage": Case("reject", DAMAGED),
    "tolerance": Case(0.3),
    "quarantine": Case("folder", BROKEN / "empty.mp4", shows_in="files"),
    "index_cache": Case("folder", shows_in="files"),
    "frame_cache": Case("folder", shows_in="files"),
    "stream": Case(1, GOOD / "h264_two_streams.mp4", start=0),
    "max_pixels": Case(100),
    "max_frames": Case(5),
    "max_output_bytes": Case(1000),
    "storage_options": Case({"path": str(GOOD), "target_protocol": "file"}, "dir://h264.mp4", {"retries": 0}),
}


def on_decoder(method):
    def call(source, **options):
        with sureframe.Decoder(**options) as decoder:
            return method(decoder, source)

    return call


def with_options(source, **options):
    """It is given each option that it can change."""
    changed = {name: options.pop(name) for name in list(options) if name in ResultKeywords.__annotations__}
    with sureframe.Decoder(**options) as decoder:
        return decoder.with_options(**changed).sample(source, 4)


ENTRY_POINTS = {
    "sample": lambda source, **options: sureframe.sample(source, 4, **options),
    "probe": sureframe.probe,
    "Decoder.sample": on_decoder(lambda decoder, source: decoder.sample(source, 4)),
    "Decoder.asample": on_decoder(lambda decoder, source: asyncio.run(decoder.asample(source, 4))),
    "Decoder.with_options": with_options,
    "Decoder.sample_batch": on_decoder(lambda decoder, source: decoder.sample_batch([source], 4)),
    "Decoder.windows": on_decoder(lambda decoder, source: next(decoder.windows(source, 4, 99))),
    "Decoder.probe": on_decoder(lambda decoder, source: decoder.probe(source)),
}
ABOUT_FRAMES = set(OPTIONS) - set(ProbeOptions.__annotations__)
REFUSED = {"probe": ABOUT_FRAMES, "Decoder.windows": {"tolerance", "frame_cache"}}


def described(result):
    if isinstance(result, sureframe.VideoInfo):
        return result
    tensors = [result.frames, result.indices, result.mask, result.audio]
    values = [one is not None and (one.shape, one.cpu().numpy().tobytes(), one.device) for one in tensors]
    if isinstance(result, sureframe.Clip):
        return values, result.backend.rstrip("0123456789")
    return (
        values,
        (result.backends[0] or "").rstrip("0123456789"),
        result.errors[0] and result.errors[0].message,
    )


@pytest.fixture
def work(monkeypatch):
    """How many workers of which kind were claimed, and what each decode was allowed. No result shows these."""
    seen = set()
    move, dedicated, call = Scheduler._move, Scheduler.dedicated_worker, Worker.call

    def note(claim):
        seen.add((claim.resource.isolate, claim.capacity))
        return claim

    def calling(worker, request, fetch_all, deadlines, *rest):
        if not isinstance(request, SelfTestRequest):  # Those run in the background, and may outlast a test.
            seen.add((getattr(request, "gpu", None), deadlines.timeout))
        return call(worker, request, fetch_all, deadlines, *rest)

    monkeypatch.setattr(Scheduler, "_move", lambda self, task, claim: move(self, task, note(claim)))
    monkeypatch.setattr(Scheduler, "dedicated_worker", lambda self, claim: dedicated(self, note(claim)))
    monkeypatch.setattr(Worker, "call", calling)
    return seen


def pretend_driver(monkeypatch):
    """Without a driver, nvdec is off before anyone asks whether to trust it."""
    monkeypatch.setattr(Nvdec, "preflight", lambda self: None)
    monkeypatch.setattr(engine, "SHARED", Runtime())


@contextlib.contextmanager
def served(source):
    if source != "unavailable":
        yield source() if callable(source) else source
        return
    with Server() as server:
        server.fault = lambda method, number: 503
        yield server.add("a.mp4", H264.read_bytes())


def observe(entry, case, chosen, work):
    options = {"isolate": False, "index_cache": False, **case.others, **chosen}
    options = {name: value() if callable(value) else value for name, value in options.items()}
    work.clear()
    with served(case.source) as source:
        try:
            result = described(ENTRY_POINTS[entry](source, **options))
        except sureframe.SureframeError as error:
            result = error.reason, error.message
    return {"result": result, "work": set(work), "files": os.path.isdir("folder") and os.listdir("folder")}


def test_static_checkers_see_the_options_that_the_groups_declare():
    declared = [one.name for group in ALL_GROUPS for one in fields(group)]
    assert sorted(declared) == sorted(DecoderOptions.__annotations__) == sorted(OPTIONS)


@pytest.mark.parametrize(
    ("name", "shown", "refused"),
    [
        ("Decoder", {"fit": "crop", "dtype": torch.uint8, "index_cache": True, "timeout": 60}, "sizes"),
        ("VideoDataset", {"seed": None, "dtype": torch.uint8, "retries": 4}, "sizes"),
        ("sample", {"layout": "TCHW"}, "options"),
        ("probe", {"max_frames": 5_000_000}, "size"),
        ("scan", {"depth": "sample", "fit": "stretch", "backends": ("pyav",)}, "hdr"),
        ("prepare", {"deinterlace": True, "audio": False}, "layout"),
        ("FrameSampler", {"workers": 1}, "dtype"),
    ],
)
def test_an_entry_point_shows_its_own_defaults_and_refuses_other_keywords(name, shown, refused):
    entry_point = getattr(sureframe, name)
    parameters = inspect.signature(entry_point).parameters
    assert {option: parameters[option].default for option in shown} == shown
    with pytest.raises(TypeError, match=f"^{name}.*{refused}"):
        entry_point(**{refused: None})


def test_the_defaults_that_a_decoder_shows_can_be_given_back():
    defaults = {name: one.default for name, one in inspect.signature(sureframe.Decoder).parameters.items()}
    assert reader_of(sureframe.Decoder(**defaults)).engine.settings == make_settings()


def test_every_public_method_that_reads_is_an_entry_point():
    methods = {f"Decoder.{name}" for name, value in vars(sureframe.Decoder).items() if callable(value)}
    assert {name for name in methods if "._" not in name} - set(ENTRY_POINTS) == {"Decoder.close"}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_each_option_is_honoured_or_refused(tmp_path, monkeypatch, work, entry, option):
    monkeypatch.chdir(tmp_path)
    case = CASES[option]
    if option == "trust_gpu":
        pretend_driver(monkeypatch)
    if option in REFUSED.get(entry, ()):
        with pytest.raises((TypeError, ValueError), match=option):
            ENTRY_POINTS[entry](H264, **{option: case.value})
        return
    before = observe(entry, case, {} if case.start is None else {option: case.start}, work)
    after = observe(entry, case, {option: case.value}, work)
    if entry == "Decoder.probe" and option in ABOUT_FRAMES:
        assert after == before, "a video's info is its own, whatever the decoder makes of its frames"
    else:
        assert after[case.shows_in] != before[case.shows_in]


@pytest.mark.parametrize(
    ("idle", "options"),
    [
        ("size", {"size": 64, "crop": sureframe.RandomResizedCrop(32)}),
        ("fit", {"fit": "pad", "crop": sureframe.RandomCrop(32)}),
        ("fit", {"fit": "pad", "size": sureframe.PixelBudget(10_000)}),
        ("frame_cache", {"frame_cache": "folder", "crop": sureframe.RandomCrop(32)}),
        ("mean", {"mean": 0.5}),
    ],
)
def test_an_option_that_another_would_leave_idle_is_refused(idle, options):
    with pytest.raises(ValueError, match=f"^{idle}"):
        sureframe.Decoder(**options)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize("in_memory", [True, False])
def test_a_ledger_that_is_given_is_the_one_that_is_read_and_written(tmp_path, entry, in_memory):
    ledger = sureframe.Quarantine(None if in_memory else tmp_path)
    errors = []
    for _ in range(2):
        try:
            errors += ENTRY_POINTS[entry](BROKEN / "empty.mp4", quarantine=ledger, isolate=False).errors
        except sureframe.VideoError as error:
            errors.append(error)
    (verdict,) = ledger.entries()
    assert [error.quarantined_at for error in errors] == [None, verdict.time]


@dataclass
class Flag:
    """With ``others``, the command does something else with the arguments ``value`` than with ``start``."""

    value: str = ""
    source: object = H264
    others: str = ""
    start: str = ""
    shows_in: str = "result"


DEVICE = "--backends test_options:Device,pyav"
SOUND = CASES["audio"].source
FLAGS = {
    "--out": Flag("elsewhere"),
    "--frames": Flag("3"),
    "--size": Flag("50"),
    "--crop": Flag("50"),
    "--fit": Flag("pad", others="--size 50x50"),
    "--pixel-budget": Flag("10000"),
    "--fps": Flag("2"),
    "--interpolation": Flag("bicubic", others="--size 50"),
    "--channels": Flag("gray"),
    "--images": Flag(source=still),
    "--no-square-pixels": Flag(source=GOOD / "h264_anamorphic.mp4"),
    "--deinterlace": Flag(source=interlaced),
    "--hdr": Flag("keep", GOOD / "hevc_hdr.mp4"),
    "--dtype": Flag("uint16"),
    "--audio": Flag("8000", SOUND),
    "--audio-channels": Flag("own", SOUND, "--audio own"),
    "--audio-track": Flag("1", SOUND, "--audio 8000"),
    "--layout": Flag("CTHW"),
    "--format": Flag("sheet"),
    "--tolerance": Flag("0.3"),
    "--backends": Flag("test_options:Own"),
    "--schedule": Flag("fastest", others=DEVICE),
    "--gpu-sessions": Flag("3", others=DEVICE, shows_in="work"),
    "--gpu-memory": Flag("1000000000", others=DEVICE, shows_in="work"),
    "--trust-gpu": Flag(others="--backends nvdec,pyav --json"),
    "--quarantine": Flag("folder", BROKEN / "empty.mp4", shows_in="files"),
    "--strict": Flag(source=DAMAGED),
    "--full": Flag(source=DEGRADED / "damaged_frame.mp4"),
    "--json": Flag(),
    "--verbose": Flag(source=DAMAGED, shows_in="log"),
    "--workers": Flag("37", shows_in="work"),
    "--timeout": Flag("33", shows_in="work"),
    "--on-damage": Flag("reject", DAMAGED),
    "--stream": Flag("1", GOOD / "h264_two_streams.mp4", start="--stream 0"),
    "--max-pixels": Flag("100"),
    "--max-frames": Flag("5"),
    "--index-cache": Flag("folder", shows_in="files"),
    "--frame-cache": Flag("folder", shows_in="files"),
}


def flags_of(command):
    """For a pair such as --square-pixels and --no-square-pixels, the one that is not the default."""
    parameters = typer.main.get_command(app).commands[command].params
    return [(one.secondary_opts or one.opts)[0] for one in parameters if one.param_type_name == "option"]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs a command in this process, with no workers to start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(WorkerGroup.__init__.__kwdefaults__, "isolate", False)
    yield lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    structlog.reset_defaults()


def contents(path):
    if path.suffix != ".npz":
        return path.read_bytes()
    with np.load(path) as arrays:
        return {name: (array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("name", "flag"), [(name, flag) for name in ("sample", "probe") for flag in flags_of(name)]
)
def test_each_flag_is_honoured(command, monkeypatch, work, name, flag):
    case = FLAGS[flag]
    if flag == "--trust-gpu":
        pretend_driver(monkeypatch)
    needed = "--index-cache off " + ("--out out" if name == "sample" else "--json" * (flag == "--stream"))
    seen = []
    for chosen in (case.start, f"{flag} {case.value}"):
        work.clear()
        source = write(Path("video"), case.source()) if callable(case.source) else case.source
        done = command(name, source, *f"{needed} {case.others} {chosen}".split())
        written = {one.name: contents(one) for one in Path("out").glob("[!.]*")}
        seen.append(
            {
                "result": (done.exit_code, done.stdout, written),
                "log": re.sub(r".*files/s.*", "", done.stderr),
                "work": set(work),
                "files": os.path.isdir("folder") and os.listdir("folder"),
            }
        )
    assert 2 not in (seen[0]["result"][0], seen[1]["result"][0]), "the arguments are wrong"
    assert seen[0][case.shows_in] != seen[1][case.shows_in]


def test_each_flag_of_doctor_is_honoured(command, monkeypatch):
    assert flags_of("doctor") == ["--frames", "--size", "--backends", "--json"]
    monkeypatch.setattr(doctor, "_FORMATS", {"h264": doctor._FORMATS["h264"]})
    shapes = set()
    sample = engine.Engine.sample

    def sampling(*given):
        found = yield from sample(*given)
        shapes.add(found.pixels.shape)
        return found

    monkeypatch.setattr(engine.Engine, "sample", sampling)
    done = command("doctor", H264, "--frames", 3, "--size", 36, "--backends", "pyav", "--json")
    assert list(json.loads(done.stdout)["backends"]) == ["pyav"]
    assert (3, 3, 36, 64) in shapes


@pytest.mark.parametrize(
    "arguments",
    [
        "sample video --out out --audio-channels 2",
        "sample video --out out --layout THWC --format sheet",
        "sample video --out out --dtype uint16 --format sheet",
        "sample video --out out --audio 8000 --format sheet",
        "sample video --out out --pixel-budget 10000 --size 50",
        "doctor --frames 3",
        "doctor --size 50",
    ],
)
def test_a_flag_that_would_be_idle_is_refused(command, arguments):
    idle = arguments.removeprefix("sample video --out out").removeprefix("doctor").split()[0]
    with pytest.raises(ValueError, match=idle):
        command(*arguments.split())
