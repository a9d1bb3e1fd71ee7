"""Python loads this in every process on the stand-in. It replaces sureframe.backends.cuda.torch_cuda with the CPU.

Device memory is host memory there, and every copy ends at once.
"""

import contextlib
import os
import sys
import types


def device(gpu):
    import torch

    if os.environ.get("STANDIN_DALI") == "imitation":
        from sureframe.backends import dali

        from standin import dali_operator

        dali._build = dali_operator.Pipeline
    return torch.device("cpu", gpu or 0)


def default_stream(device):
    return contextlib.nullcontext()


current_stream = default_stream


def as_tensor(memory, device):
    import numpy as np
    import torch

    interface = {**memory.__cuda_array_interface__, "version": 3}
    return torch.from_numpy(np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=memory)))


def pinned(shape, dtype, device):
    import torch

    return torch.full(shape, 77, dtype=dtype)  # Whatever reads memory that nothing wrote will show.


def event(device):
    return types.SimpleNamespace(query=lambda: True, synchronize=lambda: None)


sys.modules["sureframe.backends.cuda.torch_cuda"] = sys.modules[__name__]
