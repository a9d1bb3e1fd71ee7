"""Deadlines and retries for storage."""

from __future__ import annotations

import contextlib
import errno
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from sureframe.errors import Reason, SourceChanged, StorageError
from sureframe.events import emit
from sureframe.threads import own_cancellation, raise_if_set

T = TypeVar("T")

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP)
_MAX_TIMEOUT = 30.0
_LONGEST_RETRY_AFTER = 300.0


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

    def _timeout_for(self, tries: int) -> float:
        return min(_MAX_TIMEOUT, max(self.timeout, 1.0) * tries)

    def retry(self, name: str, call: Callable[[float], T]) -> T:
        """Run ``call``, retrying transient errors. It is passed the seconds it may stall, more on each try."""
        tries, first_error = 1, None
        try:  # Nearly every call ends here, without the cost of setting up retries.
            return call(self._timeout_for(1))
        except StorageError as error:
            if not error.transient:
                raise
            first_error = error
        import tenacity

        def attempt() -> T:
            nonlocal tries, first_error
            if first_error is not None:
                replayed, first_error = first_error, None
                raise replayed
            tries += 1
            return call(self._timeout_for(tries))

        def log(state: tenacity.RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            emit("info", "storage_retry", source=name, attempt=tries, message=getattr(error, "message", ""))

        def asked_for(state: tenacity.RetryCallState) -> float:
            return getattr(state.outcome and state.outcome.exception(), "retry_after", 0.0)

        backoff = tenacity.wait_exponential(multiplier=0.1, max=5)
        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(lambda e: isinstance(e, StorageError) and e.transient),
                stop=tenacity.stop_after_attempt(self.retries + 1),
                wait=lambda state: (
                    max(backoff(state), asked_for(state)) + tenacity.wait_random(0, 0.2)(state)
                ),
                sleep=_sleep,
                before_sleep=log,
                reraise=True,
            )(attempt)
        except StorageError as error:
            if error.transient:
                raise StorageError(error.reason, f"{error.message} (tried {tries} times)", name) from None
            raise
