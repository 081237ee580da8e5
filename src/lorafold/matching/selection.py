"""Chooses the modules that a command uses, by --only and --skip."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from lorafold.adapters.patterns import Pattern
from lorafold.architectures.core.components import T5, module_path_of
from lorafold.errors import UsageError

Patterns = str | Sequence[str] | None


def _compiled(patterns: Patterns, option: str) -> dict[str, Pattern]:
    texts = patterns if isinstance(patterns, list | tuple) else [patterns] * (patterns is not None)
    return {f"{option} {text}": Pattern(cast(str, text), option, UsageError) for text in texts}


class Selection:
    """The patterns of --only and --skip, with a record of those that have matched nothing yet."""

    def __init__(self, only: Patterns = None, skip: Patterns = None) -> None:
        self._only, self._skip = _compiled(only, "--only"), _compiled(skip, "--skip")
        self._unmatched = dict.fromkeys([*self._only, *self._skip])
        self.has_patterns = bool(self._unmatched)

    def takes(self, *names: str) -> bool:
        """Says whether a module is used, given its own name and the names of its targets."""
        is_chosen, is_skipped = self._finds(self._only, names), self._finds(self._skip, names)
        return (is_chosen or not self._only) and not is_skipped

    def skips(self, name: str) -> bool:
        """Says whether --skip names a part of a module that is used, such as its bias."""
        return self._finds(self._skip, [name])

    def _finds(self, patterns: Mapping[str, Pattern], names: Sequence[str]) -> bool:
        found = [option for option, p in patterns.items() if any(map(p.found_in, names))]
        for option in found:
            self._unmatched.pop(option, None)
        return bool(found)

    def component_of(self, parameter: str) -> list[str]:
        """Returns a parameter's component as further names to search, or [] if none is needed.

        That makes `denoiser` and `text_encoder` mean the same under every trainer's prefixes.
        """
        component = self.has_patterns and module_path_of(parameter).component
        if component == T5:  # kohya's `lora_te3_` does not say that this is a text encoder
            return [T5, "text_encoder_t5"]
        return [component] if component else []

    def warnings(self) -> list[str]:
        """Names each pattern that was found in none of the names that `takes` has been given."""
        return [
            f"{option} matches no module, and so has no effect; `lorafold inspect --json` lists "
            "the modules' names"
            for option in self._unmatched
        ]
