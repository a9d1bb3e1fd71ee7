"""Makes api.md from the docstrings. Run it after changing one: python docs/api_page.py"""

import inspect
import re
from dataclasses import fields
from operator import attrgetter
from pathlib import Path

import sureframe
from sureframe.api.tensor_converter import ALL_GROUPS
from sureframe.audit.report.api import Report

MANUAL = {
    "size": "models.md#video-llms",
    "crop": "sampling.md#random-crops",
    "deinterlace": "sampling.md#pictures",
    "hdr": "models.md#hdr-and-more-than-8-bits",
    "audio": "audio.md",
    "short": "sampling.md#too-few-frames",
    "on_damage": "damage.md",
    "backends": "gpu.md#your-own-backend",
    "schedule": "gpu.md#scheduling",
    "gpu_memory": "gpu.md#gpu-memory",
    "trust_gpu": "gpu.md#damage",
    "index_cache": "formats.md#index-cache",
    "frame_cache": "training.md#a-frame-cache",
    "max_pixels": "bad-files.md",
}
"""The options that the manual says more about."""


def markdown(text):
    return " ".join(text.replace("``", "`").split())


def paragraphs(value):
    return inspect.getdoc(value).split("\n\n")


def summary(value):
    return markdown(paragraphs(value)[0])


def entries(value, title):
    """What is under one heading of a docstring."""
    (block,) = [one for one in paragraphs(value) if one.startswith(f"{title}:\n")]
    return [markdown(entry) for entry in re.split(r"\n {4}(?! )", block)[1:]]


def section(value, title):
    return dict(entry.split(": ", 1) for entry in entries(value, title))


def returned(function):
    text = " ".join(entries(function, "Returns"))
    return text[0].lower() + text[1:]


def literal(value):
    if isinstance(value, int) and value and value % 2**30 == 0:
        return f"{value >> 30} * 2**30"
    if isinstance(value, int) and value >= 10**6:
        return f"{value:_}"
    return repr(value).replace("'", '"')


def call(name, value):
    """How to call it, without the options that it shares with ``Decoder``."""
    if isinstance(value, property) or name in ("Reason", "Backend"):
        return name
    # The function as it is written, before its options are spread out.
    function = inspect.unwrap(value.__init__ if inspect.isclass(value) else value)
    words = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.VAR_KEYWORD:
            words.append(f"**{one.name}")
        elif one.kind is one.VAR_POSITIONAL:
            words.append(f"*{one.name}")
        elif one.default is not one.empty:
            words.append(f"{one.name}={literal(one.default)}")
        elif one.name != "self":
            words.append(one.name)
    return f"{name}({', '.join(words)})"


def table(heads, rows):
    lines = [f"| {' | '.join(row)} |" for row in (heads, *rows)]
    lines.insert(1, "|---" * len(heads) + "|")
    return "\n".join(lines)


def calls(names):
    values = {name: attrgetter(name)(sureframe) for name in names.split()}
    return table(
        ("Call", "Purpose"), [(f"`{call(name, one)}`", summary(one)) for name, one in values.items()]
    )


def members(kind):
    rows = []
    for name, value in vars(kind).items():
        is_member = inspect.isfunction(value) or isinstance(value, property)
        if is_member and not name.startswith("_") and not summary(value).startswith("For the engine"):
            rows.append((f"`{call(name, value)}`", summary(value)))
    return table((f"`{kind.__name__}` member", "Purpose"), rows)


def attributes(kind):
    texts = section(kind, "Attributes")
    texts |= {name: summary(value) for name, value in vars(kind).items() if isinstance(value, property)}
    rows = [("`" + names.replace(", ", "`, `") + "`", text) for names, text in texts.items()]
    return table((f"`{kind.__name__}` field", "Holds"), rows)


def options(group):
    rows = []
    for one in fields(group):
        name = f"`{one.name}`"
        if one.name in MANUAL:
            name = f"[{name}]({MANUAL[one.name]})"
        rows.append((name, f"`{literal(one.default)}`", section(group, "Options")[one.name]))
    return table((summary(group).removesuffix("."), "Default", "Meaning"), rows)


def options_taken(names):
    rows = []
    for name in names.split():
        value = getattr(sureframe, name)
        arguments = section(value, "Args")
        rows.append((f"`{name}`", arguments.get("**options") or arguments["**decoder_options"]))
    return table(("Call", "Takes"), rows)


def page():
    blocks = [
        "<!-- Made from the docstrings by api_page.py. -->",
        "# API reference",
        "Everything public is imported from `sureframe`, and `help()` gives each name's arguments, errors and an\n"
        "example.",
        *[text.replace("``", "`") for text in paragraphs(sureframe)[1:]],
        "## Functions",
        calls("sample probe scan prepare report compat.install"),
        "[Auditing](auditing.md) describes `scan` and `prepare`, which read [any dataset](datasets.md#sources).\n"
        f"Each returns {returned(sureframe.scan)}",
        members(Report),
        "## Decoder",
        f"`Decoder(**options)`: {summary(sureframe.Decoder)}",
        members(sureframe.Decoder),
        "## VideoReader",
        calls("VideoReader"),
        members(sureframe.VideoReader),
        "## Options",
        *map(options, ALL_GROUPS),
        "Other calls take these options too, and `help()` lists each one's:",
        options_taken("sample probe scan prepare VideoReader VideoDataset VideoStream FrameSampler"),
        "These are given as a source or as an option's value:",
        calls("Named FrameFolder PixelBudget RandomCrop RandomResizedCrop Audio FrameCache Backend"),
        "## Samplers",
        "[Sampling](sampling.md) says which frames each one takes.",
        calls("Uniform Fractions Timestamps AtFps Window Views"),
        "## Results",
        attributes(sureframe.Clip),
        members(sureframe.Clip),
        attributes(sureframe.Batch),
        members(sureframe.Batch),
        attributes(sureframe.VideoInfo),
        "## Datasets",
        "See [Datasets](datasets.md), [Training](training.md), [Pre-training](pretraining.md) and\n"
        "[Auditing](auditing.md#beyond-one-machine).",
        calls("VideoDataset VideoStream VideoLoader BucketSampler FrameSampler"),
        members(sureframe.VideoDataset),
        members(sureframe.VideoLoader),
        "## Quarantine and errors",
        "[Bad files](bad-files.md) and [GPU decoding](gpu.md#faults) list the reasons. An entry of the ledger has\n"
        "[these fields](formats.md#ledger).",
        calls("Quarantine SureframeError VideoError StorageError BackendError FailureBudgetExceeded Reason"),
        members(sureframe.Quarantine),
    ]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
