"""The part of gpu_check.py that runs many sessions at once, with frames left on the device."""

import logging
import random
import signal

import psutil
import torch

import sureframe
from sureframe.gpu import torch_cuda

import gpu_timing
import numbered
from gpu_pixels import LIMITS, STAND_IN, known
from measure import show

GPU_MEMORY = 1 << 30


def mixed_clips(backend):
    """Numbered clips of several sizes and tags, two of them 1080p. A clip's id is its place in the list."""
    encoders = ["libvpx-vp9"] if backend == "dali-cpu" else ["libx264", "libx265", "libvpx-vp9"]
    return [
        known(
            numbered.encode(
                "mp4",
                encoders[n % len(encoders)],
                20,
                clip=n,
                size=(1080, 1920) if n in (6, 9) else (192 + 16 * (n % 4), 320),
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
        decoder.sample(videos[0], 1)  # The contexts and libraries are no part of gpu_memory.
        baseline, first = used_memory(), decoder.sample_batch(videos, 4)
        kept = first.frames.cpu().clone()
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
    faults = {
        f"it failed with {errors}": errors,
        "it decoded under a quarter of the samples": stats.samples[backend] < stats.samples.total() / 4,
        "files were marked in the ledger": marked,
        "an earlier batch changed": not torch.equal(first.frames.cpu(), kept),
        "the frames are not on the GPU": first.frames.device.type != torch_cuda.device(0).type,
        "GPU memory grew past gpu_memory": max(used) - baseline > GPU_MEMORY,
    }
    failures += [text for text, is_found in faults.items() if is_found]
    through_host = backend == "dali-cpu" or any("frames_pass_through_host" in text for text in warnings)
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
