"""Defines `lorafold compat`, which takes the flags of the scripts that lorafold replaces.

Each script has a module here, whose docstring is the description in its help.
"""

import argparse
from importlib import import_module
from typing import Any

import typer

import lorafold
from lorafold.cli import merge
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import print_notice, show


class Parser(argparse.ArgumentParser):
    """The argument parser of one replaced script, whose help ends with an example."""

    def __init__(self, script: str, description: str | None, example: str) -> None:
        program = f"lorafold compat {script}"
        super().__init__(program, description=description, epilog=f"Example: {program} {example}")

    def flag(self, name: str, text: str, **settings: Any) -> None:
        """Adds an option, which may be spelled both `--a_b` and `--a-b`."""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self.add_argument(*spellings, help=text, **settings)

    def switch(self, name: str, text: str) -> None:
        """Adds an option that is given alone, or with `=True` or `=False`."""
        self.flag(name, text, nargs="?", const=True, default=False, type=boolean, metavar="BOOL")


def boolean(text: str) -> bool:
    """Reads `true`, `false`, `1` or `0`. argparse names this function in its error message."""
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "1")


def run_merge(
    base: str, adapter: str, output: str, *, assumed: str, **options: Any
) -> "lorafold.MergeReport":
    """Merges, shows the report and what was `assumed` in the user's place, and returns the report.

    Like the original scripts, it replaces an existing output.
    """
    try:
        with progress_bar(quiet=False) as progress:
            report = lorafold.merge(base, adapter, output, force=True, progress=progress, **options)
    except lorafold.LorafoldError as error:
        if " --" in str(error):
            raise type(error)(f"{error} (these are options of `lorafold merge`)") from error
        raise
    show(report, merge.lines)
    print_notice("assumed", assumed)
    return report


SCRIPTS = {
    "rwkv-merge": "Merge an RWKV adapter, with a schedule for alpha.",
    "lit-llama": "lit-llama's convert_lora_weights.py.",
    "mmpretrain": "mmpretrain's merge_lora_weight.py.",
    "low-rank-lora": "Random projection of an adapter on the Hub.",
    "kohya-resize": "kohya's resize_lora.py.",
}

app = typer.Typer(
    help="Run with the flags of a script that lorafold replaces.\n\n\b\nExample:\n"
    "  lorafold compat kohya-resize --model style.safetensors --save_to b.pt",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _run_script(context: typer.Context) -> None:
    """Hands the arguments to the script's module, which parses them with argparse as it did."""
    import_module(f"{__name__}.{str(context.info_name).replace('-', '_')}").main(context.args)


for _name, _summary in SCRIPTS.items():
    _settings = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(_name, help=_summary, add_help_option=False, context_settings=_settings)(
        _run_script
    )
