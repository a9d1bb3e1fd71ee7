"""Each option's default, check and description. The options that need torch are in api/tensor_converter.py.

A field's type is that of the checked value. keywords.py has the types that a caller may give.
"""

# ruff: noqa: RUF009 (``option`` returns a dataclass field, and not a default that is shared.)

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, Self, TypeAlias, get_args

from sureframe import arguments
from sureframe.backends.protocol import Backend
from sureframe.ledger.ledger import Quarantine
from sureframe.media.audio.options import Audio
from sureframe.media.container.demuxer import StreamLimits
from sureframe.media.index import cache, eviction
from sureframe.media.picture.framing import CropOption, SizeOption
from sureframe.media.picture.geometry import ChannelSet, Fit, Hdr, Interpolation
from sureframe.media.picture.output import Layout
from sureframe.sampling.slots import Short
from sureframe.storage.retry import RetryPolicy
from sureframe.worker.frame_cache.options import FrameCache

OnDamage = Literal["salvage", "reject"]
Schedule = Literal["fastest", "ordered"]
Check: TypeAlias = Callable[[str, Any], Any]
"""Takes an option's name and value. Returns the value to keep, or raises ValueError."""


def option(default: object, check: Check) -> Any:
    """An option that is declared without this is checked by the code that parses it."""
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class OptionGroup:
    def __post_init__(self) -> None:
        for one in fields(self):
            if one.metadata:
                object.__setattr__(self, one.name, one.metadata["check"](one.name, getattr(self, one.name)))

    @classmethod
    def pick(cls, keywords: Mapping[str, Any]) -> Self:
        """This group's options, out of flat keywords."""
        return cls(**cls._own(keywords))

    def updated(self, keywords: Mapping[str, Any]) -> Self:
        """This group, with its options among those keywords in place of the ones that it has."""
        own = self._own(keywords)
        return replace(self, **own) if own else self

    @classmethod
    def _own(cls, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if name in cls.__dataclass_fields__}


def choice(*allowed: object) -> Check:
    def check(name: str, value: object) -> object:
        arguments.one_of(name, value, allowed)
        return value

    return check


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _audio(name: str, value: Any) -> Audio:
    return value if isinstance(value, Audio) else Audio(value)


def _frame_cache(name: str, value: Any) -> FrameCache:
    return value if isinstance(value, FrameCache) else FrameCache(value)


def _ledger(name: str, value: object) -> Quarantine | str:
    return value if isinstance(value, Quarantine) else arguments.folder(name, value)


def _index_folder(name: str, value: object) -> str | None:
    if isinstance(value, bool):
        value = cache.default_folder() if value else None
    if value is None:
        return None
    eviction.bound()  # A worker would take a bad value for a fault of the cache, and say nothing.
    return arguments.folder(name, value)


