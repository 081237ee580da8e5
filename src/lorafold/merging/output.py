"""Lays out a merged model like its base: a file, a folder, or a pipeline of folders."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TypeVar

from lorafold.errors import UsageError
from lorafold.execution.staging import Destination
from lorafold.merging.merged_model import MergedModel
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.model import CONFIG, QUANTISATION, Model, dtype_settings, model_of, updated
from lorafold.publishing.cards import ModelCard, stated_fields
from lorafold.publishing.naming import repo_of_copy
from lorafold.publishing.provenance import Provenance
from lorafold.publishing.stamps import current_provenance, stamped
from lorafold.storage.arrangement import OutputLayout, OutputTensors, arrange
from lorafold.storage.dtypes import DType
from lorafold.storage.files import File, MemoryFile, json_bytes
from lorafold.storage.pipelines import WholePipeline
from lorafold.storage.tensors import LazyTensor

_Value = TypeVar("_Value")
# With one of these, vLLM would take decoded weights for quantised ones.
_QUANTISER_CONFIGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


class MergeOutput:
    """The files that a merge writes, planned before any value is computed.

    `layout` has every file and each tensor's offset in it. `left_out` names the files and
    archive entries of the base that the output does not get.
    """

    def __init__(
        self,
        merged: MergedModel,
        destination: Destination,
        max_shard_bytes: int | None,
        dtype: DType | None,
    ) -> None:
        self._destination, self._max_shard_bytes = destination, max_shard_bytes
        self._provenance = current_provenance(merged.base.checkpoint)
        plan, checkpoint = merged.plan, merged.plan.model.checkpoint
        if isinstance(checkpoint, WholePipeline):
            self._lay_out_pipeline(plan, checkpoint, dtype)
        else:
            tensors, files = _output_tensors(plan.recipes, plan.model.weights), merged.files.merged
            changes = {} if checkpoint.is_gguf else plan.config_changes
            self.layout = self._model_layout(plan.model, tensors, changes, files, dtype)
            left_out = checkpoint.left_out(destination.path)
            self.left_out = [name for name in left_out if name not in self.layout.copies]
        if self._provenance and not destination.is_file:
            self.layout = _card(merged, self._provenance).added_to(self.layout)

    def _model_layout(
        self,
        model: Model,
        tensors: OutputTensors,
        changes: dict[str, object],
        copies: Mapping[str, File],
        dtype: DType | None,
    ) -> OutputLayout:
        """Returns the files of one model: its weights, its config with `changes`, and `copies`."""
        destination, checkpoint = self._destination, stamped(model.checkpoint, self._provenance)
        layout = arrange(checkpoint, tensors, destination.path, self._max_shard_bytes)
        if destination.is_file:
            return layout
        edited = {
            name: file.read() for name, file in copies.items() if isinstance(file, MemoryFile)
        }
        texts = layout.texts | edited
        if changes or (model.config and CONFIG not in copies):
            texts[CONFIG] = json_bytes(updated(model.config, changes))
        stale = {*texts, *layout.plans}
        if dtype:
            stale.update(_QUANTISER_CONFIGS)
        copies = {name: file for name, file in copies.items() if name not in stale}
        return replace(layout, texts=texts, copies=copies)

    def _lay_out_pipeline(self, plan: MergePlan, whole: WholePipeline, dtype: DType | None) -> None:
        """Lays out a pipeline, component by component.

        One that changes loses its other variants, such as fp16. The rest keep all their files.
        """
        if self._destination.is_file:
            raise UsageError(
                f"{whole.label} is a pipeline, so the output must be a folder, not the file "
                f"{self._destination.label}"
            )
        changed, self.left_out = {}, []
        for component, checkpoint in whole.components.items():
            recipes, before = _within(component, plan.recipes), _within(component, whole.tensors)
            tensors, model = _output_tensors(recipes, before), model_of(checkpoint)
            if len(tensors.unchanged) < len(recipes) or self._max_shard_bytes:
                changes = dtype_settings(model.config, dtype) if dtype else {}
                if len(recipes) < len(before):  # its scales are gone
                    changes |= {QUANTISATION: None} if QUANTISATION in model.config else {}
                copies = checkpoint.side_files()[0]
                changed[component] = self._model_layout(model, tensors, changes, copies, dtype)
                names = checkpoint.left_out(self._destination.path)
                self.left_out += [f"{component}/{name}" for name in names]
        self.layout = whole.pipeline.layout_with(changed)
        self.left_out += whole.pipeline.other_files(changed)[1]


def _card(merged: MergedModel, provenance: Provenance) -> ModelCard:
    plan, base = merged.plan, merged.base
    named = [base.config.get("_name_or_path"), *(a.training.base for a in plan.adapters)]
    return ModelCard(
        provenance=provenance,
        inherited=stated_fields(base.checkpoint),
        copy_of=repo_of_copy(base.checkpoint, named),
        stored_like=plan.model.checkpoint,
        config=updated(plan.model.config, plan.config_changes),
        has_new_head="architectures" in plan.config_changes,
        adapter_cards=[stated_fields(adapter.checkpoint) for adapter in plan.adapters],
    )


def _within(component: str, named: Mapping[str, _Value]) -> dict[str, _Value]:
    prefix = f"{component}."
    return {n.removeprefix(prefix): value for n, value in named.items() if n.startswith(prefix)}


def _output_tensors(
    recipes: Mapping[str, Recipe], before: Mapping[str, LazyTensor]
) -> OutputTensors:
    """Returns each tensor's spec, those that keep the base's bytes, and those that are aliases.

    An alias gets no task, so codes whose task also writes their scales are never one.
    """
    return OutputTensors(
        {name: recipe.stored for name, recipe in recipes.items()},
        {name for name, r in recipes.items() if r.is_copy and r.source is before.get(name)},
        {name: _alias_key(recipe) for name, recipe in recipes.items()},
    )


def _alias_key(recipe: Recipe) -> Hashable:
    """Returns a value that is equal for two recipes only if they give the very same tensor."""
    computation = recipe.source.identity, recipe.spec.dtype, recipe.edits
    return *computation, recipe.written_by, recipe.outputs[1:]
