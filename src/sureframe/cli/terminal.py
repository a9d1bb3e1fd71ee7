"""Results go to stdout and everything else to stderr. Users' text is never read as markup."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import structlog
import typer
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text
from structlog.typing import EventDict

from sureframe.audit.outcomes import Progress
from sureframe.audit.report.text import printable
from sureframe.backends import registry
from sureframe.backends.cuda import process

_LOG_EVERY = 10.0
_IN_RESULTS = frozenset({"quarantined", "degraded", "unreachable", "sample_failed", "worker_lost"})
"""The warnings that a command's own results cover. It shows all others."""


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def say(text: str = "") -> None:
    print(printable(text))


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for name in header:
        is_number = name in ("files", "count")
        justify: Literal["left", "right"] = "right" if is_number else "left"
        table.add_column(name, overflow="fold", justify=justify)
    for row in rows:
        table.add_row(*map(_cell, row))
    width = None
    if not sys.stdout.isatty():
        width = 10_000  # In a pipe, a row stays on one line.
    console = Console(width=width)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _cell(value: object) -> Text:
    if value is None:
        return Text()
    return Text(printable(value))


def route_events(*, verbose: bool = False, quiet: bool = False) -> None:
    """Send log events to stderr: all of them, none, or by default those that the results don't cover."""

    @functools.cache
    def note_no_gpu() -> None:
        note("This machine has no NVIDIA GPU driver, so GPU decoding is off.")

    def write(_: object, level: str, event: EventDict) -> EventDict:
        name = event.pop("event")
        if verbose:
            note(" ".join([name, *(f"{key}={value!r}" for key, value in event.items())]))
        elif name == "backend_off" and level == "warning" and not quiet:
            if event["backend"] in registry.ON_GPU and not process.has_driver():
                note_no_gpu()
            else:
                note(f"{event['backend']} is off ({event['reason']}): {event['message']}.")
        elif level == "warning" and name not in _IN_RESULTS and not quiet:
            note(f"warning: {name}: {'; '.join(map(str, event.values()))}")
        raise structlog.DropEvent

    structlog.configure(processors=[write])


class _Rate(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(f"{task.finished_speed or task.speed or 0:.1f} files/s")


@contextmanager
def progress(verb: str) -> Iterator[Progress]:
    """Show a bar on a terminal. In a log, write a line every ten seconds and one at the end."""
    console = Console(stderr=True)
    columns = (
        bars.TextColumn(verb),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        _Rate(),
        bars.TimeRemainingColumn(),
    )
    bar = bars.Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task(verb, total=None)
    logged = 0.0

    def update(done: int, total: int) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total)
        elapsed = bar.tasks[0].elapsed or 0.0
        if not console.is_terminal and done and (done == total or elapsed > logged + _LOG_EVERY):
            logged = elapsed
            rate = done / max(elapsed, 1e-3)
            note(f"{verb} {done}/{total}, {rate:.1f} files/s, {(total - done) / rate:.0f} s left")

    if console.is_terminal:
        with bar:
            yield update
    else:
        yield update


def finish(counts: Mapping[str, int], *, strict: bool) -> None:
    """Exit with 1 if nothing was usable, or if ``strict`` and anything was wrong."""
    total = sum(counts.values())
    has_usable = counts["ok"] > 0 or counts["degraded"] > 0
    if (total and not has_usable) or (strict and counts["ok"] < total):
        raise typer.Exit(1)
