"""Samples frames inside Ray Data's ``map_batches``."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from sureframe import arguments
from sureframe.engine.engine import Engine
from sureframe.engine.open_video import CallOptions
from sureframe.engine.options import EngineOptions
from sureframe.engine.sample import Sample
from sureframe.engine.settings import make_settings
from sureframe.errors import Reason
from sureframe.gpu.process import current_gpu
from sureframe.sampling.request import Request, SampleRequest, checked, shape_of
from sureframe.storage.sources import Unreadable

_NULL: Any = Unreadable("<null>", Reason.MISSING, "the row has no source")


class FrameSampler:
    """A function for Ray Data's ``map_batches``, which adds sampled frames to a batch of NumPy columns.

    The new columns are ``frames`` (uint8), ``indices``, ``timestamps``, ``mask``, ``ok`` and ``reason``. A bad
    file gives ``ok=False`` and zero frames. The ``audio`` option adds a column of that name.

    Args:
        sampler: A count, a list of frame numbers, or a sampler of fixed length.
        column: The column that holds the sources.
        seed: Seeds a random sampler, together with each source.
        **options: Any option of ``Decoder`` that needs no torch. ``crop`` or ``size`` must fix the frames' shape.

    Raises:
        ValueError: An argument is not allowed, or the frames have no fixed shape.

    Example:
        >>> sampler = sureframe.FrameSampler(8, size=128, crop=112)
        >>> sampler({"path": ["video.mp4", "broken.mp4"]})["reason"].tolist()
        ['', 'not_video']
    """

    def __init__(
        self, sampler: Request, *, column: str = "path", seed: int = 0, **options: Unpack[EngineOptions]
    ) -> None:
        self._sampler, self._column, self._seed = checked(sampler), column, arguments.integer("seed", seed, 0)
        options.setdefault("workers", 1)  # Ray gives a task one CPU.
        self._settings = make_settings(**options)
        slots, size = shape_of(self._sampler), self._settings.output.resize.fixed_size
        if slots is None or size is None:
            raise ValueError(
                "a column needs a fixed shape: use a sampler of fixed length, and set crop= or size=(h, w)"
            )
        self._slots, self._size = slots, size

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        engine, sources, output = (
            Engine.shared(self._settings),
            list(batch[self._column]),
            self._settings.output,
        )
        indices = np.full((len(sources), *self._slots), -1)
        frames = output.zeros(indices.shape, self._size)
        timestamps, mask, reasons = indices.astype(np.float64), np.zeros(indices.shape, bool), []
        sounds, wanted = np.empty(len(sources), object), self._settings.audio
        for row, source in enumerate(sources):
            if source is None or isinstance(source, float):  # A null cell, which pandas gives as NaN.
                source = _NULL
            # The source seeds the draw, since Ray may give a row to any worker, or to two.
            salt = zlib.crc32(
                source if isinstance(source, bytes) else str(source).encode(errors="surrogatepass")
            )
            request = SampleRequest(self._sampler, (self._seed, salt), 0)
            outcome = engine.run(engine.try_row(source, request, CallOptions(current_gpu())))
            if isinstance(outcome, Sample):
                frames[row], indices[row] = outcome.pixels, outcome.indices
                timestamps[row], mask[row] = outcome.timestamps, outcome.mask
            if wanted is not None:
                sounds[row] = getattr(outcome, "audio", np.zeros((wanted.channels, 0), np.float32))
            reasons.append("" if isinstance(outcome, Sample) else str(outcome.reason))
        return {
            **batch,
            **({"audio": sounds} if wanted else {}),
            "frames": np.ascontiguousarray(output.view(frames, self._settings.layout)),
            "indices": indices,
            "timestamps": timestamps,
            "mask": mask,
            "ok": np.array([not reason for reason in reasons], bool),
            "reason": np.array(reasons, object),
        }
