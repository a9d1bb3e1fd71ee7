"""``sureframe sample``."""

from __future__ import annotations

import hashlib
import io
import math
import os
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
from typer import Argument, Context, Exit, Option

from sureframe.audit.outcomes import OutcomeCounts, failure, success
from sureframe.audit.report.sheets import contact_sheet
from sureframe.audit.runner import require_writable
from sureframe.audit.store import Record
from sureframe.backends import registry
from sureframe.backends.cuda.process import current_gpu
from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.ledger.journal import Journal
from sureframe.media.audio.options import Audio
from sureframe.media.container.demuxer import StreamLimits
from sureframe.media.picture.budget import PixelBudget
from sureframe.media.picture.encoding import encode_image
from sureframe.media.picture.framing import SizeOption
from sureframe.options.settings import make_settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, Read
from sureframe.reading.sample import Sample
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.at_fps import AtFps
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.uniform import Uniform
from sureframe.storage.atomic import atomic_path
from sureframe.storage.frame_folder import FOLDER_URL, split_pattern
from sureframe.storage.members.listed import MEMBER_URL
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import key_of

FORMAT_VERSION = 1


def sample(
    context: Context,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or URLs.")],
    out: Annotated[str, Option(metavar="DIR", help="Where to write one file for each video.")],
    frames: Annotated[int, Option("--frames", "-n", min=1, help="How many frames, evenly spread.")] = 8,
    size: Annotated[str | None, Option(help="The short side, or HEIGHTxWIDTH.")] = None,
    crop: Annotated[str | None, Option(help="A centre crop: one side, or HEIGHTxWIDTH.")] = None,
    fit: Annotated[Literal["crop", "pad", "stretch"], Option(help="How HEIGHTxWIDTH is reached.")] = "crop",
    pixel_budget: Annotated[
        int | None, Option(help="In place of --size: the most pixels in a frame.")
    ] = None,
    fps: Annotated[
        float | None, Option(help="Frames a second, spread more thinly if that passes --frames.")
    ] = None,
    interpolation: Annotated[
        Literal["bilinear", "bicubic", "nearest"], Option(help="The filter for scaling.")
    ] = "bilinear",
    channels: Annotated[
        Literal["rgb", "gray"], Option(help="gray with --dtype uint16 keeps a depth video's values.")
    ] = "rgb",
    square_pixels: Annotated[bool, Option(help="Stretch pixels that aren't square.")] = True,
    deinterlace: Annotated[
        bool, Option("--deinterlace", help="Deinterlace the frames that are flagged.")
    ] = False,
    hdr: Annotated[Literal["keep", "tonemap"], Option(help="What to do with HLG and PQ.")] = "tonemap",
    dtype: Annotated[
        Literal["uint8", "uint16"], Option(help="uint16 keeps a source's bits beyond 8.")
    ] = "uint8",
    audio: Annotated[
        str | None,
        Option(metavar="RATE", help="Also write the sound, at this rate, or with 'own' at the track's."),
    ] = None,
    audio_channels: Annotated[
        str | None, Option(metavar="COUNT", help="How many channels of sound, or 'own'. Default: 1.")
    ] = None,
    audio_track: Annotated[
        int | None, Option(help="Which audio track, counting from 0. Default: the one flagged as default.")
    ] = None,
    layout: Annotated[
        Literal["TCHW", "CTHW", "THWC"] | None, Option(help="The axes of `frames`. Default: TCHW.")
    ] = None,
    format: Annotated[Literal["npz", "sheet"], Option(help="NumPy arrays, or a contact sheet PNG.")] = "npz",
    tolerance: Annotated[float, Option(help="Seconds that a slot may move to a cheaper frame.")] = 0.0,
    backends: Annotated[
        str | None, Option(help=f"In order of preference. Default: {','.join(registry.DEFAULT)}.")
    ] = None,
    schedule: Annotated[
        Literal["fastest", "ordered"] | None,
        Option(
            help="Skip a busy backend, or wait for it. Default: ordered if --backends is given, else fastest."
        ),
    ] = None,
    gpu_sessions: Annotated[
        int | None, Option(help="Samples at once on the GPU. Default: two for each NVDEC engine.")
    ] = None,
    gpu_memory: Annotated[
        int | None, Option(help="The most bytes of GPU memory to use. Default: a tenth of it, up to 4 GiB.")
    ] = None,
    trust_gpu: Annotated[
        bool, Option("--trust-gpu", help="Let the GPU take files in which it could miss damage.")
    ] = False,
    quarantine: shared.QuarantineFolder = None,
    strict: shared.Strict = False,
    json: shared.Json = False,
    verbose: shared.Verbose = False,
    workers: shared.Workers = None,
    timeout: shared.Timeout = RetryPolicy.timeout,
    on_damage: shared.OnDamage = "salvage",
    stream: shared.Stream = None,
    images: shared.Images = False,
    max_pixels: shared.MaxPixels = StreamLimits.max_pixels,
    max_frames: shared.MaxFrames = StreamLimits.max_frames,
    index_cache: shared.IndexCache = None,
    frame_cache: Annotated[
        str | None, Option(metavar="DIR", help="Keep results there, and reuse them.")
    ] = None,
) -> None:
    """Write evenly spread frames from each video."""
    terminal.route_events(verbose=verbose)
    if pixel_budget is not None and size is not None:
        raise ValueError("--pixel-budget is not allowed with --size")
    if format == "sheet" and (audio is not None or dtype != "uint8" or layout is not None):
        raise ValueError("--audio, --dtype and --layout are not allowed with --format sheet")
    scale: SizeOption = shared.parse_size("--size", size)
    if pixel_budget is not None:
        scale = PixelBudget(pixel_budget)
    names = None
    if backends is not None:
        names = [name.strip() for name in backends.split(",")]
    chosen = make_settings(
        size=scale,
        interpolation=interpolation,
        channels=channels,
        square_pixels=square_pixels,
        deinterlace=deinterlace,
        hdr=hdr,
        audio=_audio(audio, audio_channels, audio_track),
        crop=shared.parse_size("--crop", crop),
        fit=fit,
        layout=layout or "TCHW",
        tolerance=tolerance,
        backends=names,
        schedule=schedule,
        gpu_sessions=gpu_sessions,
        gpu_memory=gpu_memory,
        trust_gpu=trust_gpu,
        quarantine=quarantine,
        frame_cache=frame_cache,
        **shared.decoder_options(context.params),
    )
    sources = {key_of(source): source for source in shared.expand(inputs, chosen.retry_policy, images=images)}
    if not sources:
        terminal.note("error: the input has no videos")
        raise Exit(1)
    require_writable(out)
    if chosen.ledger_folder is not None:
        with suppress(OSError):  # The ledger gives its own warning, if it is needed.
            os.makedirs(chosen.ledger_folder, exist_ok=True)
    owners = Journal(os.path.join(out, ".sureframe"), "outputs", FORMAT_VERSION)
    suffix = "npz" if format == "npz" else "png"
    encode = _npz if format == "npz" else _sheet
    outputs = _output_names(list(sources), suffix, owners)
    engine = Engine(chosen.for_dtype(dtype, np.dtype(dtype).itemsize))
    if fps is None:
        request = SampleRequest(Uniform(frames))
    else:
        request = SampleRequest(AtFps(fps, frames, pad=False, overflow="spread"))

    def one(name: str, options: CallOptions) -> Stages[Record]:
        (found,) = yield from engine.read([Read(sources[name], request)], options)
        if not isinstance(found, Sample):
            return {"source": name, **failure(found)}
        path = Path(out, outputs[name])
        with atomic_path(path, sole_writer=True) as temporary:
            Path(temporary).write_bytes(encode(found, engine))
        return {
            "source": name,
            **success(found.info, "; ".join(found.warnings)),
            "backend": found.backend,
            "output": str(path),
            "attempts": [vars(attempt) for attempt in found.attempts],
        }

    results: dict[str, Record] = {}
    with closing(engine):
        engine.require_backend(current_gpu())
        with terminal.progress("Sampling") as progress:
            counts = OutcomeCounts(len(sources), progress)
            for result in engine.map(one, sources):
                results[result["source"]] = result
                if "output" in result:
                    owners.append({"source": result["source"], "output": outputs[result["source"]]})
                counts.add(result)
    _report([results[name] for name in sources], counts, out, json=json)
    terminal.finish(counts.statuses, strict=strict)


