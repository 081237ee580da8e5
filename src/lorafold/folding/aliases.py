"""Names under which a state dict or a torch archive holds one tensor, other than token tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable

from lorafold.folding.recipes import Recipe
from lorafold.weights.models import Model
from lorafold.wording import some


def settle_aliases(recipes: dict[str, Recipe], model: Model, tied: Collection[str]) -> list[str]:
    """Warns of those that came apart. loralib lists a convolution's own tensors twice."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, weight in model.weights.items():
        if weight.count and name not in tied:
            groups[weight.identity].append(name)
    warnings = []
    for names in groups.values():
        changed = [name for name in names if recipes[name].edits or recipes[name].is_replaced]
        for name in changed:
            module, _, parameter = name.rpartition(".")
            if (twin := f"{module}.conv.{parameter}") in names and twin not in changed:
                recipes[twin] = recipes[name]
        stale = [
            name for name in names if not recipes[name].edits and not recipes[name].is_replaced
        ]
        if changed and stale:
            warnings.append(
                f"{changed[0]} was one tensor with {some(stale)}, but only it is adapted; load "
                "the result only into a model that keeps them apart"
            )
    return warnings
