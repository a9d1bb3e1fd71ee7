"""Tries other rows in place of one that failed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from sureframe.engine.engine import Sample
from sureframe.engine.scheduler import Stages
from sureframe.errors import Reason, SureframeError
from sureframe.threads import own_cancellation, raise_if_set

# When storage is gone, trying many replacements would only delay the failure budget's error.
_GIVE_UP_AFTER = {Reason.MISSING: 8, Reason.UNREACHABLE: 3}


def with_replacements(
    try_row: Callable[[int], Stages[Sample | SureframeError]], asked: int, others: Iterable[int]
) -> Stages[tuple[int, Sample | SureframeError, SureframeError | None]]:
    """Returns the row that was used, its outcome, and the error of the row that was asked for."""
    outcome = yield from try_row(asked)
    if isinstance(outcome, Sample):
        return asked, outcome, None
    failures = Counter([outcome.reason])
    for row in others:
        raise_if_set(own_cancellation())
        replacement = yield from try_row(row)
        if isinstance(replacement, Sample):
            return row, replacement, outcome
        failures[replacement.reason] += 1
        if failures[replacement.reason] == _GIVE_UP_AFTER.get(replacement.reason):
            break
    return asked, outcome, outcome
