"""Files a second at each depth beside ffprobe and ffmpeg, or with --many how a scan grows with the number of files.

python benchmarks/scanning.py [--many]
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
from measure import CPUS, FIXTURES, race, show

FILES = 100
PROGRAMS = Path(__file__).parent.parent / ".venv-ffmpeg" / "bin"
"""`make figures` puts conda-forge's FFmpeg here."""
LOOPS = {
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
        command += ["--index-cache", f"{results}/cache"]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = status
        assert status == 0
        return time.perf_counter() - started, usage.ru_maxrss / 1024


def loop(paths, template):
    def one(path):
        program, *arguments = (path if word == "{}" else word for word in template.split())
        subprocess.run([PROGRAMS / program, *arguments], check=True, stdout=subprocess.DEVNULL)

    with ThreadPoolExecutor(len(CPUS)) as pool:
        return race({0: lambda: list(pool.map(one, paths))}, 1)[0] / 1000


def depths(folder):
    files = links(folder, footage.clip("h264_256p.mp4"), FILES)
    for depth in ("index", "sample", "full"):
        yield f"`scan --depth {depth}`", FILES / scan(files, depth)[0]
    paths = list(files.rglob("*.mp4"))
    for name, template in LOOPS.items():
        yield name, len(paths) / loop(paths, template)


def growth(folder):
    tiny = FIXTURES / "videos" / "good" / "vp9_two_frames.webm"
    for count in (10_000, 100_000):
        yield f"{count:,}", *scan(links(folder / str(count), tiny, count), "index")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        if "--many" in sys.argv:
            show(["Tiny files, `--depth index`", "Seconds", "Peak MB"], growth(Path(temporary)))
        else:
            show([f"{FILES} files of 10 s, 256p H.264", "Files a second"], depths(Path(temporary)))
