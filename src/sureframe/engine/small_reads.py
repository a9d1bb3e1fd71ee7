"""Serves small reads of known files: several in one request, from videos that a worker keeps open.

This path decides nothing about a file. Whatever goes wrong on it, the file is forgotten and each row is read again
by itself, with its own deadline and verdict.
"""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple, TypeVar

from sureframe.backends.pyav import PyAVSpec
from sureframe.decode.plan import plan
from sureframe.engine.breaker import Attempt
from sureframe.engine.connection import Deadlines
from sureframe.engine.known_files import KnownFile
from sureframe.engine.open_video import CallOptions, OpenVideo
from sureframe.engine.process import WorkerLost
from sureframe.engine.runtime import Runtime
from sureframe.engine.sample import Sample
from sureframe.engine.scheduler import Stages
from sureframe.engine.selection import USERS_TURN, Selection, needs_users_turn, select
from sureframe.engine.settings import Settings
from sureframe.engine.stats import StatsRecorder
from sureframe.engine.workers import Worker
from sureframe.errors import Reason, SureframeError
from sureframe.events import emit
from sureframe.index.frame_index import FrameIndex
from sureframe.ipc.frame_buffer import FrameBuffer
from sureframe.ipc.messages import GroupRequest, KeptFile, SmallRead
from sureframe.picture.convert import Pixels
from sureframe.quarantine.ledger import Quarantine
from sureframe.sampling.called_once import CalledOnce
from sureframe.sampling.request import SampleRequest
from sureframe.sampling.timeline import Ints
from sureframe.storage.local_file import FileRange
from sureframe.storage.members import ListedMember
from sureframe.storage.sources import SourceLike, resolve

T = TypeVar("T")

_GROUP_PIXELS = 6_000_000
"""The work in one group, which takes a few milliseconds. A larger read would gain from a second thread."""
_LARGEST_READ = 4 * _GROUP_PIXELS
_PIXELS_PER_INDEX_ROW = 200
"""Opening a long file takes about as long as decoding this many pixels for each of its packets."""
_PIXELS_IN_QUARTER_SECOND = 250_000_000
"""Roughly, for one CPU core."""
_FEW_PACKETS = 8
"""So few packets gain nothing from threads, and less from a GPU than it costs to send them there."""


class Row(NamedTuple):
    source: SourceLike
    request: SampleRequest
    buffer: FrameBuffer


class Group(NamedTuple):
    rows: list[int]
    worker: Worker | None = None
    """A worker that has their files open."""


class _Planned(NamedTuple):
    row: int
    known: KnownFile
    selection: Selection
    pixels: Pixels


