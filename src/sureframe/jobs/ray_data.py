"""Ray Data: running a job on it, and sampling frames inside ``map_batches``."""

from __future__ import annotations

import functools
import itertools
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from sureframe import arguments
from sureframe.api.shortcuts import shared_engine
from sureframe.engine.engine import Sample
from sureframe.engine.open_video import CallOptions
from sureframe.engine.settings import settings
from sureframe.errors import BackendError, Reason
from sureframe.sampling.request import Request, SampleRequest, checked, shape_of

T = TypeVar("T")

_CHUNK = 20_000
"""Files handed to Ray at a time, which bounds the driver's memory."""
_BLOCK = 16


def on_ray(call: Callable[[Any], T], jobs: Iterable[Any], address: str | None) -> Iterator[T]:
    """Ray runs a block again if its worker dies, and returns each block's results once."""
    try:
        import ray
        import ray.data
    except ImportError as error:
        message = f"Ray Data can't be imported ({error}); sureframe's 'ray' extra adds it"
        raise BackendError(Reason.NOT_INSTALLED, message) from None
    started = not ray.is_initialized()
    if started:
        local = {"include_dashboard": False} if address is None else {}
        ray.init(address=address, log_to_driver=False, logging_level="ERROR", **local)
    try:
        remaining = iter(jobs)
        while chunk := [{"job": pickle.dumps(job).hex()} for job in itertools.islice(remaining, _CHUNK)]:
            blocks = max(
                -(-len(chunk) // _BLOCK), min(len(chunk), 2 * int(ray.cluster_resources().get("CPU", 1)))
            )
            data = ray.data.from_items(chunk, override_num_blocks=blocks)
            data.context.enable_progress_bars = False
            for batch in data.map_batches(functools.partial(_block, call), batch_size=None).iter_batches(
                batch_size=None
            ):
                yield from (pickle.loads(bytes.fromhex(result)) for result in batch["result"])
    finally:
        if started:
            ray.shutdown()


def _block(call: Callable[[Any], object], batch: Mapping[str, Any]) -> dict[str, list[str]]:
    # As text, since NumPy's fixed-width bytes drop trailing zeros.
    return {"result": [pickle.dumps(call(pickle.loads(bytes.fromhex(job)))).hex() for job in batch["job"]]}


class FrameSampler:
    """For Ray Data's ``map_batches``: reads sources from ``column``, and adds NumPy columns.

    They are ``frames`` (uint8), ``indices``, ``timestamps``, ``mask``, ``ok`` and ``reason``. Options are a
    Decoder's, less those that need torch.
    """

    def __init__(self, sampler: Request, *, column: str = "path", seed: int = 0, **options: Any) -> None:
        self._request, self._column, self._seed = checked(sampler), column, arguments.integer("seed", seed, 0)
        self._settings = settings(**{"workers": 1, **options})  # Ray gives a task one CPU.
        slots, size = shape_of(self._request), self._settings.output_spec.resize.fixed_size
        if slots is None or size is None:
            raise ValueError(
                "a column needs a fixed shape: use a sampler of fixed length, and set crop= or size=(h, w)"
            )
        self._slots, self._shape = slots, self._settings.output_spec.shape(slots, size)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        engine, sources = shared_engine(self._settings), list(batch[self._column])
        frames, indices = (
            np.zeros((len(sources), *self._shape), np.uint8),
            np.full((len(sources), *self._slots), -1),
        )
        timestamps, mask, reasons = indices.astype(np.float64), np.zeros(indices.shape, bool), []
        for row, source in enumerate(sources):
            # Seeded by the source, since Ray may give a row to any worker, or to two.
            salt = zlib.crc32(
                source if isinstance(source, bytes) else str(source).encode(errors="surrogatepass")
            )
            outcome = engine.attempt(
                source, SampleRequest(self._request, (self._seed, salt), 0), CallOptions()
            )
            if isinstance(outcome, Sample):
                frames[row], indices[row] = outcome.pixels, outcome.indices
                timestamps[row], mask[row] = outcome.timestamps, outcome.mask
            reasons.append("" if isinstance(outcome, Sample) else str(outcome.reason))
        return {
            **batch,
            "frames": np.ascontiguousarray(self._settings.output_spec.view(frames, self._settings.layout)),
            "indices": indices,
            "timestamps": timestamps,
            "mask": mask,
            "ok": np.array([not reason for reason in reasons], bool),
            "reason": np.array(reasons, object),
        }
