"""Colour conversion and scaling for frames that arrive as tensors, on whichever device holds them."""

from __future__ import annotations

import av
import torch
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

from sureframe.picture.colour import FULL_RANGE, MATRICES
from sureframe.picture.convert import Pixels
from sureframe.picture.geometry import Placement

# Kr and Kb, the weights of red and blue in luma (ITU-T H.273, table 4).
_WEIGHTS = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "fcc": (0.30, 0.11),
    "smpte240m": (0.212, 0.087),
}


def semiplanar_to_rgb(frame: av.VideoFrame) -> torch.Tensor:
    """An NV12 or P010 frame, on the CPU or a GPU, as H x W x 3 uint8 on the same device."""
    # Given the plane and not its capsule, torch passes a stream, which PyAV refuses.
    luma, chroma = (from_dlpack(plane.__dlpack__()) for plane in frame.planes)
    is_10_bit, full = luma.element_size() == 2, frame.color_range == FULL_RANGE
    if is_10_bit:  # Samples fill the high bits. torch can do little with uint16, so they are read as int16.
        luma, chroma = ((plane.view(torch.int16).int() & 0xFFFF) / 256 for plane in (luma, chroma))
    top = 1023 / 4 if is_10_bit else 255
    y = luma.float() * (255 / top) if full else (luma.float() - 16) * (255 / 219)
    chroma = (chroma.float() - 128) * (255 / (top if full else 224))
    chroma = chroma.repeat_interleave(2, 0).repeat_interleave(2, 1)[: y.shape[0], : y.shape[1]]
    kr, kb = _WEIGHTS[MATRICES.get(frame.colorspace, "bt601")]
    red = y + 2 * (1 - kr) * chroma[..., 1]
    blue = y + 2 * (1 - kb) * chroma[..., 0]
    green = (y - kr * red - kb * blue) / (1 - kr - kb)
    return torch.stack((red, green, blue), -1).round_().clamp_(0, 255).to(torch.uint8)


def to_rgb(picture: torch.Tensor, placement: Placement, antialias: bool, out: Pixels) -> None:
    """Scale, rotate and crop an RGB tensor as ``convert.to_rgb`` does. Only the result leaves the device."""
    planes = picture.permute(2, 0, 1)
    if tuple(planes.shape[1:]) != placement.scaled:
        scaled = functional.interpolate(
            planes[None].float(), placement.scaled, mode="bilinear", antialias=antialias
        )
        planes = scaled[0].round_().clamp_(0, 255).to(torch.uint8)
    if placement.turns:
        planes = planes.rot90(placement.turns, (1, 2))
    if placement.mirrored:
        planes = planes.flip(2)
    if placement.padded:
        out[:] = 0
    out[:, *placement.target] = planes[:, *placement.source].cpu().numpy()
