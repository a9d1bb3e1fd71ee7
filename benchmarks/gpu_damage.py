"""The part of gpu_check.py that asks whether what the CPU masks is masked on the GPU too."""

import sureframe

import damaging
from gpu_pixels import known
from measure import show

ENCODERS = {"h264": "libx264", "hevc": "libx265"}


def check_damage(backend, files, record):
    """That many damaged files of each codec, under default options. A GPU that gets no such file passes too."""
    failures, rows = [], []
    with sureframe.Decoder(backends=[backend, "pyav"]) as gpu, sureframe.Decoder(backends=["pyav"]) as cpu:
        for codec, encoder in ENCODERS.items():
            intact = known(damaging.noisy(encoder))
            attempts = gpu.sample(intact, 8).attempts
            takes = f"no: {attempts[0].message}" if attempts else "yes"
            if attempts and attempts[0].reason != "may_miss_damage":
                failures.append(f"an intact {codec} clip was passed on: {attempts[0].message}")
            found = [damaging.compare(gpu, cpu, copy) for copy in damaging.damaged_copies(intact, files)]
            masked = sum(count > 0 for count, _, _ in found)
            passed = sum(count > 0 for _, count, _ in found)
            if passed:
                failures.append(f"{passed} damaged {codec} files gave frames that the CPU masks")
            rows.append((backend, codec, takes, files, masked, passed))
            record(rows[-1])
    header = ["Backend", "Codec", "Takes unscanned files", "Damaged", "The CPU masks", "The GPU passes"]
    show(header, rows)
    return failures
