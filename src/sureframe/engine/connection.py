"""The caller's end of one session in a worker process. It enforces each request's deadlines."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from sureframe.engine.process import WorkerInterrupted, WorkerLost, WorkerProcess
from sureframe.errors import MachineError, Reason, StorageError, SureframeError, UnforeseenError
from sureframe.forks import Locked, no_fork
from sureframe.ipc import channel
from sureframe.ipc.messages import (
    CloseFile,
    Decoded,
    DecodeRequest,
    Done,
    Failed,
    GroupDone,
    GroupRequest,
    ReadRanges,
    Request,
)
from sureframe.picture.convert import Pixels
from sureframe.picture.output import ArraySpec
from sureframe.storage.block_cache import FetchAll
from sureframe.storage.heartbeat import Heartbeat, Wait
from sureframe.storage.retry import transient
from sureframe.threads import Cancelled, raise_if_set

R = TypeVar("R")

TICK = 0.1
"""Seconds between checks on a busy worker. Each check takes a core, and its caches, from the decoder."""
_LONGEST_START = 120
_LONGEST_CACHE_WAIT = 5.0
_STARVED_SHARE = 0.05
"""A runnable process that gets less of a CPU than this is being held back, and has not hung."""


class CacheStalled(StorageError):
    """The index cache's storage doesn't answer."""


@dataclass(frozen=True)
class Deadlines:
    """How many seconds a request may go without progress."""

    timeout: float
    """While the worker decodes."""
    stall: float
    """While the worker waits for storage."""
    cancelled: threading.Event | None = None
    alone: bool = True
    """No other sample is in the process, so a hang or a crash can only be this one's."""


