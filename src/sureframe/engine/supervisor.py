"""Keeps one worker process available to its sessions, and lets a sample have that process to itself."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sureframe.engine.connection import TICK, Connection, Deadlines
from sureframe.engine.process import Cancelled, WorkerLost, WorkerProcess, raise_if_set
from sureframe.errors import BackendError, Reason

_START_TRIES = 3


class Supervisor:
    """A CPU worker has a supervisor of its own. All sessions on one GPU share one, and so one CUDA context."""

    def __init__(self, *, shared: bool) -> None:
        self.shared = shared
        self._changed = threading.Condition()
        self._process: WorkerProcess | None = None
        self._is_closed = False
        self._admitted = 0
        self._wanting_alone = 0

    def connect(self, cancelled: threading.Event | None) -> Connection:
        """A new session, in a new process if the last one has ended."""
        for _ in range(_START_TRIES):
            process = None
            try:
                return Connection(process := self._running_process(), cancelled)
            except WorkerLost as error:
                if process is not None and process.has_served:
                    raise  # The process did start, so one of its other sessions ended it.
                cause = error.message
            except OSError as error:
                cause = str(error)
        raise BackendError(Reason.WORKER_FAILED, f"a worker process can't start: {cause}")

    @contextmanager
    def admit(self, deadlines: Deadlines) -> Iterator[None]:
        """Wait until a sample may use the process. One that must be alone waits for all others to leave."""
        alone = deadlines.alone
        with self._changed:
            self._wanting_alone += alone
        try:
            with self._changed:
                while self._admitted if alone else self._wanting_alone:
                    raise_if_set(deadlines.cancelled)
                    self._changed.wait(TICK)
                self._admitted += 1
            try:
                yield
            finally:
                with self._changed:
                    self._admitted -= 1
        finally:
            with self._changed:
                self._wanting_alone -= alone
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed, process = True, self._process
        if process is not None:
            process.kill(closing=True)

    def _running_process(self) -> WorkerProcess:
        with self._changed:
            if self._is_closed:
                raise Cancelled
            if self._process is None or not self._process.alive:
                if self._process is not None:
                    self._process.exit_error()  # Its sessions will ask how it ended.
                self._process = WorkerProcess(shared=self.shared)
            return self._process
