"""Defines `lorafold compat`, which takes the flags of the scripts that lorafold replaces.

Each script has a module here, whose `main` parses that script's flags.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NoReturn

import typer

import lorafold
from lorafold.cli import merge
from lorafold.cli.help import help_page
from lorafold.cli.parsing import Group, suggestion
from lorafold.cli.progress import progress_bar
from lorafold.cli.terminal import print_notice, show
from lorafold.errors import UsageError

_NOTE = "Like the original script, it replaces an existing output."


class Parser(argparse.ArgumentParser):
    """The argument parser of one replaced script, whose help and errors are like lorafold's own."""

    def __init__(self, script: str, page: str) -> None:
        """`page` has a summary, examples and notes, as a command's docstring does."""
        super().__init__(f"lorafold compat {script}", description=f"{page}\n{_NOTE}")

    def flag(self, name: str, text: str, metavar: str, **settings: Any) -> None:
        """Adds an option, which may be spelled both `--a_b` and `--a-b`."""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self.add_argument(*spellings, help=text, metavar=metavar, **settings)

    def switch(self, name: str, text: str) -> None:
        """Adds an option that is given alone, or with `=True` or `=False`."""
        self.flag(name, text, "", nargs="?", const=True, default=False, type=boolean)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Returns the values of the flags, or raises `UsageError`."""
        flags, extra = self.parse_known_args(arguments)
        if extra:
            known = [flag for action in self._actions for flag in action.option_strings]
            if hint := suggestion(extra[0].partition("=")[0], known):
                raise UsageError(f"{self.prog} does not take {extra[0]}; {hint}")
            self.error(f"{self.prog} does not take {extra[0]}")
        return flags

    def format_help(self) -> str:
        """Returns the help, with what is required before the other options."""
        built_in, *actions = self._actions
        required = [_entry(action) for action in actions if action.required]
        others = [_entry(action) for action in actions if not action.required]
        others.append((", ".join(built_in.option_strings), "Show this help."))
        usage = " ".join([self.prog, *(term for term, _ in required), "[OPTIONS]"])
        sections = {"Required": required, "Options": others}
        return help_page(self.description or "", usage, sections) + "\n"

    def error(self, message: str) -> NoReturn:
        """Raises `UsageError`. Of a flag's two spellings, the message keeps the script's own."""
        for action in self._actions:
            if flags := action.option_strings:
                message = message.replace("/".join(flags), flags[0])
        message = message.replace("the following arguments are required:", "the command also needs")
        raise UsageError(f"{message.removeprefix('argument ')}; see `{self.prog} --help`")


def _entry(action: argparse.Action) -> tuple[str, str]:
    """Returns a flag or an argument as it is typed, and its help."""
    return " ".join([*action.option_strings[:1], str(action.metavar)]).strip(), action.help or ""


def boolean(text: str) -> bool:
    """Reads `true`, `false`, `1` or `0`. argparse names this function in its error message."""
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "1")


def run_merge(
    base: str, adapter: str, output: str, *, assumed: str, alpha_source: str = "", **options: Any
) -> "lorafold.MergeReport":
    """Merges, shows the report and what was `assumed` in the user's place, and returns the report.

    Like the original scripts, it replaces an existing output. `alpha_source` tells the user
    where the `alpha` option came from, since these commands have no `--alpha`.
    """
    try:
        with progress_bar(quiet=False) as progress:
            report = lorafold.merge(base, adapter, output, force=True, progress=progress, **options)
    except lorafold.LorafoldError as error:
        if " --" in str(error):
            raise type(error)(
                f"{error} (for those options, use `lorafold merge` itself)"
            ) from error
        raise
    if alpha_source:
        modules = (
            replace(module, scale_source=module.scale_source.replace("--alpha", alpha_source))
            for module in report.modules
        )
        report = replace(report, modules=tuple(modules))
    show(report, merge.lines)
    if assumed:
        print_notice("assumed", assumed)
    return report


SCRIPTS = {
    "rwkv-merge": "Merge an adapter, with the flags of RWKV's merge script.",
    "lit-llama": "Merge an adapter, as lit-llama's convert_lora_weights.py does.",
    "mmpretrain": "Merge an adapter, as mmpretrain's merge_lora_weight.py does.",
    "low-rank-lora": "Lower the rank of an adapter on the Hub by random projection.",
    "kohya-resize": "Resize an adapter, as kohya's resize_lora.py does.",
}

app = typer.Typer(
    cls=Group,
    help="""Run with the flags of a script that lorafold replaces.

    Examples:
      # Resize with the flags of kohya's resize_lora.py
      lorafold compat kohya-resize --model style.safetensors --save_to b.pt
      # See the flags that one script takes
      lorafold compat rwkv-merge --help
    """,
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
