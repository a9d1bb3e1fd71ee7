"""Decodes an epoch's batches ahead of the loop that uses them."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

from sureframe.api.decoder import reader_of
from sureframe.api.results import Batch
from sureframe.datasets.collating import Collator, RowResult
from sureframe.datasets.epoch import Draw, Epoch
from sureframe.datasets.order import PADDING
from sureframe.datasets.replacing import Replacements
from sureframe.datasets.turns import Turns
from sureframe.errors import StorageError, SureframeError
from sureframe.reading.engine import Engine, Read
from sureframe.reading.sample import Sample
from sureframe.routing.grouping import Group, in_row_order
from sureframe.runtime.scheduler import Stages
from sureframe.runtime.task_group import TaskGroup
from sureframe.threads import raise_if_set
from sureframe.worker.protocol.frame_buffer import FrameBuffer

_Decoded = tuple[Callable[[], Batch], list[RowResult]]
_Outcome = Sample | SureframeError

_SECONDS_IN_REQUEST = 0.25
"""Between requests, a worker waits for a thread that needs the GIL. So a loader's requests are long."""
_ENOUGH_READS = 4
_ENOUGH_SECONDS = 0.06
"""More batches are decoded ahead until each request has either."""
_PLENTY_OF_READS = 8
_FEW_BATCHES = 12
"""Requests grow further while so few batches are ahead. Many more, and their memory would not be used again."""
_OUTAGE = 64
"""After this many storage faults in a row, trying replacements would only delay the failure budget's error."""


