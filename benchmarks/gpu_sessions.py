"""The part of gpu_check.py that runs many sessions at once, and streams of windows, with frames left on the device."""

import logging
import random
import signal

import psutil
import torch

import sureframe
from sureframe.backends.cuda import torch_cuda

import gpu_timing
import numbered
from gpu_pixels import ENCODERS, STAND_IN, known
from measure import show

GPU_MEMORY = 2 << 30
BATCHES = 12
STREAM_FRAMES = 600
"""More than one block holds."""


def mixed_clips(backend):
    """Numbered clips that the backend must take, of several sizes and tags. A clip's id is its place in the list."""
    codecs = ["vp9"] if backend == "dali-cpu" else ["h264", "hevc", "vp9"]
    clips = []
    for number in range(12):
        # DALI takes 1080p in H.264 and VP9, and not in HEVC.
        size = (1080, 1920) if number in (6, 9) else (192 + 16 * (number % 4), 320)
        encoder = ENCODERS[codecs[number % len(codecs)]]
        tag = (None, 1)[number % 2]
        clips.append(
            known(numbered.encode(frames=8, gop=4, clip=number, size=size, colorspace=tag, **encoder))
        )
    return clips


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


def check_sessions(backend, isolate, record):
    """Many sessions at once, with frames left on the device, and the worker killed halfway."""
    videos = mixed_clips(backend)
    for_the_cpu = len(videos)
    videos.append(numbered.encode("avi", "ffv1", 8, clip=for_the_cpu))
    options = {"size": (144, 256), "fit": "stretch", "device": "cuda", "gpu_memory": GPU_MEMORY}
    options |= {"backends": [backend, "pyav"], "isolate": isolate, "trust_gpu": True}
    failures = []
    used = []
    draw = random.Random(0)
    with Warnings() as warnings, sureframe.Decoder(**options) as decoder:
        decoder.sample(videos[0], 1)  # The contexts and libraries are no part of gpu_memory.
        baseline = used_memory()
        first = decoder.sample_batch(videos, 4)
        kept = first.frames.cpu().clone()
        for step in range(BATCHES):
            if step == BATCHES // 2 and isolate:
                for child in psutil.Process().children(recursive=True):
                    child.send_signal(signal.SIGKILL)
            ids = draw.choices(range(len(videos)), k=32)
            with gpu_timing.side_stream(step % 2):
                batch = decoder.sample_batch([videos[n] for n in ids], sureframe.Uniform(4))
                wrong = wrong_rows(batch, ids)
            if wrong:
                failures.append(f"{wrong} samples of batch {step} show the wrong frames")
            used.append(used_memory())
        stats = decoder.stats
        marked = decoder.quarantine.entries(None)
    # The one clip that is for the CPU accounts for every refusal of a codec.
    passed_on = {reason: n for reason, n in stats.fallbacks[backend].items() if reason != "unsupported_codec"}
    faults = {
        f"it passed samples on: {passed_on}": passed_on,
        "it decoded under half of the samples": stats.samples[backend] < stats.samples.total() / 2,
        "files were marked in the ledger": marked,
        "an earlier batch changed": not torch.equal(first.frames.cpu(), kept),
        "the frames are not on the GPU": first.frames.device.type != torch_cuda.device(0).type,
        "GPU memory grew past gpu_memory": max(used) - baseline > GPU_MEMORY,
    }
    failures += [text for text, is_found in faults.items() if is_found]
    through_host = backend == "dali-cpu" or any("frames_pass_through_host" in text for text in warnings)
    row = (backend, isolate, stats.samples[backend], "through the host" if through_host else "on the device")
    row += (baseline >> 20, used[BATCHES // 2 - 1] >> 20, used[-1] >> 20)
    record(row)
    show(["Backend", "isolate", "Samples", "Frames", "MiB at first", "Halfway", "At the end"], [row])
    return failures


def check_windows(backend, record):
    """Sliding windows over several blocks, left on the device, with other samples taken inside the loop."""
    encoder = ENCODERS["vp9" if backend == "dali-cpu" else "h264"]
    video = known(numbered.encode(frames=STREAM_FRAMES, gop=60, size=(192, 320), **encoder))
    options = {"size": (144, 256), "fit": "stretch", "device": "cuda", "gpu_memory": GPU_MEMORY}
    options |= {"backends": [backend, "pyav"], "trust_gpu": True}
    length = 8
    step = 3
    starts = []
    wrong = 0
    on_backend = 0
    with sureframe.Decoder(**options) as decoder:
        for number, batch in enumerate(decoder.windows(video, length, step, batch_size=16)):
            wrong += wrong_rows(batch, [0] * len(batch))
            on_backend += batch.backends.count(backend)
            starts += batch.indices[:, 0].tolist()
            wrong += wrong_rows(decoder.sample_batch([video], [number]), [0])
    faults = {
        f"{wrong} windows or samples show the wrong frames": wrong,
        "windows are missing or repeated": starts != list(range(0, STREAM_FRAMES - length + 1, step)),
        "it passed windows on": on_backend < len(starts),
        "the frames are not on the GPU": batch.frames.device.type != torch_cuda.device(0).type,
    }
    row = (backend, len(starts), on_backend)
    record(row)
    show(["Backend", "Windows", "Decoded by it"], [row])
    return [text for text, is_found in faults.items() if is_found]


class Warnings(logging.Handler):
    def __enter__(self):
        self.texts = []
        logging.getLogger("sureframe").addHandler(self)
        return self.texts

    def __exit__(self, *_):
        logging.getLogger("sureframe").removeHandler(self)

    def emit(self, record):
        self.texts.append(record.getMessage())
