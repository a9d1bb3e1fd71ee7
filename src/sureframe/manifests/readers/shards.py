"""Reads WebDataset-style tar shards. Members whose names agree up to the first dot make one row."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sureframe.errors import Reason
from sureframe.events import emit
from sureframe.manifests.decoding import codec_of, parse_json
from sureframe.manifests.labels import is_number, label_text
from sureframe.manifests.readers import spans
from sureframe.manifests.readers.shard_listings import ShardListings
from sureframe.manifests.rows import (
    BadLine,
    Listed,
    ManifestOptions,
    Row,
    Skipped,
    Wanted,
    brief,
    column_key,
    find_column,
    has_stray_bytes,
    listing,
    looks_like_picture,
    looks_like_video,
)
from sureframe.storage.base import Source
from sureframe.storage.keys.redaction import redact
from sureframe.storage.members.listed import ListedMember

if TYPE_CHECKING:
    from sureframe.storage.members.tar import TarEntry, TarListing

LARGEST_SIDECAR = 16 << 20
"""In bytes, of a text or JSON file that is read while listing."""

_LARGEST_UNASKED = 8 << 10
"""So small a sidecar comes with its header, and is kept with the listing even if no column needs it yet."""
_TEXT = ("txt", "text", "caption", "cls", "json", "srt", "vtt", "csv")
_WEBDATASET_METADATA = re.compile(r"__[^/]*__(?:$|/)")
_NUMBER = re.compile(rb"\s*[+-]?\d+(?:\.\d*)?\s*")
_NOTES = ("readme", "license", "licence")
_NO_SAMPLE = Skipped("members of a shard that belong to no sample")
_LOST_END = Skipped("lost ends of shards, which may have held more rows")
_FURTHER_VIDEO = Skipped("further videos of a sample, which path= can choose")


@dataclass
class _Sample:
    key: str
    part: int
    """The stretch of the shard, between two breaks in its chain of headers, in which it starts."""
    entries: dict[str, TarEntry] = field(default_factory=dict)
    """By extension, in lower case."""
    places: list[int] = field(default_factory=list)
    """Of its entries in the listing."""
    repeated: str | None = None
    """A name that comes twice in a row, so that nothing says which sidecar is whose."""


def list_shard(
    archive: Source, options: ManifestOptions, wanted: Wanted, listings: ShardListings
) -> TarListing:
    """The text and JSON sidecars that the rows need are read now."""
    keys = [column_key(name) for name in _named_columns(options, wanted)]

    def is_read(name: str, size: int) -> bool:
        extension = _split(name)[1]
        if not is_text(extension) or size > LARGEST_SIDECAR:
            return False
        if wanted.others or _is_label(extension):
            return True
        return any(key.startswith(column_key(extension)) for key in keys)

    def is_cheap(name: str, size: int) -> bool:
        return size <= _LARGEST_UNASKED and is_text(_split(name)[1])

    return listings.get(archive, is_read, is_cheap)


def shard_rows(url: str, found: TarListing, options: ManifestOptions, wanted: Wanted) -> Iterator[Listed]:
    """A sidecar that wasn't read stays in the shard, and its column holds its ListedMember."""
    if not found.entries and (found.cut or found.gaps):
        raise BadLine(0, found.cut or found.gaps[0].cause, Reason.TRUNCATED)
    if not found.entries:
        yield Skipped("shards that have no members")
    shard = _Shard(url, found, options, wanted, _named_columns(options, wanted))
    is_cut_counted = False
    for row in shard.rows():
        if isinstance(row, Row) and row.failure is not None:
            is_cut_counted |= row.failure.reason is Reason.TRUNCATED
        yield row
    if found.cut and not is_cut_counted:
        yield _LOST_END
    if found.cut:
        message = f"{found.cut}, after {len(found.entries)} members, and any later ones are lost"
        emit("warning", "shard_cut_off", source=redact(url), message=message)
    if found.gaps:
        lost = sum(gap.size for gap in found.gaps)
        message = f"{found.gaps[0].cause}. In all, {lost:,} bytes hold no member that can be read"
        emit("warning", "shard_damaged", source=redact(url), count=len(found.gaps), message=message)


