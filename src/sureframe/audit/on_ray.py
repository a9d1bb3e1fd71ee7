"""Runs a job's per-file function as Ray tasks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from sureframe.errors import BackendError, MachineError, Reason

Item = TypeVar("Item")
T = TypeVar("T")

_PENDING_PER_CPU = 4
_ATTEMPTS = 3


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Start Ray or join a cluster for the block, unless this process has done so already."""
    try:
        import ray
    except ImportError as error:
        message = f"Ray can't be imported ({error}); sureframe's 'ray' extra adds it"
        raise BackendError(Reason.NOT_INSTALLED, message) from None
    started = not ray.is_initialized()
    if started:
        local: dict[str, Any] = {}
        if address is None:
            local["include_dashboard"] = False
        ray.init(address=address, log_to_driver=False, logging_level="ERROR", **local)
    try:
        yield
    finally:
        if started:
            ray.shutdown()


def on_ray(
    call: Callable[[Item], T],
    items: Iterable[Item],
    lost: Callable[[Item, MachineError], T],
    *,
    most_at_once: int | None,
) -> Generator[T, None, None]:
    """Yield each item's result once, in any order.

    A task whose worker dies or runs out of memory is tried again. If that keeps happening, ``lost`` gives its result.
    """
    import ray
    from ray import exceptions

    # Ray's own retries of a task that runs out of memory have no end.
    task = ray.remote(max_retries=0)(_apply)
    shared = ray.put(call)
    pending: dict[Any, tuple[Item, int]] = {}
    losses = (
        exceptions.OutOfMemoryError,
        exceptions.WorkerCrashedError,
        exceptions.NodeDiedError,
        exceptions.LocalRayletDiedError,
        exceptions.ObjectLostError,
    )

    def next_result() -> Any:
        while True:
            (done,), _ = ray.wait(list(pending))
            item, attempt = pending.pop(done)
            try:
                return ray.get(done)
            except exceptions.RayTaskError as error:
                if not isinstance(error.cause, MemoryError):
                    raise error.cause from error
                is_memory = True
            except losses as error:
                is_memory = isinstance(error, exceptions.OutOfMemoryError)
            if attempt < _ATTEMPTS:
                pending[task.remote(shared, item)] = (item, attempt + 1)
            elif is_memory:
                return lost(item, MachineError(Reason.OUT_OF_MEMORY, "its Ray worker ran out of memory"))
            else:
                return lost(item, MachineError(Reason.WORKER_FAILED, f"its Ray worker died {attempt} times"))

    try:
        most_pending = most_at_once or 0
        for number, item in enumerate(items):
            if most_at_once is None and number % 1000 == 0:  # A cluster may grow while the job runs.
                most_pending = _PENDING_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 1)))
            pending[task.remote(shared, item)] = (item, 1)
            if len(pending) >= most_pending:
                yield next_result()
        while pending:
            yield next_result()
    finally:
        for abandoned in pending:
            ray.cancel(abandoned)


def _apply(call: Callable[[Item], T], item: Item) -> T:
    return call(item)
