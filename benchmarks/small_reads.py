"""Two neighbouring frames at random from 4 files, in batches of 32, beside peers that keep their files open.

python benchmarks/small_reads.py
"""

import functools
from concurrent.futures import ThreadPoolExecutor

# This comes first, since it chooses the FFmpeg that torchcodec loads.
from peers import PyVideoReader, torchcodec  # isort: skip

import av
import numpy as np
import torch

import sureframe

import footage
from measure import CPUS, SCRATCH, laps, lead, on_cores, quiet, ratio, show, unseen

FILES = 4
FRAMES = 3000
ENCODED_FRAMES = 250
BATCH = 32
BATCHES = 4
SECONDS = 5
CASES = {
    "H.264, 640x480": ("libx264", (480, 640)),
    "AV1, 640x480": ("libsvtav1", (480, 640)),
    "H.264, 96x96": ("libx264", (96, 96)),
}


def recording(codec, size):
    """A keyframe every 2 frames, as LeRobot writes them. One clip is copied end to end, since encoding is slow."""
    name = f"robot_{codec}_{size[0]}"
    path = footage.FOLDER / f"{name}.mp4"
    if path.exists():
        return path
    part = footage.clip(f"{name}_part.mp4", ("bikes", codec, size, ENCODED_FRAMES, 2))
    draft = path.with_name(f"draft-{path.name}")
    with av.open(part) as container, av.open(draft, "w") as output:
        stream = output.add_stream_from_template(container.streams.video[0], opaque=True)
        packets = [packet for packet in container.demux(video=0) if packet.size]
        for repeat in range(FRAMES // ENCODED_FRAMES):
            shift = repeat * ENCODED_FRAMES * packets[0].duration
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream = stream
                copy.time_base = packet.time_base
                copy.pts = packet.pts + shift
                copy.dts = packet.dts + shift
                copy.duration = packet.duration
                copy.is_keyframe = packet.is_keyframe
                output.mux(copy)
    draft.rename(path)
    return path


def torchcodec_range(path):
    decoder = torchcodec.decoders.VideoDecoder(path, num_ffmpeg_threads=1)
    return lambda at: decoder.get_frames_in_range(at, at + 2).data


def torchcodec_list(path):
    decoder = torchcodec.decoders.VideoDecoder(path, num_ffmpeg_threads=1)
    return lambda at: decoder.get_frames_at([at, at + 1]).data


def video_reader(path):
    reader = PyVideoReader(str(path), threads=1, log_level="quiet")
    return lambda at: torch.from_numpy(reader.get_batch([at, at + 1], with_fallback=False)).permute(
        0, 3, 1, 2
    )


ROUTES = {"torchcodec": (torchcodec_range, torchcodec_list), "video_reader-rs": (video_reader,)}


def draw(rng):
    """A batch's rows, each a file and its first frame."""
    return rng.integers((FILES, FRAMES - 1), size=(BATCH, 2)).tolist()


def peer_batch(route, paths, pool, cores):
    """The peer gets a thread for each core, each with its own open files. Its frames are stacked as they lie."""
    opened = [[route(path) for path in paths] for _ in range(cores)]

    def read_share(readers, rows):
        return [readers[file](at).permute(0, 2, 3, 1) for file, at in rows]

    def read(rows):
        if cores == 1:
            clips = read_share(opened[0], rows)
        else:
            shares = [rows[part * BATCH // cores : (part + 1) * BATCH // cores] for part in range(cores)]
            clips = [clip for share in pool.map(read_share, opened, shares) for clip in share]
        return torch.stack(clips).permute(0, 1, 4, 2, 3)

    return read


def is_right(read, rows, expected):
    try:
        return (read(rows).float() - expected).abs().mean(dim=(2, 3, 4)).max() < 1.5
    except Exception:
        return False


def compare(name, cores):
    paths = [str(unseen(recording(*CASES[name]))) for _ in range(FILES)]
    rng = np.random.default_rng(0)

    def ours(rows):
        return decoder.sample_batch(
            [paths[file] for file, _ in rows], [[at, at + 1] for _, at in rows]
        ).frames

    def one_round(read):
        for _ in range(BATCHES):
            read(draw(rng))

    with (
        on_cores(cores),
        ThreadPoolExecutor(cores) as pool,
        sureframe.Decoder(workers=cores, index_cache=SCRATCH.name) as decoder,
    ):
        rows = draw(rng)
        expected = ours(rows).float()
        reads = {"sureframe": ours}
        for route in (route for routes in ROUTES.values() for route in routes):
            read = peer_batch(route, paths, pool, cores)
            if is_right(read, rows, expected):
                reads[route] = read
        times = laps({key: functools.partial(one_round, read) for key, read in reads.items()}, 3, SECONDS)
    rates = {key: 1000 * BATCH * BATCHES / np.median(found) for key, found in times.items()}
    peers = [
        max((rates[route] for route in routes if route in rates), default="wrong")
        for routes in ROUTES.values()
    ]
    least = min(ratio(found, times["sureframe"]) for key, found in times.items() if key != "sureframe")
    return name, cores, rates["sureframe"], *peers, lead(least)


if __name__ == "__main__":
    quiet()
    torch.set_num_threads(1)
    found = (compare(name, cores) for name in CASES for cores in sorted({1, len(CPUS)}))
    show(["Reads a second", "Cores", "sureframe", *ROUTES, "Lead"], found)
