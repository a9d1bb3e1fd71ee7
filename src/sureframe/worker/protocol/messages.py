"""Everything that crosses the process boundary.

The caller sends one ``Request`` at a time. The worker answers with ``Done`` or ``Failed``. Until then it may
send any number of ``ReadRanges`` messages, each of which the caller answers with ``Done`` or ``Failed``.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sureframe.backends.cuda.context import GpuChoice
from sureframe.backends.cuda.result_buffer import DeviceAddress, Reservation
from sureframe.backends.spec import BackendSpec
from sureframe.backends.testclip import SelfTest
from sureframe.info import VideoInfo
from sureframe.media.audio.options import Audio, AudioSpan
from sureframe.media.audio.span import WantedSamples
from sureframe.media.container.demuxer import StreamLimits
from sureframe.media.decode.video import Video
from sureframe.media.index.frame_index import FrameIndex
from sureframe.media.index.summary import IndexSummary
from sureframe.media.picture.convert import Pixels
from sureframe.media.picture.framing import Framing
from sureframe.media.picture.geometry import ResizeSpec, Size
from sureframe.media.picture.normalisation import Normalisation
from sureframe.media.picture.output import ArraySpec, OutputSpec
from sureframe.sampling.request import Segment
from sureframe.sampling.sliding import Sliding
from sureframe.sampling.slots import Sampler, Short
from sureframe.sampling.timeline import Bools, Ints
from sureframe.storage.heartbeat import Stage
from sureframe.storage.local_file import FileIdentity, FileRange, FileVersion
from sureframe.worker.frame_cache.options import FrameCache
from sureframe.worker.protocol.frame_buffer import SharedPlace

R = TypeVar("R")


class Request(Generic[R]):
    """A message to a worker. ``R`` is the type of the answer."""


# What a read asks for.


@dataclass(frozen=True)
class ResultOptions:
    """The settings that a result depends on. All of them are in the frame cache's key."""

    output: OutputSpec
    framing: Framing
    """It has no size function, since that stays with the caller."""
    has_size_function: bool
    tonemaps: bool
    item_size: int
    audio: Audio | None
    short: Short
    tolerance: float
    max_output_bytes: int
    limits: StreamLimits
    audit: bool
    """Decode every frame, to find all the damage."""
    backends: tuple[str, ...]
    trust_gpu: bool


class OpenRequest(NamedTuple):
    """Says how to open a video. A worker goes on with the one that it has open for the same ``token``."""

    token: int
    source_key: str
    location: FileRange | FileVersion
    """A local file that the worker reads by itself, or the version of a source that it asks the caller for."""
    has_latency: bool
    """Each read is a request over a network."""
    may_store_damage: bool


class FunctionChoice(NamedTuple):
    """What the user's sampler and size functions chose."""

    info: VideoInfo
    """The choice holds only while the video is like this."""
    sampler: Sampler | None
    size: int | Size | None


class Selection(NamedTuple):
    """Frames to choose once the video is indexed."""

    sampler: Sampler | None
    """None stands for a function."""
    salt: tuple[int, ...]
    entropy: int
    segment: Segment | None
    choice: FunctionChoice | None


class Plan(NamedTuple):
    """Frames that have been chosen from one index. A backend decodes nothing else."""

    indices: Ints
    mask: Bools
    output: OutputSpec
    array: ArraySpec
    audio_samples: WantedSamples | None
    """None if there is no audio, or none is wanted."""
    is_random: bool
    """Another seed would give other frames or another crop."""
    view_audio: tuple[WantedSamples | None, ...] = ()
    """For independent views, or windows that lie far apart, the audio samples of each."""


class Apply(NamedTuple):
    """Run a picklable function of the open video."""

    function: Callable[[Video], Any]


class WindowBlock(NamedTuple):
    """Says that a plan is one block of a stream of sliding windows, so that a CPU backend can decode ahead."""

    frames: Ints
    """The frames that this block takes from the stream. The first may be the one that the block before ended with."""
    sliding: Sliding
    continues: bool = False
    """The same backend decoded the block before."""


