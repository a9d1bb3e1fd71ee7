"""What one zeroed sector adds to the time for 8 frames of a 10-minute MP4.

python benchmarks/local_damage.py

The sector lies among the packets that one of the frames needs. Each frame but the first has its turn.
"""

import time
from pathlib import Path

import av
import numpy as np

import sureframe

import footage
from measure import SCRATCH, quiet, show, unseen

FRAMES = 8
SECTOR = 4096


def damaged_copies(path, frames):
    """For each frame, a copy with zeros halfway between its keyframe's packet and its own."""
    data = path.read_bytes()
    with av.open(path) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
    shown = sorted(packets, key=lambda packet: packet.pts)
    copy = Path(SCRATCH.name, "damaged.mp4")
    for frame in frames:
        keyframe = next(packet for packet in shown[frame::-1] if packet.is_keyframe)
        at = (keyframe.pos + shown[frame].pos + shown[frame].size) // 2 // SECTOR * SECTOR
        copy.write_bytes(data[:at] + bytes(SECTOR) + data[at + SECTOR :])
        yield copy


def first_and_later(decoder, path, clock):
    """The milliseconds of the read that indexes the file and of the next one, and the clip."""
    name = unseen(path)
    times = []
    for _ in range(2):
        started = clock()
        clip = decoder.sample(name, FRAMES)
        times.append(1000 * (clock() - started))
    return times, clip


def main(clock=time.perf_counter, **options):
    quiet()
    path = footage.looped(600)
    intact = []
    damaged = []
    with sureframe.Decoder(index_cache=SCRATCH.name, backends="pyav", **options) as decoder:
        whole = decoder.sample(path, FRAMES)
        for copy in damaged_copies(path, whole.indices[1:].tolist()):
            intact.append(first_and_later(decoder, path, clock)[0])
            times, clip = first_and_later(decoder, copy, clock)
            damaged.append(times)
            assert clip.mask.sum() == FRAMES - 1
            assert (clip.frames[clip.mask] == whole.frames[clip.mask]).all()
    ratios = np.median(np.divide(damaged, intact), axis=0)
    columns = zip(np.median(intact, axis=0), np.median(damaged, axis=0), ratios, strict=True)
    rows = [
        [name, plain, zeroed, f"{ratio:.2f}x"]
        for name, (plain, zeroed, ratio) in zip(("First read", "Later reads"), columns, strict=True)
    ]
    show(["8 frames of a 10-minute MP4", "Intact, ms", "One zeroed sector, ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
