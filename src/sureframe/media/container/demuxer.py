"""One video stream of a container that FFmpeg has opened."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from sureframe import memory
from sureframe.errors import Reason, UnsatisfiableRequest, VideoError
from sureframe.media.bitstream import av1
from sureframe.media.container import sniff
from sureframe.media.container.decoder_setup import DecoderSetup
from sureframe.media.container.formats import matroska, mp4, transport
from sureframe.media.container.formats.joins import Join, find_joins, with_one_pid
from sureframe.media.container.packets import Packet
from sureframe.media.container.places import PlaceCheck
from sureframe.media.picture.cropping import Cropping
from sureframe.storage.block_cache import BLOCK, BlockCache, BlockCacheFile

# Demuxers that open other files, connections or devices, and those that draw text as pictures.
_REFUSED = frozenset(
    {"concat", "dash", "hls", "imf", "mlv", "vobsub", "webm_dash_manifest", "image2", "image2pipe"}
    | {"rtp", "rtsp", "sap", "sdp", "lavfi", "adf", "bin", "idf", "tty", "xbin"}
)
_WITHOUT_DECODING = {"skip_frame": "all", "probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}
# The VP9, AV1 and audio decoders ignore skip_frame, so probing is allowed no decoder at all.
_WITHOUT_DECODERS = {**_WITHOUT_DECODING, "codec_whitelist": "none"}
_TAG_OPTIONS: dict[str, Any] = {}
if av.__version__.startswith("18."):
    _TAG_OPTIONS["metadata_errors"] = "replace"
_MOST_DEMUX_ERRORS = 64
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# The starts of the GUIDs of ASF's two content encryption objects.
_ASF_ENCRYPTION = b"\xfb\xb3\x11\x22\x23\xbd\xd2\x11", b"\x14\xe6\x8a\x29\x22\x26\x17\x4c"


class NoSuchStream(ValueError):
    """The caller named a stream that isn't video."""


