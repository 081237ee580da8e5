"""The command line: each command parses, calls the library, and shows its report."""

import gc
import os
import signal
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from lorafold.cli import (
    combine,
    compare,
    compat,
    convert,
    extract,
    inspect,
    merge,
    metadata,
    resize,
    shrink,
    verify,
)
from lorafold.cli.parsing import Command, Group
from lorafold.cli.progress import interrupt
from lorafold.cli.terminal import print_notice
from lorafold.errors import LorafoldError, UsageError

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (
    inspect,
    merge,
    verify,
    resize,
    extract,
    combine,
    convert,
    shrink,
    compare,
    metadata,
):
    app.command(_module.__name__.rpartition(".")[2], cls=Command)(_module.command)
app.add_typer(compat.app, name="compat")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"lorafold {version('lorafold')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Merge, resize, extract, combine and convert LoRA adapters, and shrink models.

    Examples:
      # See what an adapter is
      lorafold inspect my-adapter
      # Merge it into its base model
      lorafold merge HuggingFaceTB/SmolLM2-135M my-adapter -o merged
      # See the examples and options of one command
      lorafold resize --help
    """


def run() -> None:
    """Runs the command in `sys.argv`, and shows an error as one message.

    It exits with 0 when done, 1 when refused or failed, 2 on wrong usage and 130 if interrupted.
    """
    try:
        app(prog_name="lorafold")
    except LorafoldError as error:
        print_notice("error", str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:  # as when the help goes to a full disk
        place = f"{error.filename}: " if error.filename else ""
        print_notice("error", f"{place}{error.strerror or error}")
        sys.exit(1)


def main() -> None:
    """Calls `run`, with the signal handlers and other settings that suit a process of its own."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    if isinstance(sys.stdout, TextIOWrapper):  # a pipe on Windows cannot take every name
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(200_000)  # importing torch, and planning, make many objects and no garbage
    try:
        run()
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # the status is settled
            signal.signal(number, signal.SIG_IGN)
        _drop_unprintable_text()
        gc.freeze()  # spares the collector a last walk through torch's objects


def _drop_unprintable_text() -> None:
    """Keeps Python from trying again at its exit, and complaining, where stdout has failed."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
