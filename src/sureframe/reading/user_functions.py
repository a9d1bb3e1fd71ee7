"""Calls the user's sampler and size functions, which can't travel to a worker."""

from __future__ import annotations

from sureframe.info import VideoInfo
from sureframe.media.picture.framing import call_size
from sureframe.options.settings import Settings
from sureframe.runtime.pool import Claim, Resource
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.request import SampleRequest, call_sampler
from sureframe.sampling.views import Draws, Views
from sureframe.worker.protocol.messages import FunctionChoice, NeedsChoice, Selection
from sureframe.worker.selection import framing_seeds

USERS_TURN = Claim(Resource(isolate=False, pool="the user's thread"), capacity=1)
"""A loader's task yields this to go on in the user's thread, up to its next claim.

A function may draw from the global generators, which all threads share. Only in the user's own thread can they be
seeded for it without disturbing the user's draws, and the transform's.
"""


def functions_of(settings: Settings, sampler: object) -> list[UserFunction]:
    return [one for one in (sampler, settings.framing.size) if isinstance(one, UserFunction)]


def require_built_in(value: object) -> None:
    """Samplers, crops and budgets run in a worker, which must not import the user's code to get a subclass."""
    if value is None:
        return
    kind = type(value)
    if not kind.__module__.startswith("sureframe."):
        raise ValueError(
            f"{kind.__name__} is not allowed, since a subclass can't reach a worker: give a sampler or size function"
        )
    if isinstance(value, Views):
        require_built_in(value.sampler)
    elif isinstance(value, Draws):
        for sampler in value.samplers:
            require_built_in(sampler)


def with_choice(
    settings: Settings, request: SampleRequest, selection: Selection, info: VideoInfo, shown: NeedsChoice
) -> Selection:
    """The selection, with what the functions choose for a video of that ``info``. It raises what they raise."""
    sampler = None
    if isinstance(request.sampler, UserFunction):
        sampler = call_sampler(
            request.sampler, shown.for_sampler, request.row, selection.entropy, request.salt
        )
        require_built_in(sampler)
    size = None
    if isinstance(settings.framing.size, UserFunction):
        size = call_size(settings.framing.size, shown.for_size, request.row, framing_seeds(selection, info))
    return selection._replace(choice=FunctionChoice(info, sampler, size))
