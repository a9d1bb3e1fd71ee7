"""Starts and kills worker processes, and says why one ended."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
import weakref

from sureframe.errors import MachineError, Reason, SureframeError, UnforeseenError
from sureframe.forks import Locked, no_fork
from sureframe.runtime.template import DYING_SECONDS, Template, has_closed, new_log, peek_number, socket_pair
from sureframe.threads import Cancelled
from sureframe.worker.protocol import channel
from sureframe.worker.start import NOT_FORKED

_OWN_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
"""The signals that a decoder brings on itself. SIGBUS comes from memory or a mapped file that has gone."""
_EXITING_SECONDS = 5
"""How long a worker whose connection has broken is given to end by itself."""


class WorkerLost(SureframeError):
    """A worker crashed or hung. Nothing is blamed unless the sample loses a second worker, which it has alone."""


class WorkerInterrupted(WorkerLost):
    """Something outside killed, stopped or starved the worker, as the OOM killer does. This never blames a file."""


class WorkerProcess(Locked):
    """A fork of a template. A shared process serves each of its sessions on a thread. Any other serves one."""

    def __init__(self, template: Template, *, shared: bool) -> None:
        self.is_shared = shared
        self.has_served = False
        """A session has started in this process, so the process itself is able to start."""
        self._loss: tuple[type[SureframeError], Reason, str] = (
            WorkerLost,
            Reason.CRASH,
            "the worker was stopped because of another sample",
        )
        self._is_closed = False
        with no_fork():
            self._child = _Child(template, shared)
            self._end = weakref.finalize(self, self._child.close)
            super().__init__()

    @property
    def alive(self) -> bool:
        return self._end.alive and not has_closed(self._child.lifeline)

    def is_reaped(self) -> bool:
        """Nothing of the process is left that could write to memory."""
        return not self.alive and self._child.is_gone()

    def activity(self) -> tuple[str, float]:
        """The kernel's letter for the process's state, and the seconds of CPU that it has used."""
        fields = self._child.stat()
        if not fields:
            return "", 0.0
        return fields[0].decode(), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def add_session(self, socket_fd: int, memory_fd: int) -> None:
        """Raises OSError if the process has ended."""
        with self._lock:
            channel.send_descriptors(self._child.control, (socket_fd, memory_fd))

    def kill(self, *, closing: bool = False) -> None:
        """Any thread may call this. Requests under way raise Cancelled if ``closing``, or else WorkerLost."""
        with self._lock:
            self._is_closed |= closing
            # If Ctrl-C cuts this short, the finalizer is still there to try again.
            self._child.kill()
            self._end()

    def exit_error(self) -> Exception:
        """The error for a request whose connection has broken. The process is dead when this returns."""
        with self._lock:
            if self._end.alive:
                status, last_line = self._child.ending()
                kind, reason, how = _explain(status)
                if last_line:
                    how += f" after writing {last_line!r}"
                self._loss = kind, reason, f"the decoder {how}"
                self._end()
        if self._is_closed:
            return Cancelled()
        kind, reason, message = self._loss
        return kind(reason, message)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._child.close()
        self._end.detach()


class _Child:
    """The caller's hold on a child of the template.

    Its pid may pass to another process as soon as the template has reaped it, so no signal is sent there. The
    lifeline kills it instead, and also shows its death, whatever has become of the template.
    """

    def __init__(self, template: Template, shared: bool) -> None:
        self._template: Template | None = template
        self._owner = os.getpid()
        self._pid: int | None = None
        self._is_gone = False
        channel.fill_standard_descriptors()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.control, their_control = socket_pair(ours, theirs)
            self.lifeline, their_lifeline = socket_pair(ours, theirs)
            self._report, their_report = socket_pair(ours, theirs)
            self._log = new_log(ours)
            channel.send(self.control, shared)
            template.fork([their_control, their_lifeline, their_report, self._log])
            self._descriptors = ours.pop_all()

    def stat(self) -> list[bytes]:
        """The fields of its ``stat`` file from the state on, or none if there is no such process."""
        pid = self._known_pid()
        if pid is None:
            return []
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                return file.read().rpartition(b")")[2].split()
        except OSError:
            return []

    def is_gone(self) -> bool:
        if not self._is_gone:
            fields = self.stat()
            # An orphan may stay a zombie. It is harmless once it is down to one thread.
            self._is_gone = not fields or (fields[0] == b"Z" and fields[17] == b"1")
        return self._is_gone

    def ending(self) -> tuple[int | None, str]:
        """Wait for the end. Returns the exit status, if that can be known, and the log's last line."""
        assert self._template is not None
        self._wait(_EXITING_SECONDS)
        status = peek_number(self._report)
        if status is None and self._known_pid() is None and has_closed(self._report):
            # The template died before it forked this worker, so it has the reason.
            return self._template.exit_status(), _last_line(self._template.log)
        return status, _last_line(self._log)

    def kill(self) -> None:
        # A fork of the caller shares the lifeline, but the worker isn't its own.
        if self._template is None or os.getpid() != self._owner:
            return
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_WR)
        # Until the template is ready there is no process. If one is forked later, it exits at once.
        if self._template.is_ready:
            self._wait(DYING_SECONDS)

    def close(self) -> None:
        try:
            self.kill()
        finally:
            self._let_go()

    def _let_go(self) -> None:
        if self._template is not None:
            self._known_pid()  # It can't be read once the lifeline is closed.
            self._is_gone |= peek_number(self._report) is not None
        self._template = None
        self._descriptors.close()

    def _known_pid(self) -> int | None:
        if self._pid is None:
            self._pid = peek_number(self.lifeline)
        return self._pid

    def _wait(self, seconds: float) -> None:
        """The lifeline closes as the worker dies, and the report socket once the template has reaped it."""
        assert self._template is not None
        self._template.resume()
        deadline = time.monotonic() + seconds
        if not has_closed(self.lifeline, seconds) or not has_closed(self._report, seconds):
            return
        # With the template dead, nothing announces that the worker has finished dying.
        while peek_number(self._report) is None and not self.is_gone() and time.monotonic() < deadline:
            time.sleep(0.005)


def _explain(status: int | None) -> tuple[type[SureframeError], Reason, str]:
    """The kind of error that an exit status stands for, its reason, and the words for it."""
    if status is None:
        return WorkerInterrupted, Reason.CRASH, "ended in a way that is not known"
    if status == NOT_FORKED:
        return WorkerInterrupted, Reason.CRASH, "could not be forked"
    if status == channel.EXIT_WITHOUT_MEMORY:
        return MachineError, Reason.OUT_OF_MEMORY, "ran out of memory"
    if status == channel.EXIT_ON_EXCEPTION:
        return UnforeseenError, Reason.DECODE_FAILED, f"exited with status {status}"
    if status >= 0:
        return WorkerLost, Reason.CRASH, f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), -status)
    if -status in _OWN_SIGNALS:
        return WorkerLost, Reason.CRASH, f"was killed by {name}"
    return WorkerInterrupted, Reason.CRASH, f"was killed by {name}"


def _last_line(log: int) -> str:
    tail = os.pread(log, 300, max(0, os.fstat(log).st_size - 300))
    return tail.decode(errors="replace").strip().rpartition("\n")[2]
