"""Every use of torch's CUDA. The tests replace these functions, since torch can't run on their stand-in driver."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch


def device(gpu: int | None) -> torch.device | None:
    """That GPU, or by default this thread's current one. None if torch can't use it."""
    if not torch.cuda.is_available() or (gpu or 0) >= torch.cuda.device_count():
        return None
    if gpu is None:
        gpu = torch.cuda.current_device()
    return torch.device("cuda", gpu)


def default_stream(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.stream(torch.cuda.default_stream(device))


def current_stream(device: torch.device) -> AbstractContextManager[Any]:
    """A block in which another thread queues its work where this one now would."""
    return torch.cuda.stream(torch.cuda.current_stream(device))


def as_tensor(memory: object, device: torch.device) -> torch.Tensor:
    """A tensor over an object's ``__cuda_array_interface__``, which keeps the object alive."""
    return torch.as_tensor(memory, device=device)


def pinned(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.cuda.device(device):  # Pinning makes a context on the current GPU, which in a new thread is 0.
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def event(device: torch.device) -> Any:
    """An event after the work so far on the current stream. Waiting for it sleeps, and doesn't spin."""
    recorded: Any = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    recorded.record(torch.cuda.current_stream(device))
    return recorded
