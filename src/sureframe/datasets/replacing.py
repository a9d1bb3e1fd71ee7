"""Tries other rows in place of one that failed."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from sureframe.engine.sample import Sample
from sureframe.engine.scheduler import Stages
from sureframe.errors import Reason, StorageError, SureframeError
from sureframe.threads import own_cancellation, raise_if_set

# When storage is gone, trying many replacements would only delay the failure budget's error.
_GIVE_UP_AFTER = {Reason.MISSING: 8, Reason.UNREACHABLE: 3}


class Filled(NamedTuple):
    row: int
    """The row that was used."""
    outcome: Sample | SureframeError
    error: SureframeError | None
    """Why the row that was asked for failed."""
    columns: dict[str, Any]


def with_replacements(
    asked: int,
    first: Sample | SureframeError,
    others: Iterable[int],
    decode: Callable[[int], Stages[Sample | SureframeError]],
    read_columns: Callable[[int], dict[str, Any]],
) -> Stages[Filled]:
    """``first`` is what row ``asked`` gave. A row also fails if a column that was left in its shard can't be read."""

    def with_columns(
        row: int, found: Sample | SureframeError
    ) -> tuple[Sample | SureframeError, dict[str, Any]]:
        try:
            return found, read_columns(row)
        except StorageError as error:
            return copy.copy(error) if isinstance(found, Sample) else found, {}

    outcome, columns = with_columns(asked, first)
    if isinstance(outcome, Sample):
        return Filled(asked, outcome, None, columns)
    failures = Counter([outcome.reason])
    for row in others:
        raise_if_set(own_cancellation())
        replacement, its_columns = with_columns(row, (yield from decode(row)))
        if isinstance(replacement, Sample):
            return Filled(row, replacement, outcome, its_columns)
        failures[replacement.reason] += 1
        if failures[replacement.reason] == _GIVE_UP_AFTER.get(replacement.reason):
            break
    return Filled(asked, outcome, outcome, columns)
