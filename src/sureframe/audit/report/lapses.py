"""Tells whether a scan's row still describes its file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sureframe.audit.scan.row import ScanRow
from sureframe.ledger.entry import Entry
from sureframe.ledger.ledger import Quarantine
from sureframe.storage.local_file import FileVersion

_REQUESTS_AT_ONCE = 16


def has_lapsed(ledger: Quarantine, row: ScanRow) -> bool:
    """Only a local file is looked at. For any other, this asks only whether the decoder or the rules have changed."""
    if not row.has_same_rules():
        return True
    if not os.path.isabs(row.source):
        return False
    try:
        now = os.stat(row.source)
    except (OSError, ValueError):
        return False
    if row.version == FileVersion(now.st_size, now.st_mtime_ns, now.st_ctime_ns):
        return False
    return ledger.has_lapsed(row.to_entry())


def lapsed_among(ledger: Quarantine, entries: Sequence[Entry]) -> set[str]:
    """The sources whose entries have lapsed. Each that isn't a local file costs a request, so those run at once."""
    local = [entry for entry in entries if os.path.isabs(entry.source)]
    others = [entry for entry in entries if not os.path.isabs(entry.source)]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        answers = [*map(ledger.has_lapsed, local), *pool.map(ledger.has_lapsed, others)]
    return {entry.source for entry, answer in zip([*local, *others], answers, strict=True) if answer}
