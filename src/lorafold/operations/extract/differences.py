"""Pairs each tensor of a fine-tuned model with what the base has in its place."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from lorafold.architectures.core.blocks import is_numbered
from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.linalg.precision import Precision
from lorafold.matching.names import WeightIndex, fit_placements, matrix_shape
from lorafold.matching.refs import WeightRef
from lorafold.matching.replacements import may_resize
from lorafold.merging.applying import base_recipes
from lorafold.merging.edits import RecipeWeight, WeightParts
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import FullRankUpdate
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.loading.views import expert_of
from lorafold.models.model import BUFFERS, Model
from lorafold.models.ties import find_tie
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor, same_values
from lorafold.wording import counted, shape_text, some

_NEW_HEAD = re.compile(r"(^|\.)(pooler|pre_classifier|classifier)\.")


@dataclass(frozen=True, eq=False)
class Difference(FullRankUpdate):
    """A tensor of the fine-tune minus the base's, as an update that is computed when it is read."""

    kind = "a difference"
    name: str
    tuned: LazyTensor
    base: LazyTensor | None = None  # if the base has it as one tensor that is laid out alike
    parts: WeightParts = ()  # or else, the pieces of the base's tensors that make it up

    @property
    def shape(self) -> tuple[int, int]:
        """The tensor's shape as a matrix, with all axes after the first flattened."""
        return matrix_shape(self.tuned)

    @property
    def is_new(self) -> bool:
        """Whether the base has nothing to subtract, as for a new head or a table that has grown."""
        return not self.parts and (not self.base or self.base.count != self.tuned.count)

    def to_dense(self, precision: Precision) -> torch.Tensor:
        values = LazyMatrix.of(self.tuned).load(precision)
        if not self.base:
            return values.sub_(RecipeWeight(self.shape, self.parts).original(precision))
        pieces = values.view(-1).split(CHUNK_ELEMENTS)
        for piece, old in zip(pieces, self.base.chunks(range(self.base.count)), strict=True):
            piece.sub_(precision.take(old))
        return values

    def is_zero(self) -> bool:
        """Tells whether the tensor is unchanged, or was only saved in another type."""
        return not self.is_new and all(
            torch.equal(new, old.to(new.dtype)) for new, old in self._chunks()
        )

    def norm(self) -> float:
        """Returns the change's Frobenius norm, in which rows that one model lacks count in full."""
        norms = [torch.dist(new.double(), old.double()).item() for new, old in self._chunks()]
        if self.base:
            shorter, longer = sorted((self.base, self.tuned), key=lambda tensor: tensor.count)
            rest = longer.chunks(range(shorter.count, longer.count))
            norms += [chunk.double().norm().item() for chunk in rest]
        return math.hypot(*norms)

    def rounding_error(self, dtype: DType | None, is_added: bool) -> float:
        """Returns the error of storing it whole in `dtype`, as a difference or as a new value."""
        own = self.tuned.dtype
        final = dtype or own
        if min(own.size_bytes, final.size_bytes) >= 4 or (final == own and not is_added):
            return 0.0
        if is_added:
            chunks = (new.double() - old.double() for new, old in self._chunks())
        else:
            chunks = (new.double() for new in self.tuned.chunks(range(self.tuned.count)))
        errors = (torch.dist(c, c.to(own.native).to(final.native).double()) for c in chunks)
        return math.hypot(*map(float, errors))

    def by_expert(self) -> tuple[Difference, ...]:
        """Returns the difference of each expert in a stack that both models have."""
        assert self.base
        return tuple(
            Difference(self.name, expert_of(self.tuned, expert), expert_of(self.base, expert))
            for expert in range(self.tuned.shape[0])
        )

    def _chunks(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the fine-tune's and the base's values in pieces, as far as both have them."""
        if self.base:
            shared = range(min(self.base.count, self.tuned.count))
            yield from zip(self.tuned.chunks(shared), self.base.chunks(shared), strict=True)
        else:
            old = RecipeWeight(self.shape, self.parts).original(Precision())
            yield self.tuned.load().view(self.shape), old


def differences(
    base: Model, tuned: Model, ignored: Collection[str]
) -> tuple[list[Difference], list[str]]:
    """Pairs the tensors from headers alone, and lists those that only the base has.

    `ignored` are tensors of the base that a fine-tune need not have.
    """
    tie = find_tie(base, base.architecture)
    recipes = base_recipes(base, tie)
    weight_index = WeightIndex({name: recipe.spec for name, recipe in recipes.items()}, base.label)
    found, strays, unused = [], [], dict(base.weights)
    for name, tensor in tuned.weights.items():
        if BUFFERS.search(name) or not tensor.count or not tensor.dtype.is_float:
            continue
        if not (ref := weight_index.ref(name)):
            if LABEL_LAYER.fullmatch(name) or _NEW_HEAD.search(name):
                found.append(Difference(name, tensor))
            else:
                strays.append(name)
            continue
        for target in ref.targets:
            unused.pop(target, None)
        old = recipes[ref.targets[0]].source
        is_plain = ref == WeightRef(ref.targets[:1])
        is_resized = old.shape[1:] == tensor.shape[1:] and may_resize(ref.targets[0])
        if is_plain and (matrix_shape(old) == matrix_shape(tensor) or is_resized):
            found.append(Difference(name, tensor, old))
        elif placements := fit_placements(ref, matrix_shape(tensor), False, weight_index):
            found.append(
                Difference(name, tensor, None, tuple((p, recipes[p.target]) for p in placements))
            )
        else:
            raise MismatchError(
                f"{name} is {shape_text(tensor.shape)} in {tuned.label}, but "
                f"{shape_text(old.shape)} in {base.label}; is that the model that was fine-tuned?"
            )
    missing = [n for n, t in unused.items() if t.count and t.dtype.is_float and n not in ignored]
    missing = [n for n in missing if not BUFFERS.search(n) and (not tie or n not in tie.names)]
    blocks = (
        [] if weight_index.components.detected.name_table else list(filter(is_numbered, missing))
    )
    for names, owner, other in ((strays, tuned, base), (blocks, base, tuned)):
        if names:
            raise MismatchError(
                f"{owner.label} has {counted(len(names), 'tensor')} that {other.label} lacks "
                f"({some(names)}); is one a fine-tune of the other?"
            )
    return found, missing


def changed_integers(base: Model, tuned: Model) -> list[str]:
    """Lists the changed tensors of whole numbers, such as routing tables, which have no norm."""
    return [
        name
        for name, tensor in tuned.weights.items()
        if not tensor.dtype.is_float and not BUFFERS.search(name) and name in base.weights
        if not same_values(tensor, base.weights[name])
    ]
