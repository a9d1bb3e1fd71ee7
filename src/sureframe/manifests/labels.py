"""Turns the labels written in a manifest into numbers."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from sureframe import arguments
from sureframe.manifests.rows import readable

Classes = Sequence[str] | Mapping[str, int]
UNLABELLED = -1
_INTEGER = re.compile(r"[+-]?\d{1,18}(\.0*)?")
_REAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def number_labels(
    first_seen: Mapping[str, str], classes: Classes | None, *, are_names: bool
) -> tuple[list[float], dict[str, int]]:
    """Return the number for each distinct label, and the id of each class name.

    ``first_seen`` maps each label to where it first appears, for error messages. With ``are_names``, as for
    folders, a label that looks like a number is still a class name.
    """
    texts = [_nfc(readable(label)) for label in first_seen]
    places = dict(zip(texts, first_seen.values(), strict=True))
    for text in texts:
        if text.startswith("[") and text.endswith("]") and not are_names:
            raise ValueError(
                f"{places[text]}: {text} is several labels; give one, and look others up by `id`"
            )
    if classes is not None:
        ids = _class_ids(classes)
        for text in texts:
            if text not in ids and (are_names or not _INTEGER.fullmatch(text)):
                raise ValueError(f"{places[text]}: the label {text!r} is not in classes=")
        return [ids[text] if text in ids else _integer(text) for text in texts], ids
    words = [text for text in texts if are_names or not _REAL.fullmatch(text)]
    if not words:
        if all(map(_INTEGER.fullmatch, texts)):
            return [_integer(text) for text in texts], {}
        return [float(text) for text in texts], {}
    if 2 * len(words) <= len(texts):
        raise ValueError(
            f"{places[words[0]]}: the label {words[0]!r} is a name, but others are numbers: "
            "correct it, or list every label in classes="
        )
    spellings: dict[str, str] = {}
    for text in () if are_names else texts:
        other = spellings.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if other != text:
            raise ValueError(
                f"{places[text]}: the labels {other!r} and {text!r} look like one class: "
                "spell them alike, or list both in classes="
            )
    ids = _class_ids(sorted(set(texts)))
    return [ids[text] for text in texts], ids


def label_text(label: object) -> str | None:
    """Convert a label given in Python to the text that a manifest would hold."""
    plain = label.item() if hasattr(label, "item") and not getattr(label, "ndim", 0) else label
    if plain is None or (isinstance(plain, float) and math.isnan(plain)):
        return None
    if not isinstance(plain, str | int | float):
        raise ValueError(f"the label {label!r} is not allowed: give a name or a number")
    return str(int(plain) if isinstance(plain, int) else plain)


def _nfc(text: str) -> str:
    """Join accents to their letters, because macOS writes them as separate characters."""
    return unicodedata.normalize("NFC", text)


def _integer(text: str) -> int:
    return int(text.partition(".")[0])


def _class_ids(classes: Classes) -> dict[str, int]:
    if isinstance(classes, Mapping):
        if all(map(arguments.is_integer, classes.values())):
            return {_nfc(str(name)): int(number) for name, number in classes.items()}
    elif isinstance(classes, Iterable) and not isinstance(classes, str | set | frozenset):
        names = [_nfc(str(name)) for name in classes]
        if len(set(names)) == len(names):
            return {name: number for number, name in enumerate(names)}
    raise ValueError(
        "classes= is not allowed: give a list of distinct names, or a dict from names to integers"
    )
