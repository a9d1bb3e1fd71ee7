"""What every codec's header reader shares."""

from __future__ import annotations

from collections.abc import Set
from typing import Final, NamedTuple, Protocol

# What a packet's headers can say of it.
RANDOM_ACCESS: Final = 1
"""Decoding may start here, and is exact for every frame that is shown no earlier than this one."""
NON_REFERENCE: Final = 2
"""No other picture depends on it, so it may be left out."""
HIDDEN: Final = 4
"""It shows no picture."""
CLOSED_GOP: Final = 8
"""An entry from which even the frames shown before it decode."""
EDIT_LIST_DISCARD: Final = 16
"""An edit list hides its picture. The container says this, not the headers."""


class IndexUnreliable(Exception):
    """The stream's headers and timestamps don't prove how its frames are numbered."""


class BitstreamError(IndexUnreliable):
    """A header breaks its codec's syntax. Other doubts are about streams that are odd but legal."""


class Bits:
    """Reads fields from a short header, most significant bit first."""

    __slots__ = ("_value", "left")

    def __init__(self, data: bytes) -> None:
        self._value = int.from_bytes(data)
        self.left = 8 * len(data)

    def take(self, count: int) -> int:
        self.left -= count
        if self.left < 0:
            raise BitstreamError("a header ends early")
        return (self._value >> self.left) & ((1 << count) - 1)

    def golomb(self) -> int:
        """An unsigned Exp-Golomb code. Signed ones have the same length, so this skips them too."""
        zeros = self.left - (self._value & ((1 << self.left) - 1)).bit_length()
        if zeros > 32:
            raise BitstreamError("a header holds an impossible number")
        return self.take(2 * zeros + 1) - 1


class HeaderParser:
    """Reads the packets of one stream, in decode order. This base class suits intra-only codecs."""

    def __init__(self, extradata: bytes) -> None:
        self.sizes: set[tuple[int, ...]] = set()
        """The picture sizes met, in any unit: more than one means that the size changes."""
        self.setup_changed = False
        """Whether packets carried parameter sets that differ from the container's."""
        self.setup_at = 0
        """The earliest packet that holds a parameter set which the latest picture uses."""
        self.count = -1

    def read(self, data: bytes) -> tuple[int, int]:
        """A packet's flags, and a number that sorts its picture into display order.

        Raises IndexUnreliable unless the packet holds one whole picture to show or is known to show none.
        """
        self.count += 1
        try:
            return self._read(data)
        except (LookupError, ValueError) as error:
            raise BitstreamError("a header can't be read") from error

    def _read(self, data: bytes) -> tuple[int, int]:
        return RANDOM_ACCESS | CLOSED_GOP | NON_REFERENCE, self.count


class Part(NamedTuple):
    """One coded frame of a packet. ``reads`` and ``writes`` name pictures that the decoder holds."""

    reads: Set[int]
    writes: Set[int]
    shows: bool = True
    essential: bool = False
    """It changes the decoder in some other way too."""
    start: int = 0
    """Where its bytes start. They end where the next part starts."""


class References(Protocol):
    """Reads what each frame of one run depends on, in decode order."""

    @property
    def held(self) -> Set[int]:
        """All that later frames may read."""

    def parts(self, data: bytes) -> list[Part]:
        """Raises IndexUnreliable, and leaves ``held`` as it was, at anything that it has no rule for."""
