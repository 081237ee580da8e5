"""Builds updates from the rows of others, by cutting, fusing, reordering, scaling and adding."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property

from lorafold.adapters.adapter import Module
from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.lora import Lora
from lorafold.methods.updates import FullRankUpdate, LowRankUpdate, Update
from lorafold.placement import IndexMap, as_slice
from lorafold.storage.tensors import same_values


@dataclass(frozen=True, eq=False)
class Term:
    """One addend of a weight's update: some rows of a stored update, scaled and put in place."""

    update: Update
    scale: float
    rows: tuple[IndexMap, ...]
    _: KW_ONLY
    module: Module | None = None  # whose stored tensors it stands for
    origin: int = 0  # which of several adapters it comes from
    strength: float = 1.0  # the part of its scale that the user gave

    @staticmethod
    def of(update: Update, scale: float = 1.0) -> Term:
        """Returns the term that is a whole update, with every row in its own place."""
        return Term(update, scale, (IndexMap.of(update.shape[0]),))

    def moved(self, moves: Sequence[IndexMap]) -> Term:
        """Returns the term with its rows moved to new places.

        Rows that no move takes are dropped.
        """
        rows = []
        for source, target in self.rows:
            for old, new in moves:
                cut = slice(bisect_left(target, old.start), bisect_left(target, old.stop))
                if kept := target[cut]:
                    places = slice(kept.start - old.start, kept.stop - old.start, kept.step)
                    rows.append(IndexMap(source[cut], new[places]))
        return replace(self, rows=tuple(rows))

    @property
    def height(self) -> int:
        """The number of rows that the term adds to."""
        return sum(len(run.source) for run in self.rows)

    def is_all_of(self, height: int) -> bool:
        """Says whether the term is its whole update, unmoved, in a weight of that many rows."""
        in_place = all(source == target for source, target in self.rows)
        return in_place and self.height == height == self.update.shape[0]

    def add_to(self, total: torch.Tensor, values: torch.Tensor, scale: float) -> None:
        """Adds `scale` times the term's rows of `values` to their places in `total`."""
        for source, target in self.rows:
            total[as_slice(target)].add_(values[as_slice(source)], alpha=scale)


@dataclass(frozen=True, eq=False)
class FullRankSum(FullRankUpdate):
    """A sum of terms of which at least one has no thin factors, so that it is formed whole."""

    kind = "sum"
    terms: tuple[Term, ...]
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    def to_dense(self, precision: Precision) -> torch.Tensor:
        first = self.terms[0]
        if len(self.terms) == 1 and first.is_all_of(self.size[0]):
            return first.update.to_dense(precision).mul_(first.scale)
        total = precision.zeros(*self.size)
        for term in self.terms:
            term.add_to(total, term.update.to_dense(precision), term.scale)
        return total


@dataclass(frozen=True, eq=False)
class LowRankSum(LowRankUpdate):
    """A sum of low-rank terms, as one pair of factors whose rank is the sum of theirs.

    The `down` matrices are stacked and the `up` matrices set side by side, so there are no cross
    terms.
    """

    kind = "lora"
    terms: tuple[Term, ...]
    size: tuple[int, int]

    @property
    def shape(self) -> tuple[int, int]:
        return self.size

    @cached_property
    def _groups(self) -> list[list[Term]]:
        """The terms in groups that share one `down`, and so need its rank only once."""
        groups: list[list[Term]] = []
        by_origin: dict[int, list[list[Term]]] = {}  # only the terms of one adapter share
        for term in self.terms:
            own = by_origin.setdefault(term.origin, [])
            if group := next((g for g in own if _share_down(g[0], term)), None):
                group.append(term)
            else:
                own.append([term])
                groups.append(own[-1])
        return groups

    @property
    def rank(self) -> int:
        return sum(group[0].update.rank or 0 for group in self._groups)

    def factors(
        self, outs: range, ins: range, precision: Precision
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ranks = [group[0].update.rank or 0 for group in self._groups]
        ups = precision.zeros(self.size[0], sum(ranks))
        downs = precision.empty(sum(ranks), self.size[1])
        for group, own_up, own_down in zip(
            self._groups, ups.split(ranks, 1), downs.split(ranks), strict=True
        ):
            # Half of the scale's exponent goes to `down`, which rounds nothing.
            share = 2.0 ** int((math.frexp(group[0].scale)[1] - 1) / 2)
            for term in group:
                assert isinstance(term.update, LowRankUpdate)
                up, down = term.update.all_factors(precision)
                term.add_to(own_up, up, term.scale / share)
            torch.mul(down, share, out=own_down)
        return ups[as_slice(outs)], downs[:, as_slice(ins)]


def _share_down(first: Term, second: Term) -> bool:
    ours, theirs = first.update, second.update
    if not isinstance(ours, Lora) or not isinstance(theirs, Lora):
        return False
    is_alike = (ours.down.rows, ours.down.columns) == (theirs.down.rows, theirs.down.columns)
    is_apart = first.rows != second.rows
    return is_alike and is_apart and same_values(ours.down.stored, theirs.down.stored)


def sum_of(terms: Sequence[Term], shape: tuple[int, int]) -> Update:
    """Returns the sum of the terms as one update of that (out, in), low-rank if they all are."""
    is_thin = all(isinstance(term.update, LowRankUpdate) for term in terms)
    return (LowRankSum if is_thin else FullRankSum)(tuple(terms), shape)
