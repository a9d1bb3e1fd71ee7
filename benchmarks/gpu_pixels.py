"""The part of gpu_check.py that compares each backend and codec with the CPU."""

import os
from collections import Counter

import sureframe
from sureframe.backends import testclip

import numbered
from measure import FIXTURES, show

# A backend that passes a video on for one of these reasons is working as documented. Any other is a failure.
LIMITS = {
    "untrusted_timestamps",
    "size_change",
    *(f"unsupported_{what}" for what in ("codec", "format", "size", "color")),
}
# Levels of 255, for the worst frame. The clips' hard colour edges show the difference between chroma filters.
MEAN_LIMIT = 3.5
ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9", "av1": "libsvtav1", "mpeg4": "mpeg4"}
# Every NVIDIA GPU since 2016 decodes these, so passing one of them on is a failure too.
ON_ANY_GPU = (
    *("h264, the plain test clip", "h264, the hardest test clip", "h264 1920x1080", "h264 224x224"),
    *("hevc, the plain test clip", "hevc 640x368", "vp9, the plain test clip", "vp9 640x368"),
)
REQUIRED = {
    "dali": ON_ANY_GPU,
    "nvdec": (
        *ON_ANY_GPU,
        "hevc 1920x1080",
        "hevc 10-bit, the hardest test clip",
        "vp9, the hardest test clip",
    ),
    "dali-cpu": ("vp9, the hardest test clip", "vp8, the plain test clip"),
}
STAND_IN = None
if "STANDIN_FOLDER" in os.environ:
    import standin

    STAND_IN = standin.Driver()


def known(source):
    """The stand-in driver must be shown each video's pictures beforehand."""
    if STAND_IN is not None:
        info = sureframe.probe(source, isolate=False)
        if (
            info.numbering != "count"
            and "420" in info.pixel_format
            and info.codec != "mjpeg"
            and info.width % 2 == 0
        ):
            STAND_IN.learn(source)
    return source


def clips():
    """Each clip, with its name."""
    for name, traits in testclip.clips_by_format().items():
        for kind, one in zip(("plain", "hardest"), traits, strict=True):
            yield f"{name}, the {kind} test clip", testclip.encoded(one)
    # DALI 2.4 can take the decoder of the first of these sizes for the second.
    sizes = (368, 640), (360, 640), (224, 224), (1080, 1920)
    for codec, encoder in ENCODERS.items():
        for size in sizes if codec in ("h264", "hevc") else sizes[:3]:
            tag = 1 if size == (360, 640) else None
            yield (
                f"{codec} {size[1]}x{size[0]}",
                numbered.encode("mp4", encoder, 20, size=size, colorspace=tag),
            )
    for path in sorted((FIXTURES / "videos" / "good").iterdir()):
        yield path.name, path


def worst_difference(found, expected):
    return float((found.cpu().float() - expected.float()).abs().flatten(1).mean(1).max())


def compare(decoders, source):
    """What became of one clip: "ok" with its difference, a reason for passing it on, or a failure."""
    worst = 0.0
    for (gpu, cpu), has_every_frame in zip(decoders, (True, False), strict=True):
        count = cpu.probe(source).num_frames
        request = list(range(count)) if has_every_frame else [count - 1, 0, count // 2, 0]
        clip, expected = gpu.sample(source, request), cpu.sample(source, request)
        if clip.attempts:
            reason, message = clip.attempts[0].reason, clip.attempts[0].message
            return (str(reason) if reason in LIMITS else f"FAILED: {reason}: {message}"), 0.0
        worst = max(worst, worst_difference(clip.frames, expected.frames))
        if has_every_frame and list(map(numbered.read, clip.frames)) != list(
            map(numbered.read, expected.frames)
        ):
            return "FAILED: the frames show other numbers than the CPU's", worst
    return ("ok" if worst <= MEAN_LIMIT else f"FAILED: a frame differs by {worst:.1f} levels"), worst


def check_pixels(backend, sources):
    shapes = ({"layout": "THWC"}, {"size": 160, "crop": 144})
    decoders = [
        [sureframe.Decoder(backends=names, **shape) for names in ([backend, "pyav"], ["pyav"])]
        for shape in shapes
    ]
    by_codec, failures = {}, []
    for name, source in sources.items():
        outcome, worst = compare(decoders, source)
        by_codec.setdefault(decoders[0][1].probe(source).codec, []).append((outcome.partition(":")[0], worst))
        if outcome.startswith("FAILED") or (outcome != "ok" and name in REQUIRED[backend]):
            failures.append(f"{name}: {outcome}")
    for decoder in (*decoders[0], *decoders[1]):
        decoder.close()
    rows = [
        (
            backend,
            codec,
            ", ".join(f"{n} {word}" for word, n in Counter(w for w, _ in found).items()),
            max(d for _, d in found),
        )
        for codec, found in by_codec.items()
    ]
    show(["Backend", "Codec", "Clips", "Worst mean difference"], rows)
    return failures, rows
