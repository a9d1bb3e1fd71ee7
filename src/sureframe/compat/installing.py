"""Makes ``import decord`` and ``import torchcodec`` give the stand-ins."""

from __future__ import annotations

import importlib
import importlib.metadata
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from sureframe import arguments
from sureframe.options.keywords import ProbeOptions, takes
from sureframe.options.settings import make_settings

LIBRARIES = ("decord", "torchcodec")

options_for: dict[str, ProbeOptions] = {}
"""For each library that has been installed, the options of its readers."""


@takes(ProbeOptions)
def install(*libraries: str, **options: Unpack[ProbeOptions]) -> None:
    """Make ``import decord`` and ``import torchcodec`` give sureframe's stand-ins, whether or not those are installed.

    It holds for this process, and for those that ``multiprocessing`` starts from it, such as DataLoader workers. Call
    it before the real library is imported. Afterwards it warns, since code that has imported the real one keeps it.

    Args:
        *libraries: ``"decord"``, ``"torchcodec"`` or both. With none, it is both.
        **options: ``Decoder``'s options for limits, workers, storage and the ledger, for each video that is opened from
            now on. ``quarantine`` names the ledger in which bad files and damage are recorded.

    Raises:
        ValueError: A library or an option's value is not allowed.
        TypeError: An option concerns frames or the stream, which each library's own arguments choose.

    Example:
        >>> sureframe.compat.install("decord")  # doctest: +SKIP
        >>> import decord  # doctest: +SKIP
        >>> decord.VideoReader("video.mp4").get_batch([0, 20]).shape  # doctest: +SKIP
        (2, 144, 256, 3)
    """
    for library in libraries:
        arguments.one_of("library", library, LIBRARIES)
    if "stream" in options:
        raise TypeError("install() doesn't take stream=: give stream_index to torchcodec's VideoDecoder")
    settings = make_settings(**options)
    if settings.quarantine is not None:
        options["quarantine"] = settings.quarantine  # It has the absolute path.
    for library in libraries or LIBRARIES:
        if _is_real(library):
            warnings.warn(
                f"the real {library} was imported before sureframe.compat.install(), and code that has imported it "
                f"goes on using it: call install() before anything imports {library}",
                RuntimeWarning,
                stacklevel=3,
            )
        _install(library, options)


def _is_real(library: str) -> bool:
    return getattr(sys.modules.get(library), "__name__", None) == library


def _install(library: str, options: ProbeOptions) -> None:
    stand_in = importlib.import_module(f"{__package__}.{library}")
    for name in _modules_of(library):
        del sys.modules[name]
    for name in _modules_of(stand_in.__name__):
        sys.modules[name.removeprefix(f"{__package__}.")] = sys.modules[name]
    options_for[library] = options
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    # Each new Process copies this dict, and a spawned child unpickles it before the process's target and arguments.
    inherited = vars(multiprocessing.current_process()).get("_config", {})
    inherited[f"sureframe.compat.{library}"] = _InstallWhenUnpickled(library, options)


def _modules_of(package: str) -> list[str]:
    return [name for name in list(sys.modules) if name == package or name.startswith(f"{package}.")]


@dataclass(frozen=True)
class _InstallWhenUnpickled:
    library: str
    options: ProbeOptions

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_in_child, (self.library, self.options)


def _install_in_child(library: str, options: ProbeOptions) -> _InstallWhenUnpickled:
    install(library, **options)
    return _InstallWhenUnpickled(library, options)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, library: str) -> None:
        self._library = library

    def read_text(self, filename: str) -> str | None:
        if filename != "METADATA":
            return None
        version = sys.modules[f"{__package__}.{self._library}"].__version__
        return f"Metadata-Version: 2.1\nName: {self._library}\nVersion: {version}\n"

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _VersionFinder(importlib.metadata.DistributionFinder):
    """Gives ``importlib.metadata`` a stand-in's version, by which other libraries decide what to ask of it."""

    def find_spec(self, *_: object, **__: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        name = getattr(context, "name", None)
        if name in options_for and not _is_real(name):
            yield _Distribution(name)


_FINDER = _VersionFinder()
