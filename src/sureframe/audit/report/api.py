"""``sureframe.report``: what the command of that name shows and writes, for a program."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Self

from sureframe import arguments
from sureframe.audit.report.clean_manifest import CleanManifest, write_clean_manifest
from sureframe.audit.report.exports import each_row
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.page import write_page
from sureframe.audit.report.row_filter import Unchecked
from sureframe.audit.scan.inputs import EVERY_SPLIT, scanned_inputs
from sureframe.manifests.files import absolute
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions
from sureframe.options.keywords import Folder
from sureframe.storage.keys.redaction import redact

FILMSTRIPS = 200


def report(
    quarantine: Folder,
    input: Folder | None = None,
    *,
    root: Folder | None = None,
    path: str | None = None,
    label: str | None = None,
    start: str | None = None,
    end: str | None = None,
    format: ListFormat | None = None,
    split: str | None = None,
    images: bool = False,
) -> Report:
    """Read what scans or a training run have found: broken files, copies, leaks and blank clips.

    Args:
        quarantine: The folder that ``scan`` or a dataset was given.
        input: Count only this dataset's rows. None takes every input that was scanned.
        root, path, label, start, end, format, split, images: How to read ``input``, where that differs from its scan.

    Returns:
        An object whose ``summary`` is the dict that ``sureframe report --json`` prints, whose ``rows()`` yields a dict
        for each row, and which can ``write_clean_manifest`` and ``write_html``.

    Raises:
        FileNotFoundError: There is no such folder or input.
        ValueError: An option for reading ``input`` is given without it.

    Example:
        >>> _ = sureframe.scan("train.csv", "quarantine/")
        >>> found = sureframe.report("quarantine/")
        >>> found.summary["counts"]["quarantined"], sum(row["status"] == "ok" for row in found.rows())
        (1, 2)
    """
    if root is not None:
        root = os.fsdecode(root)
    reading = ManifestOptions(root, path, label, start, end, format, split, images)
    for name, value in vars(reading).items():
        if value and input is None:
            raise ValueError(f"{name} is not allowed without input, since it says how to read that")
    return Report(open_findings(quarantine, input, reading))


def open_findings(quarantine: Folder, input: Folder | None, reading: ManifestOptions) -> Findings:
    """An input that was scanned is read as it was then, but for the options that are given now."""
    folder = os.path.expanduser(os.fsdecode(quarantine))
    if input is None:
        return Findings(folder)
    name = os.fsdecode(input)
    reading = replace(reading, split=reading.split or EVERY_SPLIT)
    given = {option: value for option, value in vars(reading).items() if value}
    for scanned in scanned_inputs(folder):
        if (scanned.path, scanned.reading.split) == (redact(absolute(name)), reading.split):
            reading = replace(scanned.reading, **given)
    return Findings(folder, Manifest(name, reading))


class Report:
    """What was known of a dataset when ``sureframe.report`` was called. Use it from one thread.

    Attributes:
        summary: The dict that ``sureframe report --json`` prints.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.summary = findings.summary()

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yield a flat dict for each row of each input, as ``pandas.DataFrame`` takes them.

        It has the row's ``input``, ``source``, ``label``, ``start``, ``end`` and ``out_of_range``, and its file's
        columns in ``sureframe report --csv``. ``duplicate_group``, ``near_duplicate_group`` and ``leak`` count from 1
        in the summary's lists, or are None.
        """
        return each_row(self._findings)

    def write_clean_manifest(
        self,
        path: Folder,
        drop: str | Collection[str] = (),
        *,
        min_duration: float | None = None,
        min_size: int | None = None,
        unchecked: Unchecked = "refuse",
    ) -> CleanManifest:
        """Write the input without its bad rows, as ``sureframe report --clean-manifest`` does.

        Args:
            path: The file to write.
            drop: More to leave out, such as ``["near_duplicates", "leaks", "degraded"]``.
            min_duration: Leave out rows of fewer seconds.
            min_size: Leave out videos whose short side has fewer pixels.
            unchecked: Whether to ``"refuse"``, ``"keep"`` or ``"drop"`` rows that have not been checked.

        Returns:
            An object with the number of rows ``kept``, those ``dropped`` by cause, and any ``lost_classes``.

        Raises:
            ValueError: An argument is not allowed, a row is unchecked, or no one input was chosen. Nothing is written.
        """
        if isinstance(drop, str):
            drop = [name.strip() for name in drop.split(",")]
        return write_clean_manifest(
            self._findings, os.fsdecode(path), drop, unchecked, min_duration=min_duration, min_size=min_size
        )

    def write_html(self, path: Folder, filmstrips: int = FILMSTRIPS) -> None:
        """Write one page that works offline. Each of its parts shows frames of about ``filmstrips`` files."""
        write_page(self._findings, os.fsdecode(path), arguments.integer("filmstrips", filmstrips, 0))

    def close(self) -> None:
        """Free its temporary tables now. ``summary`` stays."""
        self._findings.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
