"""Reads and writes one source's verdict around a trial."""

from __future__ import annotations

import time
from dataclasses import replace

from sureframe.errors import Reason, StorageError, VideoError
from sureframe.events import emit
from sureframe.index.frame_index import FrameIndex
from sureframe.quarantine.entry import DECODER, Entry, VerdictOptions
from sureframe.quarantine.ledger import Quarantine
from sureframe.storage.sources import Source


class LedgerRecorder:
    def __init__(self, ledger: Quarantine, source: Source, terms: VerdictOptions) -> None:
        self._ledger, self._source, self._terms = ledger, source, terms
        self._name = source.name
        self._started = time.time_ns()
        self._earlier = ledger.latest(source.name)
        self._standing: Entry | None = None
        """The earlier entry, if the source has not changed since."""

    def consult(self, *, retrial: bool) -> None:
        """Raise for a file that is known to be bad, without opening it."""
        entry = self._earlier
        if entry is None or entry.size is None or not entry.describes(self._source):
            return
        self._standing = entry
        if entry.applies_to(self._terms) and not retrial:
            emit("debug", "skipped", source=self._name, reason=str(entry.reason))
            raise VideoError(
                entry.reason if isinstance(entry.reason, Reason) else Reason.DAMAGED, entry.message
            )

    @property
    def refused_by(self) -> tuple[str, ...]:
        entry = self._standing
        return entry.refused_by if entry is not None and entry.decoder == DECODER else ()

    def quarantine(self, error: VideoError, *, salvageable: bool) -> None:
        emit("warning", "quarantined", source=self._name, reason=str(error.reason), message=error.message)
        entry = Entry(source=self._name, status="quarantined", reason=error.reason, message=error.message)
        self._record(replace(entry, salvageable=salvageable))

    def unreachable(self, error: StorageError) -> None:
        earlier, reason, message = self._earlier, error.reason, error.message
        is_news = earlier is None or (earlier.status, earlier.reason) != ("unreachable", reason)
        emit(
            "warning" if is_news else "info",
            "unreachable",
            source=self._name,
            reason=str(reason),
            message=message,
        )
        # A verdict on the content outlasts a storage fault.
        if is_news and (earlier is None or earlier.status != "quarantined"):
            self._ledger.record(
                Entry(source=self._name, status="unreachable", reason=reason, message=message)
            )

    def usable(self, index: FrameIndex, refused_by: tuple[str, ...], *, decoded: bool) -> None:
        """Good files get no entry, unless it corrects an earlier one."""
        standing, reason = self._standing, index.info.damage
        if standing is not None and standing.status == "quarantined":
            # It may still hold for the runs that it was made for, or this trial may not have tested it.
            is_for_others = standing.salvageable and bool(reason or not index.audited)
            if (
                is_for_others
                or standing.terms.get("stream") != self._terms.stream
                or not (decoded or index.audited)
            ):
                return
        if reason is not None:
            if standing is None or (standing.status, standing.message) != ("degraded", index.damage):
                emit("warning", "degraded", source=self._name, reason=str(reason), message=index.damage)
                self._record(Entry(source=self._name, status="degraded", reason=reason, message=index.damage))
        elif standing is not None and standing.status == "degraded" and not index.audited:
            return  # This sample didn't meet the damage.
        elif refused_by or (self._earlier is not None and self._earlier.status not in ("ok", "released")):
            self._record(Entry(source=self._name, status="ok", refused_by=(*self.refused_by, *refused_by)))

    def _record(self, entry: Entry) -> None:
        try:
            version, fingerprint = self._source.version(), self._source.fingerprint()
        except StorageError:
            return
        if version.ctime is not None and self._started < version.ctime <= time.time_ns():
            return  # It changed during the trial, as a download in progress does. The verdict is stale.
        self._ledger.record(replace(entry, **vars(version), fingerprint=fingerprint, terms=vars(self._terms)))
