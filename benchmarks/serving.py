"""Uploads through ``asample``: a crowd with bad and cancelled ones among it, and how soon a worker is free again.

python benchmarks/serving.py [UPLOADS]
"""

import asyncio
import contextlib
import random
import sys
import time
from collections import Counter

import numpy as np
import psutil
import torch

import sureframe

import footage
from measure import FIXTURES, megabytes, quiet, show

sys.path.append(str(FIXTURES))
import numbered

AT_ONCE = 32
FRAMES = 40
TRIES = 20
KINDS = [
    ("mp4", "libx264"),
    ("mp4", "libx265"),
    ("mov", "mpeg4"),
    ("webm", "libvpx-vp9"),
    ("avi", "mpeg4"),
    ("mpegts", "libx264"),
]


def family():
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


async def footprint():
    await asyncio.sleep(0.3)  # The last worker that was replaced is still ending.
    processes = family()
    return megabytes(processes, "rss"), sum(process.num_fds() for process in processes), len(processes)


def unseen(video, number):
    """The same MP4 with other bytes, so that nothing that was learned of an earlier upload applies."""
    if video[4:8] != b"ftyp":
        return video
    return video + (16).to_bytes(4) + b"free" + number.to_bytes(8)


async def start_decoding(decoder, slow, deadline=None):
    """A task for seconds of work, once a worker has taken it."""
    loop = asyncio.get_running_loop()
    reached = asyncio.Event()

    def every_frame(info):
        loop.call_soon_threadsafe(reached.set)
        return info.num_frames

    task = asyncio.ensure_future(decoder.with_options(size=32).asample(slow, every_frame, deadline=deadline))
    await reached.wait()
    return task


async def cancelled(decoder, slow, rng):
    """Half are cancelled while they decode, and the others wherever they happen to be."""
    if rng.random() < 0.5:
        task = await start_decoding(decoder, slow)
    else:
        task = asyncio.ensure_future(decoder.with_options(size=32).asample(slow, 300))
    await asyncio.sleep(rng.uniform(0, 0.03))
    task.cancel()
    await asyncio.wait([task])
    return "cancelled" if task.cancelled() else "wrong"


async def bad(decoder, videos, rng):
    upload = rng.choice(
        [b"<html>%d" % rng.getrandbits(64), rng.randbytes(5000), videos[0][: rng.randrange(50, 900)]]
    )
    try:
        await decoder.asample(upload, 4, deadline=60)
    except sureframe.VideoError:
        return "refused"
    return "wrong"


async def good(decoder, videos, rng):
    kind = rng.randrange(len(videos))
    frames = rng.sample(range(FRAMES), 4)
    side = rng.choice([72, 96, 128])
    upload = unseen(videos[kind], rng.getrandbits(64))
    clip = await decoder.with_options(size=side, layout="THWC").asample(upload, frames, deadline=60)
    shown = [numbered.read(picture) for picture in clip.frames.numpy()]
    is_right = shown == [(frame, kind) for frame in frames] and clip.frames.shape[1] == side
    return "right" if is_right and clip.mask.all() else "wrong"


async def crowd(uploads, videos, slow):
    outcomes = Counter()

    async def client(numbers):
        for number in numbers:
            rng = random.Random(number)
            if number % 10 == 0:
                outcome = await bad(decoder, videos, rng)
            elif number % 10 == 5:
                outcome = await cancelled(decoder, slow, rng)
            else:
                outcome = await good(decoder, videos, rng)
            outcomes[outcome] += 1

    with sureframe.Decoder(index_cache=False) as decoder:
        footprints = []
        for part in (range(uploads // 4), range(uploads // 4, uploads)):
            numbers = iter(part)
            await asyncio.gather(*(client(numbers) for _ in range(AT_ONCE)))
            # Workers that were replaced start their sessions with their next request.
            await asyncio.gather(*(good(decoder, videos, random.Random(seed)) for seed in range(AT_ONCE)))
            footprints.append(await footprint())
        blamed = [entry for entry in decoder.quarantine.entries(None) if entry.size == len(slow)]
    early, late = footprints
    counts = ", ".join(str(outcomes[name]) for name in ("right", "refused", "cancelled", "wrong"))
    return [
        (f"Of {uploads:,} uploads, {AT_ONCE} at a time: right, refused as bad, cancelled, wrong", counts),
        ("Cancelled uploads that were blamed", len(blamed)),
        (
            "Resident memory of all processes after a quarter of them, and at the end, MB",
            f"{early[0]:.0f}, {late[0]:.0f}",
        ),
        ("Open descriptors, likewise", f"{early[1]}, {late[1]}"),
        ("Processes, likewise", f"{early[2]}, {late[2]}"),
    ]


async def handing_over(video, slow, deadline):
    """With one worker, the milliseconds from giving up a decode until the request behind it has been answered."""
    times = []
    with sureframe.Decoder(workers=1, index_cache=False) as decoder:
        await decoder.asample(video, 1)
        for _ in range(TRIES):
            started = time.perf_counter()
            task = await start_decoding(decoder, slow, deadline)
            behind = asyncio.ensure_future(decoder.asample(video, 1))
            if deadline is None:
                await asyncio.sleep(0.05)
                given_up = time.perf_counter()
                task.cancel()
            else:
                given_up = started + deadline
            await behind
            times.append(1000 * (time.perf_counter() - given_up))
            with contextlib.suppress(asyncio.CancelledError, sureframe.SureframeError):
                await task
                raise AssertionError("the decode ended by itself")
    return f"{np.median(times):.0f}, {max(times):.0f}"


async def main(uploads=2000):
    videos = [numbered.encode(*kind, FRAMES, clip=number) for number, kind in enumerate(KINDS)]
    slow = footage.clip("h264_720p.mp4").read_bytes()
    rows = await crowd(int(uploads), videos, slow)
    after_cancel = await handing_over(videos[0], slow, None)
    after_deadline = await handing_over(videos[0], slow, 0.3)
    rows.append(
        ("From a cancellation to the next request's answer, on one worker: median and most, ms", after_cancel)
    )
    rows.append(("The same from a deadline", after_deadline))
    show(["Serving", "Result"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    quiet()
    asyncio.run(main(*sys.argv[1:]))
