"""Keeps one worker process available to its sessions, and lets a sample have that process to itself."""

from __future__ import annotations

import errno
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sureframe.errors import BackendError, MachineError, Reason
from sureframe.runtime.connection import TICK, Connection, Deadlines
from sureframe.runtime.process import WorkerInterrupted, WorkerLost, WorkerProcess
from sureframe.runtime.template import Template
from sureframe.threads import Cancelled, raise_if_set, uninterrupted

_START_TRIES = 3
_PAUSES = (0.1, 0.2, 0.4, 0.8, 1, 1, 2, 2, 4, 4, 8, 8)
"""Seconds between starts. All of them are used if the cause is a signal or a shortage, since those pass."""
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS)


class Supervisor:
    """A CPU worker has a supervisor of its own. All sessions on one GPU share one, and so one CUDA context."""

    def __init__(self, *, shared: bool) -> None:
        self.shared = shared
        self._changed = threading.Condition()
        self._process: WorkerProcess | None = None
        self._template: Template | None = None
        self._is_closed = False
        self._admitted = 0
        self._wanting_alone = 0

    def connect(self, cancelled: threading.Event | None) -> Connection:
        """A new session, in a new process if the last one has ended."""
        pauses = iter(_PAUSES)
        cause = ""
        for tries in itertools.count(1):
            process = None
            may_pass = True
            try:
                # A start that is cut short would leave a child that nothing knows of, and so never reaps.
                process = uninterrupted(self._running_process)
                return Connection(process, cancelled)
            except (WorkerLost, MachineError) as error:
                if process is not None and process.has_served:
                    raise  # The process did start, so one of its other sessions ended it.
                cause = error.message
                may_pass = isinstance(error, WorkerInterrupted)
                template = self._template
                if error.reason is Reason.TIMEOUT and template is not None:
                    template.kill()  # It has hung, so the next try needs another.
            except OSError as error:
                cause = str(error)
                may_pass = error.errno in _SHORTAGES
            pause = next(pauses, None)
            if pause is None or (tries >= _START_TRIES and not may_pass):
                break
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed, pause)
            raise_if_set(cancelled)
        raise BackendError(Reason.WORKER_FAILED, f"a worker process can't start: {cause}")

    def start(self) -> None:
        """Start the process, without waiting for it. If that fails, ``connect`` tries again and says why."""
        with suppress(OSError, Cancelled):
            self._running_process()

    @contextmanager
    def admit(self, deadlines: Deadlines) -> Iterator[None]:
        """Wait until a sample may use the process. One that must be alone waits for all others to leave."""
        alone = 1 if deadlines.alone else 0
        with self._changed:
            self._wanting_alone += alone
        try:
            with self._changed:
                while self._must_wait(deadlines):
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
            self._is_closed = True
            process = self._process
            self._changed.notify_all()
        if process is not None:
            process.kill(closing=True)
        self._use(None)

    def _must_wait(self, deadlines: Deadlines) -> bool:
        if deadlines.alone:
            return self._admitted > 0
        return self._wanting_alone > 0

    def _running_process(self) -> WorkerProcess:
        with self._changed:
            if self._is_closed:
                raise Cancelled
            if self._process is None or not self._process.alive:
                if self._process is not None:
                    self._process.exit_error()  # Its sessions will ask how it ended.
                template = Template.join(self)
                self._use(template)
                self._process = WorkerProcess(template, shared=self.shared)
            return self._process

    def _use(self, template: Template | None) -> None:
        """A template is kept between workers, so that one that crashes is replaced quickly."""
        with self._changed:
            if self._template is not None and self._template is not template:
                self._template.leave(self)
            self._template = template
