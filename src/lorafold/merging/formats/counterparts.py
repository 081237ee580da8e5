"""Finds, by names and shapes, the base's tensors that make up each weight of a `--like` model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from lorafold.architectures.core.architecture import LayerKind
from lorafold.architectures.core.gguf_layouts import inverse
from lorafold.architectures.core.gguf_sources import ValueChange
from lorafold.architectures.core.layer_kinds import is_kind
from lorafold.architectures.registry import model_type_named
from lorafold.errors import MismatchError
from lorafold.matching.experts import is_stack_transposed, one_expert_ref, stack_refs
from lorafold.matching.names import WeightIndex, fit_placements, matrix_shape
from lorafold.matching.refs import WeightRef
from lorafold.merging.formats.rearranging import (
    Link,
    changed_recipe,
    rearranged_recipe,
    renamed_recipe,
)
from lorafold.merging.recipes import Recipe
from lorafold.models.model import Model
from lorafold.placement import IndexMap, Placement
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.tensors import LazyTensor, TensorSpec
from lorafold.wording import shape_text

_MLX_SETTINGS = "quantization"  # the key of the config that shows a model of mlx-lm
_MLX_EXPERTS = ".switch_mlp."  # mlx-lm stacks each projection's experts under this module


@dataclass(frozen=True)
class Counterpart:
    """The base's tensors that make up one weight of a template."""

    sources: tuple[str, ...]
    links: tuple[Link, ...] = ()  # none if the weight is its one source, in the same order
    values: ValueChange | None = None  # that the template's maker applied to that one source

    def recipe(self, name: str, spec: TensorSpec, recipes: Mapping[str, Recipe]) -> Recipe:
        """Returns the recipe of the template's weight, given those of the base's tensors."""
        if self.links:
            return rearranged_recipe(self.links, recipes, spec)
        recipe = recipes[self.sources[0]]
        recipe = changed_recipe(recipe, self.values) if self.values else recipe
        return renamed_recipe(recipe, name, spec)


def not_the_base(template: Model, base: Model, cause: str) -> MismatchError:
    """Returns the error for a `--like` model that is no copy of the base."""
    return MismatchError(
        f"{template.label} is not a copy of {base.label}: {cause}; --like takes a copy of the very "
        "base that the adapter is merged into"
    )


