"""Escapes file names and labels, so that a terminal or a spreadsheet shows them and runs nothing."""

from __future__ import annotations


def printable(text: object) -> str:
    """Replace control characters, and bytes that aren't text, with backslash escapes."""
    found = str(text)
    if found.isprintable():
        return found
    return "".join(map(_printable_character, found))


def _printable_character(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]


def spreadsheet_safe(value: object) -> object:
    """Make a text cell printable, and put an apostrophe in front if it starts like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text
