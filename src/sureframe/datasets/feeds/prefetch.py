"""Decodes a pass's rows ahead of the loop that uses them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import torch

from sureframe.api.results import Batch
from sureframe.api.target import Target
from sureframe.datasets import several
from sureframe.datasets.feeds.collating import Buffer, Collator, RowResult
from sureframe.datasets.feeds.turns import Turns
from sureframe.errors import StorageError, SureframeError
from sureframe.reading.engine import Read
from sureframe.reading.sample import Sample
from sureframe.reading.user_functions import functions_of
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.request import SampleRequest, independent_views
from sureframe.sampling.views import view_seeds
from sureframe.storage.sources import SourceLike
from sureframe.threads import raise_if_set
from sureframe.worker.protocol.frame_buffer import FrameBuffer

T = TypeVar("T")
Outcome: TypeAlias = Sample | SureframeError
Collated: TypeAlias = tuple[Callable[[], Batch], list[RowResult]]
"""What is left to do in the user's thread, and the batch's rows."""

_HOST = Target(torch.device("cpu"))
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


class RowToRead(NamedTuple):
    id: int
    kind: int
    """The place of its options in the collator's ``kinds``."""
    source: SourceLike
    shown_source: Any
    label: Any
    request: SampleRequest
    with_columns: Callable[[Outcome], tuple[Outcome, dict[str, Any]]]
    failed_at_listing: bool


class Decode(NamedTuple):
    row: RowToRead
    batch_size: int
    buffer: FrameBuffer | None = None
    """Its row of a batch, if it is decoded straight into one."""
    replacements: Iterable[RowToRead] = ()
    """Read only if the row fails."""
    is_repeat: bool = False


class Started(NamedTuple):
    """A decode under way, which shares a task with others."""

    task: Future[list[list[RowResult]]]
    place: int

    def views(self) -> list[RowResult]:
        return self.task.result()[self.place]


