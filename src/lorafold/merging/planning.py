"""Plans a merge: everything about it that is fixed before any output is written."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters import noise_levels
from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import other_base_warning
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.call_log import offered
from lorafold.errors import UnsupportedError
from lorafold.matching.adapters import (
    MatchedAdapter,
    bind_to_base,
    match_adapters,
    require_fit,
    require_plain_targets,
)
from lorafold.matching.schedules import ScaledMatch, Schedule
from lorafold.matching.selection import Selection
from lorafold.merging import settings
from lorafold.merging.applying import apply_module, apply_replacements, base_recipes
from lorafold.merging.frozen_base import refuse_merged_state_dict
from lorafold.merging.recipes import Recipe
from lorafold.merging.ties import settle_aliases, settle_tie
from lorafold.models.model import Model, dtype_settings, updated
from lorafold.models.ties import Tie, is_causal
from lorafold.quantisation.schemes import refuse_quantised, refuse_unless_copyable
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import TensorSpec
from lorafold.wording import counted, some


@dataclass(frozen=True)
class AppliedAdapter:
    """One adapter in a merge, with its strength and the scale of each matched module."""

    matched_adapter: MatchedAdapter
    strength: float
    scaled_matches: tuple[ScaledMatch, ...]


@dataclass(frozen=True, kw_only=True)
class MergePlan:
    """The recipe of every output tensor, with the changes to the config and the warnings."""

    model: Model
    applied_adapters: tuple[AppliedAdapter, ...]
    recipes: dict[str, Recipe]
    config_changes: dict[str, object]
    warnings: tuple[str, ...]

    @property
    def token_count(self) -> int | None:
        """The number of rows in the merged model's token embedding, if it has one."""
        tables = (
            r for n, r in self.recipes.items() if is_token_embedding(n) or n == "token_embd.weight"
        )
        return max((recipe.spec.shape[0] for recipe in tables if recipe.spec.shape), default=None)

    @property
    def adapters(self) -> list[Adapter]:
        """The adapters that are merged, in their order."""
        return [applied.matched_adapter.adapter for applied in self.applied_adapters]


@dataclass(frozen=True, kw_only=True)
class MergeOptions:
    """The options of `merge` and `verify` that decide which weights the result has."""

    schedule: Schedule
    selection: Selection
    allow_unmatched: bool = False
    fan_in_fan_out: bool | None = None
    dtype: DType | None = None
    keeps_formats: bool = False  # `--quantize same`
    quantize: str | None = None  # any other type of `--quantize`
    like: Model | None = None
    is_file: bool = False  # the output is a single file, and so has no config


def plan_merge(
    model: Model, weighted: Sequence[tuple[Adapter, float]], options: MergeOptions
) -> MergePlan:
    """Matches adapters to a base, and returns the recipe of every output tensor.

    `weighted` pairs each adapter with its strength. It reads no weights, except to compare tensors
    that are tied or replaced.
    """
    adapters = [adapter for adapter, _ in weighted]
    for adapter in adapters:
        adapter.require_usable()
    if options.dtype or options.quantize or options.like:
        refuse_quantised(model)
    refuse_unless_copyable(model)
    name = model.checkpoint.gguf_field("general.architecture")
    is_unmapped = not model.config and any(key.startswith("blk.") for key in model.weights)
    if model.checkpoint.is_gguf and is_unmapped and any(a.dialect != "gguf" for a in adapters):
        raise UnsupportedError(
            f"{model.label} is a {name} model, and lorafold does not know whether llama.cpp "
            "rearranged its weights; merge into the safetensors original, or convert the adapter "
            "with llama.cpp first"
        )
    model, adapters = bind_to_base(model, adapters)
    matched_adapters, tie = match_adapters(
        model, adapters, options.selection, options.fan_in_fan_out
    )
    if adapters:
        require_plain_targets(matched_adapters, model, tie)
        require_fit(matched_adapters, model, options.allow_unmatched, offered("--allow-unmatched"))
    applied_adapters = tuple(
        _applied(m, strength, options.schedule, model)
        for m, (_, strength) in zip(matched_adapters, weighted, strict=True)
    )

    tie = tie if tie and _touches(matched_adapters, tie) else None
    tied = tie.members(model) if tie else []
    recipes = base_recipes(model, tie)
    apply_replacements(recipes, matched_adapters, model, tied)
    for applied in applied_adapters:
        for scaled in applied.scaled_matches:
            apply_module(recipes, scaled)
        refuse_merged_state_dict(applied.matched_adapter, recipes, model)

    changes = settings.vocabulary_settings(model, recipes)
    warnings = [*_warnings(model, applied_adapters), *options.selection.warnings()]
    if tie and settle_tie(recipes, tie, tied, model):
        if tie.flagged:
            untied = model.with_setting("tie_word_embeddings", False, everywhere=True)
            changes = updated(changes, untied)
        elif not model.config:
            warnings.append(
                f"the adapter unties {some(tied)}; load the result only into a model that keeps "
                "them apart, as with tie_word_embeddings=False"
            )
        else:
            warnings.append(
                "the adapter unties the token embeddings from the output head, and "
                f"{model.model_type} has no setting for that; transformers 5 loads them apart, but "
                "older releases tie them again"
            )
    warnings += options.schedule.warnings(adapters)
    warnings += settle_aliases(recipes, model, tied)
    changes = updated(changes, settings.head_settings(model, adapters, recipes))
    if options.dtype:
        recipes = _cast(recipes, options.dtype)
        changes = updated(changes, dtype_settings(model.config, options.dtype))
    added = [name for name, r in recipes.items() if r.is_replaced and name not in model.weights]
    warnings += settings.head_warnings(model, adapters, changes, added)
    return MergePlan(
        model=model,
        applied_adapters=applied_adapters,
        recipes=recipes,
        config_changes=changes if model.config else {},
        warnings=tuple(warnings),
    )


