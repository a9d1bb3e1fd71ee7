"""Videos of 4 s at 25 fps whose sound is silent, except for a beep that starts with each frame in BEEPS."""

import functools
import io
from fractions import Fraction

import av
import numpy as np

import numbered

RATE, BEEPS = 48000, (10, 60, 85)


@functools.cache
def with_sound(container, codec, *, late=0.0, gap=None, offset=0.0, noise=0.0):
    """The sound starts ``late``, and has no packets within ``gap``. ``offset`` is added to all timestamps."""
    times = np.arange(4 * RATE) / RATE
    beeping = sum((frame / 25 <= times) & (times < frame / 25 + 0.2) for frame in BEEPS)
    wave = np.float32(
        0.5 * np.sin(2 * np.pi * 1000 * times) * beeping + noise * np.sin(2 * np.pi * 300 * times)
    )
    silent = numbered.encode(frames=100, size=(48, 64))
    with av.open(io.BytesIO(silent)) as source, numbered.Output(container, None) as target:
        video = target.container.add_stream_from_template(source.streams.video[0], opaque=True)
        audio = target.container.add_stream(codec, RATE, layout="stereo")
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets:
            packet.stream = video
        for at in range(round(late * RATE), len(wave), 960):
            frame = av.AudioFrame.from_ndarray(np.stack([wave[at : at + 960]] * 2), "fltp", "stereo")
            frame.sample_rate, frame.pts, frame.time_base = RATE, at, Fraction(1, RATE)
            packets += [
                one for one in audio.encode(frame) if not (gap and gap[0] < one.pts * one.time_base < gap[1])
            ]
        for packet in sorted([*packets, *audio.encode(None)], key=lambda one: one.dts * one.time_base):
            shift = round(offset / packet.time_base)
            packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
            target.container.mux(packet)
    return target.data


def onsets(samples, rate):
    """The seconds at which a beep starts."""
    loud = np.flatnonzero(np.abs(np.asarray(samples)[0]) > 0.2)
    return (loud[np.diff(loud, prepend=-rate) > rate // 20] / rate).tolist()
