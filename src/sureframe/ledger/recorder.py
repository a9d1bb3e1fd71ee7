"""Reads one source's verdict before a sample, and records what the sample showed."""

from __future__ import annotations

from dataclasses import replace

from sureframe.errors import Reason, StorageError, SureframeError, VideoError
from sureframe.events import emit
from sureframe.ledger import rules
from sureframe.ledger.content_hash import content_hash
from sureframe.ledger.entry import DECODER, Entry, VerdictOptions
from sureframe.ledger.ledger import Quarantine
from sureframe.media.index.summary import IndexSummary
from sureframe.storage.base import Source
from sureframe.storage.local_file import FileIdentity


class LedgerRecorder:
    def __init__(self, ledger: Quarantine, source: Source, terms: VerdictOptions) -> None:
        self._ledger = ledger
        self._source = source
        self._terms = terms
        self._key = source.key
        self._name = source.display_name
        self._earlier = ledger.latest_for(source)
        self._current: Entry | None = None
        """The earlier entry, unless it has lapsed."""

    def check(self, *, ignore_quarantine: bool) -> None:
        """Raise VideoError for a file that is known to be bad, without opening it."""
        entry = self._earlier
        if (
            entry is None
            or entry.size is None
            or not entry.has_same_rules()
            or not entry.describes(self._source)
        ):
            return
        self._current = entry
        if entry.applies_to(self._terms) and not ignore_quarantine:
            emit("debug", "skipped", source=self._name, reason=str(entry.reason))
            reason = Reason.DAMAGED  # A later release may have stored a reason that this one lacks.
            if isinstance(entry.reason, Reason):
                reason = entry.reason
            error = VideoError(reason, entry.message)
            error.quarantined_at = entry.time
            raise error

    @property
    def has_verdict(self) -> bool:
        """Whether the ledger has anything against the source, even if that has lapsed."""
        return self._earlier is not None and self._earlier.status not in ("ok", "released")

    @property
    def refused_by(self) -> tuple[str, ...]:
        entry = self._current
        # Any change of rules may concern a backend, and trying one again costs little.
        if entry is None or rules.judge_in(str(entry.decoder)) != rules.judge_in(DECODER):
            return ()
        return entry.refused_by

    def quarantine(self, error: SureframeError, opened: FileIdentity | None, *, salvageable: bool) -> None:
        emit("warning", "quarantined", source=self._name, reason=str(error.reason), message=error.message)
        entry = Entry(source=self._key, status="quarantined", reason=error.reason, message=error.message)
        self._record(replace(entry, salvageable=salvageable), opened)

    def unreachable(self, error: SureframeError) -> None:
        earlier = self._earlier
        reason = error.reason
        message = error.message
        known = earlier and (earlier.source, earlier.status, earlier.reason)
        is_new = known != (self._key, "unreachable", reason)
        if is_new and not self._source.is_reported:
            emit("warning", "unreachable", source=self._name, reason=str(reason), message=message)
        else:
            emit("info", "unreachable", source=self._name, reason=str(reason), message=message)
        # A storage fault says nothing about the content, so it never replaces a quarantine.
        if is_new and (earlier is None or earlier.status != "quarantined"):
            self._ledger.record(Entry(source=self._key, status="unreachable", reason=reason, message=message))

    def usable(
        self, index: IndexSummary, opened: FileIdentity | None, refused_by: tuple[str, ...], *, decoded: bool
    ) -> None:
        """Record a file that opened. An intact one gets no entry, unless that corrects an earlier one."""
        current = self._current
        reason = index.info.damage
        if current is not None and current.status == "quarantined":
            # The quarantine stays if it still holds for runs with other options, or was not put to the test.
            holds_under_reject = current.salvageable and bool(reason or not index.audited)
            is_other_stream = current.terms.get("stream") != self._terms.stream
            if holds_under_reject or is_other_stream or not (decoded or index.audited):
                return
        if reason is not None:
            if current is None or (current.status, current.message) != ("degraded", index.damage):
                emit("warning", "degraded", source=self._name, reason=str(reason), message=index.damage)
                self._record(
                    Entry(source=self._key, status="degraded", reason=reason, message=index.damage), opened
                )
        elif current is not None and current.status == "degraded" and not index.audited:
            return  # This sample didn't meet the damage.
        elif refused_by or self.has_verdict:
            self._record(
                Entry(source=self._key, status="ok", refused_by=(*self.refused_by, *refused_by)), opened
            )

    def _record(self, entry: Entry, opened: FileIdentity | None) -> None:
        """Store the verdict, unless the source has changed since it was opened, as a download in progress does."""
        hashed = None
        try:
            if opened:
                hashed = content_hash(self._source, opened.version.size)
            confirmed = self._source.confirm(opened)
        except StorageError:
            return
        if confirmed is not None:
            version, fingerprint = confirmed
            self._ledger.record(
                replace(
                    entry,
                    **vars(version),
                    fingerprint=fingerprint,
                    content_hash=hashed,
                    terms=self._terms.to_record(),
                )
            )
