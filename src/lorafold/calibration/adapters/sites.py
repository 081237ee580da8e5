"""Finds where in a running model each low-rank pair acts, however its weight was stored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from lorafold.calibration.causal.parameters import CausalModel
from lorafold.calibration.causal.products import Product
from lorafold.deferred import torch
from lorafold.linalg.factored import Factors
from lorafold.models.loading.strips import StoredLayout, height_of, with_index_maps
from lorafold.placement import IndexMap, Placement, as_slice

_Owner = TypeVar("_Owner")


@dataclass(frozen=True, eq=False)
class Site:
    """A matrix in memory, which is a parameter or one expert in it, that a pair is added to."""

    parameter: str
    expert: int | None
    # For each of the matrix's indices, the row of `up` or the column of `down`, or -1 for none.
    outs: torch.Tensor
    ins: torch.Tensor
    is_transposed: bool  # `outs` are the matrix's columns

    def of_transpose(self) -> Site:
        """Returns the same place, for a pair that holds the update's transpose."""
        return Site(self.parameter, self.expert, self.ins, self.outs, not self.is_transposed)

    def is_reversed_in(self, product: Product) -> bool:
        """Whether the layer's inputs meet `up`, so that its outputs come from `down`."""
        return product.is_transposed != self.is_transposed

    def as_met(self, pair: Factors, product: Product) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a pair's factors for the layer's inputs and its outputs, each (width, rank)."""
        first, second = _rows(pair.down.T, self.ins), _rows(pair.up, self.outs)
        return (second, first) if self.is_reversed_in(product) else (first, second)


def _rows(factor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(factor, (0, 0, 0, 1))[indices.to(factor.device)]


def times_inputs(product: Product, factor: torch.Tensor) -> torch.Tensor:
    """Returns a product's inputs times a factor of (width, rank). Tokens choose its rows."""
    inputs = product.inputs
    return inputs @ factor if inputs.is_floating_point() else factor[inputs]


class SiteFinder:
    """The translator from places in stored weights to places in a model's parameters."""

    def __init__(self, model: CausalModel) -> None:
        self._made_of: dict[str, list[tuple[str, StoredLayout]]] = defaultdict(list)
        for name, layout in model.layouts.items():
            for source in layout.sources:
                self._made_of[source].append((name, layout))

    def sites(self, placements: Iterable[Placement]) -> list[Site]:
        """Returns the sites of an update. A weight that the model does not load gives none."""
        return [
            site
            for placement in placements
            for name, layout in self._made_of[placement.target]
            for site in _sites_in(name, layout, placement)
        ]


def _sites_in(name: str, layout: StoredLayout, placement: Placement) -> Iterator[Site]:
    outs = _sources(placement.rows, placement.shape[placement.transposed])
    ins = _sources(placement.columns, placement.shape[not placement.transposed])
    if layout.is_copy:
        yield Site(name, placement.expert, outs, ins, placement.transposed)
        return
    for number, strips in enumerate(layout.matrices):
        for strip, (own, stored) in with_index_maps(strips):
            if (strip.tensor, strip.expert) != (placement.target, placement.expert):
                continue
            is_transposed = placement.transposed != strip.transposed
            rows = torch.full([height_of(strips)], -1)
            rows[as_slice(own)] = (ins if is_transposed else outs)[as_slice(stored)]
            if (rows >= 0).any():
                axes = (outs, rows) if is_transposed else (rows, ins)
                yield Site(name, number if layout.is_stack else None, *axes, is_transposed)


def _sources(maps: Sequence[IndexMap], length: int) -> torch.Tensor:
    indices = torch.full([length], -1)
    for source, target in maps:
        indices[as_slice(target)] = torch.arange(source.start, source.stop, source.step)
    return indices


class SiteTable(Generic[_Owner]):
    """The sites of some pairs, looked up by the products that a forward pass forms."""

    def __init__(self, sites: Mapping[_Owner, Sequence[Site]]) -> None:
        self._by_matrix: dict[object, list[tuple[_Owner, Site]]] = defaultdict(list)
        for owner, own in sites.items():
            for site in own:
                self._by_matrix[site.parameter, site.expert].append((owner, site))

    def met_by(self, product: Product, output: torch.Tensor) -> Iterator[tuple[_Owner, Site]]:
        """Yields the sites in the matrix of a product, unless that uses only a part of it."""
        for owner, site in self._by_matrix.get((product.parameter, product.expert), ()):
            if output.shape[-1] == len(site.ins if site.is_reversed_in(product) else site.outs):
                yield owner, site
