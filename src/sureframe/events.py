"""Structured log events that leave the application's logging set-up alone."""

from __future__ import annotations

import logging
from typing import Literal

Level = Literal["debug", "info", "warning"]


def emit(level: Level, event: str, **fields: object) -> None:
    """Log through the application's structlog set-up, or else the ``sureframe`` standard logger.

    Unconfigured, structlog prints to stdout, which belongs to the application.
    """
    import structlog

    if structlog.is_configured():
        logger = structlog.get_logger("sureframe")
    else:
        standard = logging.getLogger("sureframe")
        if not standard.isEnabledFor(getattr(logging, level.upper())):
            return
        # Values are written as Python literals, so a file name can't forge a line or a colour code.
        logger = structlog.wrap_logger(
            standard, processors=[structlog.processors.KeyValueRenderer(key_order=["event"])]
        )
    try:
        getattr(logger, level)(event, **fields)
    except KeyError:
        if "message" not in fields:
            raise
        # The set-up passes fields as ``extra``, as render_to_log_kwargs does, and logging reserves that name.
        fields["detail"] = fields.pop("message")
        getattr(logger, level)(event, **fields)
