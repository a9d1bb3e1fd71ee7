"""Reads a folder, a manifest file or one video as a stream of rows."""

from __future__ import annotations

import errno
import itertools
import json
import os
from collections.abc import Iterator
from typing import TextIO, get_args

from sureframe import arguments
from sureframe.manifests.folders import folder_rows
from sureframe.manifests.lists import list_rows
from sureframe.manifests.rows import BadLine, ListFormat, ManifestOptions, Row, locate, looks_like_video
from sureframe.manifests.tables import delimited_rows, find_table, json_rows
from sureframe.storage.redaction import redact
from sureframe.storage.sources import is_url

_HEAD_LINES = 200


class Manifest:
    """A dataset's rows. Each iteration rereads the source in bounded memory; a bad line raises ValueError."""

    def __init__(self, source: str | os.PathLike[str], options: ManifestOptions) -> None:
        text = os.fsdecode(source)
        if options.format is not None:
            arguments.one_of("format", options.format, get_args(ListFormat))
        if is_url(text) and not looks_like_video(text):
            raise ValueError(
                f"{redact(text)!r} is not local: download the manifest, and give the URL as root="
            )
        self.path = text if is_url(text) else os.path.abspath(os.path.expanduser(text))
        if not is_url(text) and not os.path.exists(self.path):
            raise FileNotFoundError(errno.ENOENT, "there is no such folder or manifest", self.path)
        self.options = options
        self.is_folder = os.path.isdir(self.path)
        self.is_manifest = not self.is_folder and not looks_like_video(self.path)
        if self.is_manifest and options.root is not None:
            self.root = (
                options.root if is_url(options.root) else os.path.abspath(os.path.expanduser(options.root))
            )
        else:
            self.root = self.path if self.is_folder else os.path.dirname(self.path)

    def __iter__(self) -> Iterator[Row]:
        if self.is_folder:
            return folder_rows(self.path)
        return self._manifest_rows() if self.is_manifest else iter([Row(self.path)])

    def locate(self, row: Row) -> str:
        return locate(self.root, row.path)

    def encoding(self) -> tuple[bool, str]:
        """Return whether the manifest has a byte order mark, and a codec that names its byte order."""
        with open(self.path, "rb") as file:
            head = file.read(512)
        codec = json.detect_encoding(head)
        if codec in ("utf-16", "utf-32"):
            return True, codec + ("-le" if head[0] == 0xFF else "-be")
        if codec == "utf-8-sig" or 0 not in head:
            return codec == "utf-8-sig", "utf-8"  # Windows-1252 too: see rows.readable.
        # detect_encoding sees four bytes: too few for binary files, or UTF-16 with a non-Latin start.
        even, odd = head[::2], head[1::2]
        for high, low, codec in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
            if 2 * high.count(0) > len(high) and 0 not in low:
                return False, codec
        raise ValueError(
            f"{self.path}: this is not text; a manifest is CSV, TSV, JSON Lines or a list of paths"
        )

    def open(self) -> TextIO:
        """Open the manifest as text, after its mark. Line endings and bytes that aren't UTF-8 are kept."""
        has_mark, codec = self.encoding()
        file = open(self.path, encoding=codec, errors="surrogateescape", newline="")  # noqa: SIM115
        file.read(int(has_mark))
        return file

    def _manifest_rows(self) -> Iterator[Row]:
        try:
            with self.open() as file:
                head = list(itertools.islice(file, _HEAD_LINES))
                lines = itertools.chain(head, file)
                first = "".join(head).lstrip()
                if first.startswith('{"') or self.path.endswith((".json", ".jsonl", ".ndjson")):
                    yield from json_rows(lines, self.options, self.root)
                elif table := find_table(head, self.options):
                    yield from delimited_rows(lines, table, self.options, self.root)
                else:
                    yield from list_rows(lines, head, self.options, os.path.dirname(self.path))
        except BadLine as error:
            raise ValueError(f"{self.path}, {error}") from None
        except UnicodeError as error:
            raise ValueError(f"{self.path}: the text is cut short or damaged ({error})") from None
