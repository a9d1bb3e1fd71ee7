"""Starts and ends templates, the processes that workers are forked from. Their side is ``worker/start.py``."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sureframe.backends.user import import_path
from sureframe.forks import Locked, no_fork
from sureframe.runtime import cpus
from sureframe.worker import start
from sureframe.worker.protocol import channel

DYING_SECONDS = 2
"""How long a killed process is waited for. One that waits on a dead mount can't die until the kernel lets it."""

# The imports make little garbage, so the collector is off until they are done.
_BOOT = (
    "import gc, json, sys; gc.disable(); sys.path[:] = json.loads(sys.argv[1]); "
    "from sureframe.worker.start import main; main(sys.argv[2], *map(int, sys.argv[3:]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_UNBOUND = {"OMP_PROC_BIND": "false"}
_DEFAULTS = {
    # glibc would hand each sample's frame buffers back to the kernel, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(96 << 20),
    # Motion compensation reads all over a frame, so huge pages help. The heap gets them if it grows in large steps.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_TOP_PAD_": str(16 << 20),
    "SVT_LOG": "0",
}


@dataclass(frozen=True)
class _Inheritance:
    """What a new process would get from the caller. A template serves only while this stays the same."""

    executable: str
    import_path: tuple[str, ...]
    environment: frozenset[tuple[str, str]]
    folder: tuple[int, int] | None
    cpus: frozenset[int]
    niceness: int
    rights: tuple[str, ...]

    @classmethod
    def now(cls) -> _Inheritance:
        return cls(
            executable=sys.executable,
            import_path=import_path(),
            environment=frozenset(os.environ.copy().items()),
            folder=_working_folder(),
            cpus=cpus.own_place().cpus,
            niceness=os.getpriority(os.PRIO_PROCESS, 0),
            rights=_rights(),
        )


def _working_folder() -> tuple[int, int] | None:
    """Its device and inode, since a path may come to name another folder."""
    try:
        folder = os.stat(".")
    except OSError:
        return None
    return folder.st_dev, folder.st_ino


def _rights() -> tuple[str, ...]:
    """The user, groups, umask, resource limits and cgroup, as the kernel prints them."""
    try:
        status, limits, cgroup = (
            Path("/proc/self", name).read_text(errors="replace") for name in ("status", "limits", "cgroup")
        )
    except (FileNotFoundError, PermissionError):
        return ()
    owner = [line for line in status.splitlines() if line.startswith(("Uid", "Gid", "Groups", "Umask"))]
    return *owner, limits, cgroup


class Template(Locked):
    """A fresh interpreter, so that it inherits no CUDA state and never runs the user's script again.

    All decoders in a process share it. It ends when its last user leaves, or is collected.
    """

    def __init__(self, inheritance: _Inheritance) -> None:
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        channel.fill_standard_descriptors()
        with no_fork(), contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._requests, their_requests = socket_pair(ours, theirs)
            self._lifeline, their_lifeline = socket_pair(ours, theirs)
            self.log = new_log(ours)
            passed = their_requests, their_lifeline
            arguments = [json.dumps(inheritance.import_path), start.VERSIONS, *map(str, passed)]
            self._child = subprocess.Popen(
                [inheritance.executable, "-P", "-c", _BOOT, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self.log,
                pass_fds=passed,
                env={**_DEFAULTS, **dict(inheritance.environment), **_ONE_THREAD, **_UNBOUND},
                # Ctrl-C is the caller's to handle.
                process_group=0,
            )
            self._end = weakref.finalize(self, _end, self._child, ours.pop_all())
            super().__init__()
        if cpus.openmp_places() is not None:
            # OpenMP binds our thread to one CPU, and the child inherits that.
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._child.pid, inheritance.cpus)

    @classmethod
    def join(cls, user: object) -> Template:
        """A template that is as the caller is now, started if there is none. It runs until ``user`` leaves."""
        inheritance = _Inheritance.now()
        with no_fork():
            template = _templates.get(inheritance)
            if template is None or not template._users or not template._is_running():
                template = cls(inheritance)
                _templates[inheritance] = template
            template._users.add(user)
        return template

    def leave(self, user: object) -> None:
        """The user's worker must have ended, so that the template has reaped it."""
        with no_fork():
            self._users.discard(user)
            if self._users:
                return
        with self._lock:
            # If Ctrl-C cuts this short, the finalizer is still there to try again.
            _reap(self._child)
            self._end()

    @property
    def is_ready(self) -> bool:
        """It has done its imports."""
        return peek_number(self._lifeline) is not None

    def fork(self, descriptors: Sequence[int]) -> None:
        """Ask for a worker, without waiting. If the template has died, the descriptors just close."""
        self.resume()
        with contextlib.suppress(ConnectionError):
            channel.send_descriptors(self._requests, descriptors)

    def resume(self) -> None:
        """A template that something has stopped would neither fork nor reap."""
        self._signal(signal.SIGCONT)

    def kill(self) -> None:
        """Its workers go on, but how they end will not be known."""
        self._signal(signal.SIGKILL)
        self.exit_status()

    def exit_status(self) -> int | None:
        """Waits for a template that is dying. Returns None if the status can't be known."""
        with self._lock, contextlib.suppress(subprocess.TimeoutExpired):
            # No template ends with 0, but Popen says so if the caller ignores SIGCHLD.
            return self._child.wait(DYING_SECONDS) or None
        return None

    def _signal(self, number: int) -> None:
        # The child is reaped only under this lock, so its pid can't pass to another process meanwhile.
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self._is_running():
                os.kill(self._child.pid, number)

    def _is_running(self) -> bool:
        """Ctrl-C inside ``Popen.poll`` can leave its lock held, and the child unreaped. This takes no lock."""
        if self._child.returncode is not None:
            return False
        try:
            return os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        except ChildProcessError:
            return False

    def _after_fork(self) -> None:
        # The process belongs to the parent, so the child closes its descriptors and sends no signal.
        super()._after_fork()
        self._child.returncode = 0
        self._end()


_templates: weakref.WeakValueDictionary[_Inheritance, Template] = weakref.WeakValueDictionary()


def _reap(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(DYING_SECONDS)


def _end(child: subprocess.Popen[bytes], descriptors: contextlib.ExitStack) -> None:
    with descriptors:
        _reap(child)


def socket_pair(ours: contextlib.ExitStack, theirs: contextlib.ExitStack) -> tuple[socket.socket, int]:
    """Our end, which never blocks, and the descriptor of the other. Each closes with its stack."""
    our_end, their_end = socket.socketpair()
    ours.enter_context(our_end)
    theirs.enter_context(their_end)
    our_end.setblocking(False)
    return our_end, their_end.fileno()


def new_log(ours: contextlib.ExitStack) -> int:
    """A file for a process's stderr."""
    log = channel.anonymous_file()
    ours.callback(os.close, log)
    fcntl.fcntl(log, fcntl.F_SETFL, os.O_APPEND)
    return log


def peek_number(end: socket.socket) -> int | None:
    """The one number that the other end sends, if it has. It is left in the socket, for any thread to see."""
    try:
        data = end.recv(start.NUMBER.size, socket.MSG_PEEK)
    except OSError:
        return None
    if not data:
        return None
    number: int = start.NUMBER.unpack(data)[0]
    return number


def has_closed(end: socket.socket, seconds: float = 0) -> bool:
    """Whether the other end closes within that time, or ours is closed."""
    descriptor = end.fileno()
    if descriptor < 0:
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    return bool(poller.poll(1000 * seconds))
