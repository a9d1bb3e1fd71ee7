"""``sureframe report``."""

from __future__ import annotations

import sys
from contextlib import closing
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Exit, Option

from sureframe.audit.report import exports
from sureframe.audit.report.api import FILMSTRIPS, open_findings
from sureframe.audit.report.clean_manifest import write_clean_manifest
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.overview import finding_lines, leak_lines, notes, row_totals
from sureframe.audit.report.page import write_page
from sureframe.audit.report.row_filter import DROPPABLE, Rules
from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.manifests.rows import ManifestOptions
from sureframe.storage.keys.redaction import redact

StartColumn = Annotated[
    str | None, Option(help="The column of each span's start.", rich_help_panel="Manifest")
]
EndColumn = Annotated[str | None, Option(help="The column of each span's end.", rich_help_panel="Manifest")]
Split = Annotated[str | None, Option(help="The split to take, or 'all'.", rich_help_panel="Manifest")]

_WORST_CLASSES = 5
_CONFLICTS_SHOWN = 5
_FILES_OF_A_CONFLICT = 5
_LEAKS_SHOWN = 5


def report(
    folder: Annotated[
        str, Argument(metavar="DIR", help="The quarantine folder of a scan or a training run.")
    ],
    json: shared.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print one row for each file.")] = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Write one self-contained page.")] = None,
    filmstrips: Annotated[
        int | None,
        Option(min=0, help=f"How many files each part of the page shows frames of. Default: {FILMSTRIPS}."),
    ] = None,
    clean_manifest: Annotated[
        str | None, Option(metavar="FILE", help="Write the manifest less its bad rows.")
    ] = None,
    drop: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help=f"Also leave these out of the clean manifest: {', '.join(DROPPABLE)}."),
    ] = None,
    min_duration: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Also leave out rows that are shorter.")
    ] = None,
    min_size: Annotated[
        int | None, Option(min=0, metavar="PIXELS", help="Also leave out videos whose short side is smaller.")
    ] = None,
    unchecked: Annotated[
        Literal["refuse", "keep", "drop"] | None,
        Option(help="What the clean manifest does about rows that have not been checked. Default: refuse."),
    ] = None,
    strict: shared.Strict = False,
    input: Annotated[
        str | None, Option(help="The dataset, if it is not the only one scanned.", rich_help_panel="Manifest")
    ] = None,
    root: shared.Root = None,
    path: shared.PathColumn = None,
    label: shared.LabelColumn = None,
    start: StartColumn = None,
    end: EndColumn = None,
    format: shared.ListFormat = None,
    split: Split = None,
    images: shared.Images = False,
) -> None:
    """Show what is broken, repeated or blank, and what to do about it."""
    terminal.route_events()
    if json and csv:
        raise BadParameter("both print to stdout: choose one", param_hint="--json and --csv")
    rules = Rules(_names(drop or []), unchecked or "refuse", min_duration, min_size)
    reading = ManifestOptions(root, path, label, start, end, format, split, images)
    cleaning = {"drop": drop, "unchecked": unchecked, "min-duration": min_duration, "min-size": min_size}
    _require("--clean-manifest FILE", clean_manifest, cleaning)
    _require("--html FILE", html, {"filmstrips": filmstrips})
    _require("--input", input, {name: value for name, value in vars(reading).items() if value})
    if filmstrips is None:
        filmstrips = FILMSTRIPS
    with closing(open_findings(folder, input, reading)) as findings:
        if findings.is_elsewhere:
            terminal.note(
                f"warning: {folder} says nothing of any file in {redact(input or '')}. "
                "If the dataset has moved, run `sureframe quarantine rebase` first."
            )
        summary = findings.summary()
        if clean_manifest is not None:
            _clean(findings, clean_manifest, rules)
        if html is not None:
            write_page(findings, html, filmstrips)
            terminal.note(f"Wrote {html}")
        if csv:
            exports.write_csv(findings, sys.stdout)
        elif json:
            terminal.show_json(summary)
        else:
            _show(summary, has_good_files=findings.has_good_files)
    if strict and (summary["problems"] or summary["lapsed"]):
        raise Exit(1)


