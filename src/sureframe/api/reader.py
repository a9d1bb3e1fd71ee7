"""Joins an engine to torch. ``Decoder`` and the datasets are both built on this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sureframe.api.batch_buffer import BatchBuffer, Outcome, Shape, indices_of
from sureframe.api.results import Clip
from sureframe.api.target import OnGpu, Target
from sureframe.api.tensor_converter import TensorConverter, TensorGroup
from sureframe.backends.cuda import process, torch_cuda
from sureframe.options.settings import Settings, settings_of
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine
from sureframe.reading.sample import Sample
from sureframe.runtime.background import BackgroundTask
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.request import SampleRequest
from sureframe.storage.sources import SourceLike


class _Landing(NamedTuple):
    """Where the thread that asked for a clip wants it."""

    target: Target
    options: CallOptions
    stream: AbstractContextManager[Any]


@dataclass(frozen=True)
class TensorReader:
    engine: Engine
    converter: TensorConverter

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> TensorReader:
        settings, converter = _with_tensors(settings_of(options), TensorGroup.pick(options))
        return cls(Engine(settings), converter)

    def with_options(self, options: Mapping[str, Any]) -> TensorReader:
        """A reader on the same workers, ledger and statistics. The options are among ``ResultKeywords``."""
        settings, converter = _with_tensors(
            self.engine.settings.with_options(options), self.converter.tensors.updated(options)
        )
        return TensorReader(self.engine.with_settings(settings), converter)

    def target_and_options(self) -> tuple[Target, CallOptions]:
        """Where frames land, and which GPU decodes. Call it in the user's thread, whose current GPU counts."""
        target = self.converter.target()
        if target.gpu is not None:
            return target, CallOptions(target.gpu, frames_on_gpu=True)
        has_device = any(backend.accelerated for backend in self.engine.settings.backends)
        return target, CallOptions(process.current_gpu() if has_device else 0)

    def submit(self, source: SourceLike, request: SampleRequest) -> BackgroundTask[Clip]:
        """Read a clip on other threads, for this thread's current GPU and stream. Nothing slow is done here."""
        # Starting CUDA is slow. Until it has started, all threads have the same GPU and stream.
        landing = self._landing() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        return self.engine.submit(self._clip(source, request, landing))

    def _landing(self) -> _Landing:
        target, options = self.target_and_options()
        if target.gpu is None:
            return _Landing(target, options, nullcontext())
        return _Landing(target, options, torch_cuda.current_stream(target.device))

    def _clip(self, source: SourceLike, request: SampleRequest, landing: _Landing | None) -> Stages[Clip]:
        target, options, stream = landing or self._landing()
        sample = yield from self.engine.sample(source, request, options, target)
        with stream:
            return self.converter.clip(sample, target)

    def batch_buffer(self, rows: int, slots: Shape | None, target: Target) -> BatchBuffer:
        """Its rows must be read with the converter's ``normalisation`` for that target."""
        settings = self.engine.settings
        normalisation = self.converter.normalisation(target)
        output = settings.output if normalisation is None else normalisation.output(settings.output)
        # A batch for a GPU is pinned, which shared memory is not.
        is_shared = settings.isolate and target.gpu is None
        return BatchBuffer(
            output, rows, slots, target, self.engine.runtime.batch_memory if is_shared else None
        )

    def batch_frames(
        self, buffer: BatchBuffer, outcomes: Sequence[Outcome], target: Target
    ) -> tuple[torch.Tensor, Shape]:
        """The frames of a finished batch, and the shape of a row's slots."""
        pixels, slots = buffer.finish(outcomes)
        if self.converter.normalisation(target) is not None:
            return self.converter.from_normalised(pixels), slots
        on_gpu: OnGpu = {
            row: one.on_gpu for row, one in enumerate(outcomes) if isinstance(one, Sample) and one.on_gpu
        }
        return self.converter.frames(pixels, indices_of(outcomes, slots), target, on_gpu), slots

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same options, and workers of its own."""
        return _restore, (self.engine.settings, self.converter)


def _with_tensors(settings: Settings, tensors: TensorGroup) -> tuple[Settings, TensorConverter]:
    converter = TensorConverter(settings.output.memory, settings.layout, tensors, settings.output.channels)
    dtype = tensors.dtype
    return settings.for_dtype(str(dtype).removeprefix("torch."), dtype.itemsize), converter


def _restore(settings: Settings, converter: TensorConverter) -> TensorReader:
    return TensorReader(Engine(settings), converter)
