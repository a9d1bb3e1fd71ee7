"""``sureframe probe``."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Annotated

from typer import Argument, Context, Exit, Option

from sureframe.audit.outcomes import OutcomeCounts, failure, success
from sureframe.audit.store import Record
from sureframe.cli import options as shared
from sureframe.cli import terminal
from sureframe.errors import SureframeError
from sureframe.media.container.demuxer import StreamLimits
from sureframe.options.settings import make_settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine
from sureframe.runtime.scheduler import Stages
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import key_of


def probe(
    context: Context,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or URLs.")],
    full: Annotated[bool, Option("--full", help="Decode every frame, to find damage.")] = False,
    strict: shared.Strict = False,
    json: shared.Json = False,
    timeout: shared.Timeout = RetryPolicy.timeout,
    on_damage: shared.OnDamage = "salvage",
    stream: shared.Stream = None,
    images: shared.Images = False,
    max_pixels: shared.MaxPixels = StreamLimits.max_pixels,
    max_frames: shared.MaxFrames = StreamLimits.max_frames,
    index_cache: shared.IndexCache = None,
) -> None:
    """Show what each video really holds, or why it can't be read."""
    terminal.route_events()
    engine = Engine(make_settings(**shared.decoder_options(context.params)))
    sources = shared.expand(inputs, engine.settings.retry_policy, images=images)
    if not sources:
        terminal.note("error: the input has no videos")
        raise Exit(1)

    def one(source: shared.Input, options: CallOptions) -> Stages[tuple[shared.Input, Record]]:
        try:
            index = yield from engine.index(source, replace(options, audit=full))
        except SureframeError as error:
            return source, {**failure(error)}
        return source, {**success(index.info, index.damage), **vars(index.info)}

    with closing(engine):
        found = dict(engine.map(one, sources))
    results = [{"source": key_of(source), **found[source]} for source in sources]
    counts = OutcomeCounts()
    for result in results:
        counts.add(result)
    is_one_file = len(inputs) == 1 and sources == inputs[:1]
    if json and is_one_file:
        terminal.show_json(results[0])
    elif json:
        terminal.show_json(results)
    else:
        for result in results:
            _describe(result)
    terminal.finish(counts.statuses, strict=strict)


def _describe(found: Record) -> None:
    terminal.say(found["source"])
    if "codec" in found:
        claimed = found["header_num_frames"]
        frames = found["num_frames"]
        traits = {
            f"{frames} frames": True,
            f"header says {claimed}": claimed not in (None, frames),
            f"{found['duration']:.3f} s": True,
            f"{found['fps']:.5g} fps": True,
            "variable rate": found["variable_rate"],
            f"longest GOP {found['longest_gop']}": True,
        }
        looks = {
            f"{found['width']}x{found['height']}": True,
            f"{found['codec']} in {found['container']}": True,
            found["pixel_format"]: True,
            str(found["color_matrix"]): found["color_matrix"],
            "full range": found["full_range"],
            "HDR": found["hdr"],
            f"turned {found['rotation']} degrees": found["rotation"],
            "mirrored": found["mirrored"],
            f"pixel aspect {found['pixel_aspect']:.4g}": found["pixel_aspect"] != 1,
            "size changes": found["variable_size"],
        }
        for line in (traits, looks):
            terminal.say("  " + ", ".join(text for text, holds in line.items() if holds))
    if found["reason"]:
        terminal.say(f"  {found['reason']}: {found['message']}")