def _named_columns(options: ManifestOptions, wanted: Wanted) -> list[str]:
    return [*wanted.names, *filter(None, (options.label, options.start, options.end))]


class _Shard:
    def __init__(
        self, url: str, found: TarListing, options: ManifestOptions, wanted: Wanted, named: list[str]
    ) -> None:
        self._url = url
        self._listing = found
        self._options = options
        self._wanted = wanted
        self._named = named
        self._units = spans.units_of(options.start, options.end, 0)
        self._samples = _samples(found.entries)
        self._has_thumbnails = options.images and _has_thumbnails(self._samples)
        with_videos = [sample for sample in self._samples if self._videos(sample)]
        self._video_count = len(with_videos)
        self._extensions = Counter(extension for sample in with_videos for extension in sample.entries)
        """How many of the samples that have a video have each."""
        labels = [entry.content for entry in found.entries if _is_label(_split(entry.name)[1])]
        numbers = sum(1 for label in labels if label and _NUMBER.fullmatch(label))
        self._has_numbers = 2 * numbers > len(labels)
        """Whether most of its cls files hold a number, so that one which doesn't is broken."""
        breaks = [gap.before for gap in found.gaps]
        if found.cut:
            breaks.append(len(found.entries))
        self._beside_breaks = {place for before in breaks for place in (before - 1, before)}

    def rows(self) -> Iterator[Listed]:
        for entry in self._listing.entries:
            if not _is_in_sample(entry.name) and not _is_litter(entry.name):
                yield _NO_SAMPLE
        number = 0
        for sample in self._samples:
            if self._is_note(sample):
                yield from [_NO_SAMPLE] * len(sample.entries)
                continue
            yield from self._row_and_rest(sample, number)
            number += 1
        # Where the samples on both sides are complete, a gap took at least one whole sample.
        incomplete: set[int] = set()
        for sample in filter(self._is_incomplete, self._samples):
            incomplete.update(sample.places)
        for gap in self._listing.gaps:
            if not {gap.before - 1, gap.before} & incomplete:
                yield BadLine(number, f"{gap.cause}, so a sample is lost").row()
                number += 1

    def _videos(self, sample: _Sample) -> list[str]:
        """The extensions that may be the row's video."""
        # Each of several videos is listed by itself, and all of those listings must find the same rows.
        if any(find_column(video.path, sample.entries) is None for video in self._options.videos):
            return []
        if self._options.path:
            chosen = find_column(self._options.path, sample.entries)
            if not chosen:
                return []
            return [chosen]
        videos = [extension for extension in sample.entries if looks_like_video(f".{extension}")]
        if not videos and self._options.images and not self._has_thumbnails:
            videos = [extension for extension in sample.entries if looks_like_picture(f".{extension}")]
        return [extension for extension in videos if "." not in extension] or videos

    def _is_note(self, sample: _Sample) -> bool:
        """Whether it is a file about the shard, such as a README, and not what is left of a failed download."""
        if any(self._options.may_be_row(f".{extension}") for extension in sample.entries):
            return False
        if sample.key.rpartition("/")[2].lower() in _NOTES:
            return True
        is_unlike_others = self._video_count > 0 and not any(map(self._extensions.get, sample.entries))
        return is_unlike_others and len(sample.entries) == 1 and not is_text(next(iter(sample.entries)))

    def _is_incomplete(self, sample: _Sample) -> bool:
        if not self._listing.gaps or self._is_note(sample):
            return False
        if not self._videos(sample) or any(entry.member.is_cut for entry in sample.entries.values()):
            return True
        usual = (
            extension
            for extension, count in self._extensions.most_common(20)
            if 2 * count >= self._video_count
        )
        return any(extension not in sample.entries for extension in usual)

    def _row_and_rest(self, sample: _Sample, number: int) -> Iterator[Listed]:
        label = None
        try:
            record = self._record(sample)
            label = self._label(sample, record)
            video = self._video(sample)
            record.pop(video, None)
            self._require_columns(sample, record, label)
            start = label_text(self._column(record, self._options.start)) or ""
            end = label_text(self._column(record, self._options.end)) or ""
            segment = spans.to_segment(start, end, per_second=self._units)
            values = self._wanted.among(record, number)
        except ValueError as error:
            cause = str(error)
            reason = Reason.BAD_ROW
            if isinstance(error, BadLine):
                cause = error.cause
                reason = error.reason
            if self._listing.cut and len(self._listing.entries) - 1 in sample.places:
                cause = f"{self._listing.cut}, and {cause}"
                reason = Reason.TRUNCATED
            yield BadLine(number, f"{sample.key[:200]!r}: {cause}", reason).row(label=label)
            return
        source = self._listed(sample.entries[video], list(sample.entries.values()))
        yield Row(source.url, label, segment, (number, number), values, source)
        if not self._options.path:
            for extension in sample.entries:
                is_asked = find_column(extension, self._named) is not None
                if extension != video and looks_like_video(f".{extension}") and not is_asked:
                    yield _FURTHER_VIDEO

    def _label(self, sample: _Sample, record: dict[str, Any]) -> str | None:
        if self._options.label:
            return label_text(self._column(record, self._options.label))
        column = "cls"
        videos = self._videos(sample)
        if column not in record and len(videos) == 1:
            # A name with a dot in it, as in a.f137.mp4, has its label in a.f137.cls.
            column = videos[0].rpartition(".")[0] + ".cls"
        label = label_text(record.get(column))
        if label and self._has_numbers and not is_number(label):
            raise BadLine(0, f"its cls file holds {brief(label)!r}, but the shard's others hold numbers")
        return label

    def _video(self, sample: _Sample) -> str:
        videos = self._videos(sample)
        names = [entry.name for entry in sample.entries.values()]
        if sample.repeated:
            raise BadLine(0, f"several members in a row are called {sample.repeated!r}")
        if not videos:
            if self._options.videos:
                raise BadLine(0, f"it lacks one of the videos, and has only {listing(names)}", Reason.MISSING)
            raise BadLine(0, f"it has no video, only {listing(names)}", Reason.MISSING)
        if len(videos) > 1:
            raise BadLine(
                0, f"it has several videos, {listing(videos)}: choose one with path=, or rename them"
            )
        if sample.entries[videos[0]].member.is_cut:
            raise BadLine(0, "its video runs past the end of the shard", Reason.TRUNCATED)
        return videos[0]

    def _require_columns(self, sample: _Sample, record: dict[str, Any], label: str | None) -> None:
        for name in self._named:
            if find_column(name, record) is None:
                raise BadLine(0, f"it has no column {name!r}, only {listing(record)}")
        if label or self._options.label:
            return
        if self._extensions["cls"]:
            raise BadLine(0, "it has no label in a cls file, though the shard has such files")
        # With no other sample to compare it with, nothing shows that it had no label.
        if self._video_count == 1 and self._beside_breaks.intersection(sample.places):
            raise BadLine(0, "its label may be lost", Reason.TRUNCATED)

    def _record(self, sample: _Sample) -> dict[str, Any]:
        record: dict[str, Any] = {"__key__": sample.key}
        for extension, entry in sample.entries.items():
            if entry.member.is_cut:
                continue
            try:
                if entry.content is not None:
                    record |= sidecar_columns(extension, entry.content)
                elif (
                    is_text(extension) and entry.member.size > LARGEST_SIDECAR and self._is_needed(extension)
                ):
                    raise ValueError(f"larger than the limit of {LARGEST_SIDECAR >> 20} MiB")
                else:
                    record[extension] = self._listed(entry, [])
            except ValueError as error:
                if self._is_needed(extension):
                    raise BadLine(0, f"its {extension} file is {error}") from None
                record[extension] = (entry.content or b"").decode(errors="replace")
        return record

    def _is_needed(self, extension: str) -> bool:
        if self._wanted.others and not self._wanted.is_copy:
            return True
        if _is_label(extension) and not self._options.label:
            return True
        return any(column_key(name).startswith(column_key(extension)) for name in self._named)

    @staticmethod
    def _column(record: dict[str, Any], name: str | None) -> Any:
        if not name:
            return None
        column = find_column(name, record)
        if column is None:
            return None
        return record[column]

    def _listed(self, entry: TarEntry, sidecars: list[TarEntry]) -> ListedMember:
        checks = " ".join(sidecar.check for sidecar in sidecars if sidecar.check)
        member = entry.member._replace(listed_version=self._listing.version, sidecars=checks)
        return ListedMember(f"tar://{entry.unique_name}::{self._url}", member)