def _require(needed: str, given: object, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None and given is None:
            raise BadParameter(f"it needs {needed}", param_hint=f"--{name}")


def _names(given: list[str]) -> list[str]:
    names = [name.strip().replace("-", "_") for text in given for name in text.split(",")]
    for name in names:
        if name not in DROPPABLE:
            raise BadParameter(
                f"{name!r} is not a finding: give any of {', '.join(DROPPABLE)}", param_hint="--drop"
            )
    return names


def _clean(findings: Findings, path: str, rules: Rules) -> None:
    written = write_clean_manifest(findings, path, **vars(rules))
    line = f"Wrote {path}: {written.kept} rows kept, {written.dropped.total()} dropped"
    if written.dropped:
        causes = ", ".join(f"{cause} {count}" for cause, count in written.dropped.most_common())
        line += f" ({causes})"
    terminal.note(line)
    if written.kept_unchecked:
        terminal.note(f"warning: {written.kept_unchecked} of the rows that were kept have not been checked")
    if written.unchecked_elsewhere:
        terminal.note(
            f"warning: {written.unchecked_elsewhere} files of other inputs have not been checked for leaks"
        )
    if written.lost_classes:
        shown = ", ".join(written.lost_classes[:_WORST_CLASSES])
        terminal.note(
            f"warning: no row is left of {len(written.lost_classes)} of the classes ({shown}): "
            "give your datasets the same classes=, so that their ids agree"
        )
    if not findings.is_scanned:
        terminal.note("It lacks only the bad files that training has met. A scan checks every row.")
    if written.needs_root:
        terminal.note(f"Its paths are unchanged, so read it with root={redact(findings.manifest().root)!r}")
    if written.lost_credentials:
        terminal.note("warning: its URLs lack their credentials, so sign them again or give storage_options")


def _show(summary: dict[str, Any], *, has_good_files: bool) -> None:
    terminal.show_table(("status", "files"), summary["counts"].items())
    if has_good_files:
        for line in row_totals(summary["rows"], summary["skipped"]):
            terminal.say(line)
    else:
        terminal.say("Good files are counted only by a scan, or with --input.")
    if summary["problems"]:
        terminal.say()
        terminal.show_table(
            ("status", "reason", "files", "what to do"), (row.values() for row in summary["problems"])
        )
    worst = [found for found in summary["classes"] if found["lost"]][:_WORST_CLASSES]
    if worst:
        terminal.say()
        rows = ((c["label"], f"{c['lost'] / c['files']:.0%} ({c['lost']} of {c['files']})") for c in worst)
        terminal.show_table(("class", "lost"), rows)
    show_findings(summary)


def _show_leaks(summary: dict[str, Any]) -> None:
    leaks = summary["leaks"] or []
    for line in leak_lines(summary)[:_LEAKS_SHOWN]:
        terminal.say(line)
    for leak in leaks[:_LEAKS_SHOWN]:
        # One file is named for each input.
        files: dict[str, str] = {}
        for name, source in zip(leak["inputs"], leak["sources"], strict=True):
            files.setdefault(name, source)
        terminal.say("  " + " and ".join(dict.fromkeys(files.values())) + f" ({leak['kind']})")
    if len(leaks) > _LEAKS_SHOWN:
        terminal.say("  The report's --json and --html list the rest.")


def show_findings(summary: dict[str, Any]) -> None:
    terminal.say()
    terminal.show_table(("finding", "count", "what to do"), finding_lines(summary))
    for note in notes(summary):
        terminal.say(note)
    _show_leaks(summary)
    conflicts = summary["label_conflicts"] or []
    if conflicts:
        terminal.say(f"Labels disagree in {len(conflicts)} of the groups of copies:")
    for conflict in conflicts[:_CONFLICTS_SHOWN]:
        # One file is named for each label.
        files = dict(zip(conflict["labels"][::-1], conflict["sources"][::-1], strict=True))
        labels = [label for label in dict.fromkeys(conflict["labels"]) if label is not None]
        terminal.say("  " + ", ".join(f"{files[label]} ({label})" for label in labels[:_FILES_OF_A_CONFLICT]))
    if len(conflicts) > _CONFLICTS_SHOWN:
        terminal.say("  The report's --json and --html list the rest.")
