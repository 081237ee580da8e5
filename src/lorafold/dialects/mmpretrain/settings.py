"""What a config says about the adapted backbone."""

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
    """A dict in a config."""

    entries: dict[str, Any]
    label: str

    def get(self, key: str, kinds: type | tuple[type, ...], default: Any = None) -> Any:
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
        found = ConfigNode(self.get(keys[0], dict, {}), self.label)
        return found.inner(*keys[1:]) if keys[1:] else found

    def listed(self, key: str) -> list[ConfigNode]:
        """A lone dict is a list of one."""
        value = self.get(key, (dict, list, tuple), [])
        items = [value] if isinstance(value, dict) else value
        return [ConfigNode(self._checked(key, item, dict, {}), self.label) for item in items]

    @property
    def type(self) -> str:
        return str(self.get("type", str, "")).rpartition(".")[2]

    @property
    def pretrained(self) -> ConfigNode:
        """Of a backbone: the entry that names its pretrained checkpoint."""
        entries = self.inner("module").listed("init_cfg")
        return next((e for e in entries if e.get("checkpoint", str)), ConfigNode({}, self.label))

    def scale_of(self, name: str, rank: int, source: str) -> Scale:
        """Of a backbone: the first target that is all of the name, or any ending of it, wins."""
        for target in self.listed("targets"):
            text = target.get("type", str, "")
            pattern = Pattern(f"^(?:{text})$", f"{self.label}: the target {text!r}")
            if name.endswith(text) or pattern.found_in(name):
                declared = target.get("rank", int, self.get("rank", int, 0))
                alpha = target.get("alpha", NUMBER, self.get("alpha", NUMBER, 1))
                if declared == rank and abs(alpha) < LARGEST_NUMBER:
                    return Scale(source, alpha, rank)
                doubt = f"gives {name} rank {declared}, but its factors have rank {rank}"
                return Scale(f"{self.label} {doubt}", None, rank)
        return Scale(f"no target in {self.label} selects {name}", None, rank)


def exact_target(name: str, rank: int, alpha: float) -> dict[str, object]:
    """The brackets keep it from being a plain ending of another name."""
    return {"type": f"({re.escape(name)})", "alpha": alpha, "rank": rank}
