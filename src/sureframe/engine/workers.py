"""A worker serves one sample at a time, through a session in the caller's process or in a worker process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

from sureframe.backends.spec import BackendSpec
from sureframe.backends.testclip import SelfTest
from sureframe.engine.connection import Connection, Deadlines
from sureframe.engine.process import WorkerLost
from sureframe.engine.supervisor import Supervisor
from sureframe.events import emit
from sureframe.index.frame_index import FrameIndex
from sureframe.ipc.messages import (
    ApplyRequest,
    DecodeRequest,
    GroupDone,
    GroupRequest,
    Reindexed,
    Request,
    SelfTestPassed,
    SelfTestRequest,
)
from sureframe.picture.convert import Pixels
from sureframe.storage.block_cache import FetchAll
from sureframe.storage.heartbeat import Heartbeat
from sureframe.worker.kept_videos import KeptVideos
from sureframe.worker.process_state import ProcessState
from sureframe.worker.session import Session

R = TypeVar("R")

_state = ProcessState(is_subprocess=False)
"""For sessions in the caller's process. DALI caches decoders for a whole process, so there must be one."""


class Worker(ABC):
    def __init__(self) -> None:
        self.start_ups: dict[tuple[str, SelfTest], Future[None]] = {}
        """The latest self-test that was run in the background, by backend and clip."""
        self._self_tested: dict[tuple[str, SelfTest], BackendSpec] = {}
        self._index: FrameIndex | None = None
        """The index of the video that the session has open."""
        self.kept_tokens: frozenset[int] = frozenset()
        """The files that the session keeps open for small reads."""

    def call(
        self, request: Request[R], fetch_all: FetchAll, deadlines: Deadlines, out: Pixels | None = None
    ) -> R:
        self._connect(deadlines)
        known, self._index, index = self._index, None, None
        sent: Any = request
        if isinstance(request, DecodeRequest | ApplyRequest) and (index := request.index) is known:
            sent = replace(request, index=None)
        answer: R = self._send(sent, fetch_all, deadlines, out)
        if (
            isinstance(request, SelfTestRequest)
            and isinstance(answer, SelfTestPassed)
            and not answer.missed_damage
        ):
            self._self_tested[request.backend.name, request.test] = request.backend
        found = answer.index if isinstance(answer, Reindexed) else getattr(answer, "outcome", None)
        self._index = found if isinstance(found, FrameIndex) else index
        return answer

    def read_group(self, request: GroupRequest, deadlines: Deadlines, outs: list[Pixels]) -> list[int | None]:
        """Write each read's frames to its array. Returns the packets that each took, or None for one that failed."""
        self._connect(deadlines)
        kept, self.kept_tokens = self.kept_tokens, frozenset()
        files = {token: file for token, file in request.files.items() if token not in kept}
        done = self._send_group(GroupRequest(request.reads, files), deadlines, outs)
        self.kept_tokens = done.kept_tokens
        return done.packets

    def is_ready(self, backend: BackendSpec, test: SelfTest) -> bool:
        """Whether the backend has passed that self-test in this session."""
        tested = self._self_tested.get((backend.name, test))
        return tested is not None and tested.identity == backend.identity

    def attempt(self, work: Callable[[Deadlines], R], deadlines: Deadlines, name: str, *, retry: bool) -> R:
        """Do the work. With ``retry``, a crash or a hang gets a second try, alone in a new process."""
        return work(deadlines)

    @abstractmethod
    def close_file(self) -> None: ...

    @abstractmethod
    def restart(self) -> None:
        """Free what the session holds, as far as is possible. The next request starts afresh."""

    def restart_when_idle(self, deadlines: Deadlines) -> None:  # noqa: B027 (the caller's process can't restart)
        """Let the other samples in the worker's process finish, and then end it."""

    def exit_probe(self) -> Callable[[], bool] | None:
        """If the latest request lost its process, a function that says whether that has been reaped."""
        return None

    def close(self) -> None:  # noqa: B027 (a session in the caller's process has nothing to end)
        """End the worker for good. Any thread may call this."""

    def _connect(self, deadlines: Deadlines) -> None:  # noqa: B027 (nor anything to start)
        """Start the session if it isn't running."""

    @abstractmethod
    def _send(
        self, request: Request[R], fetch_all: FetchAll, deadlines: Deadlines, out: Pixels | None
    ) -> R: ...

    @abstractmethod
    def _send_group(self, request: GroupRequest, deadlines: Deadlines, outs: list[Pixels]) -> GroupDone: ...


