"""Tells whether a scan's row still describes its file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sureframe.jobs.store import Record
from sureframe.quarantine.entry import Entry, same_rules
from sureframe.quarantine.ledger import Quarantine

_REQUESTS_AT_ONCE = 16


def is_local(row: Record) -> bool:
    return bool(row["source"].startswith("/"))


def has_lapsed(ledger: Quarantine, row: Record) -> bool:
    """Only a local file is looked at. For any other, this asks only whether the decoder or the rules have changed."""
    if "decoder" in row and not same_rules(row):
        return True
    if not is_local(row):
        return False
    try:
        now = os.stat(row["source"])
    except (OSError, ValueError):
        return False
    is_same = (now.st_size, now.st_mtime_ns, now.st_ctime_ns) == (
        row.get("size"),
        row.get("mtime"),
        row.get("ctime"),
    )
    return not is_same and ledger.has_lapsed(Entry.from_record(row))


def lapsed_among(ledger: Quarantine, entries: Sequence[Entry]) -> set[str]:
    """The sources whose entries have lapsed. Each that isn't a local file costs a request, so those run at once."""
    local = [entry for entry in entries if entry.source.startswith("/")]
    others = [entry for entry in entries if not entry.source.startswith("/")]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        answers = [*map(ledger.has_lapsed, local), *pool.map(ledger.has_lapsed, others)]
    return {entry.source for entry, answer in zip([*local, *others], answers, strict=True) if answer}