class Prefetcher:
    """Leaving the ``with`` block cancels what is under way. All kinds of row decode on the first one's workers."""

    def __init__(self, collator: Collator, repeats: int) -> None:
        self._collator = collator
        self._repeats = repeats
        first = collator.kinds[0].reader
        self._engines = [kind.reader.engine.on(first.engine.runtime) for kind in collator.kinds]
        self._samplers = [kind.sampler for kind in collator.kinds]
        self._has_functions = any(
            functions_of(kind.reader.engine.settings, kind.sampler) for kind in collator.kinds
        )
        self._target = collator.decode_target
        if repeats > 1:
            self._samplers = [independent_views(sampler, repeats) for sampler in self._samplers]
            self._target = _HOST  # Draws may wait for many steps, and the GPU's memory is the model's.
        self._group = self._engines[0].group()
        self._turns = Turns(self._group)
        self._options = replace(
            first.target_and_options()[1],
            cancelled=self._group.cancelled,
            cpu=self._group.cpu,
            may_use_idle_cpus=False,
            frames_on_gpu=self._target.gpu is not None,
            normalisation=collator.normalisation,
        )
        self._storage_faults = 0
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(closing(self._turns))
        self._stack.enter_context(self._group)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def usual_depth(self, batch_size: int) -> int:
        """How many batches' worth of decodes to keep ahead. It changes as devices start up or are turned off."""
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
        if self._has_functions:
            depth += 1  # A batch waits one step for its turn in the user's thread.
        return depth

    def start(self, decodes: Sequence[Decode], at_once: int) -> list[Started]:
        """``at_once`` is how many decodes, with those of other calls, are to keep the workers busy."""
        by_kind: dict[int, list[int]] = {}
        for place, decode in enumerate(decodes):
            by_kind.setdefault(decode.row.kind, []).append(place)
        started: dict[int, Started] = {}
        for kind, places in by_kind.items():  # A request holds rows of one kind.
            reads = [self._read(decodes[place].row, decodes[place]) for place in places]
            groups = several.groups(self._engines[kind], reads, self._options, _SECONDS_IN_REQUEST, at_once)
            for rows, worker in groups:
                stages = self._decoded([decodes[places[row]] for row in rows], [reads[row] for row in rows])
                task = self._turns.submit(stages, worker)
                for place, row in enumerate(rows):
                    started[places[row]] = Started(task, place)
        return [started[place] for place in range(len(decodes))]

    def collated(
        self, needed: Iterable[Started], buffer: Buffer | None, rows: Callable[[], list[RowResult]]
    ) -> Future[Collated]:
        """Make a batch of the rows, once the decodes that they need are done."""

        def collate() -> Collated:
            results = rows()
            return self._collator.collate(buffer, results), results

        tasks = list(dict.fromkeys(one.task for one in needed))
        return self._group.when_done(tasks, collate, is_quick=self._collator.is_quick)

    def wait_for(self, future: Future[T]) -> T:
        """Call this in the user's thread, which runs the user's functions meanwhile."""
        return self._turns.wait_for(future)

    def _read(self, row: RowToRead, decode: Decode) -> Read:
        request = row.request
        if request.sampler is not self._samplers[row.kind]:
            request = replace(request, sampler=self._samplers[row.kind])
        return Read(row.source, request, decode.buffer or self._collator.memory_on(self._target))

    def _decoded(self, decodes: list[Decode], reads: list[Read]) -> Stages[list[list[RowResult]]]:
        """The views of each decode, with those that fail replaced."""
        outcomes = yield from self._outcomes(decodes[0].row, decodes[0], reads)
        found = []
        for decode, outcome in zip(decodes, outcomes, strict=True):
            views = self._views(decode.row, decode, outcome)
            if any(view.error is not None for view in views):
                yield from self._replace(decode, views)
            found.append(views)
        return found

    def _replace(self, decode: Decode, views: list[RowResult]) -> Stages[None]:
        """Put in the place of each failed view that of the first replacement in which it works."""
        for row in decode.replacements:
            raise_if_set(self._options.cancelled)
            (outcome,) = yield from self._outcomes(row, decode, [self._read(row, decode)])
            for number, other in enumerate(self._views(row, decode, outcome)):
                failed = views[number]
                if other.error is None and not isinstance(failed.outcome, Sample):
                    views[number] = other._replace(error=failed.error, is_known_bad=failed.is_known_bad)
            if all(isinstance(view.outcome, Sample) for view in views) or self._storage_faults >= _OUTAGE:
                return

    def _outcomes(self, row: RowToRead, decode: Decode, reads: list[Read]) -> Stages[list[Outcome]]:
        batch_rows = None  # Views are checked one by one.
        if self._repeats == 1:
            batch_rows = self._padded_with(decode)
        return several.read_rows(self._engines[row.kind], reads, self._options, batch_rows=batch_rows)

    def _padded_with(self, decode: Decode) -> int:
        """How many rows' audio may be padded to the length of this one's."""
        return decode.batch_size if self._collator.stacks else 1

    def _views(self, row: RowToRead, decode: Decode, outcome: Outcome) -> list[RowResult]:
        outcome, columns = row.with_columns(outcome)
        if not isinstance(outcome, StorageError):
            self._storage_faults = 0
        elif not row.failed_at_listing:
            self._storage_faults += 1
        views = []
        for number in range(self._repeats):
            view = outcome
            if self._repeats > 1 and isinstance(outcome, Sample):
                view = self._view(row, decode, outcome.view(number))
            result = RowResult(
                asked=decode.row.id,
                row=row.id,
                kind=row.kind,
                source=row.shown_source,
                label=row.label,
                outcome=view,
                error=None if isinstance(view, Sample) else view,
                salt=view_seeds(row.request.salt, number),
                columns=columns,
                is_repeat=decode.is_repeat,
                is_known_bad=row.failed_at_listing,
            )
            views.append(result)
        return views

    def _view(self, row: RowToRead, decode: Decode, view: Sample) -> Outcome:
        """One window may fall on damage that the others miss."""
        for one in several.samples_in(view):
            audio_bytes = 0 if one.audio is None else one.audio.nbytes
            error = self._engines[row.kind].row_error(one, one.mask, audio_bytes, self._padded_with(decode))
            if error is not None:
                return error
        return view
