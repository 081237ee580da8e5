"""All that a program can rely on: names, signatures, options and report fields.

A release may add to `public_surface.txt`, but never change or remove a line of it.
`python -m tests.test_public_surface` prints today's.
"""

import dataclasses
import inspect
import re
import sys
import typing
from pathlib import Path

import torch
import typer

import lorafold
from lorafold.cli import app, compat

ROOT = Path(__file__).parents[1]


def fields_of(kind, prefix):
    """As `Report.field.field: type`, in which the names of inner records play no part."""
    hints = typing.get_type_hints(kind, localns={"torch": torch})
    for field in dataclasses.fields(kind):
        hint = hints[field.name]
        text = hint.__name__ if type(hint) is type else str(hint)
        text = re.sub(r"typing\.|collections\.abc\.", "", re.sub(r"lorafold[\w.]+", "record", text))
        inner = [part for part in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(part)]
        text = "record" if hint in inner else text
        yield f"{prefix}.{field.name}: {text}" + ("" if field.repr else " (not in JSON)")
        for part in inner:
            yield from fields_of(part, f"{prefix}.{field.name}")


def surface():
    for name in lorafold.__all__:
        value = getattr(lorafold, name)
        yield f"lorafold.{name}"
        if dataclasses.is_dataclass(value):
            yield from sorted(fields_of(value, name))
        elif inspect.isfunction(value):
            for place, entry in enumerate(inspect.signature(value).parameters.values()):
                where = "keyword" if entry.kind is entry.KEYWORD_ONLY else place
                yield f"{name}({where}) {entry.replace(annotation=entry.empty)}"
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for entry in command.params:
            is_argument = entry.param_type_name == "argument"
            flags = [] if is_argument else [*entry.opts, *entry.secondary_opts]
            yield " ".join(filter(None, ["$ lorafold", name, *flags, entry.metavar]))
    yield from (f"$ lorafold compat {script}" for script in compat.SCRIPTS)


def manual():
    return "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == (ROOT / "tests/public_surface.txt").read_text().splitlines()


def test_the_manual_has_every_report_field():
    words = set(re.findall(r"`(\w+)`", manual()))
    fields = {found[1] for line in surface() if (found := re.match(r"\w+Report\S*\.(\w+):", line))}
    assert fields and fields - words == set()


def test_the_manual_has_every_option():
    flags = set(re.findall(r"--[\w-]+", " ".join(surface())))
    assert flags and flags - set(re.findall(r"--[\w-]+", manual())) == set()


if __name__ == "__main__":
    sys.stdout.writelines(f"{line}\n" for line in surface())
