"""What to do about each kind of problem, and how to see it again."""

from __future__ import annotations

import os
import shlex

from sureframe.audit.outcomes import FAILED
from sureframe.audit.scan.row import ScanRow
from sureframe.options.settings import make_settings
from sureframe.storage.sources import is_url

_ADVICE = {
    "empty": "Download them again: nothing was written.",
    "not_video": "Download them again. Each file's message says what came in the video's place.",
    "no_video_stream": "Drop them, or download them again with their video track.",
    "unsupported_codec": "Convert them with a tool that has the codec, or try a newer PyAV.",
    "truncated": "Download them again: the end is missing.",
    "damaged": "Download them again, or drop them.",
    "encrypted": "Get copies without DRM, or drop them.",
    "too_large": "If they are real, raise max_pixels or max_frames.",
    "timeout": "Run `sureframe quarantine retry` with a longer --timeout. Drop those that still hang.",
    "crash": "Drop them, or run `sureframe quarantine retry` with a newer PyAV.",
    "missing": "Download them again, or check the manifest's paths and --root. Then scan again.",
    "bad_row": "Correct the rows, or drop them. Each one's message says what is wrong.",
    "unreachable": "Check the mount, network and permissions, then scan again.",
}
_DEGRADED = {
    "truncated": "Usable: the frames that remain are sampled. Download them again for the whole clip.",
    "damaged": "Usable: damaged frames are masked. Use batch.mask, or set on_damage='reject'.",
}
FINDINGS = {
    "duplicates": "--drop duplicates keeps the first row of each group.",
    "near_duplicates": "--drop near_duplicates keeps the best copy in each group.",
    "leaks": "--drop leaks leaves them out of the input that --input names.",
    "black": "--drop black leaves them out.",
    "frozen": "--drop frozen leaves them out.",
    "mostly_black": "They are black for over half of their length. --drop mostly_black leaves them out.",
    "mostly_frozen": "They hold one picture for over half of their length. --drop mostly_frozen leaves them out.",
    "out_of_range": "They start after their video ends, so they fail. Correct them, or use --drop out_of_range.",
    "hdr": "They are tone-mapped when they are decoded or prepared. --drop hdr leaves them out.",
    "interlaced": "Motion in them looks combed. Decode them with deinterlace=True, or use --drop interlaced.",
}
"""What to do about each finding. None of them quarantines a file."""
_USUAL_TERMS = make_settings(backends=("pyav",), index_cache=False).terms.to_record()


def advice_for(status: str, reason: str) -> str:
    if status == FAILED:
        return "The files are not to blame. Mend the cause that each message names, then scan again."
    advice = _DEGRADED if status == "degraded" else _ADVICE
    return advice.get(reason, "See each file's message.")


def command_for(row: ScanRow) -> str:
    """A shell command that reproduces the row's fault, without using the ledger. A bad row has no file to try."""
    if not os.path.isabs(row.source) and not is_url(row.source):
        return ""
    terms = row.terms or {}
    flags = [
        f"--{name.replace('_', '-')} {_quoted(str(terms[name]))} "
        for name, usual in _USUAL_TERMS.items()
        if terms.get(name, usual) != usual
    ]
    if terms.get("images"):
        flags.append("--images ")
    return f"sureframe probe --full --strict {''.join(flags)}{_quoted(row.source)}"


def _quoted(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    escaped = ""
    for byte in text.encode(errors="surrogateescape"):
        if 32 <= byte < 127 and byte not in b"'\\":
            escaped += chr(byte)
        else:
            escaped += f"\\x{byte:02x}"
    return f"$'{escaped}'"
