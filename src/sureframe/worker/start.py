"""The entry point of a template: a process that does a worker's imports once, and then forks workers.

For each worker, the caller sends four descriptors:

- the *control* socket, over which sessions are started;
- the *lifeline*, a socket that kills the worker when the caller's end is shut or closed;
- the *report* socket, on which the template gives the worker's exit status;
- the *log*, which becomes the worker's stderr.
"""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import os
import resource
import select
import signal
import socket
import struct
import sys
import threading
from typing import NoReturn

import av

from sureframe.version import __version__
from sureframe.worker.main import serve
from sureframe.worker.protocol import channel

VERSIONS = f"sureframe {__version__} and PyAV {av.__version__}"
NUMBER = struct.Struct("i")
"""A pid on a lifeline, or an exit status on a report socket."""
NOT_FORKED = 256
"""The status of a worker that the machine had no room for. No process can exit with it."""


def main(callers_versions: str, requests_fd: int, lifeline_fd: int) -> NoReturn:
    if callers_versions != VERSIONS:
        # A worker's verdicts would be stored under the caller's version.
        sys.exit(f"this job started with {callers_versions}, but {VERSIONS} are installed; restart the job")
    if sys.platform == "linux" and os.sched_getscheduler(0) in (os.SCHED_FIFO, os.SCHED_RR):
        # A worker that hung at the caller's real-time priority would never let the caller run.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.freeze()  # A collection that visited the imported modules would copy their pages into each worker.
    gc.enable()
    with _socket(requests_fd) as requests, _socket(lifeline_fd) as lifeline:
        _die_with_caller(lifeline)
        descriptors = _fork_workers(requests)
    _work(*descriptors)


def _fork_workers(requests: socket.socket) -> tuple[int, int, int]:
    """Returns only in a new worker, with the descriptors of its control socket, lifeline and log."""
    reports: dict[int, socket.socket] = {}
    child_ended, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal with a handler reaches the pipe.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    poller = select.poll()
    poller.register(requests, select.POLLIN)
    poller.register(child_ended, select.POLLIN)
    while True:
        if child_ended in dict(poller.poll()):
            os.read(child_ended, 4096)
            _reap(reports)
            continue
        control, lifeline, report_fd, log = channel.receive_descriptors(requests, 4)
        report = _socket(report_fd)
        try:
            pid = os.fork()
        except OSError as error:
            os.write(log, str(error).encode())
            _report(report, NOT_FORKED)
        else:
            reports[pid] = report
            if pid == 0:
                break
        for descriptor in (control, lifeline, log):
            os.close(descriptor)

    # This is the worker. It keeps nothing of the template's, or of another worker's.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    os.close(child_ended)
    os.close(wakeup)
    for report in reports.values():
        report.close()
    return control, lifeline, log


def _reap(reports: dict[int, socket.socket]) -> None:
    while reports:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return
        if pid in reports:  # A wrapper script around the interpreter may have left children of its own.
            _report(reports.pop(pid), os.waitstatus_to_exitcode(status))


def _report(report: socket.socket, status: int) -> None:
    with report, contextlib.suppress(ConnectionError):  # The caller may have stopped waiting.
        report.send(NUMBER.pack(status))


def _work(control_fd: int, lifeline_fd: int, log_fd: int) -> NoReturn:
    os.dup2(log_fd, 2)
    os.close(log_fd)
    # If a template dies while one of its group is stopped, the kernel hangs up on the whole group.
    os.setpgid(0, 0)
    lifeline = _socket(lifeline_fd)
    _die_with_caller(lifeline)
    # The caller takes the closing of this end for the worker's death, so a backend's children mustn't hold it.
    os.register_at_fork(after_in_child=lifeline.close)
    importlib.invalidate_caches()  # A backend's module may be newer than the template.
    control = _socket(control_fd)
    is_shared = bool(channel.receive(control))
    serve(control, is_shared)


def _socket(descriptor: int) -> socket.socket:
    end = socket.socket(fileno=descriptor)
    end.setblocking(True)
    end.set_inheritable(False)
    return end


def _die_with_caller(lifeline: socket.socket) -> None:
    """Only the caller holds the other end of the lifeline, so it closes however the caller ends.

    Once that would kill this process, its pid is sent as a greeting.
    """
    if sys.platform == "linux":
        # The kernel sends the signal, so it works while native code spins with the GIL held.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        poller = select.poll()
        poller.register(lifeline, select.POLLIN)
        if poller.poll(0):
            os._exit(0)
    else:
        threading.Thread(target=lambda: os._exit(len(lifeline.recv(1))), daemon=True).start()
    lifeline.send(NUMBER.pack(os.getpid()))
