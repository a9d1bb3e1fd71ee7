"""What a scan stores about one file, as one input lists it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sureframe.audit.outcomes import Verdict
from sureframe.audit.store import ListedRow, Record, version_in
from sureframe.ledger.entry import DECODER, Entry, same_rules
from sureframe.storage.local_file import FileVersion

GONE = "gone"
"""The status that cancels a file's row for one input, or for every input if it names none."""
_WHOLE_FILE = (ListedRow(None),)
Listings = Mapping[str | None, tuple[ListedRow, ...]]
"""The rows that list one file, by the name of their input."""


class VideoFacts(NamedTuple):
    """Those that ``VideoInfo`` has too mean the same here. A report's CSV has them in this order."""

    codec: str
    profile: str | None
    pixel_format: str
    container: str
    width: int
    height: int
    fps: float
    duration: float
    num_frames: int
    header_num_frames: int | None
    longest_gop: int
    variable_rate: bool
    rotation: int
    pixel_aspect: float
    color_matrix: str | None
    full_range: bool
    hdr: bool
    has_audio: bool
    damaged_frames: int
    numbering: str


@dataclass(frozen=True, kw_only=True)
class ScanRow:
    """A finding is None if the file was not looked at for it."""

    source: str
    status: str
    reason: str | None = None
    message: str = ""
    time: float = 0.0

    # How a manifest lists the file.
    input: str | None = None
    listed: tuple[ListedRow, ...] = _WHOLE_FILE
    shared_by: Listings | None = None
    """In a report, each input's rows if there are several, and ``listed`` has each span once. It is not stored."""

    # What was looked at, and how.
    depth: str | None = None
    decoder: str | None = None
    terms: dict[str, Any] | None = None
    view: dict[str, str] | None = None
    """The options that were given for what is sampled, as text."""
    version: FileVersion | None = None
    fingerprint: str | None = None
    content_hash: str | None = None
    salvageable: bool | None = None

    # What a usable file showed.
    video: VideoFacts | None = None
    interlaced: bool | None = None
    latest_start: float | None = None
    """A span that starts at or after this second is out of range."""
    nvdec: bool | None = None
    nvdec_reason: str | None = None
    head_digest: str | None = None
    stream_digest: str | None = None
    black: bool | None = None
    frozen: bool | None = None
    confirmed: bool | None = None
    """Every frame showed that the clip is black or frozen. Earlier releases looked only at those that they sampled."""
    mostly_black: bool | None = None
    mostly_frozen: bool | None = None
    signature: str | None = None
    track: str | None = None
    """Only a file whose signature is like another's has one."""

    others: Record = field(default_factory=dict)
    """Fields that a later release added. They are kept when the row is written again."""

    @classmethod
    def from_record(cls, record: Record) -> ScanRow:
        # A report calls this for each of a million rows, so a field that has its default costs nothing here.
        fields = {name: record[name] for name in _AS_STORED if name in record}
        fields.setdefault("status", GONE)
        fields["version"] = version_in(record)
        if record.get("rows"):
            fields["listed"] = tuple(ListedRow(*row) for row in record["rows"])
        elif record.get("label") is not None:
            fields["listed"] = (ListedRow(record["label"]),)
        if "codec" in record:
            fields["video"] = VideoFacts._make(map(record.get, VideoFacts._fields))
        if not _STORED.issuperset(record):
            fields["others"] = {name: record[name] for name in record.keys() - _STORED}
        return cls(**fields)

    def to_record(self) -> Record:
        record: Record = {"source": self.source, "status": self.status, "time": self.time}
        for name in _OPTIONAL:
            if getattr(self, name) is not None:
                record[name] = getattr(self, name)
        if self.status == GONE:
            return record
        record |= self.verdict
        record["label"] = self.label
        if self.listed != (ListedRow(self.label),):
            record["rows"] = self.listed
        if self.version is not None:
            record |= vars(self.version)
        if self.video is not None:
            record |= self.video._asdict()
        return self.others | record

    def to_entry(self) -> Entry:
        """The row as the ledger would hold it, which can tell whether the file has changed."""
        return Entry.from_record(self.to_record())

    @property
    def verdict(self) -> Verdict:
        return {"status": self.status, "reason": self.reason, "message": self.message}

    @property
    def label(self) -> str | None:
        return self.listed[0].label

    @property
    def listings(self) -> Listings:
        return self.shared_by or {self.input: self.listed}

    @property
    def hdr(self) -> bool | None:
        return None if self.video is None else self.video.hdr

    @property
    def is_unconfirmed(self) -> bool:
        return bool(self.black or self.frozen) and not self.confirmed

    def has_same_rules(self) -> bool:
        return self.decoder == DECODER or same_rules(self.to_record())

    def listed_as(self, other: ScanRow) -> ScanRow:
        """What this row says of the file, as the other's input lists it."""
        return replace(self, input=other.input, listed=other.listed)

    def with_only_status(self, status: str) -> ScanRow:
        """The row without anything that was learnt from the file."""
        return ScanRow(
            source=self.source,
            status=status,
            input=self.input,
            listed=self.listed,
            shared_by=self.shared_by,
        )


_OPTIONAL = (
    "input",
    "depth",
    "decoder",
    "terms",
    "view",
    "fingerprint",
    "content_hash",
    "salvageable",
    "interlaced",
    "latest_start",
    "nvdec",
    "nvdec_reason",
    "head_digest",
    "stream_digest",
    "black",
    "frozen",
    "confirmed",
    "mostly_black",
    "mostly_frozen",
    "signature",
    "track",
)
"""Each is stored under its own name, unless it is None."""
_AS_STORED = ("source", "status", "reason", "message", "time", *_OPTIONAL)
_STORED = frozenset(("version", "label", "rows", "size", "mtime", "ctime", *_AS_STORED, *VideoFacts._fields))
