"""DALI converts every video as BT.601, and clips the result. This says how to undo that, and when it can't be.

A video with another matrix is marked as full range. Limited-range pictures then have room at both ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sureframe.backends import limits
from sureframe.errors import DeviceError, Reason
from sureframe.info import VideoInfo
from sureframe.media.picture.colour import Bt601Conversion, Colours, affine

if TYPE_CHECKING:
    import torch

_MOST_LOST = 0.01
"""The share of a frame's pixels that may have lost their colour."""
_MARGIN = 2
"""A channel that comes out within this many levels of its limit has lost no more than that."""


def has_other_matrix(info: VideoInfo) -> bool:
    return info.color_matrix not in (None, "bt601")


def is_marked_full_range(info: VideoInfo) -> bool:
    return info.full_range or has_other_matrix(info)


def colours_of(info: VideoInfo, *, on_gpu: bool) -> Colours | None:
    """How to read DALI's RGB. None if it is taken as it is."""
    if info.pixel_format not in limits.EIGHT_BIT:
        return None
    full_range = is_marked_full_range(info)
    conversion = Bt601Conversion(full_range)
    if on_gpu:
        # The GPU's kernel centres chroma at 255 / 2, and puts limited-range black at 255 / 16.
        black: float = 0
        if not full_range:
            black = 16 - 255 / 16
        conversion = Bt601Conversion(full_range, (black, 0.5, 0.5))
    return Colours(info.color_matrix, info.full_range, converted=conversion)


def require_little_lost(pictures: Sequence[torch.Tensor], colours: Colours) -> None:
    """Raise DeviceError if DALI clipped enough of a picture to matter.

    Most clipped channels lose nothing, since the right conversion clips them too. One is lost if it comes out of
    the correction well inside the range, where its true value is unknown.
    """
    import torch

    correction = torch.tensor(affine(colours, like_unscaled=False), device=pictures[0].device)
    shares = []
    for picture in pictures:
        given = picture[::2, ::2].float()  # Chroma has no more detail than this.
        corrected = (given[..., None, :] * correction[:, :3]).sum(-1) + correction[:, 3]
        lost_low = (given == 0) & (corrected > _MARGIN)
        lost_high = (given == 255) & (corrected < 255 - _MARGIN)
        shares.append((lost_low | lost_high).any(-1).float().mean())
    share = float(torch.stack(shares).max())
    if share > _MOST_LOST:
        message = f"DALI clipped {share:.0%} of a frame's {colours.matrix} colours, beyond correction"
        raise DeviceError(Reason.UNSUPPORTED_COLOR, message)
