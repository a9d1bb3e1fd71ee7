"""``sureframe quarantine list | retry | release | rebase``."""

from __future__ import annotations

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from json import loads
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Exit, Option, Typer

from sureframe.audit.outcomes import OutcomeCounts, failure, success
from sureframe.audit.rebase import job as rebase_job
from sureframe.audit.rebase.same_file import Match
from sureframe.audit.runner import require_writable
from sureframe.audit.store import Record
from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.cli.examples import example_of
from sureframe.ledger.entry import Entry
from sureframe.ledger.ledger import Quarantine
from sureframe.media.container.demuxer import StreamLimits
from sureframe.options.settings import make_settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, Read
from sureframe.reading.sample import Sample
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.uniform import Uniform
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import is_reopenable, resolve

app = Typer(
    help="List, retry, release and rebase the ledger's verdicts.",
    no_args_is_help=True,
    epilog=example_of("quarantine"),
)

_REQUESTS_AT_ONCE = 16
_NEXT: dict[str, str] = {
    Match.SAME: "",
    Match.DIFFERENT: "The next scan examines them.",
    Match.UNPROVEN: "Nothing shows that they are the same, so the next scan examines them.",
    Match.ABSENT: "They are not at the new place.",
    Match.UNREACHABLE: "They could not be read. Run this again.",
}

Folder = Annotated[str, Argument(metavar="DIR", help="The quarantine folder.")]
Sources = Annotated[list[str] | None, Argument(metavar="[SOURCE]...", help="Paths, or names from `list`.")]
ReasonFilter = Annotated[str | None, Option(help="Only files with this reason.")]


@app.command("list", epilog=example_of("quarantine list"))
def list_entries(
    folder: Folder,
    status: Annotated[
        Literal["quarantined", "degraded", "unreachable", "all"], Option(help="Which files to list.")
    ] = "quarantined",
    reason: ReasonFilter = None,
    json: shared.Json = False,
) -> None:
    """Show each file's verdict. Those that have lapsed are left out."""
    ledger = _open(folder)
    if status == "all":
        stored = ledger.entries(("quarantined", "degraded", "unreachable"))
    else:
        stored = ledger.entries(status)
    stored = _chosen(stored, None, reason)
    entries = _holding(ledger, stored)
    if json:
        terminal.show_json([vars(entry) for entry in entries])
    else:
        for entry in entries:
            terminal.say(f"{entry.status:<12} {entry.reason:<17} {entry.source}: {entry.message}")
        terminal.note(f"{len(entries)} files")
    if len(entries) < len(stored):
        terminal.note(
            f"Not listed: {len(stored) - len(entries)} with a lapsed verdict, which `scan` judges again"
        )


@app.command(epilog=example_of("quarantine retry"))
def retry(
    context: Context,
    folder: Folder,
    sources: Sources = None,
    reason: ReasonFilter = None,
    strict: shared.Strict = False,
    json: shared.Json = False,
    workers: shared.Workers = None,
    timeout: shared.Timeout = RetryPolicy.timeout,
    on_damage: shared.OnDamage = "salvage",
    stream: shared.Stream = None,
    images: shared.Images = False,
    max_pixels: shared.MaxPixels = StreamLimits.max_pixels,
    max_frames: shared.MaxFrames = StreamLimits.max_frames,
) -> None:
    """Decode quarantined and unreachable files in full. Those that pass leave the quarantine."""
    ledger = _open(folder)
    require_writable(folder)
    chosen = _chosen(ledger.entries(("quarantined", "unreachable")), sources, reason)
    readable = [entry.source for entry in chosen if is_reopenable(entry.source)]
    if len(readable) < len(chosen):
        terminal.note(
            f"{len(chosen) - len(readable)} can't be read from their names alone; `release` them instead"
        )
    options: dict[str, Any] = shared.decoder_options(context.params) | {"index_cache": False}
    engine = Engine(
        make_settings(size=(32, 32), backends=("pyav",), quarantine=folder, **options), ledger=ledger
    )

    def one(source: str, call: CallOptions) -> Stages[Record]:
        call = replace(call, audit=True, ignore_quarantine=True)
        (found,) = yield from engine.read([Read(source, SampleRequest(Uniform(8)))], call)
        if not isinstance(found, Sample):
            return {"source": source, **failure(found)}
        return {"source": source, **success(found.info, "; ".join(found.warnings))}

    results = []
    with closing(engine), terminal.progress("Retrying") as progress:
        outcomes = OutcomeCounts(len(readable), progress)
        for result in engine.map(one, readable):
            results.append(result)
            outcomes.add(result)
    counts = outcomes.statuses
    if json:
        terminal.show_json(
            {"counts": counts, "files": sorted(results, key=lambda result: str(result["source"]))}
        )
    else:
        terminal.show_table(("now", "files"), counts.items())
    if strict and counts["ok"] < len(results):
        raise Exit(1)


