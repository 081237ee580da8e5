"""Plans a whole merged model, as `merge` writes it and as `inspect --base` foresees it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters import companions
from lorafold.adapters.adapter import Adapter
from lorafold.merging.encoding import Retyped, as_stored
from lorafold.merging.planning import MergeOptions, MergePlan, plan_merge
from lorafold.merging.side_files import SideFiles, dropped_weights_warnings, side_files
from lorafold.merging.special_tokens import with_trained_tokens
from lorafold.models.configs import changed_settings
from lorafold.models.model import CONFIG, Model
from lorafold.models.tokenizers import is_tokenizer_file
from lorafold.storage.files import File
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
    plan, retyped = as_stored(
        plan_merge(base, weighted, options), options.dtype, options.keeps_formats
    )
    plan, files = with_trained_tokens(plan, side_files(plan.model, plan.adapters))
    warnings = (*plan.warnings, *_config_warnings(base, plan.adapters))
    return MergedModel(replace(plan, warnings=warnings), files, retyped)


def _config_warnings(base: Model, adapters: Sequence[Adapter]) -> Iterator[str]:
    """Names the settings that a trainer changed in a config saved beside the adapter."""
    for checkpoint in (adapter.checkpoint for adapter in adapters):
        file = checkpoint.beside(CONFIG) if checkpoint.is_folder else None
        if file and (keys := changed_settings(base.config, file.read_json())):
            yield (
                f"{file.label} differs from the base's config in {some(keys, 8)}, and the result "
                "keeps the base's values; change them if the adapter was trained with the others"
            )


def lost_file_warnings(merged: MergedModel, is_folder: bool) -> Iterator[str]:
    """Names the trained files of the base and the adapters that the merged model does not get."""
    remedy = "the model has no place for it, or takes that of another adapter"
    if not is_folder:
        remedy = "only a folder as the output can hold such files"
    checkpoints = [adapter.checkpoint for adapter in merged.plan.adapters]
    yield from companions.lost_file_warnings(checkpoints, _kept_files(merged, is_folder), remedy)
    if is_folder:
        yield from dropped_weights_warnings(merged.plan.model, merged.plan.adapters)


def adapters_left_out(merged: MergedModel, is_folder: bool) -> Iterator[str]:
    """Yields the adapters' files and archive entries that the merged model does not get."""
    kept = _kept_files(merged, is_folder)
    for adapter in merged.plan.adapters:
        files = companions.carried_files(adapter.checkpoint)
        yield from (files[name].label for name in companions.lost_files(files, kept))
        yield from (*adapter.checkpoint.left_out(None), *adapter.bundled)


def _kept_files(merged: MergedModel, is_folder: bool) -> Mapping[str, File]:
    """Returns the files that stay in effect, which beside bare weights are the base's.

    A GGUF file takes an adapter's tokenizer into its header.
    """
    files = merged.files
    if is_folder:
        return files.merged
    is_gguf = merged.plan.model.checkpoint.is_gguf
    in_header = {n: f for n, f in files.merged.items() if is_gguf and is_tokenizer_file(n)}
    return {**files.of_base, **in_header}