class Counterparts:
    """The search for the weights of a template among those of a base.

    A wrong find cannot reach the output, since the values are compared afterwards.
    """

    def __init__(self, template: Model, base: Model, weights: Mapping[str, LazyTensor]) -> None:
        """`weights` are the base's, with a tied table under each of its names."""
        self._template, self._base, self._weights = template, base, weights
        self._index = WeightIndex(weights, base.label, base)
        self._own_index = WeightIndex(template.weights, template.label)

    def of(self, name: str) -> Counterpart | None:
        """Returns what a weight is made from, or None if the base has nothing of that name."""
        weight, index, layout = (
            self._template.weights[name],
            self._index,
            self._template.gguf_layout,
        )
        if layout and name not in layout.by_parameter:  # its order is llama.cpp's own
            return Counterpart((name,)) if self._is_whole(weight, name) else None
        stack = name.replace(_MLX_EXPERTS, ".experts.").removesuffix(".weight")
        if len(weight.shape) == 3 and ".experts." in stack and (refs := stack_refs(stack, index)):
            return self._stack(name, weight, refs)
        if not (ref := one_expert_ref(name, index) or index.ref(name)):
            return None
        is_turned = self._is_turned(name, weight)
        is_renamed = ref == WeightRef(ref.targets[:1]) and not is_turned
        if is_renamed and self._is_whole(weight, ref.targets[0]):
            return Counterpart(ref.targets, values=self._shift(name, ref.targets[0]))
        links = tuple(self._links(name, matrix_shape(weight), None, ref, is_turned))
        return self._linked(name, ref, links or self._table_links(name, weight, ref))

    def _is_whole(self, weight: LazyTensor, source: str) -> bool:
        """Says whether a base's tensor has a weight's shape, apart from axes of length 1."""
        if not (spec := self._index.specs.get(source)):
            return False
        ours, theirs = ([length for length in t.shape if length != 1] for t in (weight, spec))
        return ours == theirs or matrix_shape(weight) == matrix_shape(spec)

    def _is_turned(self, name: str, weight: LazyTensor) -> bool:
        """Says whether a quantiser has turned a layer that GPT-2 stores as (in, out)."""
        template, module = self._template, name.removesuffix(".weight")
        is_conv1d = model_type_named(self._base.model_type).uses_conv1d and len(weight.shape) == 2
        is_linear = isinstance(weight, QuantisedWeight) and not template.checkpoint.is_gguf
        return is_conv1d and is_linear and is_kind(module, LayerKind.PERHAPS_CONV1D)

    def _shift(self, name: str, source: str) -> ValueChange | None:
        """Tells whether mlx-lm has added one to a norm, as it does for some models."""
        weight, stored = self._template.weights[name], self._template.stored
        if "norm" not in name or weight.shape[1:] or not (stored and stored.setting(_MLX_SETTINGS)):
            return None
        gaps = weight.load().float() - self._weights[source].load().float()
        return ValueChange.PLUS_ONE if abs(gaps.mean().item() - 1) < 0.5 else None

    def _stack(self, name: str, weight: LazyTensor, refs: list[WeightRef]) -> Counterpart:
        if layout := self._template.gguf_layout:
            is_transposed = layout.by_parameter[name][0].source.transposed
        else:
            is_transposed = is_stack_transposed(WeightRef((name,), expert=0), self._own_index)
        first, matrix = refs[0], matrix_shape(weight, 0)
        is_plain = first == WeightRef(first.targets[:1], expert=0)
        is_alike = is_plain and is_transposed == is_stack_transposed(first, self._index)
        if is_alike and self._is_whole(weight, first.targets[0]):
            return Counterpart(first.targets)
        links = [
            list(self._links(name, matrix, expert, ref, is_transposed))
            for expert, ref in enumerate(refs)
        ]
        is_complete = len(refs) == weight.shape[0] and all(links)
        return self._linked(name, first, tuple(n for own in links for n in own) * is_complete)

    def _links(
        self,
        name: str,
        matrix: tuple[int, int],
        expert: int | None,
        ref: WeightRef,
        is_transposed: bool,
    ) -> Iterator[Link]:
        """Yields the links to one matrix of a weight, which is (in, out) if `is_transposed`."""
        shape = matrix[::-1] if is_transposed else matrix
        for own in fit_placements(ref, shape, is_stack_transposed(ref, self._index), self._index):
            rows, columns = (own.columns, own.rows) if own.transposed else (own.rows, own.columns)
            placement = Placement(
                name,
                matrix,
                rows=inverse(rows),
                columns=inverse(columns),
                transposed=own.transposed != is_transposed,
                expert=expert,
            )
            yield Link(own.target, own.shape, own.expert, placement)

    def _table_links(self, name: str, weight: LazyTensor, ref: WeightRef) -> tuple[Link, ...]:
        """Links a table with a row for each token, whose padding a converter may cut or extend."""
        module, source = name.rpartition(".")[0], self._index.specs[ref.targets[0]]
        is_table = is_kind(module, LayerKind.ROW_PER_TOKEN) or "embed_tokens" in module
        if (
            not is_table
            or ref != WeightRef(ref.targets[:1])
            or weight.shape[1:] != source.shape[1:]
        ):
            return ()
        rows = IndexMap.of(min(weight.shape[0], source.shape[0]))
        columns = IndexMap.of(math.prod(weight.shape[1:]))
        placement = Placement(name, matrix_shape(weight), rows=(rows,), columns=(columns,))
        return (Link(ref.targets[0], matrix_shape(source), None, placement),)

    def _linked(self, name: str, ref: WeightRef, links: tuple[Link, ...]) -> Counterpart:
        if not links:
            ours, theirs = self._template.weights[name], self._index.specs[ref.targets[0]]
            cause = (
                f"its {name} is {shape_text(ours.shape)}, which does not fit the base's "
                f"{ref.targets[0]} ({shape_text(theirs.shape)})"
            )
            raise not_the_base(self._template, self._base, cause)
        return Counterpart(tuple(dict.fromkeys(link.source for link in links)), links)
