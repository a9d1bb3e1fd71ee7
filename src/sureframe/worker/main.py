"""The main loop of a worker process. A CPU worker serves one session, and a device's worker several."""

from __future__ import annotations

import contextlib
import mmap
import os
import socket
import threading
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from sureframe.container.demuxer import NoSuchStream
from sureframe.errors import SureframeError
from sureframe.ipc import channel
from sureframe.ipc.messages import CloseFile, DecodeRequest, Done, Failed, GroupRequest, ReadRanges, Request
from sureframe.picture.convert import Pixels
from sureframe.storage.heartbeat import Heartbeat
from sureframe.worker.arena import Arena
from sureframe.worker.kept_videos import KeptVideos
from sureframe.worker.process_state import ProcessState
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
        self._socket, self._arena = socket.socket(fileno=socket_fd), Arena(memory_fd)
        self._socket.setblocking(True)
        self._reading = threading.Lock()
        heartbeat = Heartbeat(memoryview(mmap.mmap(memory_fd, Heartbeat.BYTES)).cast("q"))
        self._session, self._kept = Session(state, heartbeat), KeptVideos(heartbeat)

    def serve(self) -> None:
        """Never returns. The end of one session ends the process, whose state is then unknown."""
        try:
            channel.send(self._socket, Done(None))
            while True:
                self._answer(channel.receive(self._socket))
        except (EOFError, ConnectionError):
            os._exit(0)
        except MemoryError:
            os._exit(channel.EXIT_WITHOUT_MEMORY)
        except BaseException:
            try:
                traceback.print_exc()
            finally:
                os._exit(channel.EXIT_ON_EXCEPTION)

    def _answer(self, request: object) -> None:
        if isinstance(request, CloseFile):
            self._session.close()
            self._arena.trim()
            _trim_log()
            return
        assert isinstance(request, Request)
        try:
            channel.send(self._socket, Done(self._handle(request)))
        except (SureframeError, NoSuchStream) as error:
            channel.send(self._socket, Failed(error))

    def _handle(self, request: Request[Any]) -> object:
        if isinstance(request, GroupRequest):
            _trim_log()
            arrays, size = request.arrays()
            memory = self._arena.memory(size)
            return self._kept.read(request, [array.over(memory, at) for array, at in arrays])
        out = self._output_for(request) if isinstance(request, DecodeRequest) else None
        return self._session.handle(request, self._fetch_all, out)

    def _output_for(self, request: DecodeRequest) -> Pixels:
        if request.shared is None:
            return request.array.over(self._arena.memory(request.array.nbytes))
        (descriptor,) = channel.receive_descriptors(self._socket, 1)
        return self._arena.array_in_ring(request.array, descriptor, request.shared.offset)

    def _fetch_all(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        with self._reading:
            channel.send(self._socket, ReadRanges(ranges))
            reply = channel.receive(self._socket)
        if isinstance(reply, Failed):
            raise reply.error
        assert isinstance(reply, Done)
        data: list[bytes] = reply.value
        return data


def _trim_log() -> None:
    if os.fstat(2).st_size > _LONGEST_LOG:
        os.ftruncate(2, 0)
