"""Keeps a merge's tensors in a scratch folder, where they can be run and refitted as a model."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from lorafold.deferred import torch
from lorafold.execution.runner import Runner
from lorafold.execution.sinks import FileOffset, FileSink
from lorafold.execution.tasks import Measured
from lorafold.merging.exact import ExactWeight
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.merging.tasks import MergeTasks
from lorafold.models.decoding import decoded
from lorafold.models.model import Model, updated
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.rounding import Rounding
from lorafold.quantisation.transposed import TransposedStack
from lorafold.storage.files import LocalFile
from lorafold.storage.tensors import CHUNK_ELEMENTS, FileTensor, LazyTensor


class StagedMerge:
    """The computed tensors of one plan, each in a file of its own in `folder`."""

    def __init__(self, plan: MergePlan, folder: Path) -> None:
        self.plan, self._folder, self._numbers = plan, folder, count()
        self.tensors: dict[str, FileTensor] = {}  # by their keys in the output

    def compute(self, rounding: Rounding, device: str, runner: Runner) -> dict[str, list[Measured]]:
        """Runs the merge with plain rounding, and returns what each key's tasks measured."""
        keys = [key for key, recipe in self.plan.recipes.items() if not recipe.is_copy]
        self.tensors, sink = self.new_files(keys)
        tasks_for = MergeTasks(self.plan.recipes, rounding, device)
        tasks = [(key, task) for key in keys for task in tasks_for(key)]
        results = runner.map(lambda own: own[1].run(sink), tasks, lambda own: own[1].size_bytes)
        measured: dict[str, list[Measured]] = {key: [] for key in keys}
        for (key, _), result in zip(tasks, results, strict=True):
            measured[key].append(result)
        return measured

    def new_files(self, keys: Iterable[str]) -> tuple[dict[str, FileTensor], FileSink]:
        """Makes a file for each of those tensors, and returns them with a sink to fill them."""
        tensors, offsets = {}, {}
        for key in keys:
            recipe, path = self.plan.recipes[key], self._folder / f"{next(self._numbers)}.tensor"
            with path.open("xb") as stream:
                stream.truncate(recipe.stored.size_bytes)
            offsets[key] = FileOffset(path, 0, checksummed=False)
            tensors[key] = FileTensor(
                recipe.stored.dtype,
                recipe.stored.shape,
                key,
                f"the scratch file {path.name}",
                file=LocalFile(path, is_watched=False),
                offset_bytes=0,
            )
        return tensors, FileSink(offsets)

    def model(self) -> Model:
        """Returns the output as lorafold would open it if it were written now."""
        plan, checkpoint = self.plan, self.plan.model.checkpoint
        tensors = {key: self.tensors.get(key, r.source) for key, r in plan.recipes.items()}
        named = {k: t if t.name == k else replace(t, name=k) for k, t in tensors.items()}
        shard = replace(checkpoint.shards[0], tensors=named, metadata=checkpoint.metadata)
        config = updated(plan.model.config, plan.config_changes)
        return decoded(Model(replace(checkpoint, shards=(shard,)), config))

    def exact_weights(self, rounded: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Returns the decoded weights of `model` as they were before any rounding."""
        exact = dict(rounded)
        for name, weight in rounded.items():
            if (key := output_key(name, weight)) in self.tensors:
                recipe = self.plan.recipes[key]
                exact[name] = values = ExactWeight.of(name, recipe)
                if is_turned(weight, recipe):
                    exact[name] = _TurnedStack(
                        values.dtype, weight.shape, name, values.origin, values
                    )
        return exact

    def as_copies(self) -> MergePlan:
        """Returns the plan that copies the staged tensors.

        Their names hold a digest of their bytes. A job's identity includes those names, so a run
        that is resumed with another text, or fitted in any other way, does not mix two results.
        """
        recipes = dict(self.plan.recipes)
        for key, tensor in self.tensors.items():
            with tensor.file.open() as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
            recipes[key] = Recipe(replace(tensor, name=f"{key} ({digest[:32]})"), tensor)
        return replace(self.plan, recipes=recipes)


def output_key(name: str, weight: LazyTensor) -> str:
    """Returns the key of the recipe that writes a decoded weight."""
    return next(iter(weight.parts)) if isinstance(weight, QuantisedWeight) else name


def is_turned(weight: LazyTensor, recipe: Recipe) -> bool:
    """Says whether a recipe computes the transpose of each matrix in a decoded stack."""
    return isinstance(weight, TransposedStack) and not isinstance(recipe.packed, TransposedStack)


@dataclass(frozen=True, eq=False)
class _TurnedStack(LazyTensor):
    """A stack of matrices, each of which is the transpose of that in `stack`."""

    stack: LazyTensor

    @property
    def identity(self) -> Hashable:
        return "turned", self.stack.identity

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        size = self.count // self.shape[0]
        for start in elements[::step]:
            stop = min(start + step, elements.stop)
            whole = range(start - start % size, stop + -stop % size)
            values = torch.empty(len(whole) // size, *self.shape[1:], dtype=self.dtype.native)
            for matrix, chunk in zip(values, self.stack.chunks(whole, size), strict=True):
                matrix.copy_(chunk.view(self.stack.shape[1:]).T)
            yield values.view(-1)[start - whole.start : stop - whole.start]
