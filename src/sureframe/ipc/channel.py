"""What passes between a supervisor and its worker: pickles with a length in front, and shared files."""

from __future__ import annotations

import array
import mmap
import os
import pickle
import socket
import tempfile
from collections.abc import Callable
from typing import Any

HEARTBEAT_BYTES = mmap.ALLOCATIONGRANULARITY
"""The shared memory starts with the worker's pulse. Frames follow."""
KEPT_BYTES = 64 << 20
"""Memory for more frames than this is given back after use."""
MAPPED_AT_ONCE = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
"""Flags for memory that will all be used. A fault for each page costs more."""

_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)

Idle = Callable[[], object]
"""Called whenever the channel's timeout passes. It may raise."""


def send(channel: socket.socket, message: object, idle: Idle = bool) -> None:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    rest = memoryview(len(body).to_bytes(8) + body)
    while rest:
        try:
            rest = rest[channel.send(rest, _NO_SIGNAL) :]
        except TimeoutError:
            idle()


def send_descriptor(channel: socket.socket, descriptor: int, idle: Idle) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [descriptor])
    while True:
        try:
            channel.sendmsg([b"\0"], [rights], _NO_SIGNAL)
            return
        except TimeoutError:
            idle()


def receive_descriptor(channel: socket.socket) -> int:
    for descriptor in socket.recv_fds(channel, 1, 1)[1]:
        return descriptor
    raise EOFError


def scratch() -> int:
    """A nameless file. A memfd doesn't count against /dev/shm, and goes when its last holder does."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("sureframe")
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    return descriptor


def receive(channel: socket.socket, idle: Idle = bool) -> Any:
    return pickle.loads(_exactly(channel, int.from_bytes(_exactly(channel, 8, idle)), idle))


def _exactly(channel: socket.socket, count: int, idle: Idle) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        try:
            received = channel.recv_into(rest)
        except TimeoutError:
            idle()
            continue
        if not received:
            raise EOFError
        rest = rest[received:]
    return data
