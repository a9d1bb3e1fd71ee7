"""Settles what a request asks of an indexed video: its frames, their size and their crop. Nothing here decodes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from sureframe.decode.plan import replace_lost, snap_to_cheapest
from sureframe.engine.pool import Claim, Resource
from sureframe.engine.scheduler import Stages
from sureframe.engine.settings import Settings
from sureframe.index.frame_index import FrameIndex
from sureframe.info import VideoInfo
from sureframe.picture.output import OutputSpec
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.request import SampleRequest, choose
from sureframe.sampling.slots import SamplingContext, Slots
from sureframe.sampling.timeline import Bools
from sureframe.sampling.views import Views

USERS_TURN = Claim(Resource(isolate=False, backend="the user's thread"), capacity=1)
"""A loader's task yields this to go on in the user's thread, up to its next claim.

A function may draw from the global generators, which all threads share. Only in the user's own thread can they be
seeded for it without disturbing the user's draws, and the transform's.
"""


class Selection(NamedTuple):
    slots: Slots
    in_video: Bools
    """The mask before damage is counted."""
    output: OutputSpec
    is_drawn: bool
    """Another seed would give other frames or another crop."""


def functions_of(settings: Settings, sampler: object) -> list[UserFunction]:
    """The user's sampler and size functions."""
    return [one for one in (sampler, settings.framing.size) if isinstance(one, UserFunction)]


def needs_users_turn(settings: Settings, request: SampleRequest) -> bool:
    return request.is_prefetched and bool(functions_of(settings, request.sampler))


def select_in_turn(settings: Settings, index: FrameIndex, request: SampleRequest) -> Stages[Selection]:
    """``select``, in the thread where the request's functions must run."""
    if not needs_users_turn(settings, request):
        return select(settings, index, request)
    yield USERS_TURN
    try:
        selection = select(settings, index, request)
    except Exception:
        yield settings.cpu_claim()  # Recording the failure is no work for the user's thread.
        raise
    yield settings.cpu_claim()
    return selection


def select(settings: Settings, index: FrameIndex, request: SampleRequest) -> Selection:
    """This calls the user's sampler and size functions, and raises what they raise."""
    info, varies = index.geometry(square_pixels=settings.output.resize.square_pixels), settings.framing.size
    # A size that depends on the count of slots is checked again, once that is known.
    most = most_slots(settings, info, settings.output) if varies is None else settings.max_output_bytes >> 11
    context = SamplingContext(
        index.timeline, settings.short, request.salt, request.entropy or 0, info.truncated, most
    )
    chosen = snap_to_cheapest(index, choose(request, index.info, context), settings.tolerance)
    output = output_for(settings, info, chosen.indices.shape[-1], request)
    if varies is not None:
        replace(context, most_slots=most_slots(settings, info, output)).allow(chosen.indices.size)
    takes_rng = any(function.takes_rng for function in functions_of(settings, request.sampler))
    is_drawn = bool(context.seeds_used or settings.framing.crop or takes_rng)
    return Selection(replace_lost(index, chosen), chosen.mask, output, is_drawn)


def output_for(settings: Settings, info: VideoInfo, frames: int, request: SampleRequest) -> OutputSpec:
    """The output with this clip's size and crop. A crop is drawn from the same seed as the sampler's frames."""
    output, framing = settings.output, settings.framing
    if settings.item_size > 1 and info.bit_depth > 8:
        output = replace(output, dtype="uint16")
    if settings.tonemaps and info.hdr:
        output = replace(output, resize=replace(output.resize, tonemap=True))
    if framing.size is None and framing.crop is None:
        return output
    sampler = request.sampler.sampler if isinstance(request.sampler, Views) else request.sampler
    seed = getattr(sampler, "seed", None)
    seeds = (request.entropy or 0) if seed is None else seed, info.num_frames, *request.salt
    return replace(output, resize=framing.settle(output.resize, info, frames, seeds, request.row))


def most_slots(settings: Settings, info: VideoInfo, output: OutputSpec) -> int:
    """How many of the video's frames one result may hold."""
    # A very thin video becomes huge when its short side is scaled up, however small the crop.
    if math.prod(output.resize.box(info)) > max(settings.limits.max_pixels, 1 << 26):
        return 0
    return settings.max_output_bytes // (3 * math.prod(output.resize.output(info)) * settings.item_size)
