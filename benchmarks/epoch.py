"""One epoch over 240 clips: VideoLoader beside a DataLoader on torchcodec and on decord, on all cores.

python benchmarks/epoch.py
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from measure import CPUS, SCRATCH, hardware, megabytes, show

CLIPS, FRAMES, BATCH = 240, 8, 8
LOADERS = ("sureframe", "torchcodec", "decord")


def build(folder):
    import footage

    def h264(name, height, frames):
        return footage.clip(f"epoch_{name}_{height}p.mp4", (name, "libx264", height, frames, None))

    only_h264 = [h264("bikes", 256, 250), h264("bigbuckbunny", 256, 250), h264("bigbuckbunny", 360, 150)]
    others = [footage.clip(name) for name in ("vp9_360p.webm", "mpeg4_240p.avi")]
    for name, kinds in {
        "H.264": only_h264,
        "mixed": only_h264 + others,
        "H.264, a tenth bad": only_h264,
    }.items():
        (folder / name).mkdir()
        for row in range(CLIPS):
            kind = kinds[row % len(kinds)]
            path = shutil.copy(kind, folder / name / f"{row}{kind.suffix}")
            if "bad" in name and row % 10 == 0:
                os.truncate(path, 5000)


def peer_clip(name, path):
    import torch
    from torchvision.transforms.v2 import functional

    def spread(length):
        return torch.linspace(0, length - 1, FRAMES).long().tolist()

    if name == "decord":
        import decord

        reader = decord.VideoReader(path, num_threads=1)
        frames = torch.from_numpy(reader.get_batch(spread(len(reader))).asnumpy()).permute(0, 3, 1, 2)
    else:
        from torchcodec.decoders import VideoDecoder

        decoder = VideoDecoder(path, num_ffmpeg_threads=1)
        frames = decoder.get_frames_at(spread(len(decoder))).data
    return functional.center_crop(functional.resize(frames, 256), 224)


def run_epoch(name, folder):
    """In a process of its own, so that its memory is its own. Workers' start-up is timed; imports are not."""
    import torch

    paths = sorted(map(str, Path(folder).iterdir()))
    if name == "sureframe":
        import sureframe

        options = {"size": 256, "crop": 224, "index_cache": SCRATCH.name, "quarantine": f"{folder}.ledger"}
        loader = sureframe.VideoLoader(
            sureframe.VideoDataset(paths, FRAMES, **options), BATCH, True, max_failures=1
        )
    else:
        peer_clip(name, paths[0])

        def collate(batch):
            return torch.stack([peer_clip(name, path) for path in batch])

        loader = torch.utils.data.DataLoader(paths, BATCH, True, num_workers=len(CPUS), collate_fn=collate)
    print(flush=True)
    started = time.perf_counter()
    assert sum(map(len, loader)) == CLIPS
    print(json.dumps(time.perf_counter() - started), flush=True)


def measured(name, folder):
    """Seconds, and the peak of all its processes' proportional memory."""
    with subprocess.Popen(
        [sys.executable, __file__, name, folder], stdout=-1, stderr=subprocess.DEVNULL
    ) as child:
        child.stdout.readline()
        process, peak = psutil.Process(child.pid), 0
        while child.poll() is None:
            peak = max(peak, megabytes([process, *process.children(recursive=True)]))
            time.sleep(1)
        return json.loads(child.stdout.read()), peak


def main():
    import sureframe

    print(
        f"{hardware()}\n{CLIPS} clips, {FRAMES} frames at 224x224, batches of {BATCH}, cold index, best of 2.\n"
    )
    with tempfile.TemporaryDirectory() as temporary:
        build(folder := Path(temporary))
        sureframe.scan(folder / "H.264, a tenth bad", folder / "H.264, a tenth bad.ledger", depth="index")
        cases = [(name, "H.264") for name in LOADERS] + [("sureframe", "H.264, a tenth bad")]
        cases += [(name, "mixed") for name in LOADERS]
        rounds = [[measured(name, folder / dataset) for name, dataset in cases] for _ in range(2)]
    best = [min(runs) for runs in zip(*rounds, strict=True)]
    rows = [
        (dataset, name, CLIPS / seconds, peak)
        for (name, dataset), (seconds, peak) in zip(cases, best, strict=True)
    ]
    show(["Clips", "Loader", "Clips/s", "Peak MB"], rows)


if __name__ == "__main__":
    run_epoch(*sys.argv[1:]) if sys.argv[1:] else main()
