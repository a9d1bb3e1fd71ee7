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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from sureframe.errors import MachineError, Reason, StorageError, SureframeError, UnforeseenError
from sureframe.forks import Locked, no_fork
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec
from sureframe.runtime.process import WorkerInterrupted, WorkerLost, WorkerProcess
from sureframe.storage.block_cache import FetchAll
from sureframe.storage.heartbeat import Heartbeat, Stage, Wait
from sureframe.storage.retry import transient
from sureframe.threads import Cancelled, is_given_up, raise_if_set
from sureframe.worker.protocol import channel
from sureframe.worker.protocol.frame_buffer import FrameBuffer, SharedPlace
from sureframe.worker.protocol.messages import (
    Answer,
    CloseFile,
    Done,
    Envelope,
    Failed,
    Frames,
    ReadRanges,
    ReadRequest,
    Request,
)

R = TypeVar("R")

TICK = 0.1
"""Seconds between checks on a busy worker. Each check takes a core, and its caches, from the decoder."""
_LONGEST_START = 120
_LONGEST_CACHE_WAIT = 5.0
_LONGEST_MOVE = 30.0
"""Seconds beyond the timeout in which to normalise, store or copy even the largest result."""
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


class Endpoint(NamedTuple):
    """The caller's side of one step: where its source's bytes come from, and where its frames go."""

    fetch_all: FetchAll
    buffer: FrameBuffer


class _FramesFile:
    """A file that the worker writes frames to. The mapping is kept, since a copy from it is quicker than a read."""

    def __init__(self, descriptor: int, start: int) -> None:
        self.descriptor = descriptor
        self._start = start
        self._map: mmap.mmap | None = None

    def copy_to(self, out: Pixels, array: ArraySpec, offset: int) -> None:
        if not out.size:
            return
        if self._map is None or len(self._map) < offset + out.nbytes:
            size = os.fstat(self.descriptor).st_size - self._start
            self._map = mmap.mmap(
                self.descriptor, size, channel.MAPPED_AT_ONCE, mmap.PROT_READ, offset=self._start
            )
        out[:] = array.over(self._map, offset)

    def unmap_if_large(self) -> bool:
        is_large = self._map is not None and len(self._map) > channel.KEPT_BYTES
        if is_large:
            self.unmap()
        return is_large

    def unmap(self) -> None:
        self._map = None


