"""Tells shards and Parquet files by their names, and finds the files that a pattern stands for."""

from __future__ import annotations

import errno
import glob
import os
import re
from dataclasses import dataclass
from urllib.parse import unquote

from sureframe.storage.keys.redaction import redact
from sureframe.storage.sources import is_url

MOST_FILES = 1_000_000
DEEPEST_BRACES = 20
_SHARD = re.compile(r"\.(?:tar|tar\.gz|tgz|tar\.bz2|tar\.xz)(?:\?\S*)?$", re.IGNORECASE)
_BRACE_TOKEN = re.compile(r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\}|[{},]")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def is_shard(name: str) -> bool:
    return _SHARD.search(name) is not None and not is_part(name)


def is_parquet(name: str) -> bool:
    return without_query(name).lower().endswith(".parquet") and not is_part(name)


def is_part(name: str) -> bool:
    """Whether it names one video in an archive or a table, as ``tar://a.mp4::s.tar`` does."""
    return name.startswith(("tar://", "zip://", "parquet://"))


def is_container(name: str) -> bool:
    """Whether it names tar shards or Parquet files."""
    return is_parquet(name) or is_shard(name)


def absolute(name: str) -> str:
    if is_url(name):
        return name
    return os.path.abspath(os.path.expanduser(name))


def without_query(name: str) -> str:
    """A URL's query, such as a signature, is no part of its file's name."""
    if is_url(name):
        return name.partition("?")[0]
    return name


def folder_of(name: str) -> str:
    return os.path.dirname(without_query(name))


def expand(patterns: list[str]) -> list[str]:
    """The files that the names stand for. Braces, as in ``s-{000..009}.tar``, and a local ``*`` stand for several.

    A file that is missing stays in the list, so that it is counted. FileNotFoundError is raised if they all are.
    """
    files: list[str] = []
    for pattern in patterns:
        for name in _without_braces(pattern):
            files += _matches(name)
        if len(files) > MOST_FILES:
            raise _too_many(pattern)
    if not any(is_url(file) or os.path.exists(file) for file in files):
        raise no_such_input(files[0])
    return files


def common_folder(names: list[str]) -> str:
    """os.path.commonpath would refuse a mix of relative and absolute paths, and spoil a URL."""
    return os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071


def no_such_input(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "there is no such folder or manifest", path)


def partitions(file: str, base: str) -> dict[str, str | None]:
    """The columns that Hive's ``key=value`` folders give a Parquet file: any inside ``base``, and those next to it."""
    folder = folder_of(file)
    columns: dict[str, str | None] = {}
    while "=" in os.path.basename(folder) or len(folder) > max(len(base), 2):
        folder, name = os.path.split(folder)
        key, sign, value = name.partition("=")
        if sign and value == _HIVE_NULL:
            columns = {unquote(key): None, **columns}
        elif sign:
            columns = {unquote(key): unquote(value), **columns}
    return columns


def _matches(name: str) -> list[str]:
    if is_url(name) or not re.search(r"[*?\[]", name) or os.path.exists(name):
        return [name]
    return sorted(glob.glob(name)) or [name]


def _without_braces(pattern: str) -> list[str]:
    if "{" not in pattern or os.path.exists(pattern):
        return [pattern]
    import braceexpand

    _require_few_names(pattern)
    try:
        return list(braceexpand.braceexpand(pattern, escape=False))
    except ValueError:  # The braces are unbalanced, and so part of the name.
        return [pattern]


@dataclass
class _Group:
    """Counts the names of one pair of braces."""

    earlier: int = 0
    """Of the choices before the last comma."""
    current: int = 1


def _require_few_names(pattern: str) -> None:
    """braceexpand holds every part in memory before it gives the first name, so the names are counted first."""
    groups = [_Group()]
    for token in _BRACE_TOKEN.finditer(pattern):
        if token[1]:
            groups[-1].current *= _range_length(*token.groups())
        elif token[0] == "{":
            groups.append(_Group())
        elif len(groups) > 1 and token[0] == ",":
            groups[-1] = _Group(groups[-1].earlier + groups[-1].current)
        elif len(groups) > 1:
            closed = groups.pop()
            groups[-1].current *= closed.earlier + closed.current
        if len(groups) > DEEPEST_BRACES + 1:
            raise ValueError(f"{redact(pattern)!r} nests braces deeper than the limit of {DEEPEST_BRACES}")
        if groups[-1].earlier + groups[-1].current > MOST_FILES:
            raise _too_many(pattern)


def _range_length(first: str, last: str, step: str | None) -> int:
    stride = max(int((step or "1")[:30]), 1)
    return abs(_range_end(last) - _range_end(first)) // stride + 1


def _range_end(text: str) -> int:
    if text.isalpha():
        return ord(text)
    return int(text[:30])


def _too_many(pattern: str) -> ValueError:
    return ValueError(f"{redact(pattern)!r} names more files than the limit of {MOST_FILES:,}")
