"""Re-encodes a mixed dataset into one that is cheap to sample."""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Iterable
from contextlib import closing
from fractions import Fraction
from typing import Any, Literal, Unpack

from sureframe import arguments
from sureframe.audio.options import Audio
from sureframe.engine.options import Folder, PrepareOptions
from sureframe.engine.settings import make_settings
from sureframe.events import emit
from sureframe.jobs.converting import convert
from sureframe.jobs.encoding import EncodeOptions
from sureframe.jobs.outcomes import JobResult, OutcomeCounts, Progress
from sureframe.jobs.prepared_manifest import PreparedManifest
from sureframe.jobs.running import EngineName, JobItem, JobPlacement, require_writable, workers
from sureframe.jobs.scanning import time_after
from sureframe.jobs.soundtrack import AAC_RATES
from sureframe.jobs.store import Sources, Store
from sureframe.manifests.manifest import Manifest
from sureframe.manifests.rows import ListFormat, ManifestOptions, looks_like_video
from sureframe.quarantine.journal import Journal
from sureframe.storage.sources import is_url, key_of

FORMAT_VERSION = 1


def prepare(
    source: Folder | Iterable[Any],
    out: Folder,
    *,
    size: int | None = None,
    fps: float | Fraction | None = None,
    gop: int = 12,
    crf: int = 20,
    audio: bool | int | Audio | None = False,
    engine: EngineName = "local",
    address: str | None = None,
    shard: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
    root: Folder | None = None,
    path: str | None = None,
    label: str | None = None,
    start: str | None = None,
    end: str | None = None,
    format: ListFormat | None = None,
    **options: Unpack[PrepareOptions],
) -> JobResult:
    """Re-encode a dataset as upright, constant-rate, short-GOP H.264. It is safe to kill, and resumes when run again.

    Args:
        source: One video, or anything that ``VideoDataset`` takes.
        out: The folder for the new videos and their ``manifest.csv``, which keeps every column of the input.
        size: The short side. None keeps each video's own.
        fps: The frame rate. None keeps each video's own.
        gop: Frames from one keyframe to the next.
        crf: x264's quality, from 1 to 51. Lower is better and larger.
        audio: True keeps the sound as AAC, in step with the frames. A rate or an ``Audio`` also converts it.
        engine: ``"local"`` for this machine's workers, or ``"ray"``.
        address: A Ray cluster's address. None starts Ray here, unless it is running.
        shard: ``(i, n)`` takes part i of n, counted from 0.
        progress: Is called with the files done and the files in all.
        root, path, label, start, end, format: How to read a manifest, as for ``VideoDataset``.
        **options: Options of ``Decoder``, such as ``quarantine``, ``timeout`` and ``workers``.

    Returns:
        The same kind of object as ``scan`` returns.

    Raises:
        ValueError: An argument is not allowed, the manifest is ambiguous or empty, or ``out`` overlaps the sources.
        OSError: The source doesn't exist, or ``out`` can't be written.
        BackendError: Workers can't start, or Ray is not installed.

    Example:
        >>> sureframe.prepare("video.mp4", "prepared/", size=72, fps=10).counts["ok"]
        1
        >>> sureframe.probe("prepared/video.mp4").num_frames
        16
    """
    if fps is not None:
        arguments.number("fps", fps, above_zero=True)
    encoding = EncodeOptions(
        None if size is None else arguments.integer("size", size, 1),
        None if fps is None else arguments.exact(fps),
        arguments.integer("gop", gop, 1),
        int(arguments.number("crf", arguments.integer("crf", crf, 1), most=51)),
        _sound(audio),
    )
    chosen: dict[str, Any] = {"backends": ("pyav",), **options}
    placement, settings = JobPlacement(engine, address, shard), make_settings(**chosen)
    manifest = Manifest(
        source,
        ManifestOptions(None if root is None else os.fsdecode(root), path, label, start, end, format),
        storage_options=settings.storage_options,
    )
    sources = Sources()
    folder = os.path.realpath(os.path.expanduser(out))
    journal = Journal(os.path.join(folder, ".sureframe"), "prepared", FORMAT_VERSION)
    with closing(_outputs(manifest, folder, sources)) as files:
        new_manifest = PreparedManifest(manifest, folder)
        require_writable(journal.folder)
        with closing(Store.of(journal)) as done, workers(settings, placement) as run:
            counts = OutcomeCounts(sum(placement.takes(file["name"]) for file in files), progress)
            items = (
                JobItem(sources.unpack(file["source"]), file["name"], done.get(file["name"]), file["output"])
                for file in files
                if placement.takes(file["name"])
            )
            for output in run(functools.partial(convert, encoding, folder), items):
                record = output.record
                if not output.unchanged:
                    journal.append(record | {"time": time_after(done.get(record["source"]))})
                if "sound_warning" in record:
                    emit("warning", "audio_damaged", source=record["source"], message=record["sound_warning"])
                counts.add(record, examined=not output.unchanged)
    # The records are read again, so that the manifest has what other shards have finished too.
    with closing(Store.of(Journal(journal.folder, "prepared", FORMAT_VERSION))) as done:
        new_manifest.write(done)
    return counts.result()


def _sound(audio: bool | int | Audio | None) -> Audio | Literal[True] | None:
    if audio is None or isinstance(audio, bool):
        return audio or None
    wanted = audio if isinstance(audio, Audio) else Audio(audio)
    arguments.one_of("audio rate", wanted.rate, AAC_RATES)
    return wanted


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _outputs(manifest: Manifest, out: str, packer: Sources) -> Store:
    """Each distinct source, with an output path of its own that keeps the folder layout."""
    if os.path.isdir(manifest.path) and _within(out, os.path.realpath(manifest.path)):
        raise ValueError(f"the output folder {out} is inside the input: choose another")
    files, base = Store(), None
    with closing(Store()) as sources, closing(Store()) as taken, closing(Store()) as originals:
        for row in manifest:
            name = key_of(location := manifest.source(row))
            if os.path.isabs(name):
                base = os.path.commonpath([base or name, os.path.dirname(name)])
                originals.add(real := os.path.realpath(name), {})
                if _within(real, out):
                    raise ValueError(f"the source {name} is inside the output folder: choose another")
            sources.add(name, {"source": packer.pack(location), "name": name})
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
    within = name.removeprefix(base) if base and _within(name, base) else name.partition("://")[2] or name
    if inner := re.fullmatch(r"(?:tar|zip|parquet)://(.+?)::(.+)", name):  # Each archive gets a folder.
        within = f"{os.path.splitext(os.path.basename(inner[2].partition('?')[0]))[0]}/{inner[1]}"
    within = within.partition("?")[0] if is_url(name) else within
    relative = "/".join(part for part in within.split("/") if part not in ("", ".", "..")) or "video"
    stem = os.path.splitext(relative)[0] if looks_like_video(relative) else relative
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]
    return [f"{stem}.mp4", f"{relative}.mp4", f"{stem}-{digest}.mp4"]
