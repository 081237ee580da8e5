"""Describes what adapters do to one weight, in no dialect. Every dialect's writer starts here."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple

from lorafold.adapters.sums import FullRankSum, Term
from lorafold.architectures.core.components import ModulePath
from lorafold.architectures.core.name_tables import flat
from lorafold.errors import MismatchError
from lorafold.linalg.precision import Precision
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.wording import shape_text


class SourceName(NamedTuple):
    """The name, and the dialect, under which an input adapter had an update."""

    dialect: str  # empty if the key's prefix is not that of the adapter's dialect
    parameter: str


class PlaceInStack(NamedTuple):
    """The stack of experts in which a base keeps a weight, and the weight's place there."""

    stack: str  # the name of the stored tensor
    expert: int
    experts: int  # the length of the stack
    is_flipped_in_peft: bool  # PEFT's factors for this stack give the transpose of each update


@dataclass(frozen=True, eq=False)
class WeightUpdate:
    """All that one or more adapters add to one weight, or the value that they replace it by."""

    module_path: ModulePath
    shape: tuple[int, ...]  # (out, in, *kernel) for a layer, and else the stored one
    terms: tuple[Term, ...]
    dtype: DType
    _: KW_ONLY
    replaces: bool = False  # the terms are the new value, and not added to the old
    is_dense: bool = False  # it is to be stored whole, whatever its terms
    is_embedding: bool = False  # an embedding
    is_conv1d: bool = False  # the base stores it (in, out)
    parameter: str | None = None  # its own name, if that does not end in weight or bias
    is_of_unknown_role: bool = False  # nothing shows that the base has the tensor it replaces
    sources: tuple[SourceName, ...] = ()  # none if it is the difference of two models
    prefix: str = ""  # of its keys in the dialect that is written, once that is settled
    in_stack: PlaceInStack | None = None  # if it is one expert, named as if it were stored alone

    @property
    def name(self) -> str:
        """The name of the parameter within its component, such as `attn.to_q.weight`."""
        ending = "bias" if self.module_path.is_bias else "weight"
        return self.parameter or f"{self.module_path.module}.{ending}"

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape as a matrix, with every axis after the first flattened."""
        return math.prod(self.shape[:1]), math.prod(self.shape[1:])


def group_by_weight(changes: Iterable[WeightUpdate]) -> list[WeightUpdate]:
    """Joins updates so that each weight has at most one to add, and one to replace it.

    Pieces of one stored update become one term again.
    """
    found: dict[tuple[ModulePath, bool], WeightUpdate] = {}
    for change in changes:
        key = change.module_path._replace(module=flat(change.module_path.module)), change.replaces
        if (first := found.setdefault(key, change)) is change:
            continue
        if first.matrix != change.matrix:
            raise MismatchError(
                f"{change.name} is {shape_text(first.shape)} in one adapter and "
                f"{shape_text(change.shape)} in another; were they trained on one model?"
            )
        named = first if "." in first.module_path.module else change
        found[key] = replace(
            named,
            shape=max(first.shape, change.shape, key=len),
            terms=_rejoined([*first.terms, *_new_terms(first, change)]),
            dtype=common_dtype([first.dtype, change.dtype]),
            sources=tuple(dict.fromkeys(first.sources + change.sources)),
        )
    return list(found.values())


def _new_terms(first: WeightUpdate, second: WeightUpdate) -> list[Term]:
    """Returns the terms that the second adds. Replacements that agree count only once."""
    if not first.replaces:
        return list(second.terms)
    taken = {row for term in first.terms for run in term.rows for row in run.target}
    repeated = [
        term for term in second.terms if any(not taken.isdisjoint(r.target) for r in term.rows)
    ]
    if repeated:
        ours, theirs = (
            FullRankSum(c.terms, c.matrix).to_dense(Precision()) for c in (first, second)
        )
        if not ours.equal(theirs):
            raise MismatchError(
                f"two adapters replace {first.name}, with different values; "
                "leave it out with --skip"
            )
    return [term for term in second.terms if term not in repeated]


def _rejoined(terms: Iterable[Term]) -> tuple[Term, ...]:
    joined: dict[tuple[int, float], Term] = {}
    for term in terms:
        first = joined.setdefault(key := (id(term.update), term.scale), term)
        if first is not term:
            joined[key] = replace(first, rows=first.rows + term.rows)
    return tuple(joined.values())


def common_dtype(dtypes: Iterable[DType]) -> DType:
    """Returns a floating-point type that holds the values of all those types."""
    found = {DTYPES["bfloat16"] if d.is_float and not d.holds_weights else d for d in dtypes}
    if len(found) == 1:
        return found.pop()
    return DTYPES["float64" if DTYPES["float64"] in found else "float32"]
