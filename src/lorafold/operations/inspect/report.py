"""Defines the report of `inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from lorafold.operations.reports import Report
from lorafold.publishing.provenance import Provenance


@dataclass(frozen=True, kw_only=True)
class InspectedModule:
    """An adapter's module as the report of `inspect` lists it."""

    name: str
    kind: str
    block: str | None
    role: str
    shape: tuple[int, int]  # of its update, as (out, in) with any kernel flattened
    rank: int | None
    alpha: float | None
    scale: float | None  # None when the files leave alpha open
    scale_source: str
    # Only with `spectrum`. Where the files leave alpha open, these suppose an alpha of 1.
    norm: float | None = None
    effective_rank: float | None = None  # exp of the entropy of the singular values' shares
    singular_values: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Fit:
    """The answer to whether an adapter can be merged into a base."""

    base: str
    fits: bool
    weights_changed: int
    unmatched: tuple[str, ...]
    problem: str | None  # what `merge` would say


@dataclass(frozen=True)
class RankCost:
    """The error, before rounding, and the size that `resize --rank` would give at one rank."""

    rank: int
    error: float
    size_bytes: int


@dataclass(frozen=True)
class ShardSummary:
    """A weights file as the report of `inspect` lists it."""

    name: str
    tensor_count: int
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class InspectReport(Report):
    """The report of `inspect`: what is in an adapter or a model."""

    source: str
    kind: str  # "adapter" or "model"
    size_bytes: int
    parameters: int  # stored values; a storage that several names share counts once
    dtypes: Mapping[str, int]  # parameters by type
    shards: tuple[ShardSummary, ...]
    metadata: Mapping[str, str]
    family: str | None = None  # `families`, joined by "or"
    families: tuple[str, ...] = ()  # all that fit equally well
    layout: str | None = None  # whose names the modules have
    recipe: Provenance | None = None  # how lorafold made it, if it did
    # Only for a model:
    architecture: str | None = None
    blocks: int | None = None
    quantisation: str | None = None
    # Only for an adapter:
    dialect: str | None = None
    trained_on: str | None = None
    task: str | None = None
    lookalikes: tuple[str, ...] = ()  # models with no name table that have these layers too
    modules: tuple[InspectedModule, ...] = ()
    extra_tensors: tuple[str, ...] = ()
    fit: Fit | None = None
    rank_costs: tuple[RankCost, ...] = ()
