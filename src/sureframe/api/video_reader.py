"""One open video, whose frames are read by number."""

from __future__ import annotations

import itertools
import operator
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, SupportsIndex, TypeVar, Unpack, overload

import numpy as np
import torch

from sureframe.api.reader import TensorReader
from sureframe.api.results import Clip
from sureframe.api.tensor_converter import ALL_GROUPS
from sureframe.events import emit
from sureframe.info import VideoInfo
from sureframe.media.decode.plan import plan
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import INTACT, FrameIndex
from sureframe.media.picture.budget import PixelBudget
from sureframe.media.picture.geometry import Library
from sureframe.options.keywords import DecoderOptions, takes
from sureframe.options.settings import Settings
from sureframe.reading.context import CallOptions
from sureframe.reading.engine import Engine
from sureframe.reading.held import HeldVideo
from sureframe.reading.sample import Sample
from sureframe.runtime.scheduler import Stages
from sureframe.sampling.listed import Indices
from sureframe.sampling.request import Request, SampleRequest, checked
from sureframe.storage.base import Source
from sureframe.storage.kept_file import KeptFile
from sureframe.storage.local_file import FileIdentity, FileVersion
from sureframe.storage.named import Named
from sureframe.storage.sources import Buffer, FileObject, LocalFile, SourceLike, resolve
from sureframe.worker.protocol.frame_buffer import FrameBuffer, NewArray

T = TypeVar("T")

_BLOCK_FRAMES = 64
_BLOCK_BYTES = 24 << 20
_ALL_BLOCKS_BYTES = 256 << 20
"""All of a process's readers share about this much for frames that they have read ahead."""
_PRUNED_SHARE = 0.7
"""About this share of a run's packets is decoded when few of its frames are wanted."""


@dataclass(frozen=True, eq=False)
class _Block:
    """Frames that were read ahead."""

    numbers: range
    sample: Sample


_blocks: weakref.WeakSet[_Block] = weakref.WeakSet()


