"""Where a member lies in a tar or zip archive."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

MEMBER_URL = re.compile(r"(zip|tar)://(.+?)::(.+)", re.DOTALL)


class Member(NamedTuple):
    offset: int | None
    """Of a zip member's header, or a tar member's bytes. None if the member must be extracted."""
    size: int
    mtime: str | None = None
    header: int | None = None
    """The CRC of a tar member's header."""
    is_cut: bool = False
    """The archive ends before the member does."""


@dataclass(frozen=True)
class ListedMember:
    """A source whose place is known, so that its archive need not be listed again."""

    url: str
    member: Member