class Step(NamedTuple):
    """One read's part of a request. The worker takes it as far as it can without the caller."""

    video: OpenRequest
    expected: FileIdentity | None
    """The local file that earlier steps read. If the path now leads to another, the worker raises SourceChanged."""
    task: Selection | Plan | Apply | None
    """With None, the video is only indexed."""
    frame_index: FrameIndex | None
    """The caller's index, if it has one that the worker hasn't."""
    wants_index: bool
    audio: AudioSpan | None
    """The audio, if an earlier step has read it."""
    audio_fault: str
    """Why the audio is not to be read again, if it has cost a worker."""
    may_use_frame_cache: bool
    is_repeat: bool
    """The file has had a small read lately, so its decoder is worth keeping."""
    closes: bool
    """No step follows one that gives frames."""
    onward: int | None = None
    """With a token, the decoder stays where this step ends, for the next step with that token."""


@dataclass(frozen=True, eq=False)
class ReadRequest(Request["list[Answer]"]):
    """Each step has its own deadline and its own answer."""

    steps: list[Step]
    options: ResultOptions
    index_cache: str | None
    frame_cache: FrameCache | None
    cache_timeout: float
    normalisation: Normalisation | None
    backend: BackendSpec | None
    """With None, each step stops at its plan, so that the caller can choose a backend."""
    most_pixels: int | None
    """A step that would decode more than this also stops at its plan."""
    gpu: GpuChoice
    threads: int
    on_gpu: DeviceAddress | None = None
    """The caller's GPU memory to write to, if the worker can reach it."""
    spot_check: bool = False
    window_block: WindowBlock | None = None


# What a step can come to.

Place = Literal["caller", "gpu", "arena", "outbox"]


@dataclass(eq=False)
class Frames:
    indices: Ints
    timestamps: NDArray[np.float64]
    mask: Bools
    resize: ResizeSpec
    audio: AudioSpan | None
    array: ArraySpec
    place: Place
    """Where the pixels are: in the caller's own memory, in its GPU buffer, or where it must copy them from."""
    offset: int
    cached_backend: str | None = None
    """If the frame cache had them, the backend that first decoded them."""
    seconds: float = 0.0
    check_seconds: float = 0.0
    """The part of ``seconds`` that went on comparing a frame with the CPU's."""
    pixels: Pixels | None = None
    on_gpu: Reservation | None = None
    """These two are set in the caller's process."""


class NeedsChoice(NamedTuple):
    """The user's functions must be called."""

    for_sampler: VideoInfo
    for_size: VideoInfo


class NeedsBackend(NamedTuple):
    """All that is left is to decode."""

    plan: Plan
    audio: AudioSpan | None


class Reindexed(NamedTuple):
    """Decoding contradicted the index, so the frames must be chosen again from the answer's surer one."""

    earlier_count: int | None
    """If the frames are now numbered otherwise, how many there were."""


class Finished(NamedTuple):
    """The end of a step that asked for no frames."""

    value: Any


@dataclass(eq=False)
class Answer:
    outcome: Frames | NeedsChoice | NeedsBackend | Reindexed | Finished | Exception | None = None
    stage: Stage = Stage.INDEX
    """Where an error was met."""
    opened: FileIdentity | None = None
    """The local file that the outcome is about."""
    summary: IndexSummary | None = None
    index: FrameIndex | None = None
    """It is sent only if the caller needs it."""
    is_open: bool = False
    """The worker has the video open still, for the next step."""
    is_small: bool = False
    """Opening the file is a large part of such a read."""
    cpu_seconds: float = 0.0
    """The mean for the request's steps. Unlike the time that passed, it is the same on a busy machine."""
    cache_fault: Exception | None = None
    """What went wrong with the frame cache."""


# The other messages.


@dataclass(frozen=True)
class HealthRequest(Request[None]):
    """Decode a built-in clip, and raise unless there is memory for frames of this size."""

    pixels: int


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


class Envelope(NamedTuple):
    """A request on its way to another process. The first descriptor that comes with it is the outbox's."""

    request: Request[Any]
    places: list[SharedPlace | None]
    """For each step. Here a place's ``descriptor`` is its position among those that come with the message."""


@dataclass(frozen=True)
class CloseFile:
    """Tells the worker to close its video. The worker doesn't answer."""


@dataclass(frozen=True)
class ReadRanges:
    """Asks the caller for bytes of a step's source, by offsets and lengths."""

    step: int
    ranges: Sequence[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Done(Generic[R]):
    value: R


@dataclass(frozen=True)
class Failed:
    error: Exception
