"""Puts the sounds of several clips, which differ in length, into one tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def padded(sounds: Sequence[torch.Tensor]) -> torch.Tensor:
    """Rows by any views by channels by samples, with silence after the shorter ones."""
    axes = max((sound.shape[:-1] for sound in sounds), key=len)  # A failed row has no axis for the view.
    batch = sounds[0].new_zeros(len(sounds), *axes, max(sound.shape[-1] for sound in sounds))
    for row, sound in zip(batch, sounds, strict=True):
        row[..., : sound.shape[-1]] = sound
    return batch


def lengths(sounds: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.tensor([sound.shape[1] for sound in sounds], dtype=torch.int64)
