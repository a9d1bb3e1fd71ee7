"""Keeps users' text from acting as anything else."""

from __future__ import annotations


def printable(text: object) -> str:
    """Control characters, and bytes that aren't text, spelled out as escapes."""
    found = str(text)
    if found.isprintable():
        return found
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in found)


def spreadsheet_safe(value: object) -> object:
    """A cell that starts like a formula gets an apostrophe in front."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
