"""Threads that exist only while they have work, and so neither delay exit nor confuse a fork."""

from __future__ import annotations

import functools
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonThreadPool:
    """Runs calls in the order given, at most ``count`` at once. Leaving the block cancels and waits."""

    def __init__(self, count: int) -> None:
        self.cancelled = threading.Event()
        self._count, self._pid = count, os.getpid()
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._threads: set[threading.Thread] = set()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._waiting.append((future, call))
            if len(self._threads) < self._count:
                thread = threading.Thread(target=self._work, daemon=True, name="sureframe")
                self._threads.add(thread)
                thread.start()
        return future

    def __enter__(self) -> DaemonThreadPool:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancelled.set()
        if os.getpid() != self._pid or sys.is_finalizing():
            return
        # A thread that is supervising a worker ends at once. One that is stuck in storage is left behind.
        deadline = time.monotonic() + 1
        for thread in self._threads.copy() - {threading.current_thread()}:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while True:
            with self._lock:
                while self._waiting and self.cancelled.is_set():
                    self._waiting.popleft()[0].cancel()
                if not self._waiting:
                    self._threads.remove(threading.current_thread())
                    return
                future, call = self._waiting.popleft()
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del future, call


def unordered(call: Callable[[Any, threading.Event], T], items: Iterable[Any], count: int) -> Iterator[T]:
    """Results as they finish. Items are taken only as needed, and a slow one holds up no other."""
    finished: queue.SimpleQueue[Future[T]] = queue.SimpleQueue()
    pending = 0
    with DaemonThreadPool(count) as hands:
        for item in items:
            hands.submit(functools.partial(call, item, hands.cancelled)).add_done_callback(finished.put)
            pending += 1
            if pending >= 4 * count:
                pending -= 1
                yield finished.get().result()
        for _ in range(pending):
            yield finished.get().result()


def together(calls: list[Callable[[], None]]) -> None:
    """Run the first call here and the others beside it. Raise the earliest one's error, after all end."""
    if len(calls) == 1:
        calls[0]()
        return
    hands = DaemonThreadPool(len(calls))
    others = [hands.submit(call) for call in calls[1:]]
    try:
        calls[0]()
    finally:
        for other in others:
            other.exception()
    for other in others:
        other.result()


def ahead(items: Iterator[T], depth: int) -> Generator[T, None, None]:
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
