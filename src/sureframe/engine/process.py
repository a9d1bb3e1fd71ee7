"""Starts and kills worker processes, and says why one ended."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import weakref

from sureframe.backends.user import import_path
from sureframe.engine import cpus
from sureframe.errors import MachineError, Reason, SureframeError, UnforeseenError
from sureframe.forks import Locked, no_fork
from sureframe.ipc import channel
from sureframe.threads import Cancelled
from sureframe.worker import start

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from sureframe.worker.start import main; main(sys.argv[2], *map(int, sys.argv[3:]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_UNBOUND = {"OMP_PROC_BIND": "false"}
_OWN_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
"""The signals that a decoder brings on itself. SIGBUS comes from memory or a mapped file that has gone."""
_DEFAULTS = {
    # glibc would hand each sample's frame buffers back to the kernel, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(96 << 20),
    # Motion compensation reads all over a frame, so huge pages help. The heap gets them if it grows in large steps.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_TOP_PAD_": str(16 << 20),
    "SVT_LOG": "0",
}


class WorkerLost(SureframeError):
    """A worker crashed or hung. Nothing is blamed unless the sample loses a second worker, which it has alone."""


class WorkerInterrupted(WorkerLost):
    """Something outside killed, stopped or starved the worker, as the OOM killer does. This never blames a file."""


class WorkerProcess(Locked):
    """A fresh interpreter, so that it inherits no CUDA state and never runs the user's script again.

    A shared process serves each of its sessions on a thread. Any other serves one session.
    """

    def __init__(self, *, shared: bool) -> None:
        self.has_served = False
        """A session has started in this process, so the process itself is able to start."""
        self._loss = "the worker was stopped because of another sample"
        self._loss_kind: tuple[type[SureframeError], Reason] = WorkerLost, Reason.CRASH
        self._is_closed = False
        channel.fill_standard_descriptors()
        with no_fork(), contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._control, their_control = socket.socketpair()
            ours.enter_context(self._control)
            theirs.enter_context(their_control)
            their_lifeline, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, their_lifeline)
            self._log = channel.anonymous_file()
            ours.callback(os.close, self._log)
            fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
            passed = their_control.fileno(), their_lifeline
            self._child = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-c",
                    _BOOT,
                    json.dumps(import_path()),
                    start.VERSIONS,
                    *map(str, (*passed, int(shared))),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=passed,
                env={**_DEFAULTS, **os.environ, **_ONE_THREAD, **_UNBOUND},
                # Ctrl-C is the caller's to handle.
                process_group=0,
            )
            self._end = weakref.finalize(self, _end, self._child, ours.pop_all())
            super().__init__()
        if (places := cpus.openmp_places()) is not None:
            with contextlib.suppress(
                OSError
            ):  # OpenMP binds our thread to one CPU, and the child inherits that.
                os.sched_setaffinity(self._child.pid, places)

    @property
    def alive(self) -> bool:
        return self._end.alive and not _has_exited(self._child)

    def is_reaped(self) -> bool:
        return self._child.poll() is not None

    def activity(self) -> tuple[str, float]:
        """The kernel's letter for the process's state, and the seconds of CPU that it has used."""
        try:
            with open(f"/proc/{self._child.pid}/stat", "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
        except OSError:
            return "", 0.0
        return fields[0].decode(), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def add_session(self, socket_fd: int, memory_fd: int) -> None:
        """Raises OSError if the process has ended."""
        with self._lock:
            channel.send_descriptors(self._control, (socket_fd, memory_fd))

    def kill(self, *, closing: bool = False) -> None:
        """Any thread may call this. Requests under way raise Cancelled if ``closing``, or else WorkerLost."""
        with self._lock:
            self._is_closed |= closing
            # If Ctrl-C cuts this short, the finalizer is still there to try again.
            if self._end.alive:
                _reap(self._child)
            self._end()

    def exit_error(self) -> Exception:
        """The error for a request whose connection has broken. The process is dead when this returns."""
        with self._lock:
            if self._end.alive:
                self._loss = f"the decoder {self._describe_exit()}"
                self._end()
        kind, reason = self._loss_kind
        return Cancelled() if self._is_closed else kind(reason, self._loss)

    def _describe_exit(self) -> str:
        try:
            code = self._child.wait(5)
        except subprocess.TimeoutExpired:
            code = -signal.SIGKILL
        how = f"exited with status {code}"
        if code == channel.EXIT_ON_EXCEPTION:
            self._loss_kind = UnforeseenError, Reason.DECODE_FAILED
        elif code == channel.EXIT_WITHOUT_MEMORY:
            self._loss_kind, how = (MachineError, Reason.OUT_OF_MEMORY), "ran out of memory"
        elif code < 0:
            if -code not in _OWN_SIGNALS:
                self._loss_kind = WorkerInterrupted, Reason.CRASH
            how = f"was killed by {next((known.name for known in signal.Signals if known == -code), -code)}"
        tail = os.pread(self._log, 300, max(0, os.fstat(self._log).st_size - 300)).decode(errors="replace")
        last_line = tail.strip().rpartition("\n")[2]
        return f"{how} after writing {last_line!r}" if last_line else how

    def _after_fork(self) -> None:
        # The process belongs to the parent, so the child closes its descriptors and sends no signal.
        super()._after_fork()
        self._child.returncode = 0
        self._end()


def _has_exited(child: subprocess.Popen[bytes]) -> bool:
    """Ctrl-C inside ``poll`` can leave its lock held, and then the child can never be reaped. This takes no lock."""
    if child.returncode is not None:
        return True
    try:
        return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except ChildProcessError:
        return True


def _reap(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    # A process that waits on a dead mount can't die until the kernel lets it.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)


def _end(child: subprocess.Popen[bytes], descriptors: contextlib.ExitStack) -> None:
    with descriptors:
        _reap(child)