def _fsspec_options(name: str, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ValueError(f"{name} is not a mapping: give a dict of fsspec options")
    return dict(value or {})


_FLAG = choice(True, False)


@dataclass(frozen=True, kw_only=True)
class PictureGroup(OptionGroup):
    """Pictures.

    Options:
        size: An int scales the short side to that length. ``(height, width)`` is exact. A ``PixelBudget``, or a
            function of ``(info)``, ``(info, row)`` or ``(info, row, rng)``, gives each video its own.
        crop: A centre crop after scaling, as an int or ``(height, width)``, rounded and padded as in torchvision. Or
            a ``RandomCrop``, for which an int ``size`` stands for ``short_side``, or a ``RandomResizedCrop``, which
            refuses ``size``. Those are drawn once for each clip.
        fit: How an exact ``size`` is reached: ``"crop"``, ``"stretch"`` or ``"pad"``. The last is refused with a
            ``PixelBudget`` or a random crop.
        antialias: False gives the plain resize of SlowFast and pytorchvideo.
        interpolation: ``"bilinear"``, ``"bicubic"``, or ``"nearest"``, which invents no value and never antialiases.
        channels: ``"rgb"``, or ``"gray"`` for one channel: a colour source's luma, or a gray one's own values. With
            ``dtype=torch.uint16`` those are as stored, such as 0 to 4095 in a depth video of 12 bits.
        square_pixels: False keeps the stored width where pixels aren't square.
        deinterlace: True deinterlaces the frames that are flagged. Frame numbers stay as they are.
        hdr: ``"tonemap"`` gives BT.709 SDR from HLG and PQ. ``"keep"`` leaves their signal as it is.
        layout: The axes of ``frames``: ``"TCHW"``, ``"CTHW"`` or ``"THWC"``. uint8 frames with no ``size`` or
            ``crop`` are channels-last in memory, and others are contiguous.
    """

    size: SizeOption = None
    crop: CropOption = None
    fit: Fit = option("crop", choice(*get_args(Fit)))
    antialias: bool = option(True, _FLAG)
    interpolation: Interpolation = option("bilinear", choice(*get_args(Interpolation)))
    channels: ChannelSet = option("rgb", choice(*get_args(ChannelSet)))
    square_pixels: bool = option(True, _FLAG)
    deinterlace: bool = option(False, _FLAG)
    hdr: Hdr = option("tonemap", choice(*get_args(Hdr)))
    layout: Layout = option("TCHW", choice(*get_args(Layout)))


@dataclass(frozen=True, kw_only=True)
class SampleGroup(OptionGroup):
    """What a sample holds.

    Options:
        stream: The stream's index in the file. None means the best video stream that isn't cover art.
        images: True reads a still picture as a video of one frame, and lists pictures in folders and shards.
        audio: A sample rate, or an ``Audio``, adds the sound under the frames to each result.
        short: What fills slots when frames are too few: ``"repeat"``, ``"edge"``, ``"loop"``, ``"zeros"`` or
            ``"error"``. ``"skip"`` fails that sample alone, with reason ``too_short``.
        tolerance: Seconds by which a slot may move to a frame that is cheaper to decode. ``windows`` refuses it.
        on_damage: ``"salvage"`` masks the damaged frames of a file, and ``"reject"`` quarantines it.
    """

    stream: int | None = option(None, _optional(partial(arguments.integer, least=0)))
    images: bool = option(False, _FLAG)
    audio: Audio | None = option(None, _optional(_audio))
    short: Short = option("repeat", choice(*get_args(Short)))
    tolerance: float = option(0.0, arguments.number)
    on_damage: OnDamage = option("salvage", choice(*get_args(OnDamage)))


@dataclass(frozen=True, kw_only=True)
class BackendGroup(OptionGroup):
    """Backends.

    Options:
        backends: Names, or objects of the ``Backend`` protocol, in order of preference. None means ``dali``,
            ``nvdec`` and ``pyav``.
        schedule: With ``"fastest"``, a sample takes the first backend that can decode it unless a later one would
            finish clearly sooner. With ``"ordered"`` it always waits, so pixels repeat from run to run. None means
            ``"fastest"`` with the default backends, and ``"ordered"`` when ``backends`` is given.
        gpu_sessions: How many samples a GPU decodes at once, over all accelerated backends. None means two for each
            NVDEC engine, or 4 where that is unknown.
        gpu_memory: The most bytes on each GPU for decoders, conversion and results on their way, by estimate. None
            means a tenth of its memory, up to 4 GiB.
        trust_gpu: True lets ``dali`` and ``nvdec`` take files in which they could miss damage.
    """

    backends: Sequence[str | Backend] | None = None
    schedule: Schedule | None = option(None, _optional(choice(*get_args(Schedule))))
    gpu_sessions: int | None = option(None, _optional(partial(arguments.integer, least=1)))
    gpu_memory: int | None = option(None, _optional(partial(arguments.integer, least=32 << 20)))
    trust_gpu: bool = option(False, _FLAG)


@dataclass(frozen=True, kw_only=True)
class WorkerGroup(OptionGroup):
    """Workers.

    Options:
        isolate: False decodes in this process, unprotected from hangs and crashes.
        workers: How many samples the CPU decodes at once. None means this process's share of the CPUs, after
            affinity, the cgroup's CPU and memory limits, the host's ranks and DataLoader workers.
        timeout: Seconds without progress before a worker is killed.
    """

    isolate: bool = option(True, _FLAG)
    workers: int | None = option(None, _optional(partial(arguments.integer, least=1)))
    timeout: float = option(RetryPolicy.timeout, partial(arguments.number, above_zero=True))


@dataclass(frozen=True, kw_only=True)
class StorageGroup(OptionGroup):
    """Storage.

    Options:
        retries: Further tries after a storage fault.
        storage_options: Passed to fsspec for URLs.
        quarantine: The folder of the ledger of bad files, or a ``Quarantine``. With None, verdicts last as long as
            the decoder.
        index_cache: True keeps frame indexes in your cache folder, whose size is bounded. Also a folder, or False for
            nowhere.
        frame_cache: A folder, or a ``FrameCache``, keeps results on disk and gives them back without decoding. A
            random crop and ``windows`` refuse it.
    """

    retries: int = option(RetryPolicy.retries, partial(arguments.integer, least=0))
    storage_options: Mapping[str, Any] = option(None, _fsspec_options)
    quarantine: Quarantine | str | None = option(None, _optional(_ledger))
    index_cache: str | None = option(True, _index_folder)
    frame_cache: FrameCache | None = option(None, _optional(_frame_cache))


@dataclass(frozen=True, kw_only=True)
class LimitGroup(OptionGroup):
    """Limits.

    Options:
        max_pixels: A video with larger frames is ``too_large``. Below the default, 8192 x 8192, no file is blamed.
        max_frames: The same for a video with more frames.
        max_output_bytes: A sample whose frames or audio would be larger is ``too_large``, and so is a row whose audio
            would make a batch's padded audio larger. No file is blamed.
    """

    max_pixels: int = option(StreamLimits.max_pixels, partial(arguments.integer, least=1))
    max_frames: int = option(StreamLimits.max_frames, partial(arguments.integer, least=1))
    max_output_bytes: int = option(8 << 30, partial(arguments.integer, least=1))


ENGINE_GROUPS = (PictureGroup, SampleGroup, BackendGroup, WorkerGroup, StorageGroup, LimitGroup)
