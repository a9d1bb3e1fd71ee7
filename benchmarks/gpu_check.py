"""Proves the GPU path on real hardware, in under ten minutes. It exits with 1 if anything fails.

sh benchmarks/gpu_check.sh [--backends dali,nvdec] [--seconds 4] [--json FILE]

It compares each backend and codec with the CPU, checks frames left on the device and the bound on GPU memory, and
then times the CPU, the GPU and both together, alone and beside a training loop. It also runs on the stand-in driver.
"""

import argparse
import json
import logging
import os
import sys
import threading
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "fixtures"))
os.environ["SVT_LOG"] = "0"

import av
import torch

from sureframe.gpu import driver, torch_cuda

import gpu_timing
from gpu_pixels import STAND_IN, check_pixels, clips, known
from gpu_sessions import check_sessions
from measure import show

LONGEST_RUN = 540
LONGEST_TIMINGS = 240


def describe_machine():
    gpu = driver.properties(0)
    if torch_cuda.device(0) is None:
        return ["torch can't use the GPU"], None
    found = {"gpu": gpu.name, "simulated": STAND_IN is not None, "cpus": len(os.sched_getaffinity(0))}
    found |= {
        "exclusive": gpu.is_exclusive,
        "mps": gpu.is_under_mps,
        "av": av.__version__,
        "torch": str(torch.__version__),
    }
    print(found, end="\n\n")
    return [], found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backends", default="dali,nvdec")
    parser.add_argument("--seconds", type=float, default=3, help="For each timing. 0 skips them.")
    parser.add_argument("--json", type=Path, help="Where to write the results, after each step.")
    options, results = parser.parse_args(), {}
    backends = options.backends.split(",")

    def save():
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))

    def step(name, function, *arguments):
        print(f"## {name}\n")
        results[name] = {"failures": ["it never finished"]}
        save()
        try:
            failures, found = function(*arguments)
        except Exception:
            failures, found = [traceback.format_exc(-3)], None
        results[name] = {"failures": failures, "found": found}
        for failure in failures[:8]:
            print(f"FAILED: {failure.replace('FAILED: ', '')}\n")
        save()
        return not failures

    def finish():
        show(
            ["Check", "Result"],
            ((name, "FAILED" if one["failures"] else "passed") for name, one in results.items()),
        )
        os._exit(any(one["failures"] for one in results.values()))  # A thread may be stuck in the driver.

    threading.Timer(LONGEST_RUN, finish).start()
    if step("The machine", describe_machine):
        sources = {}
        step("Making clips", lambda: ([], sources.update((name, known(source)) for name, source in clips())))
        working = [name for name in backends if step(f"{name} against the CPU", check_pixels, name, sources)]
        for name in backends:
            step(f"{name} in many sessions", check_sessions, name, True)
        if options.seconds:
            step("Speed", gpu_timing.run, working or backends, options.seconds, known, LONGEST_TIMINGS)
        for name in backends:  # These come last, since a crash in this process ends the check.
            step(f"{name} with isolate=False", check_sessions, name, False)
    finish()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("sureframe").addHandler(logging.NullHandler())
    main()
