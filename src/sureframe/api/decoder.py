"""The public decoder, which returns torch tensors."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, Unpack, overload

import torch

from sureframe import arguments
from sureframe.api.batch_buffer import different_lengths, to_batch
from sureframe.api.reader import Reader
from sureframe.api.results import Batch, Clip
from sureframe.api.tensor_converter import TensorConverter
from sureframe.api.window_slicer import Block, WindowSlicer
from sureframe.audio.options import Audio
from sureframe.backends.protocol import Backend
from sureframe.container.demuxer import StreamLimits
from sureframe.engine.engine import Engine, Read
from sureframe.engine.grouping import in_row_order
from sureframe.engine.options import Channels, DecoderOptions, EngineOptions, Folder, OnDamage, Schedule
from sureframe.engine.settings import MAX_OUTPUT_BYTES, Settings, make_settings
from sureframe.engine.stats import Stats
from sureframe.engine.windows import window_blocks
from sureframe.frame_cache.options import FrameCache
from sureframe.info import VideoInfo
from sureframe.picture.framing import CropOption, SizeOption
from sureframe.picture.geometry import Fit, Hdr, Interpolation
from sureframe.picture.output import Layout
from sureframe.quarantine.ledger import Quarantine
from sureframe.sampling.request import Request, SampleRequest, checked, per_source, shape_of
from sureframe.sampling.slots import Short
from sureframe.storage.retry import RetryPolicy
from sureframe.storage.sources import SourceLike, drained, is_bytes_or_path, is_in_memory

_SECONDS_IN_REQUEST = 0.02
"""A batch ends with its slowest request, so they are kept short."""


class Decoder:
    """Samples frames from videos as torch tensors. It is safe across threads, pickles, and survives a fork.

    Workers start when first needed. They end with ``close``, with the ``with`` block, or with the process.

    Args:
        size: An int scales the short side to that length. ``(height, width)`` is exact. A ``PixelBudget``, or a
            function of ``(info)``, ``(info, row)`` or ``(info, row, rng)``, gives each video its own.
        crop: A centre crop after scaling, as an int or ``(height, width)``. Or a ``RandomCrop`` or a
            ``RandomResizedCrop``, which is drawn once for each clip.
        fit: How an exact ``size`` is reached: ``"crop"``, ``"pad"`` or ``"stretch"``.
        antialias: False gives the plain bilinear resize of SlowFast and pytorchvideo.
        interpolation: ``"bilinear"`` or ``"bicubic"``.
        square_pixels: False keeps the stored width of a video whose pixels aren't square.
        deinterlace: True deinterlaces the frames that are flagged. Frame numbers stay as they are.
        hdr: ``"tonemap"`` gives BT.709 SDR from HLG and PQ. ``"keep"`` leaves their signal as it is.
        audio: A sample rate, or an ``Audio``, adds the sound under the frames to each result.
        layout: The axes of ``frames``: ``"TCHW"``, ``"CTHW"`` or ``"THWC"``.
        dtype: ``torch.uint8``, ``torch.uint16``, or a float type for values from 0 to 1. All but the first keep a
            source's bits beyond 8.
        mean: Subtracted from float frames: one number, or three for red, green and blue.
        std: Divides float frames, after ``mean``.
        short: What fills slots when frames are too few: ``"repeat"``, ``"edge"``, ``"loop"``, ``"zeros"``
            or ``"error"``. ``"skip"`` fails that sample alone, with reason ``too_short``.
        device: Where frames land, whichever backend decoded them.
        backends: Names, or objects of the ``Backend`` protocol, in order of preference. None means ``dali``,
            ``nvdec`` and ``pyav``.
        schedule: With ``"fastest"``, a sample takes the first backend that can decode it unless a later one
            would finish clearly sooner. With ``"ordered"`` it always waits, so pixels repeat from run to run.
            None means ``"fastest"`` with the default backends, and ``"ordered"`` when ``backends`` is given.
        gpu_sessions: How many samples a GPU decodes at once, over all accelerated backends. None means two for
            each NVDEC engine, or 4 where that is unknown.
        gpu_memory: The most bytes of GPU memory for decoders, conversion and results on their way, by estimate.
            None means a tenth of the GPU's memory, up to 4 GiB.
        trust_gpu: True lets ``dali`` and ``nvdec`` take files in which they could miss damage.
        isolate: False decodes in this process, with no protection from hangs and crashes.
        workers: How many samples the CPU decodes at once. None means this process's share of the CPUs.
        timeout: Seconds without progress before a worker is killed.
        retries: Further tries after a storage fault.
        on_damage: ``"salvage"`` masks the damaged frames of a file, and ``"reject"`` quarantines it.
        tolerance: Seconds by which a slot may move to a frame that is cheaper to decode.
        quarantine: The folder of the ledger of bad files, or a ``Quarantine``. With None, verdicts last as long as
            the decoder.
        index_cache: True keeps frame indexes in your cache folder. Also a folder, or False.
        frame_cache: A folder, or a ``FrameCache``, keeps results on disk and gives them back without decoding.
        stream: The stream's index in the file. None means the best video stream that isn't cover art.
        max_pixels: A video with larger frames is refused as ``too_large``. Below the default, no file is blamed.
        max_frames: The same for a video with more frames.
        max_output_bytes: A sample that would be larger fails, without blaming its file. So does a row whose audio
            would make a batch's padded audio larger.
        storage_options: Passed to fsspec for URLs.

    Raises:
        ValueError: An option is not allowed, or another leaves it nothing to do. The message names it.

    Example:
        >>> with sureframe.Decoder(size=128, crop=112, backends=["pyav"]) as decoder:
        ...     decoder.sample("video.mp4", 8).frames.shape
        torch.Size([8, 3, 112, 112])
    """

    def __init__(
        self,
        *,
        size: SizeOption = None,
        crop: CropOption = None,
        fit: Fit = "crop",
        antialias: bool = True,
        interpolation: Interpolation = "bilinear",
        square_pixels: bool = True,
        deinterlace: bool = False,
        hdr: Hdr = "tonemap",
        audio: int | Audio | None = None,
        layout: Layout = "TCHW",
        dtype: torch.dtype = torch.uint8,
        mean: Channels = None,
        std: Channels = None,
        short: Short = "repeat",
        device: str | torch.device = "cpu",
        backends: Sequence[str | Backend] | None = None,
        schedule: Schedule | None = None,
        gpu_sessions: int | None = None,
        gpu_memory: int | None = None,
        trust_gpu: bool = False,
        isolate: bool = True,
        workers: int | None = None,
        timeout: float = RetryPolicy.timeout,
        retries: int = RetryPolicy.retries,
        on_damage: OnDamage = "salvage",
        tolerance: float = 0.0,
        quarantine: Folder | Quarantine | None = None,
        index_cache: bool | Folder | None = True,
        frame_cache: Folder | FrameCache | None = None,
        stream: int | None = None,
        max_pixels: int = StreamLimits.max_pixels,
        max_frames: int = StreamLimits.max_frames,
        max_output_bytes: int = MAX_OUTPUT_BYTES,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        given = locals()
        settings = make_settings(**{name: given[name] for name in EngineOptions.__annotations__})
        converter = TensorConverter(settings.output.memory, layout, dtype, mean, std, device)
        self._reader = Reader(Engine(replace(settings, item_size=dtype.itemsize)), converter)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers. Using the decoder again starts new ones.

        With ``isolate=True``, a call that is under way in another thread raises ``SureframeError``, with
        reason ``cancelled``.
        """
        self._reader.engine.close()

    @property
    def stats(self) -> Stats:
        """A snapshot of this process's ``samples``, ``seconds``, ``fallbacks``, ``failures`` and ``degraded``."""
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

    def sample(self, source: SourceLike, sampler: Request) -> Clip:
        """Sample frames from one video.

        Args:
            source: A path, bytes, a binary file object or an fsspec URL.
            sampler: A count, a list of frame numbers, a sampler, or a function that returns one of those. It takes
                ``(info)``, ``(info, row)`` or ``(info, row, rng)``. Here ``row`` is empty, and ``rng`` is fresh.

        Raises:
            VideoError: The file is bad.
            StorageError: The source is missing or can't be read.
            BackendError: No listed backend can decode it here.
            ValueError: The sampler is not allowed, or frames are too few under ``short="error"``.
            IndexError: A frame number is past the end of the video.

        Example:
            >>> sureframe.Decoder().sample("video.mp4", [0, 20, -1]).indices.tolist()
            [0, 20, 39]
        """
        request, engine = SampleRequest(checked(sampler)), self._reader.engine
        target, options = self._reader.target_and_options()
        return self._reader.converter.clip(
            engine.run(engine.sample(source, request, options, target)), target
        )

    def sample_batch(self, sources: Iterable[SourceLike], sampler: Request | Sequence[Request]) -> Batch:
        """Sample several videos in parallel. A bad or unreadable file gives a row with ``ok=False``.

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
                may_use_idle_cpus=len(listed) < engine.settings.cpu_claim().capacity,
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
        self, source: SourceLike, length: int, step: int = 1, *, batch_size: None = None
    ) -> Iterator[Clip]: ...

    @overload
    def windows(
        self, source: SourceLike, length: int, step: int = 1, *, batch_size: int
    ) -> Iterator[Batch]: ...

    def windows(
        self, source: SourceLike, length: int, step: int = 1, *, batch_size: int | None = None
    ) -> Iterator[Clip] | Iterator[Batch]:
        """Slide a window along a video, decoding each frame once, on any backend.

        Overlapping windows are views of the same memory, so clone one before writing to it.

        Args:
            source: A path, bytes, a binary file object or an fsspec URL.
            length: The frames in a window. A shorter video gives one padded window.
            step: Windows start at the multiples of this.
            batch_size: Yield a ``Batch`` of that many windows in place of each ``Clip``. A window with no usable
                frame has ``ok=False``, as in any batch.

        Raises:
            ValueError: An argument is not allowed, or the decoder has a ``tolerance`` or a ``frame_cache``.
            VideoError, StorageError, BackendError: As for ``sample``, while iterating.

        Example:
            >>> [clip.indices.tolist() for clip in sureframe.Decoder().windows("video.mp4", 2, step=15)]
            [[0, 1], [15, 16], [30, 31]]
        """
        length, step = arguments.integer("length", length, 1), arguments.integer("step", step, 1)
        group = 1 if batch_size is None else arguments.integer("batch_size", batch_size, 1)
        engine, (target, options) = self._reader.engine, self._reader.target_and_options()
        _require_streamable(engine.settings)
        samples = window_blocks(engine, source, length, step, group, options, target)
        slicer = WindowSlicer(engine, length, min(step, length))
        blocks = slicer.joined(
            Block(sample, self._reader.converter.clip(sample, target)) for sample in samples
        )
        if batch_size is None:
            return slicer.clips(blocks)
        return slicer.batches(blocks, group, source)


def _require_streamable(settings: Settings) -> None:
    if settings.tolerance:
        raise ValueError("tolerance is not allowed with windows(), whose frames are always consecutive")
    if settings.frame_cache is not None:
        raise ValueError("frame_cache is not allowed with windows(), whose frames are never kept")


def reader_of(decoder: Decoder) -> Reader:
    """The engine and converter behind a decoder, for the datasets."""
    return decoder._reader


def on_shared_workers(**options: Unpack[DecoderOptions]) -> Decoder:
    decoder = Decoder(**options)
    decoder._reader = replace(decoder._reader, engine=Engine.shared(decoder._reader.engine.settings))
    return decoder
