"""Reads a checkpoint's tensors with the names and shapes that transformers gives them in memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from lorafold.deferred import torch
from lorafold.models.loading.skeleton import Skeleton
from lorafold.models.loading.strips import StoredLayout, Strip, Strips, take_rows
from lorafold.storage.tensors import CHUNK_ELEMENTS, FileTensor, LazyTensor


@dataclass(frozen=True, eq=False)
class GatheredTensor(LazyTensor):
    """A tensor that is read from strips of stored tensors, one strip at a time."""

    strips: Strips
    sources: Mapping[str, LazyTensor]

    @property
    def anchor(self) -> FileTensor | None:
        return self.sources[self.strips[0].tensor].anchor

    @property
    def identity(self) -> Hashable:
        return (self.shape, self.strips, *(source.identity for source in self.sources.values()))

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        width = self.strips[0].width
        rows = range(elements.start // width, -(-elements.stop // width))
        skip, left = elements.start - rows.start * width, len(elements)
        pending: list[torch.Tensor] = []
        for strip in take_rows(self.strips, rows):
            values = self._read(strip)[skip : skip + left]
            skip, left = 0, left - len(values)
            pending.append(values)
            if not left or sum(map(len, pending)) >= step:
                pending = list((torch.cat(pending) if pending[1:] else values).split(step))
                is_short = left and len(pending[-1]) < step
                yield from pending[: -1 if is_short else None]
                pending = [pending[-1].clone()] if is_short else []

    def _read(self, strip: Strip) -> torch.Tensor:
        source, rows, width = self.sources[strip.tensor], strip.rows, strip.width
        size = source.count if strip.expert is None else source.count // source.shape[0]
        start = size * (strip.expert or 0)
        if strip.transposed:
            (flat,) = source.chunks(range(start, start + size), size)
            values = flat.view(width, -1).T[rows.start : rows.stop : rows.step]
        else:
            span = range(start + rows[0] * width, start + (rows[-1] + 1) * width)
            (flat,) = source.chunks(span, len(span))
            values = flat.view(-1, width)[:: rows.step]
        return values.to(self.dtype.native).reshape(-1)


def expert_of(stack: LazyTensor, expert: int) -> LazyTensor:
    """Returns one expert's matrix in a tensor of three axes."""
    _, height, width = stack.shape
    strips = (Strip(tensor=stack.name, rows=range(height), width=width, expert=expert),)
    shape, sources = (height, width), {stack.name: stack}
    return GatheredTensor(stack.dtype, shape, stack.name, stack.origin, strips, sources)


def as_loaded(
    weights: Mapping[str, LazyTensor], layouts: Mapping[str, StoredLayout], skeleton: Skeleton
) -> dict[str, LazyTensor]:
    """Returns the tensors under their in-memory names. Those with no known layout keep theirs."""
    tensors: dict[str, LazyTensor] = {}
    used: set[str] = set()
    for name, layout in layouts.items():
        sources = {source: weights[source] for source in layout.sources}
        first = weights[layout.sources[0]]
        if layout.is_copy:
            tensors[name] = replace(first, name=name)
        elif layout.matrices:
            shape, strips = skeleton.parameters[name].shape, tuple(chain(*layout.matrices))
            tensors[name] = GatheredTensor(first.dtype, shape, name, first.origin, strips, sources)
        used.update(sources if layout.matrices else ())
    return tensors | {n: t for n, t in weights.items() if n not in used and n not in tensors}
