"""Reads WebDataset-style tar shards. Members whose names agree up to the first dot make one row."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from sureframe.errors import StorageError
from sureframe.events import emit
from sureframe.manifests.columns import to_segment
from sureframe.manifests.labels import label_text
from sureframe.manifests.rows import BadLine, ManifestOptions, Row, Wanted, looks_like_video, readable
from sureframe.storage.members import ListedMember, Member
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import resolve

_TEXT = ("txt", "text", "caption", "cls", "json", "srt", "vtt", "csv")
_LONGEST_TEXT = 1 << 20


def shard_rows(
    shard: str, options: ManifestOptions, wanted: Wanted, storage_options: Mapping[str, Any]
) -> Iterator[Row]:
    """A text or JSON sidecar is read now. Any other stays in the shard, and its column holds its ListedMember."""
    from sureframe.storage.archives import list_tar

    named = [*wanted.names, *filter(None, (options.label, options.start, options.end))]

    def is_needed(name: str, size: int) -> bool:
        extension = _split(name)[1]
        is_asked = wanted.others or extension == "cls" or any(one.startswith(extension) for one in named)
        return is_asked and extension.rpartition(".")[2] in _TEXT and size <= _LONGEST_TEXT

    archive = resolve(shard, RetryPolicy(), storage_options)
    try:
        members, contents, is_cut, repeated = list_tar(archive, is_needed)
    except StorageError as error:
        if error.reason != "unreachable" or not archive.local or archive.version().size >= 512:
            raise ValueError(f"{archive.display_name}: {error.message}") from None
        members, contents, is_cut, repeated = {}, {}, True, []
    if repeated:
        raise ValueError(f"{archive.display_name}: several members are called {repeated[0]!r}")
    samples: dict[str, dict[str, str]] = {}
    for name in members:
        key, extension = _split(name)
        if extension and not os.path.basename(name).startswith((".", "__")):
            samples.setdefault(key, {})[extension] = name
    if is_cut:
        message = f"it is cut off after {len(members)} members, and any later ones are lost"
        emit("warning", "shard_cut_off", source=archive.display_name, message=message)
    last = next(reversed(samples), None) if is_cut else None

    def listed(name: str) -> ListedMember:
        return ListedMember(f"tar://{name}::{shard}", members.get(name, Member(None, 0, is_cut=True)))

    has_classes = False
    for number, (key, names) in enumerate(samples.items()):
        videos = [
            name
            for one, name in names.items()
            if (one == options.path if options.path else looks_like_video(name))
        ]
        videos = [name for name in videos if "." not in _split(name)[1]] or videos
        try:
            if len(videos) > 1:
                raise ValueError(
                    f"it has several videos, {videos}: choose an extension with path=, or rename them"
                )
            record: dict[str, Any] = {"__key__": key}
            for extension, name in names.items():
                if name in contents:
                    record |= _parsed(extension, contents[name])
                elif name not in videos[:1] and not members[name].is_cut:
                    record[extension] = listed(name)
            lacking = [one for one in named if one not in record] + ["mp4"] * (not videos)
            has_lost_class = has_classes and not options.label and "cls" not in record
            has_classes = "cls" in record
            if key == last and (lacking := lacking + ["cls"] * has_lost_class):
                cut = [name for name in names.values() if members[name].is_cut]
                source = listed(cut[0] if cut else f"{key}.{lacking[0]}")  # The row fails when it is read.
                yield Row(source.url, None, None, (number, number), dict.fromkeys(wanted.names), source)
                continue
            if not videos:
                raise ValueError(f"it has no video, only {sorted(names.values())}")
            if lacking:
                raise ValueError(f"it has no column {lacking[0]!r}, only {list(record)}")
            label, source = label_text(record.get(options.label or "cls")), listed(videos[0])
            start, end = (label_text(record.get(name or "")) or "" for name in (options.start, options.end))
            values = wanted.among(record, number)
            yield Row(source.url, label, to_segment(start, end), (number, number), values, source)
        except ValueError as error:
            raise BadLine(number, f"{key!r}: {error}") from None


def _split(name: str) -> tuple[str, str]:
    """The sample's key, and the extension that names the column."""
    folder, slash, base = name.rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension


def _parsed(extension: str, data: bytes) -> dict[str, Any]:
    """A JSON object's fields are columns too, such as ``json.caption``."""
    text = readable(data.decode("utf-8-sig", "surrogateescape"))
    if extension == "cls":
        return {extension: int(text) if text.strip().isdecimal() else text.strip()}
    if not extension.endswith("json"):
        return {extension: text}
    try:
        value = json.loads(text)
    except ValueError as error:
        raise ValueError(f"its {extension} file is not JSON ({error})") from None
    fields = value if isinstance(value, dict) else {}
    return {extension: value, **{f"{extension}.{name}": field for name, field in fields.items()}}
