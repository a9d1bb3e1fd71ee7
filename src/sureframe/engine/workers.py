"""The two places where a session can run: in the caller's process, or in a worker."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from sureframe.backends.pyav import PyAV
from sureframe.decode.video import Video
from sureframe.engine.process import Cancelled, Deadlines, Process, import_path
from sureframe.index.frame_index import FrameIndex
from sureframe.ipc.ring import RingOffset
from sureframe.picture.convert import Pixels
from sureframe.storage.block_cache import Fetch
from sureframe.storage.heartbeat import Heartbeat
from sureframe.worker.session import DecodeRequest, OpenRequest, Session

T = TypeVar("T")


@dataclass(frozen=True)
class Call:
    target: OpenRequest
    fetch: Fetch
    deadlines: Deadlines


class InProcessWorker:
    """Methods are a Session's. ``index`` is the one that the caller is working from."""

    def __init__(self) -> None:
        self._session = Session(Heartbeat(), is_worker=False)
        self._index: FrameIndex | None = None

    def index(self, call: Call) -> FrameIndex:
        self._index = self._session.index(call.target, call.fetch)
        return self._index

    def decode(self, call: Call, index: FrameIndex, task: DecodeRequest, out: Pixels) -> FrameIndex | None:
        surer = self._session.decode(
            call.target, call.fetch, None if index is self._index else index, task, out
        )
        self._index = surer or index
        return surer

    def apply(self, call: Call, index: FrameIndex, job: Callable[[Video], T]) -> T:
        return self._session.apply(call.target, call.fetch, None if index is self._index else index, job)

    def close_file(self) -> None:
        """Close the file."""
        self._index = None
        self._session.close()

    def renew(self) -> None:
        """Start afresh, as far as is possible."""
        self.close_file()


class SubprocessWorker:
    """As Inline. It starts a process when it has none, so a call after a crash runs in a new one."""

    def __init__(self) -> None:
        self._process: Process | None = None
        self._index: FrameIndex | None = None
        self.retired = False

    def index(self, call: Call) -> FrameIndex:
        index: FrameIndex = self._call("index", call, None)
        self._index = index
        return index

    def decode(self, call: Call, index: FrameIndex, task: DecodeRequest, out: Pixels) -> FrameIndex | None:
        # The backend travels as bytes, so that the worker can keep one instance and report a failed import.
        path = [] if type(task.backend).__module__.startswith("sureframe.") else import_path()
        rest = replace(task, backend=PyAV()), pickle.dumps(task.backend), path, out.shape
        ring_offset = task.window_block and task.window_block.ring_offset
        surer: FrameIndex | None = self._call("decode", call, index, *rest, out=ring_offset or out)
        self._index = surer or index
        return surer

    def apply(self, call: Call, index: FrameIndex, job: Callable[[Video], T]) -> T:
        result: T = self._call("apply", call, index, job)
        return result

    def close_file(self) -> None:
        self._index = None
        if self._process is not None:
            self._process.close_file()

    def renew(self) -> None:
        if self._process is not None:
            self._process.dismiss()

    def retire(self) -> None:
        self.retired = True
        self.renew()

    def _call(
        self,
        verb: str,
        call: Call,
        index: FrameIndex | None,
        *rest: object,
        out: Pixels | RingOffset | None = None,
    ) -> Any:
        process, known, self._index = self._process, self._index, None
        if process is None or not process.alive:
            self.renew()
            process, known = Process.started(call.deadlines.cancelled, self._adopt), None
        return process.call(
            (verb, call.target, None if index is known else index, *rest), call.fetch, call.deadlines, out
        )

    def _adopt(self, process: Process) -> None:
        self._process = process
        if self.retired:
            process.dismiss()
            raise Cancelled("the decoder was closed")


Worker = InProcessWorker | SubprocessWorker
