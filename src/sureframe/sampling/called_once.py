"""Keeps a user's sampler function from being called twice when one sample takes two tries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sureframe.info import VideoInfo
from sureframe.sampling.functions import UserFunction
from sureframe.sampling.request import as_sampler
from sureframe.sampling.slots import Sampler


class CalledOnce(UserFunction):
    """Repeats the function's result or error, unless the video is no longer the same."""

    def __init__(self, function: UserFunction) -> None:
        self._function = function
        self.takes_row = function.takes_row
        self.takes_rng = function.takes_rng
        self._latest: tuple[VideoInfo, Sampler | Exception] | None = None

    def __call__(self, info: VideoInfo, row: Mapping[str, Any] | None, seeds: Sequence[int]) -> Sampler:
        if self._latest is None or self._latest[0] != info:
            try:
                self._latest = info, as_sampler(self._function(info, row, seeds))
            except Exception as error:
                self._latest = info, error
        outcome = self._latest[1]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
