"""Files a second at each depth beside ffprobe and ffmpeg, and how a scan grows with the number of files.

python benchmarks/scanning.py
python benchmarks/scanning.py --against OTHER/src    # The default depth, beside another version of the source.
"""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np

import footage
from measure import CPUS, FIXTURES, hardware, race, ratio, show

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


def cpu_seconds(folder, source):
    """Of the whole command and its workers, with a cold index."""
    with tempfile.TemporaryDirectory() as results:
        command = [sys.executable, "-m", "sureframe", "scan", folder, "--quarantine", results]
        before = sum(os.times()[2:4])
        subprocess.run(
            [*command, "--index-cache", f"{results}/cache"],
            env={**os.environ, "PYTHONPATH": str(source)},
            check=True,
            capture_output=True,
        )
        return sum(os.times()[2:4]) - before


def against(other, temporary, rounds=5):
    """Copies are the worst case, since each must be hashed in full. The two versions take turns."""
    tiny, long = FIXTURES / "videos" / "good" / "h264.mp4", footage.looped(3600)
    distinct = Path(temporary, "distinct")
    distinct.mkdir()
    with av.open(long) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        for number in range(12):  # They differ in length.
            with av.open(distinct / f"{number}.mp4", "w") as output:
                stream = output.add_stream_from_template(container.streams.video[0])
                for packet in packets[: 15_000 + 50 * number]:
                    copy = av.Packet(bytes(packet))
                    copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
                    copy.stream, copy.time_base, copy.is_keyframe = (
                        stream,
                        packet.time_base,
                        packet.is_keyframe,
                    )
                    output.mux(copy)
    cases = {
        "600 copies, 1.6 s of 144p": links(Path(temporary, "tiny"), tiny, 600),
        "60 copies, 10 s of 256p": links(Path(temporary, "real"), footage.clip("h264_256p.mp4"), 60),
        "8 copies, 12 s of 720p": links(Path(temporary, "large"), footage.clip("h264_720p.mp4"), 8),
        "12 different videos, 10 min of 256p": distinct,
        "12 copies, 10 min of 256p": links(Path(temporary, "long"), distinct / "0.mp4", 12),
    }
    rows, sources = [], [Path(temporary, "other"), Path(temporary, "this")]
    for original, source in zip((other, Path(__file__).parent.parent / "src"), sources, strict=True):
        compileall.compile_dir(shutil.copytree(original, source), quiet=1)  # As an installed package is.
    for name, folder in cases.items():
        then, now = np.transpose([[cpu_seconds(folder, source) for source in sources] for _ in range(rounds)])
        rows.append((name, np.median(then), np.median(now), f"{ratio(now, then):.2f}"))
    show(["`scan`", "CPU seconds, other", "CPU seconds, this", "Ratio"], rows)


if __name__ == "__main__":
    print(f"{hardware()}\n")
    if sys.argv[1:2] == ["--against"]:
        with tempfile.TemporaryDirectory() as temporary:
            against(sys.argv[2], temporary)
        sys.exit()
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
