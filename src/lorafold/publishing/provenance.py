"""The recipe that a result carries: the command, the inputs and the options that made it.

The code calls it `Provenance`, since a `Recipe` in `merging/` describes one tensor.
"""

from __future__ import annotations

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeAlias

from lorafold.adapters.metadata import RECIPE
from lorafold.errors import InputError
from lorafold.storage.files import parse_json_object

KEY = RECIPE  # in the header of a safetensors or GGUF file
VERSION = 1  # Fields may be added within a version, but never changed or removed.
OptionValue: TypeAlias = "str | int | float | bool | tuple[str, ...]"

_SHORT_COMMIT = 7
_IN_MEMORY = "IN_MEMORY"  # stands in a command line for an input that was no file
_POSITIONAL = {"adapter", "tuned", "model"}
_BASE_COMES_FIRST = {"merge", "extract"}


@dataclass(frozen=True, kw_only=True)
class RecordedInput:
    """One input of a recipe, named in a way that tells nothing about the machine."""

    role: str  # the argument that named it, such as `base`, `adapter` or `calibrate`
    name: str | None = None  # of a local file or folder, or the path within `repo`
    repo: str | None = None  # on the Hub
    commit: str | None = None
    strength: float | str | None = None  # of an adapter; a text is a curve
    alpha: float | str | None = None  # that was given for this adapter alone
    fingerprint: str | None = None  # tells a local adapter or config from another of its name

    def reference(self, commit_length: int | None = None) -> str:
        """Returns it as a command line names it, with any strength and alpha."""
        text = self.name or _IN_MEMORY
        if self.repo:
            revision = f"@{self.commit[:commit_length]}" if self.commit else ""
            text = f"{self.repo}{revision}/{self.name or ''}".rstrip("/")
        text += "" if self.strength in (None, 1) else f":{_spelled(self.strength)}"
        return text if self.alpha is None else f"{text}:alpha={_spelled(self.alpha)}"


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """How a file was made. Two calls that give the same result have equal records.

    A recipe that cannot be trusted has a `problem`, and no command, inputs or options.
    """

    version: int | None = VERSION
    command: str = ""
    inputs: tuple[RecordedInput, ...] = ()
    # Those that decide the result and differ from their defaults, by the names of their arguments.
    options: Mapping[str, OptionValue] = field(default_factory=dict, hash=False)
    problem: str | None = None

    def to_json(self) -> str:
        """Returns the text that is stored in a header."""
        inputs = [{k: v for k, v in asdict(one).items() if v is not None} for one in self.inputs]
        options = dict(sorted(self.options.items()))
        record = {"version": self.version, "command": self.command, "inputs": inputs}
        return json.dumps(record | {"options": options}, separators=(",", ":"))

    @staticmethod
    def from_json(text: object) -> Provenance:
        """Reads a stored recipe. One that is damaged or too new comes back with a `problem`."""
        try:
            record = parse_json_object(text if isinstance(text, str) else "", "the recipe")
            version = record.get("version")
            if type(version) is int and version > VERSION:
                problem = f"it has version {version}, which only a newer lorafold can read"
                return Provenance(version=version, problem=problem)
            return _checked(record)
        except (InputError, ValueError):
            return Provenance(version=None, problem="it is damaged, and cannot be read")

    def inputs_as(self, role: str) -> list[RecordedInput]:
        """Returns the inputs that have that role."""
        return [one for one in self.inputs if one.role == role]

    def command_line(self, commit_length: int | None = None) -> str:
        """Returns the command that makes the result again, without its `-o`."""
        return shlex.join(["lorafold", *self.command.split(), *self._words(commit_length)])

    @property
    def text(self) -> str:
        """The recipe for the terminal. It comes from a file, so control codes need escaping."""
        return self.problem or self.command_line(_SHORT_COMMIT)

    def _words(self, commit_length: int | None) -> Iterator[str]:
        if self.command.startswith("compat "):  # it keeps the flags of the script that it replaces
            named = [("model", one.reference(commit_length)) for one in self.inputs]
            for name, value in (*named, *sorted(self.options.items())):
                yield from (f"--{name}", _spelled(value))
            return
        for one in self.inputs:
            is_first = one.role == "base" and self.command in _BASE_COMES_FIRST
            if one.role not in _POSITIONAL and not is_first:
                yield f"--{_flag(one.role)}"
            yield one.reference(commit_length)
        for name, value in sorted(self.options.items()):
            if isinstance(value, bool):
                yield f"--{'' if value else 'no-'}{_flag(name)}"
                continue
            for item in value if isinstance(value, tuple) else [value]:
                yield from (f"--{_flag(name)}", _spelled(item))


def _flag(name: str) -> str:
    return name.rstrip("_").replace("_", "-")


def _spelled(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _checked(record: Mapping[str, Any]) -> Provenance:
    """Returns the record of a recipe's JSON, and raises ValueError if that has another form."""
    match record:
        case {"version": 1, "command": str(command), "inputs": [*inputs], "options": {**options}}:
            if command:
                return Provenance(
                    command=command,
                    inputs=tuple(map(_checked_input, inputs)),
                    options={str(name): _checked_option(value) for name, value in options.items()},
                )
    raise ValueError


def _checked_input(entry: object) -> RecordedInput:
    if not isinstance(entry, dict) or "role" not in entry:
        raise ValueError
    known = {f.name: entry[f.name] for f in fields(RecordedInput) if f.name in entry}
    for name, value in known.items():
        if not isinstance(value, str) and not (name in ("strength", "alpha") and _is_number(value)):
            raise ValueError
    return RecordedInput(**known)


def _checked_option(value: Any) -> OptionValue:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return tuple(value)
    if isinstance(value, str | int | float) and (isinstance(value, str) or _is_number(value)):
        return value
    raise ValueError


def _is_number(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
