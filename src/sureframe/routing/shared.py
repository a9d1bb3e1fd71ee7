"""What several engines may share: the workers, and what has been learned of the backends."""

from __future__ import annotations

from sureframe.backends.cuda.context import GpuChoice
from sureframe.backends.cuda.result_buffer import ResultBuffer
from sureframe.forks import Locked
from sureframe.routing.breaker import CircuitBreaker
from sureframe.routing.costs import CostModel
from sureframe.routing.grouping import RecentReads
from sureframe.runtime.scheduler import Scheduler
from sureframe.worker.protocol.batch_memory import BatchMemory


class Runtime(Locked):
    def __init__(self) -> None:
        super().__init__()
        self.scheduler = Scheduler()
        self.costs = CostModel()
        self.engines: dict[int, int] = {}
        """How many hardware decoders each GPU has, where a self-test has found that out."""
        self.stalled_caches: dict[str, float] = {}
        """Cache folders that stopped answering, and the monotonic time until which they are left alone."""
        self.unwritable_caches: set[str] = set()
        self.recent_reads = RecentReads()
        self.batch_memory = BatchMemory()
        self._breakers: dict[int, CircuitBreaker] = {}
        self._result_buffers: dict[tuple[GpuChoice, bool], ResultBuffer] = {}

    def breaker(self, gpu: int) -> CircuitBreaker:
        """Each GPU has its own, since one GPU's fault says nothing about another."""
        with self._lock:
            if gpu not in self._breakers:
                self._breakers[gpu] = CircuitBreaker()
            return self._breakers[gpu]

    def result_buffer(self, gpu: GpuChoice, *, isolate: bool) -> ResultBuffer:
        with self._lock:
            if (gpu, isolate) not in self._result_buffers:
                self._result_buffers[gpu, isolate] = ResultBuffer(gpu.number, gpu.memory, is_shared=isolate)
            return self._result_buffers[gpu, isolate]

    def close(self) -> None:
        """The workers end first, since they have the result buffers mapped."""
        self.scheduler.close()
        self.batch_memory.close()
        self._result_buffers = {}
        self.recent_reads = RecentReads()


SHARED = Runtime()
"""For calls that have no Decoder to keep their workers, such as ``sureframe.sample`` and Ray's tasks."""
