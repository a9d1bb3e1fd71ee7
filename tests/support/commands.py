"""Runs a command in this process, for tests that don't need one of its own."""

import structlog
from typer.testing import CliRunner

from sureframe.cli.app import app


def command(*arguments, expect=0):
    """An error that the program would print with exit status 2 is raised, unless it is one of usage."""
    try:
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        structlog.reset_defaults()
    assert result.exit_code == expect, result.output
    return result
