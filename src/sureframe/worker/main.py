"""The main loop of a worker process. A CPU worker serves one session, and a device's worker several."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import threading
import traceback
from collections.abc import Sequence
from typing import NoReturn

from sureframe.errors import SureframeError
from sureframe.storage.heartbeat import Heartbeat, Stopped
from sureframe.threads import Cancelled
from sureframe.worker.arena import Arena, Delivery
from sureframe.worker.process_state import ProcessState
from sureframe.worker.protocol import channel
from sureframe.worker.protocol.messages import CloseFile, Done, Envelope, Failed, ReadRanges
from sureframe.worker.session import Session

_LONGEST_LOG = 1 << 20


def serve(control: socket.socket, is_shared: bool) -> NoReturn:
    """The caller starts each session by sending its socket and its shared memory over the control socket."""
    state = ProcessState(is_subprocess=True)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            socket_fd, memory_fd = channel.receive_descriptors(control, 2)
            server = _Server(socket_fd, memory_fd, state)
            if is_shared:
                threading.Thread(target=server.serve, daemon=True).start()
            else:
                server.serve()
    os._exit(0)


class _Server:
    """Answers the requests on one socket."""

    def __init__(self, socket_fd: int, memory_fd: int, state: ProcessState) -> None:
        self._socket = socket.socket(fileno=socket_fd)
        self._socket.setblocking(True)
        self._arena = Arena(memory_fd)
        self._asking = threading.Lock()
        heartbeat = Heartbeat(memoryview(mmap.mmap(memory_fd, Heartbeat.BYTES)).cast("q"))
        self._session = Session(state, heartbeat)

    def serve(self) -> None:
        """Never returns. The end of one session ends the process, whose state is then unknown."""
        try:
            channel.send(self._socket, Done(None))
            while True:
                self._answer(*channel.receive_request(self._socket))
        except (EOFError, ConnectionError):
            os._exit(0)
        except MemoryError:
            os._exit(channel.EXIT_WITHOUT_MEMORY)
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                os._exit(channel.EXIT_ON_EXCEPTION)

    def _answer(self, message: object, descriptors: list[int]) -> None:
        _trim_log()
        if isinstance(message, CloseFile):
            self._session.close()
            self._arena.trim()
            return
        assert isinstance(message, Envelope)
        reply: object
        try:
            with contextlib.closing(Delivery(self._arena, message.places, descriptors)) as delivery:
                reply = Done(self._session.handle(message.request, self._fetch_all, delivery))
        except SureframeError as error:
            reply = Failed(error)
        except Stopped:
            self._session.close()
            reply = Failed(Cancelled())
        channel.send(self._socket, reply)

    def _fetch_all(self, step: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        with self._asking:
            channel.send(self._socket, ReadRanges(step, ranges))
            reply = channel.receive(self._socket)
        if isinstance(reply, Failed):
            raise reply.error
        assert isinstance(reply, Done)
        data: list[bytes] = reply.value
        return data


def _trim_log() -> None:
    if os.fstat(2).st_size > _LONGEST_LOG:
        os.ftruncate(2, 0)