class Connection(Locked):
    def __init__(self, process: WorkerProcess, cancelled: threading.Event | None) -> None:
        """Start a session, and wait until it is ready. Raises WorkerLost or OSError if it can't start."""
        self.process = process
        self.stage_of_failure = Stage.INDEX
        self._needs_closing = False
        self._is_stopping = False
        """The session has been told to stop its request."""
        channel.fill_standard_descriptors()
        with no_fork(), contextlib.ExitStack() as ours:
            self._socket, theirs = socket.socketpair()
            ours.enter_context(self._socket)
            with theirs:
                self._memory = channel.anonymous_file()
                ours.callback(os.close, self._memory)
                self._arena = _FramesFile(self._memory, channel.HEARTBEAT_BYTES)
                ours.callback(self._arena.unmap)
                self._outbox = _FramesFile(channel.anonymous_file(), 0)
                ours.callback(os.close, self._outbox.descriptor)
                ours.callback(self._outbox.unmap)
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

    def call(self, request: Request[R], endpoints: Sequence[Endpoint], deadlines: Deadlines) -> R:
        """Send a request, and serve the worker's reads until it answers."""
        with self._exchange():
            # A self-test serves the other samples too, so it is left to finish.
            watchdog = self._watchdog(deadlines, may_stop=isinstance(request, ReadRequest))
            places, descriptors = self._places_for(endpoints)
            channel.send(self._socket, Envelope(request, places), watchdog, descriptors)
            reply = channel.receive_reply(self._socket, watchdog)
            while isinstance(reply, ReadRanges):
                channel.send(self._socket, self._read(endpoints[reply.step].fetch_all, reply), watchdog)
                watchdog()
                reply = channel.receive_reply(self._socket, watchdog)
            if isinstance(request, ReadRequest) and isinstance(reply, Done):
                self._collect(reply.value, endpoints)
        if self._is_stopping:
            self._set_stopping(False)
            raise Cancelled("the call was given up")  # Whatever the answer is, it is no evidence.
        answer: R = _value_of(reply)
        return answer

    def close_file(self) -> None:
        """Tell the worker to close its video, without waiting."""
        if not self._needs_closing or not self._close.alive:
            return
        with contextlib.suppress(SureframeError, Cancelled), self._exchange():
            self._needs_closing = False
            channel.send(self._socket, CloseFile(), self._watchdog(Deadlines(1, 1)))

    def close(self) -> None:
        """Close the descriptors, once the process is dead. A request still under way closes them itself."""
        if self._lock.acquire(timeout=1):
            self._close()
            self._lock.release()

    def _read(self, fetch_all: FetchAll, wanted: ReadRanges) -> Done[list[bytes]] | Failed:
        try:
            return Done(fetch_all(wanted.ranges))
        except StorageError as error:
            return Failed(error)
        except Cancelled as error:
            if not self.process.is_shared:
                raise
            self._set_stopping(True)
            return Failed(StorageError(Reason.UNREACHABLE, str(error)))

    def _set_stopping(self, is_stopping: bool) -> None:
        """Killing a shared process would cost its other samples, so its session is told to stop at the next beat."""
        with self._lock:
            self._is_stopping = is_stopping
            if self._close.alive:
                os.pwrite(self._memory, struct.pack("q", is_stopping), Heartbeat.STOP_OFFSET)

    def _places_for(self, endpoints: Sequence[Endpoint]) -> tuple[list[SharedPlace | None], list[int]]:
        """Each step's place as an Envelope has it, and the descriptors that go with them."""
        descriptors = [self._outbox.descriptor]
        places: list[SharedPlace | None] = []
        for endpoint in endpoints:
            place = endpoint.buffer.shared()
            if place is not None:
                self._needs_closing |= place.row is None  # The worker maps a ring until it is told to close.
                if place.descriptor not in descriptors:
                    descriptors.append(place.descriptor)
                place = SharedPlace(descriptors.index(place.descriptor), place.offset, place.row)
            places.append(place)
        if len(places) <= 1 and len(descriptors) == 1:
            return places, []
        return places, descriptors

    def _collect(self, answers: list[Answer], endpoints: Sequence[Endpoint]) -> None:
        """Give each answer its pixels. Those that the worker couldn't put in the caller's memory are copied there."""
        self._needs_closing |= answers[-1].is_open
        for answer, endpoint in zip(answers, endpoints, strict=True):
            frames = answer.outcome
            if not isinstance(frames, Frames):
                continue
            frames.pixels = endpoint.buffer.allocate(frames.array)
            if frames.place == "arena":
                self._arena.copy_to(frames.pixels, frames.array, frames.offset)
            elif frames.place == "outbox":
                self._outbox.copy_to(frames.pixels, frames.array, frames.offset)
            if frames.pixels.nbytes > channel.KEPT_BYTES:
                self._needs_closing = True  # That makes the worker free its arena.
        self._arena.unmap_if_large()
        if self._outbox.unmap_if_large():
            os.ftruncate(self._outbox.descriptor, 0)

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
                if self._close.alive:
                    self.stage_of_failure = Stage(self._heartbeat()[4])
                self._close()
                raise

    def _heartbeat(self) -> tuple[int, ...]:
        return struct.unpack("5q", os.pread(self._memory, Heartbeat.STOP_OFFSET, 0))

    def _watchdog(self, deadlines: Deadlines, *, may_stop: bool = False) -> Callable[[], None]:
        """A function that reads this session's heartbeat, and raises once a deadline has passed."""
        last_beats = None
        quiet = 0.0
        checked = time.monotonic()
        halfway: tuple[float, float] | None = None

        def check() -> None:
            nonlocal last_beats, quiet, checked, halfway
            if not self.process.is_shared:
                raise_if_set(deadlines.cancelled)
            elif may_stop and is_given_up(deadlines.cancelled):
                self._set_stopping(True)
            beats, waiting, starting, own_file, _ = self._heartbeat()
            if beats == last_beats and not self.process.alive:
                raise EOFError
            now = time.monotonic()
            limit = max(deadlines.timeout, _LONGEST_START if starting else 0)
            # Time in which this process was itself suspended, or reading for the worker, doesn't count.
            quiet += min(now - checked, 2 * TICK)
            if beats != last_beats:
                quiet = 0.0
            last_beats = beats
            checked = now
            if own_file == Wait.INDEX_CACHE and quiet > min(deadlines.stall, _LONGEST_CACHE_WAIT):
                raise CacheStalled(Reason.UNREACHABLE, f"the index cache gave nothing for {quiet:.0f} s")
            if own_file == Wait.OUTPUT and quiet > max(limit, deadlines.stall):
                raise MachineError(Reason.UNREACHABLE, f"the output's storage took nothing for {quiet:.0f} s")
            if own_file == Wait.MOVING_FRAMES and quiet > limit + _LONGEST_MOVE:
                raise WorkerInterrupted(Reason.TIMEOUT, f"the worker handed over no frames for {quiet:.0f} s")
            if waiting and quiet > deadlines.stall:
                message = f"storage gave nothing for {deadlines.stall:g} s"
                # Another sample that hangs with the GIL held makes a finished read look like a stalled one.
                raise transient(message) if deadlines.alone else WorkerLost(Reason.TIMEOUT, message)
            # The CPU time from halfway to the deadline tells a hang from a process that gets no CPU.
            if quiet <= limit / 2:
                halfway = None
            elif halfway is None:
                halfway = now, self.process.activity()[1]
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