class VideoReader:
    """One open video. ``reader[i]`` is a frame, a slice or a list gives a ``Clip``, and iterating gives each frame.

    A read that goes forward carries on from where the decoder is, and a loop with a steady step is read ahead.
    Readers share the workers of ``sureframe.sample``, and hold no descriptor. A reader is safe across threads,
    pickles, and survives a fork or a killed worker. If its file is replaced or rewritten, reads raise
    ``StorageError``. A single frame has no mask, so a damaged one is logged: ``reader[[i]].mask`` tells them apart.

    Args:
        source: A path, bytes, a binary file object or an fsspec URL.
        **options: Any option of ``Decoder`` but ``short``, ``tolerance`` and ``frame_cache``. A random crop is drawn
            once for the reader.

    Raises:
        VideoError: The file is bad.
        StorageError: The source is missing or can't be read.
        BackendError: No listed backend can decode it here.
        ValueError: An option is not allowed, or the reader is closed.
        IndexError: A frame number is outside the video.

    Example:
        >>> with sureframe.VideoReader("video.mp4", size=72) as reader:
        ...     len(reader), reader[7].shape, reader[10:40:10].indices.tolist()
        (40, torch.Size([3, 72, 128]), [10, 20, 30])
    """

    @takes(DecoderOptions, ALL_GROUPS)
    def __init__(self, source: SourceLike, **options: Unpack[DecoderOptions]) -> None:
        own = TensorReader.from_options(options)
        settings = own.engine.settings
        _refuse_idle_options(settings)
        self._reader = replace(own, engine=Engine.shared(settings))
        own.converter.target()  # A missing GPU is refused now, and not at the first frame.
        self._entropy = secrets.randbits(62)
        self._unmasked: set[int] = set()
        """The damaged frames that have been handed out with no mask."""
        self._start(_lasting(source, settings))
        self._index, self._version = self._reader.engine.run(self._indexed(None))

    def __len__(self) -> int:
        return self._index.info.num_frames

    @property
    def info(self) -> VideoInfo:
        """The video's ``VideoInfo``, as ``probe`` gives it. It follows any damage that reading finds."""
        return self._index.info

    @property
    def timestamps(self) -> torch.Tensor:
        """Each frame's seconds from the first frame, as float64."""
        return torch.from_numpy(self._index.timeline.seconds(np.arange(len(self))))

    @property
    def keyframes(self) -> torch.Tensor:
        """The numbers of the frames at which decoding can start, as int64. They are the quickest to read."""
        _, firsts = np.unique(self._index.entry_of, return_index=True)
        return torch.from_numpy(np.sort(firsts))

    @overload
    def __getitem__(self, key: slice | Sequence[int]) -> Clip: ...

    @overload
    def __getitem__(self, key: SupportsIndex) -> torch.Tensor: ...

    def __getitem__(self, key: Any) -> Clip | torch.Tensor:
        if self._source is None:
            raise ValueError("the reader is closed")
        while True:
            # If decoding corrects the length, the key may mean other frames, or none.
            count = len(self)
            try:
                found = self._item(key)
                if len(self) == count:
                    return found
            except IndexError:
                if len(self) == count:
                    raise

    def __iter__(self) -> Iterator[torch.Tensor]:
        for number in itertools.count():
            try:
                frame = self[number]
            except IndexError:
                if number < len(self):
                    raise
                return
            yield frame

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the source and the frames that were read ahead. A file object stays open."""
        self._start(None)

    def __repr__(self) -> str:
        info = self.info
        return f"VideoReader(frames={len(self)}, size={info.height}x{info.width}, fps={info.fps:g})"

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("_source", "_kept", "_block")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reader = replace(self._reader, engine=Engine.shared(self._reader.engine.settings))
        self._start(self._given)

    def _start(self, given: SourceLike | None) -> None:
        self._given = given
        self._source: Any = given
        if given is not None:
            source = _resolved(given, self._reader.engine.settings)
            # A URL is resolved for each read, so that its server says whether it has changed.
            if not source.has_latency:
                self._source = source
        self._kept: KeptFile | None = None
        self._token = secrets.randbits(62)
        self._block: _Block | None = None
        # The last frame that was decoded, and the last single frame that was asked for.
        self._decoded: int | None = None
        self._asked: int | None = None
        # The step that led to that one, and how many times in a row it has been taken.
        self._step = 0
        self._steps = 0
        self._frame_bytes = 0

    def _item(self, key: Any) -> Clip | torch.Tensor:
        if isinstance(key, slice):
            return self._clip(range(*key.indices(len(self))))
        if hasattr(key, "tolist"):
            key = key.tolist()
        if isinstance(key, list | tuple | range):
            return self._clip([self._number(one) for one in key])
        number = self._number(key)
        frame = self._frame(number)
        note_unmasked(self, [number])
        return frame

    def _number(self, key: Any) -> int:
        if isinstance(key, bool) or not hasattr(key, "__index__"):
            raise TypeError(f"{key!r} is not a frame number: give an integer, a slice or a list of integers")
        number = operator.index(key)
        count = len(self)
        if not -count <= number < count:
            raise IndexError(f"frame index {number} is out of range: the video has {count} frames")
        return number % count

    # Frames and clips.

    def _clip(self, numbers: Sequence[int]) -> Clip:
        target, call = self._reader.target_and_options()
        clip = self._reader.converter.clip(self._read(numbers or [0], call, target), target)
        if numbers:
            return clip
        # Only a frame that has been read shows the shape of no frames.
        return replace(
            clip,
            frames=clip.frames.narrow(self._reader.engine.settings.layout.index("T"), 0, 0),
            indices=clip.indices[:0],
            timestamps=clip.timestamps[:0],
            mask=clip.mask[:0],
            audio=None if clip.audio is None else clip.audio[:, :0],
        )

    def _frame(self, number: int) -> torch.Tensor:
        settings = self._reader.engine.settings
        time_axis = settings.layout.index("T")
        self._note_step(number)
        block = self._block
        if block is None or number not in block.numbers:
            self._block = block = None  # Its memory can serve the next.
            numbers = self._ahead_of(number)
            if len(numbers) == 1:
                return self._clip(numbers).frames.select(time_axis, 0)
            _, call = self._reader.target_and_options()
            block = _Block(numbers, self._read(numbers, replace(call, frames_on_gpu=False), NewArray()))
            _blocks.add(block)
            self._block = block
        if number == block.numbers[-1]:
            self._block = None
        # A copy is the caller's to change, and keeps no block alive.
        slot = [block.numbers.index(number)]
        pixels = block.sample.pixels.take(slot, settings.output.memory.index("T"))
        converter = self._reader.converter
        frames = converter.frames(pixels, block.sample.indices[slot], converter.target(), {})
        return frames.select(time_axis, 0)

    def _note_step(self, number: int) -> None:
        asked = self._asked
        self._asked = number
        if asked is None or asked == number:
            return
        if number - asked != self._step:
            self._step = number - asked
            self._steps = 0
        self._steps += 1

    def _ahead_of(self, number: int) -> range:
        """The frames to read for that one. No more are read ahead than the loop has taken so far."""
        settings = self._reader.engine.settings
        size = settings.framing.size
        step = self._step
        # Under such a budget, the size would depend on the block's length.
        if not step or (isinstance(size, PixelBudget) and size.per == "clip"):
            return range(number, number + 1)
        share = _ALL_BLOCKS_BYTES // (len(_blocks) + 1)
        room = min(_BLOCK_BYTES, share, settings.max_output_bytes // settings.item_size)
        length = min(self._steps, _BLOCK_FRAMES, room // max(1, self._frame_bytes))
        end = len(self) if step > 0 else -1
        return range(number, end, step)[: max(1, length)]

    # The reads themselves.

    def _read(self, numbers: Sequence[int], call: CallOptions, buffer: FrameBuffer) -> Sample:
        self._follow_kept_file()
        onward = self._token if self._goes_on(numbers) else None
        call = replace(call, held=HeldVideo(self._version, self._index_to_send(), onward))
        try:
            sample = self._sample(Indices(numbers), call, buffer)
        except IndexError:
            # Decoding has found fewer frames. Reading those that are left brings back the corrected index.
            self._sample(lambda info: [min(one, info.num_frames - 1) for one in numbers], call, buffer)
            raise
        self._decoded = max(numbers)
        self._frame_bytes = sample.pixels.nbytes // len(numbers)
        return sample

    def _sample(self, sampler: Request, call: CallOptions, buffer: FrameBuffer) -> Sample:
        engine = self._reader.engine
        request = SampleRequest(checked(sampler), entropy=self._entropy)
        sample = engine.run(engine.sample(self._source, request, call, buffer))
        if sample.info != self.info:
            # Decoding has found damage, or has disproved the quick index.
            self._index = sample.index or engine.run(self._indexed(HeldVideo(self._version)))[0]
            self._token = secrets.randbits(62)
            self._block = None
        return sample

    def _follow_kept_file(self) -> None:
        kept = self._kept
        if kept is not None and kept.has_left_its_path():
            self._source = kept
            self._version = kept.version()
            self._kept = None

    def _goes_on(self, numbers: Sequence[int]) -> bool:
        """Whether decoding on from the last read is less work than starting at keyframes."""
        decoded = self._decoded
        if decoded is None or min(numbers) <= decoded:
            return False
        onward = max(numbers) - decoded
        if onward <= 2 * len(numbers):
            return True
        packets = sum(run.last + 1 - run.first for run in plan(self._index, numbers))
        return onward <= _PRUNED_SHARE * packets

    def _index_to_send(self) -> FrameIndex | None:
        """Most indexes reach a worker through the index cache. A counted one is too dear to risk its eviction."""
        version = self._version
        if isinstance(version, FileIdentity):
            version = version.version
        is_cached = self._reader.engine.settings.index_cache is not None and version.mtime is not None
        if is_cached and not self._index.counted:
            return None
        return self._index

    def _indexed(self, held: HeldVideo | None) -> Stages[tuple[FrameIndex, FileIdentity | FileVersion]]:
        with self._reader.engine.open(self._source, CallOptions(held=held)) as video:
            index = yield from video.build_index()
            return index, video.version

    def _applied(self, function: Callable[[Video], T]) -> Stages[T]:
        self._follow_kept_file()
        call = CallOptions(held=HeldVideo(self._version, self._index))
        with self._reader.engine.open(self._source, call) as video:
            return (yield from video.apply(function))


def index_of(reader: VideoReader) -> FrameIndex:
    """The index behind a reader, for the layers that stand in for other libraries."""
    return reader._index


def change_options(reader: VideoReader, options: Mapping[str, Any], *, imitates: Library) -> None:
    """Give that library's pixels, with options that may depend on the video. Call it before any frame is read."""
    changed = reader._reader.with_options(options)
    settings = changed.engine.settings
    output = replace(settings.output, resize=replace(settings.output.resize, imitates=imitates))
    reader._reader = replace(changed, engine=changed.engine.with_settings(replace(settings, output=output)))


