"""Plans a whole merged model, as `merge` writes it and as `inspect --base` foresees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter
from lorafold.folding.encoding import Retyped, as_stored
from lorafold.folding.planning import Choices, Plan, plan_merge
from lorafold.folding.side_files import SideFiles, side_files
from lorafold.folding.special_tokens import with_trained_tokens
from lorafold.weights.models import Model


@dataclass(frozen=True)
class MergedModel:
    """The tensors of a merged model under their stored names and types, and its other files."""

    plan: Plan
    files: SideFiles
    retyped: Sequence[Retyped]


def plan_merged_model(
    base: Model, weighted: Sequence[tuple[Adapter, float]], choices: Choices
) -> MergedModel:
    """Plans the merge, and raises every refusal that does not depend on where the output goes."""
    plan, retyped = as_stored(plan_merge(base, weighted, choices), choices.dtype)
    plan, files = with_trained_tokens(plan, side_files(plan.model, plan.adapters))
    return MergedModel(plan, files, retyped)
