"""Turns a site into placements, where the shapes agree."""

from __future__ import annotations

import math

from lorafold.errors import MismatchError
from lorafold.layouts.diffusion.qkv_order import regrouped
from lorafold.layouts.placement import Placement, Run
from lorafold.matching.names import Catalogue
from lorafold.matching.sites import Site
from lorafold.storage.tensors import Spec
from lorafold.wording import shape_text, some


def matrix_shape(spec: Spec, expert: int | None = None) -> tuple[int, int]:
    """Of a weight, or one expert in it, with every axis after the first flattened."""
    shape = spec.shape if expert is None else spec.shape[1:]
    return math.prod(shape[:1]), math.prod(shape[1:])


def fit(
    site: Site, shape: tuple[int, int], transposed: bool, catalogue: Catalogue
) -> tuple[Placement, ...]:
    """The placements of an (out, in) update; none if it does not fit that way round."""
    outs, ins = shape
    index, count = site.part or (0, 1)
    placements, done, transposed = [], 0, transposed != site.transposed
    for target in site.targets:
        spec = catalogue.specs[target]
        stored = matrix_shape(spec, site.expert)
        height, width = stored[::-1] if transposed else stored
        axes = len(spec.shape) - (site.expert is not None)
        if width != ins or height % count or (transposed and axes != 2):
            return ()
        if site.expert is not None and (axes != 2 or site.expert >= spec.shape[0]):
            return ()
        length, start = site.span * height // count, index * height // count
        rows: tuple[Run, ...] = site.rows or (Run.of(length, done, start),)
        if site.swapped:
            rows = (Run.of(length // 2, 0, length // 2), Run.of(length // 2, length // 2, 0))
        if site.orders:
            rows = tuple(regrouped(rows[0], site.orders, outs, height))
        placements.append(Placement(target, stored, rows, (Run.of(ins),), transposed, site.expert))
        done += length
    return tuple(placements) if done == outs else ()


def misfit(
    origin: str, name: str, shape: tuple[int, ...], site: Site, catalogue: Catalogue
) -> MismatchError:
    targets = [f"{name} ({shape_text(catalogue.specs[name].shape)})" for name in site.targets]
    rows, columns = matrix_shape(catalogue.specs[site.targets[0]])
    widens = len(shape) == 2 and shape[0] == rows and shape[1] > columns
    doubt = ", or does it widen that layer, which cannot be merged" if widens else ""
    return MismatchError(
        f"{origin}: {name} is {shape_text(shape)}, which does not fit {some(targets)} in "
        f"{catalogue.label}; was it trained on another model{doubt}?"
    )
