"""The public decoder, which returns torch tensors."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, overload

import torch

from sureframe import arguments
from sureframe.api.batch_buffer import BatchBuffer, different_lengths, indices_of, to_batch
from sureframe.api.results import Batch, Clip
from sureframe.api.tensor_converter import Channels, TensorConverter
from sureframe.api.window_slicer import WindowSlicer
from sureframe.backends import cuda, registry
from sureframe.backends.protocol import Backend
from sureframe.container.demuxer import StreamLimits
from sureframe.engine import windows
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions
from sureframe.engine.settings import MAX_OUTPUT_BYTES, Folder, OnDamage, settings
from sureframe.engine.stats import Stats
from sureframe.info import VideoInfo
from sureframe.picture.geometry import Fit
from sureframe.picture.output import Layout
from sureframe.quarantine.ledger import Quarantine
from sureframe.sampling.request import Request, SampleRequest, checked, per_source, shape_of
from sureframe.sampling.slots import Short
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike
from sureframe.threads import DaemonThreadPool


class Decoder:
    """Samples frames from videos. It is safe across threads, pickles, and survives a fork.

    Workers start when first needed and end with ``close``, with the ``with`` block, or with the process.
    docs/api.md describes each option.
    """

    def __init__(
        self,
        *,
        size: int | Sequence[int] | None = None,
        crop: int | Sequence[int] | None = None,
        fit: Fit = "crop",
        antialias: bool = True,
        layout: Layout = "TCHW",
        dtype: torch.dtype = torch.uint8,
        mean: Channels = None,
        std: Channels = None,
        short: Short = "repeat",
        device: str | torch.device = "cpu",
        backends: Sequence[str | Backend] = registry.DEFAULT,
        isolate: bool = True,
        workers: int | None = None,
        timeout: float = RetryPolicy.timeout,
        retries: int = RetryPolicy.retries,
        on_damage: OnDamage = "salvage",
        tolerance: float = 0.0,
        quarantine: Folder | Quarantine | None = None,
        index_cache: bool | Folder | None = True,
        stream: int | None = None,
        max_pixels: int = StreamLimits.max_pixels,
        max_frames: int = StreamLimits.max_frames,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        chosen = settings(
            size=size,
            crop=crop,
            fit=fit,
            antialias=antialias,
            layout=layout,
            short=short,
            backends=backends,
            isolate=isolate,
            workers=workers,
            timeout=timeout,
            retries=retries,
            on_damage=on_damage,
            tolerance=tolerance,
            quarantine=quarantine,
            index_cache=index_cache,
            stream=stream,
            max_pixels=max_pixels,
            max_frames=max_frames,
            max_output_bytes=max_output_bytes,
            storage_options=storage_options,
        )
        self._converter = TensorConverter(chosen.output_spec.memory, layout, dtype, mean, std, device)
        self._engine = Engine(replace(chosen, item_size=dtype.itemsize))

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": self._engine.settings, "finish": self._converter}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._engine, self._converter = Engine(state["settings"]), state["finish"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. Using the decoder again starts new ones."""
        self._engine.close()

    @property
    def stats(self) -> Stats:
        """A snapshot of this process's counts."""
        return self._engine.court.stats.snapshot()

    @property
    def quarantine(self) -> Quarantine:
        return self._engine.ledger

    def probe(self, source: SourceLike) -> VideoInfo:
        return self._engine.probe(source)

    def sample(self, source: SourceLike, sampler: Request) -> Clip:
        """Raises VideoError for a bad file, and StorageError for one that can't be read."""
        order = SampleRequest(checked(sampler))
        device, call_options = self._device_and_options()
        return self._converter.clip(self._engine.sample(source, order, call_options), device)

    def sample_batch(self, sources: Iterable[SourceLike], sampler: Request | Sequence[Request]) -> Batch:
        """Decode in parallel. A bad or unreadable file gives a row with ``ok=False``, and never raises.

        ``sampler`` serves every source, or is a list of one sampler or index list for each.
        """
        if isinstance(sources, str | bytes | os.PathLike) or hasattr(sources, "read"):
            raise ValueError("sources is a single source: give a list, or call sample()")
        listed = list(sources)
        requests = per_source(sampler, len(listed))
        shapes = list(dict.fromkeys(filter(None, map(shape_of, requests))))
        if len(shapes) > 1:
            raise different_lengths(*shapes[:2])
        engine, (device, call_options) = self._engine, self._device_and_options()
        stack = BatchBuffer(engine.settings.output_spec, len(listed), shapes[0] if shapes else None)
        with DaemonThreadPool(engine.workers) as hands:
            shared = replace(call_options, cancelled=hands.cancelled, may_spread=len(listed) < engine.workers)
            pending = [
                hands.submit(
                    functools.partial(
                        engine.attempt, source, SampleRequest(requests[row]), shared, stack.row(row)
                    )
                )
                for row, source in enumerate(listed)
            ]
            outcomes = [future.result() for future in pending]
        pixels, slots = stack.close(outcomes)
        return to_batch(
            self._converter.frames(pixels, indices_of(outcomes, slots), device), outcomes, slots, listed
        )

    @overload
    def windows(
        self, source: SourceLike, length: int, step: int = 1, *, batch_size: None = None
    ) -> Iterator[Clip]: ...

    @overload
    def windows(
        self, source: SourceLike, length: int, step: int = 1, *, batch_size: int
    ) -> Iterator[Batch]: ...

    def windows(
        self, source: SourceLike, length: int, step: int = 1, *, batch_size: int | None = None
    ) -> Iterator[Clip] | Iterator[Batch]:
        """Every whole window of ``length`` frames that starts at a multiple of ``step``, in one pass.

        Overlapping windows are views of the same memory, so clone one before writing to it.
        """
        length, step = arguments.integer("length", length, 1), arguments.integer("step", step, 1)
        group = 1 if batch_size is None else arguments.integer("batch_size", batch_size, 1)
        device, call_options = self._device_and_options()
        is_copied = device.type != "cpu" or self._engine.settings.item_size > 1
        blocks = windows.blocks(self._engine, source, length, step, group, call_options, is_copied=is_copied)
        clips = (self._converter.clip(block, device) for block in blocks)
        slicer = WindowSlicer(self._engine.settings.layout.index("T"), length, min(step, length))
        return slicer.clips(clips) if batch_size is None else slicer.batches(clips, group, source)

    def _device_and_options(self) -> tuple[torch.device, CallOptions]:
        device = self._converter.device()
        return device, CallOptions(gpu=device.index if device.type == "cuda" else cuda.current_gpu())
