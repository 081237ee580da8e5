"""Name tables, which pair the modules of a model's original layout with those of diffusers.

The names are those of modules, without `.weight`, and `{}` in them stands for a number.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from lorafold.architectures.core.encoders import TextEncoder
from lorafold.architectures.core.traits import Traits
from lorafold.placement import IndexMap

Shapes = Mapping[str, tuple[int, ...]]  # by flattened module name: (out, in), or (out,) for a bias

ORIGINAL, DIFFUSERS = "original", "diffusers"  # the two layouts

_NUMBER = re.compile(r"(?<![^_])(?:\d+|\{\})(?![^_])")


def flat(name: str) -> str:
    """Returns a name with underscores for its dots, as kohya's keys have it."""
    return name.replace(".", "_")


class RowSpan(NamedTuple):
    """The rows of a weight that a module takes: shares `start` to `stop`, of `total` equal shares.

    It holds no number of rows, so that it serves a model of any size, stored either way round.
    """

    start: int = 0
    stop: int = 1
    total: int = 1
    swapped: bool = False  # the weight has the two halves of these rows the other way round

    def length(self, height: int) -> int:
        """Returns how many rows it takes of a weight with `height` rows."""
        return (self.stop - self.start) * height // self.total

    def index_maps(self, height: int, first_row: int = 0) -> tuple[IndexMap, ...]:
        """Maps the module's rows, from `first_row` on, to those of a weight with `height` rows."""
        length, start = self.length(height), self.start * height // self.total
        if not self.swapped:
            return (IndexMap.of(length, first_row, start),)
        half = length // 2
        return IndexMap.of(half, first_row, start + half), IndexMap.of(
            half, first_row + half, start
        )


@dataclass(frozen=True, kw_only=True)
class NameMapping:
    """One module of the original layout, and the diffusers modules that hold its rows in order."""

    original: str
    parts: tuple[str, ...]
    shares: tuple[int, ...]  # each part's rows, relative to the others'
    swapped: bool = False  # the two halves of the rows are the other way round
    transposed: bool = False  # so are the two axes
    head_rows: int = 0  # if some files interleave its parts head by head, the rows of one head
    only_in: str | None = None  # the one layout in which its name is known

    @property
    def changes_rows(self) -> bool:
        """Whether the layouts differ in more than this module's name."""
        return len(self.parts) > 1 or self.swapped or self.transposed

    def span(self, first: int, last: int | None = None) -> RowSpan:
        """Returns the original weight's rows that a part takes, or the parts up to `last`."""
        stop = sum(self.shares[: (first if last is None else last) + 1])
        return RowSpan(sum(self.shares[:first]), stop, sum(self.shares), self.swapped)

    def to_original(self, part: int, height: int) -> tuple[IndexMap, ...]:
        """Maps the rows of one part to those of the original weight, which has `height` rows."""
        return self.span(part).index_maps(height)

    def to_part(self, part: int, height: int) -> tuple[IndexMap, ...]:
        """Maps rows of the original weight, which has `height` rows, to those of one part."""
        maps = (IndexMap(target, source) for source, target in self.to_original(part, height))
        return tuple(sorted(maps, key=lambda rows: rows.source.start))


def mappings(
    original: str,
    diffusers: str,
    table: Mapping[str, str],
    swapped: bool = False,
    transposed: bool = False,
) -> list[NameMapping]:
    """Builds the mappings of a table whose names lie under two prefixes.

    Each key is a module under `original`, and its value lists the modules under `diffusers` that
    hold its rows. `a b*4` are two fused parts, of which `b` has four times the rows.
    """
    made = []
    for ours, theirs in table.items():
        entries = [entry.partition("*") for entry in theirs.split()]
        parts = tuple(diffusers + name for name, _, _ in entries)
        shares = tuple(int(share or 1) for _, _, share in entries)
        made.append(
            NameMapping(
                original=original + ours,
                parts=parts,
                shares=shares,
                swapped=swapped,
                transposed=transposed,
            )
        )
    return made


def same(names: str) -> dict[str, str]:
    """Returns a table for `mappings` in which some names, separated by spaces, do not change."""
    return {name: name for name in names.split()}


def unchanged(name: str) -> NameMapping:
    """Returns the mapping of a module to itself."""
    return NameMapping(original=name, parts=(name,), shares=(1,))


def unpaired(layout: str, names: Iterable[str]) -> list[NameMapping]:
    """Returns mappings for modules that exist in one layout, and cannot be moved to the other."""
    return [replace(unchanged(name), only_in=layout) for name in names]


def embedder(
    original: str, diffusers: str, steps: tuple[str, str] = ("in_layer", "out_layer")
) -> dict[str, str]:
    """Returns a table for the two layers of an MLP, diffusers' `linear_1` and `linear_2`."""
    return {f"{original}.{step}": f"{diffusers}.linear_{n}" for n, step in enumerate(steps, 1)}


