"""Proves the GPU path on real hardware, in under ten minutes. It exits with 1 if anything fails.

sh benchmarks/gpu_check.sh [--backends dali,nvdec] [--seconds 4] [--json FILE]

It compares each backend and codec with the CPU, checks frames left on the device and the bound on GPU memory, and
then times the CPU, the GPU and both together, alone and beside a training loop. It also runs on the stand-in driver.
"""

import argparse
import json
import logging
import os
import random
import signal
import sys
import threading
import traceback
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "fixtures"))
os.environ["SVT_LOG"] = "0"

import av
import psutil
import torch

import sureframe
from sureframe.backends import testclip
from sureframe.gpu import driver, torch_cuda

import gpu_timing
import numbered
from measure import FIXTURES, show

LONGEST_RUN = 540
# A backend that passes a video on for one of these reasons is working as documented. Any other is a failure.
LIMITS = {
    "untrusted_timestamps",
    "size_change",
    *(f"unsupported_{what}" for what in ("codec", "format", "size", "color")),
}
# Levels of 255, for the worst frame. The clips' hard colour edges show the difference between chroma filters.
MEAN_LIMIT = 3.5
ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9", "av1": "libsvtav1", "mpeg4": "mpeg4"}
GPU_MEMORY = 1 << 30
STAND_IN = None
if "STANDIN_FOLDER" in os.environ:
    import standin

    STAND_IN = standin.Driver()


def known(source):
    """The stand-in driver must be shown each video's pictures beforehand."""
    if STAND_IN is not None:
        info = sureframe.probe(source, isolate=False)
        if (
            info.numbering != "count"
            and "420" in info.pixel_format
            and info.codec != "mjpeg"
            and info.width % 2 == 0
        ):
            STAND_IN.learn(source)
    return source


def clips():
    """Each clip, with its name."""
    for name, traits in testclip.clips_by_format().items():
        for kind, one in zip(("plain", "hardest"), traits, strict=True):
            yield f"{name}, the {kind} test clip", testclip.encoded(one)
    for codec, encoder in ENCODERS.items():
        # DALI 2.4 can take the decoder of the first of these sizes for the second.
        for size in ((368, 640), (360, 640), (224, 224), (1080, 1920))[
            : 4 if codec in ("h264", "hevc") else 3
        ]:
            tag = None if codec == "mpeg4" else 1
            yield (
                f"{codec} {size[1]}x{size[0]}",
                numbered.encode("mp4", encoder, 20, size=size, colorspace=tag),
            )
    for path in sorted((FIXTURES / "videos" / "good").iterdir()):
        yield path.name, path


def worst_difference(found, expected):
    return float((found.cpu().float() - expected.float()).abs().flatten(1).mean(1).max())


