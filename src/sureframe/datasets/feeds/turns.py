"""Lets a loader's tasks take turns in the user's thread, where sampler and size functions must run."""

from __future__ import annotations

import functools
import queue
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from sureframe.reading.user_functions import USERS_TURN
from sureframe.runtime.pool import Claim
from sureframe.runtime.scheduler import Stages
from sureframe.runtime.task_group import TaskGroup
from sureframe.runtime.workers import Worker
from sureframe.sampling.global_generators import lent

T = TypeVar("T")


class Turns:
    """A task that yields ``USERS_TURN`` leaves the scheduler, so that it holds no worker while the user's loop runs.

    When the loop next waits for a batch, it runs the task up to its next claim, and submits the rest.
    """

    def __init__(self, group: TaskGroup) -> None:
        self._group = group
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def submit(self, stages: Stages[T], prefers: Worker | None) -> Future[T]:
        result: Future[T] = Future()
        self._submit(stages, None, prefers, result)
        return result

    def wait_for(self, future: Future[T]) -> T:
        """Call this in the user's thread. It serves the waiting tasks, even if the result is there already."""
        future.add_done_callback(lambda _: self._calls.put(None))
        while not (future.done() and self._calls.empty()):
            call = self._calls.get()
            if call is not None:
                call()
        return future.result()

    def close(self) -> None:
        """Drop the waiting tasks, and the batches' memory with them."""
        with suppress(queue.Empty):
            while True:
                self._calls.get_nowait()

    def _submit(
        self, stages: Stages[T], claim: Claim | None, prefers: Worker | None, result: Future[T]
    ) -> None:
        task = self._group.submit(_until_turn(stages, claim), prefers)
        # A future keeps its callbacks. This one lets go, so that the batch doesn't outlive its task.
        waiting = [(stages, result)]
        task.add_done_callback(lambda done: self._left_scheduler(done, *waiting.pop()))

    def _left_scheduler(self, task: Future[Any], stages: Stages[T], result: Future[T]) -> None:
        try:
            outcome = task.result()
        except BaseException as error:
            result.set_exception(error)
            return
        if outcome is USERS_TURN:
            self._calls.put(functools.partial(self._take_turn, stages, result))
        else:
            result.set_result(outcome)

    def _take_turn(self, stages: Stages[T], result: Future[T]) -> None:
        try:
            with lent():
                claim = next(stages)
            self._submit(stages, claim, claim.prefers, result)
        except StopIteration as finished:
            result.set_result(finished.value)
        except Exception as error:
            result.set_exception(error)


def _until_turn(stages: Stages[T], claim: Claim | None) -> Stages[T | Claim]:
    """Run the stages from the start, or from a claim that they have made. Returns their result, or USERS_TURN."""
    try:
        if claim is None:
            claim = next(stages)
        while claim is not USERS_TURN:
            claim = stages.send((yield claim))
    except StopIteration as finished:
        value: T = finished.value
        return value
    except GeneratorExit:
        stages.close()
        raise
    return claim
