"""The CPU time that each sample costs the caller, and a loader's speed beside a training step of pure Python.

python benchmarks/caller.py
"""

import itertools
import tempfile
import time

# This comes first, since it chooses the FFmpeg that torchcodec loads.
from peers import torchcodec  # isort: skip

import numpy as np
import torch
from torch.utils.data import DataLoader

import sureframe

import footage
from measure import CPUS, SCRATCH, quiet, show, unseen

FRAMES = 16
BATCH = 8
SAMPLES = 96
ROUNDS = 3
STEP_SECONDS = 0.02
PICTURE = {"size": 256, "crop": 224, "index_cache": SCRATCH.name}
NORMALISED = {"dtype": torch.float32, "mean": (0.45, 0.45, 0.45), "std": (0.225, 0.225, 0.225)}


def ucf_like(count):
    clips = [
        footage.clip(f"ucf_{name}.avi", (name, "mpeg4", (240, 320), 180, 12))
        for name in ("bikes", "bigbuckbunny")
    ]
    return [str(unseen(clip)) for clip in itertools.islice(itertools.cycle(clips), count)]


def milliseconds_each(run):
    """This process's CPU time, in all of its threads, for each sample that ``run`` counts. The first run warms up."""
    run()
    times = []
    for _ in range(ROUNDS):
        started = time.process_time()
        count = run()
        times.append(1000 * (time.process_time() - started) / count)
    return f"{np.median(times):.3f}"


def epoch(**options):
    with sureframe.VideoDataset(ucf_like(SAMPLES), FRAMES, **PICTURE, **options) as dataset:
        loader = sureframe.VideoLoader(dataset, BATCH, shuffle=True, seed=0)
        return milliseconds_each(lambda: sum(map(len, loader)))


def cache_hits():
    with tempfile.TemporaryDirectory(dir=SCRATCH.name) as folder:
        return epoch(frame_cache=folder)


def small_reads():
    """As in small_reads.py: two neighbouring frames of 96x96 from 4 files, in batches of 32."""
    clip = footage.clip("robot_96.mp4", ("bikes", "libx264", (96, 96), 3000, 2))
    paths = [str(unseen(clip)) for _ in range(4)] * 8
    starts = np.random.default_rng(0).integers(2999, size=(30, len(paths)))
    samplers = [[[at, at + 1] for at in row] for row in starts.tolist()]
    with sureframe.Decoder(index_cache=SCRATCH.name) as decoder:
        return milliseconds_each(lambda: sum(len(decoder.sample_batch(paths, row)) for row in samplers))


def python_step():
    """It holds the GIL, and needs the same CPU time however often it is interrupted."""
    end = time.thread_time() + STEP_SECONDS
    while time.thread_time() < end:
        sum(range(200))


def with_torchcodec(paths):
    def read(path):
        decoder = torchcodec.decoders.VideoDecoder(path, num_ffmpeg_threads=1)
        return decoder.get_frames_at(np.linspace(0, len(decoder) - 1, FRAMES, dtype=int).tolist()).data

    return torch.stack([read(path) for path in paths])


def beside_a_step():
    """Samples a second for each loader. They take turns, since the machine's speed drifts."""
    paths = ucf_like(2 * SAMPLES)
    with sureframe.VideoDataset(paths, FRAMES, size=(240, 320), index_cache=SCRATCH.name) as dataset:
        loaders = {
            "sureframe": sureframe.VideoLoader(dataset, BATCH),
            "DataLoader with torchcodec": DataLoader(
                paths, BATCH, collate_fn=with_torchcodec, num_workers=len(CPUS), persistent_workers=True
            ),
        }
        # Other frames would be other work: a keyframe takes one packet, and the frame before it a whole GOP.
        ours = dataset.decoder.sample(paths[0], FRAMES).frames
        differences = (ours.float() - with_torchcodec(paths[:1])[0]).abs()
        assert differences.mean(dim=(1, 2, 3)).max() < 1.5
        rates = {name: [] for name in loaders}
        for _ in range(ROUNDS + 1):
            for name, loader in loaders.items():
                started = time.perf_counter()
                for _ in loader:
                    python_step()
                rates[name].append(len(paths) / (time.perf_counter() - started))
    return [(name, np.median(found[1:])) for name, found in rates.items()]


CASES = {
    "A loader's epoch, 16 x 224 x 224 as uint8": epoch,
    "The same as normalised float32": lambda: epoch(**NORMALISED),
    "A frame cache hit, in a loader": cache_hits,
    "A small read, in batches of 32": small_reads,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    quiet()
    show(["One sample", "The caller's CPU time, ms"], ((name, case()) for name, case in CASES.items()))
    show(
        [f"Beside a step of {1000 * STEP_SECONDS:.0f} ms of pure Python", "Samples a second"], beside_a_step()
    )
