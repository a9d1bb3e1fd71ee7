"""Turns what the caller lists in ``backends=`` into backend specs."""

from __future__ import annotations

import contextlib
import pickle
import pkgutil
from collections.abc import Iterable

from sureframe.backends.dali import Dali
from sureframe.backends.nvdec import Nvdec
from sureframe.backends.protocol import Backend
from sureframe.backends.pyav import PyAV, PyAVSpec
from sureframe.backends.spec import BackendSpec
from sureframe.backends.user import UserBackend

DEFAULT = ("dali", "nvdec", "pyav")
ON_GPU = ("dali", "nvdec")
_BUILT_IN = {spec.name: spec for spec in (Dali("dali"), Dali("dali-cpu"), Nvdec(), PyAVSpec())}


def resolve_backends(listed: object, *, isolate: bool, asks_for_gpu: bool = False) -> tuple[BackendSpec, ...]:
    """None lists the default backends. ``asks_for_gpu`` says that the caller set an option about the GPU."""
    if listed is None:
        is_optional = not asks_for_gpu
        return Dali("dali", is_optional), Nvdec(is_optional), PyAVSpec()
    if isinstance(listed, Iterable) and not isinstance(listed, str):
        items = list(listed)
    else:
        items = [listed]
    found = tuple(_backend(item, isolate) for item in items)
    if not found or len({backend.name for backend in found}) < len(found):
        raise ValueError(f"backends={listed!r} is not allowed: list at least one, and each only once")
    return found


def _backend(item: object, isolate: bool) -> BackendSpec:
    if isinstance(item, str) and item in _BUILT_IN:
        return _BUILT_IN[item]
    try:
        if isinstance(item, str) and ":" in item:
            found = pkgutil.resolve_name(item)
        else:
            found = item
    except (ImportError, AttributeError) as error:
        raise ValueError(f"backend {item!r} can't be imported: {error}") from error
    if isinstance(found, type):
        found = found()
    if not isinstance(found, Backend):
        raise ValueError(
            f"backend {item!r} is not allowed: choose from {', '.join(map(repr, _BUILT_IN))}, "
            "or give an object of the Backend protocol"
        )
    if type(found) is PyAV and not vars(found):
        return PyAVSpec()
    if isolate:
        return UserBackend(found, _pickled(found))
    return UserBackend(found, None)


def _pickled(backend: Backend) -> bytes:
    with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
        if type(backend).__module__ != "__main__":
            return pickle.dumps(backend)
    raise ValueError(
        f"backend {backend.name!r} can't reach a worker: define it at the top level of a module "
        "other than the main script, or set isolate=False"
    )
