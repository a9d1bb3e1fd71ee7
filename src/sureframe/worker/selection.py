"""Settles what a read asks of an indexed video: its frames, size, crop and audio. Nothing here decodes."""

from __future__ import annotations

import math
from dataclasses import replace

from sureframe.info import VideoInfo
from sureframe.media.audio.span import WantedSamples, wanted_samples
from sureframe.media.decode.plan import replace_lost, snap_to_cheapest
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.picture.output import OutputSpec
from sureframe.sampling.following import Following
from sureframe.sampling.request import choose, choose_each, narrowed
from sureframe.sampling.slots import SamplingContext, Slots, Span
from sureframe.sampling.timeline import Ints
from sureframe.sampling.views import Views, stacked, view_seeds
from sureframe.worker.protocol.messages import NeedsChoice, Plan, ResultOptions, Selection


def select(options: ResultOptions, index: FrameIndex, selection: Selection) -> Plan | NeedsChoice:
    """Raises ValueError or IndexError for a request that is the caller's mistake."""
    info = geometry(options, index)
    choice = selection.choice
    has_function = selection.sampler is None or options.has_size_function
    if has_function and (choice is None or choice.info != index.info):
        _, _, in_segment = narrowed(selection.segment, index.info, index.timeline)
        return NeedsChoice(in_segment, info)
    sampler = selection.sampler
    if sampler is None:
        assert choice is not None and choice.sampler is not None
        sampler = choice.sampler

    size_varies = options.has_size_function or options.framing.size is not None
    most = options.max_output_bytes >> 11  # A size that varies is checked again, once it is known.
    if not size_varies:
        most = most_slots(options, info, options.output)
    context = SamplingContext(
        index.timeline, options.short, selection.salt, selection.entropy, info.truncated, most
    )
    view_audio: tuple[WantedSamples | None, ...] = ()
    if sampler.draws:
        chosen = choose_each(sampler, selection.segment, index.info, context)
        views, view_audio = zip(*(_settled(options, index, view) for view in chosen), strict=True)
        slots = stacked(views)
        audio = None
    else:
        slots, audio = _settled(options, index, choose(sampler, selection.segment, index.info, context))
    output = output_for(options, info, slots.indices.shape[-1], selection, len(view_audio))
    if size_varies:
        replace(context, most_slots=most_slots(options, info, output)).allow(slots.indices.size)

    # The frame cache doesn't store the lengths of views' audio.
    is_random = bool(context.seeds_used or options.framing.crop or (view_audio and options.audio))
    array = output.array(slots.indices.shape, output.resize.output(info))
    return Plan(slots.indices, slots.mask, output, array, audio, is_random, view_audio)


def _settled(options: ResultOptions, index: FrameIndex, chosen: Slots) -> tuple[Slots, WantedSamples | None]:
    """The frames that will be shown for those chosen, and the audio samples that go with them."""
    chosen = snap_to_cheapest(index, chosen, options.tolerance)
    slots = replace_lost(index, chosen)
    if options.audio is None:
        return slots, None
    return slots, audio_samples(options, index, slots.indices[chosen.mask], slots.span)


def geometry(options: ResultOptions, index: FrameIndex) -> VideoInfo:
    return index.geometry(square_pixels=options.output.resize.square_pixels)


def output_for(
    options: ResultOptions, info: VideoInfo, frames: int, selection: Selection, views: int = 0
) -> OutputSpec:
    """The output with this clip's depth, size and crop, and with those of so many independent views."""
    output = options.output
    if options.item_size > 1 and info.bit_depth > 8:
        output = replace(output, dtype="uint16")
    if options.tonemaps and info.hdr:
        output = replace(output, resize=replace(output.resize, tonemap=True))
    if options.has_size_function:
        assert selection.choice is not None
        output = replace(output, resize=replace(output.resize, size=selection.choice.size))
    if options.framing.size is None and options.framing.crop is None and not views:
        return output
    seeds = framing_seeds(selection, info)
    each = tuple(
        options.framing.settle(output.resize, info, frames, view_seeds(seeds, view))
        for view in range(max(1, views))
    )
    return replace(output, resize=replace(each[0], views=each[:views]))


def framing_seeds(selection: Selection, info: VideoInfo) -> tuple[int, ...]:
    """A crop or a size is drawn from the same seed as the sampler's frames."""
    sampler = selection.sampler
    while isinstance(sampler, Views):
        sampler = sampler.sampler
    seed = getattr(sampler, "seed", None)
    if seed is None:
        seed = selection.entropy
    if sampler is not None and sampler.draws:
        sampler = sampler.draws[0]
    if isinstance(sampler, Following):
        return seed, sampler.leader_frames, *selection.salt
    return seed, info.num_frames, *selection.salt


def most_slots(options: ResultOptions, info: VideoInfo, output: OutputSpec) -> int:
    """How many of the video's frames one result may hold."""
    # A very thin video becomes huge when its short side is scaled up, however small the crop.
    if math.prod(output.resize.box(info)) > max(options.limits.max_pixels, 1 << 26):
        return 0
    return options.max_output_bytes // (
        output.channels * math.prod(output.resize.output(info)) * options.item_size
    )


def audio_samples(
    options: ResultOptions, index: FrameIndex, frames: Ints, span: Span | None
) -> WantedSamples | None:
    """The samples of the span, or else those under the frames."""
    if options.audio is None:
        return None
    return wanted_samples(index, frames, span)
