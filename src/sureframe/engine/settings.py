"""Checks a decoder's options, and gives them the form that the engine uses. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from sureframe import arguments
from sureframe.audio.options import Audio
from sureframe.backends import registry
from sureframe.backends.protocol import Backend
from sureframe.backends.spec import BackendSpec
from sureframe.container.demuxer import StreamLimits
from sureframe.engine import cpus
from sureframe.engine.options import Folder, OnDamage, Schedule
from sureframe.engine.pool import Claim, Resource
from sureframe.frame_cache.options import FrameCache
from sureframe.index import cache, eviction
from sureframe.ipc.messages import ResultOptions
from sureframe.picture.budget import PixelBudget
from sureframe.picture.framing import CropOption, Framing, SizeOption, split_options
from sureframe.picture.geometry import Fit, Hdr, Interpolation, ResizeSpec
from sureframe.picture.output import Layout, OutputSpec
from sureframe.picture.random_crops import RandomCrop, RandomResizedCrop
from sureframe.quarantine.entry import VerdictOptions
from sureframe.quarantine.ledger import Quarantine
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.slots import Short
from sureframe.storage.retry import RetryPolicy

MAX_OUTPUT_BYTES = 8 << 30
_LEAST_GPU_MEMORY = 32 << 20


@dataclass(frozen=True)
class Settings:
    output: OutputSpec
    framing: Framing
    tonemaps: bool
    audio: Audio | None
    layout: Layout
    short: Short
    backends: tuple[BackendSpec, ...]
    schedule: Schedule
    gpu_sessions: int | None
    gpu_memory: int | None
    trust_gpu: bool
    isolate: bool
    workers: int | None
    retry_policy: RetryPolicy
    on_damage: OnDamage
    tolerance: float
    quarantine: Quarantine | str | None
    """The caller's own ledger, or the folder of one."""
    index_cache: str | None
    frame_cache: FrameCache | None
    limits: StreamLimits
    max_output_bytes: int
    storage_options: Mapping[str, Any] = field(repr=False)
    item_size: int = 1
    """Bytes that the caller will spend on each value. With more than one, a deep source keeps its bits."""

    @property
    def terms(self) -> VerdictOptions:
        limits = self.limits
        return VerdictOptions(
            limits.stream, self.retry_policy.timeout, limits.max_pixels, limits.max_frames, self.on_damage
        )

    @property
    def ledger_folder(self) -> str | None:
        if isinstance(self.quarantine, Quarantine):
            return self.quarantine.folder
        return self.quarantine

    def result_options(self, *, audit: bool) -> ResultOptions:
        has_size_function = isinstance(self.framing.size, UserFunction)
        return ResultOptions(
            output=self.output,
            framing=Framing() if has_size_function else self.framing,
            has_size_function=has_size_function,
            tonemaps=self.tonemaps,
            item_size=self.item_size,
            audio=self.audio,
            short=self.short,
            tolerance=self.tolerance,
            max_output_bytes=self.max_output_bytes,
            limits=self.limits,
            # Without an audit, a rejection would depend on which frames happened to be asked for.
            audit=audit or self.on_damage == "reject",
            backends=tuple(backend.name for backend in self.backends),
            trust_gpu=self.trust_gpu,
        )

    def cpu_claim(self) -> Claim:
        """The default capacity is worked out for each call, since a fork or a launcher may change it."""
        return Claim(Resource(self.isolate), self.workers or cpus.fair_share())


