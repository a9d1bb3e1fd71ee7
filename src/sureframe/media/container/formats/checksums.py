"""The CRC that Ogg pages and MPEG tables carry."""

from __future__ import annotations

import zlib

_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def crc32_msb(data: bytes, start: int) -> int:
    """zlib's CRC with the bits in the other order, and with no inversion. ``start`` is 0 or all ones."""
    reflected = zlib.crc32(data.translate(_REVERSED_BITS), start ^ 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(reflected.to_bytes(4).translate(_REVERSED_BITS), "little")
