"""Options that several commands share."""

from __future__ import annotations

import os
import re
from typing import Annotated, Any, Literal, TypeAlias

from typer import BadParameter, Option

from sureframe.manifests import files, splits
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ManifestOptions
from sureframe.media.picture.geometry import Size
from sureframe.storage.named import Cell
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike

Input: TypeAlias = SourceLike
"""A video's path or URL, or what stands for a row that was found bad while it was listed."""

_DECODING = "Decoding"
_MANIFEST = "Manifest"
_SPREAD = "Beyond one machine"

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Strict = Annotated[bool, Option("--strict", help="Exit with 1 if any file is bad or degraded.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Log each event to stderr.")]
QuarantineFolder = Annotated[
    str | None, Option(metavar="DIR", help="The ledger: known-bad files are skipped.")
]

Workers = Annotated[
    int | None, Option(help="Worker processes. Default: one for each CPU.", rich_help_panel=_DECODING)
]
Timeout = Annotated[float, Option(help="Seconds without progress before a kill.", rich_help_panel=_DECODING)]
OnDamage = Annotated[
    Literal["salvage", "reject"], Option(help="What to do with a damaged file.", rich_help_panel=_DECODING)
]
Stream = Annotated[int | None, Option(help="The stream's index in the file.", rich_help_panel=_DECODING)]
Images = Annotated[
    bool, Option("--images", help="Take still pictures, as videos of one frame.", rich_help_panel=_DECODING)
]
MaxPixels = Annotated[int, Option(help="Refuse frames larger than this.", rich_help_panel=_DECODING)]
MaxFrames = Annotated[int, Option(help="Refuse videos longer than this.", rich_help_panel=_DECODING)]
IndexCache = Annotated[
    str | None, Option(metavar="DIR|off", help="Where indexes are cached.", rich_help_panel=_DECODING)
]

Root = Annotated[
    str | None, Option(metavar="DIR", help="What its paths are relative to.", rich_help_panel=_MANIFEST)
]
PathColumn = Annotated[
    str | None, Option(help="The path's column, or a template.", rich_help_panel=_MANIFEST)
]
LabelColumn = Annotated[
    str | None, Option(help="The label's column, or a template.", rich_help_panel=_MANIFEST)
]
ListFormat = Annotated[
    Literal["dali", "slowfast", "rawframes", "rawframes_offset"] | None,
    Option(help="For lists of three fields or more.", rich_help_panel=_MANIFEST),
]

Engine = Annotated[Literal["local", "ray"], Option(help="Where the work runs.", rich_help_panel=_SPREAD)]
Address = Annotated[str | None, Option(help="A Ray cluster's address.", rich_help_panel=_SPREAD)]
Shard = Annotated[
    str, Option(metavar="I/N", help="Take part I of N, counted from 0.", rich_help_panel=_SPREAD)
]

_DECODER_OPTIONS = ("workers", "timeout", "on_damage", "stream", "images", "max_pixels", "max_frames")
_MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
_USUAL_RETRIES = RetryPolicy()


def decoder_options(given: dict[str, Any]) -> dict[str, Any]:
    """Pick the Decoder's options out of a command's parameters."""
    cache = given.get("index_cache")
    found = {name: given[name] for name in _DECODER_OPTIONS if given.get(name) is not None}
    if cache is None:
        cache = True
    elif cache == "off":
        cache = False
    return found | {"index_cache": cache}


def parse_size(flag: str, text: str | None) -> int | Size | None:
    if text is None:
        return None
    found = re.fullmatch(r"(\d+)(?:[x,](\d+))?", text)
    if found is None:
        raise BadParameter(
            f"{text!r} is not allowed: give a number such as 256, or HEIGHTxWIDTH", param_hint=flag
        )
    if found[2]:
        return int(found[1]), int(found[2])
    return int(found[1])


def parse_shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if found is None or int(found[1]) >= int(found[2]):
        raise BadParameter(f"{text!r} is not allowed: give I/N, with I from 0 to N-1", param_hint="--shard")
    return int(found[1]), int(found[2])


def expand(
    inputs: list[str], retry_policy: RetryPolicy = _USUAL_RETRIES, *, images: bool = False
) -> list[Input]:
    """Files and URLs as they are, and the rows of each folder, manifest or shard, in all of its splits."""
    sources: list[Input] = []
    for item in inputs:
        if not _is_dataset(item):
            sources.append(item)
            continue
        manifest = Manifest(item, ManifestOptions(split=splits.ALL, images=images), retry_policy=retry_policy)
        for row in manifest:
            if row.failure is not None:
                sources.append(row.source)
            elif isinstance(row.source, Cell):
                sources.append(row.source.name)
            else:
                sources.append(manifest.locate(row))
    return sources


def _is_dataset(item: str) -> bool:
    if os.path.isdir(item):
        return True
    if "::" in item:  # A member of an archive, or a folder of frames.
        return False
    return files.is_container(item) or item.lower().endswith(_MANIFEST_SUFFIXES)