@app.command(epilog=example_of("quarantine release"))
def release(
    folder: Folder,
    sources: Sources = None,
    reason: ReasonFilter = None,
    everything: Annotated[bool, Option("--all", help="Release every quarantined file.")] = False,
    json: shared.Json = False,
) -> None:
    """Forget verdicts, so that the next run tries those files again."""
    if not (sources or reason or everything):
        raise BadParameter("name the sources, or give --reason or --all")
    ledger = _open(folder)
    if sources:
        chosen = _chosen(ledger.entries(("quarantined", "degraded", "unreachable", "ok")), sources, reason)
        counted = {entry.source for entry in chosen}
    else:
        chosen = _chosen(ledger.entries("quarantined"), None, reason)
        # A lapsed verdict is cancelled too, since it may hold for another machine's decoder, but it kept no file out.
        counted = {entry.source for entry in _holding(ledger, chosen)}
    released = [entry.source for entry in chosen if ledger.release(entry.source) and entry.source in counted]
    if json:
        terminal.show_json({"released": released})
    else:
        terminal.say(f"Released {len(released)} files")


@app.command(epilog=example_of("quarantine rebase"))
def rebase(
    folder: Folder,
    old: Annotated[str, Argument(metavar="OLD", help="The folder, archive or URL where the dataset was.")],
    new: Annotated[str, Argument(metavar="NEW", help="Where it is now.")],
    keep: Annotated[bool, Option("--keep", help="Keep the old place's records as well.")] = False,
    quick: Annotated[
        bool, Option("--quick", help="Don't compare files with their originals: scan those instead.")
    ] = False,
    storage_options: Annotated[
        str | None, Option(metavar="JSON", help="fsspec's options for both places, such as an endpoint.")
    ] = None,
    json: shared.Json = False,
) -> None:
    """Carry verdicts and scan results over to a dataset that has moved or been copied."""
    _open(folder)
    with terminal.progress("Comparing") as progress:
        result = rebase_job.rebase(
            folder,
            old,
            new,
            keep=keep,
            quick=quick,
            storage_options=_parse_object(storage_options),
            progress=progress,
        )
    if json:
        terminal.show_json(vars(result))
    else:
        counts = (item for item in result.counts.items() if item[1] or item[0] == Match.SAME)
        terminal.show_table(("now", "files", ""), ((*item, _NEXT[item[0]]) for item in counts))
    if result.stale_input is not None:
        terminal.note(
            f"warning: {result.stale_input} still leads to the old place: update its paths, "
            "or give `report` the new manifest as --input"
        )
    if result.counts[Match.UNREACHABLE]:
        raise Exit(1)


def _parse_object(text: str | None) -> dict[str, Any]:
    """The error doesn't repeat the text, which may hold a secret."""
    try:
        found = {} if text is None else loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise BadParameter("it is not a JSON object", param_hint="--storage-options")
    return found


def _holding(ledger: Quarantine, entries: list[Entry]) -> list[Entry]:
    """The entries that have not lapsed. Each may cost a request, so several are checked at once."""
    local = {entry.source: ledger.has_lapsed(entry) for entry in entries if os.path.isabs(entry.source)}
    others = [entry for entry in entries if entry.source not in local]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        lapsed = local | dict(
            zip((entry.source for entry in others), pool.map(ledger.has_lapsed, others), strict=True)
        )
    return [entry for entry in entries if not lapsed[entry.source]]


def _open(folder: str) -> Quarantine:
    terminal.route_events()
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "no such quarantine folder; a clean run makes none", folder)
    return Quarantine(folder)


def _name_among(known: dict[str, Entry], source: str) -> str:
    found = resolve(source, RetryPolicy())
    return next((name for name in (source, found.key, *found.former_keys) if name in known), found.key)


def _chosen(entries: list[Entry], sources: list[str] | None, reason: str | None) -> list[Entry]:
    if sources:
        known = {entry.source: entry for entry in entries}
        names = [_name_among(known, source) for source in sources]
        for name in names:
            if name not in known:
                raise ValueError(f"the ledger has no verdict on {name}")
        entries = [known[name] for name in dict.fromkeys(names)]
    return [entry for entry in entries if reason in (None, entry.reason)]
