"""The flat keywords that entry points take. groups.py has each one's default, check and description.

Static checkers can't read keywords out of the groups, so the TypedDicts here name each option once more.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, TypeVar, cast

from sureframe.options.groups import ENGINE_GROUPS, OnDamage, OptionGroup, Schedule

if TYPE_CHECKING:
    import torch

    from sureframe.backends.protocol import Backend
    from sureframe.ledger.ledger import Quarantine
    from sureframe.media.audio.options import Audio
    from sureframe.media.picture.framing import CropOption, SizeOption
    from sureframe.media.picture.geometry import ChannelSet, Fit, Hdr, Interpolation
    from sureframe.media.picture.output import Layout
    from sureframe.sampling.slots import Short
    from sureframe.worker.frame_cache.options import FrameCache

Folder: TypeAlias = str | os.PathLike[str]
Channels: TypeAlias = float | Sequence[float] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


class FileOptions(TypedDict, total=False):
    """Which stream is read, and which files are refused."""

    on_damage: OnDamage
    stream: int | None
    images: bool
    max_pixels: int
    max_frames: int


class ReadingOptions(FileOptions, total=False):
    """Limits, workers and storage: what it takes to open and index a file."""

    isolate: bool
    workers: int | None
    timeout: float
    retries: int
    index_cache: bool | Folder | None
    storage_options: Mapping[str, Any] | None


class ProbeOptions(ReadingOptions, total=False):
    quarantine: Folder | Quarantine | None


class GpuOptions(TypedDict, total=False):
    schedule: Schedule | None
    gpu_sessions: int | None
    gpu_memory: int | None
    trust_gpu: bool


class PixelOptions(TypedDict, total=False):
    fit: Fit
    antialias: bool
    interpolation: Interpolation
    square_pixels: bool
    deinterlace: bool
    hdr: Hdr


class ConversionOptions(PixelOptions, total=False):
    backends: Sequence[str | Backend] | None


class SampleOptions(TypedDict, total=False):
    size: SizeOption
    crop: CropOption
    audio: int | Audio | None
    channels: ChannelSet
    layout: Layout
    short: Short
    tolerance: float
    max_output_bytes: int
    frame_cache: Folder | FrameCache | None


class EngineOptions(ProbeOptions, GpuOptions, ConversionOptions, SampleOptions, total=False):
    """Every option that needs no torch."""


class TensorOptions(TypedDict, total=False):
    dtype: torch.dtype
    mean: Channels
    std: Channels
    device: str | torch.device


class DecoderOptions(EngineOptions, TensorOptions, total=False):
    """Every option."""


class ResultKeywords(FileOptions, PixelOptions, SampleOptions, TensorOptions, total=False):
    """The options that may differ between decoders on the same workers: what a result holds, and its limits."""


def takes(
    keywords: type, groups: Sequence[type[OptionGroup]] = ENGINE_GROUPS, **defaults: object
) -> Callable[[_Function], _Function]:
    """Make a function's ``**options`` refuse all but the keys of ``keywords``, and show those in its signature.

    ``defaults`` are those that the function puts in place of the groups' own.
    """
    shown = [
        inspect.Parameter(
            one.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=defaults.get(one.name, one.default),
            annotation=keywords.__annotations__[one.name].__forward_arg__,
        )
        for group in groups
        for one in fields(group)
        if one.name in keywords.__annotations__
    ]

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        *own, options = signature.parameters.values()
        known = {*signature.parameters, *keywords.__annotations__} - {options.name}

        @functools.wraps(function)
        def checked(*args: Any, **given: Any) -> Any:
            for name in given:
                if name not in known:
                    raise _refusal(function.__qualname__, name, keywords)
            return function(*args, **given)

        parameters = [*own, *shown]
        if len(shown) < len(keywords.__annotations__):
            parameters.append(options)  # The defaults of the rest can't be shown without loading torch.
        vars(checked)["__signature__"] = signature.replace(parameters=parameters)
        return cast(_Function, checked)

    return decorate


def _refusal(function: str, name: str, keywords: type) -> TypeError:
    if keywords is DecoderOptions:
        return TypeError(f"{function}() got an unexpected keyword argument {name!r}")
    if keywords is ResultKeywords and name in DecoderOptions.__annotations__:
        return TypeError(
            f"{function}() can't change {name}=, since the workers, backends and storage are shared: "
            "give it when you make the original"
        )
    allowed = ", ".join(sorted(keywords.__annotations__))
    function = function.removesuffix(".__init__")
    return TypeError(f"{function}() doesn't take {name}=: its options of Decoder are {allowed}")
