"""Everything that crosses the process boundary.

The caller sends one ``Request`` at a time. The worker answers with ``Done`` or ``Failed``. Until then it may
send any number of ``ReadRanges`` messages, each of which the caller answers with ``Done`` or ``Failed``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from sureframe.backends.spec import BackendSpec
from sureframe.backends.testclip import SelfTest
from sureframe.container.demuxer import StreamLimits
from sureframe.decode.video import Video
from sureframe.errors import VideoError
from sureframe.gpu.context import GpuChoice
from sureframe.gpu.result_buffer import DeviceAddress
from sureframe.index.frame_index import FrameIndex
from sureframe.ipc.ring import RingOffset
from sureframe.picture.output import ArraySpec, OutputSpec
from sureframe.sampling.timeline import Ints
from sureframe.storage.local_file import FileIdentity, FileRange, FileVersion

R = TypeVar("R")


class Request(Generic[R]):
    """A message to a worker. ``R`` is the type of the answer."""


@dataclass(frozen=True)
class OpenRequest:
    """Says how to open a video. A worker keeps it open for later requests with the same ``token``."""

    token: int
    source_key: str
    location: FileRange | FileVersion
    """A local file that the worker reads by itself, or the version of a source that it asks the caller for."""
    has_latency: bool
    """Each read is a request over a network."""
    expected: FileIdentity | None
    """The local file that earlier requests read. If the path now leads to another, the worker raises SourceChanged."""
    limits: StreamLimits
    cache_folder: str | None
    may_store_damage: bool
    audit: bool
    """Decode every frame, to find all the damage."""
    will_decode: bool
    """Frames will be asked for next, so storing a new index can wait until other threads are decoding."""


@dataclass(frozen=True, eq=False)
class Indexed:
    outcome: FrameIndex | VideoError
    opened: FileIdentity | None
    """The local file that the outcome is about."""


@dataclass(frozen=True)
class IndexRequest(Request[Indexed]):
    video: OpenRequest


@dataclass(frozen=True)
class HealthRequest(Request[None]):
    """Decode a built-in clip, and raise unless there is memory for frames of this size."""

    pixels: int


@dataclass(frozen=True, eq=False)
class WindowBlock:
    """One block of a stream of sliding windows. Decoding carries on from the block before."""

    frames: Ints
    """The frames that this block takes from the stream."""
    length: int
    step: int
    end: int
    """The number of the frame after the stream's last."""


@dataclass(frozen=True)
class Decoded:
    """The frames have been written."""

    check_seconds: float
    """The time that went on comparing a frame with the CPU's."""
    is_on_gpu: bool = False
    """They are in the caller's GPU buffer, and not in host memory."""


@dataclass(frozen=True, eq=False)
class Reindexed:
    """Decoding contradicted the index, so the frames must be chosen again from this surer one."""

    index: FrameIndex


@dataclass(frozen=True, eq=False)
class DecodeRequest(Request[Decoded | Reindexed]):
    video: OpenRequest
    index: FrameIndex | None
    """None if the worker has this very index already."""
    backend: BackendSpec
    gpu: GpuChoice
    indices: Ints
    output: OutputSpec
    array: ArraySpec
    shared: RingOffset | None
    """The caller's memory to write to. Its descriptor follows the message."""
    on_gpu: DeviceAddress | None
    """The caller's GPU memory to write to instead, if the worker can reach it."""
    threads: int
    spot_check: bool
    window_block: WindowBlock | None


@dataclass(frozen=True, eq=False)
class KeptFile:
    """A local file for a worker to keep open. It serves frames only while the file is just as ``identity`` says."""

    location: FileRange
    identity: FileIdentity
    limits: StreamLimits
    index: FrameIndex


class SmallRead(NamedTuple):
    token: int
    """Names the file."""
    indices: list[Any]
    """Frame numbers, in lists of the slots' shape."""
    output: OutputSpec
    shape: tuple[int, ...]
    """Of the array to write."""


@dataclass(frozen=True)
class GroupDone:
    packets: list[int | None]
    """For each read, how many packets it took, or None if it failed."""
    kept_tokens: frozenset[int]
    """The files that the worker now has open."""


@dataclass(frozen=True, eq=False)
class GroupRequest(Request[GroupDone]):
    """Several small reads on the CPU. Their arrays lie one after another in the session's shared memory."""

    reads: list[SmallRead]
    files: dict[int, KeptFile]
    """By token. Those that the worker has open are left out."""

    def arrays(self) -> tuple[list[tuple[ArraySpec, int]], int]:
        """Each read's array with its offset, and the bytes that they take in all."""
        found, at = [], 0
        for read in self.reads:
            found.append((array := ArraySpec(read.shape, read.output.dtype), at))
            at += -(-array.nbytes // 64) * 64
        return found, at


@dataclass(frozen=True, eq=False)
class ApplyRequest(Request[R]):
    """Run a picklable function of the open video."""

    video: OpenRequest
    index: FrameIndex | None
    function: Callable[[Video], R]


@dataclass(frozen=True)
class SelfTestPassed:
    engines: int | None
    """How many hardware decoders the device has, if that is known."""
    overhead: float | None
    """Seconds that the warm backend took for one tiny frame, if it was timed."""
    missed_damage: str = ""
    """What deliberate damage the backend let pass, if it was given any."""


@dataclass(frozen=True)
class SelfTestRequest(Request[SelfTestPassed]):
    backend: BackendSpec
    gpu: GpuChoice
    test: SelfTest
    timed: bool


@dataclass(frozen=True)
class CloseFile:
    """Tells the worker to close its video. The worker doesn't answer."""


@dataclass(frozen=True)
class ReadRanges:
    """Asks the caller for bytes of the source, by offsets and lengths."""

    ranges: Sequence[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Done(Generic[R]):
    value: R


@dataclass(frozen=True)
class Failed:
    error: Exception
