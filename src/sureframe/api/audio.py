"""Puts the sounds of several clips, which differ in length, into one tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map


def padded(sounds: Sequence[torch.Tensor]) -> torch.Tensor:
    """Rows by channels by samples, with silence after the shorter ones."""
    batch = sounds[0].new_zeros(len(sounds), len(sounds[0]), max(sound.shape[1] for sound in sounds))
    for row, sound in zip(batch, sounds, strict=True):
        row[:, : sound.shape[1]] = sound
    return batch


def lengths(sounds: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.tensor([sound.shape[1] for sound in sounds], dtype=torch.int64)


class ItemAudio(torch.Tensor):
    """The sound in a dataset's item. It acts as a plain tensor, except that default collation pads it."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl


default_collate_fn_map[ItemAudio] = lambda sounds, **_: padded(sounds)
