"""Chooses the type of the frames that readers return. As in decord, each thread has its own choice."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sureframe.compat.decord.ndarray import NDArray
from sureframe.compat.unsupported import refusal, unsupported

_OTHERS = ("mxnet", "tensorflow", "tvm")


class _Bridge(threading.local):
    name = "native"


_bridge = _Bridge()


def set_bridge(new_bridge: str) -> None:
    """``"torch"`` gives tensors, and ``"native"`` gives arrays with ``asnumpy``."""
    if new_bridge in _OTHERS:
        raise refusal(f"decord's bridge to {new_bridge}")
    if new_bridge not in ("native", "torch"):
        raise AssertionError(f"{new_bridge!r} is not a bridge: give 'native' or 'torch'")
    _bridge.name = new_bridge


def reset_bridge() -> None:
    set_bridge("native")


@contextmanager
def use_torch() -> Iterator[None]:
    earlier = _bridge.name
    set_bridge("torch")
    try:
        yield
    finally:
        set_bridge(earlier)


use_mxnet = unsupported("decord.bridge.use_mxnet")
use_tensorflow = unsupported("decord.bridge.use_tensorflow")
use_tvm = unsupported("decord.bridge.use_tvm")


def bridged(frames: torch.Tensor) -> NDArray | torch.Tensor:
    if _bridge.name == "torch":
        return frames
    return NDArray(frames)
