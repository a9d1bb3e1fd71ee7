"""A worker serves one request at a time, through a session in the caller's process or in a worker process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from sureframe.backends.spec import BackendSpec
from sureframe.backends.testclip import SelfTest
from sureframe.errors import SureframeError
from sureframe.events import emit
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.output import ArraySpec
from sureframe.runtime.connection import Connection, Deadlines, Endpoint
from sureframe.runtime.process import WorkerLost
from sureframe.runtime.supervisor import Supervisor
from sureframe.storage.heartbeat import Heartbeat, Stage, Stopped
from sureframe.threads import Cancelled
from sureframe.worker.process_state import ProcessState
from sureframe.worker.protocol.messages import (
    Frames,
    Place,
    ReadRequest,
    Request,
    SelfTestPassed,
    SelfTestRequest,
    Step,
)
from sureframe.worker.session import Session

R = TypeVar("R")

_state = ProcessState(is_subprocess=False)
"""For sessions in the caller's process. DALI caches decoders for a whole process, so there must be one."""


class Worker(ABC):
    shares_process = False
    """Other sessions run in its process, so a crash or a hang may be theirs."""

    def __init__(self) -> None:
        self.start_ups: dict[tuple[str, SelfTest], Future[None]] = {}
        """The latest self-test that was run in the background, by backend and clip."""
        self.stage_of_failure = Stage.INDEX
        """What the session was doing, if the latest request got no answer."""
        self._self_tested: dict[tuple[str, SelfTest], BackendSpec] = {}
        self._open: Step | None = None
        """A step that would go on with the video that the session has open, and with its index."""

    def call(self, request: Request[R], endpoints: Sequence[Endpoint], deadlines: Deadlines) -> R:
        """A ReadRequest has an endpoint for each step. The frames of its answers are in their buffers."""
        self.stage_of_failure = Stage.INDEX
        self._connect(deadlines)
        sent: Any = request
        if isinstance(request, ReadRequest):
            sent = self._without_known_index(request)
            self._open = None
        answer: R = self._send(sent, endpoints, deadlines)
        passed = isinstance(answer, SelfTestPassed) and not answer.missed_damage
        if isinstance(request, SelfTestRequest) and passed:
            self._self_tested[request.backend.name, request.test] = request.backend
        return answer

    def has_open(self, step: Step) -> None:
        """Note that the session has the step's video open, with the step's index."""
        self._open = step

    def _without_known_index(self, request: ReadRequest) -> ReadRequest:
        step = request.steps[0]
        known = self._open
        if known is None or step.frame_index is None:
            return request
        if step.video.token != known.video.token or step.frame_index is not known.frame_index:
            return request
        return replace(request, steps=[step._replace(frame_index=None), *request.steps[1:]])

    def is_ready(self, backend: BackendSpec, test: SelfTest) -> bool:
        """Whether the backend has passed that self-test in this session."""
        tested = self._self_tested.get((backend.name, test))
        return tested is not None and tested.identity == backend.identity

    def admitted(self, deadlines: Deadlines) -> AbstractContextManager[None]:
        """Wait until the request may use the process: beside others or, if the deadlines say so, alone."""
        return nullcontext()

    def report_loss(self, error: WorkerLost, name: str, *, is_shared_request: bool = False) -> None:
        message = error.message
        if is_shared_request:
            message += "; another sample in the same request may be the cause"
        elif self.shares_process:
            message += "; another sample in the same worker may be the cause"
        emit("warning", "worker_lost", source=name, reason=str(error.reason), message=message)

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

    @abstractmethod
    def close(self) -> None:
        """End the worker for good. Any thread may call this. A request that is under way raises Cancelled."""

    def start(self) -> None:  # noqa: B027 (a session in the caller's process has nothing to start)
        """Begin to start the worker ahead of its first request. Any thread may call this."""

    def _connect(self, deadlines: Deadlines) -> None:  # noqa: B027 (nor anything to connect to)
        """Start the session if it isn't running."""

    @abstractmethod
    def _send(self, request: Request[R], endpoints: Sequence[Endpoint], deadlines: Deadlines) -> R: ...


