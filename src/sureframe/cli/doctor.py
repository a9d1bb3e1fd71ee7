"""``sureframe doctor``."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import platform
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from typing import Annotated

import av
from typer import Argument, Option

from sureframe.audit.store import Record
from sureframe.backends import damage_test, registry, testclip
from sureframe.backends.cuda import decode_errors, driver
from sureframe.backends.cuda.process import current_gpu
from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.errors import Reason, SureframeError
from sureframe.faults import FAULTS
from sureframe.options.settings import make_settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, Read
from sureframe.reading.sample import Sample
from sureframe.routing.router import format_of
from sureframe.runtime import cpus
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.listed import Indices
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.uniform import Uniform
from sureframe.storage.sources import key_of
from sureframe.version import __version__

_PACKAGES = ("av", "numpy", "torch", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "ray")
_MOST_TIMED = 20
_TIMED_ROUNDS = 3
_RATE_SECONDS = 3
_FORMATS = testclip.clips_by_format()
_LIMITS = {
    Reason.UNSUPPORTED_CODEC,
    Reason.UNSUPPORTED_FORMAT,
    Reason.UNSUPPORTED_SIZE,
    Reason.UNSUPPORTED_COLOR,
    Reason.UNTRUSTED_TIMESTAMPS,
}
"""A backend that passes a clip on for one of these reasons is working as it should."""


def doctor(
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="Your own files or folders, to time.")
    ] = None,
    frames: Annotated[
        int | None, Option("--frames", "-n", min=1, help="Frames in each timed sample. Default: 8.")
    ] = None,
    size: Annotated[int | None, Option(help="The short side of each timed sample. Default: 256.")] = None,
    backends: Annotated[str, Option(help="Which to examine.")] = ",".join([*registry.DEFAULT, "dali-cpu"]),
    json: shared.Json = False,
) -> None:
    """Show which backends work here, for which codecs, and how fast they are on your files."""
    if not inputs and (frames is not None or size is not None):
        raise ValueError("--frames and --size are not allowed without files to time")
    frames = frames or 8
    size = 256 if size is None else size
    terminal.route_events(quiet=True)
    # The AV1 encoder, which makes a test clip, would print its settings.
    os.environ.setdefault("SVT_LOG", "0")
    sources = shared.expand(inputs or [])
    stride = max(1, math.ceil(len(sources) / _MOST_TIMED))
    sources = sources[::stride]
    states: dict[str, dict[str, Record]] = {}
    timings: dict[shared.Input, dict[str, float | str]] = {source: {} for source in sources}
    misses: dict[str, dict[str, str | None]] = {}
    gpu: Record | None = None
    for name in (name.strip() for name in backends.split(",")):
        settings = make_settings(size=size, backends=(name,), trust_gpu=True, index_cache=False)
        with contextlib.closing(Engine(settings)) as engine:
            states[name] = {codec: _state(engine, codec) for codec in _FORMATS}
            if gpu is None and name in registry.ON_GPU and states[name]["h264"]["ok"]:
                gpu = _gpu(engine)
            if name in registry.ON_GPU:
                working = [codec for codec in damage_test.CODECS if states[name][codec]["ok"]]
                misses[name] = {codec: _missed_damage(engine, codec) for codec in working}
            if any(state["ok"] for state in states[name].values()):
                for source in sources:
                    timings[source][name] = _milliseconds(engine, source, frames)
    versions = dict(_versions())
    rates = {}
    if gpu is not None and sources:
        working = [name for name in registry.ON_GPU if states.get(name, {}).get("h264", {}).get("ok")]
        rates = {
            "cpu": _rate(["pyav"], sources, frames, size),
            "together": _rate([*working, "pyav"], sources, frames, size),
        }
    if json:
        timed = [{"source": key_of(source), "milliseconds": found} for source, found in timings.items()]
        terminal.show_json(
            {
                "versions": versions,
                "cpus": cpus.fair_share(),
                "gpu": gpu,
                "backends": states,
                "sees_decode_errors": decode_errors.is_built(),
                "misses_damage": misses,
                "timings": timed,
                "samples_per_second": rates,
            }
        )
        return
    terminal.say(
        ", ".join(f"{name} {version}" for name, version in versions.items()) + f"; {cpus.fair_share()} CPUs"
    )
    if gpu is not None:
        route = "stay on it"
        if not gpu["cuda_ipc"]:
            route = "pass through the host, since CUDA IPC is not allowed"
        terminal.say(
            f"{gpu['name']}: {gpu['engines'] or 'unknown'} NVDEC engines. With device='cuda', frames {route}."
        )
    terminal.say()
    rows = ([codec, *(_word(found[codec]) for found in states.values())] for codec in _FORMATS)
    terminal.show_table(("codec", *states), rows)
    for name, found in states.items():
        causes = {
            (state["message"], state["fix"]) for state in found.values() if state.get("fix") is not None
        }
        for message, fix in sorted(causes):
            terminal.say()
            terminal.say(f"{name}: {message}. {fix}".strip())
    _show_trust(misses)
    terminal.say()
    if not sources:
        terminal.say("To time each backend, give your own files: sureframe doctor FILE...")
        return
    timed_backends = list(timings[sources[0]])
    terminal.say(f"Milliseconds for {frames} frames, best of {_TIMED_ROUNDS}:")
    times = ([os.path.basename(key_of(source)), *found.values()] for source, found in timings.items())
    terminal.show_table(("file", *timed_backends), times)
    if rates:
        terminal.say()
        terminal.say(
            f"Samples a second: {rates['cpu']} on the CPU alone, and {rates['together']} with the GPU beside it."
        )


def _versions() -> Iterator[tuple[str, str]]:
    yield "sureframe", __version__
    yield "Python", platform.python_version()
    yield "FFmpeg", av.ffmpeg_version_info
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield package, metadata.version(package)
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
        yield "NVIDIA driver", file.read().strip()


def _sample_test_clip(engine: Engine, traits: testclip.Traits, *, on_gpu: bool = False) -> Sample:
    request = SampleRequest(Indices(testclip.WANTED))
    options = CallOptions(current_gpu(), frames_on_gpu=on_gpu)
    return engine.run(engine.sample(testclip.encoded(traits), request, options))


def _state(engine: Engine, codec: str) -> Record:
    """Whether the backend decodes the codec, found by sampling test clips in the usual way."""
    backend = engine.settings.backends[0]
    breaker = engine.runtime.breaker(current_gpu())
    for is_hardest, traits in enumerate(_FORMATS[codec]):
        fault = None
        try:
            if breaker.why_off(backend) is None:
                _sample_test_clip(engine, traits)
        except SureframeError as error:
            if not (is_hardest and error.reason in _LIMITS):
                fault = error
        found = breaker.why_off(backend, codec) or fault
        if found:
            fix = None if found.reason in _LIMITS else FAULTS[found.reason].fix
            return {"ok": False, "reason": found.reason, "message": found.message, "fix": fix}
    return {"ok": True}


def _missed_damage(engine: Engine, codec: str) -> str | None:
    """Why the backend would by default get no file of that codec until it has been scanned. None if it would."""
    wary = Engine(replace(engine.settings, trust_gpu=False), engine.runtime)
    try:
        _sample_test_clip(wary, testclip.Traits(codec))
    except SureframeError as error:
        found = engine.runtime.breaker(current_gpu()).why_misses_damage(engine.settings.backends[0], codec)
        return (found or error).message
    return None


def _show_trust(misses: dict[str, dict[str, str | None]]) -> None:
    if not decode_errors.is_built() and sys.platform == "linux":
        terminal.say()
        terminal.say(f"{decode_errors.NOT_BUILT}. {decode_errors.HOW_TO_BUILD}")
    for name, by_codec in misses.items():
        if by_codec:
            terminal.say()
        for codec, why in by_codec.items():
            if why is None:
                terminal.say(f"{name} notices damage in {codec}, so it takes files that were never scanned.")
            else:
                terminal.say(
                    f"{name} may miss damage in {codec}: {why}. {FAULTS[Reason.MAY_MISS_DAMAGE].fix}"
                )


def _gpu(engine: Engine) -> Record:
    number = current_gpu()
    found = driver.properties(number)
    try:
        has_ipc = _sample_test_clip(engine, testclip.Traits("h264"), on_gpu=True).on_gpu is not None
    except SureframeError:
        has_ipc = False
    engines = engine.runtime.engines.get(number)
    return {"name": found.name, "memory": found.memory, "engines": engines, "cuda_ipc": has_ipc}


def _rate(backends: list[str], sources: list[shared.Input], frames: int, size: int) -> float:
    """Samples a second with every worker busy, once a GPU has started, or has had half a minute to."""
    settings = make_settings(size=size, backends=backends, schedule="fastest", index_cache=False)
    with contextlib.closing(Engine(settings)) as engine:

        def sample(source: shared.Input, options: CallOptions) -> Stages[Sample | SureframeError]:
            (result,) = yield from engine.read([Read(source, SampleRequest(Uniform(frames)))], options)
            return result

        with contextlib.closing(engine.map(sample, itertools.cycle(sources))) as outcomes:
            deadline = time.monotonic() + 30
            for outcome in outcomes:
                is_warm = isinstance(outcome, Sample) and (len(backends) == 1 or outcome.backend != "pyav")
                if is_warm or time.monotonic() > deadline:
                    break
            for _ in range(2):  # The first round warms the decoders.
                started = time.monotonic()
                count = 0
                while time.monotonic() < started + _RATE_SECONDS:
                    if isinstance(next(outcomes), Sample):
                        count += 1
            return round(count / (time.monotonic() - started), 1)


def _word(state: Record) -> str:
    if state["ok"]:
        return "ok"
    if state["fix"] is None:
        return "-"
    return str(state["reason"])


def _milliseconds(engine: Engine, source: shared.Input, frames: int) -> float | str:
    backend = engine.settings.backends[0]
    options = CallOptions(current_gpu())
    times: list[float] = []
    # The first samples are compared with the CPU's, which would count against a GPU.
    while len(times) < _TIMED_ROUNDS:
        try:
            codec = format_of(engine.run(engine.index(source)))
            is_checked = engine.runtime.breaker(options.gpu).is_check_due(backend, codec)
            started = time.perf_counter()
            sample = engine.run(engine.sample(source, SampleRequest(Uniform(frames)), options))
            if sample.backend != backend.name:
                return Reason.MISMATCH
        except SureframeError as error:
            return error.reason
        if not is_checked:
            times.append(time.perf_counter() - started)
    return round(1000 * min(times), 1)
