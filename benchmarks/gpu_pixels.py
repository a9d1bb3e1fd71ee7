"""The part of gpu_check.py that compares each backend and codec with the CPU, on intact clips."""

import contextlib
import os
from collections import Counter

import sureframe
from sureframe.backends import nvdec, testclip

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
# DALI takes no open GOP and no hidden picture.
ENCODERS = {
    "h264": {"codec": "libx264"},
    "hevc": {"codec": "libx265", "params": "open-gop=0"},
    "vp9": {"codec": "libvpx-vp9", "options": {"auto-alt-ref": "0"}},
    "av1": {"codec": "libsvtav1"},
}
# DALI 2.4 can take the decoder of the first of these sizes for the second.
SIZES = (368, 640), (360, 640), (224, 224), (1080, 1920)
# Every NVIDIA GPU since 2016 decodes these, so passing one of them on is a failure too.
ON_ANY_GPU = (
    *("h264, the plain test clip", "h264, the hardest test clip", "h264 1920x1080", "h264 640x360"),
    *("h264 224x224", "hevc, the plain test clip", "hevc 640x368"),
    *("vp9, the plain test clip", "vp9 640x368", "vp9 640x360"),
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
        is_plain = info.numbering != "count" and "420" in info.pixel_format and info.width % 2 == 0
        if is_plain and info.codec in nvdec.CODECS:
            STAND_IN.learn(source)
    return source


def clip_makers():
    """For each clip's name, a function that gives the clip."""
    makers = {}
    for name, traits in testclip.clips_by_format().items():
        for kind, one in zip(("plain", "hardest"), traits, strict=True):
            makers[f"{name}, the {kind} test clip"] = lambda one=one: testclip.encoded(one)
    for codec, encoder in ENCODERS.items():
        for height, width in SIZES if codec in ("h264", "hevc") else SIZES[:3]:
            tag = 1 if height in (360, 1080) else None
            options = {"frames": 12, "gop": 6, "size": (height, width), "colorspace": tag, **encoder}
            makers[f"{codec} {width}x{height}"] = lambda options=options: numbered.encode(**options)
    for path in sorted((FIXTURES / "videos" / "good").iterdir()):
        makers[path.name] = lambda path=path: path
    return makers


def make_clips(clips, record):
    for name, make in clip_makers().items():
        clips[name] = known(make())
    record(len(clips))
    return []


def worst_difference(found, expected):
    return float((found.cpu().float() - expected.float()).abs().flatten(1).mean(1).max())


def compare(decoders, source):
    """What became of one clip: "ok", a reason for passing it on, or "wrong". Also the details, and its difference."""
    worst = 0.0
    for (gpu, cpu), has_every_frame in zip(decoders, (True, False), strict=True):
        count = cpu.probe(source).num_frames
        request = list(range(count)) if has_every_frame else [count - 1, 0, count // 2, 0]
        clip = gpu.sample(source, request)
        expected = cpu.sample(source, request)
        if clip.attempts:
            return str(clip.attempts[0].reason), clip.attempts[0].message, 0.0
        worst = max(worst, worst_difference(clip.frames, expected.frames))
        if has_every_frame and list(map(numbered.read, clip.frames)) != list(
            map(numbered.read, expected.frames)
        ):
            return "wrong", "the frames show other numbers than the CPU's", worst
    if worst > MEAN_LIMIT:
        return "wrong", f"a frame differs by {worst:.1f} levels", worst
    return "ok", "", worst


def check_pixels(backend, clips, record):
    """The GPU is trusted here, so that it gets every codec whatever it notices of damage."""
    failures = []
    by_codec = {}
    with contextlib.ExitStack() as stack:
        decoders = [
            [
                stack.enter_context(sureframe.Decoder(backends=names, trust_gpu=True, hdr="keep", **shape))
                for names in ([backend, "pyav"], ["pyav"])
            ]
            for shape in ({"layout": "THWC"}, {"size": 160, "crop": 144})
        ]
        for name, source in clips.items():
            outcome, details, worst = compare(decoders, source)
            record((name, outcome, details, round(worst, 2)))
            codec = decoders[0][1].probe(source).codec
            by_codec.setdefault(codec, []).append((outcome, worst))
            if outcome != "ok" and (outcome not in LIMITS or name in REQUIRED[backend]):
                failures.append(f"{name}: {outcome}: {details}")
    rows = []
    for codec, found in by_codec.items():
        outcomes = Counter(outcome for outcome, _ in found)
        summary = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
        rows.append((backend, codec, summary, max(worst for _, worst in found)))
    show(["Backend", "Codec", "Clips", "Worst mean difference"], rows)
    return failures
