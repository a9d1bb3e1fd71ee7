"""The example that ends each command's help."""

from __future__ import annotations

EXAMPLES = {
    "": "sample data/ -n 8 --size 256 --crop 224 --out frames/",
    "sample": "sample data/ -n 8 --size 256 --crop 224 --out frames/",
    "probe": "probe video.mp4 --json",
    "scan": "scan train.csv --quarantine quarantine/",
    "report": "report quarantine/ --html report.html --clean-manifest clean.csv",
    "prepare": "prepare train.csv --out prepared/ --size 256 --fps 30",
    "doctor": "doctor data/",
    "quarantine": "quarantine list quarantine/",
    "quarantine list": "quarantine list quarantine/ --status all",
    "quarantine retry": "quarantine retry quarantine/ --timeout 300",
    "quarantine release": "quarantine release quarantine/ --reason crash",
    "quarantine rebase": "quarantine rebase quarantine/ /old/data /new/data",
}


def example_of(command: str) -> str:
    return f"Example:\n\nsureframe {EXAMPLES[command]}"
