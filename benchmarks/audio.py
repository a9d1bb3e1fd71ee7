"""What one second of sound costs, from a short file and from a long one.

python benchmarks/audio.py
"""

import logging
import statistics
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

import sureframe

from measure import show

KINDS = {
    "AAC in MP4": ("mp4", "aac"),
    "Opus in Matroska": ("matroska", "libopus"),
    "AAC in MPEG-TS": ("mpegts", "aac"),
    "Vorbis in Matroska": ("matroska", "vorbis"),
}
RATE = 48000
LOOP = 8
"""The seconds that are encoded, and then copied end to end."""


def write(path, container, codec, seconds, fps=1):
    """The pictures are tiny, so that the sound is nearly all of the cost."""
    with av.open(path, "w", container) as output:
        options = {"x264-params": f"keyint={2 * fps}:bframes=0"}
        video = output.add_stream("libx264", fps, options, width=32, height=32)
        audio = output.add_stream(codec, RATE, {"strict": "experimental"}, layout="stereo")
        pictures = []
        for number in range(LOOP * fps):
            picture = av.VideoFrame.from_ndarray(np.full((48, 32), 9 * number % 256, np.uint8), "yuv420p")
            picture.pts = number
            pictures += video.encode(picture)
        pictures += video.encode(None)
        noise = np.random.default_rng(0).uniform(-0.2, 0.2, (2, (LOOP + 1) * RATE)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(noise, "fltp", "stereo")
        frame.sample_rate = RATE
        frame.pts = 0
        frame.time_base = Fraction(1, RATE)
        sounds = [packet for packet in audio.encode(frame) if 0 <= packet.pts * packet.time_base < LOOP]
        packets = sorted(pictures + sounds, key=lambda packet: packet.pts * packet.time_base)
        for start in range(0, seconds, LOOP):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.stream = packet.stream
                copy.time_base = packet.time_base
                copy.is_keyframe = packet.is_keyframe
                copy.pts = copy.dts = packet.pts + round(start / packet.time_base)
                output.mux(copy)


def milliseconds(decoder, path, second):
    started = time.process_time()
    decoder.sample(path, sureframe.AtFps(1, start=second, end=second + 1))
    return 1000 * (time.process_time() - started)


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        sureframe.Decoder(audio=16000, isolate=False, backends="pyav", index_cache=folder) as decoder,
    ):
        for name, (container, codec) in KINDS.items():
            row = [name]
            for seconds in (64, 3600):
                path = Path(folder, f"{seconds}.{codec}.{container}")
                write(path, container, codec, seconds)
                decoder.probe(path)
                first, *later = (milliseconds(decoder, path, seconds - 5 * step) for step in range(1, 9))
                row += [f"{first:.0f}", f"{statistics.median(later):.0f}"]
                path.unlink()
            rows.append(row)
    show(["CPU ms", "A minute: first", "Later", "An hour: first", "Later"], rows)
