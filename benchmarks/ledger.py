"""The ledger at scale, and the memory that indexing a long video takes. It needs 1 GB of scratch space.

python benchmarks/ledger.py [ledger | writers | video]...
"""

import functools
import io
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil

import sureframe

from measure import hardware, show

OPEN_AND_LOOK_UP = """
import sys, time
started = time.perf_counter()
import sureframe
assert sys.argv[2] in sureframe.Quarantine(sys.argv[1])
print(time.perf_counter() - started, open("/proc/self/status").read())
"""


def peak_megabytes(status):
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6


def name_of(number):
    return f"/data/class_{number % 400}/clip_{number}.mp4"


@functools.cache
def model():
    """A real verdict's line, so that the ledger has a real one's size."""
    with (
        tempfile.TemporaryDirectory() as temporary,
        sureframe.Decoder(quarantine=temporary, isolate=False) as decoder,
    ):
        Path(temporary, "page.mp4").write_bytes(b"<html>")
        decoder.sample_batch([Path(temporary, "page.mp4")], 1)
        return json.loads(next(Path(temporary).glob("*.jsonl")).read_text())


def append(path, numbers):
    """Add many lines at once, which is quicker than recording each."""
    with open(path, "a") as file:
        file.writelines(
            json.dumps(model() | {"source": name_of(n)}, separators=(",", ":")) + "\n" for n in numbers
        )
    os.utime(path.parent)


def write_ledger(folder, entries, files):
    folder.mkdir()
    for writer in range(files):
        append(folder / f"ledger-{writer}-0.jsonl", range(writer, entries, files))


def opening(folder):
    command = [sys.executable, "-c", OPEN_AND_LOOK_UP, folder, name_of(777_777)]
    seconds, _, status = subprocess.check_output(command, text=True).partition(" ")
    return float(seconds), peak_megabytes(status)


def microseconds(call, rounds=20_000):
    started = time.process_time()
    for _ in range(rounds):
        call()
    return (time.process_time() - started) / rounds * 1e6


def ledger(scratch):
    for files in (8, 10_000):
        write_ledger(folder := scratch / f"million-{files}", 1_000_000, files)
        case = f"A process opens 1,000,000 entries in {files:,} files, and looks one up"
        yield f"{case}: the first", "{:.1f} s, {:.0f} MB".format(*opening(folder))
        yield (
            f"{case}: later ones",
            "{:.2f} s, {:.0f} MB".format(*np.median([opening(folder) for _ in range(5)], 0)),
        )
        if files == 10_000:
            append(folder / "ledger-0-0.jsonl", range(1_000_000, 1_009_900))
            worst = np.median([opening(folder) for _ in range(5)], 0)
            yield "The same, just before the snapshot is due again", "{:.2f} s, {:.0f} MB".format(*worst)
            latest = sureframe.Quarantine(folder).latest
            latest("")
            miss, hit = (microseconds(functools.partial(latest, name_of(number))) for number in (-1, 7))
            yield "A lookup in it, without and with an entry", f"{miss:.1f} µs and {hit:.0f} µs"
        for path in folder.glob("*.jsonl"):
            path.unlink()


def writers(scratch):
    write_ledger(folder := scratch / "writers", 10_000, 10_000)
    reader = sureframe.Quarantine(folder)
    reader.latest("")
    # Releasing a source that has no verdict looks at every file, as a reader does every 5 s.
    look = microseconds(functools.partial(reader.release, name_of(-1)), rounds=20)
    yield "A reader looks at 10,000 files", f"{look / 1000:.0f} ms"


def write_ten_hours(path, codec, fps):
    """Two seconds of 32x32 pictures, repeated. Memory depends on the number of frames, and hardly on their size."""
    with av.open(short := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream(codec, fps, width=32, height=32, pix_fmt="yuv420p")
        for number in range(2 * fps):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), number, np.uint8))))
        container.mux(stream.encode())
    with av.open(io.BytesIO(short.getvalue())) as source, av.open(path, "w") as container:
        stream = container.add_stream_from_template(source.streams[0], opaque=True)
        packets = [
            (bytes(packet), packet.pts, packet.is_keyframe) for packet in source.demux() if packet.size
        ]
        for start in range(0, 36_000_000, 2000):
            for number, (data, pts, is_keyframe) in enumerate(packets):
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 1000), is_keyframe
                packet.pts, packet.dts = start + pts, start + (number - 4) * 1000 // fps
                container.mux(packet)


def video(scratch):
    for codec, fps, how in (
        ("libx264", 30, "H.264"),
        ("libx264", 60, "H.264"),
        ("ffv1", 30, "FFV1, which is counted,"),
    ):
        write_ten_hours(path := scratch / "long.mkv", codec, fps)
        with sureframe.Decoder(workers=1, backends="pyav", index_cache=scratch / "index") as decoder:
            assert decoder.probe(path).num_frames == 36_000 * fps
            _template, worker = psutil.Process().children(recursive=True)
            peak = peak_megabytes(Path(f"/proc/{worker.pid}/status").read_text())
            result = f"{peak:.0f} MB, {sum(worker.cpu_times()[:2]):.0f} s"
        yield f"A worker indexes a 10-hour MKV of {how} at {fps} fps", result


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    cases = {case.__name__: case for case in (ledger, writers, video)}
    print(f"{hardware()}\n")
    with tempfile.TemporaryDirectory() as temporary:
        show(
            ["Case", "Result"],
            (row for name in sys.argv[1:] or cases for row in cases[name](Path(temporary))),
        )
