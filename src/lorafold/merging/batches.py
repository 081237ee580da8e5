"""Writes small tensors in batches, since a task for each would cost more than its arithmetic.

Within a batch, weights of one shape are a stack: they are read together, get their updates in one
batched product, and are rounded in one pass.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from lorafold.deferred import torch
from lorafold.execution.sinks import Sink
from lorafold.execution.tasks import Measured, Task, WholeCopies
from lorafold.linalg.precision import Precision
from lorafold.merging.edits import ApplyModule
from lorafold.merging.recipes import Edit, Recipe, tile_limit
from lorafold.merging.rounding_loss import RoundingStats
from lorafold.merging.tasks import MergeTask, MergeTasks, keep_freed_memory
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix, load_stack
from lorafold.methods.transforms import Addition
from lorafold.quantisation.rounding import FloatGrid, Rounding, round_tile
from lorafold.storage.gathering import gather, is_one_run
from lorafold.storage.tensors import FileTensor, LazyTensor, bytes_of

_BATCH_BYTES = 2**23
_FEWEST_BATCHES = 32  # so that a small merge still has tasks for all threads, and shows progress
_STACKED_TYPES = ("bfloat16", "float16", "float32")


class _Product(NamedTuple):
    """An update that adds `scale` × `up` @ `down` to the whole of a weight."""

    up: LazyMatrix
    down: LazyMatrix
    scale: float


class _Member(NamedTuple):
    """A tensor in a batch, with its updates as products."""

    name: str
    recipe: Recipe
    source: FileTensor
    products: tuple[_Product, ...]


class BatchedTasks:
    """The maker of a merge's tasks, which puts small tensors into batches.

    Each of the `groups` has the keys of one output file, and no batch spans two groups. The first
    key of a batch gives its task, and the others give none.
    """

    def __init__(self, singly: MergeTasks, groups: Iterable[Iterable[str]]) -> None:
        self._singly = singly
        self._batched: dict[str, list[Task]] = {}
        recipes, largest = singly.recipes, tile_limit("cpu")
        total_bytes = sum(recipe.spec.size_bytes for recipe in recipes.values())
        limit_bytes = min(_BATCH_BYTES, total_bytes // _FEWEST_BATCHES)
        for keys in groups:
            members = (_member(key, recipes[key], largest) for key in keys if key in recipes)
            for run in _runs(filter(None, members), limit_bytes):
                self._batched |= {member.name: [] for member in run}
                self._batched[run[0].name].append(self._task(run))

    def __call__(self, name: str) -> Sequence[Task]:
        return self._batched[name] if name in self._batched else self._singly(name)

    def _task(self, run: Sequence[_Member]) -> Task:
        copied: dict[str, FileTensor] = {}
        stacks: dict[Hashable, list[_Member]] = defaultdict(list)
        for member in run:
            name, recipe, source, products = member
            if not products and source.dtype is recipe.spec.dtype:
                copied[name] = source
            else:
                terms = [(len(product.down.rows), product.scale) for product in products]
                types = source.dtype.name, recipe.spec.dtype.name
                stacks[source.shape, types, *terms].append(member)
        if not stacks:
            return WholeCopies(copied)
        singly = self._singly
        return MergeBatch(
            outputs=[member.name for member in run],
            source=run[0].source,
            size_bytes=sum(member.recipe.spec.size_bytes for member in run),
            copies=WholeCopies(copied),
            stacks=[stack for alike in stacks.values() for stack in _stacks(alike, singly.device)],
            rounding=singly.rounding,
            device=singly.device,
            sample_share=singly.sample_share,
        )


def _member(name: str, recipe: Recipe, largest: int) -> _Member | None:
    """Returns a tensor as a member of a batch, if it is at most one tile and of a plain kind."""
    source = recipe.source
    is_special = recipe.packed or recipe.written_by or recipe.overwrites or recipe.is_replaced
    if is_special or not is_one_run(source) or not 0 < source.count <= largest:
        return None
    if not recipe.updates and source.dtype is recipe.spec.dtype:
        return _Member(name, recipe, source, ())
    if source.dtype.name not in _STACKED_TYPES or recipe.spec.dtype.name not in _STACKED_TYPES:
        return None
    products = tuple(map(_product, recipe.updates))
    if None in products:
        return None
    return _Member(name, recipe, source, cast(tuple[_Product, ...], products))


def _product(edit: Edit) -> _Product | None:
    """Returns an edit as a product, if it is LoRA's and covers its whole weight in order."""
    if type(edit) is not ApplyModule or type(edit.transform) is not Addition:
        return None
    update, placement = edit.operands.update, edit.placement
    if type(update) is not Lora or placement.transposed or placement.expert is not None:
        return None
    up, down, (height, width) = update.up, update.down, placement.shape
    if len(placement.rows) != 1 or len(placement.columns) != 1 or up.transposed or down.transposed:
        return None
    (outs, rows), (ins, columns) = placement.rows[0], placement.columns[0]
    if rows != range(height) or columns != range(width) or not down.rows:
        return None
    up = up if len(up.rows) == height else up.cut(outs)
    down = down if len(down.columns) == width else down.cut(columns=ins)
    return _Product(up, down, edit.strength * edit.operands.scale)