def _applied(
    matched: MatchedAdapter, strength: float, schedule: Schedule, model: Model
) -> AppliedAdapter:
    # Looking for a diffusion family among the many names of a language model would be in vain.
    is_of_no_family = is_causal(model) and schedule.block_weights is None
    detected = DetectedLayout.of({}) if is_of_no_family else None
    own = schedule.of(matched.adapter)
    scaled = own.scaled_matches(matched.matches, strength, model.weights, detected)
    return AppliedAdapter(matched, strength, tuple(scaled))


def _touches(matched_adapters: Sequence[MatchedAdapter], tie: Tie) -> bool:
    targets = {matched.target for m in matched_adapters for matched in m.replacements}
    targets |= {name for m in matched_adapters for match in m.matches for name in match.targets}
    return not targets.isdisjoint((*tie.names, *tie.biases))


def _cast(recipes: dict[str, Recipe], dtype: DType) -> dict[str, Recipe]:
    """Gives every weight the type. Shared recipes stay shared, and a mask's -1e9 stays as it is."""
    cast = {
        recipe: replace(recipe, spec=TensorSpec(dtype, recipe.spec.shape))
        for name, recipe in recipes.items()
        if recipe.spec.dtype.holds_weights and not name.endswith(".masked_bias")
    }
    return {name: cast.get(recipe, recipe) for name, recipe in recipes.items()}


def _warnings(model: Model, applied_adapters: Sequence[AppliedAdapter]) -> Iterator[str]:
    if held := [name for name in model.weights if re.search(r"\.lora_[AB]$", name)]:
        yield (
            f"{model.label} itself holds LoRA factors, such as {held[0]}; if it was saved after "
            "eval(), its weights have the update already, and the result has it twice"
        )
    if any(name.startswith("model_ema.") for name in model.weights):
        yield f"{model.label} also has model_ema weights, which no adapter changes; do not use them"
    for applied in applied_adapters:
        matched_adapter = applied.matched_adapter
        adapter = matched_adapter.adapter
        if adapter.bundled:
            yield (
                f"{adapter.label} bundles text embeddings ({some(adapter.bundled, 1)}), which have "
                "no place in a model; load them as textual inversions"
            )
        tops = {
            name.partition(".")[0] for match in matched_adapter.matches for name in match.targets
        }
        has_two = any(name.startswith("transformer_2.") for name in model.weights)
        if has_two and tops == {"transformer"} and not noise_levels.is_half(adapter):
            yield (
                f"{adapter.label} went into transformer, and not transformer_2; if it is for that "
                "one, give its folder as the base"
            )
        yield from adapter.warnings
        if warning := other_base_warning(adapter, model):
            yield warning
        strengths = {scaled.strength for scaled in applied.scaled_matches} or {applied.strength}
        if matched_adapter.replacements and strengths != {1}:
            count = counted(len(matched_adapter.replacements), "tensor")
            yield (
                f"{adapter.label} replaces {count}, to which no strength applies; to keep the "
                f"base's values, leave them out with {offered('--skip')}"
            )
