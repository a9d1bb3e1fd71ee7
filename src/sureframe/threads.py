"""Short-lived threads for the parts of one sample. They are daemons, so they never delay exit."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Cancelled(RuntimeError):
    """The decoder was closed, or the task given up, while this sample was under way.

    Inside a task it is no SureframeError, so that nothing takes it for one sample's failure. The scheduler makes it
    one as it leaves.
    """

    def __init__(self, message: str = "the decoder was closed") -> None:
        super().__init__(message)


def is_given_up(cancelled: threading.Event | None) -> bool:
    """Whether the event is set, or the future of this thread's task has been cancelled."""
    if cancelled is not None and cancelled.is_set():
        return True
    thread = threading.current_thread()
    return isinstance(thread, TaskThread) and thread.future is not None and thread.future.cancelled()


def raise_if_set(cancelled: threading.Event | None) -> None:
    if is_given_up(cancelled):
        raise Cancelled("the call was given up")


class TaskThread(threading.Thread):
    cancelled: threading.Event | None = None
    """The cancellation event of the task that the thread is running, or ran last."""
    future: Future[Any] | None = None
    """That task's future, while it runs."""


def own_cancellation() -> threading.Event | None:
    """The event that is set when this thread's task is given up."""
    thread = threading.current_thread()
    return thread.cancelled if isinstance(thread, TaskThread) else None


def settle(future: Future[T], call: Callable[[], T]) -> None:
    """Give the future the call's result, or its error. If it has been cancelled, the call is not made."""
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


def in_thread(call: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()
    threading.Thread(target=settle, args=(future, call), daemon=True, name="sureframe").start()
    return future


def uninterrupted(call: Callable[[], T]) -> T:
    """Make a call that Ctrl-C can't cut short, though it can end the wait. Only the main thread handles signals."""
    if threading.current_thread() is not threading.main_thread():
        return call()
    try:
        future = in_thread(call)
    except RuntimeError:  # The machine has no thread to spare, or Python is exiting.
        return call()
    return future.result()


def run_together(calls: Sequence[Callable[[], None]]) -> None:
    """Run the first call in this thread and the others beside it. When all have ended, raise the first error."""
    others = [in_thread(call) for call in calls[1:]]
    try:
        calls[0]()
    finally:
        for other in others:
            other.exception()
    for other in others:
        other.result()


def read_ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """Produce up to ``depth`` items in another thread, before they are asked for."""
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    stop = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item,))
                if stop.is_set():
                    return
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    thread = threading.Thread(target=produce, daemon=True, name="sureframe")
    thread.start()
    try:
        while (found := ready.get()) is not None:
            if isinstance(found, BaseException):
                raise found
            yield found[0]
    finally:
        stop.set()
        while not ready.empty():
            ready.get()
        thread.join()