class Prefetcher:
    """The datasets of a ConcatDataset all decode on the first one's workers."""

    def __init__(self, epoch: Epoch, collator: Collator, replacements: Replacements | None) -> None:
        self._epoch = epoch
        self._members = epoch.members
        self._collator = collator
        self._replacements = replacements
        readers = [reader_of(dataset.decoder) for dataset in epoch.members.datasets]
        self._engines = [reader.engine.on(readers[0].engine.runtime) for reader in readers]
        self._options = readers[0].target_and_options()[1]
        self._storage_faults = 0

    def batches(self, first: int, depth: int | None) -> Generator[tuple[Batch, list[RowResult]], None, None]:
        """At most ``depth`` batches are under way or waiting, besides the one in use."""
        group = self._engines[0].group()
        with closing(Turns(group)) as turns, group:
            self._options = replace(
                self._options,
                cancelled=group.cancelled,
                cpu=group.cpu,
                may_use_idle_cpus=False,
                frames_on_gpu=self._collator.decode_target.gpu is not None,
                normalisation=self._collator.normalisation,
            )
            waiting = enumerate(self._epoch.batches(first), first)
            ahead: deque[Future[_Decoded]] = deque()
            largest = int(self._epoch.sizes.max(initial=1))

            def top_up() -> None:
                wanted = depth or self._usual_depth(largest)
                for step, draws in itertools.islice(waiting, max(0, wanted - len(ahead))):
                    # Half of the rows ahead are to fill the workers, and the other half to wait for them.
                    # So requests shrink as the epoch ends, and the workers finish together.
                    steps_left = self._epoch.order.steps - step
                    at_once = min(wanted, steps_left) * largest // 2
                    ahead.append(self._start(group, turns, draws, at_once))

            top_up()
            while ahead:
                finish, results = turns.wait_for(ahead.popleft())
                top_up()
                yield finish(), results

    def _usual_depth(self, batch_size: int) -> int:
        """It changes as devices start up or are turned off."""
        engine = self._engines[0]
        capacity = engine.capacity(self._options)

        def batches_for(reads: int, seconds: float) -> int:
            """Enough to give each worker two such requests."""
            in_request = min(batch_size, reads, engine.reads_in(seconds, self._options))
            return math.ceil(2 * capacity * in_request / batch_size)

        enough = batches_for(_ENOUGH_READS, _ENOUGH_SECONDS)
        plenty = batches_for(_PLENTY_OF_READS, _SECONDS_IN_REQUEST)
        depth = max(2, enough, min(plenty, _FEW_BATCHES))
        depth += math.ceil(self._collator.workers / batch_size)
        if any(dataset._functions for dataset in self._members.datasets):
            depth += 1  # A batch waits one step for its turn in the user's thread.
        return depth

    def _start(self, group: TaskGroup, turns: Turns, draws: list[Draw], at_once: int) -> Future[_Decoded]:
        buffer = self._collator.buffer(len(draws))
        targets: list[FrameBuffer] = [self._collator.decode_target] * len(draws)
        if buffer is not None:
            targets = [buffer.row(place) for place in range(len(draws))]
        groups = []
        pending = []
        for engine, places in self._places_by_engine(draws).items():
            reads = [self._read(draws[place], targets[place], draws[place].row_id) for place in places]
            for rows, worker in engine.groups(reads, self._options, _SECONDS_IN_REQUEST, at_once):
                groups.append(Group([places[row] for row in rows]))
                stages = self._fill(
                    engine, [draws[places[row]] for row in rows], [reads[row] for row in rows]
                )
                pending.append(turns.submit(stages, worker))
        padding = [place for place, draw in enumerate(draws) if draw.position == PADDING]

        def assemble() -> _Decoded:
            found = [future.result() for future in pending]
            found.append([RowResult(PADDING, PADDING)] * len(padding))
            results = in_row_order([*groups, Group(padding)], found)
            return self._collator.collate(buffer, results), results

        return group.when_done(pending, assemble, is_quick=self._collator.is_quick)

    def _places_by_engine(self, draws: list[Draw]) -> dict[Engine, list[int]]:
        """A request holds rows of one dataset."""
        places: dict[Engine, list[int]] = {}
        for place, draw in enumerate(draws):
            if draw.position != PADDING:
                places.setdefault(self._engine_of(draw.row_id), []).append(place)
        return places

    def _fill(self, engine: Engine, draws: list[Draw], reads: list[Read]) -> Stages[list[RowResult]]:
        """Decode the rows that were drawn, and replace those that fail."""
        outcomes = yield from engine.read(reads, self._options, batch_rows=self._padded_with(draws[0]))
        results = []
        for draw, read, outcome in zip(draws, reads, outcomes, strict=True):
            result = self._result(draw, draw.row_id, outcome)
            if result.error is not None:
                result = yield from self._replaced(draw, read.buffer, result)
            results.append(result)
        return results

    def _replaced(self, draw: Draw, buffer: FrameBuffer, failed: RowResult) -> Stages[RowResult]:
        """The first replacement that works or, with none, the failed row."""
        if self._replacements is None:
            return failed
        for row_id in self._replacements.candidates(draw):
            raise_if_set(self._options.cancelled)
            (outcome,) = yield from self._engine_of(row_id).read(
                [self._read(draw, buffer, row_id)], self._options, batch_rows=self._padded_with(draw)
            )
            result = self._result(draw, row_id, outcome)
            if result.error is None:
                return replace(result, error=failed.error)
            if self._storage_faults >= _OUTAGE:
                break
        return failed

    def _padded_with(self, draw: Draw) -> int:
        """How many rows' audio may be padded to the length of this one's."""
        return int(self._epoch.sizes[draw.step]) if self._collator.stacks else 1

    def _engine_of(self, row_id: int) -> Engine:
        return self._engines[self._members.locate(row_id)[0]]

    def _read(self, draw: Draw, buffer: FrameBuffer, row_id: int) -> Read:
        member, row = self._members.locate(row_id)
        dataset = self._members.datasets[member]
        request = dataset._request_for(row, self._epoch.salt(row_id, draw), is_prefetched=True)
        return Read(dataset._packed_rows.source(row), request, buffer)

    def _result(self, draw: Draw, row_id: int, outcome: _Outcome) -> RowResult:
        member, row = self._members.locate(row_id)
        outcome, columns = self._members.datasets[member]._with_columns(row, outcome)
        if not isinstance(outcome, StorageError):
            self._storage_faults = 0
        elif not self._members.failed_at_listing(row_id):
            self._storage_faults += 1
        error = None if isinstance(outcome, Sample) else outcome
        salt = self._epoch.salt(row_id, draw)
        return RowResult(draw.row_id, row_id, outcome, error, salt, columns, is_repeat=draw.repeat > 0)
