"""Takes the credentials out of the values that are copied from a manifest into a new one."""

from __future__ import annotations

import re
from typing import Any

from sureframe.storage.keys.redaction import redact

_URL_IN_TEXT = re.compile(r"""(?<![\w+.-])[a-zA-Z][\w+.-]+://[^\s"<>]+""")


def without_secrets(value: Any) -> Any:
    """The value with each URL in it replaced by its key, however deep in text, lists and objects it lies."""
    if isinstance(value, str):
        if "://" not in value:
            return value
        return _URL_IN_TEXT.sub(lambda found: redact(found[0]), value)
    if isinstance(value, dict):
        return {name: without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if isinstance(value, tuple):
        return tuple(without_secrets(item) for item in value)
    return value
