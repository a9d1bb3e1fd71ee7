"""Deadlines and retries for storage."""

from __future__ import annotations

import contextlib
import errno
import functools
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import tenacity

from sureframe.errors import Reason, SourceChanged, StorageError
from sureframe.events import emit
from sureframe.threads import own_cancellation, raise_if_set

T = TypeVar("T")

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
_MAX_TIMEOUT = 30.0
_LONGEST_RETRY_AFTER = 300.0
_BACKOFF = tenacity.wait_exponential(multiplier=0.1, max=5)
_JITTER = random.SystemRandom()
"""tenacity's own jitter draws from the global generator, which would disturb the caller's seeded draws."""


def changed() -> SourceChanged:
    return SourceChanged(Reason.UNREACHABLE, "the file changed while it was being read")


def transient(message: str, retry_after: float = 0.0) -> StorageError:
    if retry_after > _LONGEST_RETRY_AFTER:
        return StorageError(Reason.UNREACHABLE, f"{message}, and asks for a wait of {retry_after:.0f} s")
    error = StorageError(Reason.UNREACHABLE, message)
    error.transient, error.retry_after = True, retry_after
    return error


def storage_error(error: Exception, scrub: Callable[[str], str] = str) -> StorageError:
    """Classify a failed read by its causes, since fsspec reports any HTTP failure as FileNotFoundError."""
    chain = list(_causes(error))
    status = next((code for cause in chain if isinstance(code := getattr(cause, "status", None), int)), None)
    retry_after = max(map(_retry_after, chain))
    if status is not None and status >= 400:
        message = f"the server answered HTTP {status}"
        if status in (408, 429) or status >= 500:
            return transient(message, retry_after)
        return StorageError(Reason.MISSING if status in (404, 410) else Reason.UNREACHABLE, message)
    root: BaseException = (
        chain[1] if len(chain) > 1 and isinstance(chain[1], OSError | TimeoutError) else error
    )
    if isinstance(error, FileNotFoundError) and len(chain) > 1 and "aiohttp" in type(chain[1]).__module__:
        root = chain[1]
    if isinstance(root, FileNotFoundError) or getattr(root, "errno", None) in _ABSENT:
        return StorageError(Reason.MISSING, "there is no such file")
    message = scrub(f"reading failed: {getattr(root, 'strerror', None) or str(root) or type(root).__name__}")
    if isinstance(root, PermissionError | ValueError):
        return StorageError(Reason.UNREACHABLE, message)
    return transient(message, retry_after)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _retry_after(cause: BaseException) -> float:
    """The seconds in the Retry-After header of aiohttp's or botocore's error. It may also be a date."""
    text = (getattr(cause, "headers", None) or _aws_reply(cause).get("HTTPHeaders") or {}).get(
        "retry-after", ""
    )
    from email.utils import parsedate_to_datetime

    with contextlib.suppress(ValueError):
        return float(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    return 0.0


def _aws_reply(cause: BaseException) -> dict[str, Any]:
    response = getattr(cause, "response", None)
    return response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}


def _sleep(seconds: float) -> None:
    (cancelled := own_cancellation() or threading.Event()).wait(seconds)
    raise_if_set(cancelled)


@dataclass(frozen=True)
class RetryPolicy:
    retries: int = 4
    timeout: float = 60.0

    def timeout_for(self, tries: int) -> float:
        """The seconds for which that try may stall."""
        return min(_MAX_TIMEOUT, max(self.timeout, 1.0) * tries)

    def retry(self, name: str, call: Callable[[float], T]) -> T:
        """Run ``call``, retrying transient errors. It is passed the seconds it may stall, more on each try."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_transient),
            stop=tenacity.stop_after_attempt(self.retries + 1),
            wait=_wait,
            sleep=_sleep,
            before_sleep=functools.partial(_log_retry, name),
            reraise=True,
        )
        tries = 0

        def attempt() -> T:
            nonlocal tries
            tries += 1
            return call(self.timeout_for(tries))

        try:
            return retrying(attempt)
        except StorageError as error:
            if error.transient:
                raise _exhausted(error, tries, name) from None
            raise

    def wait_after(self, error: StorageError, tries: int, name: str) -> None:
        """For a loop of the caller's own: wait until the next try is due, or raise if there is to be none."""
        if not error.transient:
            raise error
        if tries > self.retries:
            raise _exhausted(error, tries, name) from None
        state = tenacity.RetryCallState(tenacity.Retrying(), None, (), {})
        state.attempt_number = tries
        state.set_exception((type(error), error, None))
        _log_retry(name, state)
        _sleep(_wait(state))


def _exhausted(error: StorageError, tries: int, name: str) -> StorageError:
    return StorageError(error.reason, f"{error.message} (tried {tries} times)", name)


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, StorageError) and error.transient


def _error_in(state: tenacity.RetryCallState) -> StorageError:
    assert state.outcome is not None
    return cast(StorageError, state.outcome.exception())


def _wait(state: tenacity.RetryCallState) -> float:
    return max(_BACKOFF(state), _error_in(state).retry_after) + _JITTER.uniform(0, 0.2)


def _log_retry(name: str, state: tenacity.RetryCallState) -> None:
    emit("info", "storage_retry", source=name, attempt=state.attempt_number, message=_error_in(state).message)
