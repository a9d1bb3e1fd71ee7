"""Samples frames inside Ray Data's ``map_batches``."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

import numpy as np

from sureframe import arguments
from sureframe.errors import Reason, SureframeError
from sureframe.options.keywords import EngineOptions, takes
from sureframe.options.settings import make_settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine, Read
from sureframe.reading.sample import Sample
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.global_generators import fresh_seed
from sureframe.sampling.request import Request, SampleRequest, checked, shape_of
from sureframe.storage.sources import Unreadable, resolve

_NULL: Any = Unreadable("<null>", Reason.MISSING, "the row has no source")
_WORKERS = 1  # Ray gives a task one CPU.


class FrameSampler:
    """A function for Ray Data's ``map_batches``, which adds sampled frames to a batch of NumPy columns.

    The new columns are ``frames`` (uint8), ``indices``, ``timestamps``, ``mask``, ``ok`` and ``reason``. A bad
    file gives ``ok=False`` and zero frames. The ``audio`` option adds a column of that name, and
    ``audio_rate`` if it keeps each source's own.

    Args:
        sampler: A count, a list of frame numbers, or a sampler of fixed length.
        column: The column that holds the sources.
        seed: With a number, a random sampler's or crop's draws depend on it and the source alone. With None they
            follow torch's generator or, where torch isn't loaded, are fresh on each call.
        **options: Any option of ``Decoder`` that needs no torch. ``crop`` or ``size`` must fix the frames' shape.

    Raises:
        ValueError: An argument is not allowed, the frames have no fixed shape, or a batch lacks the column.

    Example:
        >>> sampler = sureframe.FrameSampler(8, size=128, crop=112)
        >>> sampler({"path": ["video.mp4", "broken.mp4"]})["reason"].tolist()
        ['', 'not_video']
    """

    @takes(EngineOptions, workers=_WORKERS)
    def __init__(
        self,
        sampler: Request,
        *,
        column: str = "path",
        seed: int | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        self._sampler = checked(sampler)
        self._column = column
        self._seed = None
        if seed is not None:
            self._seed = arguments.integer("seed", seed, 0)
        options.setdefault("workers", _WORKERS)
        self._settings = make_settings(**options)
        slots = shape_of(self._sampler)
        size = self._settings.output.resize.fixed_size
        if slots is None or size is None:
            raise ValueError(
                "a column needs a fixed shape: use a sampler of fixed length, and set crop= or size=(h, w)"
            )
        if self._settings.output.array(slots, size).nbytes > self._settings.max_output_bytes:
            raise ValueError("every row would be over max_output_bytes: ask for fewer or smaller frames")
        self._slots = slots
        self._size = size

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if self._column not in batch:
            raise ValueError(f"the batch has no column {self._column!r}: set column= to one of {list(batch)}")
        output = self._settings.output
        wanted_audio = self._settings.audio
        rows = len(batch[self._column])
        indices = np.full((rows, *self._slots), -1)
        frames = output.zeros(indices.shape, self._size)
        timestamps = indices.astype(np.float64)
        mask = np.zeros(indices.shape, bool)
        reasons = np.full(rows, "", object)
        audio = np.empty(rows, object)
        audio_rates = np.zeros(rows, np.int64)
        for row, outcome in self._outcomes(batch):
            if isinstance(outcome, Sample):
                frames[row] = outcome.pixels
                indices[row] = outcome.indices
                timestamps[row] = outcome.timestamps
                mask[row] = outcome.mask
                audio[row] = outcome.audio
                audio_rates[row] = outcome.audio_rate or 0
            else:
                reasons[row] = str(outcome.reason)
                if wanted_audio is not None:
                    audio[row] = wanted_audio.no_sound()
        columns = dict(batch)
        if wanted_audio is not None:
            columns["audio"] = audio
            if wanted_audio.rate is None:
                columns["audio_rate"] = audio_rates
        return {
            **columns,
            "frames": np.ascontiguousarray(output.view(frames, self._settings.layout)),
            "indices": indices,
            "timestamps": timestamps,
            "mask": mask,
            "ok": reasons == "",
            "reason": reasons,
        }

    def _outcomes(self, batch: Mapping[str, Any]) -> Iterator[tuple[int, Sample | SureframeError]]:
        """Each row's number and result, as they finish."""
        engine = Engine.shared(self._settings)
        seed = fresh_seed() if self._seed is None else self._seed
        columns = {name: list(batch[name]) for name in batch}

        def sample(row: int, options: CallOptions) -> Stages[tuple[int, Sample | SureframeError]]:
            source, name = self._named(columns[self._column][row])
            # The source seeds the draw, since Ray may give a row to any worker, or to two.
            salt: tuple[int, ...] = (seed, zlib.crc32(name.encode(errors="surrogatepass")))
            if self._seed is None:
                salt = (*salt, row)
            values = {column: cells[row] for column, cells in columns.items()}
            request = SampleRequest(self._sampler, salt, 0, row=values)
            (result,) = yield from engine.read([Read(source, request)], options, batch_rows=1)
            return row, result

        return engine.map(sample, range(len(columns[self._column])))

    def _named(self, cell: Any) -> tuple[Any, str]:
        """The source, and a name for it that is the same in every process."""
        if cell is None or isinstance(cell, float):  # A null, which pandas gives as NaN.
            return _NULL, ""
        if isinstance(cell, str | os.PathLike):
            return cell, str(cell)
        source = resolve(cell, self._settings.retry_policy, self._settings.storage_options)
        return source, source.key
