"""The public decoder, which returns torch tensors."""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Self, Unpack, overload

from sureframe import arguments
from sureframe.api.batch_buffer import different_lengths, to_batch
from sureframe.api.reader import TensorReader
from sureframe.api.results import Batch, Clip
from sureframe.api.tensor_converter import ALL_GROUPS
from sureframe.api.window_slicer import WindowSlicer
from sureframe.errors import Reason, SureframeError
from sureframe.info import VideoInfo
from sureframe.ledger.ledger import Quarantine
from sureframe.media.audio.options import require_stackable
from sureframe.options.keywords import DecoderOptions, ResultKeywords, takes
from sureframe.options.settings import Settings
from sureframe.reading.engine import Engine, Read
from sureframe.reading.stats import Stats
from sureframe.reading.windows import window_blocks
from sureframe.routing.grouping import in_row_order
from sureframe.sampling.request import Request, SampleRequest, checked, per_source, shape_of
from sureframe.sampling.sliding import Sliding, Tail
from sureframe.storage.sources import SourceLike, drained, is_bytes_or_path, is_in_memory

_SECONDS_IN_REQUEST = 0.04
"""A batch ends with its slowest request, so they are kept short."""


class Decoder:
    """Samples frames from videos as torch tensors. It is safe across threads, pickles, and survives a fork.

    Workers start when first needed. They end with ``close``, with the ``with`` block, or with the process.

    Args:
        **options: Keywords for pictures, tensors, backends, workers, storage and limits. ``help(Decoder)`` and the
            API reference describe each.

    Raises:
        ValueError: An option is not allowed, or another leaves it nothing to do. The message names it.

    Example:
        >>> with sureframe.Decoder(size=128, crop=112, backends=["pyav"]) as decoder:
        ...     decoder.sample("video.mp4", 8).frames.shape
        torch.Size([8, 3, 112, 112])
    """

    # So that help() describes every option.
    __doc__ = "\n\n".join(
        inspect.cleandoc(text or "") for text in (__doc__, *(group.__doc__ for group in ALL_GROUPS))
    )

    @takes(DecoderOptions, ALL_GROUPS)
    def __init__(self, **options: Unpack[DecoderOptions]) -> None:
        self._reader = TensorReader.from_options(options)

    @takes(ResultKeywords, ALL_GROUPS)
    def with_options(self, **options: Unpack[ResultKeywords]) -> Self:
        """Return a decoder with other options for its results, on the same workers, ledger and statistics.

        It starts nothing, so a server can make one for each request. The workers still belong to the original:
        closing that ends them, and closing this one does nothing. A pickled copy has workers of its own.

        Args:
            **options: Any of ``Decoder``'s options for pictures, tensors, limits and what a sample holds, and
                ``frame_cache``. Those that are left out keep this decoder's values.

        Raises:
            TypeError: An option concerns workers, backends or storage, which are shared.
            ValueError: An option is not allowed, by itself or with one that is kept.

        Example:
            >>> decoder = sureframe.Decoder(size=128, crop=112)
            >>> decoder.with_options(crop=64).sample("video.mp4", 8).frames.shape
            torch.Size([8, 3, 64, 64])
        """
        other = copy.copy(self)
        other._reader = self._reader.with_options(options)
        return other

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. Using the decoder again starts new ones.

        With ``isolate=True``, a call that is under way in another thread raises ``SureframeError``, with
        reason ``cancelled``. On a decoder from ``with_options``, this does nothing.
        """
        self._reader.engine.close()

    @property
    def stats(self) -> Stats:
        """A snapshot of this process's ``samples`` and ``seconds`` by backend, ``fallbacks`` by backend and reason,
        and ``failures`` and ``degraded`` by reason. Hits of the frame cache are ``samples["frame_cache"]``.
        """
        return self._reader.engine.stats.snapshot()

    @property
    def quarantine(self) -> Quarantine:
        """The ledger that this decoder reads and writes."""
        return self._reader.engine.ledger

    def probe(self, source: SourceLike) -> VideoInfo:
        """Say what a video holds. That is the file's own, whatever the options for frames.

        Args:
            source: A path, bytes, a binary file object or an fsspec URL.

        Raises:
            VideoError: The file is bad.
            StorageError: The source is missing or can't be read.

        Example:
            >>> sureframe.Decoder().probe("video.mp4").num_frames
            40
        """
        engine = self._reader.engine
        return engine.run(engine.index(source)).info

    def sample(self, source: SourceLike, sampler: Request, *, deadline: float | None = None) -> Clip:
        """Sample frames from one video, as a ``Clip``.

        Args:
            source: A path, bytes, a binary file object or an fsspec URL.
            sampler: A count, a list of frame numbers, a sampler, or a function that returns one of those. It takes
                ``(info)``, ``(info, row)`` or ``(info, row, rng)``. Here ``row`` is empty, and ``rng`` is fresh.
            deadline: The most seconds in all, whether they go on waiting for a worker, on storage, on decoding or on
                your functions, which then run in another thread.

        Raises:
            SureframeError: The deadline has passed. The reason is ``deadline``, and no file is blamed.
            VideoError: The file is bad.
            StorageError: The source is missing or can't be read.
            BackendError: No listed backend can decode it here.
            ValueError: The sampler is not allowed, or frames are too few under ``short="error"``.
            IndexError: A frame number is past the end of the video.

        Example:
            >>> sureframe.Decoder().sample("video.mp4", [0, 20, -1]).indices.tolist()
            [0, 20, 39]
        """
        request = SampleRequest(checked(sampler))
        engine = self._reader.engine
        if deadline is None:
            target, options = self._reader.target_and_options()
            sample = engine.run(engine.sample(source, request, options, target))
            return self._reader.converter.clip(sample, target)
        seconds = arguments.number("deadline", deadline)
        task = self._reader.submit(source, request)
        if not task.wait(seconds):
            raise self._overdue(seconds)
        return task.result()

    async def asample(self, source: SourceLike, sampler: Request, *, deadline: float | None = None) -> Clip:
        """``sample`` for asyncio. Cancelling the await stops the work, frees its worker and blames no file.

        All of the work is done off the event loop, so your sampler and size functions run in another thread.

        Args:
            source, sampler, deadline: As for ``sample``.

        Raises:
            SureframeError, ValueError, IndexError: As for ``sample``.

        Example:
            >>> import asyncio
            >>> asyncio.run(sureframe.Decoder().asample("video.mp4", [0, -1], deadline=30)).indices.tolist()
            [0, 39]
        """
        request = SampleRequest(checked(sampler))
        seconds = None if deadline is None else arguments.number("deadline", deadline)
        task = self._reader.submit(source, request)
        if not await task.await_end(seconds):
            raise self._overdue(seconds)
        return task.result()

    def _overdue(self, seconds: float | None) -> SureframeError:
        self._reader.engine.stats.failed(Reason.DEADLINE)
        return SureframeError(Reason.DEADLINE, f"the sample was not ready within deadline={seconds:g} s")

    def sample_batch(self, sources: Iterable[SourceLike], sampler: Request | Sequence[Request]) -> Batch:
        """Sample several videos in parallel, as a ``Batch``. A bad or unreadable file gives a row with ``ok=False``.

        Args:
            sources: Each is a path, bytes, a binary file object or an fsspec URL.
            sampler: One for all sources, as in ``sample``, or a list with a sampler or frame list for each.

        Raises:
            BackendError: No listed backend works on this machine.
            ValueError: An argument is not allowed, or the clips differ in shape.
            IndexError: A frame number is past the end of a video.

        Example:
            >>> sureframe.Decoder(crop=96).sample_batch(["video.mp4", "broken.mp4"], 8).ok.tolist()
            [True, False]
        """
        if (
            isinstance(sources, str | bytes | os.PathLike)
            or is_in_memory(sources)
            or is_bytes_or_path(sources)
        ):
            raise ValueError("sources is a single source: give a list, or call sample()")
        require_stackable(self._reader.engine.settings.audio)
        pairs = [(source, drained(source)) for source in sources]
        listed = [source for source, _ in pairs]
        samplers = per_source(sampler, len(listed))
        shapes = list(dict.fromkeys(filter(None, map(shape_of, samplers))))
        if len(shapes) > 1:
            raise different_lengths(*shapes[:2])
        engine, (target, options) = self._reader.engine, self._reader.target_and_options()
        buffer = self._reader.batch_buffer(len(listed), shapes[0] if shapes else None, target)
        reads = [
            Read(source, SampleRequest(samplers[row]), buffer.row(row))
            for row, (_, source) in enumerate(pairs)
        ]
        with engine.group() as tasks:
            options = replace(
                options,
                cancelled=tasks.cancelled,
                may_use_idle_cpus=len(listed) < tasks.cpu.capacity,
                cpu=tasks.cpu,
                normalisation=self._reader.converter.normalisation(target),
            )
            groups = engine.groups(reads, options, _SECONDS_IN_REQUEST)
            pending = []
            for group in groups:
                stages = engine.read([reads[row] for row in group.rows], options, batch_rows=len(reads))
                pending.append(tasks.submit(stages, group.worker))
            outcomes = in_row_order(groups, [future.result() for future in pending])
        frames, slots = self._reader.batch_frames(buffer, outcomes, target)
        return self._reader.converter.with_audio(
            to_batch(frames, outcomes, slots, listed), outcomes, engine.settings.audio, target
        )

    @overload
    def windows(
        self,
        source: SourceLike,
        length: int,
        step: int = 1,
        *,
        fps: float | Fraction | None = None,
        start: float | Fraction | None = None,
        end: float | Fraction | None = None,
        tail: Tail = "drop",
        batch_size: None = None,
    ) -> Iterator[Clip]: ...

    @overload
    def windows(
        self,
        source: SourceLike,
        length: int,
        step: int = 1,
        *,
        fps: float | Fraction | None = None,
        start: float | Fraction | None = None,
        end: float | Fraction | None = None,
        tail: Tail = "drop",
        batch_size: int,
    ) -> Iterator[Batch]: ...

    def windows(
        self,
        source: SourceLike,
        length: int,
        step: int = 1,
        *,
        fps: float | Fraction | None = None,
        start: float | Fraction | None = None,
        end: float | Fraction | None = None,
        tail: Tail = "drop",
        batch_size: int | None = None,
    ) -> Iterator[Clip] | Iterator[Batch]:
        """Slide a window along a video, decoding each frame once. Each is a ``Clip``, or a row of a ``Batch``.

        Overlapping windows are views of the same memory, so clone one before writing to it.

        Args:
            source: A path, bytes, a binary file object or an fsspec URL.
            length: The frames in a window. A shorter video or span gives one padded window.
            step: Windows start so many frames apart.
            fps: Take the frames on screen at this rate, as ``AtFps`` does. ``length`` and ``step`` then count those.
            start: The seconds at which to begin.
            end: The seconds at which to stop.
            tail: ``"drop"`` leaves out the frames after the last whole window. ``"pad"`` gives them one more window,
                which is filled as ``short`` says, and masked there.
            batch_size: Yield a ``Batch`` of that many windows in place of each ``Clip``. A window with no usable
                frame has ``ok=False``, as in any batch.

        Raises:
            ValueError: An argument is not allowed, or the decoder has a ``tolerance`` or a ``frame_cache``.
            VideoError, StorageError, BackendError: As for ``sample``, while iterating.
            IndexError: While iterating, if ``start`` is past the end of a video that is not truncated.

        Example:
            >>> [clip.indices.tolist() for clip in sureframe.Decoder().windows("video.mp4", 2, step=15)]
            [[0, 1], [15, 16], [30, 31]]
            >>> windows = sureframe.Decoder().windows("video.mp4", 3, step=3, fps=5, tail="pad")
            >>> [clip.indices[clip.mask].tolist() for clip in windows]
            [[0, 5, 10], [15, 20, 25], [30, 35]]
        """
        sliding = Sliding(length, step, fps, start, end, tail)
        group = 1 if batch_size is None else arguments.integer("batch_size", batch_size, 1)
        engine = self._reader.engine
        target, options = self._reader.target_and_options()
        _require_streamable(engine.settings, sliding)
        samples = window_blocks(engine, source, sliding, group, options, target)
        slicer = WindowSlicer(engine, sliding.length, sliding.pitch)
        blocks = slicer.blocks(samples, lambda sample: self._reader.converter.clip(sample, target))
        if batch_size is None:
            return slicer.clips(blocks)
        return slicer.batches(blocks, group, source)


def _require_streamable(settings: Settings, sliding: Sliding) -> None:
    if sliding.tail == "pad" and settings.short in ("error", "skip"):
        raise ValueError(f"tail='pad' is not allowed with short={settings.short!r}, which never pads")
    if settings.tolerance:
        raise ValueError("tolerance is not allowed with windows(), whose frames are always exact")
    if settings.frame_cache is not None:
        raise ValueError("frame_cache is not allowed with windows(), whose frames are never kept")


def reader_of(decoder: Decoder) -> TensorReader:
    """The engine and converter behind a decoder, for the datasets."""
    return decoder._reader


def on_shared_workers(**options: Unpack[DecoderOptions]) -> Decoder:
    decoder = Decoder(**options)
    decoder._reader = replace(decoder._reader, engine=Engine.shared(decoder._reader.engine.settings))
    return decoder
