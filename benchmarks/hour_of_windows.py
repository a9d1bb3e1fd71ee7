"""Memory along an hour of video with sound. Its pictures are tiny, so that whatever else grows would show.

python benchmarks/hour_of_windows.py
"""

from pathlib import Path

import audio
import psutil
import torch

import sureframe

from measure import SCRATCH, megabytes, quiet, show

MINUTES = (2, 30, 59)
CASES = {
    "`windows(16, 8)`": {"length": 16, "step": 8},
    "`windows(8, 8, fps=2)`": {"length": 8, "step": 8, "fps": 2},
}


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds():
    return sum(sum(process.cpu_times()[:2]) for process in family())


def along(path, arguments):
    memory = {}
    started = cpu_seconds()
    with sureframe.Decoder(size=64, audio=16000, index_cache=SCRATCH.name) as decoder:
        for clip in decoder.windows(path, **arguments):
            minute = int(clip.timestamps[0]) // 60
            if minute in MINUTES and minute not in memory:
                memory[minute] = megabytes(family(), "rss")
        return *memory.values(), cpu_seconds() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    quiet()
    video = Path(SCRATCH.name, "hour.mp4")
    audio.write(video, "mp4", "aac", 3600, fps=25)
    header = ["An hour at 25 fps, with sound", *(f"MB at minute {one}" for one in MINUTES), "CPU seconds"]
    show(header, ((name, *along(video, arguments)) for name, arguments in CASES.items()))
