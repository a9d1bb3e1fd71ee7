"""Turns the labels written in a manifest into numbers."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from sureframe import arguments
from sureframe.manifests.rows import BLANKS, brief

Classes = Sequence[str] | Mapping[str, int]
UNLABELLED = -1
_INTEGER = re.compile(r"[+-]?\d{1,18}(\.0*)?")
_REAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
_LARGEST_REAL = 3.4e38
"""Of float32, in which labels are kept."""


def number_labels(
    first_seen: Mapping[str, str],
    classes: Classes | None,
    *,
    are_names: bool,
    class_names: Sequence[str] = (),
) -> tuple[list[float], dict[str, int]]:
    """Return the number for each distinct label, and the id of each class name.

    ``first_seen`` maps each label to where it first appears, for error messages. With ``are_names``, as for
    folders, a label that looks like a number is still a class name. ``class_names`` are the dataset's own names
    for its numeric labels.
    """
    texts = [_nfc(label) for label in first_seen]
    if class_names:
        texts = [_name_of(text, class_names) for text in texts]
        classes = classes or class_names
        are_names = True
    places = dict(zip(texts, first_seen.values(), strict=True))
    given = {} if classes is None else _class_ids(classes)
    for text in texts:
        if text.startswith("[") and text.endswith("]") and not are_names and text not in given:
            raise ValueError(
                f"{places[text]}: {_shown(text)} is several labels; give one, and look others up by `id`"
            )
    if classes is None and not are_names:
        numbers = _as_numbers(texts, places)
        if numbers is not None:
            return numbers, {}
        _require_distinct(texts, places)
    ids = _class_ids(sorted(set(texts))) if classes is None else given
    found: list[float] = []
    for text in texts:
        if text in ids:
            found.append(ids[text])
        elif not are_names and _INTEGER.fullmatch(text):
            found.append(_integer(text))
        else:
            raise ValueError(f"{places[text]}: the label {_shown(text)} is not in classes=")
    return found, ids


def number_of(label: str | None, ids: Mapping[str, int], class_names: Sequence[str]) -> int:
    """The number of a label that is in doubt, as a failed row's is. It makes no class, and is no error."""
    if label is None:
        return UNLABELLED
    text = _name_of(_nfc(label), class_names)
    if ids:
        return ids.get(text, UNLABELLED)
    if _INTEGER.fullmatch(text):
        return _integer(text)
    return UNLABELLED


def is_number(text: str) -> bool:
    return _REAL.fullmatch(text) is not None and abs(float(text)) <= _LARGEST_REAL


def _name_of(text: str, class_names: Sequence[str]) -> str:
    if _INTEGER.fullmatch(text) and 0 <= _integer(text) < len(class_names):
        return _nfc(class_names[_integer(text)])
    return text


def _as_numbers(texts: list[str], places: Mapping[str, str]) -> list[float] | None:
    """None if the labels are names. Among numbers, a word for a null, such as N/A, is no label."""
    given = [text for text in texts if text not in BLANKS]
    words = [text for text in given if not is_number(text)]
    if (texts and not given) or 2 * len(words) > len(given):
        return None
    if words:
        raise ValueError(
            f"{places[words[0]]}: the label {_shown(words[0])} is a name, but others are numbers: "
            "correct it, or list every label in classes="
        )
    are_integers = all(map(_INTEGER.fullmatch, given))
    parse = _integer if are_integers else float
    numbers = {text: parse(text) for text in given}
    return [numbers.get(text, UNLABELLED) for text in texts]


def _require_distinct(texts: list[str], places: Mapping[str, str]) -> None:
    spellings: dict[str, str] = {}
    for text in texts:
        other = spellings.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)
        if other != text:
            raise ValueError(
                f"{places[text]}: the labels {_shown(other)} and {_shown(text)} look like one class: "
                "spell them alike, or list both in classes="
            )


def _shown(label: str) -> str:
    return repr(brief(label))


def label_text(label: object) -> str | None:
    """Convert a label given in Python to the text that a manifest would hold."""
    plain = label
    if hasattr(label, "item") and not getattr(label, "ndim", 0):
        plain = label.item()
    if plain is None or (isinstance(plain, float) and math.isnan(plain)):
        return None
    if not isinstance(plain, str | int | float):
        raise ValueError(f"a {type(label).__name__} is not allowed as a label: give a name or a number")
    if isinstance(plain, int):
        return str(int(plain))  # True is the label 1.
    return str(plain)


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
