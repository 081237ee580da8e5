"""Works out from a family's tables what a GGUF tensor holds of transformers' parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

from lorafold.architectures.core.gguf_orders import (
    IndexMaps,
    Settings,
    UnknownOrderError,
    divided,
)
from lorafold.architectures.core.gguf_sources import (
    DENSE,
    FUSIONS,
    TOP,
    GgufFusion,
    GgufSource,
    Shape,
    Stacking,
)
from lorafold.placement import IndexMap, Placement

_KEY = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)


class GgufTensorName(NamedTuple):
    """The name of a tensor in llama.cpp, which has a meaning only within an architecture."""

    architecture: str
    key: str


@dataclass(frozen=True, kw_only=True)
class GgufPart:
    """The elements of one parameter of transformers that one tensor of a GGUF file holds."""

    key: str  # of the tensor
    source: GgufSource  # with the parameter's whole name, and any change of values
    shape: Shape  # of the parameter
    # Their rows and columns lead from the parameter, as a matrix of (first axis, other axes), to
    # the tensor. For a stack of experts they name none, and hold for each.
    placements: tuple[Placement, ...]
    is_whole: bool  # the tensor is the parameter, under another name and at most another shape

    @property
    def is_stack(self) -> bool:
        """Whether both the parameter and the tensor are stacks of experts."""
        return self.source.stacking is Stacking.EXPERTS

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape of the parameter, or of one expert in it, as (first axis, other axes)."""
        return _as_matrix(self.shape[self.is_stack :])


@dataclass(frozen=True)
class GgufMapping:
    """What llama.cpp's converter does for one of its architectures. The defaults are Qwen2's."""

    name: str  # as in the field `general.architecture`
    model_types: tuple[str, ...]  # transformers' names for it, the usual one first
    block: Mapping[str, GgufSource] = field(default_factory=lambda: DENSE)  # after `blk.N.`
    _: KW_ONLY
    top: Mapping[str, GgufSource] = field(default_factory=lambda: TOP)
    blocks: str = "model.layers"
    fusions: Mapping[str, GgufFusion] = field(default_factory=lambda: FUSIONS)
    # For a model type that becomes one of several architectures: whether a config becomes this.
    is_for: Callable[[Settings], bool] = lambda _: True
    # For an architecture with several mappings: a tensor that only files of this one have.
    shown_by: str | None = None

    def sources(self, key: str) -> list[GgufSource]:
        """Returns the sources of a tensor's rows in turn, under whole names; none if unmapped."""
        layer, stem, ending = _split(key)
        stems = [stem]
        if not self._source(layer, stem, ending) and stem in self.fusions:
            stems = list(self.fusions[stem].stems)
        found = [source for own in stems if (source := self._source(layer, own, ending))]
        return found if len(found) == len(stems) else []

    def parts(self, key: str, shape: Shape, settings: Settings) -> list[GgufPart]:
        """Returns what a tensor of that shape holds of each parameter; nothing if it is unmapped.

        It raises `UnknownOrderError` if the settings do not give the order of its rows.
        """
        sources = self.sources(key)
        shares = self.fusions[_split(key)[1]].shares(settings) if sources[1:] else (1,)
        return [
            part
            for n, source in enumerate(sources)
            for part in parts_of(key, source, shape, settings, (n, shares))
        ]

    def written(self, layers: int, settings: Settings) -> Iterator[tuple[str, GgufSource]]:
        """Yields each weight that the converter may write for a config, with its source."""
        for layer in (None, *map(str, range(layers))):
            for stem, source in (self.block if layer else self.top).items():
                key = (f"blk.{layer}." if layer else "") + stem + ".weight" * (not source.is_bare)
                if source.is_written(settings):
                    yield key, self.sources(key)[0]

    def _source(self, layer: str | None, stem: str, ending: str) -> GgufSource | None:
        table = self.block if layer else self.top
        source = table.get(stem + ending)
        if not source or not source.is_bare:
            source = table.get(stem)
            if not source or source.is_bare or not ending:
                return None
            source = source.with_ending(ending)
        return replace(source, name=f"{self.blocks}.{layer}.{source.name}") if layer else source


def stored_shape(source: GgufSource, shape: Shape, settings: Settings) -> Shape:
    """Returns the shape of the tensor that is made from a matrix, or from a stack of experts."""
    *experts, height, width = shape
    matrix = int(height * source.rows.share(settings)), int(width * source.columns.share(settings))
    return (*experts, *(matrix[::-1] if source.transposed else matrix))


def parts_of(
    key: str,
    source: GgufSource,
    shape: Shape,
    settings: Settings,
    place: tuple[int, tuple[int, ...]] = (0, (1,)),
) -> Iterator[GgufPart]:
    """Yields what a tensor of that shape holds of a source.

    `place` is the source's number among those of a fused tensor, and their shares of its rows.
    """
    (number, shares), stacking = place, source.stacking
    shape = source.reshape(shape) if source.reshape else shape
    stored = _as_matrix(shape[bool(stacking) :])
    if source.is_renamed_only and len(shares) == 1:
        outs, ins = map(IndexMap.of, stored)
        whole = Placement(key, stored, rows=(outs,), columns=(ins,))
        yield GgufPart(key=key, source=source, shape=shape, placements=(whole,), is_whole=True)
        return
    if (stacking and len(shape) != 3) or (source.transposed and len(shape) != 2 + bool(stacking)):
        raise UnknownOrderError("shape")

    unit = divided(stored[0], sum(shares))
    start, taken = unit * sum(shares[:number]), (unit * shares[number], stored[1])
    height, width = taken[::-1] if source.transposed else taken
    height *= shape[0] if stacking is Stacking.HEADS else 1
    height = divided(height, source.rows.share(settings))
    width = divided(width, source.columns.share(settings))
    rows, columns = source.rows.maps(settings, height), source.columns.maps(settings, width)
    if source.transposed:
        columns = _shifted(columns, start)
    else:
        rows = _shifted(rows, start)
    placement = Placement(key, stored, rows=rows, columns=columns, transposed=source.transposed)
    own = (height, width) if stacking or len(shape) == 2 else (height, *shape[1:])
    part = GgufPart(key=key, source=source, shape=own, placements=(placement,), is_whole=False)
    yield from _unstacked(part, shape[0]) if stacking else (part,)


def _unstacked(part: GgufPart, count: int) -> Iterator[GgufPart]:
    """Turns the part for one matrix into those for a tensor that stacks `count` matrices."""
    source, (placement,) = part.source, part.placements
    if source.stacking is Stacking.EXPERTS:
        yield replace(part, shape=(count, *part.shape))
    elif source.stacking is Stacking.MODULES:
        for n in range(count):
            own = replace(source, name=source.name.format(n))
            yield replace(part, source=own, placements=(replace(placement, expert=n),))
    elif len(placement.rows) != count:
        raise UnknownOrderError("num_attention_heads")
    else:
        heads = (
            replace(placement, rows=(IndexMap(run, range(len(run))),), expert=head)
            for head, (run, _) in enumerate(placement.rows)
        )
        yield replace(part, placements=tuple(heads))


def _split(key: str) -> tuple[str | None, str, str]:
    found = _KEY.fullmatch(key)
    assert found
    return found[1], found[2], found[3]


def _as_matrix(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _shifted(maps: IndexMaps, by: int) -> IndexMaps:
    if not by:
        return maps
    return tuple(IndexMap(old, range(new.start + by, new.stop + by, new.step)) for old, new in maps)
