"""What several engines may share: the workers, and what has been learned of the backends."""

from __future__ import annotations

from dataclasses import dataclass, field

from sureframe.engine.breaker import CircuitBreaker
from sureframe.engine.costs import CostModel
from sureframe.engine.scheduler import Scheduler


@dataclass(frozen=True)
class Runtime:
    scheduler: Scheduler = field(default_factory=Scheduler)
    breaker: CircuitBreaker = field(default_factory=CircuitBreaker)
    costs: CostModel = field(default_factory=CostModel)
    engines: dict[tuple[str, int], int] = field(default_factory=dict)
    """How many hardware decoders a backend has on a GPU, where a self-test has found that out."""


SHARED = Runtime()
"""For calls that have no Decoder to keep their workers, such as ``sureframe.sample`` and Ray's tasks."""
