"""Which modules a command uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from lorafold.adapters.patterns import Pattern
from lorafold.errors import UsageError
from lorafold.layouts.diffusion.components import address_of

Patterns = str | Sequence[str] | None


def _compiled(patterns: Patterns, option: str) -> list[Pattern]:
    texts = patterns if isinstance(patterns, list | tuple) else [patterns] * (patterns is not None)
    return [Pattern(cast(str, text), option, UsageError) for text in texts]


class Selection:
    """--only and --skip, searched for in a module's name and in the names of its targets."""

    def __init__(self, only: Patterns = None, skip: Patterns = None) -> None:
        self._only, self._skip = _compiled(only, "--only"), _compiled(skip, "--skip")

    def takes(self, *names: str) -> bool:
        if any(pattern.found_in(name) for pattern in self._skip for name in names):
            return False
        return not self._only or any(p.found_in(name) for p in self._only for name in names)

    def component_of(self, parameter: str) -> list[str]:
        """So that `denoiser` and `text_encoder` mean the same under every trainer's prefixes."""
        is_used = self._only or self._skip
        return list(filter(None, [address_of(parameter).component])) if is_used else []

    def warnings(self, skipped: Sequence[str]) -> list[str]:
        idle = self._skip and not skipped
        return ["--skip matches no module, so none was left out"] if idle else []
