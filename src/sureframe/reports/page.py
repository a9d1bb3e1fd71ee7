"""Writes the report as one HTML page that needs no network."""

from __future__ import annotations

import os

import jinja2

from sureframe.reports.advice import command_for
from sureframe.reports.charts import charts
from sureframe.reports.filmstrips import filmstrips
from sureframe.reports.findings import Findings
from sureframe.reports.text import printable
from sureframe.storage.atomic import atomic_text

_MAX_CLASSES = 1000


def write_page(findings: Findings, path: str, most_strips: int) -> None:
    problems = [
        (
            row["source"],
            row["status"],
            row.get("reason"),
            row.get("label"),
            row.get("message"),
            command_for(row),
        )
        for row in findings
        if row["status"] != "ok"
    ]
    degraded = [problem for problem in problems if problem[1] == "degraded"]
    strips = filmstrips([problem[0] for problem in degraded[:most_strips]])
    # Names are shown without the folder that they all share.
    base = os.path.commonprefix([problem[0] for problem in problems])  # noqa: RUF071 (URLs are among them)
    base = base[: base.rfind("/") + 1]
    summary = findings.summary()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sureframe.reports", "assets"),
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
