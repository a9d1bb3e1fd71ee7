"""The packet flags, errors, bit reader and interfaces that every codec's header parser shares."""

from __future__ import annotations

from collections.abc import Set
from typing import Final, NamedTuple, Protocol

# Packet flags.
RANDOM_ACCESS: Final = 1
"""A random access point: decoding from here is exact for this frame and all that are shown after it."""
NON_REFERENCE: Final = 2
"""No other picture depends on this one, so the packet may be skipped."""
HIDDEN: Final = 4
"""The packet shows no picture."""
CLOSED_GOP: Final = 8
"""A random access point from which even the leading pictures (those shown before it) decode."""
EDIT_LIST_DISCARD: Final = 16
"""An edit list hides the packet's picture. This flag comes from the container, not the headers."""


class IndexUnreliable(Exception):
    """The stream's headers and timestamps don't prove how its frames are numbered."""


class BitstreamError(IndexUnreliable):
    """A header breaks its codec's syntax. A plain IndexUnreliable is for streams that are unusual but legal."""


class Bits:
    """Reads fields from a short header, most significant bit first."""

    __slots__ = ("_value", "left")

    def __init__(self, data: bytes) -> None:
        self._value = int.from_bytes(data)
        self.left = 8 * len(data)

    def read(self, count: int) -> int:
        self.left -= count
        if self.left < 0:
            raise BitstreamError("a header ends early")
        return (self._value >> self.left) & ((1 << count) - 1)

    def read_ue(self) -> int:
        """Read ue(v), an unsigned Exp-Golomb code. se(v) and AV1's uvlc() are as long, so this skips them too."""
        zeros = self.left - (self._value & ((1 << self.left) - 1)).bit_length()
        if zeros > 32:
            raise BitstreamError("a header holds an impossible number")
        return self.read(2 * zeros + 1) - 1


class HeaderParser:
    """Reads the packets of one stream, in decode order. This base class suits intra-only codecs."""

    def __init__(self, extradata: bytes) -> None:
        self.sizes: set[tuple[int, ...]] = set()
        """The picture sizes seen, in any unit. More than one means that the size changes."""
        self.parameter_sets_changed = False
        """Whether packets carried parameter sets that differ from the container's."""
        self.parameter_sets_at = 0
        """The ordinal of the earliest packet that holds a parameter set which the latest picture uses."""
        self.needs_counting = ""
        """Why only a sequential decode can tell each frame's size or colour tags, if that is so."""
        self.inherits_tags = False
        """Whether a decoder takes a picture's tags from the picture that it decoded before."""
        self._tags: dict[str, object] = {}
        self.count = -1
        """The ordinal of the latest packet."""
        self.skips: list[int] | None = None
        """Set it to a list, to get the packets before which the codec's own count of its pictures skips some."""

    @property
    def changes_setup(self) -> bool:
        """Whether a picture so far depends on headers that a seek might skip."""
        return (
            self.parameter_sets_changed
            or len(self.sizes) > 1
            or self.inherits_tags
            or bool(self.needs_counting)
        )

    def read(self, data: bytes) -> tuple[int, int]:
        """A packet's flags, and a number that sorts its picture into display order.

        Raises IndexUnreliable unless the packet holds one whole picture to show or is known to show none.
        """
        self.count += 1
        try:
            return self._read(data)
        except (LookupError, ValueError) as error:
            raise BitstreamError("a header can't be read") from error

    def is_one_shown_picture(self, data: bytes) -> bool:
        """Whether the packet makes a decoder decode exactly one picture, and show that one."""
        return True

    def _note_tags(self, name: str, value: object) -> None:
        """Note tags that a decoder keeps where later headers are silent. If they vary, a seek changes them."""
        if self._tags.setdefault(name, value) != value:
            self.needs_counting = f"the stream's {name} changes midway"

    def _read(self, data: bytes) -> tuple[int, int]:
        return RANDOM_ACCESS | CLOSED_GOP | NON_REFERENCE, self.count


class CodedFrame(NamedTuple):
    """One coded frame of a packet. ``reads`` and ``writes`` name pictures in the DPB, or AV1 reference slots."""

    reads: Set[int]
    writes: Set[int]
    shows: bool = True
    essential: bool = False
    """The frame changes other decoder state too, so it is never skipped."""
    start: int = 0
    """The frame's offset in the packet. Its bytes end where the next frame starts."""


class References(Protocol):
    """Reads what each frame of one run depends on, in decode order."""

    @property
    def dpb(self) -> Set[int]:
        """The pictures in the DPB, which later frames may refer to."""

    def coded_frames(self, data: bytes) -> list[CodedFrame]:
        """The packet's frames. Unsupported syntax raises IndexUnreliable and leaves ``dpb`` as it was."""
