"""The main loop of a worker process."""

from __future__ import annotations

import fcntl
import functools
import gc
import math
import mmap
import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from sureframe.backends.protocol import Backend
from sureframe.container.demuxer import NoSuchStream
from sureframe.errors import BackendError, Reason, StorageError, SureframeError
from sureframe.ipc import channel, ring
from sureframe.picture.convert import Pixels
from sureframe.storage.heartbeat import Heartbeat
from sureframe.worker.session import Session

_LONGEST_LOG = 1 << 20


class _Arena:
    """Memory that the supervisor copies frames from. It is reused, since touching new pages is slow."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._map: mmap.mmap | None = None
        self._borrowed: tuple[int, mmap.mmap] | None = None

    def array(self, shape: tuple[int, ...]) -> Pixels:
        size = math.prod(shape)
        if self._map is None or len(self._map) < size:
            try:
                os.ftruncate(self._descriptor, channel.HEARTBEAT_BYTES + size)
                self._map = mmap.mmap(self._descriptor, size, offset=channel.HEARTBEAT_BYTES)
            except OSError as error:
                raise BackendError(Reason.OUT_OF_MEMORY, f"no shared memory for frames: {error}") from error
        return np.frombuffer(self._map, np.uint8, size).reshape(shape)

    def borrowed(self, descriptor: int, offset: int, shape: tuple[int, ...]) -> Pixels:
        """Part of the supervisor's own memory. Closes the descriptor."""
        try:
            identity = os.fstat(descriptor).st_ino
            if self._borrowed is None or self._borrowed[0] != identity:
                self._borrowed = identity, ring.mapped(descriptor)
        except OSError as error:
            raise BackendError(Reason.OUT_OF_MEMORY, f"no shared memory for frames: {error}") from error
        finally:
            os.close(descriptor)
        return np.ndarray(shape, np.uint8, self._borrowed[1], offset)

    def trim(self) -> None:
        """Call it between videos, so that one can never write to another's frames."""
        self._borrowed = None
        if self._map is not None and len(self._map) > channel.KEPT_BYTES:
            self._map = None
            os.ftruncate(self._descriptor, channel.HEARTBEAT_BYTES)


def main(channel_fd: int, memory_fd: int, lifeline_fd: int) -> None:
    _die_with_supervisor(lifeline_fd)
    if sys.platform == "linux" and os.sched_getscheduler(0) in (os.SCHED_FIFO, os.SCHED_RR):
        # Spinning at the caller's real-time priority, it would never let the supervisor run.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    connection, arena, turn = socket.socket(fileno=channel_fd), _Arena(memory_fd), threading.Lock()
    connection.setblocking(True)
    heartbeat = Heartbeat(memoryview(mmap.mmap(memory_fd, Heartbeat.BYTES)).cast("q"))
    session = Session(heartbeat, is_worker=True)

    def fetch(at: int, count: int) -> bytes:
        with turn:
            channel.send(connection, ("read", (at, count)))
            reply: bytes | StorageError = channel.receive(connection)
        if isinstance(reply, StorageError):
            raise reply
        return reply

    def answer(verb: str, target: Any, index: Any, *rest: Any) -> object:
        if verb == "index":
            return session.index(target, fetch)
        if verb == "apply":
            return session.apply(target, fetch, index, rest[0])
        task, backend, path, shape = rest
        if ring_offset := task.window_block and task.window_block.ring_offset:
            out = arena.borrowed(channel.receive_descriptor(connection), ring_offset.offset, shape)
        else:
            out = arena.array(shape)
        sys.path += [folder for folder in path if folder not in sys.path]
        with heartbeat.starting():
            task = replace(task, backend=_backend(backend))
        return session.decode(target, fetch, index, task, out)

    gc.freeze()  # The collector need never look at the imported modules again.
    try:
        channel.send(connection, ("done", None))
        while True:
            request = channel.receive(connection)
            if request is None:
                session.close()
                arena.trim()
                if os.fstat(2).st_size > _LONGEST_LOG:
                    os.ftruncate(2, 0)
                continue
            try:
                channel.send(connection, ("done", answer(*request)))
            except (SureframeError, NoSuchStream) as error:
                channel.send(connection, ("failed", error))
    except (EOFError, ConnectionError):
        os._exit(0)


@functools.lru_cache(maxsize=16)
def _backend(pickled: bytes) -> Backend:
    try:
        backend: Backend = pickle.loads(pickled)
    except Exception as error:
        raise BackendError(Reason.NOT_INSTALLED, f"a worker can't import it: {error!r}") from error
    return backend


def _die_with_supervisor(lifeline: int) -> None:
    """Only the supervisor holds the pipe's other end, so it closes however the supervisor ends."""
    if sys.platform == "linux":
        # The kernel sends the signal, so it works while native code spins with the GIL held.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        deadlines = select.poll()
        deadlines.register(lifeline)
        if deadlines.poll(0):
            os._exit(0)
    else:
        threading.Thread(target=lambda: os._exit(len(os.read(lifeline, 1))), daemon=True).start()
