"""The command's entry point."""

from __future__ import annotations

import io
import os
import sys
from typing import Annotated

import typer

from sureframe.cli import doctor, jobs, probe, quarantine, report, sample, terminal
from sureframe.cli.examples import example_of
from sureframe.errors import SureframeError
from sureframe.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=example_of(""),
)
for command in (sample.sample, probe.probe, jobs.scan, report.report, jobs.prepare, doctor.doctor):
    app.command(epilog=example_of(command.__name__))(command)
app.add_typer(quarantine.app, name="quarantine")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"sureframe {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Exact, uniformly sampled frames from flaky, mixed video datasets.

    Exit 0: the job finished. 1: nothing was usable, or --strict met a bad file. 2: usage or environment.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="sureframe")
    except (SureframeError, ValueError) as error:
        terminal.note(f"error: {error}")
    except OSError as error:
        where = ""
        if isinstance(error.filename, str | bytes):
            where = f"{os.fsdecode(error.filename)}: "
        terminal.note(f"error: {where}{error.strerror or error}")
    sys.exit(2)
