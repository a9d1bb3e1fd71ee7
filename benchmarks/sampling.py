"""One sample, from a closed file to frames with a short side of 256: sureframe beside its peers.

python benchmarks/sampling.py [FOLDER]
"""

import functools
import json
import statistics
import sys
import time
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter

import sureframe
from sureframe.api.decoder import reader_of
from sureframe.manifests.rows import looks_like_video
from sureframe.media.bitstream import references_for
from sureframe.media.container.demuxer import tagged
from sureframe.media.decode.plan import plan
from sureframe.media.decode.pruning import Pruner

import footage
from measure import CPUS, SCRATCH, hardware, in_child, laps, on_cores, race, ratio, show, unseen
from peers import PEERS, cv2, plain_pyav, spread

OURS = ("sureframe", "warm index", "floor")
ROUNDS = 9


def floor(path, index, frames, size):
    """FFmpeg alone, on packets already in memory: decode those needed, and scale the frames wanted."""
    container = av.open(str(path))
    stream, scaler = container.streams[index.info.stream], VideoReformatter()
    stream.thread_count = 1
    decoder, wanted = stream.codec_context, set(index.packet_of[frames].tolist())
    packets = [tagged(packet, n) for n, packet in enumerate(p for p in container.demux(stream) if p.size)]
    runs = []
    for run in plan(index, frames):
        pruner = Pruner(wanted, references_for(index.info.codec, decoder.extradata or b""), [])
        listed = ((n, packets[n], index.packets.flags[n]) for n in range(run.first, run.last + 1))
        runs.append([packet for batch in pruner.batches(listed) for _, packet, _ in batch])

    def decode(keep_open=container):
        for run in runs:
            decoder.flush_buffers()
            for packet in (*run, None):
                for frame in decoder.decode(packet):
                    if frame.pts in wanted:
                        scaler.reformat(frame, size[1], size[0], "gbrp", threads=1)

    return decode


def is_right(call, indices, expected):
    """Resize filters differ, so a frame need only be nearer its own truth than any other's, and near."""
    try:
        chosen, frames = call()
    except Exception:
        return False
    if chosen != indices or frames.shape != expected.shape:
        return False
    found, truth = (
        torch.nn.functional.avg_pool2d(torch.tensor(f).permute(0, 3, 1, 2).float(), 8)
        for f in (frames, expected)
    )
    distances = torch.cdist(found.flatten(1), truth.flatten(1), p=1) / found[0].numel()
    return bool((distances.diag() < torch.clamp(distances.min(1).values + 0.2, max=6)).all())


@functools.cache
def routes_that_finish(path, count, size, length):
    """Each peer's. Ask first on one core, since a fork would break the peers' thread pools."""
    started = time.perf_counter()
    plain_pyav(path, count, size, 1, length)
    limit = 3 + 10 * (time.perf_counter() - started)
    return {
        name: [route for route in routes if in_child(functools.partial(route, path, count, size, 1), limit)]
        for name, routes in PEERS.items()
    }


def case(path, count, cores, decoder):
    engine = reader_of(decoder).engine
    index = engine.run(engine.index(path))
    indices, size = spread(index.info.num_frames, count), tuple(decoder.sample(path, 1).frames.shape[2:])
    _, expected = plain_pyav(path, count, size, cores, index.info.num_frames)

    def warm(name=path):
        clip = decoder.sample(name, count)
        return clip.indices.tolist(), clip.frames.permute(0, 2, 3, 1).numpy()

    routes = {"sureframe": [lambda: warm(unseen(path))], "warm index": [warm]}
    for name, finishing in routes_that_finish(path, count, size, index.info.num_frames).items():
        routes[name] = [functools.partial(route, path, count, size, cores) for route in finishing]
    calls = {}
    for name, options in routes.items():
        right = [option for option in options if is_right(option, indices, expected)]
        if len(right) > 1:
            right.sort(key=race({option: option for option in right}, 2, seconds=0.5).get)
        if right:
            calls[name] = right[0]
    if cores == 1 and not index.counted:
        calls["floor"] = floor(path, index, indices, size)
    times = laps(calls, ROUNDS if cores == 1 else 5, seconds=5)
    medians = {name: np.median(times[name]) for name in times}
    peer = min((name for name in PEERS if name in times), key=medians.get, default=None)
    ours = times.get("sureframe", np.nan)
    return {
        "clip": path.name,
        "frames": count,
        "cores": cores,
        "milliseconds": medians,
        "peer": peer,
        "lead": ratio(times.get(peer, np.nan), ours),
        "overhead": ratio(ours, times.get("floor", np.nan)) - 1,
        "rounds": times,
    }


def table(results, cores):
    columns = [*OURS[: 3 if cores == 1 else 2], *PEERS]
    figures = {"Lead": ("lead", "{:.2f}x")} | ({"Over floor": ("overhead", "{:.0%}")} if cores == 1 else {})
    rows = [
        [
            one["clip"],
            one["frames"],
            *(one["milliseconds"].get(name, "-") for name in columns),
            *("-" if np.isnan(one[key]) else form.format(one[key]) for key, form in figures.values()),
        ]
        for one in results
    ]
    show(["Clip", "T", *columns, *figures], rows)


def main(folder=None):
    if folder is None:
        paths = [footage.clip(name) for name in footage.CLIPS]
    else:
        paths = [path for path in sorted(Path(folder).rglob("*")) if looks_like_video(path.name)]
    print(f"{hardware()}\nMedian milliseconds. '-': failed, hung or gave wrong frames.\n")
    results = []
    for cores in sorted({1, len(CPUS)}):
        torch.set_num_threads(cores)
        cv2.setNumThreads(cores)
        with on_cores(cores), sureframe.Decoder(size=256, index_cache=SCRATCH.name) as decoder:
            found = []
            for path in paths:
                try:
                    found += [case(path, count, cores, decoder) for count in (8, 32)]
                except (sureframe.SureframeError, av.FFmpegError, KeyError) as error:
                    print(f"Left out {path.name}: {error}")
        print(f"On {cores} of {len(CPUS)} cores:\n")
        table(found, cores)
        for kind in (("h264", "hevc"), ("vp9", "av1", "mpeg4")):
            if leads := [one["lead"] for one in found if folder is None and one["clip"].startswith(kind)]:
                mean = statistics.geometric_mean(leads)
                print(f"{', '.join(kind)}: geometric mean {mean:.2f}x, least {min(leads):.2f}x\n")
        results += found
    Path("out").mkdir(exist_ok=True)
    Path("out", "sampling.json").write_text(
        json.dumps({"hardware": hardware(), "results": results}, indent=1)
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
