"""Runs the exactness tests on each GPU backend that is present, then times them beside the CPU.

python benchmarks/gpu_check.py [BACKEND...]
"""

import json
import logging
import subprocess
import sys

import sureframe

import footage
from measure import FIXTURES, show

TESTS = [
    "tests/test_exactness.py",
    "tests/test_pictures.py",
    "tests/test_time.py",
    "tests/test_real_files.py",
]
DOCTOR = [sys.executable, "-m", "sureframe", "doctor", "--backends"]


def check(backend):
    """The tests pass when a sample falls back, so what the backend really took is counted too."""
    states = json.loads(subprocess.check_output([*DOCTOR, backend, "--json"]))["backends"][backend]
    codecs = [codec for codec, state in states.items() if state["ok"]]
    if not codecs:
        return backend, f"none: {states['h264']['message']}", "-", "-", "not run"
    pytest = [sys.executable, "-m", "pytest", "-q", "--first-backend", backend, *TESTS]
    passed = subprocess.run(pytest, cwd=FIXTURES.parent).returncode == 0
    with sureframe.Decoder(backends=(backend, "pyav"), size=(64, 64)) as decoder:
        decoder.sample_batch(sorted((FIXTURES / "videos" / "good").iterdir()), 8)
        stats = decoder.stats
    passed_on = ", ".join(f"{reason} {count}" for reason, count in stats.fallbacks[backend].items())
    faulty = (
        any(state.get("reason") == "mismatch" for state in states.values())
        or stats.fallbacks[backend]["mismatch"]
    )
    return (
        backend,
        " ".join(codecs),
        stats.samples[backend],
        passed_on,
        "passed" if passed and not faulty else "FAILED",
    )


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    rows = [check(backend) for backend in sys.argv[1:] or ("dali", "nvdec")]
    show(["Backend", "Codecs", "Fixtures decoded", "Passed on", "Exactness"], rows)
    present = [row[0] for row in rows if row[-1] != "not run"]
    if not present:
        sys.exit("No GPU backend works here, so nothing was checked.")
    subprocess.run([*DOCTOR, ",".join([*present, "pyav"]), *map(footage.clip, footage.CLIPS)], check=True)
    sys.exit(any(row[-1] == "FAILED" for row in rows))
