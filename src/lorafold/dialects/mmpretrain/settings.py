"""Reads the settings of the adapted backbone from an mmpretrain config, and checks their types."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from lorafold.adapters.adapter import Scale
from lorafold.adapters.patterns import Pattern
from lorafold.dialects.mmpretrain.expressions import UnknownValue
from lorafold.errors import InputError
from lorafold.limits import LARGEST_NUMBER

NUMBER = (int, float)


@dataclass(frozen=True)
class ConfigNode:
    """A dict at any depth of a config, whose values are checked when they are asked for.

    `label` is what messages call the config.
    """

    entries: dict[str, Any]
    label: str

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = None) -> Any:
        """Returns the value of a key, or `default` if it is absent or None.

        A value of another type than `kinds` is refused, as is one that only running the config
        would give.
        """
        return self._checked(key, self.entries.get(key), kinds, default)

    def _checked(self, key: str, value: Any, kinds: type | tuple[type, ...], default: Any) -> Any:
        if isinstance(value, UnknownValue):
            raise InputError(
                f"{key}, on {value.place}, cannot be read without running the config, which "
                "lorafold never does; write its value out"
            )
        if value is not None and not isinstance(value, kinds):
            raise InputError(f"{self.label}: {key} cannot be a {type(value).__name__}")
        return default if value is None else value

    def inner(self, *keys: str) -> ConfigNode:
        """Returns the dict that these keys lead to, which is empty if one of them is absent."""
        found = ConfigNode(self.get(keys[0], dict, {}), self.label)
        return found.inner(*keys[1:]) if keys[1:] else found

    def listed(self, key: str) -> list[ConfigNode]:
        """Returns the dicts that are listed under a key. A single dict counts as a list of one."""
        value = self.get(key, (dict, list, tuple), [])
        items = [value] if isinstance(value, dict) else value
        return [ConfigNode(self._checked(key, item, dict, {}), self.label) for item in items]

    @property
    def type(self) -> str:
        """The name of the class that it configures, without a scope such as `mmpretrain.`."""
        return str(self.get("type", str, "")).rpartition(".")[2]

    @property
    def pretrained(self) -> ConfigNode:
        """The `init_cfg` entry that names a backbone's pretrained checkpoint, or an empty node."""
        entries = self.inner("module").listed("init_cfg")
        return next((e for e in entries if e.get("checkpoint", str)), ConfigNode({}, self.label))

    def scale_of(self, name: str, rank: int, source: str) -> Scale:
        """Returns the scale that a backbone's `targets` give to the module `name`.

        As in mmpretrain, the first target wins that matches all of the name as a regex, or that is
        a plain ending of it. Alpha is left open if none does, or if its rank is not the factors'
        `rank`. `source` says where the config came from, for reports.
        """
        for target in self.listed("targets"):
            text = target.get("type", str, "")
            pattern = Pattern(f"^(?:{text})$", f"{self.label}: the target {text!r}")
            if name.endswith(text) or pattern.found_in(name):
                declared = target.get("rank", int, self.get("rank", int, 0))
                alpha = target.get("alpha", NUMBER, self.get("alpha", NUMBER, 1))
                if declared == rank and abs(alpha) < LARGEST_NUMBER:
                    return Scale(source, alpha, rank)
                conflict = f"gives {name} rank {declared}, but its factors have rank {rank}"
                return Scale(f"{self.label} {conflict}", None, rank)
        return Scale(f"no target in {self.label} selects {name}", None, rank)


def exact_target(name: str, rank: int, alpha: float) -> dict[str, object]:
    """Returns an entry of `targets` that gives exactly one module its rank and alpha.

    The name is put in parentheses, so that it cannot be a plain ending of another module's name.
    """
    return {"type": f"({re.escape(name)})", "alpha": alpha, "rank": rank}
