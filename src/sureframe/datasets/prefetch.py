"""Decodes an epoch's batches ahead of the loop that uses them."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from sureframe.api.batch_buffer import BatchBuffer
from sureframe.api.decoder import reader_of
from sureframe.api.results import Batch
from sureframe.datasets.collating import Collator, RowResult
from sureframe.datasets.epoch import Draw, Epoch
from sureframe.datasets.replacing import with_replacements
from sureframe.datasets.schedule import PADDING
from sureframe.engine.engine import Sample
from sureframe.engine.scheduler import Stages
from sureframe.engine.task_group import TaskGroup
from sureframe.errors import SureframeError
from sureframe.ipc.frame_buffer import FrameBuffer

_Decoded = tuple[Callable[[], Batch], list[RowResult]]


class Prefetcher:
    """The datasets of a ConcatDataset all decode on the first one's workers."""

    def __init__(self, epoch: Epoch, collator: Collator, *, replacing: bool) -> None:
        self._epoch, self._collator, self._replacing = epoch, collator, replacing
        readers = [reader_of(dataset.decoder) for dataset in epoch.members.datasets]
        self._engines = [reader.engine.on(readers[0].engine.runtime) for reader in readers]
        self._options = readers[0].target_and_options()[1]

    def batches(self, first: int, depth: int | None) -> Generator[tuple[Batch, list[RowResult]], None, None]:
        """At most ``depth`` batches are under way or waiting, besides the one in use."""
        engine, size = self._engines[0], int(self._epoch.sizes.max(initial=1))
        with engine.group() as group:
            self._options = replace(
                self._options,
                cancelled=group.cancelled,
                may_use_idle_cpus=False,
                frames_on_gpu=self._collator.decode_target.gpu is not None,
            )
            started = (self._start(group, draws) for draws in self._epoch.batches(first))
            ahead: deque[Future[_Decoded]] = deque()

            def top_up() -> None:
                # The capacity changes as devices start up or are turned off.
                decoding = max(2, -(-2 * engine.capacity(self._options.gpu) // size))
                wanted = depth or decoding + -(-self._collator.workers // size)
                ahead.extend(itertools.islice(started, max(0, wanted - len(ahead))))

            top_up()
            while ahead:
                finish, results = ahead.popleft().result()
                top_up()
                yield finish(), results

    def _start(self, group: TaskGroup, draws: list[Draw]) -> Future[_Decoded]:
        buffer: BatchBuffer | None = self._collator.buffer(len(draws))
        pending = [
            group.submit(
                self._fill(draw, self._collator.decode_target if buffer is None else buffer.row(place))
            )
            for place, draw in enumerate(draws)
        ]

        def assemble() -> _Decoded:
            results = [future.result() for future in pending]
            return self._collator.collate(buffer, results), results

        return group.when_done(pending, assemble)

    def _fill(self, draw: Draw, buffer: FrameBuffer) -> Stages[RowResult]:
        """Decode the row that was drawn or, if that fails, its replacements in turn."""
        if draw.position == PADDING:
            return RowResult(PADDING, PADDING)
        epoch = self._epoch

        def try_row(row_id: int) -> Stages[Sample | SureframeError]:
            member, row = epoch.members.locate(row_id)
            dataset = epoch.members.datasets[member]
            request = dataset._request_for(row, epoch.salt(row_id, draw))
            return self._engines[member].try_row(
                dataset._packed_rows.source(row), request, self._options, buffer
            )

        def read_columns(row_id: int) -> dict[str, Any]:
            member, row = epoch.members.locate(row_id)
            return epoch.members.datasets[member]._columns_of(row)

        others = epoch.replacements(draw) if self._replacing else ()
        row_id, outcome, error, columns = yield from with_replacements(
            try_row, read_columns, draw.row_id, others
        )
        return RowResult(draw.row_id, row_id, outcome, error, epoch.salt(row_id, draw), columns)