@dataclass(frozen=True, eq=False, kw_only=True)
class NameTable:
    """A diffusion family's module names in both layouts, and how its loaders treat them.

    Where several mappings have one name, the first is the one that is written.
    """

    title: str  # the family's name in messages
    mappings: list[NameMapping]
    article: str = "a"  # or "an", as the title needs
    component: str = "transformer"  # the denoiser's folder in a diffusers pipeline
    traits: Traits = field(default_factory=Traits)
    encoders: tuple[TextEncoder, ...] = ()
    first_clip_has_projection: bool = False  # pipelines load it as `CLIPTextModelWithProjection`
    own_folders: tuple[str, ...] = ()  # parts of the denoiser that a pipeline keeps beside it
    names_depend_on_sizes: bool = False  # an adapter alone may not show the other layout's names
    # From a module's names in diffusers and in the original layout, gives the name whose first
    # number is its block's. Without it, that is diffusers' name.
    depth_name: Callable[[str, str], str] | None = None
    kohya_keeps_diffusers_names: bool = False  # kohya's keys flatten those, and not the original
    kohya_takes_both_layouts: bool = False  # its loaders read flattened names of either layout
    comfy_takes_diffusers_layers: bool = False  # ComfyUI reads diffusers' names of layers too
    has_alpha_in_header: bool = False  # its loaders read a header entry `alpha`
    # Warnings, by the dialect that is written and a regex on the flattened names in it.
    cautions: Mapping[tuple[str, str], str] = field(default_factory=dict)
    # What a dialect's loader calls a module, by the dialect and a regex on the dotted name.
    spellings: Mapping[tuple[str, str], str] = field(default_factory=dict)
    doubt: str = ""  # a warning for when diffusers' names alone are taken to show this family
    kernels: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by a regex on a part
    models: tuple[str, ...] = ()  # that a vague title stands for, or whose adapters it also takes

    def may_be(self, other: NameTable) -> bool:
        """Says whether one model could have both tables, since a title may stand for several."""
        ours, theirs = (n.models or (n.title,) for n in (self, other))
        return not set(ours).isdisjoint(theirs)

    def from_original(self, module: str) -> NameMapping | None:
        """Returns the mapping of an original name, dotted or flattened, with its numbers in it."""
        found = [mapping for mapping, _ in _find(self, ORIGINAL, module)]
        if len(found) < 2:
            return found[0] if found else None
        return next((mapping for mapping in found if mapping.original == module), found[0])

    def from_diffusers(self, module: str) -> tuple[NameMapping, int] | None:
        """Returns the mapping that has a diffusers module among its parts, and the part's index."""
        return next(iter(_find(self, DIFFUSERS, module)), None)

    def resolve(self, module: str) -> NameMapping | None:
        """Returns a mapping whose parts are the diffusers modules that a module holds.

        The module may have its name in either layout, dotted or flattened.
        """
        if mapping := self.from_original(module):
            return mapping
        if found := self.from_diffusers(module):
            return unchanged(found[0].parts[found[1]])
        return None

    def layout_of(self, module: str) -> str | None:
        """Returns the layout that a name belongs to, or None if it is in both or in neither."""
        if mapping := self.from_original(module):
            is_shared = mapping.parts == (mapping.original,) and not mapping.swapped
            return mapping.only_in or (None if is_shared else ORIGINAL)
        return DIFFUSERS if self.from_diffusers(module) else None

    def may_know(self, patterns: Set[str]) -> bool:
        """Says quickly whether the table has any of these names, as `pattern_of` gives them."""
        return not (patterns.isdisjoint(self._originals) and patterns.isdisjoint(self._parts))

    def kernel(self, part: str) -> tuple[int, ...]:
        """Returns the kernel size of a module under diffusers' name, or () for a linear layer."""
        return next((size for name, size in self.kernels.items() if re.search(name, part)), ())

    @cached_property
    def _originals(self) -> _Index:
        return _index((mapping.original, mapping, 0) for mapping in self.mappings)

    @cached_property
    def _parts(self) -> _Index:
        return _index(
            (p, mapping, i) for mapping in self.mappings for i, p in enumerate(mapping.parts)
        )


_Index = Mapping[str, list[tuple[tuple[str, ...], NameMapping, int]]]


@lru_cache(maxsize=16384)
def _find(name_table: NameTable, layout: str, module: str) -> tuple[tuple[NameMapping, int], ...]:
    """Finds the mappings that have this name in a layout, and fills in their numbers."""
    pattern, numbers = _split(flat(module))
    index, found = name_table._originals if layout == ORIGINAL else name_table._parts, []
    for wanted, mapping, part in index.get(pattern, ()):
        for ours, theirs in zip(wanted, numbers, strict=True):
            if ours != theirs and ours != "{}":
                break
        else:
            free = [theirs for ours, theirs in zip(wanted, numbers, strict=True) if ours == "{}"]
            parts = tuple(name.format(*free) for name in mapping.parts)
            found.append(
                (replace(mapping, original=mapping.original.format(*free), parts=parts), part)
            )
    return tuple(found)


def pattern_of(name: str) -> str:
    """Returns a flattened name with `#` in place of each number."""
    return _split(name)[0]


@lru_cache(maxsize=8192)
def _split(name: str) -> tuple[str, tuple[str, ...]]:
    """Splits a flattened name into what is left without its numbers, and those numbers."""
    return _NUMBER.sub("#", name), tuple(_NUMBER.findall(name))


def _index(entries: Iterable[tuple[str, NameMapping, int]]) -> _Index:
    """Groups mappings by the pattern of a name, each with that name's numbers and its part."""
    index = defaultdict(list)
    for name, mapping, part in entries:
        pattern, numbers = _split(flat(name))
        index[pattern].append((numbers, mapping, part))
    return index


def has(shapes: Shapes, *patterns: str) -> bool:
    """Says whether each of the regexes is found in some flattened module name."""
    return all(any(map(re.compile(pattern).search, shapes)) for pattern in patterns)


def usual_width(shapes: Shapes) -> int:
    """Returns the commonest number of inputs among the layers, or 0 if there is no layer."""
    widths = [shape[1] for shape in shapes.values() if len(shape) > 1 and shape[1] > 1]
    return max(set(widths), key=widths.count, default=0)
