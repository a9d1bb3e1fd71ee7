"""Runs each benchmark that docs/performance.md names, and puts its tables in the page.

python benchmarks/figures.py [NAME ...]

With names, only those benchmarks are run. The published page comes from one run of them all.
"""

import re
import subprocess
import sys
import time
from pathlib import Path

from measure import hardware

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "performance.md"
BLOCK = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)


def output_of(name):
    if name == "hardware":
        return f"{hardware()}."
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, FOLDER / f"{name}.py"], stdout=subprocess.PIPE, text=True, check=True
    )
    print(f"{name}, in {time.perf_counter() - started:.0f} s:\n{done.stdout}", flush=True)
    return done.stdout.strip()


def main(*wanted):
    for name in BLOCK.findall(PAGE.read_text()):
        if wanted and name not in wanted:
            continue
        block = f"<!-- {name} -->\n{output_of(name)}\n\n<!-- end -->"
        # The page is written after each benchmark, so that a later failure loses nothing.
        page = PAGE.read_text()
        old = next(found[0] for found in BLOCK.finditer(page) if found[1] == name)
        PAGE.write_text(page.replace(old, block))


if __name__ == "__main__":
    main(*sys.argv[1:])
