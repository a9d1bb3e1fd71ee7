"""The part of gpu_check.py that asks whether what the CPU masks is masked on the GPU too."""

import sureframe

import damaging
from gpu_pixels import known
from measure import show

ENCODERS = {"h264": "libx264", "hevc": "libx265"}


def check_damage(backend, files, record):
    """That many damaged files of each codec, under default options. A GPU that gets no such file passes too."""
    failures, rows = [], []
    with (
        sureframe.Decoder(backends=[backend, "pyav"], index_cache=False) as gpu,
        sureframe.Decoder(backends=["pyav"], index_cache=False) as cpu,
    ):
        for codec, encoder in ENCODERS.items():
            intact = known(damaging.noisy(encoder))
            before = refusal(gpu, intact)
            tried = masked = masked_and_tried = passed = 0
            for copy in damaging.damaged_copies(intact, files):
                seconds = gpu.stats.seconds.get(backend)
                masked_frames, passed_frames = damaging.compare(gpu, cpu, copy)
                is_tried = gpu.stats.seconds.get(backend) != seconds
                tried += is_tried
                masked += masked_frames > 0
                masked_and_tried += is_tried and masked_frames > 0
                passed += passed_frames > 0
            after = refusal(gpu, intact)
            if passed:
                failures.append(f"{passed} damaged {codec} files gave frames that the CPU masks")
            if before and before.reason != "may_miss_damage":
                failures.append(f"an intact {codec} clip was passed on: {before.message}")
            elif after and not before:
                failures.append(
                    f"damaged {codec} files turned it off, so the rest showed nothing: {after.message}"
                )
            takes = f"no: {before.message}" if before else "yes"
            rows.append((backend, codec, takes, files, tried, masked, masked_and_tried, passed))
            record(rows[-1])
    header = ["Backend", "Codec", "Takes unscanned files", "Damaged", "Reach the GPU", "The CPU masks"]
    show([*header, "Of those, reach the GPU", "The GPU passes"], rows)
    return failures


def refusal(decoder, video):
    return next(iter(decoder.sample(video, 8).attempts), None)
