"""What tests compare with: numbers drawn in the pixels, and a plain sequential decode."""

import contextlib
import functools
import importlib.util
import io
import os
import shutil
import subprocess
import sys
import tarfile
import textwrap
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import numbered

REPO = Path(__file__).parents[2]
VIDEOS = REPO / "fixtures" / "videos"
GOOD, DEGRADED, BROKEN = (VIDEOS / group for group in ("good", "degraded", "broken"))
REAL = REPO.parent / "shared" / "videos"

needs_real_files = pytest.mark.skipif(not REAL.is_dir(), reason="the real videos are not beside the checkout")
needs_dali = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali")), reason="no DALI"
)
needs_no_gpu = pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this machine has a GPU")


def sequential(source, stream=None):
    """Each frame of a decode with no seeking and no skipping."""
    lenient = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    with av.open(io.BytesIO(source) if isinstance(source, bytes) else str(source), **lenient) as container:
        chosen = container.streams.video[0] if stream is None else container.streams[stream]
        chosen.codec_context.thread_count = 1
        for packet in container.demux(chosen):
            with contextlib.suppress(av.FFmpegError):
                yield from packet.decode()


def rgb(frame):
    return frame.to_ndarray(format="rgb24", threads=1)


def shown(frames):
    """The (number, clip id) in each of T x H x W x 3 or T x 3 x H x W frames."""
    frames = np.asarray(frames)
    return [
        numbered.read(frame) for frame in (frames if frames.shape[-1] == 3 else frames.transpose(0, 2, 3, 1))
    ]


def numbers(frames):
    return [number for number, _ in shown(frames)]


def difference(one, other):
    assert tuple(one.shape) == tuple(other.shape)
    return np.abs(np.asarray(one, np.float32) - np.asarray(other, np.float32))


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.read_bytes() if isinstance(data, Path) else data)
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def python(code, *args):
    """A command that runs the code with the test helpers importable."""
    paths = [str(REPO / "tests" / "support"), str(REPO / "fixtures")]
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:0] = {paths}\n{textwrap.dedent(code)}",
        *map(str, args),
    ]


def run(command, expect=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == expect, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def cli(*args, expect=0, **options):
    return run([sys.executable, "-m", "sureframe", *args], expect, **options)


def eventually(condition):
    """Wait for something that another process does. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def class_folders(root, good, bad=()):
    """``good`` clips in two classes, each showing its row as its id. The rows in ``bad`` are web pages."""
    for row in range(good + len(bad)):
        label = int(row >= (good + len(bad)) / 2)
        write(root / ("cat", "dog")[label] / f"{row:03}.mp4", b"<html>" if row in bad else _tiny(row, label))
    return root


@functools.cache
def _tiny(clip, label):
    def picture(number):
        frame = numbered.draw(number, clip, (48, 64))
        frame[24:] = (200, 60, 60) if label else (60, 60, 200)
        return frame

    return numbered.encode(frames=20, size=(48, 64), picture=picture)


def on_loopback(command):
    """The command in a network namespace of its own, for software that would probe other addresses."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("a network namespace can't be made here")
    return [*prefix, *command]


def torchrun(*arguments):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return run(on_loopback([*launch, *arguments]), env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


def with_false_keyframe():
    """MPEG-4 in AVI, with a packet after the first that holds no picture but is listed as a keyframe."""
    sound = numbered.encode("avi", "mpeg4", 20, gop=10)
    with av.open(io.BytesIO(sound)) as source, numbered.Output("avi", None) as target:
        stream = target.container.add_stream_from_template(source.streams.video[0])
        packets = [(bytes(packet), packet.is_keyframe) for packet in source.demux() if packet.size]
        for number, (data, is_key) in enumerate([packets[0], (b"\x7f", True), *packets[1:]]):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, 25), is_key
            packet.pts = packet.dts = number
            target.container.mux(packet)
    return target.data


@functools.cache
def with_empty_sample(at=(1009,)):
    """An MP4 of 3,010 samples, so many that its table is trusted. But those samples hold no picture."""

    def emptied(packet, ordinal):
        if ordinal in at:
            other = av.Packet(b"\0\0\0\x03\x0c\xff\x80")
            other.pts, other.dts, other.time_base = packet.pts, packet.dts, packet.time_base
            return other
        return None

    def picture(number):
        return np.full((16, 16, 3), 4 * (number % 64), np.uint8)

    return numbered.remux(
        numbered.encode(frames=3010, size=(16, 16), bframes=0, picture=picture), "mp4", emptied
    )
