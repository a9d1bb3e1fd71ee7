"""Adds up a dataset's files in one pass: their verdicts, and the findings about those that are usable."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from sureframe.audit.copies.families import Copies
from sureframe.audit.copies.thumbnails import is_current
from sureframe.audit.outcomes import LOST, STATUSES, USABLE
from sureframe.audit.report import near_duplicates
from sureframe.audit.report.advice import FINDINGS, advice_for
from sureframe.audit.report.clips import (
    Grouper,
    ListedClip,
    clips_of,
    identity,
    is_cut_short,
    is_out_of_range,
    labels_disagree,
)
from sureframe.audit.report.leaks import Leaks
from sureframe.audit.scan.blanks import BLANKS
from sureframe.audit.scan.duplicate_candidates import Heads
from sureframe.audit.scan.row import ScanRow
from sureframe.audit.store import Record

LAPSED = "lapsed"
"""The status of a file whose verdict no longer holds, so that nothing is known of it."""
FILE_FLAGS = (*BLANKS, "hdr", "interlaced")


class Tally:
    """``knows_spans`` says that each row's spans are from a manifest, and not from what a scan stored."""

    def __init__(self, rows: Iterable[ScanRow], copies: Copies, *, knows_spans: bool) -> None:
        self.blanks: dict[str, list[str]] = {name: [] for name in BLANKS}
        self.out_of_range: list[tuple[ListedClip, float]] = []
        """Each such row, with its video's duration."""
        self.cut_short = 0
        self._knows_spans = knows_spans
        self._verdicts: Counter[tuple[str, str | None]] = Counter()
        self._classes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._rows = dict.fromkeys((*STATUSES, LAPSED), 0)
        self._nvdec: Counter[str] = Counter()
        self._depths: Counter[str] = Counter()
        self._flagged: Counter[str] = Counter()
        self._unchecked: Counter[str] = Counter()
        self._heads = Heads()
        self._in_doubt = copies.in_doubt
        family_of = {source: number for number, family in enumerate(copies.families) for source in family}
        families: defaultdict[int, list[near_duplicates.Copy]] = defaultdict(list)
        with closing(Grouper()) as grouper:
            for row in rows:
                self._add_verdict(row)
                if row.status in USABLE:
                    self._add_findings(row, grouper)
                    if row.source in family_of:
                        families[family_of[row.source]] += near_duplicates.copies_in(row)
            self.groups = dict(grouper.groups())
            """The rows that repeat each other, by their identity."""
        self.near_groups = [
            group
            for family in families.values()
            for group in near_duplicates.groups_in(family, copies.shortened)
        ]
        self._unhashed = self._heads.suspects()
        self._unchecked["duplicates"] += len(self._unhashed)

    def is_unchecked(self, row: ScanRow, finding: str) -> bool:
        """Whether a usable file needs a new scan before that finding is known of it."""
        return finding in self._unknown(row) or (finding == "duplicates" and row.source in self._unhashed)

    def _unknown(self, row: ScanRow) -> list[str]:
        """The findings that the row says nothing of."""
        unknown = [name for name in FILE_FLAGS if getattr(row, name) is None]
        if row.is_unconfirmed:
            unknown += [name for name in self.blanks if getattr(row, name)]
        if row.head_digest is None:
            unknown.append("duplicates")
        if not is_current(row.signature) or row.source in self._in_doubt:
            unknown.append("near_duplicates")
        # A scan that stored no ``latest_start`` stored no spans either.
        if row.video is None or (row.latest_start is None and not self._knows_spans):
            unknown.append("out_of_range")
        return unknown

    def _add_verdict(self, row: ScanRow) -> None:
        self._verdicts[row.status, row.reason] += 1
        self._rows[row.status] += sum(map(len, row.listings.values()))
        if row.depth is not None:
            self._depths[row.depth] += 1
        if row.label is not None:
            self._classes[row.label][row.status] += 1
        if row.nvdec is not None:
            self._nvdec[row.nvdec_reason or "accepted"] += 1

    def _add_findings(self, row: ScanRow, grouper: Grouper) -> None:
        unknown = self._unknown(row)
        for name in unknown:
            self._unchecked[name] += 1
        for name in FILE_FLAGS:
            if getattr(row, name):
                self._flagged[name] += 1
                if name in self.blanks:
                    self.blanks[name].append(row.source)
        self._heads.add(row)
        self._heads.compare(row)
        if row.video is None or "out_of_range" in unknown:
            return
        for clip in clips_of(row):
            if is_out_of_range(clip, row):
                self.out_of_range.append((clip, row.video.duration))
                continue
            if is_cut_short(clip, row.video):
                self.cut_short += 1
            if row.stream_digest is not None or len(row.listed) > 1:
                grouper.add(identity(clip, row), clip)

    def summary(self, leaks: Leaks, *, is_scanned: bool) -> dict[str, Any]:
        counts = dict.fromkeys(STATUSES, 0)
        reasons: Counter[str] = Counter()
        for (status, reason), count in self._verdicts.items():
            counts[status] = counts.get(status, 0) + count
            if reason:
                reasons[reason] += count
        lapsed = counts.pop(LAPSED, 0)
        losses = [
            {
                "label": label,
                "files": found.total(),
                "lost": sum(found[s] for s in LOST),
                "degraded": found["degraded"],
            }
            for label, found in sorted(self._classes.items())
        ]
        has_usable = any(counts[status] for status in USABLE)
        return {
            "files": self._verdicts.total(),
            "counts": counts,
            "lapsed": lapsed,
            "rows": self._rows,
            "reasons": dict(reasons.most_common()),
            "problems": [
                {
                    "status": status,
                    "reason": why or "",
                    "files": count,
                    "advice": advice_for(status, why or ""),
                }
                for (status, why), count in self._verdicts.most_common()
                if status not in ("ok", LAPSED)
            ],
            "classes": sorted(losses, key=_share_lost, reverse=True),
            "depths": dict(self._depths),
            "nvdec": dict(self._nvdec.most_common()),
            **self._findings(leaks, lapsed, is_blind=not is_scanned or bool(lapsed and not has_usable)),
        }

    def _findings(self, leaks: Leaks, lapsed: int, *, is_blind: bool) -> dict[str, Any]:
        """Where nothing was found but not every file was checked, the count is None, since zero would mislead."""
        groups = {
            "duplicates": list(self.groups.values()),
            "near_duplicates": [[copy.clip for copy in group] for group in self.near_groups],
        }
        found = {**self._flagged, "out_of_range": len(self.out_of_range), "leaks": len(leaks.found)}
        found |= {name: len(listed) for name, listed in groups.items()}
        needs_scan = {name: self._unchecked[name] + lapsed for name in FINDINGS}
        needs_scan["leaks"] = leaks.unchecked.total()
        is_unknown = {name: is_blind or self._unchecked[name] > 0 for name in FINDINGS}
        is_unknown["leaks"] = not leaks.is_known or needs_scan["leaks"] > 0
        counts: dict[str, int | None] = {}
        for name in FINDINGS:
            counts[name] = found.get(name, 0)
            if not counts[name] and is_unknown[name]:
                counts[name] = None
        lists: dict[str, Any] = {
            name: [[clip.source for clip in group] for group in listed] for name, listed in groups.items()
        }
        lists["leaks"] = [leak.to_json() for leak in leaks.found]
        for name in lists:
            if counts.pop(name) is None:
                lists[name] = None
        conflicts = None
        if lists["duplicates"] is not None or lists["near_duplicates"]:
            conflicts = [
                {"sources": [clip.source for clip in group], "labels": [clip.label for clip in group]}
                for group in filter(labels_disagree, groups["duplicates"] + groups["near_duplicates"])
            ]
        return {
            **lists,
            "label_conflicts": conflicts,
            "flags": counts,
            "flagged": {
                **self.blanks,
                "out_of_range": [clip._asdict() | {"duration": end} for clip, end in self.out_of_range],
            },
            "rows_cut_short": self.cut_short,
            "needs_scan": {name: files for name, files in needs_scan.items() if files},
            "advice": {name: advice for name, advice in FINDINGS.items() if found.get(name)},
        }


def _share_lost(found: Record) -> tuple[float, float]:
    return found["lost"] / found["files"], found["degraded"] / found["files"]
