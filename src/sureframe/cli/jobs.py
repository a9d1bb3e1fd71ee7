"""``sureframe scan`` and ``sureframe prepare``."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
from fractions import Fraction
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Context, Option

from sureframe.audit.outcomes import JobResult
from sureframe.audit.prepare import job as prepare_job
from sureframe.audit.report.findings import Findings
from sureframe.audit.report.overview import row_totals
from sureframe.audit.scan import job as scan_job
from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.cli.report import EndColumn, Split, StartColumn, show_findings
from sureframe.manifests.readers.folders import PREPARED_MANIFEST
from sureframe.media.container.demuxer import StreamLimits
from sureframe.storage.retry import RetryPolicy

Input = Annotated[str, Argument(metavar="INPUT", help="A folder, a manifest or one video.")]


def scan(
    context: Context,
    sources: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Folders, manifests or videos. Several are compared for leaks."),
    ],
    quarantine: Annotated[str, Option(metavar="DIR", help="Where the ledger and the scan's rows go.")],
    depth: Annotated[
        Literal["index", "sample", "full"], Option(help="Number the frames, also decode 8, or decode all.")
    ] = "sample",
    strict: shared.Strict = False,
    json: shared.Json = False,
    verbose: shared.Verbose = False,
    root: shared.Root = None,
    path: shared.PathColumn = None,
    label: shared.LabelColumn = None,
    start: StartColumn = None,
    end: EndColumn = None,
    format: shared.ListFormat = None,
    split: Split = None,
    workers: shared.Workers = None,
    timeout: shared.Timeout = RetryPolicy.timeout,
    on_damage: shared.OnDamage = "salvage",
    stream: shared.Stream = None,
    images: shared.Images = False,
    max_pixels: shared.MaxPixels = StreamLimits.max_pixels,
    max_frames: shared.MaxFrames = StreamLimits.max_frames,
    index_cache: shared.IndexCache = None,
    engine: shared.Engine = "local",
    address: shared.Address = None,
    shard: shared.Shard = "0/1",
) -> None:
    """Find a dataset's broken, repeated and blank clips before training does. Run it again to resume."""
    terminal.route_events(verbose=verbose)
    with contextlib.redirect_stdout(sys.stderr), terminal.progress("Scanning") as progress:
        inputs = scan_job.SeveralInputs(sources)
        result = scan_job.scan(inputs, quarantine, depth=depth, progress=progress, **_common(context.params))
    _show(result, json=json)
    if not json:
        if shared.parse_shard(shard)[1] == 1:  # A shard knows only a part of each finding.
            with contextlib.closing(Findings(os.path.expanduser(quarantine), fresh=len(sources))) as findings:
                show_findings(findings.summary())
        terminal.say(f"For details: sureframe report {shlex.quote(quarantine)}")
    terminal.finish(result.counts, strict=strict)


def prepare(
    context: Context,
    source: Input,
    out: Annotated[str, Option(metavar="DIR", help="Where the new dataset goes.")],
    size: Annotated[
        str | None, Option(metavar="N|HxW", help="The short side, or both. Default: each video's own.")
    ] = None,
    crop: Annotated[str | None, Option(metavar="N|HxW", help="Keep the centre, after scaling.")] = None,
    fit: Annotated[
        Literal["crop", "pad", "stretch"], Option(help="How a frame of another shape fills HxW.")
    ] = "crop",
    hdr: Annotated[Literal["tonemap", "keep"], Option(help="Convert HDR to SDR, or keep it.")] = "tonemap",
    deinterlace: Annotated[bool, Option(help="Without it, interlaced video stays interlaced.")] = True,
    fps: Annotated[str | None, Option(help="Such as 30 or 30000/1001. Default: each video's own.")] = None,
    gop: Annotated[int, Option(help="Frames from one keyframe to the next.")] = 12,
    crf: Annotated[int, Option(help="x264's quality: lower is better and larger.")] = 20,
    audio: Annotated[bool, Option("--audio", help="Keep the sound, as AAC.")] = False,
    cut_spans: Annotated[
        bool, Option("--cut-spans", help="Write each row's span as a file of its own.")
    ] = False,
    fast_read: Annotated[
        bool, Option("--fast-read", help="Write larger copies that are quicker to sample.")
    ] = False,
    quarantine: shared.QuarantineFolder = None,
    strict: shared.Strict = False,
    json: shared.Json = False,
    verbose: shared.Verbose = False,
    root: shared.Root = None,
    path: shared.PathColumn = None,
    label: shared.LabelColumn = None,
    start: StartColumn = None,
    end: EndColumn = None,
    format: shared.ListFormat = None,
    split: Split = None,
    workers: shared.Workers = None,
    timeout: shared.Timeout = RetryPolicy.timeout,
    on_damage: shared.OnDamage = "salvage",
    stream: shared.Stream = None,
    images: shared.Images = False,
    max_pixels: shared.MaxPixels = StreamLimits.max_pixels,
    max_frames: shared.MaxFrames = StreamLimits.max_frames,
    index_cache: shared.IndexCache = None,
    engine: shared.Engine = "local",
    address: shared.Address = None,
    shard: shared.Shard = "0/1",
) -> None:
    """Re-encode a dataset as upright, constant-rate, short-GOP H.264. Run it again to resume."""
    terminal.route_events(verbose=verbose)
    rate = None
    try:
        if fps is not None:
            rate = Fraction(fps)
    except (ValueError, ZeroDivisionError):
        raise BadParameter(f"{fps!r} is not a rate", param_hint="--fps") from None
    encoding: dict[str, Any] = {
        "size": shared.parse_size("--size", size),
        "crop": shared.parse_size("--crop", crop),
        "fit": fit,
        "hdr": hdr,
        "deinterlace": deinterlace,
        "fps": rate,
        "gop": gop,
        "crf": crf,
        "audio": audio,
        "cut_spans": cut_spans,
        "fast_read": fast_read,
        "quarantine": quarantine,
    }
    with contextlib.redirect_stdout(sys.stderr), terminal.progress("Preparing") as progress:
        result = prepare_job.prepare(source, out, progress=progress, **encoding, **_common(context.params))
    _show(result, json=json)
    if not json:
        terminal.say(f"The new manifest is {os.path.join(out, PREPARED_MANIFEST)}")
    terminal.finish(result.counts, strict=strict)


def _common(given: dict[str, Any]) -> dict[str, Any]:
    names = ("root", "path", "label", "start", "end", "format", "split", "engine", "address")
    same = {name: given[name] for name in names}
    return same | shared.decoder_options(given) | {"shard": shared.parse_shard(given["shard"])}


def _show(result: JobResult, *, json: bool) -> None:
    if json:
        terminal.show_json(vars(result))
    else:
        terminal.show_table(("status", "files"), result.counts.items())
        for line in row_totals(result.rows, result.skipped):
            terminal.say(line)
        if result.reasons:
            terminal.say(
                "Reasons: " + ", ".join(f"{reason} {count}" for reason, count in result.reasons.items())
            )
        unchanged = sum(result.counts.values()) - result.examined
        terminal.say(
            f"Worked on {result.examined} files in {result.seconds:.1f} s; {unchanged} were unchanged."
        )
