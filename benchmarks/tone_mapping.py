"""Tone mapping: its CPU time against ``hdr="keep"``, and its pictures against FFmpeg's.

python benchmarks/tone_mapping.py [HDR_VIDEO ...]

With no videos, it makes a PQ and an HLG clip from the benchmarks' footage. It needs an ffmpeg with zscale.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import sureframe

import footage
from measure import SCRATCH, hardware, ratio, show

REFERENCE = (
    "zscale=t=linear:npl=100,format=gbrpf32le,zscale=p=bt709,tonemap=hable:desat=0,"
    "zscale=t=bt709:m=bt709:r=tv,format=yuv420p"
)
CASES = {
    "Full size": {},
    "256": {"size": 256},
    "256, float32": {"size": 256, "dtype": torch.float32},
    "Full size, float32": {"dtype": torch.float32},
}
ROUNDS = 9


def made_clips():
    for transfer in ("smpte2084", "arib-std-b67"):
        path = footage.FOLDER / f"hdr_{transfer}.mp4"
        if not path.exists():
            to_hdr = f"zscale=tin=bt709:pin=bt709:min=bt709:t={transfer}:p=bt2020:m=bt2020nc:npl=400"
            source = ["-i", footage.clip("h264_1080p.mp4"), "-t", "2", "-vf", f"{to_hdr},format=yuv420p10le"]
            encoder = ["-c:v", "libx265", "-preset", "ultrafast", "-x265-params", "log-level=none"]
            subprocess.run(["ffmpeg", "-loglevel", "error", *source, *encoder, path], check=True)
        yield path


def cpu_seconds():
    """Of this process and its workers. The kernel's clock for a process is finer than psutil's ticks."""
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        total += time.clock_gettime(~child.pid << 3 | 2)  # As clock_getcpuclockid makes it.
    return total


def cost(path, sampler, options):
    """Tone mapping's CPU time, as a multiple of keeping's."""
    options = {"workers": 1, "backends": ["pyav"], "index_cache": SCRATCH.name, **options}
    with sureframe.Decoder(**options) as mapping, sureframe.Decoder(hdr="keep", **options) as keeping:
        times = {mapping: [], keeping: []}
        for _ in range(1 + ROUNDS):
            for decoder, spent in times.items():
                before = cpu_seconds()
                decoder.sample(path, sampler)
                spent.append(cpu_seconds() - before)
    return f"{ratio(times[mapping][1:], times[keeping][1:]):.2f}x"


def costs(paths):
    for path in paths:
        count = sureframe.probe(path).num_frames
        samplers = {f"Each of {min(count, 16)}": list(range(min(count, 16)))}
        if count > 16:
            samplers[f"8 of {count}"] = 8
        for name, sampler in samplers.items():
            yield path.name, name, *(cost(path, sampler, options) for options in CASES.values())


def pictures(paths):
    for path in paths:
        ours = sureframe.sample(path, [0], layout="THWC").frames[0].numpy()
        command = ["ffmpeg", "-loglevel", "error", "-i", path, "-vf", REFERENCE, "-frames:v", "1"]
        raw = subprocess.run(
            [*command, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"], check=True, capture_output=True
        )
        theirs = np.frombuffer(raw.stdout, np.uint8).reshape(ours.shape)
        blown = (f"{(frame.max(2) >= 250).mean():.2%}" for frame in (ours, theirs))
        gap = ours.astype(float) - theirs
        yield path.name, *blown, gap.mean(), np.abs(gap).mean()


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(hardware(), "\n")
    clips = [Path(name) for name in sys.argv[1:]] or list(made_clips())
    show(["Clip", "At 250 or more", "FFmpeg's", "Mean over FFmpeg's", "Mean difference"], pictures(clips))
    show(["Clip", "Frames", *CASES], costs(clips))
