"""What ``prepare`` stores about one source, so that a later run knows whether its output is current."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from sureframe.audit.outcomes import FAILED, Verdict
from sureframe.audit.store import Record, version_in
from sureframe.storage.local_file import FileVersion


@dataclass(frozen=True, kw_only=True)
class OutputRecord:
    source: str
    """The source's key, or the name of one of its spans."""
    status: str
    reason: str | None = None
    message: str = ""
    time: float = 0.0
    version: FileVersion | None = None
    """Of the source."""
    output: str | None = None
    """The path within the output folder."""
    output_size: int | None = None
    """None if no output was made."""
    recipe: list[str] | None = None
    picture: dict[str, Any] | None = None
    """None in the records of releases that took no picture options."""
    limits: list[int] | None = None
    sound_warning: str | None = None

    @classmethod
    def from_record(cls, record: Record) -> OutputRecord:
        return cls(
            source=record["source"],
            status=record.get("status", FAILED),
            reason=record.get("reason"),
            message=record.get("message", ""),
            time=record["time"],
            version=version_in(record),
            **{name: record.get(name) for name in _OPTIONAL},
        )

    def to_record(self) -> Record:
        record = {"source": self.source, **self.verdict, "time": self.time}
        if self.version is not None:
            record |= vars(self.version)
        for name in _OPTIONAL:
            if getattr(self, name) is not None:
                record[name] = getattr(self, name)
        return record

    @property
    def verdict(self) -> Verdict:
        return {"status": self.status, "reason": self.reason, "message": self.message}


_OPTIONAL = ("output", "output_size", "recipe", "picture", "limits", "sound_warning")
