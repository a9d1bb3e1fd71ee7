"""``sureframe doctor``."""

from __future__ import annotations

import contextlib
import os
import platform
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Annotated

import av
from typer import Argument, Option

from sureframe.backends import registry, testclip
from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.engine import cpus
from sureframe.engine.engine import Engine
from sureframe.engine.settings import make_settings
from sureframe.errors import Reason, SureframeError
from sureframe.faults import FAULTS
from sureframe.jobs.store import Record
from sureframe.sampling.listed import Indices
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.uniform import Uniform
from sureframe.storage.sources import key_of
from sureframe.version import __version__

_PACKAGES = ("av", "numpy", "torch", "nvidia-dali-cuda120", "nvidia-dali-cuda130", "ray")
_MOST_TIMED = 20
_TIMED_ROUNDS = 3


def doctor(
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="Your own files or folders, to time.")
    ] = None,
    frames: Annotated[int, Option("--frames", "-n", min=1, help="Frames in each timed sample.")] = 8,
    size: Annotated[int, Option(help="The short side of each timed sample.")] = 256,
    backends: Annotated[str, Option(help="Which to examine.")] = ",".join([*registry.DEFAULT, "dali-cpu"]),
    json: shared.Json = False,
) -> None:
    """Show which backends work here, for which codecs, and how fast they are on your files."""
    terminal.route_events(quiet=True)
    os.environ.setdefault(
        "SVT_LOG", "0"
    )  # The AV1 encoder, which makes a test clip, would print its settings.
    sources = shared.expand(inputs or [])
    sources = sources[:: -(-len(sources) // _MOST_TIMED) or 1]
    states: dict[str, dict[str, Record]] = {}
    timings: dict[str, dict[str, float | str]] = {source: {} for source in sources}
    for name in (name.strip() for name in backends.split(",")):
        with contextlib.closing(
            Engine(make_settings(size=size, backends=(name,), index_cache=False))
        ) as engine:
            states[name] = {codec: _state(engine, codec) for codec in testclip.CODECS}
            if any(state["ok"] for state in states[name].values()):
                for source in sources:
                    timings[source][name] = _milliseconds(engine, source, frames)
    versions = dict(_versions())
    if json:
        timed = [{"source": key_of(source), "milliseconds": found} for source, found in timings.items()]
        terminal.show_json(
            {"versions": versions, "cpus": cpus.fair_share(), "backends": states, "timings": timed}
        )
        return
    terminal.say(
        ", ".join(f"{name} {version}" for name, version in versions.items()) + f"; {cpus.fair_share()} CPUs"
    )
    terminal.say()
    rows = ([codec, *(_word(found[codec]) for found in states.values())] for codec in testclip.CODECS)
    terminal.show_table(("codec", *states), rows)
    for name, found in states.items():
        causes = {
            (state["message"], state["fix"]) for state in found.values() if state.get("fix") is not None
        }
        for message, fix in sorted(causes):
            terminal.say()
            terminal.say(f"{name}: {message}. {fix}".strip())
    terminal.say()
    if not sources:
        terminal.say("To time each backend, give your own files: sureframe doctor FILE...")
        return
    timed_backends = list(timings[sources[0]])
    terminal.say(f"Milliseconds for {frames} frames, best of {_TIMED_ROUNDS}:")
    times = ([os.path.basename(key_of(source)), *found.values()] for source, found in timings.items())
    terminal.show_table(("file", *timed_backends), times)


def _versions() -> Iterator[tuple[str, str]]:
    yield "sureframe", __version__
    yield "Python", platform.python_version()
    yield "FFmpeg", av.ffmpeg_version_info
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            yield package, metadata.version(package)
    with contextlib.suppress(OSError), open("/sys/module/nvidia/version") as file:
        yield "NVIDIA driver", file.read().strip()


def _state(engine: Engine, codec: str) -> Record:
    """Whether the backend decodes the codec, found by sampling a test clip in the usual way."""
    backend = engine.settings.backends[0]
    try:
        engine.run(engine.sample(testclip.encoded(codec), SampleRequest(Indices(testclip.WANTED))))
        fault = None
    except SureframeError as error:
        fault = error
    found = engine.runtime.breaker.why_off(backend, codec) or fault
    if found is None:
        return {"ok": True}
    needs_fixing = found.reason is not Reason.UNSUPPORTED_CODEC
    fix = FAULTS[found.reason].fix if needs_fixing else None
    return {"ok": False, "reason": found.reason, "message": found.message, "fix": fix}


def _word(state: Record) -> str:
    return "ok" if state["ok"] else "-" if state["fix"] is None else str(state["reason"])


def _milliseconds(engine: Engine, source: str, frames: int) -> float | str:
    backend = engine.settings.backends[0]
    times: list[float] = []
    # The first samples are compared with the CPU's, which would count against a GPU.
    while len(times) < _TIMED_ROUNDS:
        try:
            is_checked = engine.runtime.breaker.is_check_due(
                backend, engine.run(engine.index(source)).info.codec
            )
            started = time.perf_counter()
            if engine.run(engine.sample(source, SampleRequest(Uniform(frames)))).backend != backend.name:
                return Reason.MISMATCH
        except SureframeError as error:
            return error.reason
        if not is_checked:
            times.append(time.perf_counter() - started)
    return round(1000 * min(times), 1)
