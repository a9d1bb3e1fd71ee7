"""Merges a scan's rows with the ledger, into one row for each file."""

from __future__ import annotations

import errno
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from sureframe.jobs.outcomes import FAILED, STATUSES, OutcomeCounts
from sureframe.jobs.scanning import input_journal, scan_journal
from sureframe.jobs.store import Record, Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions, readable
from sureframe.quarantine.ledger import Quarantine
from sureframe.reports.advice import advice_for
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, is_url, key_of, resolve

LOST = ("quarantined", "unreachable")
_LISTED = (*STATUSES, FAILED)


class Findings:
    """``manifest`` gives a training run's ledger its labels, and the good files that it doesn't record."""

    def __init__(self, folder: str, manifest: Manifest | None = None) -> None:
        if not os.path.isdir(folder):
            raise FileNotFoundError(errno.ENOENT, "no such quarantine folder; a clean run makes none", folder)
        self.folder, self._manifest = os.path.abspath(folder), manifest
        self._rows = Store.of(scan_journal(folder))
        self.has_good_files = manifest is not None or len(self._rows) > 0
        for entry in Quarantine(folder).entries(None):
            row = self._rows.get(entry.source) or {"source": entry.source, "time": 0}
            if entry.time <= row["time"] or (entry.status == "released" and row.get("status") == "ok"):
                continue
            status = entry.status if row["time"] or entry.status != "ok" else "gone"
            verdict = {
                "status": status,
                "reason": entry.reason and str(entry.reason),
                "message": entry.message,
            }
            self._rows.put(entry.source, row | verdict | {"terms": entry.terms})
        if manifest is not None:
            self._adopt_former_keys(manifest)
        for listed in manifest or ():
            name = key_of(manifest.source(listed)) if manifest else ""
            row = self._rows.get(name) or {"source": name, "status": "gone"}
            status = row["status"] if row["status"] in _LISTED else "ok"
            self._rows.put(name, row | {"status": status, "label": listed.label and readable(listed.label)})

    def __iter__(self) -> Iterator[Record]:
        return (row for row in self._rows.by_name() if row.get("status") in _LISTED)

    def is_lost(self, source: SourceLike) -> bool:
        return (self._rows.get(key_of(source)) or {}).get("status") in LOST

    def manifest(self) -> Manifest:
        """The dataset: the one given, or else the one scanned last."""
        if self._manifest is not None:
            return self._manifest
        with closing(Store.of(input_journal(self.folder))) as inputs:
            last = max(inputs, key=lambda record: float(record["time"]), default=None)
        if last is None or last.get("is_in_memory"):
            raise ValueError(
                f"{self.folder} holds no scan of a file or folder, so it doesn't say what the dataset is: give --input"
            )
        self._adopt_former_keys(manifest := Manifest(last["source"], ManifestOptions(**last["reading"])))
        return manifest

    def _adopt_former_keys(self, manifest: Manifest) -> None:
        """Move each row that is under a URL's former key, unless several of the manifest's sources had that key."""
        with closing(Store()) as claims:
            for location in filter(is_url, map(manifest.locate, manifest)):
                if former := (source := resolve(location, RetryPolicy())).former_key:
                    earlier = claims.get(former)
                    is_only = earlier is None or earlier["key"] == source.key
                    claims.put(former, {"former": former, "key": source.key if is_only else None})
            for claim in claims:
                if claim["key"] and (row := self._rows.get(claim["former"])):
                    self._rows.add(claim["key"], row | {"source": claim["key"]})
                    self._rows.put(claim["former"], row | {"status": "gone"})

    def summary(self) -> dict[str, Any]:
        problems: Counter[tuple[str, str]] = Counter()
        classes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        counts = OutcomeCounts()
        nvdec: Counter[str] = Counter()
        depths: Counter[str] = Counter()
        for row in self:
            counts.add(row)
            depths.update(filter(None, [row.get("depth")]))
            if row["status"] != "ok":
                problems[row["status"], row.get("reason") or ""] += 1
            if row.get("label") is not None:
                classes[row["label"]][row["status"]] += 1
            if "nvdec" in row:
                nvdec[row.get("nvdec_reason", "accepted")] += 1
        losses = [
            {
                "label": label,
                "files": found.total(),
                "lost": sum(found[s] for s in LOST),
                "degraded": found["degraded"],
            }
            for label, found in sorted(classes.items())
        ]
        return {
            "files": sum(counts.statuses.values()),
            "counts": counts.statuses,
            "reasons": counts.reasons,
            "problems": [
                {"status": status, "reason": reason, "files": count, "advice": advice_for(status, reason)}
                for (status, reason), count in problems.most_common()
            ],
            "classes": sorted(losses, key=_share_lost, reverse=True),
            "depths": dict(depths),
            "nvdec": dict(nvdec.most_common()),
        }

    def close(self) -> None:
        self._rows.close()


def _share_lost(found: Record) -> tuple[float, float]:
    return found["lost"] / found["files"], found["degraded"] / found["files"]