def compare(decoders, source):
    """What became of one clip: "ok" with its difference, a reason for passing it on, or a failure."""
    worst = 0.0
    for (gpu, cpu), has_every_frame in zip(decoders, (True, False), strict=True):
        count = cpu.probe(source).num_frames
        request = list(range(count)) if has_every_frame else [count - 1, 0, count // 2, 0]
        clip, expected = gpu.sample(source, request), cpu.sample(source, request)
        if clip.attempts:
            reason, message = clip.attempts[0].reason, clip.attempts[0].message
            return (str(reason) if reason in LIMITS else f"FAILED: {reason}: {message}"), 0.0
        worst = max(worst, worst_difference(clip.frames, expected.frames))
        if has_every_frame and list(map(numbered.read, clip.frames)) != list(
            map(numbered.read, expected.frames)
        ):
            return "FAILED: the frames show other numbers than the CPU's", worst
    return ("ok" if worst <= MEAN_LIMIT else f"FAILED: a frame differs by {worst:.1f} levels"), worst


def check_pixels(backend, sources):
    shapes = ({"layout": "THWC"}, {"size": 160, "crop": 144})
    decoders = [
        [sureframe.Decoder(backends=names, **shape) for names in ([backend, "pyav"], ["pyav"])]
        for shape in shapes
    ]
    by_codec, failures = {}, []
    for name, source in sources.items():
        outcome, worst = compare(decoders, source)
        by_codec.setdefault(decoders[0][1].probe(source).codec, []).append((outcome.partition(":")[0], worst))
        failures += [f"{name}: {outcome}"] * outcome.startswith("FAILED")
    for decoder in (*decoders[0], *decoders[1]):
        decoder.close()
    rows = [
        (
            backend,
            codec,
            ", ".join(f"{n} {word}" for word, n in Counter(w for w, _ in found).items()),
            max(d for _, d in found),
        )
        for codec, found in by_codec.items()
    ]
    show(["Backend", "Codec", "Clips", "Worst mean difference"], rows)
    if not any(word == "ok" for found in by_codec.values() for word, _ in found):
        failures.append("it decoded nothing")
    return failures, rows


def mixed_clips(backend):
    """Small numbered clips of several sizes and tags. A clip's id is its place in the list."""
    encoders = ["libvpx-vp9"] if backend == "dali-cpu" else ["libx264", "libx265", "libvpx-vp9"]
    return [
        known(
            numbered.encode(
                "mp4",
                encoders[n % len(encoders)],
                20,
                clip=n,
                size=(192 + 16 * (n % 4), 320),
                colorspace=(None, 1)[n % 2],
            )
        )
        for n in range(12)
    ]


def wrong_rows(batch, ids):
    frames = batch.frames.cpu().permute(0, 1, 3, 4, 2).numpy()
    expected = [
        [(index, clip) for index in row] for row, clip in zip(batch.indices.tolist(), ids, strict=True)
    ]
    return sum(list(map(numbered.read, row)) != want for row, want in zip(frames, expected, strict=True))


def used_memory():
    if STAND_IN is not None:
        return STAND_IN.own_bytes() + sum(worker.bytes for worker in STAND_IN.workers())
    free, total = torch.cuda.mem_get_info()
    return total - free


def check_sessions(backend, isolate):
    """Many sessions at once, with frames left on the device, and the worker killed halfway."""
    videos, failures, used, draw = mixed_clips(backend), [], [], random.Random(0)
    videos.append(numbered.encode("avi", "ffv1", 20, clip=len(videos)))  # Only the CPU decodes this one.
    options = {
        "size": (144, 256),
        "fit": "stretch",
        "device": "cuda",
        "gpu_memory": GPU_MEMORY,
        "isolate": isolate,
    }
    with Warnings() as warnings, sureframe.Decoder(backends=[backend, "pyav"], **options) as decoder:
        first = decoder.sample_batch(videos, 4)
        kept, baseline = first.frames.cpu().clone(), used_memory()
        for step in range(12):
            if step == 6 and isolate:
                for child in psutil.Process().children():
                    child.send_signal(signal.SIGKILL)
            ids = draw.choices(range(len(videos)), k=32)
            with gpu_timing.side_stream(step % 2):
                wrong = wrong_rows(decoder.sample_batch([videos[n] for n in ids], sureframe.Uniform(4)), ids)
            failures += [f"{wrong} samples of batch {step} show the wrong frames"] * bool(wrong)
            used.append(used_memory())
        stats, marked = decoder.stats, decoder.quarantine.entries(None)
    errors = {reason: n for reason, n in stats.fallbacks[backend].items() if reason not in LIMITS}
    failures += [f"it failed with {errors}"] * bool(errors) + ["it decoded nothing"] * (
        not stats.samples[backend]
    )
    failures += ["files were marked in the ledger"] * bool(marked)
    failures += ["an earlier batch changed"] * (not torch.equal(first.frames.cpu(), kept))
    failures += ["the frames are not on the GPU"] * (first.frames.device.type != torch_cuda.device(0).type)
    failures += ["GPU memory grew past gpu_memory"] * (max(used) - baseline > GPU_MEMORY)
    through_host = any("frames_pass_through_host" in text for text in warnings)
    row = (backend, isolate, stats.samples[backend], "through the host" if through_host else "on the device")
    row += (baseline >> 20, used[5] >> 20, used[-1] >> 20)
    show(["Backend", "isolate", "Samples", "Frames", "MiB at first", "Halfway", "At the end"], [row])
    return failures, row


class Warnings(logging.Handler):
    def __enter__(self):
        self.texts = []
        logging.getLogger("sureframe").addHandler(self)
        return self.texts

    def __exit__(self, *_):
        logging.getLogger("sureframe").removeHandler(self)

    def emit(self, record):
        self.texts.append(record.getMessage())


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
    parser.add_argument("--seconds", type=float, default=4, help="For each timing. 0 skips them.")
    parser.add_argument("--json", type=Path, help="Where to write the results, after each step.")
    options, results = parser.parse_args(), {}
    backends = options.backends.split(",")

    def step(name, function, *arguments):
        print(f"## {name}\n")
        results[name] = {"failures": ["it never finished"]}
        try:
            failures, found = function(*arguments)
        except Exception:
            failures, found = [traceback.format_exc(-3)], None
        results[name] = {"failures": failures, "found": found}
        for failure in failures[:8]:
            print(f"FAILED: {failure.replace('FAILED: ', '')}\n")
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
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
            step("Speed", gpu_timing.run, working or backends, options.seconds, known)
        for name in backends:  # These come last, since a crash in this process ends the check.
            step(f"{name} with isolate=False", check_sessions, name, False)
    finish()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("sureframe").addHandler(logging.NullHandler())
    main()
