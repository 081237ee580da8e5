"""Lays out a page of help: a summary, examples, the usage, and options under headings."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lorafold.cli.terminal import columns, wrapped

Entries = Sequence[tuple[str, str]]  # each is what a user types, and what it means

_WIDEST = 80
_TERM_WIDTH = 24  # a longer term gets a line of its own


def help_page(docstring: str, usage: str, sections: Mapping[str, Entries]) -> str:
    """Returns the help of a command.

    The docstring has a summary, then a paragraph of examples that is shown as it is, and then any
    notes. `sections` has the arguments and the options by heading.
    """
    summary, examples, *notes = inspect.cleandoc(docstring).split("\n\n")
    terms = [term for entries in sections.values() for term, _ in entries]
    indent = 4 + max(len(term) for term in terms if len(term) <= _TERM_WIDTH)
    paragraphs: list[Iterable[str]] = [
        _lines(summary),
        [examples],
        _lines(f"Usage: {usage}", indent="  "),
        *map(_lines, notes),
        *([f"{title}:", *_list(entries, indent)] for title, entries in sections.items() if entries),
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def _list(entries: Entries, indent: int) -> Iterator[str]:
    for term, meaning in entries:
        is_long = len(term) > _TERM_WIDTH
        yield from [f"  {term}"] * is_long
        yield from _lines(meaning, ("" if is_long else f"  {term}").ljust(indent), " " * indent)


def _lines(text: str, first_indent: str = "", indent: str = "") -> list[str]:
    """Wraps text, and keeps a default's value on the line of its label."""
    glued = text.replace("Default: ", "Default:\xa0")
    lines = wrapped(glued, first_indent, indent, min(columns(), _WIDEST))
    return [line.replace("\xa0", " ") for line in lines]
