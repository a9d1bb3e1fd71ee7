"""Puts the sounds of several clips, which differ in length, into one tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def padded(sounds: Sequence[torch.Tensor]) -> torch.Tensor:
    """Rows by any views by channels by samples, with silence after the shorter ones."""
    # A failed row has no axis for the view.
    longest = max(sounds, key=lambda sound: (sound.shape[-1], sound.ndim))
    # Where a track's own channels are kept, one silent channel stands in for a window that can't be read.
    channels = max(sound.shape[-2] for sound in sounds)
    batch = longest.new_zeros(len(sounds), *longest.shape[:-2], channels, longest.shape[-1])
    for row, sound in zip(batch, sounds, strict=True):
        if sound.shape[-1]:
            row[..., : sound.shape[-1]] = sound
    return batch


def rates(outcomes: Sequence[object]) -> torch.Tensor:
    return torch.tensor(
        [getattr(outcome, "audio_rate", None) or 0 for outcome in outcomes], dtype=torch.int64
    )


def lengths(sounds: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.tensor([sound.shape[1] for sound in sounds], dtype=torch.int64)
