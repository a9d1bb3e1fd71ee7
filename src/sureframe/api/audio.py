"""Puts the sounds of several clips, which differ in length, into one tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def padded(sounds: Sequence[torch.Tensor]) -> torch.Tensor:
    """Rows by any views by channels by samples, with silence after the shorter ones."""
    counts = sorted({sound.shape[-2] for sound in sounds if sound.shape[-1]})
    if len(counts) > 1:
        raise ValueError(
            f"a batch needs the same channels in each sound, but two have {counts[0]} and {counts[1]}: "
            "give Audio a number of channels, or give a loader collate='list'"
        )
    # A failed row has no axis for the view, and a row without sound has no channels of its own.
    longest = max(sounds, key=lambda sound: (sound.shape[-1], sound.ndim))
    batch = longest.new_zeros(len(sounds), *longest.shape)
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