class InProcessWorker(Worker):
    """For ``isolate=False``. Nothing enforces deadlines, and a crash ends the caller."""

    def __init__(self) -> None:
        super().__init__()
        self._session, self._kept = Session(_state, Heartbeat()), KeptVideos(Heartbeat())

    def close_file(self) -> None:
        self._index = None
        self._session.close()

    def restart(self) -> None:
        self.close_file()
        _state.free_gpu_memory()

    def _send(self, request: Request[R], fetch_all: FetchAll, deadlines: Deadlines, out: Pixels | None) -> R:
        return self._session.handle(request, fetch_all, out)

    def _send_group(self, request: GroupRequest, deadlines: Deadlines, outs: list[Pixels]) -> GroupDone:
        return self._kept.read(request, outs)


class SubprocessWorker(Worker):
    """It connects when first used, and again after its process has ended."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._supervisor = supervisor
        self._connection: Connection | None = None

    def is_ready(self, backend: BackendSpec, test: SelfTest) -> bool:
        connection = self._connection
        return connection is not None and connection.process.alive and super().is_ready(backend, test)

    def attempt(self, work: Callable[[Deadlines], R], deadlines: Deadlines, name: str, *, retry: bool) -> R:
        supervisor = self._supervisor
        try:
            if not supervisor.shared:
                return work(deadlines)
            with supervisor.admit(beside_others := replace(deadlines, alone=False)):
                return work(beside_others)
        except WorkerLost as error:
            hint = "; another sample in the same worker may be the cause" if supervisor.shared else ""
            emit(
                "warning", "worker_lost", source=name, reason=str(error.reason), message=error.message + hint
            )
            if not retry:
                raise
        with supervisor.admit(deadlines):
            return work(deadlines)

    def close_file(self) -> None:
        self._index = None
        if self._connection is not None:
            self._connection.close_file()

    def restart(self) -> None:
        if (connection := self._connection) is not None:
            connection.process.kill()
            connection.close()

    def restart_when_idle(self, deadlines: Deadlines) -> None:
        with self._supervisor.admit(replace(deadlines, alone=True)):
            self.restart()

    def exit_probe(self) -> Callable[[], bool] | None:
        is_lost = self._connection is not None and not self._connection.process.alive
        return self._connection.process.is_reaped if self._connection and is_lost else None

    def close(self) -> None:
        self._supervisor.close()
        self.restart()

    def _connect(self, deadlines: Deadlines) -> None:
        if self._connection is None or not self._connection.process.alive:
            if self._connection is not None:
                self._connection.close()
            self._index, self._self_tested, self.kept_tokens = None, {}, frozenset()
            self._connection = self._supervisor.connect(deadlines.cancelled)

    def _send(self, request: Request[R], fetch_all: FetchAll, deadlines: Deadlines, out: Pixels | None) -> R:
        assert self._connection is not None
        sent: Any = request
        if isinstance(request, DecodeRequest | SelfTestRequest):
            sent = replace(request, backend=request.backend.for_subprocess())
        answer: R = self._connection.call(sent, fetch_all, deadlines, out)
        return answer

    def _send_group(self, request: GroupRequest, deadlines: Deadlines, outs: list[Pixels]) -> GroupDone:
        assert self._connection is not None
        return self._connection.read_group(request, deadlines, outs)
