"""A ledger entry: the verdict on one source, and the rules for when it lapses."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, Literal

import av
import cachetools

from sureframe.errors import Reason
from sureframe.faults import FAULTS
from sureframe.forks import Locked
from sureframe.ledger import rules
from sureframe.ledger.content_hash import covers_all, has_hash
from sureframe.media.picture.stills import STILL_IMAGE
from sureframe.storage.base import Source
from sureframe.storage.block_cache import FINGERPRINTED_BYTES
from sureframe.storage.local_file import FileVersion
from sureframe.version import __version__

Status = Literal["quarantined", "degraded", "unreachable", "ok", "released"]
DECODER = (
    f"sureframe {__version__}, av {av.__version__}, ffmpeg {av.ffmpeg_version_info}, rules {rules.REVISION}"
)
"""What gave a verdict. Compare it with ``same_rules``, since the version of sureframe is only for people to read."""
_MOST_REMEMBERED = 10_000
_FAULTS_ANYWHERE = (Reason.DAMAGED, Reason.CRASH, Reason.TIMEOUT)
"""Their cause may lie in any part of a file."""
_REASONS: dict[object, Reason] = {reason.value: reason for reason in Reason}


def same_rules(verdict: rules.Verdict) -> bool:
    """Whether a ledger's line or a scan's row holds, as far as the decoder and our rules go."""
    if verdict.get("status") not in ("quarantined", "degraded", "ok"):
        return True  # No decoder had a part in it.
    return rules.agree(rules.judge_in(str(verdict.get("decoder"))), rules.judge_in(DECODER), verdict)


@dataclass(frozen=True)
class VerdictOptions:
    """The options that a verdict may depend on."""

    stream: int | None
    timeout: float
    max_pixels: int
    max_frames: int
    on_damage: str
    images: bool = False

    def to_record(self) -> dict[str, Any]:
        """``images`` is stored only if it is on, so that what earlier releases stored still compares equal."""
        record = dict(vars(self))
        if not self.images:
            del record["images"]
        return record


@dataclass(frozen=True, kw_only=True)
class Entry:
    source: str
    status: Status
    reason: Reason | str | None = None
    message: str = ""
    time: float = 0.0
    """Seconds since 1970. A source's latest entry is the one that holds."""
    size: int | None = None
    mtime: int | str | None = None
    ctime: int | None = None
    fingerprint: str | None = None
    content_hash: str | None = None
    decoder: str = DECODER
    terms: dict[str, Any] = field(default_factory=dict)
    salvageable: bool = False
    """The file was quarantined only because ``on_damage`` was ``"reject"``."""
    refused_by: tuple[str, ...] = ()
    """Accelerated backends that failed on the file though the CPU did not."""

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Entry:
        known = {name: record[name] for name in _FIELDS if name in record}
        known["reason"] = _REASONS.get(known.get("reason"), known.get("reason"))
        known["refused_by"] = tuple(known.get("refused_by", ()))
        return cls(**known)

    def to_record(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, ())}

    def has_same_rules(self) -> bool:
        return same_rules(vars(self))

    def describes(self, source: Source) -> bool:
        """Whether the source is unchanged. It is read only if its times can't tell. May raise StorageError."""
        version = source.version()
        if (version.size, version.mtime) != (self.size, self.mtime) or not source.is_stable:
            return False
        if self.source != source.key:
            return self._is_of_same_object(source, version)
        if version.ctime == self.ctime and version.mtime is not None:
            return True
        is_same = None
        if self.content_hash and source.local:
            is_same = _answers.has_hash(source, version, self.content_hash)
        if is_same is None:
            return source.fingerprint() == self.fingerprint
        return is_same

    def _is_of_same_object(self, source: Source, version: FileVersion) -> bool:
        """Under a former key, the entry may be another object's, of the same size and date."""
        if source.fingerprint() != self.fingerprint:
            return False
        if self.content_hash and has_hash(source, version.size, self.content_hash) is False:
            return False
        # The fingerprint covers only the ends, which a damaged copy shares with an intact one.
        has_etag = isinstance(version.mtime, str) and version.mtime.endswith('"')
        is_all_known = has_etag or version.size <= FINGERPRINTED_BYTES or covers_all(self.content_hash or "")
        return is_all_known or self.reason not in _FAULTS_ANYWHERE

    def applies_to(self, terms: VerdictOptions) -> bool:
        """Whether a run with these options would quarantine the file again."""
        then = self.terms
        if self.status != "quarantined" or not self.has_same_rules() or then.get("stream") != terms.stream:
            return False
        if terms.images and self.message.startswith(STILL_IMAGE):
            return False
        if isinstance(self.reason, Reason):
            limits = FAULTS[self.reason].limits
            if limits:
                return all(getattr(terms, limit) <= then.get(limit, 0) for limit in limits)
        return not self.salvageable or terms.on_damage == "reject"


class _HashAnswers(Locked):
    """A file whose ctime alone has changed is asked about at every sample, so the answers are remembered."""

    def __init__(self) -> None:
        super().__init__()
        self._known: cachetools.LRUCache[object, bool | None] = cachetools.LRUCache(_MOST_REMEMBERED)

    def has_hash(self, source: Source, version: FileVersion, stored: str) -> bool | None:
        question = source.key, version, stored
        with self._lock:
            answer = self._known.get(question)
        if answer is None:
            answer = has_hash(source, version.size, stored)
            with self._lock:
                self._known[question] = answer
        return answer


_answers = _HashAnswers()
_FIELDS = tuple(item.name for item in fields(Entry))
