"""Every command takes -h, and its help has an example that the command accepts."""

import re

import pytest
import typer
from typer.testing import CliRunner

from sureframe.cli.app import app


def commands(command, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*path, name))


COMMANDS = dict(commands(typer.main.get_command(app)))


@pytest.mark.parametrize("path", COMMANDS, ids=" ".join)
def test_help_has_an_example_that_parses(path):
    done = CliRunner().invoke(app, [*path, "-h"], env={"COLUMNS": "80", "NO_COLOR": "1"})
    assert done.exit_code == 0
    words = tuple(re.search(r"Example:\s+sureframe (.*)\s*\Z", done.stdout)[1].split())
    assert words[: len(path)] == path
    innermost = max((one for one in COMMANDS if words[: len(one)] == one), key=len)
    assert COMMANDS[innermost].make_context("", list(words[len(innermost) :])).params
