"""How much injected damage is noticed, for each codec.

python benchmarks/damage.py
"""

import io
import logging

import av
import numpy as np

import sureframe

import footage
from measure import show

TRIES, FRAMES = 100, 48
CODECS = {
    "H.264": "libx264",
    "HEVC": "libx265",
    "MPEG-4": "mpeg4",
    "VP8": "libvpx",
    "VP9": "libvpx-vp9",
    "AV1": "libsvtav1",
}


def trials(decoder, data):
    """For each overwrite that changes the picture: whether it was noticed, and every changed frame masked."""
    sound, rng = decoder.sample(data, FRAMES).frames, np.random.default_rng(0)
    with av.open(io.BytesIO(data)) as container:
        spans = [
            (data.index(bytes(packet), packet.pos), packet.size)
            for packet in container.demux()
            if packet.size
        ]
    sizes = np.array([size for _, size in spans])
    for packet in rng.choice(len(spans), TRIES, p=sizes / sizes.sum()):
        start, size = spans[packet]
        at = start + int(rng.integers(size))
        junk = rng.bytes(min(512, start + size - at))
        try:
            clip = decoder.sample(data[:at] + junk + data[at + len(junk) :], FRAMES)
        except sureframe.VideoError:
            yield True, True
            continue
        changed = (clip.frames != sound).flatten(1).any(1)
        if changed.any():
            yield bool(clip.warnings), not (changed & clip.mask).any()


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    rows = []
    with sureframe.Decoder(backends="pyav", index_cache=False) as decoder:
        for name, codec in CODECS.items():
            path = footage.clip(f"damage_{codec}.mkv", ("bigbuckbunny", codec, 240, FRAMES, 24))
            noticed, masked = np.array(list(trials(decoder, path.read_bytes()))).T
            rows.append((name, len(noticed), f"{noticed.mean():.0%}", f"{masked.mean():.0%}"))
    show(["Codec", "Overwrites that changed a frame", "Noticed", "Every changed frame masked"], rows)
