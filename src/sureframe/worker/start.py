"""The entry point of a worker process."""

from __future__ import annotations

import fcntl
import gc
import os
import resource
import select
import signal
import socket
import sys
import threading

import av

from sureframe.version import __version__

VERSIONS = f"sureframe {__version__} and PyAV {av.__version__}"


def main(callers_versions: str, control_fd: int, lifeline_fd: int, is_shared: int) -> None:
    _die_with_caller(lifeline_fd)
    if callers_versions != VERSIONS:
        # Its verdicts would be stored under the caller's version.
        sys.exit(
            f"this job started with {callers_versions}, but {VERSIONS} are installed now; restart the job"
        )
    if sys.platform == "linux" and os.sched_getscheduler(0) in (os.SCHED_FIFO, os.SCHED_RR):
        # A worker that hung at the caller's real-time priority would never let the caller run.
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=control_fd)
    control.setblocking(True)
    from sureframe.worker.main import serve

    gc.freeze()  # The collector need never look at the imported modules again.
    serve(control, bool(is_shared))


def _die_with_caller(lifeline: int) -> None:
    """Only the caller holds the other end of the lifeline pipe, so the pipe closes however the caller ends."""
    if sys.platform == "linux":
        # The kernel sends the signal, so it works while native code spins with the GIL held.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
        poller = select.poll()
        poller.register(lifeline)
        if poller.poll(0):
            os._exit(0)
    else:
        threading.Thread(target=lambda: os._exit(len(os.read(lifeline, 1))), daemon=True).start()
