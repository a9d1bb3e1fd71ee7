"""The audio in a dataset's item, which a plain DataLoader must be able to collate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from sureframe.api.audio import padded
from sureframe.media.audio.options import Audio, require_stackable


class ItemAudio(torch.Tensor):
    """It acts as a plain tensor, except that default collation pads it."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    options: Audio
    max_output_bytes: int


def _collate(items: Sequence[torch.Tensor], **_: object) -> torch.Tensor:
    """A ConcatDataset asks its members for one row at a time, so only here is its batch seen whole."""
    ours = [item for item in items if isinstance(item, ItemAudio)]
    for item in ours:
        if item.options != ours[0].options:
            raise ValueError(
                f"the datasets differ in audio ({ours[0].options} and {item.options}), but their clips share a "
                "batch: give them the same audio="
            )
    require_stackable(ours[0].options)
    size = len(items) * max(item.nbytes for item in items)
    if size > max(item.max_output_bytes for item in ours):
        raise ValueError(
            f"the batch's audio would take {size} bytes once padded, which is over max_output_bytes: raise that "
            "limit, or use a VideoLoader, in which the longest row fails alone"
        )
    return padded(items)


default_collate_fn_map[ItemAudio] = _collate
