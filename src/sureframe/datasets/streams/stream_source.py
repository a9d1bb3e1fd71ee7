"""Drives the user's iterable of rows: its epoch, its saved state, and a thread that reads it ahead of the loop."""

from __future__ import annotations

import copy
import inspect
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, NamedTuple, TypeVar

from torch.utils.data import get_worker_info

from sureframe import arguments
from sureframe.datasets.epochs.state import Cursor
from sureframe.manifests.readers import arrow

T = TypeVar("T")


class Pulled(NamedTuple):
    number: int
    item: Any
    state_before: Any
    state_after: Any
    """The source's own, or None if it has none."""


class StreamSource:
    def __init__(self, rows: Iterable[Any]) -> None:
        self._rows: Any = rows
        self._was_loaded = False
        self.is_replayed = arrow.is_streaming(rows) and _has_shuffle_buffer(rows)
        """Its own state would lose the buffer's rows. So it is read again from its start, as a list is."""
        self.has_state = _has_plain_state(rows) and not self.is_replayed
        self.is_resumable = self.has_state or self.is_replayed or isinstance(rows, Sequence)
        self.reader: ReadAhead[Any] | None = None
        """The latest pass's."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"reader": None}

    @property
    def epoch(self) -> int:
        epoch: Any = getattr(self._rows, "epoch", None)
        return int(epoch) if arguments.is_integer(epoch) else 0

    @property
    def may_resample(self) -> bool:
        """WebDataset's ranks may draw one shard by chance."""
        return type(self._rows).__module__.startswith("webdataset.")

    def set_epoch(self, epoch: int) -> None:
        # A DataLoader's workers share a Hugging Face dataset's epoch, and would race to set it.
        is_shared = arrow.is_streaming(self._rows) and get_worker_info() is not None
        if hasattr(self._rows, "set_epoch") and not is_shared:
            self._rows.set_epoch(epoch)

    def begin(self, epoch: int, cursor: Cursor) -> Generator[Pulled, None, None]:
        """A pass's rows, from the cursor's saved state on. Nothing is read until the first is asked for."""
        if self.reader is not None:
            # The last pass may still be reading a row, which would move the source on.
            self.reader.close()
            self.reader.thread.join()
        self.set_epoch(epoch)
        return self._pulled(epoch, cursor)

    def _loaded(self, epoch: int, cursor: Cursor) -> Any:
        rows = self._rows
        if arrow.is_streaming(rows) and rows.features:
            rows = rows.decode(False)  # Otherwise it opens each video itself, with torchcodec.
            rows.set_epoch(epoch)
        if cursor.source is not None:
            rows.load_state_dict(copy.deepcopy(cursor.source))
            self._was_loaded = True
        elif self._was_loaded and arrow.is_streaming(rows):
            rows.load_state_dict({})  # It would start every pass of that epoch from the loaded state.
        return rows

    def _pulled(self, epoch: int, cursor: Cursor) -> Generator[Pulled, None, None]:
        rows = self._loaded(epoch, cursor)  # An error from here on reaches every rank.
        before = cursor.source
        number = cursor.source_rows
        items = rows
        worker = get_worker_info()
        if worker is not None and isinstance(rows, Sequence):
            # A list has no library behind it that would share it among a DataLoader's workers.
            items = itertools.islice(rows, worker.id, None, worker.num_workers)
        for item in items:
            after = None
            if self.has_state:
                after = copy.deepcopy(rows.state_dict())
            yield Pulled(number, item, before, after)
            before = after
            number += 1
        if not number and isinstance(rows, Iterator):
            raise ValueError(
                "the stream's rows are an iterator, and are used up: give an iterable that starts anew"
            )


def _has_plain_state(rows: Any) -> bool:
    """Mosaic's and LitData's ``state_dict`` need arguments, which their own loaders give."""
    if not hasattr(rows, "state_dict") or not hasattr(rows, "load_state_dict"):
        return False
    try:
        inspect.signature(rows.state_dict).bind()
    except TypeError:
        return False
    return True


def _has_shuffle_buffer(stage: Any) -> bool:
    """Of a Hugging Face dataset, or a stage of one. There is no public way to ask."""
    if getattr(stage, "buffer_size", 0) > 1:
        return True
    fields = vars(stage)
    inner = [fields.get("_ex_iterable"), fields.get("ex_iterable"), *fields.get("ex_iterables", ())]
    return any(_has_shuffle_buffer(one) for one in inner if one is not None)


class ReadAhead(Generic[T]):
    """Takes values from a generator in a thread of its own, so that the training thread never waits for a download.

    ``start`` is called on each value there, but never after ``close`` has returned.
    """

    def __init__(self, values: Generator[Any, None, None], start: Callable[[Any], T], limit: int) -> None:
        self._limit = limit
        self._ready: deque[T] = deque()
        self._end: BaseException | None = None
        self._is_closed = False
        self._process = os.getpid()
        self._changed = threading.Condition()
        self.thread = threading.Thread(
            target=self._run, args=(values, start), name="sureframe-stream", daemon=True
        )
        self.thread.start()

    def set_limit(self, limit: int) -> None:
        with self._changed:
            self._limit = limit
            self._changed.notify_all()

    def peek(self, *, waits: bool) -> T | None:
        """The next value. It is None at the end, and also if it would have to be waited for and ``waits`` is False."""
        with self._changed:
            if self._is_closed:
                raise RuntimeError("a later pass over this stream has taken over its rows")
            if waits:
                self._changed.wait_for(lambda: self._ready or self._end is not None)
            if self._ready:
                return self._ready[0]
        if waits and not isinstance(self._end, StopIteration):
            assert self._end is not None
            raise self._end
        return None

    def pop(self) -> None:
        with self._changed:
            self._ready.popleft()
            self._changed.notify_all()

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # A fork has no such thread, and the lock may have been held.
        with self._changed:
            self._is_closed = True
            self._ready.clear()
            self._changed.notify_all()

    def _run(self, values: Generator[Any, None, None], start: Callable[[Any], T]) -> None:
        end: BaseException = StopIteration()
        try:
            with closing(values):
                for value in values:
                    with self._changed:
                        if not self._is_closed:
                            self._ready.append(start(value))
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._is_closed or len(self._ready) < self._limit)
                        if self._is_closed:
                            return
        except BaseException as error:
            end = error
        with self._changed:
            self._end = end
            self._changed.notify_all()
