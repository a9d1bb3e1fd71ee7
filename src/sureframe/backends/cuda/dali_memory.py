"""Bounds DALI's GPU memory. DALI keeps every decoder that it makes, and its peak of working memory, for good."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from sureframe.backends.cuda.decoder_pool import WAIT_TICK, DecoderPool
from sureframe.errors import DeviceError, Reason


class ShareFull(DeviceError):
    """DALI has no room for another kind of decoder. Only the end of its process frees any."""


class DaliMemory:
    """Takes DALI's memory out of the GPU's pool: three eighths to work in, and up to as much for decoders."""

    def __init__(self, pool: DecoderPool, pool_bytes: int, most_of_a_kind: int) -> None:
        self._pool = pool
        self._most_of_a_kind = most_of_a_kind
        self._decoder_limit = 3 * pool_bytes // 8
        self._decoder_bytes = 0
        self._made: Counter[Hashable] = Counter()
        self._busy: Counter[Hashable] = Counter()
        self._changed = threading.Condition()
        self._working_limit = 3 * pool_bytes // 8
        self._working = DecoderPool(self._working_limit)
        pool.set_aside(self._working_limit, on_wait=lambda: None)

    @contextmanager
    def lease(
        self, kind: Hashable, decoder_bytes: int, working_bytes: int, on_wait: Callable[[], None]
    ) -> Iterator[None]:
        """Wait until DALI has a decoder of that kind to spare, or may make one, and has room to work."""
        if working_bytes > self._working_limit:  # This is known before a decoder is counted for good.
            message = f"gpu_memory leaves DALI no room for the {working_bytes >> 20} MiB of frames that it would hold"
            raise DeviceError(Reason.UNSUPPORTED_SIZE, message)
        with self._decoder(kind, decoder_bytes, on_wait), self._working.lease(None, working_bytes, on_wait):
            yield

    @contextmanager
    def _decoder(self, kind: Hashable, nbytes: int, on_wait: Callable[[], None]) -> Iterator[None]:
        with self._changed:
            while self._busy[kind] == self._made[kind] and not self._may_make(kind, nbytes):
                self._changed.wait(WAIT_TICK)
                on_wait()
            is_new = self._busy[kind] == self._made[kind]
            if is_new:
                self._made[kind] += 1
                self._decoder_bytes += nbytes
            self._busy[kind] += 1
        try:
            if is_new:
                self._pool.set_aside(nbytes, on_wait)
            yield
        finally:
            with self._changed:
                self._busy[kind] -= 1
                self._changed.notify_all()

    def _may_make(self, kind: Hashable, nbytes: int) -> bool:
        total = self._decoder_bytes + nbytes
        if self._made[kind]:
            # A second decoder of a kind only saves time, so it leaves half of the share for kinds yet to come.
            return self._made[kind] < self._most_of_a_kind and total <= self._decoder_limit // 2
        if total <= self._decoder_limit:
            return True
        message = f"gpu_memory leaves DALI no room for another decoder of {nbytes >> 20} MiB"
        if nbytes > self._decoder_limit:
            raise DeviceError(Reason.UNSUPPORTED_SIZE, message)
        raise ShareFull(Reason.UNSUPPORTED_SIZE, message)
