"""Decides whether the workers that a read lost are its file's fault."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from sureframe.errors import BackendError, MachineError, Reason
from sureframe.media.index.summary import IndexSummary
from sureframe.runtime.connection import Deadlines
from sureframe.runtime.process import WorkerInterrupted, WorkerLost
from sureframe.runtime.workers import Worker
from sureframe.worker.protocol.messages import HealthRequest

_8K = 7680 * 4320
_LEAST_HEALTH_TIMEOUT = 30


def machines_fault(
    losses: Sequence[WorkerLost], summary: IndexSummary | None, worker: Worker, deadlines: Deadlines
) -> MachineError | None:
    """None only if the file lost both workers by itself, and a third is healthy."""
    error = losses[-1]
    if any(isinstance(loss, WorkerInterrupted) for loss in losses):
        return MachineError(error.reason, f"{error.message}; the cause may lie outside the file")
    pixels = _8K if summary is None else math.prod(summary.coded_size)
    patient = replace(deadlines, timeout=max(deadlines.timeout, _LEAST_HEALTH_TIMEOUT))
    try:
        worker.call(HealthRequest(pixels), (), patient)
    except (BackendError, WorkerLost) as other:
        message = f"{error.message}, and a new worker fails without this file too: {other.message}"
        is_memory = other.reason is Reason.OUT_OF_MEMORY
        return MachineError(other.reason if is_memory else error.reason, message)
    return None