def keep_file(reader: VideoReader) -> None:
    """Hold a descriptor of a local file, so that it is still read after it is deleted, moved or replaced."""
    if type(reader._source) is LocalFile and isinstance(reader._version, FileIdentity):
        reader._kept = KeptFile(reader._source, reader._version)


def note_unmasked(reader: VideoReader, numbers: Sequence[int]) -> None:
    """Those frames go out with no mask. The read has recorded the damage, and this logs once that some got out."""
    index = reader._index
    if not index.info.damaged_frames:
        return
    count = len(reader)
    damaged = {number for number in numbers if number < count and index.state[number] != INTACT}
    if damaged and not reader._unmasked:
        name = _resolved(reader._source, reader._reader.engine.settings).display_name
        message = f"frame {min(damaged)} was returned with no mask: {index.damage}"
        emit("warning", "damaged_frame", source=name, message=message)
    reader._unmasked |= damaged


def unmasked_count(reader: VideoReader) -> int:
    """How many of the video's damaged frames have gone out with no mask."""
    return len(reader._unmasked)


def apply(reader: VideoReader, function: Callable[[Video], T]) -> T:
    """Run a picklable function of the reader's video in a worker."""
    return reader._reader.engine.run(reader._applied(function))


def _refuse_idle_options(settings: Settings) -> None:
    if settings.tolerance:
        raise ValueError(
            "tolerance is not allowed with VideoReader, which gives just the frames that you name"
        )
    if settings.short != "repeat":
        raise ValueError("short is not allowed with VideoReader, which raises IndexError past the last frame")
    if settings.frame_cache is not None:
        raise ValueError("frame_cache is not allowed with VideoReader, whose frames are never kept")


def _resolved(source: object, settings: Settings) -> Source:
    return resolve(source, settings.retry_policy, settings.storage_options)


def _lasting(source: Any, settings: Settings) -> Any:
    """The source in a form that can be read again and again, from any process and working folder."""
    if isinstance(source, Named):
        return Named(_lasting(source.source, settings), source.name)
    if not hasattr(source, "read"):
        resolved = _resolved(source, settings)
        return resolved if isinstance(resolved, LocalFile | Buffer) else source

    from fsspec.implementations.local import LocalFileOpener
    from fsspec.spec import AbstractBufferedFile

    if isinstance(source, LocalFileOpener):
        source = source.f
    resolved = _resolved(source, settings)
    if not isinstance(resolved, FileObject):
        return resolved
    if isinstance(source, AbstractBufferedFile):
        return source
    # Such a file may be closed later, and a forked child would share its position.
    return _resolved(resolved.fetch(0, resolved.version().size), settings)
