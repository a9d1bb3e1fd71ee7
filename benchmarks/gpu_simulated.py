"""The real nvdec backend on the stand-in driver. Every figure is simulated.

python tests/standin python benchmarks/gpu_simulated.py [WORD...]

The stand-in copies every picture, and torch converts frames on the CPU, so it uses far more CPU than a GPU would.
Words choose among the parts: damage, reuse, sessions, default and faults.
"""

import itertools
import logging
import os
import random
import signal
import sys
import time
from collections import Counter

import numpy as np

import sureframe

import footage
import standin
from measure import FIXTURES, hardware, laps, ratio, show
from scheduling import OPTIONS, batch, compare, epoch, one_by_one

sys.path.append(str(FIXTURES))
import numbered

DRIVER = standin.Driver()
ON_NVDEC = {"backends": ["nvdec", "pyav"], "trust_gpu": True}


def damage():
    """400 damaged files for each backend, on a driver that reports a status and on one that doesn't."""
    import gpu_damage

    os.environ["STANDIN_DALI"] = "imitation"
    for reports_status, backend in itertools.product((1, 0), ("dali", "nvdec")):
        DRIVER.reset(create_ms=0, reports_status=reports_status)
        print(f"The driver reports {'a' if reports_status else 'no'} status.\n")
        gpu_damage.check_damage(backend, 200, record=lambda row: None)
    del os.environ["STANDIN_DALI"]


def reuse():
    """The files differ in colour tags, range, frame rate and, in H.264, the number of references."""
    rows = []
    for encoder in ("libx264", "libx265", "libvpx-vp9"):
        videos = [
            DRIVER.learn(
                numbered.encode(
                    codec=encoder,
                    frames=20,
                    clip=n,
                    gop=20,
                    size=(180, 320),
                    colorspace=(None, 1, 6)[n % 3],
                    full_range=n % 7 == 1,
                    rate=(25, 30, 60)[n % 5 % 3],
                    params=f"ref={1 + n // 13}" * (encoder == "libx264"),
                )
            )
            for n in range(200)
        ]
        for sessions in (1, 14):
            DRIVER.reset(fps_1080p=100)
            with sureframe.Decoder(gpu_sessions=sessions, **ON_NVDEC) as decoder:
                on_gpu = decoder.sample_batch(videos, 4).backends.count("nvdec")
            rows.append((encoder, sessions, on_gpu, DRIVER.state.decoders_created))
    show(["200 files from", "Sessions", "On nvdec", "Decoders created, with the self-test's"], rows)


def sessions():
    """The engines are slowed down, since on a small machine the stand-in's own use of the CPU would dominate."""
    clips = [DRIVER.learn(footage.clip("h264_256p.mp4"))] * 14
    seven, one = ({"gpu_sessions": count, **ON_NVDEC} for count in (7, 1))
    rows = []
    with sureframe.Decoder(**OPTIONS, **seven) as many, sureframe.Decoder(**OPTIONS, **one) as single:
        calls = {side: lambda side=side: side.sample_batch(clips, 8) for side in (many, single)}
        DRIVER.reset()
        laps(calls, 1)
        for rate in (36, 9):
            DRIVER.reset(fps_1080p=rate)
            times = list(laps(calls, 3).values())
            rates = (1000 * len(clips) / np.median(side) for side in times)
            rows.append((rate, *rates, f"{ratio(times[1], times[0]):.2f}x"))
    show(["An engine's frames/s at 1080p", "7 sessions, samples/s", "1 session", "Ratio"], rows)


def default():
    small, medium, large = (DRIVER.learn(footage.clip(f"h264_{lines}p.mp4")) for lines in (256, 720, 1080))
    tiny = DRIVER.learn(FIXTURES / "videos" / "good" / "h264.mp4")
    mpeg4 = footage.clip("mpeg4_240p.avi")
    mixed = [tiny, small, mpeg4, medium, small, tiny, mpeg4, small] * 2 + [large]
    cases = [
        ("144p, a batch", batch, [tiny] * 64),
        ("240p MPEG-4, a batch", batch, [mpeg4] * 64),
        ("256p, a batch", batch, [small] * 32),
        ("256p, one at a time", one_by_one, [small] * 8),
        ("720p, a batch", batch, [medium] * 6),
        ("144p to 1080p, a batch", batch, mixed),
        ("144p to 1080p, a loader", epoch, mixed),
    ]
    DRIVER.reset()
    rows = (compare(*case, {}, {"backends": ["pyav"]}, warm_up=15, rounds=5) for case in cases)
    show(["Default options", "Samples/s", "CPU alone", "On the GPU", "Ratio"], rows)


def faults():
    """A fault comes before every second batch of 20. A sticky error turns the GPU off, so it comes near the end."""
    encoders, draw = ("libx264", "libx265", "libvpx-vp9", "libsvtav1"), random.Random(0)
    videos = [
        DRIVER.learn(
            numbered.encode(codec=encoders[n % 4], frames=20, clip=n, size=(144 + 36 * (n // 4 % 4), 320))
        )
        for n in range(40)
    ]
    calls = ("cuvidDecodePicture", "cuvidMapVideoFrame64", "cuMemcpy2DAsync_v2", "cuvidCreateDecoder")
    usual = [(call, standin.UNKNOWN) for call in calls]
    rare = [("cuvidCreateDecoder", standin.OUT_OF_MEMORY), ("cuvidDecodePicture", standin.HANG), ("kill", 0)]
    DRIVER.reset(create_ms=10)
    options = {"size": (72, 128), "fit": "stretch", "device": "cuda", "timeout": 3, "gpu_memory": 512 << 20}
    wrong, injected, memory = 0, Counter(), []
    with sureframe.Decoder(**options, **ON_NVDEC) as decoder:
        for step in range(100):
            if step % 2:
                call, code = rare[step // 14 % 3] if step % 14 == 13 else draw.choice(usual)
                call, code = ("cuvidDecodePicture", standin.ILLEGAL_ADDRESS) if step == 99 else (call, code)
                injected[code or call] += 1
                DRIVER.fail(call, code, times=1)
                for worker in DRIVER.workers() if call == "kill" else ():
                    os.kill(worker.pid, signal.SIGKILL)
            ids = draw.choices(range(len(videos)), k=20)
            found = decoder.sample_batch([videos[n] for n in ids], sureframe.Uniform(4))
            for frames, indices, clip in zip(
                found.frames.permute(0, 1, 3, 4, 2), found.indices.tolist(), ids, strict=True
            ):
                wrong += list(map(numbered.read, frames)) != [(index, clip) for index in indices]
            memory.append(DRIVER.own_bytes() + sum(worker.bytes for worker in DRIVER.workers()) >> 20)
            time.sleep(
                2 * ("nvdec" not in found.backends)
            )  # Let a pause end, so that the GPU is what is tested.
        stats, marked = decoder.stats, decoder.quarantine.entries(None)
    print(f"Injected, by code: {dict(injected)}. Passed on: {dict(stats.fallbacks['nvdec'])}.\n")
    peaks = ", ".join(str(part.max()) for part in np.array_split(memory, 4))
    row = stats.samples.total(), stats.samples["nvdec"], wrong, len(marked), peaks
    show(["Samples", "On nvdec", "Wrong", "Files marked", "Peak MiB in each quarter, of 512"], [row])


if __name__ == "__main__":
    os.environ["SVT_LOG"] = "0"
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    print(f"{hardware()}\nSimulated: a stand-in for an H100's driver.\n")
    for part in (damage, reuse, sessions, default, faults):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
