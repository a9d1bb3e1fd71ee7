"""Keeps a user's sampler function from being called twice when one sample takes two tries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sureframe.info import VideoInfo
from sureframe.sampling.request import Choice, as_sampler


class CalledOnce:
    """Repeats the function's result or error, unless the video is no longer the same."""

    def __init__(self, function: Callable[[VideoInfo], Choice]) -> None:
        self._function = function
        self._latest: tuple[VideoInfo, Choice | Exception] | None = None

    def __call__(self, info: VideoInfo) -> Choice:
        if self._latest is None or self._latest[0] != info:
            try:
                self._latest = info, as_sampler(self._function(info))
            except Exception as error:
                self._latest = info, error
        if isinstance(outcome := self._latest[1], Exception):
            raise outcome
        return outcome

    def __getattr__(self, name: str) -> Any:
        """A random crop takes the sampler's ``seed``, if it has one."""
        return getattr(self._function, name)
