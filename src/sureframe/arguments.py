"""Checks on callers' arguments. Each error names the value and what is allowed."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any


def is_integer(value: object) -> bool:
    return isinstance(value, int | numbers.Integral) and not isinstance(value, bool)


def integer(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name}={value!r} is not allowed: give an integer of at least {least}")
    return int(value)


def number(name: str, value: object, *, above_zero: bool = False, most: float = math.inf) -> float:
    """A finite number from zero up to ``most``."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        found = float(value)
        if math.isfinite(found) and 0 <= found <= most and (found or not above_zero):
            return found
    allowed = "above 0" if above_zero else "of at least 0" if most == math.inf else f"from 0 to {most:g}"
    raise ValueError(f"{name}={value!r} is not allowed: give a finite number {allowed}")


def one_of(name: str, value: object, allowed: Collection[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in allowed):
        raise ValueError(f"{name}={value!r} is not allowed: choose from {', '.join(map(repr, allowed))}")


def exact(value: float | Fraction) -> Fraction:
    """The ratio that a float stands for: ``30000 / 1001`` and ``0.1`` become just that."""
    if isinstance(value, Fraction):
        return value
    ratio = Fraction(float(value))
    return ratio.limit_denominator(10**7) or ratio


def sides(name: str, value: object) -> tuple[int, int]:
    """Two positive integers, from a pair or from one that stands for both."""
    pair: Any = value if isinstance(value, Sequence) and len(value) == 2 else (value, value)
    if not all(is_integer(side) and side > 0 for side in pair):
        raise ValueError(f"{name}={value!r} is not allowed: give a positive integer or (height, width)")
    return int(pair[0]), int(pair[1])


def stated_length(value: Any) -> float:
    """How many items the value says that it has, or 0 if it doesn't say. None of them is read."""
    try:
        return len(value)
    except OverflowError:
        return math.inf
    except (TypeError, NotImplementedError):
        return 0


def folder(name: str, value: object) -> str:
    """The absolute path."""
    path = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
    if not path or "://" in path:
        raise ValueError(f"{name}={value!r} is not allowed: give the path of a local or mounted folder")
    return os.path.abspath(os.path.expanduser(path))
