"""How much injected damage is noticed, for each codec and each container.

python benchmarks/damage.py
"""

import logging
import sys
from pathlib import Path

import numpy as np

import sureframe

sys.path.insert(0, str(Path(__file__).parent.parent / "fixtures"))

import footage
import numbered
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


CONTAINERS = {
    "Matroska": ("matroska", "libx264", {}),
    "WebM": ("webm", "libvpx-vp9", {}),
    "AVI": ("avi", "mpeg4", {}),
    "MPEG-TS": ("mpegts", "libx264", {}),
    "FLV": ("flv", "libx264", {}),
    "Fragmented MP4": ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
    "ASF": ("asf", "wmv2", {}),
    "MXF": ("mxf", "mpeg2video", {}),
    "Ogg": ("ogg", "libvpx", {}),
    "MPEG-PS": ("vob", "mpeg2video", {}),
    "RealMedia": ("rm", "rv20", {}),
}
SECTOR = 4096


def in_packets(decoder, data, *, zeros):
    """For each overwrite that changes the picture: whether it was noticed, and every changed frame masked."""
    sound, rng = decoder.sample(data, FRAMES).frames, np.random.default_rng(0)
    spans = [span for span in numbered.packet_spans(data) if span[1] > SECTOR * zeros]
    sizes = np.array([size for _, size in spans])
    for packet in rng.choice(len(spans), TRIES, p=sizes / sizes.sum()):
        start, size = spans[packet]
        at = start + int(rng.integers(size - SECTOR * zeros))
        junk = bytes(SECTOR) if zeros else rng.bytes(min(512, start + size - at))
        try:
            clip = decoder.sample(numbered.overwrite(data, at, junk), FRAMES)
        except sureframe.VideoError:
            yield True, True
            continue
        changed = (clip.frames != sound).flatten(1).any(1)
        if changed.any():
            yield bool(clip.warnings), not (changed & clip.mask).any()


def anywhere(decoder, data):
    """For each zeroed sector that loses frames, whether there was a warning or an error."""
    for at in np.random.default_rng(0).integers(0, len(data), TRIES).tolist():
        try:
            clip = decoder.sample(numbered.overwrite(data, at, bytes(SECTOR))[: len(data)], 2)
        except sureframe.VideoError:
            yield True
            continue
        if clip.info.num_frames < FRAMES:
            yield bool(clip.warnings)


def clip_of(codec, suffix="mkv", size=240):
    return footage.clip(f"damage_{codec}.{suffix}", ("bigbuckbunny", codec, size, FRAMES, 24)).read_bytes()


def clip_in(container, codec, muxing):
    if container in ("asf", "mxf", "rm"):  # These don't take a stream that was copied from Matroska.
        return clip_of(codec, container, (240, 432))
    return numbered.remux(clip_of(codec), container, muxing=muxing)


if __name__ == "__main__":
    logging.getLogger("sureframe").setLevel(logging.ERROR)
    with sureframe.Decoder(backends="pyav", index_cache=False) as decoder:
        rows = []
        for name, codec in CODECS.items():
            found = (
                np.mean(list(in_packets(decoder, clip_of(codec), zeros=zeros)), 0) for zeros in (True, False)
            )
            rows.append((name, *(f"{share:.0%}" for shares in found for share in shares)))
        show(["Codec", "Zeros: noticed", "All masked", "Junk: noticed", "All masked"], rows)
        rows = []
        for name, recipe in CONTAINERS.items():
            whole = clip_in(*recipe)
            assert not decoder.sample(whole, FRAMES).warnings, f"an intact {name} file is blamed"
            warned = list(anywhere(decoder, whole))
            rows.append((name, len(warned), sum(warned)))
        show(["Container", "Sectors that lost frames", "With a warning or an error"], rows)
