"""From what the caller lists in ``backends=`` to backend objects."""

from __future__ import annotations

import pickle
import pkgutil
from collections.abc import Callable, Iterable

from sureframe.backends.dali import Dali
from sureframe.backends.nvdec import Nvdec
from sureframe.backends.protocol import Backend
from sureframe.backends.pyav import PyAV

DEFAULT = ("dali", "nvdec", "pyav")
_BUILT_IN: dict[str, Callable[[], Backend]] = {
    "dali": lambda: Dali(on_gpu=True),
    "dali-cpu": lambda: Dali(on_gpu=False),
    "nvdec": Nvdec,
    "pyav": PyAV,
}


def backends(listed: object, *, isolate: bool) -> tuple[Backend, ...]:
    items = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    found = tuple(_backend(item, isolate) for item in items)
    if not found or len({backend.name for backend in found}) < len(found):
        raise ValueError(f"backends={listed!r} is not allowed: list at least one, and each only once")
    return found


def _backend(item: object, isolate: bool) -> Backend:
    if isinstance(item, str) and item in _BUILT_IN:
        return _BUILT_IN[item]()
    try:
        found = pkgutil.resolve_name(item) if isinstance(item, str) and ":" in item else item
    except (ImportError, AttributeError) as error:
        raise ValueError(f"backend {item!r} can't be imported: {error}") from error
    found = found() if isinstance(found, type) else found
    if not isinstance(found, Backend):
        raise ValueError(
            f"backend {item!r} is not allowed: choose from {', '.join(map(repr, _BUILT_IN))}, "
            "or give an object of the Backend protocol"
        )
    if isolate:
        try:
            pickle.dumps(found)
            importable = type(found).__module__ != "__main__"
        except (pickle.PicklingError, AttributeError, TypeError):
            importable = False
        if not importable:
            raise ValueError(
                f"backend {found.name!r} can't reach a worker: define it at the top level of a module "
                "other than the main script, or set isolate=False"
            )
    return found
