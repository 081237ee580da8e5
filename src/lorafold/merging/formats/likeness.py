"""Tells whether a tensor is a rounded copy of another, from a sample of their values."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lorafold.deferred import torch
from lorafold.merging.formats.rearranging import RearrangedTensor
from lorafold.models.gguf_views import AssembledTensor
from lorafold.quantisation.base import PackableWeight, QuantisedWeight
from lorafold.quantisation.rounding import spacing
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.storage.tensors import LazyTensor

_RUN_ELEMENTS = 2**13  # in each of the sample's runs, which lie at the start, middle and end
_RESCALED_ROWS, _FEWEST_ROWS = 64, 8  # enough that a scale for each column cannot explain much else
_FINEST = 2**-7  # a quantiser may compute in bfloat16, and round its scales after the codes
_UNRELATED = 0.8  # no type's relative error is that large, and another model's is 1 or more
_CHANGE_OF_VALUES = 2**-23  # what float32 loses in a converter's norm plus one, or exponential


class SampleGap(NamedTuple):
    """How far the sample of a copy is from that of the original."""

    error: float  # relative to the original's size
    excess: float  # in multiples of the error that rounding explains
    is_quantised: bool
    is_exact: bool = False  # that error was measured on the copy's own grid, and not estimated


def difference(copy: LazyTensor, original: LazyTensor) -> SampleGap:
    """Compares three runs of two tensors that have the same elements in the same order."""
    copy = _with_own_grid(copy)
    runs = _runs(copy)
    ours, theirs = ([_read(tensor, run) for run in runs] for tensor in (copy, original))
    if _nominal_error(copy) or _nominal_error(original):
        return _of_quantised(copy, original, runs, ours, theirs)
    found, expected = torch.cat(ours), torch.cat(theirs)
    gaps = (found - expected).abs_().masked_fill_(found == expected, 0)
    sizes = torch.maximum(found.abs(), expected.abs())
    allowed = _CHANGE_OF_VALUES * (1 + 4 * sizes)
    for dtype in {*_float_types(copy, found), *_float_types(original, expected)}:
        allowed += spacing(sizes, torch.finfo(dtype)) / 2
    excess = (gaps / allowed).masked_fill_(gaps == 0, 0).nan_to_num_(torch.inf).max().item()
    return SampleGap(_relative(gaps, expected), excess, False)


def rescaled_difference(copy: LazyTensor, original: LazyTensor) -> SampleGap:
    """Compares the first rows of two matrices, allowing a factor for each row and each column."""
    copy, width = _with_own_grid(copy), copy.shape[-1]
    run = _whole_rows(copy, range(min(copy.count, _RESCALED_ROWS * width)))
    if len(run) % width or len(run) < _FEWEST_ROWS * width:
        return difference(copy, original)
    found, expected = (_read(tensor, run).view(-1, width) for tensor in (copy, original))
    for axis in (0, 1) * 4:
        products, squares = (t.sum(axis, keepdim=True) for t in (found * expected, expected**2))
        expected = expected * (products / squares).nan_to_num_(1.0).abs_()
    fitted = _of_quantised(copy, original, [run], [found.view(-1)], [expected.view(-1)])
    return fitted._replace(is_exact=False)


def _of_quantised(
    copy: LazyTensor,
    original: LazyTensor,
    runs: list[range],
    ours: list[torch.Tensor],
    theirs: list[torch.Tensor],
) -> SampleGap:
    expected = torch.cat(theirs)
    error = _relative(torch.cat(ours) - expected, expected)
    nearest = [_on_grid(copy, run, values) for run, values in zip(runs, theirs, strict=True)]
    own, has_grid = _nominal_error(copy), all(values is not None for values in nearest)
    if has_grid:
        own = _relative(torch.cat([v for v in nearest if v is not None]) - expected, expected)
        own = min(own, max(0.1, 3 * _nominal_error(copy)))  # another model's grid may clip much
    explained = (own**2 + _nominal_error(original) ** 2 + _FINEST**2) ** 0.5
    excess = error / explained if error < _UNRELATED else torch.inf
    return SampleGap(error, excess, True, has_grid and not _nominal_error(original))


def _with_own_grid(tensor: LazyTensor) -> LazyTensor:
    return tensor.in_own_format() if isinstance(tensor, QuantisedWeight) else tensor


def _on_grid(weight: LazyTensor, run: range, values: torch.Tensor) -> torch.Tensor | None:
    """Returns values rounded to the nearest that a weight's own scales allow, if it has any."""
    if not isinstance(weight, PackableWeight):
        return None
    grid = weight.read(weight.rows_around(run)).grid
    if not isinstance(grid, ScaledGrid):
        return None
    return grid.decode(grid.nearest(values.view(-1, weight.width))).reshape(-1)


def _nominal_error(tensor: LazyTensor) -> float:
    """Returns about the relative error of a tensor's quantisation, which is 0 if it has none."""
    if isinstance(tensor, AssembledTensor):
        return max(map(_nominal_error, tensor.stored.values()))
    if isinstance(tensor, RearrangedTensor):
        return _nominal_error(tensor.pieces[0].values.stored)
    if not isinstance(tensor, QuantisedWeight):
        return 0.0
    codes = tensor.stored_codes
    if codes.dtype.is_float:
        return torch.finfo(codes.dtype.native).eps / 4
    return float(2 ** (1 - 8 * codes.size_bytes / tensor.count))


def _float_types(tensor: LazyTensor, values: torch.Tensor) -> Iterator[torch.dtype]:
    """Yields the types that values were rounded to, as far as their type and their bits show."""
    yield from (torch.float32, tensor.dtype.native) if tensor.dtype.is_float else ()
    narrow = (torch.bfloat16, torch.float16) if tensor.dtype.is_float else ()
    yield from [dtype for dtype in narrow if torch.equal(values.to(dtype).float(), values)][:1]


def _runs(tensor: LazyTensor) -> list[range]:
    """Returns the sample, which is one run if so many rows share their scales that it is long."""
    count, length = tensor.count, min(tensor.count, _RUN_ELEMENTS)
    starts = dict.fromkeys((0, (count - length) // 2, count - length))
    runs = [_whole_rows(tensor, range(start, start + length)) for start in starts]
    return runs if len(runs[0]) < 8 * _RUN_ELEMENTS else runs[:1]


def _whole_rows(tensor: LazyTensor, elements: range) -> range:
    if not isinstance(tensor, QuantisedWeight):
        return elements
    rows = tensor.rows_around(elements)
    return range(rows.start * tensor.width, min(rows.stop * tensor.width, tensor.count))


def _read(tensor: LazyTensor, run: range) -> torch.Tensor:
    (values,) = tensor.chunks(run, len(run))
    return values.to(torch.float32, copy=True)


def _relative(gaps: torch.Tensor, values: torch.Tensor) -> float:
    size, gap = values.norm().item(), gaps.norm().item()
    return gap / size if size else float(gap != 0)
