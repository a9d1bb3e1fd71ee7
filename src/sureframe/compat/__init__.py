"""Modules that stand in for the video reading of decord and torchcodec."""

from __future__ import annotations

import importlib
from types import ModuleType

from sureframe.compat.installing import LIBRARIES, install

__all__ = ["install"]


def __getattr__(name: str) -> ModuleType:
    """Each library is loaded on first use, since it needs torch."""
    if name not in LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
