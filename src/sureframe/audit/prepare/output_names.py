"""Gives each part of ``prepare`` an output path of its own, which keeps the folder layout."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import closing

from sureframe.audit.prepare.parts import Part, Parts
from sureframe.audit.prepare.prepared_manifest import MANIFEST_NAMES
from sureframe.audit.store import Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.readers.folders import PREPARED_RECORDS
from sureframe.manifests.rows import looks_like_video
from sureframe.storage.frame_folder import FOLDER_URL, split_pattern
from sureframe.storage.sources import is_url

_LONGEST_NAME = 255
"""In bytes, on the usual file systems."""
_DIGEST_LENGTH = 12
_MEMBER = re.compile(r"(?:tar|zip|parquet)://(.+?)::(.+)")
_HIDDEN_PART = re.compile(r"\*{3}(?:[0-9a-f]{16}@)?")
"""What stands for a user or a secret in a key. A star in a name would trip a glob."""


def output_names(manifest: Manifest, parts: Parts, out: str) -> Store[str]:
    """The output path for each part's name. Raises ValueError if writing in ``out`` could touch a source."""
    if os.path.isdir(manifest.path) and _within(out, os.path.realpath(manifest.path)):
        raise ValueError(f"the output folder {out} is inside the input: choose another")
    outputs = Store[str]()
    with closing(Store[None]()) as taken, closing(Store[None]()) as originals:
        base = None
        for part in parts:
            key = _place_of(part.key)
            if not os.path.isabs(key):
                continue
            base = os.path.commonpath([base or key, os.path.dirname(key)])
            real = os.path.realpath(key)
            originals.add(real, None)
            if _within(real, out):
                raise ValueError(f"the source {key} is inside the output folder: choose another")
        if base is None or _within(base, manifest.root):
            base = manifest.root

        # Folders come first, so that k.mkv doesn't become k.mp4 beside a folder of that name.
        for part in parts:
            folder = os.path.dirname(_relative(part.key, base))
            while folder and taken.add(folder.casefold(), None):
                folder = os.path.dirname(folder)

        # Files that are already called .mp4 choose next, so they keep their names.
        for is_mp4 in (True, False):
            for part in parts:
                if part.key.endswith(".mp4") != is_mp4:
                    continue
                output = next(name for name in _candidates(part, base) if taken.add(name.casefold(), None))
                if os.path.realpath(os.path.join(out, output)) in originals:
                    raise ValueError(
                        f"{output} in the output folder leads to a source: choose another folder"
                    )
                outputs.add(part.name, output)
    return outputs


def _place_of(key: str) -> str:
    """A folder of frames is placed as a file with the folder's path would be."""
    frames = FOLDER_URL.fullmatch(key)
    if frames is None:
        return key
    folder, _ = split_pattern(frames["path"])
    return folder


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _relative(key: str, base: str) -> str:
    """The source's place in the layout, with folders that can be made. The last part may still be too long."""
    key = _place_of(key)
    member = _MEMBER.fullmatch(key)
    if member:  # Each archive gets a folder.
        archive = os.path.basename(member[2].partition("?")[0])
        within = f"{os.path.splitext(archive)[0]}/{member[1]}"
    elif base and _within(key, base):
        within = key.removeprefix(base)
    else:
        within = key.partition("://")[2] or key
    if is_url(key):
        within = _HIDDEN_PART.sub("", within.partition("?")[0])
    parts = [part for part in within.replace("\0", "_").split("/") if part not in ("", ".", "..")]
    *folders, name = parts or ["video"]
    if folders and folders[0].casefold() in (PREPARED_RECORDS, *MANIFEST_NAMES):
        folders[0] += "_"
    return "/".join([*(_fitted(folder, "") for folder in folders), name])


def _candidates(part: Part, base: str) -> Iterator[str]:
    """The names that a part may have, best first. They never run out."""
    folder, name = os.path.split(_relative(part.key, base))
    stem = name
    if looks_like_video(name):
        stem = os.path.splitext(name)[0]
    suffix = f"{_times(part)}.mp4"
    yield os.path.join(folder, _fitted(stem, suffix))
    yield os.path.join(folder, _fitted(name, suffix))
    digest = part.name
    while True:
        digest = _digest(digest)
        yield os.path.join(folder, _fitted(f"{stem}-{digest}", suffix))


def _times(part: Part) -> str:
    """A span's seconds, as in ``_1.5-4``."""
    if part.span is None:
        return ""
    if part.span.end is None:
        return f"_{part.span.start:.9g}-end"
    return f"_{part.span.start:.9g}-{part.span.end:.9g}"


def _fitted(stem: str, suffix: str) -> str:
    """A name that is too long loses its end, and a hash of the whole tells it from the others that start alike."""
    if len(os.fsencode(stem + suffix)) <= _LONGEST_NAME:
        return stem + suffix
    ending = f"-{_digest(stem)}{suffix}"
    start = os.fsencode(stem)[: _LONGEST_NAME - len(ending)]
    return start.decode(errors="ignore") + ending


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