@dataclass(frozen=True)
class SmallReads:
    settings: Settings
    runtime: Runtime
    ledger: Quarantine
    stats: StatsRecorder

    def remember(self, video: OpenVideo, indices: Ints) -> None:
        """Take note of a file that has just given those frames."""
        request, index, files = video.request, video.index, self.runtime.known_files
        if not self._is_on() or not isinstance(request.location, FileRange) or request.expected is None:
            return
        files.forget(key := (request.source_key, request.limits, self.settings.index_cache))
        if index.counted or index.info.variable_size or video.warnings:
            return
        file = KeptFile(request.location, request.expected, request.limits, index)
        known = KnownFile(key, video.name, request.token, file)
        _note_read(known, _packets_for(index, indices), indices)
        if _is_within(known, _LARGEST_READ):
            files.add(known)

    def groups(self, sources: Sequence[SourceLike], options: CallOptions) -> list[Group]:
        """Divide the rows of a batch. The row of a file that isn't known is a group by itself."""
        groups, by_worker = [], dict[Worker | None, list[tuple[int, int, int]]]()
        for row, known in enumerate(self._look_up(sources, options)[0]):
            if known is None:
                groups.append(Group([row]))
            else:
                by_worker.setdefault(known.worker, []).append((known.token, row, known.pixels))
        total = sum(pixels for rows in by_worker.values() for _, _, pixels in rows)
        if not total:
            return groups
        capacity = self.settings.cpu_claim().capacity
        share = total / (capacity * math.ceil(total / capacity / _GROUP_PIXELS))
        for worker, rows in by_worker.items():
            work = math.inf
            for _, row, pixels in sorted(rows):
                if work + pixels / 2 > share:
                    groups.append(Group([], worker))
                    work = 0
                groups[-1].rows.append(row)
                work += pixels
        return sorted(groups, key=lambda group: group.rows[0])

    def read(self, rows: Sequence[Row], options: CallOptions) -> Stages[list[Sample | SampleRequest]]:
        """For a row that must be read by itself, the result is the request to do that with."""
        samples: list[Sample | SampleRequest] = [row.request for row in rows]
        files, attempts, most_pixels = self._look_up([row.source for row in rows], options)
        if (first := next(filter(None, files), None)) is None:
            return samples
        claim = self.settings.cpu_claim()._replace(prefers=first.worker)
        worker = yield claim
        without_verdict = {
            known for known in set(filter(None, files)) if has_no_verdict(self.ledger, known.key[0])
        }
        takes_turn = needs_users_turn(self.settings, rows[0].request)
        if takes_turn:
            yield USERS_TURN
        planned, reads = [], []
        for number, (known, (_, request, buffer)) in enumerate(zip(files, rows, strict=True)):
            if known is None or known not in without_verdict:
                continue
            if callable(request.sampler):
                request = replace(request, sampler=CalledOnce(request.sampler))
            samples[number] = request = request.seeded()
            try:
                selection = select(self.settings, known.index, request)
            except Exception:  # The file may have changed. If it hasn't, the row raises this again.
                self.runtime.known_files.forget(known.key)
                continue
            if selection.slots.indices.size * known.index.info.longest_gop > _FEW_PACKETS:
                _note_read(known, _packets_for(known.index, selection.slots.indices), selection.slots.indices)
                if not _is_within(known, most_pixels):
                    continue
            indices, output = selection.slots.indices, selection.output
            size = output.resize.output(known.index.geometry(square_pixels=output.resize.square_pixels))
            array = output.array(indices.shape, size)
            planned.append(_Planned(number, known, selection, buffer.allocate(array).pixels))
            reads.append(SmallRead(known.token, indices.tolist(), output, array.shape))
        if takes_turn:
            worker = yield claim
        for (number, known, selection, pixels), packets in zip(
            planned, self._decode(worker, planned, reads, options), strict=True
        ):
            if packets is None:
                self.runtime.known_files.forget(known.key)
                continue
            index, slots = known.index, selection.slots
            _note_read(known, packets, slots.indices)
            if known.worker is None:
                known.home = weakref.ref(worker)
            self.stats.sampled(PyAVSpec.name, attempts, None)
            samples[number] = Sample(
                pixels,
                slots.indices,
                index.timeline.seconds(slots.indices),
                slots.mask,
                index.info,
                PyAVSpec.name,
                attempts,
                (),
                None,
                known.name,
                selection.output.resize,
                selection.is_drawn,
            )
        return samples

    def _decode(
        self, worker: Worker, planned: list[_Planned], reads: list[SmallRead], options: CallOptions
    ) -> list[int | None]:
        if not planned:
            return []
        policy, started = self.settings.retry_policy, time.perf_counter()
        request = GroupRequest(reads, {one.known.token: one.known.file for one in planned})
        try:
            deadlines = Deadlines(policy.timeout, policy.timeout, options.cancelled)
            return worker.read_group(request, deadlines, [one.pixels for one in planned])
        except SureframeError as error:
            if isinstance(error, WorkerLost):
                message = f"{error.message}; another sample in the same request may be the cause"
                emit(
                    "warning",
                    "worker_lost",
                    source=planned[0].known.name,
                    reason=str(error.reason),
                    message=message,
                )
            return [None] * len(planned)
        finally:
            self.stats.spent(PyAVSpec.name, time.perf_counter() - started)

    def _is_on(self) -> bool:
        settings = self.settings
        return settings.index_cache is not None and settings.audio is None and settings.frame_cache is None

    def _look_up(
        self, sources: Sequence[SourceLike], options: CallOptions
    ) -> tuple[list[KnownFile | None], tuple[Attempt, ...], int]:
        """Each source's file if its latest read was small, why other backends aren't used, and the largest work."""
        settings, files = self.settings, self.runtime.known_files
        is_special = options.audit or options.worker is not None or not (files and self._is_on())
        if is_special or (attempts := self._passed_over(options.gpu)) is None:
            return [None] * len(sources), (), 0
        most = _LARGEST_READ
        if options.may_use_idle_cpus and settings.cpu_claim().capacity > 1:
            most = _GROUP_PIXELS
        for attempt in attempts:
            if attempt.reason is Reason.BUSY:
                # Only a read that is far quicker than any on the device is kept from it.
                overhead = self.runtime.costs.least_overhead(attempt.backend)
                most = min(most, int(_PIXELS_IN_QUARTER_SECOND * overhead))
        audits = settings.on_damage == "reject"

        def look_up(source: object) -> KnownFile | None:
            key = resolve(source, settings.retry_policy, settings.storage_options).key
            known = files.get((key, settings.limits, settings.index_cache))
            return (
                known if known and _is_within(known, most) and (known.index.audited or not audits) else None
            )

        paths = [one if isinstance(one, str | PurePath | ListedMember) else None for one in sources]
        found = {path: None if path is None else look_up(path) for path in set(paths)}
        return [found[path] for path in paths], attempts, most

    def _passed_over(self, gpu: int) -> tuple[Attempt, ...] | None:
        """None unless pyav may be chosen, whatever the file."""
        breaker, attempts = self.runtime.breaker(gpu), []
        for backend in self.settings.backends:
            if off := breaker.why_off(backend):
                attempts.append(off)
            elif isinstance(backend, PyAVSpec):
                return tuple(attempts)
            elif self.settings.schedule == "fastest" and backend.accelerated:
                attempts.append(
                    Attempt(backend.name, Reason.BUSY, "pyav would finish so small a read sooner")
                )
            else:
                return None
        return None


def has_no_verdict(ledger: Quarantine, key: str) -> bool:
    entry = ledger.latest(key)
    return entry is None or entry.status in ("ok", "released")


def in_row_order(groups: Sequence[Group], results: Sequence[Sequence[T]]) -> list[T]:
    """The results of each group's rows, as one list for the batch."""
    by_row = {
        row: result
        for group, found in zip(groups, results, strict=True)
        for row, result in zip(group.rows, found, strict=True)
    }
    return [by_row[row] for row in range(len(by_row))]


def _packets_for(index: FrameIndex, indices: Ints) -> int:
    return sum(run.last + 1 - run.first for run in plan(index, indices.ravel().tolist()))


def _note_read(known: KnownFile, packets: int, indices: Ints) -> None:
    known.packets, known.pixels = packets, (packets + 2 * indices.size) * math.prod(known.index.coded_size)


def _is_within(known: KnownFile, most_pixels: int) -> bool:
    """Whether the file's latest read was that small. With 0, only a read of a few packets is."""
    saved = _PIXELS_PER_INDEX_ROW * len(known.index.packets)
    return known.packets <= _FEW_PACKETS or (most_pixels > 0 and known.pixels <= most_pixels + saved)
