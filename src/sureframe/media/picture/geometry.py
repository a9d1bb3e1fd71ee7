"""Where a frame's pixels land in the output. Sizes are (height, width), and rounding is torchvision's."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Literal

from sureframe.info import VideoInfo
from sureframe.media.picture.random_crops import CropBox

Size = tuple[int, int]
Fit = Literal["crop", "pad", "stretch"]
Interpolation = Literal["bilinear", "bicubic", "nearest"]
Library = Literal["decord", "torchcodec"]
ChannelSet = Literal["rgb", "gray"]
Hdr = Literal["keep", "tonemap"]


@dataclass(frozen=True)
class ResizeSpec:
    """The picture that the caller wants."""

    size: int | Size | None = None
    crop: Size | None = None
    fit: Fit = "crop"
    antialias: bool = True
    region: CropBox | None = None
    """The part of the displayed frame to scale to ``size``, which is then exact."""
    flipped: bool = False
    interpolation: Interpolation = "bilinear"
    tonemap: bool = False
    deinterlace: bool = False
    square_pixels: bool = True
    keeps_values: bool = False
    """A gray source's values go to 16-bit output as they are stored, and are not stretched to its range."""
    imitates: Library | None = None
    """Convert and scale to the very pixels that this library gives."""
    views: tuple[ResizeSpec, ...] = ()
    """For independent views, the picture of each. They differ from this one only in their region and flip."""

    @property
    def fixed_size(self) -> Size | None:
        """The output size, if it is the same for every video."""
        if self.crop:
            return self.crop
        if isinstance(self.size, tuple):
            return self.size
        return None

    def box(self, info: VideoInfo) -> Size:
        """The size before the centre crop."""
        if self.size is None:
            return info.height, info.width
        if isinstance(self.size, tuple):
            return self.size
        short = min(info.height, info.width)
        return self.size * info.height // short, self.size * info.width // short

    def output(self, info: VideoInfo) -> Size:
        return self.crop or self.box(info)


@dataclass(frozen=True)
class Placement:
    """Scale the stored picture, rotate it, mirror it, then copy ``source`` to ``target`` in the output."""

    scaled: Size
    turns: int
    """Quarter turns counter-clockwise."""
    mirrored: bool
    source: tuple[slice, slice]
    target: tuple[slice, slice]
    padded: bool
    region: tuple[slice, slice] | None = None
    """The part of the stored picture to scale, if not all of it."""
    squared: Size | None = None
    """If pixels aren't square, the picture is first scaled to this size, in which ``region`` lies."""
    interpolation: Interpolation = "bilinear"
    tonemap: bool = False
    keeps_values: bool = False
    may_pad_rgb: bool = False
    imitates: Library | None = None

    @functools.cached_property
    def of_region(self) -> Placement:
        """The placement of a frame that is just the region. All of a clip's frames share it."""
        return replace(self, region=None)


def _may_pad_rgb(info: VideoInfo) -> bool:
    """Whether the fourth byte of 32-bit RGB may be padding, though FFmpeg calls it alpha."""
    return info.container == "avi"


def displayed(stored: Size, pixel_aspect: float, rotation: int) -> Size:
    height = stored[0]
    width = max(1, round(stored[1] * pixel_aspect))
    if rotation % 180:
        return width, height
    return height, width


def place(stored: Size, info: VideoInfo, resize: ResizeSpec) -> Placement:
    """Place a frame in the output. If its shape isn't the first frame's, ``resize.fit`` fits it to that box."""
    if resize.region is not None:
        return _place_region(stored, info, resize, resize.region)
    box = resize.box(info)
    scaled = box
    height, width = displayed(stored, info.pixel_aspect, info.rotation)
    if isinstance(resize.size, tuple) or height * info.width != width * info.height:
        scaled = _fitted((height, width), box, resize.fit)
    output = resize.output(info)
    (rows, to_rows), (columns, to_columns) = (
        _span(*sides) for sides in zip(scaled, box, output, strict=True)
    )
    if info.rotation % 180:
        scaled = scaled[1], scaled[0]
    return Placement(
        scaled=scaled,
        turns=info.rotation // 90,
        mirrored=info.mirrored,
        source=(rows, columns),
        target=(to_rows, to_columns),
        padded=(rows.stop - rows.start, columns.stop - columns.start) != output,
        interpolation=resize.interpolation,
        tonemap=resize.tonemap,
        keeps_values=resize.keeps_values,
        may_pad_rgb=_may_pad_rgb(info),
        imitates=resize.imitates,
    )


def _fitted(size: Size, box: Size, fit: Fit) -> Size:
    """The size at which a picture covers the box, or lies within it, or is it."""
    height, width = size
    if fit == "stretch":
        return box
    if (box[0] * width >= box[1] * height) == (fit == "crop"):
        return box[0], max(1, box[0] * width // height)
    return max(1, box[1] * height // width), box[1]


def _place_region(stored: Size, info: VideoInfo, resize: ResizeSpec, box: CropBox) -> Placement:
    """The region is carried back through the mirror and the rotation, as shares of the frame's sides."""
    # The box lies on the first frame, to which one of another shape is fitted. Random crops refuse fit="pad".
    shown = displayed(stored, info.pixel_aspect, info.rotation)
    fitted = _fitted(shown, (info.height, info.width), resize.fit)
    top = box.top + _centred(fitted[0], info.height)
    left = box.left + _centred(fitted[1], info.width)
    rows = top / fitted[0], (top + box.height) / fitted[0]
    columns = left / fitted[1], (left + box.width) / fitted[1]
    if info.mirrored:
        columns = 1 - columns[1], 1 - columns[0]
    for _ in range(info.rotation // 90):
        turned_columns = (1 - rows[1], 1 - rows[0])
        rows = columns
        columns = turned_columns

    def pixels(shares: tuple[float, float], length: int) -> slice:
        start = min(length - 1, round(shares[0] * length))
        return slice(start, max(start + 1, round(shares[1] * length)))

    squared = displayed(stored, info.pixel_aspect, 0)
    height, width = resize.output(info)
    whole = slice(0, height), slice(0, width)
    scaled = height, width
    if info.rotation % 180:
        scaled = width, height
    squared_if_different = None if squared == stored else squared
    return Placement(
        scaled=scaled,
        turns=info.rotation // 90,
        mirrored=info.mirrored != resize.flipped,
        source=whole,
        target=whole,
        padded=False,
        region=(pixels(rows, squared[0]), pixels(columns, squared[1])),
        squared=squared_if_different,
        interpolation=resize.interpolation,
        tonemap=resize.tonemap,
        keeps_values=resize.keeps_values,
        may_pad_rgb=_may_pad_rgb(info),
    )


def _span(scaled: int, box: int, output: int) -> tuple[slice, slice]:
    """Along one axis: centre the box on the picture, and the output on the box."""
    box_at = _centred(scaled, box)
    output_at = box_at + _centred(box, output)
    start = max(0, box_at, output_at)
    stop = max(start, min(scaled, box_at + box, output_at + output))
    return slice(start, stop), slice(start - output_at, stop - output_at)


def _centred(outer: int, inner: int) -> int:
    if outer >= inner:
        return round((outer - inner) / 2)
    return -((inner - outer) // 2)
