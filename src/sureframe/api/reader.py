"""Joins an engine to torch. ``Decoder`` and the datasets are both built on this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from sureframe.api.tensor_converter import TensorConverter
from sureframe.backends import cuda
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions
from sureframe.engine.settings import Settings


@dataclass(frozen=True)
class Reader:
    engine: Engine
    converter: TensorConverter

    def device_and_options(self) -> tuple[torch.device, CallOptions]:
        """Where frames land, and which GPU decodes. Call it in the user's thread, whose current GPU counts."""
        device = self.converter.device()
        return device, CallOptions(gpu=device.index if device.type == "cuda" else cuda.current_gpu())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the same options, and workers of its own."""
        return _restore, (self.engine.settings, self.converter)


def _restore(settings: Settings, converter: TensorConverter) -> Reader:
    return Reader(Engine(settings), converter)