@dataclass(frozen=True)
class StreamLimits:
    """Which stream to read, and how large it may be."""

    stream: int | None = None
    max_pixels: int = 8192 * 8192
    max_frames: int = 5_000_000
    images: bool = False
    """Whether a still picture counts as a video."""

    def allow_size(self, width: int, height: int) -> None:
        if width * height <= self.max_pixels:
            return
        message = f"frames of {width}x{height} are over max_pixels={self.max_pixels}"
        if self.max_pixels < StreamLimits.max_pixels:
            # A limit below the default is one caller's wish, so it is never held against the file.
            hint = "that option refuses large videos, and size=PixelBudget(...) scales them down"
            raise UnsatisfiableRequest(Reason.TOO_LARGE, f"{message}; {hint}")
        raise VideoError(Reason.TOO_LARGE, message)

    def allow_frames(self, count: int) -> None:
        if count <= self.max_frames:
            return
        message = f"the video has more than max_frames={self.max_frames} frames"
        if self.max_frames < StreamLimits.max_frames:
            hint = "that option refuses long videos, and AtFps(max_frames=...) limits a clip"
            raise UnsatisfiableRequest(Reason.TOO_LARGE, f"{message}; {hint}")
        raise VideoError(Reason.TOO_LARGE, message)

    @property
    def decoder_options(self) -> dict[str, str]:
        # FFmpeg counts row padding against its limit, so this one is loose. allow_size is the exact check.
        # It is never below the default, since a frame that FFmpeg refuses can't be told from a damaged one.
        most = max(self.max_pixels, StreamLimits.max_pixels)
        return {"max_pixels": str(min(2**31 - 1, most * 5 // 4 + 2**18))}


def ratio(value: Any) -> Fraction | None:
    """A positive rational, as either PyAV 18 or 19 gives it."""
    if value and value.numerator * value.denominator > 0:
        return Fraction(value.numerator, value.denominator)
    return None


class Demuxer:
    """Opens a container and chooses its video stream. The caller must close it.

    With ``quick``, MP4 and Matroska files are opened without decoding a picture. With ``is_indexing``, it finds out
    whether later reads can do without it, and unless it is also quick, it finds the ``joins`` for itself.
    """

    def __init__(
        self,
        content: BlockCache,
        limits: StreamLimits,
        *,
        quick: bool,
        is_indexing: bool = False,
        joins: tuple[Join, ...] = (),
    ) -> None:
        self.content = content
        self.joins = joins
        self.demuxed_content = with_one_pid(content, joins)
        """The bytes that FFmpeg is given. They differ from the file's only if there are joins."""
        self.limits = limits
        self.demux_errors = 0
        self.places = PlaceCheck(content)
        self._setup: DecoderSetup | None = None
        self.quick = quick and sniff.lists_its_streams(content)
        options = _WITHOUT_DECODERS if self.quick else limits.decoder_options
        self.container = _open(self.demuxed_content, options)
        if self.quick and limits.stream is None and len(_video_streams(self.container)) != 1:
            # Which stream is best depends on what probing finds.
            self.container.close()
            self.container = _open(content, limits.decoder_options)
            self.quick = False
        try:
            self.stream = self._choose_stream()
            if is_indexing and not quick and self.may_have_joins:
                self._follow_joins(options)
            if self.stream.codec_context is None:
                self._reopen_under_usual_entry(options)
            self._configure_decoder(is_indexing=is_indexing)
        except BaseException:
            self.container.close()
            raise

    def _choose_stream(self) -> av.VideoStream:
        streams = _video_streams(self.container)
        wanted = self.limits.stream
        if not streams:
            raise self._why_no_stream()
        if wanted is None:
            best = self.container.streams.best("video")
            if len(streams) > 1 and best in streams and best.codec_context is not None:
                return next(stream for stream in streams if stream is best)
            return max(streams, key=_area)
        for stream in streams:
            if stream.index == wanted:
                return stream
        raise NoSuchStream(
            f"stream={wanted} is not allowed: the video streams are {[s.index for s in streams]}"
        )

    @property
    def may_have_joins(self) -> bool:
        """A caller who names a stream gets that PID alone."""
        return self.container.format.name == "mpegts" and self.limits.stream is None

    def _follow_joins(self, options: dict[str, str]) -> None:
        """Read all of a transport stream's video as one stream, if its PID changes. Looking takes a pass over it."""
        self.content.expect([(0, self.content.size)])
        self.joins = find_joins(self.content, self.stream.id)
        if self.joins:
            self.container.close()
            self.demuxed_content = with_one_pid(self.content, self.joins)
            self.container = _open(self.demuxed_content, options)
            first = (stream for stream in self.container.streams.video if stream.id == self.joins[0].pid)
            self.stream = next(first, None) or self._choose_stream()

    def _reopen_under_usual_entry(self, options: dict[str, str]) -> None:
        """FFmpeg finds an MP4's codec by the type of its sample entry, and doesn't know every vendor's."""
        entry = self.sample_entry
        if entry is None:
            return
        patch = mp4.usual_entry_type(self.content, entry)
        if patch:
            index = self.stream.index
            self.container.close()
            self.container = _open(self.content, options, patch)
            self.stream = next(stream for stream in self.container.streams.video if stream.index == index)

    @functools.cached_property
    def sample_entry(self) -> mp4.Box | None:
        is_mp4 = self.container.format.name.startswith("mov")
        if not is_mp4:
            return None
        return mp4.sample_entry(self.content, self.stream.index)

    @property
    def video_track(self) -> int:
        """The stream's place among the video streams."""
        return _video_streams(self.container).index(self.stream)

    def cropping(self) -> Cropping | None:
        if self.format == "matroska":
            return matroska.pixel_crop(self.content, self.video_track)
        entry = self.sample_entry
        if entry is None:
            return None
        return mp4.clean_aperture(self.content, entry)

    def is_encrypted(self) -> bool:
        """Whether the container says so. Some of the frames may still be in the clear."""
        name = self.container.format.name
        if name == "mpegts":
            return transport.is_scrambled(self.content, self.stream.id)
        if name == "asf":
            return any(guid in self.content.read(0, BLOCK) for guid in _ASF_ENCRYPTION)
        entry = self.sample_entry
        if entry:
            return entry.kind in mp4.ENCRYPTED_ENTRIES
        return "enc_key_id" in self.stream.metadata

    def _why_no_stream(self) -> VideoError:
        audio = [stream for stream in self.container.streams.audio if stream.codec_context is not None]
        # A transport stream's program map lists its streams, even those that FFmpeg can't decode.
        is_mapped = self.container.format.name == "mpegts" and len(audio) < len(self.container.streams.audio)
        if is_mapped or (
            self.container.streams
            and sniff.lists_its_streams(self.content)
            and not sniff.lacks_index(self.content)
        ):
            audio_is_real = True
        else:
            audio_is_real = any(stream.codec_context.sample_rate for stream in audio)
        if not audio_is_real:
            return sniff.why_unreadable(self.content, "it holds no stream")
        kinds = {str(stream.type) for stream in self.container.streams}
        if "video" in kinds:
            kinds.remove("video")
            kinds.add("cover art")
        found = " and ".join(sorted(kinds))
        return VideoError(Reason.NO_VIDEO_STREAM, f"the file has no video stream, only {found}")

    def _configure_decoder(self, *, is_indexing: bool) -> None:
        decoder = self.stream.codec_context
        if decoder is None:
            if sniff.lacks_index(self.content):
                raise sniff.why_unreadable(self.content, "its header is incomplete")
            if self.is_encrypted():
                raise encrypted()
            raise VideoError(
                Reason.UNSUPPORTED_CODEC, "this FFmpeg build has no decoder for the video's codec"
            )
        if self._has_separate_alpha(decoder):
            decoder = _alpha_decoder(decoder)
        self.decoder = decoder
        self.codec: str = decoder.codec.canonical_name
        self.format: str = self.container.format.name.split(",")[0]
        self.extradata = decoder.extradata or b""
        if self.codec != "av1":
            self.limits.allow_size(decoder.width, decoder.height)
        if is_indexing:
            self._setup = DecoderSetup.of(decoder)
        configure(decoder, self.limits)
        self.time_base = ratio(self.stream.time_base) or Fraction(1, 90000)
        if self.format in ("mov", "matroska"):
            for other in self.container.streams:
                if other is not self.stream:
                    other.discard = Discard.all

    def setup(self) -> DecoderSetup | None:
        """How to decode without the container. None unless all the packets so far have been plain byte ranges."""
        if self._setup is None or self.places.offset is None:
            return None
        setup = replace(self._setup, offset=self.places.offset)
        if self.format == "matroska":
            return replace(setup, chroma_location=matroska.chroma_location(self.content, self.video_track))
        return setup

    def _has_separate_alpha(self, decoder: av.VideoCodecContext) -> bool:
        """WebM keeps the alpha of VP8 and VP9 beside each packet, where FFmpeg's own decoders don't look."""
        tags = {name.lower(): value for name, value in self.stream.metadata.items()}
        return tags.get("alpha_mode") == "1" and _ALPHA_DECODERS.get(decoder.name) in av.codecs_available

    @property
    def has_strict_mode(self) -> bool:
        """Whether the decoder is dav1d, which can check that each tile ends where it should."""
        return self.codec == "av1"

    def enable_strict_mode(self) -> None:
        make_strict(self.decoder)

    def read(self) -> Iterator[Packet]:
        """The stream's packets from the current position on, skipping data that the demuxer rejects."""
        beat = self.content.heartbeat.beat
        failures = 0
        while failures < _MOST_DEMUX_ERRORS:
            try:
                for packet in self.container.demux(self.stream):
                    if self.content.fault is not None:
                        break
                    if packet.size:
                        failures = 0
                        beat()
                        if self._setup is not None:
                            self.places.compare(packet)
                        yield packet
                break
            except IndexError:  # PyAV can't flush a stream that appeared after the file was opened.
                break
            except av.FFmpegError:
                self.require_memory()
                self.demux_errors += 1
                failures += 1
        self.content.check()

    def seek(self, timestamp: int) -> bool:
        try:
            self.container.seek(timestamp, stream=self.stream)
        except (av.FFmpegError, OverflowError):
            self.content.check()
            return False
        return True

    def why_no_frames(self, detail: str) -> VideoError:
        """The error to raise when decoding has given no frame."""
        self.require_memory()
        if self.is_encrypted():
            return encrypted()
        with _open(self.content, _WITHOUT_DECODING) as unlimited:
            for stream in _video_streams(unlimited):
                if stream.index == self.stream.index and stream.codec_context is not None:
                    self.limits.allow_size(stream.codec_context.width, stream.codec_context.height)
        return sniff.why_unreadable(self.content, detail)

    def require_memory(self) -> None:
        """Raise MachineError if lack of memory may be why reading or decoding failed."""
        pixels = self.decoder.width * self.decoder.height or memory.UNKNOWN_PIXELS
        memory.require(min(pixels, self.limits.max_pixels))

    def close(self) -> None:
        self.container.close()


def configure(decoder: av.VideoCodecContext, limits: StreamLimits) -> None:
    """Give a new decoder the settings that every one of ours has."""
    is_av1 = decoder.codec.canonical_name == "av1"
    if is_av1 and av1.most_pixels(decoder.extradata or b"") > limits.max_pixels:
        # That size is only a bound, yet FFmpeg would refuse it. Keyframes repeat the sequence header, and dav1d
        # holds each frame to the limit.
        decoder.extradata = None
    # Threads make concealment, and which packet an error belongs to, depend on timing.
    # So the default is one thread, and only a PacketDecoder raises it.
    decoder.thread_count = 1
    decoder.options = {**decoder.options, **limits.decoder_options}


def make_strict(decoder: av.VideoCodecContext) -> None:
    """Make a new AV1 decoder strict, which also rejects some harmless streams.

    Without strict mode, dav1d reports damage only at a later frame.
    """
    if decoder.codec.canonical_name == "av1":
        decoder.options = {**decoder.options, "strict": "strict"}


def open_for_audio(content: BlockCache, known_format: str | None = None) -> InputContainer:
    if sniff.lists_its_streams(content):
        return _open(content, _WITHOUT_DECODERS)
    return _open(content, {"skip_frame": "all"}, known_format=known_format)


def encrypted() -> VideoError:
    return VideoError(Reason.ENCRYPTED, "the video is encrypted (DRM)")


def tagged(packet: Packet, ordinal: int) -> Packet:
    """Make the packet's frame come out with ``ordinal`` as its pts, even if an edit list hides it."""
    if packet.is_discard:
        packet = repacked(bytes(packet), packet)
    packet.pts = ordinal
    return packet


def _alpha_decoder(plain: av.VideoCodecContext) -> av.VideoCodecContext:
    """A decoder that reads the alpha too, and knows what the container told the plain one."""
    decoder: Any = av.CodecContext.create(_ALPHA_DECODERS[plain.name], "r")
    for name in ("width", "height", "colorspace", "color_range", "color_primaries", "color_trc"):
        setattr(decoder, name, getattr(plain, name))
    return decoder  # type: ignore[no-any-return]


def repacked(data: bytes, like: Packet) -> Packet:
    """A copy of ``like`` that holds ``data``. FFmpeg allocates it, since decoders read into FFmpeg's padding."""
    packet: Any = av.Packet(len(data))
    packet.update(data)
    packet.pts = like.pts
    packet.is_keyframe = like.is_keyframe
    for side_data in like.iter_sidedata():
        packet.set_sidedata(side_data)
    return packet  # type: ignore[no-any-return]


def tag_of(frame: av.VideoFrame, latest: int) -> int:
    """The ordinal that ``tagged`` gave the frame's packet, or -1 if it is not from 0 to ``latest``."""
    if frame.pts is not None and 0 <= frame.pts <= latest:
        return frame.pts
    return -1


@functools.cache
def _whitelists() -> dict[str, str]:
    """FFmpeg options that keep a file from opening other files, connections or devices."""
    return {
        "format_whitelist": ",".join(sorted(name for name in av.formats_available if name not in _REFUSED)),
        "protocol_whitelist": "none",
    }


def _open(
    content: BlockCache,
    options: dict[str, str],
    patch: tuple[int, bytes] | None = None,
    known_format: str | None = None,
) -> InputContainer:
    file: Any = BlockCacheFile(content, patch)
    try:
        container: InputContainer = av.open(
            file,
            "r",
            known_format or sniff.demuxer_for(content),
            options=options,
            container_options=_whitelists(),
            buffer_size=BLOCK,
            **_TAG_OPTIONS,
        )
    except av.FFmpegError as error:
        content.check()
        memory.require(0)
        raise sniff.why_unreadable(content, f"its header is unreadable ({error.strerror})") from None
    if content.fault is not None:
        container.close()
        content.check()
    return container


def _video_streams(container: InputContainer) -> list[av.VideoStream]:
    return [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]


def _area(stream: av.VideoStream) -> int:
    if stream.codec_context is None:
        return -1
    return stream.codec_context.width * stream.codec_context.height
