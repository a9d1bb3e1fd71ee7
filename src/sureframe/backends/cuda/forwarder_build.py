"""Compiles forwarder.c. The install runs this file by its path, so it imports nothing of sureframe's."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("forwarder.c")
LIBRARY = SOURCE.with_name("libforwarder.so")


def build(library: Path = LIBRARY) -> str | None:
    """Write the library. Returns why that failed, or None."""
    if sys.platform != "linux":
        return "NVDEC is used only on Linux"
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # A worker may have the old library mapped, so it is replaced and never rewritten.
    draft = library.with_name(f"draft-{os.getpid()}-{library.name}")
    flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libnvcuvid.so.1"]
    try:
        done = subprocess.run(
            [*compiler, *flags, "-o", draft, SOURCE, "-ldl"], capture_output=True, text=True
        )
    except OSError as error:
        return f"the C compiler can't be run: {error}"
    if done.returncode:
        return f"the C compiler failed: {done.stderr.strip()}"
    draft.replace(library)
    return None


if __name__ == "__main__":
    sys.exit(build())
