"""Defines the report of `compare`, and turns sums over weights into its figures."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lorafold.comparing.measuring import PairSums
from lorafold.operations.evaluating import Evaluation
from lorafold.operations.reports import Report

Matrix = tuple[tuple[float | None, ...], ...]  # a row and a column for each input


@dataclass(frozen=True, kw_only=True)
class Similarity:
    """How the inputs differ over some weights, each taken as one long vector.

    A figure is None where it would divide by a norm of zero.
    """

    name: str
    weights: int
    norms: tuple[float | None, ...]  # None for an input that lacks a saved tensor
    cosine: Matrix
    distance: Matrix  # distance[i][j] is |j − i| / |i|

    @staticmethod
    def of(name: str, parts: Sequence[PairSums], has: Sequence[bool]) -> Similarity:
        """Adds up the sums of some weights. An input for which `has` is false gets no figures."""
        sums, inputs = PairSums.total(parts, len(has)), range(len(has))
        products, squares = sums.products.tolist(), sums.squared_distances.tolist()
        norms = [math.sqrt(products[i][i]) for i in inputs]

        def cosine(i: int, j: int) -> float | None:
            if not (norms[i] and norms[j]):
                return None
            value = products[i][j] / (norms[i] * norms[j]) if squares[i][j] else 1.0
            return max(-1.0, min(1.0, value))

        def distance(i: int, j: int) -> float | None:
            return math.sqrt(max(squares[i][j], 0)) / norms[i] if norms[i] and has[j] else None

        return Similarity(
            name=name,
            weights=len(parts),
            norms=tuple(norms[i] if has[i] else None for i in inputs),
            cosine=tuple(tuple(cosine(i, j) for j in inputs) for i in inputs),
            distance=tuple(tuple(distance(i, j) for j in inputs) for i in inputs),
        )


@dataclass(frozen=True, kw_only=True)
class ComparedInput:
    """One adapter or model of a comparison."""

    name: str  # its source, with any strength and alpha of its own
    source: str
    kind: str  # adapter or model
    dialect: str | None
    strength: float
    rank: int | None  # the highest of its modules
    run: str | None  # the run folder that it was found in
    step: int | None  # the step or epoch in its name. A run's final checkpoint has none
    against: int | None  # the input that its drift is told from: the one before in a run, or else 0
    norm: float
    weights: int  # the number that it changes
    lacks: tuple[str, ...]  # the weights that only other inputs change


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    """The report of `compare`. Its norms and matrices are all in the order of `inputs`."""

    compared: str  # updates, or weights for models that were given no base
    base: str | None
    inputs: tuple[ComparedInput, ...]
    overall: Similarity
    shared: Similarity | None  # over the weights that all inputs change, if there are others too
    blocks: tuple[Similarity, ...]
    roles: tuple[Similarity, ...]
    saved: tuple[Similarity, ...]  # whole tensors that are no part of the updates
    skipped: tuple[str, ...]
    evaluation: Evaluation | None = None
