"""Lets objects that hold locks or descriptors start afresh in a forked child."""

from __future__ import annotations

import os
import threading
import weakref


class Locked:
    """An object guarded by ``_lock``. A fork may copy the lock while held, so the child gets a new one."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _living.add(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()


_living: weakref.WeakSet[Locked] = weakref.WeakSet()
_fork_guard = Locked()


def no_fork() -> threading.RLock:
    """Hold this lock to delay a fork, whose child must not inherit descriptors that no object owns yet."""
    return _fork_guard._lock


def _reset_all() -> None:
    for item in list(_living):
        item._after_fork()


os.register_at_fork(
    before=lambda: no_fork().acquire(), after_in_parent=lambda: no_fork().release(), after_in_child=_reset_all
)