class _DirectOutlet:
    """A session in the caller's process writes straight to each step's buffer."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._endpoints = endpoints
        self.arrays: dict[int, Pixels] = {}

    def array(self, step: int, spec: ArraySpec) -> Pixels:
        self.arrays[step] = self._endpoints[step].buffer.allocate(spec)
        return self.arrays[step]

    def deliver(self, step: int, spec: ArraySpec, pixels: Pixels) -> tuple[Place, int]:
        return "caller", 0


class InProcessWorker(Worker):
    """For ``isolate=False``. Nothing enforces deadlines, and a crash ends the caller."""

    def __init__(self) -> None:
        super().__init__()
        self._heartbeat = Heartbeat()
        self._session = Session(_state, self._heartbeat)

    def close(self) -> None:
        self._heartbeat.stop()

    def close_file(self) -> None:
        self._open = None
        self._session.close()

    def restart(self) -> None:
        self.close_file()
        _state.free_gpu_memory()

    def _send(self, request: Request[R], endpoints: Sequence[Endpoint], deadlines: Deadlines) -> R:
        outlet = _DirectOutlet(endpoints)
        try:
            answers: Any = self._session.handle(
                request, lambda step, ranges: endpoints[step].fetch_all(ranges), outlet
            )
        except Stopped:
            raise Cancelled("the call was given up") from None
        for step, pixels in outlet.arrays.items():
            if isinstance(answers[step].outcome, Frames):
                answers[step].outcome.pixels = pixels
        return answers  # type: ignore[no-any-return]


class SubprocessWorker(Worker):
    """It connects when first used, and again after its process has ended."""

    def __init__(self, supervisor: Supervisor) -> None:
        super().__init__()
        self._supervisor = supervisor
        self.shares_process = supervisor.shared
        self._connection: Connection | None = None

    def is_ready(self, backend: BackendSpec, test: SelfTest) -> bool:
        connection = self._connection
        return connection is not None and connection.process.alive and super().is_ready(backend, test)

    def admitted(self, deadlines: Deadlines) -> AbstractContextManager[None]:
        return self._supervisor.admit(deadlines) if self.shares_process else nullcontext()

    def close_file(self) -> None:
        self._open = None
        if self._connection is not None:
            self._connection.close_file()

    def restart(self) -> None:
        connection = self._connection
        if connection is not None:
            connection.process.kill()
            connection.close()

    def restart_when_idle(self, deadlines: Deadlines) -> None:
        with self._supervisor.admit(replace(deadlines, alone=True)):
            self.restart()

    def exit_probe(self) -> Callable[[], bool] | None:
        if self._connection is None or self._connection.process.alive:
            return None
        return self._connection.process.is_reaped

    def close(self) -> None:
        self._supervisor.close()
        self.restart()

    def start(self) -> None:
        self._supervisor.start()

    def _connect(self, deadlines: Deadlines) -> None:
        if self._connection is None or not self._connection.process.alive:
            if self._connection is not None:
                self._connection.close()
            self._open = None
            self._self_tested = {}
            self._connection = self._supervisor.connect(deadlines.cancelled)

    def _send(self, request: Request[R], endpoints: Sequence[Endpoint], deadlines: Deadlines) -> R:
        connection = self._connection
        assert connection is not None
        sent: Any = request
        if isinstance(request, ReadRequest | SelfTestRequest) and request.backend is not None:
            backend = request.backend.for_subprocess()
            if backend is not request.backend:
                sent = replace(request, backend=backend)
        try:
            answer: R = connection.call(sent, endpoints, deadlines)
        except SureframeError:
            self.stage_of_failure = connection.stage_of_failure
            raise
        return answer
