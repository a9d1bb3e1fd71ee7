"""Files a second at each depth beside ffprobe and ffmpeg, and how a scan grows with the number of files.

python benchmarks/scanning.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import footage
from measure import CPUS, FIXTURES, hardware, race, show

LOOPS = {
    "`ffprobe`, headers only": "ffprobe -v error -show_streams {}",
    "`ffprobe -count_packets`": "ffprobe -v error -count_packets -show_streams {}",
    "`ffmpeg -f null`": "ffmpeg -nostdin -v error -threads 1 -i {} -f null -",
}


def links(folder, source, count):
    for number in range(count):
        group = folder / str(number // 1000)
        if not number % 1000:  # A file may have only so many links.
            group.mkdir(parents=True)
            original = shutil.copy(source, group / "original")
        os.link(original, group / f"{number}{source.suffix}")
    return folder


def scan(folder, depth):
    """The whole command's seconds, and its largest process's peak megabytes."""
    with tempfile.TemporaryDirectory() as results:
        command = [
            sys.executable,
            "-m",
            "sureframe",
            "scan",
            folder,
            "--depth",
            depth,
            "--quarantine",
            results,
        ]
        started = time.perf_counter()
        child = subprocess.Popen([*command, "--index-cache", f"{results}/cache"], stdout=-3, stderr=-3)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = status
        assert status == 0
        return time.perf_counter() - started, usage.ru_maxrss / 1024


def loop(paths, template):
    def one(path):
        subprocess.run([path if word == "{}" else word for word in template.split()], check=True, stdout=-3)

    with ThreadPoolExecutor(len(CPUS)) as pool:
        return race({0: lambda: list(pool.map(one, paths))}, 1)[0] / 1000


if __name__ == "__main__":
    print(f"{hardware()}\n")
    with tempfile.TemporaryDirectory() as temporary:
        real = links(Path(temporary, "real"), footage.clip("h264_256p.mp4"), 200)
        rows = [
            (f"`scan --depth {depth}`", 200 / scan(real, depth)[0]) for depth in ("index", "sample", "full")
        ]
        paths = list(real.rglob("*.mp4"))[:60]
        rows += [(name, len(paths) / loop(paths, template)) for name, template in LOOPS.items()]
        show(["200 files of 10 s, 256p H.264, on all cores", "Files/s"], rows)
        tiny = FIXTURES / "videos" / "good" / "vp9_two_frames.webm"
        rows = [
            (f"{n:,}", *scan(links(Path(temporary, str(n)), tiny, n), "index")) for n in (10_000, 100_000)
        ]
        show(["Tiny files, `--depth index`", "Seconds", "Peak MB"], rows)
