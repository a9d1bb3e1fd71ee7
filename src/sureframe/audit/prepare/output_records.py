"""The records in an output folder of ``prepare``, which several shards may write at once."""

from __future__ import annotations

import os
from dataclasses import replace

from sureframe.audit.prepare.output_record import OutputRecord
from sureframe.audit.runner import require_writable
from sureframe.audit.scan.row_store import time_after
from sureframe.audit.store import Record, Store
from sureframe.ledger.journal import Journal
from sureframe.manifests.readers.folders import PREPARED_RECORDS

FORMAT_VERSION = 1


class OutputRecords:
    """The latest record of each part, as of the last ``update``."""

    def __init__(self, out: str) -> None:
        self._journal = Journal(os.path.join(out, PREPARED_RECORDS), "prepared", FORMAT_VERSION)
        require_writable(self._journal.folder)
        self._latest = Store.of(self._journal)

    def stored(self, name: str) -> Record | None:
        return self._latest.get(name)

    def get(self, name: str) -> OutputRecord | None:
        record = self.stored(name)
        if record is None:
            return None
        return OutputRecord.from_record(record)

    def add(self, record: OutputRecord) -> None:
        previous = self.get(record.source)
        if record != previous:
            previous_time = 0 if previous is None else previous.time
            self._journal.append(replace(record, time=time_after(previous_time)).to_record())

    def update(self) -> bool:
        """Read what has been written since, by this process or another. Returns whether there was any."""
        return self._latest.update(self._journal)

    def close(self) -> None:
        self._latest.close()