def make_settings(
    *,
    size: SizeOption = None,
    crop: CropOption = None,
    fit: Fit = "crop",
    antialias: bool = True,
    interpolation: Interpolation = "bilinear",
    square_pixels: bool = True,
    deinterlace: bool = False,
    hdr: Hdr = "tonemap",
    audio: int | Audio | None = None,
    layout: Layout = "TCHW",
    short: Short = "repeat",
    backends: Sequence[str | Backend] | None = None,
    schedule: Schedule | None = None,
    gpu_sessions: int | None = None,
    gpu_memory: int | None = None,
    trust_gpu: bool = False,
    isolate: bool = True,
    workers: int | None = None,
    timeout: float = RetryPolicy.timeout,
    retries: int = RetryPolicy.retries,
    on_damage: OnDamage = "salvage",
    tolerance: float = 0.0,
    quarantine: Folder | Quarantine | None = None,
    index_cache: bool | Folder | None = True,
    frame_cache: Folder | FrameCache | None = None,
    stream: int | None = None,
    max_pixels: int = StreamLimits.max_pixels,
    max_frames: int = StreamLimits.max_frames,
    max_output_bytes: int = MAX_OUTPUT_BYTES,
    storage_options: Mapping[str, Any] | None = None,
) -> Settings:
    arguments.one_of("fit", fit, get_args(Fit))
    for name, flag in (
        ("antialias", antialias),
        ("square_pixels", square_pixels),
        ("deinterlace", deinterlace),
    ):
        arguments.one_of(name, flag, (True, False))
    arguments.one_of("interpolation", interpolation, get_args(Interpolation))
    arguments.one_of("hdr", hdr, get_args(Hdr))
    arguments.one_of("layout", layout, get_args(Layout))
    arguments.one_of("short", short, get_args(Short))
    arguments.one_of("isolate", isolate, (True, False))
    arguments.one_of("on_damage", on_damage, get_args(OnDamage))
    arguments.one_of("trust_gpu", trust_gpu, (True, False))
    asks_for_gpu = trust_gpu or gpu_sessions is not None or gpu_memory is not None
    if schedule is None:
        schedule = "fastest" if backends is None else "ordered"
    arguments.one_of("schedule", schedule, get_args(Schedule))
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise ValueError("storage_options is not a mapping: give a dict of fsspec options")
    scale, window, framing = split_options(size, crop)
    _refuse_idle_options(size, crop, fit, frame_cache)
    resize = ResizeSpec(
        scale,
        window,
        fit,
        antialias,
        bicubic=interpolation == "bicubic",
        deinterlace=deinterlace,
        square_pixels=square_pixels,
    )
    if isinstance(index_cache, bool):
        index_cache = cache.default_folder() if index_cache else None
    if index_cache is not None:
        eviction.bound()  # A worker would take a bad value for a fault of the cache, and say nothing.
    return Settings(
        # Splitting a full-size frame into planes would cost more than converting it.
        output=OutputSpec(resize, "THWC" if size is None and crop is None else layout),
        framing=framing,
        tonemaps=hdr == "tonemap",
        audio=audio if audio is None or isinstance(audio, Audio) else Audio(audio),
        layout=layout,
        short=short,
        backends=registry.resolve_backends(backends, isolate=isolate, asks_for_gpu=asks_for_gpu),
        schedule=schedule,
        gpu_sessions=None if gpu_sessions is None else arguments.integer("gpu_sessions", gpu_sessions, 1),
        gpu_memory=None
        if gpu_memory is None
        else arguments.integer("gpu_memory", gpu_memory, _LEAST_GPU_MEMORY),
        trust_gpu=trust_gpu,
        isolate=isolate,
        workers=None if workers is None else arguments.integer("workers", workers, 1),
        retry_policy=RetryPolicy(
            arguments.integer("retries", retries, 0), arguments.number("timeout", timeout, above_zero=True)
        ),
        on_damage=on_damage,
        tolerance=arguments.number("tolerance", tolerance),
        quarantine=quarantine if isinstance(quarantine, Quarantine) else _folder("quarantine", quarantine),
        index_cache=_folder("index_cache", index_cache),
        frame_cache=frame_cache
        if frame_cache is None or isinstance(frame_cache, FrameCache)
        else FrameCache(frame_cache),
        limits=StreamLimits(
            None if stream is None else arguments.integer("stream", stream, 0),
            arguments.integer("max_pixels", max_pixels, 1),
            arguments.integer("max_frames", max_frames, 1),
        ),
        max_output_bytes=arguments.integer("max_output_bytes", max_output_bytes, 1),
        storage_options=dict(storage_options or {}),
    )


def _refuse_idle_options(size: SizeOption, crop: CropOption, fit: Fit, frame_cache: object) -> None:
    """Raise ValueError for an option that another leaves with nothing to do."""
    is_random = isinstance(crop, RandomCrop | RandomResizedCrop)
    if size is not None and isinstance(crop, RandomResizedCrop):
        raise ValueError(
            f"size={size!r} is not allowed with crop={crop!r}, which settles the scale: leave size out"
        )
    if fit == "pad" and (is_random or isinstance(size, PixelBudget)):
        raise ValueError("fit='pad' is not allowed with a PixelBudget or a random crop, which fill the frame")
    if frame_cache is not None and is_random:
        raise ValueError("frame_cache is not allowed with a random crop, whose results are never kept")


def _folder(name: str, value: object) -> str | None:
    return None if value is None else arguments.folder(name, value)
