"""Lets a PEFT folder hold the biases that IA³ or GLoRA change in only some of the layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lorafold.adapters.builder import AdapterBuilder
from lorafold.adapters.sums import FullRankSum, Term
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.linalg.precision import Precision
from lorafold.matching.names import WeightIndex
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.transforms import EffectOnWeight
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some


def with_whole_biases(
    changes: Sequence[WeightUpdate], builder: AdapterBuilder
) -> Sequence[WeightUpdate]:
    """Turns changes of biases that were computed from the base into the biases' new values.

    It does so only where they must be, since PEFT's `lora_bias` is for all layers or for none.
    """
    added = [change for change in changes if not change.replaces]
    biases = [change for change in added if change.module_path.is_bias]
    is_computed = any(isinstance(t.update, EffectOnWeight) for c in biases for t in c.terms)
    if not (base := builder.base) or not is_computed or 2 * len(biases) == len(added):
        return changes
    weight_index = WeightIndex(base.weights, base.label, base)
    wholes = {
        change: _as_new_value(change, base.weights[name])
        for change in biases
        if (name := weight_index.name(change.name))
    }
    builder.warnings.append(
        f"PEFT adds to the biases of all adapted layers or of none, so "
        f"{some([c.name for c in wholes])} are stored whole, and no strength applies to them"
    )
    return [wholes.get(change, change) for change in changes]


def _as_new_value(change: WeightUpdate, old: LazyTensor) -> WeightUpdate:
    terms = (*change.terms, Term.of(DenseUpdate(LazyMatrix.of(old, 1))))
    values = FullRankSum(terms, change.matrix).to_dense(Precision(old.dtype.name == "float64"))
    new = in_memory(change.name, values.view(change.shape))
    term = Term.of(DenseUpdate(LazyMatrix.of(new, 1)))
    return replace(change, terms=(term,), dtype=new.dtype, replaces=True)
