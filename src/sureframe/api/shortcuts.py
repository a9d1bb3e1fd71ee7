"""Sampling and probing in one call. All such calls share their workers, whatever their options."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from sureframe.info import VideoInfo
from sureframe.options.keywords import DecoderOptions, ProbeOptions, takes
from sureframe.options.settings import make_settings
from sureframe.reading.engine import Engine
from sureframe.sampling.request import Request
from sureframe.storage.sources import SourceLike

if TYPE_CHECKING:
    from sureframe.api.results import Clip


@takes(DecoderOptions)
def sample(
    source: SourceLike, sampler: Request, *, deadline: float | None = None, **options: Unpack[DecoderOptions]
) -> Clip:
    """Sample frames from one video, as ``Decoder(**options).sample`` does, but on shared workers.

    Args:
        source: A path, bytes, a binary file object or an fsspec URL.
        sampler: A count, a list of frame numbers, a sampler, or a function from ``VideoInfo`` to one of those.
        deadline: The most seconds in all, as for ``Decoder.sample``.
        **options: Any option of ``Decoder``.

    Raises:
        SureframeError: The deadline has passed.
        VideoError: The file is bad.
        StorageError: The source is missing or can't be read.
        BackendError: No listed backend can decode it here.
        ValueError: An argument is not allowed.
        IndexError: A frame number is past the end of the video.

    Example:
        >>> clip = sureframe.sample("video.mp4", 4, size=128, crop=112)
        >>> clip.frames.shape, clip.indices.tolist()
        (torch.Size([4, 3, 112, 112]), [0, 13, 26, 39])
    """
    from sureframe.api.decoder import on_shared_workers

    return on_shared_workers(**options).sample(source, sampler, deadline=deadline)


@takes(ProbeOptions)
def probe(source: SourceLike, **options: Unpack[ProbeOptions]) -> VideoInfo:
    """Say what a video holds, without loading torch.

    Args:
        source: A path, bytes, a binary file object or an fsspec URL.
        **options: ``Decoder``'s options for limits, workers, storage and the ledger.

    Raises:
        VideoError: The file is bad.
        StorageError: The source is missing or can't be read.
        ValueError: An option's value is not allowed.
        TypeError: An option concerns frames or backends, and so would do nothing here.

    Example:
        >>> info = sureframe.probe("video.mp4")
        >>> info.num_frames, info.fps, info.codec
        (40, 25.0, 'h264')
    """
    engine = Engine.shared(make_settings(**options))
    return engine.run(engine.index(source)).info
