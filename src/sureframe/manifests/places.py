"""Writes a row's source as two texts, its path and its place, and makes the source again from them.

The place is empty for a plain file. Otherwise it is a JSON array that starts with its kind. Saved manifests hold
these texts, so a change to them needs a new version of that format.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from sureframe.errors import Reason
from sureframe.manifests.rows import FailedRow, locate, locate_video
from sureframe.storage.members.listed import ListedMember, Member
from sureframe.storage.members.parquet import ListedVersion, ParquetCell
from sureframe.storage.named import Cell

_encode = json.JSONEncoder(separators=(",", ":")).encode


def texts_of(source: object) -> tuple[str, str] | None:
    """The path and the place. None if the source is in memory."""
    if isinstance(source, str):
        return source, ""
    if isinstance(source, ListedMember):
        return source.url, _encode(["member", *source.member])
    if isinstance(source, Cell) and isinstance(source.load, ParquetCell) and source.load.listed:
        cell = source.load
        return cell.path, _encode(["cell", cell.column, cell.row, cell.listed])
    if isinstance(source, FailedRow):
        return "", _encode(["failed", source.key, str(source.reason), source.message])
    return None


def source_of(root: str, path: str, place: str) -> Any:
    """A relative path starts at ``root``, or at the working folder if that is empty."""
    if not place:
        return locate_video(root, path)
    try:
        return _placed(root, path, *json.loads(place))
    except (ValueError, TypeError, RecursionError):
        return FailedRow("a saved row", Reason.BAD_ROW, "its place is damaged")


def rooted(root: str, paths: list[str], places: list[str | None]) -> list[str]:
    """The paths, with those of the rows that have a place as ``source_of`` would locate them."""
    located = functools.cache(functools.partial(_located, root))  # Many rows share a shard or a table.
    found = []
    for path, place in zip(paths, places, strict=True):
        if place and is_member(place):
            member, shard = split_member(path)
            path = member + located(shard)
        elif place:
            path = located(path)
        found.append(path)
    return found


def is_failure(place: str) -> bool:
    return place.startswith('["failed"')


def is_member(place: str) -> bool:
    return place.startswith('["member"')


def split_member(path: str) -> tuple[str, str]:
    """``tar://a.mp4::s.tar`` as what comes before the shard's path, and that path."""
    member, mark, shard = path.partition("::")
    return member + mark, shard


def _placed(root: str, path: str, kind: str, *fields: Any) -> Any:
    if kind == "member":
        member, shard = split_member(path)
        if not shard:
            raise ValueError(path)
        return ListedMember(member + _located(root, shard), Member(*fields))
    if kind == "cell":
        column, row, (stamp, unread, digest) = fields
        listed = ListedVersion(tuple(stamp), tuple(unread), digest)
        cell = ParquetCell(column, row, _located(root, path), listed)
        return Cell(cell.url, cell)
    if kind == "failed":
        name, reason, message = fields
        return FailedRow(name, Reason(reason), message)
    raise ValueError(kind)


def _located(root: str, path: str) -> str:
    if root:
        return locate(root, path)
    return path
