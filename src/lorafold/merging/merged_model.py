"""Plans a whole merged model, as `merge` writes it and as `inspect --base` foresees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.merging.encoding import Retyped, as_stored
from lorafold.merging.planning import MergeOptions, MergePlan, plan_merge
from lorafold.merging.side_files import SideFiles, side_files
from lorafold.merging.special_tokens import with_trained_tokens
from lorafold.models.configs import changed_settings
from lorafold.models.model import CONFIG, Model
from lorafold.wording import some


@dataclass(frozen=True)
class MergedModel:
    """The tensors of a merged model under their stored names and types, and its other files."""

    plan: MergePlan
    files: SideFiles
    retyped: Sequence[Retyped]


def plan_merged_model(
    base: Model, weighted: Sequence[tuple[Adapter, float]], options: MergeOptions
) -> MergedModel:
    """Plans the merge, and raises every refusal that does not depend on where the output goes."""
    plan, retyped = as_stored(plan_merge(base, weighted, options), options.dtype)
    plan, files = with_trained_tokens(plan, side_files(plan.model, plan.adapters))
    warnings = (*plan.warnings, *_config_warnings(base, plan.adapters))
    return MergedModel(replace(plan, warnings=warnings), files, retyped)


def _config_warnings(base: Model, adapters: Sequence[Adapter]) -> Iterator[str]:
    """Some trainers save the model's config beside the adapter, with what they changed in it."""
    for checkpoint in (adapter.checkpoint for adapter in adapters):
        file = checkpoint.beside(CONFIG) if checkpoint.is_folder else None
        if file and (keys := changed_settings(base.config, file.read_json())):
            yield (
                f"{file.label} differs from the base's config in {some(keys, 8)}, and the result "
                "keeps the base's values; change them if the adapter was trained with the others"
            )
