"""``sureframe report``."""

from __future__ import annotations

import os
import sys
from collections import Counter
from contextlib import closing
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions
from sureframe.reports import exports
from sureframe.reports.advice import FINDINGS
from sureframe.reports.clean_manifest import write_clean_manifest
from sureframe.reports.findings import Findings
from sureframe.reports.overview import finding_lines, notes
from sureframe.reports.page import write_page

StartColumn = Annotated[
    str | None, Option(help="The column of each span's start.", rich_help_panel="Manifest")
]
EndColumn = Annotated[str | None, Option(help="The column of each span's end.", rich_help_panel="Manifest")]

_WORST_CLASSES = _CONFLICTS_SHOWN = _FILES_OF_A_CONFLICT = 5


def report(
    folder: Annotated[
        str, Argument(metavar="DIR", help="The quarantine folder of a scan or a training run.")
    ],
    json: shared.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print one row for each file.")] = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Write one self-contained page.")] = None,
    filmstrips: Annotated[
        int, Option(min=0, help="How many files each part of the page shows frames of.")
    ] = 200,
    clean_manifest: Annotated[
        str | None, Option(metavar="FILE", help="Write the manifest less its bad rows.")
    ] = None,
    drop: Annotated[
        list[str] | None,
        Option(metavar="NAMES", help=f"Also leave these out of the clean manifest: {', '.join(FINDINGS)}."),
    ] = None,
    strict: shared.Strict = False,
    input: Annotated[
        str | None, Option(help="The dataset, if it was not scanned.", rich_help_panel="Manifest")
    ] = None,
    root: shared.Root = None,
    path: shared.PathColumn = None,
    label: shared.LabelColumn = None,
    start: StartColumn = None,
    end: EndColumn = None,
    format: shared.ListFormat = None,
) -> None:
    """Show what is broken, repeated or blank, and what to do about it."""
    terminal.route_events()
    if json and csv:
        raise BadParameter("both print to stdout: choose one", param_hint="--json and --csv")
    dropped = _names(drop or [])
    if drop is not None and clean_manifest is None:
        raise BadParameter("it needs --clean-manifest FILE", param_hint="--drop")
    manifest = (
        None if input is None else Manifest(input, ManifestOptions(root, path, label, start, end, format))
    )
    with closing(Findings(folder, manifest)) as findings:
        if findings.is_elsewhere:
            terminal.note(
                f"warning: {folder} says nothing of any file in {input}. "
                "If the dataset has moved, run `sureframe quarantine rebase` first."
            )
        summary = findings.summary()
        if clean_manifest is not None:
            _clean(findings, clean_manifest, dropped, summary)
        if html is not None:
            write_page(findings, html, filmstrips)
            terminal.note(f"Wrote {html}")
        if csv:
            exports.write_csv(findings, sys.stdout)
        elif json:
            terminal.show_json(summary)
        else:
            _show(summary, has_good_files=findings.has_good_files)
    if strict and summary["problems"]:
        raise Exit(1)


def _names(given: list[str]) -> list[str]:
    names = [name.strip().replace("-", "_") for text in given for name in text.split(",")]
    for name in names:
        if name not in FINDINGS:
            raise BadParameter(
                f"{name!r} is not a finding: give any of {', '.join(FINDINGS)}", param_hint="--drop"
            )
    return names


def _clean(findings: Findings, path: str, drop: list[str], summary: dict[str, Any]) -> None:
    causes = Counter[str]()
    kept, dropped = write_clean_manifest(findings, path, drop, causes)
    why = ", ".join(f"{cause} {count}" for cause, count in causes.most_common())
    terminal.note(f"Wrote {path}: {kept} rows kept, {dropped} dropped" + f" ({why})" * bool(why))
    if summary["lapsed"]:
        terminal.note(
            f"warning: {summary['lapsed']} files whose verdicts have lapsed were kept unchecked: scan again"
        )
    if findings.unknown_rows:
        terminal.note(
            f"warning: {findings.unknown_rows} rows were kept unchecked, since their files were not scanned where "
            "the manifest says they are: correct its paths, or scan again"
        )
    for name in drop:
        if unchecked := summary["needs_scan"].get(name):
            terminal.note(
                f"warning: {unchecked} files have not been checked for {name}: they need a new scan"
            )
    manifest = findings.manifest()
    if manifest.files and not manifest.is_sharded and os.path.dirname(os.path.abspath(path)) != manifest.root:
        terminal.note(f"Its paths are unchanged, so read it with root={manifest.root!r}")


def _show(summary: dict[str, Any], *, has_good_files: bool) -> None:
    terminal.show_table(("status", "files"), summary["counts"].items())
    if not has_good_files:
        terminal.say("Good files are counted only by a scan, or with --input.")
    if summary["problems"]:
        terminal.say()
        terminal.show_table(
            ("status", "reason", "files", "what to do"), (row.values() for row in summary["problems"])
        )
    if worst := [found for found in summary["classes"] if found["lost"]][:_WORST_CLASSES]:
        terminal.say()
        rows = ((c["label"], f"{c['lost'] / c['files']:.0%} ({c['lost']} of {c['files']})") for c in worst)
        terminal.show_table(("class", "lost"), rows)
    show_findings(summary)


def show_findings(summary: dict[str, Any]) -> None:
    terminal.say()
    terminal.show_table(("finding", "count", "what to do"), finding_lines(summary))
    for note in notes(summary):
        terminal.say(note)
    conflicts = summary["label_conflicts"] or []
    if conflicts:
        terminal.say(f"Labels disagree in {len(conflicts)} of the groups of duplicates:")
    for conflict in conflicts[:_CONFLICTS_SHOWN]:
        # One file is named for each label.
        files = dict(zip(conflict["labels"][::-1], conflict["sources"][::-1], strict=True))
        labels = [label for label in dict.fromkeys(conflict["labels"]) if label is not None]
        terminal.say("  " + ", ".join(f"{files[label]} ({label})" for label in labels[:_FILES_OF_A_CONFLICT]))
    if len(conflicts) > _CONFLICTS_SHOWN:
        terminal.say("  The report's --json and --html list the rest.")
