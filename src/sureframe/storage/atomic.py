"""Writes a file under a hidden name and renames it into place, so that it appears whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str], *, sole_writer: bool = False) -> Iterator[str]:
    """Yield a temporary path beside ``path``. It replaces ``path`` unless the block raises.

    A ``sole_writer`` gets the same temporary path in each run, and so replaces what a killed run left.
    """
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    tag = secrets.token_hex(4)
    if sole_writer:
        # A name may be as long as the file system allows, so a hash stands for it.
        tag = hashlib.sha256(os.fsencode(name)).hexdigest()[:24]
    temporary = os.path.join(folder, f".{tag}.part")
    try:
        if sole_writer:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
        yield temporary
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


@contextlib.contextmanager
def atomic_text(path: str, encoding: str) -> Iterator[TextIO]:
    """As ``atomic_path``, but yield an open text file that leaves line endings and stray bytes as they are."""
    with (
        atomic_path(path) as temporary,
        open(temporary, "w", encoding=encoding, errors="surrogateescape", newline="") as file,
    ):
        yield file
