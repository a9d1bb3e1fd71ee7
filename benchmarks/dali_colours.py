"""How much real footage tagged BT.709 stays on DALI, and how near its colours are to the CPU's.

python benchmarks/dali_colours.py [VIDEO...]

DALI's CPU operator decodes no H.264, so each second of footage is encoded again as VP9, with its samples unchanged
but for scaling. By default the footage is that of footage.py.
"""

import io
import itertools
import logging
import sys
from collections import Counter

import av
import numpy as np

import sureframe

import footage
from measure import show

FRAMES, MOST_CLIPS, MOST_LINES = 25, 6, 360


def encoded(frames):
    scale = min(1, MOST_LINES / frames[0].height)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="webm") as output:
        stream = output.add_stream("libvpx-vp9", 25, {"deadline": "realtime", "cpu-used": "8", "b": "2M"})
        stream.height = round(frames[0].height * scale / 2) * 2
        stream.width = round(frames[0].width * scale / 2) * 2
        stream.codec_context.colorspace = 1
        stream.codec_context.color_range = frames[0].color_range
        for number, frame in enumerate(frames):
            scaled = frame.reformat(stream.width, stream.height, "yuv420p")
            scaled.pts = number
            scaled.time_base = 1 / stream.codec_context.framerate
            output.mux(stream.encode(scaled))
        output.mux(stream.encode(None))
    return buffer.getvalue()


def clips_of(path):
    with av.open(path) as container:
        decoded = container.decode(video=0)
        for _ in range(MOST_CLIPS):
            frames = list(itertools.islice(decoded, FRAMES))
            if len(frames) == FRAMES:
                yield encoded(frames)


def row(clips, options):
    differences = []
    reasons = Counter()
    with (
        sureframe.Decoder(backends=["dali-cpu", "pyav"], **options) as dali,
        sureframe.Decoder(backends=["pyav"], **options) as cpu,
    ):
        for data in clips:
            clip = dali.sample(data, 8)
            reasons.update(str(attempt.reason) for attempt in clip.attempts)
            if not clip.attempts:
                differences.append(float((clip.frames.float() - cpu.sample(data, 8).frames).abs().mean()))
    share = f"{len(differences) / len(clips):.0%}"
    return options, len(clips), share, dict(reasons), f"{np.mean(differences):.2f}", f"{max(differences):.2f}"


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    paths = sys.argv[1:] or [footage.source(name) for name in ("bikes", "bigbuckbunny")]
    clips = [clip for path in paths for clip in clips_of(path)]
    header = ["Options", "Clips", "On DALI", "Passed on", "Mean difference", "In the worst clip"]
    show(header, (row(clips, options) for options in ({}, {"size": 256, "crop": 224})))