class Connection(Locked):
    def __init__(self, process: WorkerProcess, cancelled: threading.Event | None) -> None:
        """Start a session, and wait until it is ready. Raises WorkerLost or OSError if it can't start."""
        self.process = process
        self._frames: list[mmap.mmap] = []
        self._needs_closing = False
        channel.fill_standard_descriptors()
        with no_fork(), contextlib.ExitStack() as ours:
            self._socket, theirs = socket.socketpair()
            ours.enter_context(self._socket)
            with theirs:
                self._memory = channel.anonymous_file()
                ours.callback(os.close, self._memory)
                ours.callback(self._frames.clear)
                os.ftruncate(self._memory, channel.HEARTBEAT_BYTES)
                # If the process has ended, closing its end of the socket makes the wait below report that.
                with contextlib.suppress(OSError):
                    process.add_session(theirs.fileno(), self._memory)
            self._socket.settimeout(TICK)
            self._close = weakref.finalize(self, ours.pop_all().close)
            super().__init__()
        with self._exchange():
            channel.receive(self._socket, self._watchdog(Deadlines(_LONGEST_START, 0, cancelled)))
        process.has_served = True

    def call(self, request: Request[R], fetch_all: FetchAll, deadlines: Deadlines, out: Pixels | None) -> R:
        """Send a request, and serve the worker's reads until it answers. Decoded frames end up in ``out``."""
        with self._exchange():
            watchdog, self._needs_closing = self._watchdog(deadlines), True
            channel.send(self._socket, request, watchdog)
            if isinstance(request, DecodeRequest) and request.shared is not None:
                channel.send_descriptors(self._socket, [request.shared.descriptor], watchdog)
            while isinstance(reply := channel.receive(self._socket, watchdog), ReadRanges):
                channel.send(self._socket, _read(fetch_all, reply), watchdog)
                watchdog()
            has_frames = (
                isinstance(reply, Done) and isinstance(reply.value, Decoded) and not reply.value.is_on_gpu
            )
            if (
                has_frames
                and isinstance(request, DecodeRequest)
                and request.shared is None
                and out is not None
            ):
                self._copy_frames([(request.array, 0, out)], request.array.nbytes)
        answer: R = _value_of(reply)
        return answer

    def read_group(self, request: GroupRequest, deadlines: Deadlines, outs: list[Pixels]) -> GroupDone:
        arrays, size = request.arrays()
        with self._exchange():
            watchdog = self._watchdog(deadlines)
            self._needs_closing |= size > channel.KEPT_BYTES
            channel.send(self._socket, request, watchdog)
            if isinstance(reply := channel.receive(self._socket, watchdog), Done):
                self._copy_frames([(*array, out) for array, out in zip(arrays, outs, strict=True)], size)
        done: GroupDone = _value_of(reply)
        return done

    def close_file(self) -> None:
        """Tell the worker to close its video, without waiting."""
        if not self._needs_closing:
            return
        with contextlib.suppress(SureframeError, Cancelled), self._exchange():
            self._needs_closing = False
            channel.send(self._socket, CloseFile(), self._watchdog(Deadlines(1, 1)))

    def close(self) -> None:
        """Close the descriptors, once the process is dead. A request still under way closes them itself."""
        if self._lock.acquire(timeout=1):
            self._close()
            self._lock.release()

    def _copy_frames(self, arrays: list[tuple[ArraySpec, int, Pixels]], size: int) -> None:
        """The mapping is kept for the next sample, since a copy from it takes half as long as a read."""
        if not size:
            return
        if not self._frames or len(self._frames[0]) < size:
            flags, offset = channel.MAPPED_AT_ONCE, channel.HEARTBEAT_BYTES
            self._frames[:] = [mmap.mmap(self._memory, size, flags, mmap.PROT_READ, offset=offset)]
        for array, at, out in arrays:
            out[:] = array.over(self._frames[0], at)
        if size > channel.KEPT_BYTES:
            self._frames.clear()

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """Whatever interrupts an exchange leaves the worker in an unknown state, so its process is killed."""
        with self._lock:
            try:
                try:
                    if not self._close.alive:
                        raise EOFError
                    yield
                except (EOFError, ConnectionError):
                    raise self.process.exit_error() from None
                except channel.Undecodable as error:
                    raise UnforeseenError(
                        Reason.DECODE_FAILED, f"the worker's answer can't be read: {error}"
                    ) from None
            except BaseException:
                self.process.kill()
                self._close()
                raise

    def _watchdog(self, deadlines: Deadlines) -> Callable[[], None]:
        """A function that reads this session's heartbeat, and raises once a deadline has passed."""
        last_beats, quiet, checked = None, 0.0, time.monotonic()
        halfway: tuple[float, float] | None = None

        def check() -> None:
            nonlocal last_beats, quiet, checked, halfway
            raise_if_set(deadlines.cancelled)
            if not self.process.alive:
                raise EOFError
            beats, waiting, starting, own_file = struct.unpack(
                "qqqq", os.pread(self._memory, Heartbeat.BYTES, 0)
            )
            now, limit = time.monotonic(), max(deadlines.timeout, _LONGEST_START if starting else 0)
            # Time in which this process was itself suspended, or reading for the worker, doesn't count.
            quiet = quiet + min(now - checked, 2 * TICK) if beats == last_beats else 0.0
            last_beats, checked = beats, now
            if own_file == Wait.INDEX_CACHE and quiet > min(deadlines.stall, _LONGEST_CACHE_WAIT):
                raise CacheStalled(Reason.UNREACHABLE, f"the index cache gave nothing for {quiet:.0f} s")
            if own_file == Wait.OUTPUT and quiet > max(limit, deadlines.stall):
                raise MachineError(Reason.UNREACHABLE, f"the output's storage took nothing for {quiet:.0f} s")
            if waiting and quiet > deadlines.stall:
                message = f"storage gave nothing for {deadlines.stall:g} s"
                # Another sample that hangs with the GIL held makes a finished read look like a stalled one.
                raise transient(message) if deadlines.alone else WorkerLost(Reason.TIMEOUT, message)
            halfway = None if quiet <= limit / 2 else halfway or (now, self.process.activity()[1])
            if halfway and not waiting and not own_file and quiet > limit:
                raise self._why_hung(
                    f"the decoder made no progress for {limit:g} s", now - halfway[0], halfway[1]
                )

        return check

    def _why_hung(self, message: str, seconds: float, cpu_before: float) -> WorkerLost:
        state, cpu = self.process.activity()
        causes = {"T": "was stopped", "t": "was stopped", "D": "was waiting for a disk"}
        if state == "R" and seconds >= 1 and cpu - cpu_before < _STARVED_SHARE * seconds:
            causes[state] = "got no CPU"
        if state in causes:
            return WorkerInterrupted(Reason.TIMEOUT, f"{message}, since it {causes[state]}")
        return WorkerLost(Reason.TIMEOUT, message)

    def _after_fork(self) -> None:
        super()._after_fork()
        self._close()


def _value_of(reply: object) -> Any:
    if isinstance(reply, Failed):
        raise reply.error
    assert isinstance(reply, Done)
    return reply.value


def _read(fetch_all: FetchAll, wanted: ReadRanges) -> Done[list[bytes]] | Failed:
    try:
        return Done(fetch_all(wanted.ranges))
    except StorageError as error:
        return Failed(error)
