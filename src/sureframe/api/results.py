"""What a decoder returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from sureframe.api.filmstrip import FrameFormat, filmstrip, slots_of
from sureframe.api.metadata import video_metadata
from sureframe.errors import SureframeError
from sureframe.info import VideoInfo
from sureframe.media.picture.random_crops import CropBox
from sureframe.routing.breaker import Attempt

_TENSOR_FIELDS = (
    "indices",
    "timestamps",
    "mask",
    "ok",
    "labels",
    "ids",
    "replaced",
    "audio",
    "audio_lengths",
    "audio_rates",
    "boxes",
    "flipped",
)


@dataclass(frozen=True, eq=False, repr=False)
class Clip:
    """Frames from one video. ``indices``, ``timestamps`` and ``mask`` have one value for each slot, on the CPU.

    A notebook shows a clip as a filmstrip, with its masked slots marked.

    Attributes:
        frames: The pixels, in the decoder's ``layout``.
        indices: The frame that each slot really shows, or -1 for none.
        timestamps: Each frame's seconds from the first frame, as float64, or -1 for none.
        mask: False for padding, a repeat made for lack of frames, a damaged frame or a substitute.
        info: The video's ``VideoInfo``.
        backend: The name of the backend that decoded the frames.
        attempts: Each backend that failed or was passed over, with its ``backend``, ``reason`` and ``message``.
        warnings: What is wrong with the file.
        box: With a random crop, the ``top``, ``left``, ``height`` and ``width`` of its region in the displayed frame.
            Independent ``Views`` have a tuple of them, and of ``flipped``, and ``audio`` has an axis for the view.
        flipped: Whether a random crop mirrored the frames.
        audio: With the ``audio`` option, float32 channels by samples. It has length 0 if the video has no sound.
        audio_rate: Its samples a second. It is None without ``audio``, or if there is no track to take the rate from.

    Example:
        >>> clip = sureframe.sample("video.mp4", sureframe.Timestamps([0, 1, 9]))
        >>> clip.indices.tolist(), clip.mask.tolist()
        ([0, 25, 39], [True, True, False])
    """

    frames: torch.Tensor
    indices: torch.Tensor
    timestamps: torch.Tensor
    mask: torch.Tensor
    info: VideoInfo
    backend: str
    attempts: tuple[Attempt, ...]
    warnings: tuple[str, ...]
    box: CropBox | tuple[CropBox, ...] | None = None
    flipped: bool | tuple[bool, ...] = False
    audio: torch.Tensor | None = None
    audio_rate: int | None = None
    _format: FrameFormat = field(default_factory=FrameFormat)

    def video_metadata(self) -> dict[str, Any]:
        """Return the ``video_metadata`` that Hugging Face's video processors take, with ``do_sample_frames=False``.

        They take a frame's time to be its index over ``fps``. Where that would be wrong, as at a variable rate, the
        video is described as if it had a frame for each millisecond.

        Raises:
            ValueError: The clip has ``Views``.

        Example:
            >>> metadata = sureframe.sample("video.mp4", 4).video_metadata()
            >>> metadata["fps"], metadata["frames_indices"]
            (25.0, [0, 13, 26, 39])
        """
        return video_metadata(self.info, self.indices, self.timestamps)

    def _repr_html_(self) -> str | None:
        slots = slots_of(self.frames, self._format.layout, self.indices, self.timestamps, self.mask)
        if slots is None:
            return None
        return filmstrip(slots, self._format, repr(self))

    def __repr__(self) -> str:
        return (
            f"Clip(frames={_brief(self.frames)}, valid={int(self.mask.sum())}/{self.mask.numel()}, "
            f"backend={self.backend!r}, warnings={self.warnings!r})"
        )


class RowInfos:
    """Reads like a list, but isn't one: Lightning walks the lists in a batch, and refuses frozen dataclasses."""

    def __init__(self, infos: Iterable[VideoInfo | None]) -> None:
        self._infos = list(infos)

    def __len__(self) -> int:
        return len(self._infos)

    def __iter__(self) -> Iterator[VideoInfo | None]:
        return iter(self._infos)

    def __getitem__(self, row: Any) -> Any:
        return self._infos[row]

    def __eq__(self, other: object) -> bool:
        return self._infos == (other._infos if isinstance(other, RowInfos) else other)

    def __repr__(self) -> str:
        return repr(self._infos)


