"""Runs a job's per-file function as Ray tasks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from sureframe.errors import BackendError, Reason

Item = TypeVar("Item")
T = TypeVar("T")

_PENDING_PER_CPU = 4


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
        local = {"include_dashboard": False} if address is None else {}
        ray.init(address=address, log_to_driver=False, logging_level="ERROR", **local)
    try:
        yield
    finally:
        if started:
            ray.shutdown()


def on_ray(call: Callable[[Item], T], items: Iterable[Item]) -> Generator[T, None, None]:
    """Yield each item's result once, in any order. Ray runs a task again if its worker dies."""
    import ray

    task, pending = ray.remote(_apply), list[Any]()

    def next_result() -> Any:
        (done,), pending[:] = ray.wait(pending)
        try:
            return ray.get(done)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error

    try:
        shared, most_pending = ray.put(call), 0
        for number, item in enumerate(items):
            if number % 1000 == 0:  # A cluster may grow while the job runs.
                most_pending = _PENDING_PER_CPU * max(1, int(ray.cluster_resources().get("CPU", 1)))
            pending.append(task.remote(shared, item))
            if len(pending) >= most_pending:
                yield next_result()
        while pending:
            yield next_result()
    finally:
        for abandoned in pending:
            ray.cancel(abandoned)


def _apply(call: Callable[[Item], T], item: Item) -> T:
    return call(item)
