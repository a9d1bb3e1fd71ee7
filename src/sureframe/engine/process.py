"""One supervised worker process: starting it, calling it, and killing it when it stops making progress."""

from __future__ import annotations

import contextlib
import fcntl
import json
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sureframe.errors import BackendError, Reason, StorageError, SureframeError
from sureframe.ipc import channel
from sureframe.ipc.ring import RingOffset
from sureframe.picture.convert import Pixels
from sureframe.storage.block_cache import Fetch
from sureframe.storage.heartbeat import Heartbeat
from sureframe.storage.retry import transient

_TICK = 0.1
"""Seconds between looks at a busy worker. Each look takes a core, and its caches, from the decoder."""
_LONGEST_START = 120
_START_TRIES = 3
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from sureframe.worker.main import main; main(*map(int, sys.argv[2:]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_DEFAULTS = {
    # glibc would hand each sample's frame buffers back to the kernel, and fault them in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(96 << 20),
    # Motion compensation reads all over a frame, so huge pages help. The heap gets them if it grows in large steps.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "MALLOC_TOP_PAD_": str(16 << 20),
    "SVT_LOG": "0",
}


class Cancelled(RuntimeError):
    """The decoder was closed, or the batch given up, while this sample was under way."""


class WorkerLost(SureframeError):
    """A worker crashed or hung. The file is blamed only if it happens again."""


@dataclass(frozen=True)
class Deadlines:
    """How long a call may go without progress: in its own work, and waiting for storage."""

    timeout: float
    stall: float
    cancelled: threading.Event | None = None


class Process:
    """A fresh interpreter, so that it inherits no CUDA state and never runs the user's script again."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._dismissed = False
        self._mapped: list[mmap.mmap] = []
        # A fork in mid-start would hand a stranger the descriptors that mean "the other side is alive".
        with _starting, contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self._channel, their_channel = socket.socketpair()
            ours.enter_context(self._channel)
            theirs.enter_context(their_channel)
            their_lifeline, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, their_lifeline)
            self._memory = channel.scratch()
            ours.callback(os.close, self._memory)
            self._log = channel.scratch()
            ours.callback(os.close, self._log)
            os.ftruncate(self._memory, channel.HEARTBEAT_BYTES)
            ours.callback(self._mapped.clear)
            fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)
            passed = their_channel.fileno(), self._memory, their_lifeline
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, json.dumps(import_path()), *map(str, passed)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._log,
                pass_fds=passed,
                env={**_DEFAULTS, **os.environ, **_ONE_THREAD},
                # Ctrl-C is the caller's to handle.
                process_group=0,
            )
            self._channel.settimeout(_TICK)
            self._release = weakref.finalize(self, _end, self._child, ours.pop_all())
            _living.add(self)

    @classmethod
    def started(cls, cancelled: threading.Event | None, announce: Callable[[Process], None]) -> Process:
        """One that is ready for calls. ``announce`` gets it earlier, so that it can be dismissed meanwhile."""
        for _ in range(_START_TRIES):
            try:
                process = cls()
                announce(process)
                with process._supervised():
                    channel.receive(
                        process._channel, process._watchdog(Deadlines(_LONGEST_START, 0, cancelled))
                    )
                return process
            except (WorkerLost, OSError) as error:
                detail = getattr(error, "message", str(error))
        raise BackendError(Reason.WORKER_FAILED, f"a worker process can't start: {detail}")

    @property
    def alive(self) -> bool:
        return self._release.alive and self._child.poll() is None

    def call(
        self, request: object, fetch: Fetch, deadlines: Deadlines, out: Pixels | RingOffset | None = None
    ) -> Any:
        """Serve the worker's reads until it answers. If it answers None, its frames are then in ``out``."""
        with self._supervised():
            watchdog = self._watchdog(deadlines)
            channel.send(self._channel, request, watchdog)
            if isinstance(out, RingOffset):
                channel.send_descriptor(self._channel, out.descriptor, watchdog)
            while (reply := channel.receive(self._channel, watchdog))[0] == "read":
                try:
                    data: bytes | StorageError = fetch(*reply[1])
                except StorageError as error:
                    data = error
                channel.send(self._channel, data, watchdog)
                watchdog()
            if isinstance(out, np.ndarray) and out.size and reply[0] == "done" and reply[1] is None:
                self._copy_frames(out)
        if reply[0] == "failed":
            raise reply[1]
        return reply[1]

    def _copy_frames(self, out: Pixels) -> None:
        """A copy from a kept mapping takes half as long as a read."""
        if not self._mapped or len(self._mapped[0]) < out.size:
            flags = channel.MAPPED_AT_ONCE
            self._mapped[:] = [
                mmap.mmap(self._memory, out.size, flags, mmap.PROT_READ, offset=channel.HEARTBEAT_BYTES)
            ]
        out[:] = np.ndarray(out.shape, np.uint8, self._mapped[0])
        if out.size > channel.KEPT_BYTES:
            self._mapped.clear()

    def close_file(self) -> None:
        """Tell the worker to close its file, without waiting."""
        with contextlib.suppress(WorkerLost, Cancelled), self._supervised():
            channel.send(self._channel, None, self._watchdog(Deadlines(1, 1)))

    def dismiss(self) -> None:
        """Kill it, from any thread. A call under way raises Cancelled."""
        self._dismissed = True
        self._child.kill()
        if self._turn.acquire(timeout=1):
            self._release()
            self._turn.release()

    @contextlib.contextmanager
    def _supervised(self) -> Iterator[None]:
        """Whatever interrupts an exchange leaves the worker in an unknown state, so it is killed."""
        with self._turn:
            try:
                if not self._release.alive:
                    raise Cancelled("the decoder was closed")
                try:
                    yield
                except (EOFError, ConnectionError):
                    raise self._exit_error() from None
            except BaseException:
                self._release()
                raise

    def _watchdog(self, deadlines: Deadlines) -> Callable[[], None]:
        last, quiet, looked = None, 0.0, time.monotonic()

        def look() -> None:
            nonlocal last, quiet, looked
            if deadlines.cancelled is not None and deadlines.cancelled.is_set():
                raise Cancelled("the batch was given up")
            if self._child.poll() is not None:
                raise EOFError
            beats, waiting, starting = struct.unpack("qqq", os.pread(self._memory, Heartbeat.BYTES, 0))
            now, limit = time.monotonic(), max(deadlines.timeout, _LONGEST_START if starting else 0)
            # Time in which this process was itself suspended, or reading for the worker, doesn't count.
            quiet = quiet + min(now - looked, 2 * _TICK) if beats == last else 0.0
            last, looked = beats, now
            if waiting and quiet > deadlines.stall:
                raise transient(f"storage gave nothing for {deadlines.stall:g} s")
            if not waiting and quiet > limit:
                raise WorkerLost(Reason.TIMEOUT, f"the decoder made no progress for {limit:g} s")

        return look

    def _exit_error(self) -> Exception:
        if self._dismissed:
            return Cancelled("the decoder was closed")
        try:
            code = self._child.wait(5)
        except subprocess.TimeoutExpired:
            code = -signal.SIGKILL
        how = f"exited with status {code}"
        if code < 0:
            how = f"was killed by {next((known.name for known in signal.Signals if known == -code), -code)}"
        said = os.pread(self._log, 300, max(0, os.fstat(self._log).st_size - 300)).decode(errors="replace")
        if last_line := said.strip().rpartition("\n")[2]:
            how += f" after writing {last_line!r}"
        return WorkerLost(Reason.CRASH, f"the decoder {how}")


def import_path() -> list[str]:
    return [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]


def _end(child: subprocess.Popen[bytes], descriptors: contextlib.ExitStack) -> None:
    child.kill()
    # A process that waits on a dead mount can't die until the kernel lets it.
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(2)
    descriptors.close()


def _disown_all() -> None:
    """In a forked child: the workers are the parent's, so let go of them without a signal."""
    global _starting
    _starting = threading.RLock()
    for process in list(_living):
        process._child.returncode = 0
        process._turn = threading.RLock()
        process._release()


_starting = threading.RLock()
_living: weakref.WeakSet[Process] = weakref.WeakSet()
os.register_at_fork(
    before=lambda: _starting.acquire(),
    after_in_parent=lambda: _starting.release(),
    after_in_child=_disown_all,
)