def _runs(members: Iterable[_Member], limit_bytes: int) -> Iterator[list[_Member]]:
    """Yields the members in runs, each of which lies within so many bytes of one input file."""
    run: list[_Member] = []
    size_bytes = 0
    for member in sorted(members, key=lambda m: (m.source.origin, m.source.offset_bytes)):
        source, first = member.source, run[0].source if run else member.source
        is_far = source.file is not first.file
        is_far = is_far or source.offset_bytes - first.offset_bytes > limit_bytes
        if is_far or size_bytes > limit_bytes:
            yield run
            run, size_bytes = [], 0
        run.append(member)
        size_bytes += member.recipe.spec.size_bytes
    if run:
        yield run


def _stacks(alike: list[_Member], device: str) -> Iterator[list[_Member]]:
    """Cuts weights of one kind into stacks, of which neither values nor factors exceed a tile."""
    first = alike[0]
    factors = (len(p.down.rows) * (len(p.up.rows) + len(p.down.columns)) for p in first.products)
    step = max(1, tile_limit(device) // max([first.source.count, *factors]))
    return (alike[start : start + step] for start in range(0, len(alike), step))


@dataclass(frozen=True, kw_only=True)
class MergeBatch:
    """A task that computes or copies some small tensors, which lie close together in one file."""

    outputs: Sequence[str]
    source: LazyTensor  # the one that comes first in the file
    size_bytes: int
    copies: WholeCopies
    stacks: Sequence[Sequence[_Member]]
    rounding: Rounding
    device: str
    sample_share: float

    def run(self, sink: Sink) -> Measured:
        """Writes the tensors, and returns the fields of their `RoundingStats`."""
        keep_freed_memory()
        stats, finished = RoundingStats(), self.copies.read()
        for stack in self.stacks:
            if computed := self._computed(stack):
                finished |= computed[0]
                stats += computed[1]
            else:
                for member in stack:
                    stats += self._run_alone(member, sink)
        sink.write_whole(finished)
        return stats.numbers

    def _computed(
        self, stack: Sequence[_Member]
    ) -> tuple[Mapping[str, memoryview], RoundingStats] | None:
        """Returns the bytes of a stack's tensors, and what rounding lost.

        It returns None if any value may be too large for its type, or is not finite.
        """
        first, precision = stack[0], Precision(device=self.device)
        count, dtype = first.source.count, first.recipe.spec.dtype.native
        stored = torch.empty(len(stack) * count, dtype=first.source.dtype.native)
        gather([member.source for member in stack], bytes_of(stored))
        values = precision.empty(len(stored)).copy_(stored)
        for products in zip(*(member.products for member in stack), strict=True):
            ups = load_stack([product.up for product in products], precision)
            downs = load_stack([product.down for product in products], precision)
            values.view(len(stack), ups.shape[1], -1).baddbmm_(ups, downs, alpha=products[0].scale)
        if not values.dot(values).sqrt().item() < torch.finfo(dtype).max:
            return None

        codes = torch.empty(len(values), dtype=dtype, device=self.device)
        if self.rounding.mode == "nearest":
            codes.copy_(values)
        else:  # each tensor has random numbers of its own, which are those of its own task
            parts = zip(stack, *(t.split(count) for t in (values, stored, codes)), strict=True)
            for member, exact, old, new in parts:
                round_tile(exact, FloatGrid(new, True), old, self.rounding, (member.name, 0))
        stats = RoundingStats()
        if first.products:
            stats = RoundingStats.of_sample(stored, values, codes, self.sample_share, count)
        data = bytes_of(codes.cpu())
        size = len(data) // len(stack)
        return {m.name: data[n * size : (n + 1) * size] for n, m in enumerate(stack)}, stats

    def _run_alone(self, member: _Member, sink: Sink) -> RoundingStats:
        """Runs a tensor's own task, which passes on a mask's infinities and names any fault."""
        task = MergeTask(
            name=member.name,
            recipe=member.recipe,
            elements=range(member.source.count),
            rounding=self.rounding,
            device=self.device,
            sample_share=self.sample_share,
        )
        return RoundingStats.from_numbers(task.run(sink) or ())
