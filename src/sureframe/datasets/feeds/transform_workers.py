"""Processes that run the user's transform, so that the training thread doesn't.

They are forked, as a DataLoader's workers are, so a transform need not pickle. Threads would not do: a transform draws
from the global random states, which the training thread is using too. Tensors cross a socket, and not /dev/shm.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import queue
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch

from sureframe.events import emit
from sureframe.forks import Locked, no_fork
from sureframe.worker.protocol import channel


class TransformTraceback(Exception):
    """The cause of an error that a transform raised in a worker. Its text is the worker's traceback."""


class TransformWorkers(Locked):
    """Each call of ``function`` runs in one of ``count`` processes.

    Whenever ``patience`` seconds pass with one call unanswered, there is a warning. No call is cut short, since only
    the user knows how long a transform may take.
    """

    def __init__(self, function: Callable[..., Any], count: int, patience: float) -> None:
        super().__init__()
        self._function = function
        self._patience = patience
        self._is_closed = False
        self._busy_since: dict[socket.socket, float] = {}
        self._children: dict[socket.socket, int] = {}
        self._idle: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(count, "sureframe-transform")
        for _ in range(count):
            self._idle.put(self._fork())

    def map(self, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        futures = [self._threads.submit(self._call, arguments) for arguments in calls]
        while wait(futures, self._patience / 2).not_done and not self._is_closed:
            self._look_for_stalls()
        return [future.result() for future in futures]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            children = list(self._children)
        for connection in children:
            self._end(connection)
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _look_for_stalls(self) -> None:
        """A worker that a signal has stopped is killed, and so replaced."""
        now = time.monotonic()
        with self._lock:
            for connection, pid in self._children.items():
                seconds = now - self._busy_since.get(connection, now)
                if seconds < self._patience:
                    continue
                self._busy_since[connection] = now
                message = f"a transform worker has spent another {seconds:.0f} s on one clip"
                with contextlib.suppress(OSError):
                    if os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None:
                        message = "a transform worker was stopped by a signal, and is being replaced"
                        os.kill(pid, signal.SIGKILL)
                emit("warning", "transform_stalled", process=pid, message=message)

    def _call(self, arguments: tuple[Any, ...]) -> Any:
        """A worker that dies, as by the OOM killer, is replaced, and the call gets one more try."""
        connection = self._idle.get()
        try:
            for is_last in (False, True):
                try:
                    value, error, text = self._ask(connection, arguments)
                    break
                except (EOFError, OSError):
                    how = self._end(connection)
                    connection = self._fork()
                    if is_last:
                        raise RuntimeError(
                            f"a transform worker died twice on one clip, last with {how}"
                        ) from None
        finally:
            self._idle.put(connection)
        if error is not None:
            raise error from TransformTraceback(text)
        return value

    def _ask(self, connection: socket.socket, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            self._busy_since[connection] = time.monotonic()
        try:
            _send(connection, arguments)
            return _receive(connection)
        finally:
            with self._lock:
                del self._busy_since[connection]

    def _fork(self) -> socket.socket:
        with no_fork(), self._lock:
            if self._is_closed:
                raise RuntimeError("the loader was closed")
            channel.fill_standard_descriptors()
            ours, theirs = socket.socketpair()
            self._children[ours] = 0
            pid = os.fork()
            if not pid:
                try:
                    _serve(theirs, self._function)
                finally:
                    os._exit(0)
            theirs.close()
            self._children[ours] = pid
        return ours

    def _end(self, connection: socket.socket) -> str:
        with self._lock:
            pid = self._children.pop(connection, None)
        if pid is None:
            return ""
        with connection, contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            return f"status {os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])}"
        return "an unknown status"

    def _after_fork(self) -> None:
        # A worker ends when its socket closes, so no other child may hold that open.
        super()._after_fork()
        for connection in self._children:
            connection.close()
        self._children = {}
        self._is_closed = True


def _serve(connection: socket.socket, function: Callable[..., Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    while True:
        arguments = _receive(connection)
        try:
            parts = _pickled((function(*arguments), None, ""))
        except Exception as error:
            text = "\n" + "".join(traceback.format_exception(error))
            try:
                parts = _pickled((None, pickle.loads(pickle.dumps(error)), text))
            except Exception:
                parts = _pickled((None, RuntimeError(f"the transform raised {error!r}"), text))
        _send_parts(connection, parts)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.numel():
            return NotImplemented
        flat = value.detach().as_subclass(torch.Tensor).contiguous().view(-1).view(torch.uint8)
        return _tensor, (flat.numpy(), value.dtype, tuple(value.shape))


def _tensor(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)


def _pickled(message: object) -> list[memoryview]:
    """The pickle, then its arrays. They are kept apart so that no copy is made while the GIL is held."""
    body = io.BytesIO()
    buffers = list[pickle.PickleBuffer]()
    _Pickler(body, 5, buffer_callback=buffers.append).dump(message)
    return [body.getbuffer(), *(buffer.raw() for buffer in buffers)]


def _send(connection: socket.socket, message: object) -> None:
    _send_parts(connection, _pickled(message))


def _send_parts(connection: socket.socket, parts: list[memoryview]) -> None:
    channel.send(connection, [len(part) for part in parts])
    for part in parts:
        connection.sendall(part, socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket) -> Any:
    lengths: Any = channel.receive(connection)
    parts = [np.empty(length, np.uint8) for length in lengths]
    for part in parts:
        rest = part.data
        while rest:
            count = connection.recv_into(rest, 0, socket.MSG_WAITALL)
            if not count:
                raise EOFError
            rest = rest[count:]
    return pickle.loads(parts[0].data, buffers=parts[1:])
