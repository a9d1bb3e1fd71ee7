"""Re-encodes a mixed dataset into one that is cheap to sample."""

from __future__ import annotations

import csv
import functools
import hashlib
import os
from contextlib import closing
from fractions import Fraction
from typing import Any

from sureframe import arguments
from sureframe.engine.settings import Folder, settings
from sureframe.jobs.converting import convert
from sureframe.jobs.encoding import EncodeOptions
from sureframe.jobs.running import EngineName, JobPlacement, Progress, require_writable, run
from sureframe.jobs.scanning import Count, JobResult, after
from sureframe.jobs.store import Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions, looks_like_video, readable
from sureframe.quarantine.journal import Journal
from sureframe.storage.atomic import atomic_text
from sureframe.storage.sources import is_url, key_of

FORMAT_VERSION = 1
MANIFEST = "manifest.csv"


def prepare(
    source: Folder,
    out: Folder,
    *,
    size: int | None = None,
    fps: float | Fraction | None = None,
    gop: int = 12,
    crf: int = 20,
    engine: EngineName = "local",
    address: str | None = None,
    shard: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
    root: Folder | None = None,
    path: str | None = None,
    label: str | None = None,
    format: ListFormat | None = None,
    **options: Any,
) -> JobResult:
    """Write each video under ``out`` as H.264, and list them in ``out/manifest.csv``. Safe to kill and run again.

    ``size`` is the short side. Without it or ``fps``, each video keeps its own. ``options`` are a Decoder's.
    """
    if fps is not None:
        arguments.number("fps", fps, above_zero=True)
    encoding = EncodeOptions(
        None if size is None else arguments.integer("size", size, 1),
        None if fps is None else arguments.exact(fps),
        arguments.integer("gop", gop, 1),
        int(arguments.number("crf", arguments.integer("crf", crf, 1), most=51)),
    )
    placement, chosen = JobPlacement(engine, address, shard), settings(**{"backends": ("pyav",), **options})
    manifest = Manifest(
        source, ManifestOptions(None if root is None else os.fsdecode(root), path, label, format=format)
    )
    folder = os.path.realpath(os.path.expanduser(out))
    journal = Journal(os.path.join(folder, ".sureframe"), "prepared", FORMAT_VERSION)
    with closing(_outputs(manifest, folder)) as files:
        require_writable(journal.folder)
        with closing(Store.of(journal)) as done:
            count = Count(sum(placement.takes(item["name"]) for item in files), progress)
            items = (
                {**item, "previous": done.get(item["name"])}
                for item in files
                if placement.takes(item["name"])
            )
            for record in run(functools.partial(convert, encoding, folder), items, chosen, placement):
                unchanged = record.pop("unchanged", False)
                if not unchanged:
                    journal.append(record | {"time": after(done.get(record["source"]))})
                count.add(record, examined=not unchanged)
    # Read afresh, so that the manifest has what other shards have finished too.
    with closing(Store.of(Journal(journal.folder, "prepared", FORMAT_VERSION))) as done:
        _write_manifest(manifest, done, os.path.join(folder, MANIFEST))
    return count.result()


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _outputs(manifest: Manifest, out: str) -> Store:
    """Each distinct source, with an output path of its own that keeps the folder layout."""
    if manifest.is_folder and _within(out, os.path.realpath(manifest.path)):
        raise ValueError(f"the output folder {out} is inside the input: choose another")
    if os.path.realpath(manifest.path) == os.path.join(out, MANIFEST):
        raise ValueError(f"the new manifest would replace {manifest.path}: choose another output folder")
    files, base = Store(), None
    with closing(Store()) as sources, closing(Store()) as taken, closing(Store()) as originals:
        for row in manifest:
            name = key_of(location := manifest.locate(row))
            if not is_url(name):
                base = os.path.commonpath([base or name, os.path.dirname(name)])
                originals.add(real := os.path.realpath(name), {})
                if _within(real, out):
                    raise ValueError(f"the source {name} is inside the output folder: choose another")
            sources.add(name, {"source": location, "name": name})
        if not len(sources):
            raise ValueError(f"{manifest.path} has no videos")
        base = manifest.root if base is None or _within(base, manifest.root) else base
        # Files that are already called .mp4 choose first, so they keep their names.
        for wants_own_name in (True, False):
            for item in (item for item in sources if item["name"].endswith(".mp4") == wants_own_name):
                output = next(name for name in _names(item["name"], base) if taken.add(name.casefold(), {}))
                if originals.get(os.path.realpath(os.path.join(out, output))) is not None:
                    raise ValueError(
                        f"{output} in the output folder leads to a source: choose another folder"
                    )
                files.add(item["name"], item | {"output": output})
    return files


def _names(name: str, base: str) -> list[str]:
    within = name.removeprefix(base) if _within(name, base) else name.partition("://")[2]
    within = within.partition("?")[0] if is_url(name) else within
    relative = "/".join(part for part in within.split("/") if part not in ("", ".", "..")) or "video"
    stem = os.path.splitext(relative)[0] if looks_like_video(relative) else relative
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return [f"{stem}.mp4", f"{relative}.mp4", f"{stem}-{digest}.mp4"]


def _write_manifest(manifest: Manifest, done: Store, path: str) -> None:
    has_segments = any(row.segment for row in manifest)
    with atomic_text(path, "utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["path", "label", *(["start", "end"] if has_segments else [])])
        for row in manifest:
            record = done.get(key_of(manifest.locate(row)))
            if record is not None and "output_size" in record:
                times = [] if not has_segments else row.segment[:2] if row.segment else ["", ""]
                # "./" keeps a name from being read as a spreadsheet formula or a comment.
                output = record["output"] if record["output"][0].isalnum() else f"./{record['output']}"
                writer.writerow([output, readable(row.label or ""), *times])
