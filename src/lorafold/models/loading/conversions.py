"""Holds the rules of transformers' conversion mapping as plain data, and renames keys by them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

_BLOCK_PAIR = re.compile(r"layers\.(\d+)\.(mixer|attn_alpha|mlp_alpha)(?![^.])")


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One step by which transformers rearranges stored tensors, with its own names for all."""

    name: str  # the name of transformers' class, such as `Chunk`
    dim: int = 0
    dim0: int = 0
    dim1: int = 0
    check_dims: bool = False
    inverse: bool = False
    subconfig_key: str | None = None
    permute_layer_names: list[str] | None = None
    stack_dim: int = 0
    concat_dim: int = 0

    @classmethod
    def of(cls, operation: Any) -> Self:
        """Describes one of transformers' operations."""
        settings: dict[str, Any] = {
            f.name: getattr(operation, f.name, f.default) for f in fields(cls)
        }
        settings["name"] = type(operation).__name__
        return cls(**settings)


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """A rule that turns the stored keys that fit its regexes into keys in memory."""

    kind: str  # the name of transformers' class, such as `WeightRenaming`
    sources: Sequence[str]
    targets: Sequence[str]
    operations: Sequence[Operation] = ()  # none if it only renames
    offset: int = 0  # is added to the number that the regex captures
    scopes: tuple[str, ...] = ("",)  # it acts below the first of these prefixes that a key has
    config: Mapping[str, Any] | None = None  # that of the sub-model which it is for

    def apply(self, key: str) -> tuple[str, int] | None:
        """Returns the new key and the index of the source that fits, or None if none does.

        A rule with several results gives the key of the first.
        """
        scope = next((scope for scope in self.scopes if key.startswith(scope)), None)
        if scope is None:
            return None
        rest = key[len(scope) :]
        fits = [(found, i) for i, regex in self._regexes if (found := regex.search(rest))]
        if not fits:
            return None
        found, index = min(fits, key=lambda fit: fit[0].start())
        target = self.targets[index if self.kind == "GroupWeightRename" else 0]
        if r"\1" in target:
            captured = str(int(found[1]) + self.offset) if self.offset else found[1]
            target = target.replace(r"\1", captured)
        return scope + rest.replace(found[0], target, 1), index

    @cached_property
    def _regexes(self) -> list[tuple[int, re.Pattern[str]]]:
        """The sources, longest first. In them `*.` is any segments, and a last word is whole."""
        return [
            (i, re.compile(source.replace("*.", r".*\.") + r"(?!\w)" * source[-1].isalnum()))
            for i, source in sorted(enumerate(self.sources), key=lambda item: -len(item[1]))
        ]


def renamed_keys(keys: Iterable[str], renamings: Iterable[Conversion]) -> list[str]:
    """Returns the keys after each renaming in turn."""
    result = list(keys)
    for renaming in renamings:
        result = list(_RENAMERS.get(renaming.kind, _each)(renaming, result))
    return result


def _each(renaming: Conversion, keys: list[str]) -> Iterator[str]:
    for key in keys:
        yield new[0] if (new := renaming.apply(key)) else key


def _all_or_none(renaming: Conversion, keys: list[str]) -> Iterable[str]:
    """Applies a group of renamings only if its first fits, since names pass from one to another."""
    is_old = any(new and new[1] == 0 for new in map(renaming.apply, keys))
    return _each(renaming, keys) if is_old else keys


def _joined_pairs(renaming: Conversion, keys: list[str]) -> Iterator[str]:
    """Makes one block of each stored attention block and the MLP block that follows it."""

    def joined(found: re.Match[str]) -> str:
        block, is_mlp = divmod(int(found[1]), 2)
        mixer = "mlp" if is_mlp else "self_attn"
        names = {"mixer": mixer, "attn_alpha": "lambda_1", "mlp_alpha": "lambda_2"}
        return f"layers.{block}.{names[found[2]]}"

    return (_BLOCK_PAIR.sub(joined, key, count=1) for key in keys)


_RENAMERS: dict[str, Callable[[Conversion, list[str]], Iterable[str]]] = {
    "GroupWeightRename": _all_or_none,
    "LayerPairCollapse": _joined_pairs,
}
