"""Gives typer's commands lorafold's own help, and its own messages for wrong usage."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from lorafold.cli.help import Entries, help_page
from lorafold.cli.options import FORMATS, HEADINGS, dialect_names
from lorafold.cli.terminal import print_notice
from lorafold.errors import UsageError
from lorafold.wording import listed

_ParserError: Any = typer.BadParameter.__base__  # of all wrong usage; typer does not export it
_WANTED = {"N": "a whole number, such as 8", "SHARE": "a number, such as 0.1 for 10%"}
_BUILT_IN = {
    "help": "Show this help.",
    "install_completion": "Set up your shell to complete commands and options.",
    "show_completion": "Print the script that does so, to install it yourself.",
}


class Command(TyperCommand):
    """A command whose options stand under headings, with its common ones first."""

    allow_extra_args = True  # `parse_args` refuses them, with a hint

    @property
    def _arguments(self) -> list[Any]:
        return [entry for entry in self.params if entry.param_type_name == "argument"]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Writes the help. Options that no heading lists go under the last one."""
        left = {e.name: e for e in self.get_params(ctx) if e not in self._arguments}
        sections = {"Arguments": [(entry.metavar, entry.help) for entry in self._arguments]}
        for title, names in {"Common options": vars(self.callback)["common"], **HEADINGS}.items():
            sections[title] = [_entry(left.pop(name)) for name in names.split() if name in left]
        sections[title] += map(_entry, left.values())
        formatter.write(help_page(self.help or "", self._usage(ctx), sections))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parses the command line, and raises `UsageError` if it is wrong."""
        if ctx.resilient_parsing:  # the shell is completing a line that is not finished
            return super().parse_args(ctx, args)
        self._warn_of_repeats(args)
        try:
            extra = super().parse_args(ctx, args)
        except _ParserError as error:
            raise UsageError(self._problem(ctx, error)) from None
        if extra:
            writes = any(entry.name == "output" for entry in self.params)
            hint = "an output goes after -o, as in" if writes else "the usage is"
            raise UsageError(f"{extra[0]!r} is one argument too many; {hint} `{self._usage(ctx)}`")
        return extra

    def _usage(self, ctx: Any) -> str:
        output = ["-o OUT"] * any(entry.name == "output" for entry in self.params)
        output = ["[-o OUT]"] if self.name == "metadata" else output
        arguments = (entry.metavar for entry in self._arguments)
        return " ".join([ctx.command_path, *arguments, *output, "[OPTIONS]"])

    def _warn_of_repeats(self, args: list[str]) -> None:
        """Warns of a repeated option, which a user may think gives each adapter its own value."""
        typed = [word.partition("=")[0] for word in args]
        for entry in self.params:
            is_repeated = sum(map(typed.count, entry.opts)) > 1
            if is_repeated and not entry.multiple and entry not in self._arguments:
                message = f"{entry.opts[0]} is repeated, and only the last one counts"
                print_notice("warning", message)

    def _problem(self, ctx: Any, error: Any) -> str:
        """Returns what to tell the user of one of typer's errors."""
        options: dict[str, Any] = {flag: entry for entry in self.params for flag in entry.opts}
        if entry := getattr(error, "param", None):
            if entry in self._arguments:
                return f"{entry.metavar} is missing; the usage is `{self._usage(ctx)}`"
            return f"{entry.opts[0]} takes {_WANTED.get(entry.metavar, 'a number, such as 0.1')}"
        if not (flag := getattr(error, "option_name", None)):
            return f"{error.format_message().rstrip('.')}; {_see_help(ctx)}"
        if hasattr(error, "possibilities"):
            return _unknown_option(ctx, flag, options)
        metavar = options[flag].metavar if flag in options else None
        return (
            f"{flag} needs a value, as in {flag} {metavar}" if metavar else f"{flag} takes no value"
        )


class Group(TyperGroup):
    """A command that only names further commands."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Writes the help, with the summary of each command."""
        commands = self.commands.items()
        sections: dict[str, Entries] = {
            "Commands": [(name, (own.help or "").partition("\n")[0]) for name, own in commands],
            "Options": [_entry(entry) for entry in self.get_params(ctx)],
        }
        formatter.write(help_page(self.help or "", f"{ctx.command_path} COMMAND ...", sections))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parses what stands before the command, and raises `UsageError` for a wrong option."""
        try:
            return super().parse_args(ctx, args)
        except _ParserError as error:
            if not hasattr(error, "possibilities"):
                raise
            raise UsageError(
                f"{ctx.command_path} has no option {error.option_name}; a command's options go "
                f"after its name, and `{ctx.command_path} --help` lists the commands"
            ) from None

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Finds the command, and raises `UsageError` if there is none of that name."""
        if args[0] not in self.commands and not ctx.resilient_parsing:
            hint = suggestion(args[0], self.commands) or f"it has {listed(self.commands)}"
            raise UsageError(f"{ctx.command_path} has no command {args[0]!r}; {hint}")
        return super().resolve_command(ctx, args)


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Returns a question that offers the nearest known word, or "" if none is near."""
    near = get_close_matches(typed, list(known), n=1, cutoff=0.75)
    return f"did you mean {near[0]}?" if near else ""


def _unknown_option(ctx: Any, flag: str, known: Iterable[str]) -> str:
    problem = f"{ctx.info_name} has no option {flag}"
    commands = ctx.parent.command.commands.items()
    if owners := [name for name, own in commands if any(flag in e.opts for e in own.params)]:
        return f"{problem}, which belongs to {listed(owners)}; {_see_help(ctx)}"
    if flag[1:2].isdigit():
        return f"{problem}; a negative strength goes after its adapter, as in ADAPTER:-0.5"
    return f"{problem}; {suggestion(flag, known) or _see_help(ctx)}"


def _see_help(ctx: Any) -> str:
    return f"`{ctx.command_path} --help` lists its options"


def _entry(option: Any) -> tuple[str, str]:
    """Returns an option as it is typed, and its help."""
    flags = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    text = _BUILT_IN.get(option.name, option.help)
    if FORMATS in text:  # only now, since listing them imports their writers
        *others, last = dialect_names()
        text = text.replace(FORMATS, f"{', '.join(others)} or {last}")
    return f"{flags} {option.metavar or ''}".rstrip(), text
