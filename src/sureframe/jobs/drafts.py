"""Writes a text file under a hidden name, and renames it into place."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def replacing(path: str, encoding: str) -> Iterator[TextIO]:
    """The file appears whole, or not at all."""
    folder = os.path.dirname(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    draft = os.path.join(folder, f".{secrets.token_hex(4)}.part")
    try:
        with open(draft, "w", encoding=encoding, errors="surrogateescape", newline="") as file:
            yield file
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)
