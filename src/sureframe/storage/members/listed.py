"""Where a member lies in a tar or zip archive."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

MEMBER_URL = re.compile(r"(zip|tar)://(.+?)::(.+)", re.DOTALL)


class Member(NamedTuple):
    """Its fields are plain values, so that JSON can hold them."""

    offset: int | None
    """Of a zip member's header, or a tar member's bytes. None if the member must be extracted."""
    size: int
    mtime: str | None = None
    header: int | None = None
    """The CRC of a tar member's header."""
    is_cut: bool = False
    """The archive ends before the member does."""
    start: int | None = None
    """For a tar member that must be extracted, where its headers start in the decompressed archive."""
    listed_version: int | None = None
    """A checksum of the archive's version when the member's row was listed."""
    sidecars: str = ""
    """The places and checksums of the members that gave the row its label and columns, as ``offset,size,crc`` words.

    If the archive's version changes, they show whether the row still holds. It does after a copy or a touch.
    """


@dataclass(frozen=True)
class ListedMember:
    """A source whose place is known, so that its archive need not be listed again."""

    url: str = field(repr=False)  # It may be signed.
    member: Member