def _audio(rate: str | None, channels: str | None, track: int | None) -> Audio | None:
    if rate is None:
        if channels is not None or track is not None:
            raise ValueError("--audio-channels and --audio-track are not allowed without --audio")
        return None
    return Audio(_number_or_own("--audio", rate), _number_or_own("--audio-channels", channels or "1"), track)


def _number_or_own(flag: str, text: str) -> int | None:
    if text == "own":
        return None
    if not text.isdecimal():
        raise ValueError(f"{flag} {text} is not allowed: give a whole number, or 'own'")
    return int(text)


def _output_names(names: list[str], suffix: str, owners: Journal) -> dict[str, str]:
    """An output takes its video's name, with a hash added if another source has or had that name."""
    earlier = {
        str(record.get("output")).casefold(): record.get("source") for record, _ in owners.new_records()
    }
    stems = {name: os.fsdecode(os.fsencode(Path(_member_or_whole(name)).stem)[:180]) for name in names}
    wanted = Counter(stem.casefold() for stem in stems.values())
    outputs = {}
    for name, stem in stems.items():
        owner = earlier.get(f"{stem}.{suffix}".casefold())
        if owner != name and (owner is not None or wanted[stem.casefold()] > 1):
            stem += "-" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
        outputs[name] = f"{stem}.{suffix}"
    return outputs


