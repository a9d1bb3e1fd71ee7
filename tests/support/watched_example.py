"""Runs a fine-tuning example, and notes each clip and label that it trains on.

Under torchrun: watched_example.py EXAMPLE DATA OUTPUT_FOLDER, which writes each rank's notes to that folder.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn


def run(example, *arguments):
    inputs = []
    clips = []
    cross_entropy = nn.functional.cross_entropy

    def note_input(module, given):
        if isinstance(module, nn.Conv3d):
            inputs[:] = given[0]

    def note_labels(logits, labels, **options):
        if torch.is_grad_enabled():
            clips.extend(described(clip, label) for clip, label in zip(inputs, labels.tolist(), strict=True))
        return cross_entropy(logits, labels, **options)

    with (
        nn.modules.module.register_module_forward_pre_hook(note_input),
        mock.patch.object(nn.functional, "cross_entropy", note_labels),
    ):
        runpy.run_path(str(example))["main"](*arguments)
    return clips


def described(clip, label):
    """``clip`` is normalised, with its channels first."""
    red, green, blue = clip.mean((1, 2, 3)).tolist()
    return {
        "label": label,
        "is_blank": not clip.any(),
        "is_green": green > 0,
        "is_red": red > blue,
        "sum": (clip.double().flatten() * torch.arange(clip.numel())).sum().item(),
    }


if __name__ == "__main__":
    script, data, output = sys.argv[1:]
    sys.path.insert(0, str(Path(script).parent))
    Path(output, f"{os.environ['RANK']}.json").write_text(json.dumps(run(script, data, output)))
