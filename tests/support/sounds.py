"""Videos with sound, and a plain sequential decode of it.

``with_sound`` gives 4 s at 25 fps that are silent, except for a beep that starts with each frame in BEEPS.
``recording`` gives a melody of any length.
"""

import functools
import io
from fractions import Fraction

import av
import numpy as np

import numbered

RATE, BEEPS = 48000, (10, 60, 85)


@functools.cache
def _pictures(reordered):
    if reordered is None:
        return numbered.encode(frames=100, size=(48, 64))
    return numbered.encode("mpegts", reordered, 100, size=(48, 64), bframes=2)


@functools.cache
def with_sound(container, codec, *, late=0.0, gap=None, offset=0.0, noise=0.0, reordered=None):
    """The sound starts ``late``, and has no packets within ``gap``. ``offset`` is added to all timestamps.

    ``reordered`` is a video codec to use with B-frames.
    """
    times = np.arange(4 * RATE) / RATE
    beeping = sum((frame / 25 <= times) & (times < frame / 25 + 0.2) for frame in BEEPS)
    wave = np.float32(
        0.5 * np.sin(2 * np.pi * 1000 * times) * beeping + noise * np.sin(2 * np.pi * 300 * times)
    )
    silent = _pictures(reordered)
    with av.open(io.BytesIO(silent)) as source, numbered.Output(container, None) as target:
        video = target.container.add_stream_from_template(source.streams.video[0], opaque=True)
        audio = target.container.add_stream(codec, RATE, layout="stereo")
        video.time_base = Fraction(1, 25) if container == "avi" else source.streams.video[0].time_base
        packets = [packet for packet in source.demux() if packet.size]
        first = min(packet.pts for packet in packets)
        for packet in packets:
            packet.stream = video
            packet.pts, packet.dts = packet.pts - first, packet.dts - first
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


FPS = 5
VIDEO_FOR = {"webm": "libvpx", "ogg": "libvpx", "asf": "wmv2", "rm": "rv20", "swf": "flv", "flv": "flv"}
VIDEO_FOR |= {"avi": "mpeg4", "mpeg": "mpeg2video", "vob": "mpeg2video"}


def melody(count, rate, pitch=300):
    """Sound that is never silent and never repeats, so that a hole or a shift of one sample shows."""
    times = np.arange(count) / rate
    phase = pitch * times + 40 * np.sin(1.3 * times) + 25 * np.sin(3.7 * times) + 3 * times**2
    return np.float32(0.4 * np.sin(2 * np.pi * phase) + 0.1 * np.sin(2 * np.pi * 2.7 * phase))


@functools.cache
def recording(
    container, codec, rate, seconds, *, pitch=300, ahead=0, restamp=None, muxing=(), levels=(1,), pid=None
):
    """A video with a melody, at those ``levels`` in its channels.

    Its sound is stored ``ahead`` of its pictures. ``restamp(seconds)`` gives a packet's new time, or None to drop it.
    """
    layout = ("mono", "stereo")[len(levels) - 1]
    options = {"max_interleave_delta": "1", **dict(muxing)} if ahead else dict(muxing)
    with numbered.Output(container, options) as target:
        video = target.container.add_stream(VIDEO_FOR.get(container, "libx264"), FPS)
        video.width, video.height, video.gop_size, video.thread_count = 32, 32, FPS, 1
        # Noise that an AAC decoder makes up depends on all that it has decoded before.
        settings = {"aac_pns": "0"} if codec == "aac" else {"strict": "experimental"}
        audio = target.container.add_stream(codec, rate, settings, layout=layout)
        if pid:
            audio.id = pid
        if codec == "wmav2":
            audio.bit_rate = 32000
        packets = []
        for number in range(round(seconds * FPS)):
            frame = av.VideoFrame.from_ndarray(np.full((48, 32), number % 200, np.uint8), "yuv420p")
            frame.pts, frame.time_base = number, Fraction(1, FPS)
            packets += video.encode(frame)
        packets += video.encode(None)
        wave = melody(round(seconds * rate), rate, pitch)
        channels = [wave * np.float32(level) for level in levels]
        for at in range(0, len(wave), 2048):
            frame = av.AudioFrame.from_ndarray(
                np.stack([one[at : at + 2048] for one in channels]), "fltp", layout
            )
            frame.sample_rate, frame.pts, frame.time_base = rate, at, Fraction(1, rate)
            packets += audio.encode(frame)
        packets += audio.encode(None)

        def stored_at(packet):
            return packet.dts * packet.time_base - (ahead if packet.stream is audio else 0)

        for packet in sorted(packets, key=stored_at):
            if restamp and packet.stream is audio:
                time = restamp(float(packet.pts * packet.time_base))
                if time is None:
                    continue
                packet.pts = packet.dts = round(time / packet.time_base)
            target.container.mux(packet)
    return target.data


@functools.cache
def plain_decode(data, rate):
    """The mean of the channels, decoded in order and resampled once. Only the very first timestamps place it."""
    with av.open(io.BytesIO(data)) as container:
        first_picture = next(container.decode(video=0)).time
    with av.open(io.BytesIO(data)) as container:
        frames = list(container.decode(audio=0))
    start = round((frames[0].time - first_picture) * rate)
    resampler = av.AudioResampler("fltp", frames[0].layout, rate, threads=1)
    pieces = []
    for frame in frames:
        frame.pts = None
        pieces += resampler.resample(frame)
    wave = np.concatenate([piece.to_ndarray().mean(0) for piece in pieces + resampler.resample(None)])
    return np.concatenate(
        [np.zeros(max(0, start), np.float32), wave[max(0, -start) :], np.zeros(rate, np.float32)]
    )