def _samples(entries: list[TarEntry]) -> list[_Sample]:
    """WebDataset groups members that follow one another. Those of a tar that wasn't sorted are brought together too."""
    runs: list[_Sample] = []
    for place, entry in enumerate(entries):
        if not _is_in_sample(entry.name):
            continue
        key, extension = _split(entry.name)
        if not runs or (runs[-1].key, runs[-1].part) != (key, entry.part):
            runs.append(_Sample(key, entry.part))
        elif extension in runs[-1].entries:
            runs[-1].repeated = entry.name
            runs.append(_Sample(key, entry.part, repeated=entry.name))
        runs[-1].entries[extension] = entry
        runs[-1].places.append(place)

    uses = Counter((run.key, extension) for run in runs for extension in run.entries)
    reused_keys = {key for (key, _), count in uses.items() if count > 1}
    samples: list[_Sample] = []
    by_key: dict[str, _Sample] = {}
    for run in runs:
        if run.key in by_key and run.key not in reused_keys:
            by_key[run.key].entries |= run.entries
            by_key[run.key].places += run.places
        else:
            by_key[run.key] = run
            samples.append(run)
    return samples


def _has_thumbnails(samples: list[_Sample]) -> bool:
    """Whether every video has a picture beside it. A picture by itself is then what a failed download left."""
    names = [[f".{extension}" for extension in sample.entries] for sample in samples]
    with_videos = [one for one in names if any(map(looks_like_video, one))]
    are_most = 2 * len(with_videos) > len(samples)
    return are_most and all(any(map(looks_like_picture, one)) for one in with_videos)


