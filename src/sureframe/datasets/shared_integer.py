"""An integer that a DataLoader's workers share with their parent, without using /dev/shm."""

from __future__ import annotations

import os
import weakref
from multiprocessing import context, reduction
from typing import Any

from sureframe.ipc import channel


class SharedInteger:
    """A forked or spawned child sees later changes. An ordinary pickle or copy is independent."""

    def __init__(self, value: int = 0, inherited: Any = None) -> None:
        self._descriptor = channel.anonymous_file() if inherited is None else inherited.detach()
        weakref.finalize(self, os.close, self._descriptor)
        if inherited is None:
            self.set(value)

    def get(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, 0))

    def set(self, value: int) -> None:
        os.pwrite(self._descriptor, value.to_bytes(8), 0)

    def __reduce__(self) -> tuple[Any, ...]:
        if context.get_spawning_popen() is None:
            return SharedInteger, (self.get(),)
        return SharedInteger, (0, reduction.DupFd(self._descriptor))
