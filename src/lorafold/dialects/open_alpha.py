"""Resizes adapters whose alpha is not in the file, and so cannot follow a change of rank."""

from __future__ import annotations

from collections.abc import Iterator

from lorafold.adapters.adapter import Adapter, Module, Ranks, ScaleSettings


def keep_alpha(adapter: Adapter, ranks: Ranks, uniform: bool) -> ScaleSettings:
    """Plans new ranks under the same alpha, with factors that make up for the new scale."""
    by_name = {module.name: rank / _old_rank(module) for module, rank in ranks.items()}
    rescale = {m: by_name.get(m.name.removesuffix(".bias"), 1.0) for m in adapter.modules}
    rescale = {module: gain for module, gain in rescale.items() if gain != 1}
    return ScaleSettings(rescale=rescale, warnings=tuple(_warnings(adapter, ranks)))


def _old_rank(module: Module) -> float:
    return module.scale.divisor or module.rank or 1


def _warnings(adapter: Adapter, ranks: Ranks) -> Iterator[str]:
    if scaleless := [module for module in ranks if module.scale.divisor is None]:
        yield f"the result is plain LoRA; use it with alpha {scaleless[0].rank} and no --initial"
    else:
        yield (
            f"{adapter.label} does not hold its alpha; use the result with the same alpha as "
            "before, and a scale of alpha / the new rank"
        )
    if len(set(ranks.values())) > 1:
        yield "the ranks are mixed, which a trainer may not load; --pad writes one rank"
