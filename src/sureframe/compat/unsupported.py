"""The parts of a library that its stand-in lacks. They can be imported, but say so when they are used."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, NoReturn


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"{what} is not supported by sureframe.compat, which only reads video")


def unsupported(name: str) -> Any:
    """A class that can't be called. Other libraries import such names just to use them in ``isinstance``."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise refusal(name)

    return type(name.rpartition(".")[2], (), {"__init__": refuse})


def submodule(name: str, **members: object) -> Any:
    """An importable module that only gives other modules' members their usual place."""
    module = ModuleType(name)
    vars(module).update(members)
    sys.modules[name] = module
    return module
