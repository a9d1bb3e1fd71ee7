"""Sorts a decoder's options into their groups, and gives them the engine's form. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

from sureframe.backends import registry
from sureframe.backends.spec import BackendSpec
from sureframe.ledger.entry import VerdictOptions
from sureframe.ledger.ledger import Quarantine
from sureframe.media.audio.options import Audio
from sureframe.media.container.demuxer import StreamLimits
from sureframe.media.picture.budget import PixelBudget
from sureframe.media.picture.framing import Framing, split_options
from sureframe.media.picture.geometry import ResizeSpec
from sureframe.media.picture.output import Layout, OutputSpec
from sureframe.media.picture.random_crops import RandomCrop, RandomResizedCrop
from sureframe.options.groups import (
    BackendGroup,
    LimitGroup,
    OnDamage,
    PictureGroup,
    SampleGroup,
    Schedule,
    StorageGroup,
    WorkerGroup,
)
from sureframe.options.keywords import EngineOptions, takes
from sureframe.runtime import cpus
from sureframe.runtime.pool import Claim, Resource
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.slots import Short
from sureframe.storage.retry import RetryPolicy
from sureframe.worker.frame_cache.options import FrameCache
from sureframe.worker.protocol.messages import ResultOptions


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
    result_groups: tuple[PictureGroup, SampleGroup, LimitGroup] = field(repr=False, compare=False)
    """The options that ``with_options`` starts from."""
    item_size: int = 1
    """Bytes that the caller will spend on each value. With more than one, a deep source keeps its bits."""

    @property
    def terms(self) -> VerdictOptions:
        limits = self.limits
        return VerdictOptions(
            limits.stream,
            self.retry_policy.timeout,
            limits.max_pixels,
            limits.max_frames,
            self.on_damage,
            limits.images,
        )

    @property
    def images(self) -> bool:
        return self.limits.images

    def for_dtype(self, name: str, item_size: int) -> Settings:
        """These settings, for a caller who turns the frames into values of that type."""
        output = self.output
        if output.channels == 1:
            keeps_values = name == "uint16"
            resize = replace(output.resize, keeps_values=keeps_values)
            output = replace(output, resize=resize, dtype="uint16" if keeps_values else "uint8")
        return replace(self, output=output, item_size=item_size)

    @property
    def ledger_folder(self) -> str | None:
        if isinstance(self.quarantine, Quarantine):
            return self.quarantine.folder
        return self.quarantine

    def with_options(self, options: Mapping[str, Any]) -> Settings:
        """These settings, with those ``ResultKeywords`` in place of their own."""
        picture, sample, limits = self.result_groups
        frame_cache = self.frame_cache
        if "frame_cache" in options:
            frame_cache = StorageGroup.pick({**options, "index_cache": None}).frame_cache
        result = _result_settings(
            picture.updated(options), sample.updated(options), limits.updated(options), frame_cache
        )
        return replace(self, **result)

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


@takes(EngineOptions)
def make_settings(**options: Unpack[EngineOptions]) -> Settings:
    return settings_of(options)


def settings_of(options: Mapping[str, Any]) -> Settings:
    backend = BackendGroup.pick(options)
    worker = WorkerGroup.pick(options)
    storage = StorageGroup.pick(options)
    result = _result_settings(
        PictureGroup.pick(options), SampleGroup.pick(options), LimitGroup.pick(options), storage.frame_cache
    )
    asks_for_gpu = backend.trust_gpu or backend.gpu_sessions is not None or backend.gpu_memory is not None
    usual_schedule: Schedule = "fastest" if backend.backends is None else "ordered"
    return Settings(
        **result,
        backends=registry.resolve_backends(
            backend.backends, isolate=worker.isolate, asks_for_gpu=asks_for_gpu
        ),
        schedule=backend.schedule or usual_schedule,
        gpu_sessions=backend.gpu_sessions,
        gpu_memory=backend.gpu_memory,
        trust_gpu=backend.trust_gpu,
        isolate=worker.isolate,
        workers=worker.workers,
        retry_policy=RetryPolicy(storage.retries, worker.timeout),
        quarantine=storage.quarantine,
        index_cache=storage.index_cache,
        storage_options=storage.storage_options,
    )


def _result_settings(
    picture: PictureGroup, sample: SampleGroup, limits: LimitGroup, frame_cache: FrameCache | None
) -> dict[str, Any]:
    """The fields of ``Settings`` that may differ between decoders on the same workers."""
    scale, window, framing = split_options(picture.size, picture.crop)
    _refuse_idle_options(picture, frame_cache)
    resize = ResizeSpec(
        scale,
        window,
        picture.fit,
        picture.antialias,
        interpolation=picture.interpolation,
        deinterlace=picture.deinterlace,
        square_pixels=picture.square_pixels,
    )
    # Splitting a full-size frame into planes would cost more than converting it.
    is_full_size = picture.size is None and picture.crop is None
    channels = 1 if picture.channels == "gray" else 3
    return {
        "result_groups": (picture, sample, limits),
        "output": OutputSpec(resize, "THWC" if is_full_size else picture.layout, channels=channels),
        "framing": framing,
        "tonemaps": picture.hdr == "tonemap",
        "audio": sample.audio,
        "layout": picture.layout,
        "short": sample.short,
        "on_damage": sample.on_damage,
        "tolerance": sample.tolerance,
        "frame_cache": frame_cache,
        "limits": StreamLimits(sample.stream, limits.max_pixels, limits.max_frames, sample.images),
        "max_output_bytes": limits.max_output_bytes,
    }


def _refuse_idle_options(picture: PictureGroup, frame_cache: FrameCache | None) -> None:
    """Raise ValueError for an option that another leaves with nothing to do."""
    size = picture.size
    crop = picture.crop
    is_random = isinstance(crop, RandomCrop | RandomResizedCrop)
    if size is not None and isinstance(crop, RandomResizedCrop):
        raise ValueError(
            f"size={size!r} is not allowed with crop={crop!r}, which settles the scale: leave size out"
        )
    if picture.fit == "pad" and (is_random or isinstance(size, PixelBudget)):
        raise ValueError("fit='pad' is not allowed with a PixelBudget or a random crop, which fill the frame")
    if frame_cache is not None and is_random:
        raise ValueError("frame_cache is not allowed with a random crop, whose results are never kept")
