"""Messages between a supervisor and its worker: pickles with a length in front."""

from __future__ import annotations

import mmap
import pickle
import socket
from collections.abc import Callable
from typing import Any

PULSE_BYTES = mmap.ALLOCATIONGRANULARITY
"""The shared memory starts with the worker's pulse. Frames follow."""
KEPT_BYTES = 64 << 20
"""Memory for more frames than this is given back after use."""

Idle = Callable[[], object]
"""Called whenever the channel's timeout passes. It may raise."""


def send(channel: socket.socket, message: object, idle: Idle = bool) -> None:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    rest = memoryview(len(body).to_bytes(8) + body)
    while rest:
        try:
            rest = rest[channel.send(rest, getattr(socket, "MSG_NOSIGNAL", 0)) :]
        except TimeoutError:
            idle()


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
