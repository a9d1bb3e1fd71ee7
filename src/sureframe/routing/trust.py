"""The rule for which files a GPU may take: what the CPU would mask, a GPU must mask too."""

from __future__ import annotations

from sureframe.backends import damage_test
from sureframe.backends.cuda import decode_errors
from sureframe.backends.spec import BackendSpec
from sureframe.errors import Reason
from sureframe.media.index.frame_index import FrameIndex
from sureframe.options.settings import Settings
from sureframe.routing.breaker import Attempt, CircuitBreaker


def must_notice_damage(settings: Settings, backend: BackendSpec, index: FrameIndex) -> bool:
    """Whether the backend may take this file only once it has passed the damage test."""
    return backend.uses_cuda and not settings.trust_gpu and not index.audited


def why_untrusted(
    settings: Settings, breaker: CircuitBreaker, backend: BackendSpec, index: FrameIndex
) -> Attempt | None:
    """None if the backend may take this file, or has a damage test still to try."""
    if not must_notice_damage(settings, backend, index):
        return None
    codec = index.info.codec
    if codec not in damage_test.CODECS:
        return Attempt(backend.name, Reason.MAY_MISS_DAMAGE, f"NVDEC reports no errors in {codec}")
    if not settings.isolate:
        message = "NVDEC's decode errors are seen only in a worker, and isolate is False"
        return Attempt(backend.name, Reason.MAY_MISS_DAMAGE, message)
    if not decode_errors.is_built():
        breaker.missed_damage(backend, codec, decode_errors.NOT_BUILT)
    return breaker.why_misses_damage(backend, codec)
