"""Proves the GPU path on real hardware, in under ten minutes. It exits with 1 if anything fails.

sh benchmarks/gpu_check.sh [--backends dali,nvdec] [--seconds 3] [--json FILE]

It says whether the driver's decoder loads. It then compares each backend with the CPU, on intact clips and on
damaged ones, and checks frames left on the device. Only then does it time the CPU, the GPU and both together.
Each result is written to the JSON file as it comes. It also runs on the stand-in driver.
"""

import argparse
import ctypes
import json
import logging
import os
import sys
import threading
import time
import traceback
from pathlib import Path

LONGEST_RUN = 540
SHARE_FOR_TIMINGS = 0.45


class Results:
    """Runs the steps, and keeps the file up to date. So a crash or a hang loses nothing that was found before it."""

    def __init__(self, path):
        self._path = path
        self._steps = {}
        path.parent.mkdir(parents=True, exist_ok=True)

    def step(self, name, function, *arguments):
        """The function is also given a way to record a finding. It returns its failures."""
        print(f"## {name}\n")
        step = self._steps[name] = {"failures": ["it never finished"], "found": []}
        self._save()

        def record(finding):
            step["found"].append(finding)
            self._save()

        started = time.monotonic()
        try:
            step["failures"] = function(*arguments, record)
        except Exception:
            step["failures"] = [traceback.format_exc(-3)]
        step["seconds"] = round(time.monotonic() - started)
        self._save()
        for failure in step["failures"][:8]:
            print(f"FAILED: {failure}\n")
        return not step["failures"]

    def finish(self):
        for name, step in self._steps.items():
            print(f"{'FAILED' if step['failures'] else 'passed'}: {name}")
        print(f"\nThe results are in {self._path}.")
        os._exit(
            any(step["failures"] for step in self._steps.values())
        )  # A thread may be stuck in the driver.

    def _save(self):
        self._path.write_text(json.dumps(self._steps, indent=1))


def load_libraries(record):
    """This needs nothing but Python, so it speaks even where the rest can't be imported."""
    failures = []
    for name in ("libnvcuvid.so.1", "libcuda.so.1"):
        try:
            ctypes.CDLL(name)
        except OSError as error:
            failures.append(f"{name} doesn't load: {error}")
        else:
            print(f"{name} loads.\n")
            record(name)
    return failures


def describe_machine(record):
    import av
    import torch

    from sureframe.backends.cuda import decode_errors, driver, torch_cuda

    gpu = driver.properties(0)
    if torch_cuda.device(0) is None:
        return ["torch can't use the GPU"]
    version = Path("/sys/module/nvidia/version")
    found = {
        "gpu": gpu.name,
        "driver": version.read_text().strip() if version.exists() else None,
        "simulated": "STANDIN_FOLDER" in os.environ,
        "cpus": len(os.sched_getaffinity(0)),
        "exclusive": gpu.is_exclusive,
        "mps": gpu.is_under_mps,
        "forwarder": decode_errors.is_built(),
        "av": av.__version__,
        "torch": str(torch.__version__),
    }
    print(found, end="\n\n")
    record(found)
    return []


def check_backends(results, options):
    import gpu_damage
    import gpu_pixels
    import gpu_sessions
    import gpu_timing

    backends = options.backends.split(",")
    clips = {}
    results.step("Making clips", gpu_pixels.make_clips, clips)
    for name in backends:
        results.step(f"{name} against the CPU", gpu_pixels.check_pixels, name, clips)
    for name in backends:
        results.step(f"{name} on damaged files", gpu_damage.check_damage, name, options.damaged)
    for name in backends:
        results.step(f"{name} in many sessions", gpu_sessions.check_sessions, name, True)
    for name in backends:
        results.step(f"{name} in sliding windows", gpu_sessions.check_windows, name)
    if options.seconds:
        results.step("Speed", gpu_timing.run, backends, options.seconds, options.limit * SHARE_FOR_TIMINGS)
    for name in backends:  # These come last, since a crash in this process ends the check.
        results.step(f"{name} with isolate=False", gpu_sessions.check_sessions, name, False)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backends", default="dali,nvdec")
    parser.add_argument("--damaged", type=int, default=200, help="Damaged files of each codec.")
    parser.add_argument("--seconds", type=float, default=3, help="For each timing. 0 skips them.")
    parser.add_argument("--limit", type=float, default=LONGEST_RUN, help="Seconds for the whole check.")
    parser.add_argument("--json", type=Path, default=Path("out/gpu-check.json"), help="Where results go.")
    options = parser.parse_args()
    results = Results(options.json)
    timer = threading.Timer(options.limit, results.finish)
    timer.daemon = True
    timer.start()
    if results.step("The driver's libraries", load_libraries) and results.step(
        "The machine", describe_machine
    ):
        check_backends(results, options)
    results.finish()


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parent.parent / "fixtures"))
    os.environ["SVT_LOG"] = "0"
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("sureframe").addHandler(logging.NullHandler())
    main()
