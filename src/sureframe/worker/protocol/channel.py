"""The transport between the caller and a worker: pickles with a length in front, and file descriptors."""

from __future__ import annotations

import array
import copyreg
import io
import mmap
import os
import pickle
import socket
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

HEARTBEAT_BYTES = mmap.ALLOCATIONGRANULARITY
"""A session's shared memory starts with its heartbeat. Frames follow."""
KEPT_BYTES = 64 << 20
"""Shared memory for more frames than this is given back after use."""
MAPPED_AT_ONCE = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
"""The mmap flags for memory that will all be used, where a page fault for each page would cost more."""

EXIT_ON_EXCEPTION = 70
EXIT_WITHOUT_MEMORY = 71
"""A worker's exit statuses after a Python exception outside a request."""

_HEADER = 8
_USUAL_MESSAGE = 64 << 10
_SMALL_ARRAY = 4096
_MOST_DESCRIPTORS = 253
"""The most that Linux sends at once: the outbox, and a ring, or a batch for each of a row's videos."""
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

OnTimeout = Callable[[], object]
"""Called whenever the socket's timeout passes. It raises to give up."""


class Undecodable(Exception):
    """A message names classes that this process lacks, or has in another form."""


def send(
    channel: socket.socket, message: object, on_timeout: OnTimeout = bool, descriptors: Sequence[int] = ()
) -> None:
    """The descriptors go with the first bytes, and the other end takes them with ``receive_request``."""
    body = _encoded(message)
    rest = memoryview(len(body).to_bytes(_HEADER) + body)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))] if descriptors else []
    while rest:
        try:
            rest = rest[channel.sendmsg([rest], rights, _NO_SIGNAL) :]
            rights = []
        except TimeoutError:
            on_timeout()


def receive(channel: socket.socket, on_timeout: OnTimeout = bool) -> object:
    length = int.from_bytes(_receive_rest(channel, b"", _HEADER, on_timeout))
    return _decoded(_receive_rest(channel, b"", length, on_timeout))


def receive_reply(channel: socket.socket, on_timeout: OnTimeout) -> object:
    """Only one message may be on its way, since this takes all that has come.

    Each call to the socket gives up the GIL, and the user's thread may then keep it for milliseconds.
    """
    start = b""
    while len(start) < _HEADER:
        try:
            part = channel.recv(_USUAL_MESSAGE)
        except TimeoutError:
            on_timeout()
            continue
        if not part:
            raise EOFError
        start += part
    length = int.from_bytes(start[:_HEADER])
    return _decoded(_receive_rest(channel, start[_HEADER:], length, on_timeout))


def receive_request(channel: socket.socket) -> tuple[object, list[int]]:
    """A worker's next message, with the descriptors that came with it."""
    start, descriptors, _, _ = socket.recv_fds(channel, _HEADER, _MOST_DESCRIPTORS)
    length = int.from_bytes(_receive_rest(channel, start, _HEADER, bool))
    return _decoded(_receive_rest(channel, b"", length, bool)), descriptors


def _encoded(message: object) -> bytes:
    body = io.BytesIO()
    pickler = pickle.Pickler(body, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _reduce_array}
    pickler.dump(message)
    return body.getvalue()


def _reduce_array(values: NDArray[Any]) -> Any:
    """Each answer has three small arrays, for which NumPy's own form takes several times as long."""
    if values.dtype.kind in "bif" and 0 < values.nbytes <= _SMALL_ARRAY:
        return np.ndarray, (values.shape, values.dtype.str, bytearray(values.tobytes()))
    return values.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _decoded(body: bytearray) -> object:
    try:
        return pickle.loads(body)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise Undecodable(f"{type(error).__name__}: {error}") from error


def send_descriptors(
    channel: socket.socket, descriptors: Sequence[int], on_timeout: OnTimeout = bool
) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
    while True:
        try:
            channel.sendmsg([b"\0"], [rights], _NO_SIGNAL)
            return
        except TimeoutError:
            on_timeout()


def receive_descriptors(channel: socket.socket, count: int) -> list[int]:
    descriptors = socket.recv_fds(channel, 1, count)[1]
    if len(descriptors) < count:
        raise EOFError
    return descriptors


def fill_standard_descriptors() -> None:
    """If stdin, stdout or stderr is closed, one of our descriptors would get its number, and be taken for it."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def anonymous_file() -> int:
    """A file with no name. A memfd doesn't count against /dev/shm, and is freed with its last holder."""
    fill_standard_descriptors()
    if hasattr(os, "memfd_create"):
        return os.memfd_create("sureframe")
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


def _receive_rest(channel: socket.socket, start: bytes, count: int, on_timeout: OnTimeout) -> bytearray:
    """``count`` bytes, of which ``start`` has come already."""
    data = bytearray(count)
    data[: len(start)] = start
    rest = memoryview(data)[len(start) :]
    while rest:
        try:
            received = channel.recv_into(rest)
        except TimeoutError:
            on_timeout()
            continue
        if not received:
            raise EOFError
        rest = rest[received:]
    return data
