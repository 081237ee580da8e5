"""Defines what all reports have in common."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import islice
from math import isfinite
from reprlib import Repr
from typing import Any

from lorafold.adapters.adapter import Adapter
from lorafold.wording import counted

VERSION = 1  # of the JSON. Fields may be added within a version, but never changed or removed.
_WIDTH = 100
_SHORT = Repr()
_SHORT.maxstring = 60


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields that the report of every command has."""

    version: int = VERSION
    warnings: tuple[str, ...] = ()
    # The commit that each Hub repository was read at, by `org/name` or `org/name@revision`.
    hub_commits: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __init_subclass__(cls) -> None:
        """Keeps `dataclass` from giving each report a `repr` with all its modules."""
        cls.__repr__ = Report.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        """Returns a few lines, with the length of each long list, and without empty fields."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        del values["version"]
        lines = [f"{type(self).__name__}("]
        for entry in (f"{k}={_brief(v)}," for k, v in values.items() if v not in (None, (), {})):
            if len(lines[-1]) + len(entry) >= _WIDTH:
                lines.append("   ")
            lines[-1] += entry if lines[-1].endswith("(") else f" {entry}"
        return "\n".join(lines).removesuffix(",") + ")"

    def as_dict(self) -> dict[str, Any]:
        """Returns the report as `--json` prints it, which is without any result in memory."""
        return {f.name: _plain(getattr(self, f.name)) for f in fields(self) if f.repr}


@dataclass(frozen=True)
class UsedAdapter:
    """An input adapter as a report lists it."""

    source: str
    dialect: str
    strength: float

    @staticmethod
    def all_of(weighted: Iterable[tuple[Adapter, float]]) -> tuple[UsedAdapter, ...]:
        """Returns the entries for a list of adapters with their strengths."""
        return tuple(UsedAdapter(a.label, a.dialect, strength) for a, strength in weighted)


def unreported() -> Any:
    """Returns a field for a result in memory, which JSON, `repr` and `==` leave out."""
    return field(default=None, repr=False, compare=False)


def _brief(value: object) -> str:
    if isinstance(value, tuple | list | Mapping):
        return f"<{counted(len(value), 'item')}>"
    if is_dataclass(value):
        numbers = (f"{k}={_brief(v)}" for k, v in vars(value).items() if isinstance(v, float))
        return f"<{', '.join(islice(numbers, 3)) or '...'}>"
    return f"{value:.4g}" if isinstance(value, float) else _SHORT.repr(value)


def _plain(value: object) -> Any:
    """Returns a value in JSON's types. A float that is not finite becomes None."""
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list | set):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else repr(value)
