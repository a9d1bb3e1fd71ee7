"""Lists what ``prepare`` makes an output of: each distinct file, or each distinct span of one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from sureframe.audit.listing import listed
from sureframe.audit.store import Files, Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import Row
from sureframe.sampling.request import Segment
from sureframe.storage.sources import SourceLike, key_of


@dataclass(frozen=True)
class Part:
    key: str
    """The file's."""
    span: Segment | None = None

    @property
    def name(self) -> str:
        """What the part's record is stored under. No key holds a zero, so no file is taken for another's span."""
        if self.span is None:
            return self.key
        ending = "]" if self.span.includes_end else ")"
        return f"{self.key}\0[{self.span.start!r}, {self.span.end!r}{ending}"


def key_in(name: str) -> str:
    """The file's key, from a part's name."""
    return name.partition("\0")[0]


class Parts:
    """A manifest's parts, in its order, in temporary tables. Raises ValueError if there is none."""

    def __init__(self, manifest: Manifest, *, cuts_spans: bool) -> None:
        self._manifest = manifest
        self.cuts_spans = cuts_spans
        self._parts = Store[Part]()
        self._sources = Files()
        try:
            self._list()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[Part]:
        return iter(self._parts)

    def with_sources(self) -> Iterator[tuple[Part, SourceLike]]:
        for part, (_, source) in zip(self._parts, self._sources, strict=True):
            yield part, source

    def of(self, row: Row) -> Part:
        return self._part(row, self._manifest.source(row))

    def count_rows(self, name: str) -> int:
        return len(self._sources.rows(name))

    def close(self) -> None:
        self._parts.close()
        self._sources.close()

    def _list(self) -> None:
        has_spans = False
        for row in self._manifest:
            source = self._manifest.source(row)
            part = self._part(row, source)
            has_spans |= row.segment is not None
            self._parts.add(part.name, part)
            self._sources.add(part.name, source, listed(row))
        if not len(self._parts):
            raise self._manifest.no_videos()
        if self.cuts_spans and not has_spans:
            raise ValueError(
                "cut_spans is not allowed, since no row has a span: name the columns with start= and end="
            )

    def _part(self, row: Row, source: SourceLike) -> Part:
        if self.cuts_spans:
            return Part(key_of(source), row.segment)
        return Part(key_of(source))