def _split(name: str) -> tuple[str, str]:
    """The sample's key, and the extension that names the column."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()


def _is_in_sample(name: str) -> bool:
    return bool(_split(name)[1]) and not _is_hidden(name) and not _WEBDATASET_METADATA.match(name)


def _is_hidden(name: str) -> bool:
    return name.rpartition("/")[2].startswith(".")


def _is_litter(name: str) -> bool:
    """Such as the ``._`` files that tar adds on macOS. Any other hidden video was meant as one, so it is counted."""
    return _is_hidden(name) and (name.rpartition("/")[2].startswith("._") or not looks_like_video(name))


def _is_label(extension: str) -> bool:
    return extension.rpartition(".")[2] == "cls"


def is_text(extension: str) -> bool:
    return extension.rpartition(".")[2] in _TEXT


def sidecar_columns(extension: str, data: bytes) -> dict[str, Any]:
    """A JSON object's fields are columns too, such as ``json.caption``."""
    text = _decoded(data).removeprefix("\ufeff")
    if _is_label(extension):
        label = text.strip()
        if label.isdecimal() and len(label) < 19:  # It fits in 64 bits.
            return {extension: int(label)}
        return {extension: label}
    if not extension.endswith("json"):
        return {extension: text}
    try:
        value = parse_json(text)
    except ValueError as error:
        raise ValueError(f"not JSON ({error})") from None
    columns = {extension: value}
    if isinstance(value, dict):
        for name, one in value.items():
            columns[f"{extension}.{name}"] = one
    return columns


def _decoded(data: bytes) -> str:
    """WebDataset writes UTF-8. Detection takes a millisecond, so it is kept for the files that aren't that."""
    text = data.decode(errors="surrogateescape")
    if "\0" not in text and not has_stray_bytes(text):
        return text
    found = codec_of(data)
    if found is None:
        raise ValueError("not text")
    return data.decode(found[1])
