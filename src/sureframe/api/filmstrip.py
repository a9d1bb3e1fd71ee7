"""Shows a clip's frames as HTML, for a notebook."""

from __future__ import annotations

import base64
import html
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sureframe.media.picture.encoding import encode_image
from sureframe.media.picture.output import Layout, axes

_MOST_SLOTS = 48
_LONGEST_SIDE = 160
_RED = "#e62828"


class FrameFormat(NamedTuple):
    """What it takes to turn a clip's tensor back into pictures."""

    layout: Layout = "TCHW"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)


class Slot(NamedTuple):
    pixels: torch.Tensor
    """Channels by rows by columns."""
    frame: int
    seconds: float
    is_valid: bool


def slots_of(
    frames: torch.Tensor, layout: Layout, indices: torch.Tensor, timestamps: torch.Tensor, mask: torch.Tensor
) -> list[Slot] | None:
    """Views follow each other. None if the frames have been replaced by something that doesn't fit the slots."""
    if not isinstance(frames, torch.Tensor) or frames.ndim != indices.ndim + 3:
        return None
    by_slot = frames.detach().permute(axes(layout, "TCHW", frames.ndim))
    if by_slot.shape[:-3] != indices.shape or by_slot.shape[-3] not in (1, 3):
        return None
    facts = zip(indices.ravel().tolist(), timestamps.ravel().tolist(), mask.ravel().tolist(), strict=True)
    return [Slot(by_slot[at], *fact) for at, fact in zip(np.ndindex(*indices.shape), facts, strict=True)]


def filmstrip(slots: Sequence[Slot], form: FrameFormat, title: str) -> str:
    shown = _slots_to_show(slots)
    if len(shown) < len(slots):
        title += f": {len(shown)} of {len(slots)} slots are shown"
    figures = "".join(_figure(slots[number], form) for number in shown)
    return (
        f"<div><code>{html.escape(title)}</code>"
        f'<div style="display:flex;flex-wrap:wrap;gap:4px;margin-top:4px">{figures}</div></div>'
    )


def _slots_to_show(slots: Sequence[Slot]) -> list[int]:
    """They are evenly spread, and the first masked one is among them."""
    spread = np.linspace(0, len(slots) - 1, min(len(slots), _MOST_SLOTS)).round().astype(int).tolist()
    masked = [number for number, slot in enumerate(slots) if not slot.is_valid]
    return sorted({*spread, *masked[:1]})


def _figure(slot: Slot, form: FrameFormat) -> str:
    caption = "no frame"
    if slot.frame >= 0:
        caption = f"frame {slot.frame}, {slot.seconds:.2f} s"
    border = "transparent"
    if not slot.is_valid:
        caption += f'<br><b style="color:{_RED}">masked</b>'
        border = _RED
    image = base64.b64encode(_thumbnail(slot, form)).decode()
    return (
        '<figure style="margin:0;font-size:11px;text-align:center">'
        f'<img alt="" src="data:image/jpeg;base64,{image}" style="border:3px solid {border}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def _thumbnail(slot: Slot, form: FrameFormat) -> bytes:
    values = slot.pixels.cpu().to(torch.float32)
    if not slot.pixels.is_floating_point():
        values = values / torch.iinfo(slot.pixels.dtype).max
    elif slot.frame >= 0:  # A slot with no frame holds zeros, which were never normalised.
        values = values * torch.tensor(form.std)[:, None, None] + torch.tensor(form.mean)[:, None, None]
    scale = min(1, _LONGEST_SIDE / max(values.shape[1:]))
    size = [max(1, round(side * scale)) for side in values.shape[1:]]
    small = torch.nn.functional.interpolate(values[None], size, mode="area")[0]
    levels = (255 * small.clamp(0, 1)).round().to(torch.uint8)
    return encode_image(levels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy(), "mjpeg")
