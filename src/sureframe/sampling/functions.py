"""The user's own functions, which choose a video's frames or its size."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sureframe.info import VideoInfo
from sureframe.sampling.global_generators import seeded

_PARAMETERS = ("info", "row", "rng")


class UserFunction:
    """A function of ``(info)``, ``(info, row)`` or ``(info, row, rng)``. It counts as random if it takes ``rng``."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        count = _count_of_arguments(function)
        self.takes_row = count >= 2
        self.takes_rng = count == 3

    def __call__(self, info: VideoInfo, row: Mapping[str, Any] | None, seeds: Sequence[int]) -> Any:
        """``row`` is None outside a dataset. There the caller has given no seed, so the global generators run on."""
        arguments: list[Any] = [info]
        if self.takes_row:
            if row is None:
                row = {}
            arguments.append(row)
        if self.takes_rng:
            arguments.append(np.random.default_rng(seeds))
        if row is None:
            return self._function(*arguments)
        with seeded(seeds):
            return self._function(*arguments)

    def __repr__(self) -> str:
        return repr(self._function)


def _count_of_arguments(function: Callable[..., Any]) -> int:
    """A parameter with a default is the function's own, as in ``lambda info, n=n``, unless it has one of our names."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have no signature.
        return 1
    names: list[str] = []
    for parameter in signature.parameters.values():
        is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        has_our_name = _PARAMETERS[len(names) : len(names) + 1] == (parameter.name,)
        if not is_positional or not (parameter.default is parameter.empty or has_our_name):
            break
        names.append(parameter.name)
    count = min(max(1, len(names)), len(_PARAMETERS))
    refusal = ValueError(
        f"a function of {signature} is not allowed: it must take (info), (info, row) or (info, row, rng)"
    )
    if "rng" in names[:2]:
        raise refusal
    try:
        signature.bind(*_PARAMETERS[:count])
    except TypeError:
        raise refusal from None
    return count
