"""Adapters whose alpha is not in the file, and so cannot follow a change of rank."""

from __future__ import annotations

from lorafold.adapters.adapter import Adapter, Ranks, Revision


def keep_alpha(adapter: Adapter, ranks: Ranks, uniform: bool) -> Revision:
    """The scale will be the same alpha over the new rank; the factors make up for that."""
    by_name = {module.name: rank / (module.rank or rank) for module, rank in ranks.items()}
    gains = {m: by_name.get(m.name.removesuffix(".bias"), 1.0) for m in adapter.modules}
    return Revision({module: gain for module, gain in gains.items() if gain != 1})