def _member_or_whole(name: str) -> str:
    frames = FOLDER_URL.fullmatch(name)
    if frames:
        name, _ = split_pattern(frames["path"])
    found = MEMBER_URL.fullmatch(name)
    return found[2] if found else name


def _npz(found: Sample, engine: Engine) -> bytes:
    frames = np.ascontiguousarray(engine.settings.output.view(found.pixels, engine.settings.layout))
    if frames.itemsize < engine.settings.item_size:
        frames = cast(Any, frames.astype(np.uint16) * 257)
    audio: dict[str, Any] = {}
    if found.audio is not None:
        audio["audio"] = found.audio
        audio["audio_rate"] = found.audio_rate or 0
    buffer = io.BytesIO()
    np.savez(
        buffer, frames=frames, indices=found.indices, timestamps=found.timestamps, mask=found.mask, **audio
    )
    return buffer.getvalue()


def _sheet(found: Sample, engine: Engine) -> bytes:
    frames = engine.settings.output.view(found.pixels, "THWC")
    columns = min(len(frames), math.ceil(math.sqrt(2 * len(frames))))
    return encode_image(contact_sheet(frames, found.indices, found.mask, columns), "png")


def _report(results: list[Record], counts: OutcomeCounts, out: str, *, json: bool) -> None:
    written = Counter(result["backend"] for result in results if "backend" in result)
    if json:
        terminal.show_json(
            {"counts": counts.statuses, "backends": written, "reasons": counts.reasons, "files": results}
        )
        return
    # Each file is in one row, so the rows add up to the total.
    groups: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result["status"] == "ok":
            row = ("decoded", result["backend"])
        else:
            row = (result["status"], result["reason"])
        groups.setdefault(row, []).append(os.path.basename(result["source"]))
    rows = [(*row, len(names), names[0]) for row, names in sorted(groups.items())]
    terminal.show_table(
        ("result", "backend or reason", "files", "for example"), [*rows, ("total", "", len(results), "")]
    )
    whole = counts.statuses["ok"]
    degraded = counts.statuses["degraded"]
    terminal.say(
        f"Wrote {written.total()} of {len(results)} to {out}: {whole} whole and {degraded} degraded. "
        f"{len(results) - written.total()} gave no frames."
    )
