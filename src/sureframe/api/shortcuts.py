"""One-call sampling and probing. Calls share their workers, whatever their options."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from sureframe.engine.breaker import CircuitBreaker
from sureframe.engine.engine import Engine
from sureframe.engine.pool import WorkerPool
from sureframe.engine.settings import Settings, settings
from sureframe.info import VideoInfo
from sureframe.quarantine.ledger import Quarantine
from sureframe.sampling.request import Request
from sureframe.storage.sources import SourceLike

if TYPE_CHECKING:
    from sureframe.api.results import Clip

_pool, _breaker = WorkerPool(), CircuitBreaker()
_TENSOR_OPTIONS = ("dtype", "mean", "std", "device")


def sample(source: SourceLike, sampler: Request, **options: Any) -> Clip:
    """``Decoder(**options).sample(source, sampler)``, without starting workers for each call."""
    from sureframe.api.decoder import Decoder

    decoder = Decoder(**options)
    decoder._engine = shared_engine(decoder._engine.settings)
    return decoder.sample(source, sampler)


def probe(source: SourceLike, **options: Any) -> VideoInfo:
    """What a video holds. It takes a Decoder's options, and doesn't load torch."""
    chosen = settings(**{name: value for name, value in options.items() if name not in _TENSOR_OPTIONS})
    return shared_engine(chosen).probe(source)


def shared_engine(chosen: Settings) -> Engine:
    # Without a folder, calls remember no verdicts, so none can surprise a later call.
    return Engine(chosen, _pool, _breaker, _ledger(chosen.quarantine) if chosen.quarantine else None)


_ledger = functools.lru_cache(maxsize=8)(Quarantine)