# Not frozen: Lightning and DistributedDataParallel walk a batch's fields and refuse frozen dataclasses.
@dataclass(eq=False, repr=False)
class Batch:
    """Clips stacked along a first axis. A failed row has ``ok=False``, zero frames, and indices of -1.

    ``batch["frames"]`` is ``batch.frames``, and so for each attribute and each of the dataset's ``columns``.

    Attributes:
        frames, indices, timestamps, mask: As in ``Clip``, with a first axis for the row. Under
            ``collate="list"`` each is a list.
        ok: False for a row that failed, has no usable slot or is padding. Its frames are then zero.
        labels: Each row's label, -100 for a row that failed or is padding, or None unless the batch comes from a
            dataset.
        ids: The dataset row that each clip is from, or else its place in the call. Padding has -1.
        sources: Each row's source.
        backends: The backend that decoded each row, or None.
        errors: Why the row failed or, if it is ``ok``, why the row that it replaces did. Otherwise None.
        replaced: The dataset row that this one replaces, or -1.
        columns: For each of the dataset's ``columns``, a list of the rows' values.
        infos: Each row's ``VideoInfo``, or None.
        audio, audio_lengths: With the ``audio`` option, each row's sound padded with silence, and its own length.
        audio_rates: Each row's ``Clip.audio_rate``, or 0. They differ only under ``Audio(rate=None)``.
        boxes: Each row's ``Clip.box``, as rows by top, left, height and width. They are -1 for a row that has none.
        flipped: Whether a random crop mirrored each row. With ``Views``, both have a second axis for the view.

    Example:
        >>> batch = sureframe.Decoder(crop=96).sample_batch(["video.mp4", "broken.mp4"], 8)
        >>> batch.frames.shape, batch.errors[1].reason.value
        (torch.Size([2, 8, 3, 96, 96]), 'not_video')
    """

    frames: torch.Tensor
    indices: torch.Tensor
    timestamps: torch.Tensor
    mask: torch.Tensor
    ok: torch.Tensor
    labels: torch.Tensor | None
    ids: torch.Tensor
    sources: list[Any]
    backends: list[str | None]
    errors: list[SureframeError | None]
    replaced: torch.Tensor
    columns: dict[str, list[Any]] = field(default_factory=dict)
    infos: RowInfos = field(default_factory=lambda: RowInfos(()))
    audio: torch.Tensor | None = None
    audio_lengths: torch.Tensor | None = None
    boxes: torch.Tensor | None = None
    flipped: torch.Tensor | None = None
    audio_rates: torch.Tensor | None = None

    def __len__(self) -> int:
        return len(self.ok)

    def __contains__(self, name: object) -> bool:
        return name in self._names()

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise TypeError(
                f"a Batch is indexed by name, and can't be unpacked or indexed by {name!r}: "
                "take batch.frames and batch.labels"
            )
        if name in self.__dataclass_fields__:
            return getattr(self, name)
        if name in self.columns:
            return self.columns[name]
        raise KeyError(f"a Batch has no {name!r}: it has {', '.join(self._names())}")

    def _names(self) -> list[str]:
        return [*(one.name for one in fields(self)), *self.columns]

    def __repr__(self) -> str:
        return f"Batch(frames={_brief(self.frames)}, ok={int(self.ok.sum())}/{len(self)})"

    def video_metadata(self, row: int) -> dict[str, Any]:
        """Return one row's ``Clip.video_metadata()``.

        Args:
            row: Its place in the batch.

        Raises:
            ValueError: The row is not ``ok``, or has ``Views`` or several videos.

        Example:
            >>> sureframe.Decoder().sample_batch(["video.mp4"], 4).video_metadata(0)["frames_indices"]
            [0, 13, 26, 39]
        """
        if isinstance(self.indices, dict):
            raise ValueError("video_metadata() describes one video, and these rows have several")
        info = self.infos[row]
        if info is None:
            raise ValueError(f"row {row} has no video to describe: take only the rows that are ok")
        return video_metadata(info, self.indices[row], self.timestamps[row])

    def to(self, *args: Any, **kwargs: Any) -> Batch:
        """Return a batch with every tensor moved. Only ``frames`` changes dtype.

        Args:
            *args, **kwargs: As for ``Tensor.to``, whose errors it also raises.

        Example:
            >>> import torch
            >>> batch = sureframe.Decoder(crop=96).sample_batch(["video.mp4"], 8).to(torch.float32)
            >>> batch.frames.dtype, batch.indices.dtype
            (torch.float32, torch.int64)
        """
        device = torch.empty(0, device=self.ok.device).to(*args, **kwargs).device
        non_blocking = bool(kwargs.get("non_blocking", False))
        frames = each_tensor(self.frames, lambda tensor: tensor.to(*args, **kwargs))
        return self._mapped(frames, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch:
        """Return a batch whose CPU tensors are page-locked. Without a GPU, nothing changes."""

        def pin(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.pin_memory() if tensor.is_cpu and torch.cuda.is_available() else tensor

        return self._mapped(each_tensor(self.frames, pin), pin)

    def _mapped(self, frames: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> Batch:
        names = [name for name in _TENSOR_FIELDS if getattr(self, name) is not None]
        moved: dict[str, Any] = {name: each_tensor(getattr(self, name), move) for name in names}
        return replace(self, frames=frames, **moved)


def each_tensor(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Change each tensor in what a transform returned, which may be a list or a dict, as for SlowFast."""
    if isinstance(value, dict):
        return {key: each_tensor(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [each_tensor(item, change) for item in value]
    return change(torch.as_tensor(value))


def _brief(tensor: object) -> str:
    if not isinstance(tensor, torch.Tensor):
        return f"<{type(tensor).__name__}>"
    return (
        f"<{'x'.join(map(str, tensor.shape))} {str(tensor.dtype).removeprefix('torch.')} on {tensor.device}>"
    )
