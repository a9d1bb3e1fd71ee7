"""``sureframe report``."""

from __future__ import annotations

import os
import sys
from contextlib import closing
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions
from sureframe.reports import exports
from sureframe.reports.clean_manifest import write_clean_manifest
from sureframe.reports.findings import Findings
from sureframe.reports.page import write_page

_WORST_CLASSES = 5


def report(
    folder: Annotated[
        str, Argument(metavar="DIR", help="The quarantine folder of a scan or a training run.")
    ],
    json: shared.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print one row for each file.")] = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Write one self-contained page.")] = None,
    filmstrips: Annotated[int, Option(min=0, help="How many degraded files the page shows frames of.")] = 200,
    clean_manifest: Annotated[
        str | None, Option(metavar="FILE", help="Write the manifest less its bad rows.")
    ] = None,
    strict: shared.Strict = False,
    input: Annotated[
        str | None, Option(help="The dataset, if it was not scanned.", rich_help_panel="Manifest")
    ] = None,
    root: shared.Root = None,
    path: shared.PathColumn = None,
    label: shared.LabelColumn = None,
    format: shared.ListFormat = None,
) -> None:
    """Show what is broken, why, and what to do about it."""
    terminal.route_events()
    if json and csv:
        raise BadParameter("both print to stdout: choose one", param_hint="--json and --csv")
    manifest = None if input is None else Manifest(input, ManifestOptions(root, path, label, format=format))
    with closing(Findings(folder, manifest)) as findings:
        if clean_manifest is not None:
            _clean(findings, clean_manifest)
        if html is not None:
            write_page(findings, html, filmstrips)
            terminal.note(f"Wrote {html}")
        summary = findings.summary()
        if csv:
            exports.write_csv(findings, sys.stdout)
        elif json:
            terminal.show_json(summary)
        else:
            _show(summary, has_good_files=findings.has_good_files)
    if strict and summary["problems"]:
        raise Exit(1)


def _clean(findings: Findings, path: str) -> None:
    kept, dropped = write_clean_manifest(findings, path)
    terminal.note(f"Wrote {path}: {kept} rows kept, {dropped} quarantined or unreachable rows dropped")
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
