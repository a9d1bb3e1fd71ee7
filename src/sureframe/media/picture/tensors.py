"""Colour conversion and scaling for frames that arrive as tensors, on whichever device holds them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from sureframe.media.picture.colour import Affine, Colours, affine
from sureframe.media.picture.geometry import Placement, Size


@dataclass(frozen=True, eq=False)
class TensorPicture:
    planes: tuple[torch.Tensor, ...]
    """Each is H x W x channels: RGB, or luma and then 4:2:0 chroma. int16 stands for uint16, which torch lacks."""
    colours: Colours | None = None
    """None if the one plane is the right RGB already."""

    @property
    def size(self) -> Size:
        return self.planes[0].shape[0], self.planes[0].shape[1]


def to_rgb(pictures: Sequence[TensorPicture], placement: Placement, antialias: bool) -> torch.Tensor:
    """N x 3 x H x W uint8 for ``placement.target``, from pictures of one kind. Nothing here waits for the device.

    The colour map is affine, so it is applied after scaling, to fewer pixels.
    """
    first = pictures[0]
    planes = [
        torch.stack(same).permute(0, 3, 1, 2) for same in zip(*(one.planes for one in pictures), strict=True)
    ]
    size = first.size
    mode: str = placement.interpolation
    if mode == "nearest":
        mode = "nearest-exact"
        antialias = False
    if placement.squared is not None:
        planes = [_scaled(plane, size, placement.squared, antialias, mode) for plane in planes]
        size = placement.squared
    if placement.region is not None:
        planes = [_region(plane, size, *placement.region) for plane in planes]
        size = planes[0].shape[2], planes[0].shape[3]
    if first.colours is None and size == placement.scaled and not placement.squared:
        return _oriented(planes[0], placement)
    scaled = [
        _oriented(_scaled(plane, size, placement.scaled, antialias, mode), placement) for plane in planes
    ]
    rgb = scaled[0]
    if first.colours is not None:
        # In these cases the CPU converts at the stored size, and scales afterwards.
        is_unscaled = size == placement.scaled and not placement.squared
        like_unscaled = is_unscaled or not antialias or first.colours.bit_depth > 8
        *factors, rgb = _columns(affine(first.colours, like_unscaled=like_unscaled), rgb.device)
        channels = (channel for plane in scaled for channel in plane.split(1, dim=1))  # type: ignore[no-untyped-call]
        for factor, channel in zip(factors, channels, strict=True):
            rgb = torch.addcmul(rgb, channel, factor)
    return rgb.round_().clamp_(0, 255).to(torch.uint8)


def _region(plane: torch.Tensor, stored: Size, rows: slice, columns: slice) -> torch.Tensor:
    """That part of the picture. If it cuts through chroma samples, they are repeated to the size of luma."""
    if plane.shape[2:] == stored:
        return plane[:, :, rows, columns]
    if not (rows.start | rows.stop | columns.start | columns.stop) & 1:
        return plane[:, :, rows.start // 2 : rows.stop // 2, columns.start // 2 : columns.stop // 2]
    for axis, span in ((2, rows), (3, columns)):
        half = plane.narrow(axis, span.start // 2, (span.stop + 1) // 2 - span.start // 2)
        plane = half.repeat_interleave(2, axis).narrow(axis, span.start % 2, span.stop - span.start)
    return plane


def _scaled(plane: torch.Tensor, stored: Size, size: Size, antialias: bool, mode: str) -> torch.Tensor:
    values = plane.float()
    if plane.dtype == torch.int16:
        values.remainder_(1 << 16)
    # As on the CPU, chroma is repeated to the stored size unless it is scaled with antialiasing.
    if values.shape[2:] != stored and (size == stored or not antialias):
        values = functional.interpolate(values, stored, mode="nearest")
    if values.shape[2:] != size:
        values = functional.interpolate(values, size, mode=mode, antialias=antialias)
    return values


def _oriented(planes: torch.Tensor, placement: Placement) -> torch.Tensor:
    if placement.turns:
        planes = planes.rot90(placement.turns, (2, 3))
    if placement.mirrored:
        planes = planes.flip(3)
    return planes[:, :, *placement.source]


@functools.lru_cache(maxsize=64)
def _columns(colours: Affine, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Cached, since a copy to the device waits for its stream."""
    return torch.tensor(colours, dtype=torch.float32, device=device).T[:, :, None, None].unbind()
