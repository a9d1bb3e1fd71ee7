"""Writes the report as one HTML page that needs no network."""

from __future__ import annotations

import itertools
import os

import jinja2

from sureframe.audit.report.advice import command_for
from sureframe.audit.report.charts import charts
from sureframe.audit.report.clips import ListedClip, labels_disagree
from sureframe.audit.report.filmstrips import filmstrips
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.leaks import Leak, Side
from sureframe.audit.report.near_duplicates import Copy
from sureframe.audit.report.overview import finding_lines, leak_lines, notes, row_totals
from sureframe.audit.report.tally import LAPSED
from sureframe.audit.report.text import printable
from sureframe.storage.atomic import atomic_text

_MAX_CLASSES = 1000
_MAX_LISTED = 1000
_SIDE_BY_SIDE = 4
_NAMED_IN_A_GROUP = 20


def write_page(findings: Findings, path: str, most_strips: int) -> None:
    problems = [
        (row.source, row.status, row.reason, row.label, row.message, command_for(row))
        for row in findings
        if row.status not in ("ok", LAPSED)
    ]
    tally = findings.tally
    degraded = [problem for problem in problems if problem[1] == "degraded"]
    # Groups whose labels disagree come first. Within a group, so does one row of each label.
    groups = sorted(tally.groups.values(), key=labels_disagree, reverse=True)[:_MAX_LISTED]
    groups = list(map(_each_label_first, groups))
    near_groups = sorted(tally.near_groups, key=lambda group: labels_disagree(_clips(group)), reverse=True)
    near_groups = near_groups[:_MAX_LISTED]
    leaks = [(leak, _each_input_first(leak)) for leak in findings.leaks.found[:_MAX_LISTED]]
    leaked = [[side.clip for side in sides] for _, sides in leaks]
    blanks = {
        name: [
            ListedClip(source, findings.row_of(source).label, 0.0, None) for source in sources[:_MAX_LISTED]
        ]
        for name, sources in tally.blanks.items()
    }
    pictured = [clip for clips in blanks.values() for clip in clips[:most_strips]]
    for part in (groups, list(map(_clips, near_groups)), leaked):
        pictured += _within(most_strips, [group[:_SIDE_BY_SIDE] for group in part])
    strips = filmstrips([problem[0] for problem in degraded[:most_strips]], pictured)
    beyond = tally.out_of_range[:_MAX_LISTED]
    # Names are shown without the folder that they all share.
    clips = itertools.chain(
        *groups, *map(_clips, near_groups), *leaked, *blanks.values(), (clip for clip, _ in beyond)
    )
    names = [*(problem[0] for problem in problems), *(clip.source for clip in clips)]
    base = _shared_folder(names)
    summary = findings.summary()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sureframe.audit.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["printable"] = printable
    page = environment.get_template("page.html").generate(
        name=os.path.basename(findings.folder),
        base=base,
        summary=summary,
        has_good_files=findings.has_good_files,
        classes=[found for found in summary["classes"] if found["lost"] or found["degraded"]][:_MAX_CLASSES],
        charts=charts(findings),
        finding_lines=finding_lines(summary),
        notes=notes(summary),
        row_totals=row_totals(summary["rows"], summary["skipped"]),
        groups=[
            {"clips": group[:_NAMED_IN_A_GROUP], "size": len(group), "disagrees": labels_disagree(group)}
            for group in groups
        ],
        near_groups=[
            {
                "copies": group[:_NAMED_IN_A_GROUP],
                "size": len(group),
                "disagrees": labels_disagree(_clips(group)),
            }
            for group in near_groups
        ],
        leaks=[
            {"kind": leak.kind, "sides": sides[:_NAMED_IN_A_GROUP], "size": len(sides)}
            for leak, sides in leaks
        ],
        leak_lines=leak_lines(summary),
        inputs_base=_shared_folder(summary["inputs"]),
        blanks=blanks,
        beyond=beyond,
        pictures=strips,
        strips=[
            {"name": source.removeprefix(base), "message": message, **strips[source]}
            for source, _, _, _, message, _ in degraded[:most_strips]
        ],
        rows=[
            [printable(cell or "") for cell in (source.removeprefix(base), *rest)]
            for source, *rest in problems
        ],
    )
    with atomic_text(path, "utf-8") as file:
        file.writelines(page)


def _shared_folder(names: list[str]) -> str:
    base = os.path.commonprefix(names)  # noqa: RUF071 (URLs are among them)
    return base[: base.rfind("/") + 1]


def _clips(group: list[Copy]) -> list[ListedClip]:
    return [copy.clip for copy in group]


def _each_input_first(leak: Leak) -> list[Side]:
    """So that one file of each input is among those that are shown side by side."""
    firsts = [next(side for side in leak.sides if side.input == name) for name in leak.inputs]
    return firsts + [side for side in leak.sides if side not in firsts]


def _each_label_first(group: list[ListedClip]) -> list[ListedClip]:
    firsts: dict[str | None, ListedClip] = {}
    others = []
    for clip in group:
        if clip.label in firsts:
            others.append(clip)
        else:
            firsts[clip.label] = clip
    return [*firsts.values(), *others]


def _within(most: int, groups: list[list[ListedClip]]) -> list[ListedClip]:
    """The clips of the first groups, without splitting a group."""
    found: list[ListedClip] = []
    for group in groups:
        if len(found) >= most:
            break
        found += group
    return found
