"""Turns a plan for the decoded weights of a quantised or GGUF base into one for stored tensors."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from lorafold.call_log import offered
from lorafold.errors import UnsupportedError
from lorafold.merging.formats.gguf_keys import under_template_keys
from lorafold.merging.gguf_edits import require_place_in_gguf, under_gguf_keys
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.decoding import unquantised_settings
from lorafold.models.model import Model, updated
from lorafold.quantisation import comfy_markers
from lorafold.quantisation.base import PackableWeight, QuantisedWeight
from lorafold.quantisation.codecs import with_tensors_replaced
from lorafold.quantisation.unexplained import UnexplainedWeight
from lorafold.storage import gguf
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32, DType
from lorafold.storage.tensors import LazyTensor, TensorSpec
from lorafold.wording import counted, listed, size_text

_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32}  # as general.file_type numbers them
_IMATRIX = "quantize.imatrix."
# Only these float32 tensors follow --dtype, since a GGUF runtime may need the others in float32.
_NARROWED_IN_GGUF = re.compile(
    r"(attn_(q|k|v|qkv|output)|ffn_(up|down|gate|gate_up)(_exps|_shexp)?|^output|^token_embd)"
    r"\.weight$"
)


@dataclass(frozen=True)
class Retyped:
    """A changed tensor that is written in another type, because its own cannot be encoded."""

    name: str
    before: str
    after: str
    size_change_bytes: int


def as_stored(
    plan: MergePlan, dtype: DType | None, keeps_formats: bool, is_template: bool = False
) -> tuple[MergePlan, list[Retyped]]:
    """Returns the plan under the keys and types of the output's tensors, and those retyped.

    A plan is made for the decoded weights. Here each quantised weight is packed again, copied, or
    written as floats. With a `dtype`, nothing stays quantised. With `keeps_formats`, a weight that
    by default gets a wider type stays in its own. With `is_template`, the plan's model gives only
    the format, and every weight gets new scales.
    """
    plan = under_template_keys(plan) if is_template else under_gguf_keys(plan, dtype)
    keeps_formats |= is_template
    model, stored = plan.model, plan.model.stored
    if not stored:
        return plan, []
    is_gguf = stored.checkpoint.is_gguf
    recipes: dict[str, Recipe] = {}
    unpacked: dict[str, QuantisedWeight] = {}
    stays_quantised = False
    for key, recipe in plan.recipes.items():
        weight = model.weights.get(key, recipe.source)
        if keeps_formats and isinstance(weight, QuantisedWeight):
            is_source, weight = recipe.source is weight, weight.in_own_format()
            recipe = replace(recipe, source=weight) if is_source else recipe
        if is_gguf:
            recipe = _in_gguf(key, recipe, weight, stored, dtype)
        if isinstance(weight, UnexplainedWeight) and dtype:
            weight.refuse()
        if isinstance(weight, PackableWeight) and not dtype:
            recipes |= _packed_recipes(key, replace(recipe, has_new_scales=is_template), weight)
            stays_quantised = True
        elif isinstance(weight, QuantisedWeight):
            spec = TensorSpec(dtype or weight.plain_dtype, recipe.spec.shape)
            recipes[key], unpacked[key] = replace(recipe, spec=spec), weight
        else:
            recipes[key] = recipe
    retyped = list(_retyped(recipes))
    if stays_quantised:
        recipes = _companions(model, stored, unpacked.values()) | recipes

    checkpoint = _with_plain_names(stored.checkpoint, unpacked)
    recipes = {key: recipes[key] for key in checkpoint.tensors if key in recipes} | recipes
    checkpoint = _with_fresh_headers(checkpoint, dtype, stays_quantised, len(recipes))
    checkpoint = _without_imatrix(checkpoint) if is_template else checkpoint
    changes = {} if is_gguf else plan.config_changes
    if not stays_quantised:
        changes = updated(changes, unquantised_settings(stored), keeps_removals=True)
    warnings = [*_retyped_warnings(retyped, model.weights, keeps_formats)]
    warnings += () if dtype else _unpacked_warnings(unpacked.values(), keeps_formats)
    return replace(
        plan,
        model=replace(stored, checkpoint=checkpoint),
        recipes=recipes,
        config_changes=changes,
        warnings=(*plan.warnings, *warnings),
    ), retyped


def _in_gguf(
    key: str, recipe: Recipe, weight: LazyTensor, stored: Model, dtype: DType | None
) -> Recipe:
    """Refuses a change that a GGUF file cannot hold, and keeps its small tensors in float32."""
    if dtype and dtype.name not in _FILE_TYPES:
        raise UnsupportedError(f"a GGUF file cannot be {dtype.name}; use --dtype float32")
    require_place_in_gguf(key, recipe, weight, stored)
    if isinstance(weight, QuantisedWeight):
        return recipe
    stays_float32 = weight.dtype == FLOAT32 and not _NARROWED_IN_GGUF.search(key)
    spec = TensorSpec(FLOAT32 if stays_float32 else recipe.spec.dtype, recipe.spec.shape)
    return replace(recipe, spec=spec)


def _packed_recipes(key: str, recipe: Recipe, weight: PackableWeight) -> dict[str, Recipe]:
    """Returns a recipe for each part of a weight that stays quantised, by the part's key."""
    # The parts follow a weight that gets a new name, as a head does when it is untied.
    stem, old_stem = (name.removesuffix("weight") for name in (key, weight.found_as))
    keys = [
        key if old == weight.found_as else old.replace(old_stem, stem, 1) for old in weight.parts
    ]
    parts = list(weight.parts.values())
    if recipe.source is weight and not recipe.edits:
        return {own: Recipe(part, part) for own, part in zip(keys, parts, strict=True)}
    if recipe.spec.shape != weight.shape:
        raise UnsupportedError(
            f"the adapter resizes {key}, which is {weight.scheme}; store the result as floats with "
            f"{offered('--dtype')}"
        )
    recipes = {
        own: Recipe(part, spec, written_by=keys[0])
        for own, part, spec in zip(keys, parts, weight.output_specs(), strict=True)
    }
    return recipes | {keys[0]: replace(recipe, packed=weight, outputs=tuple(keys))}


def _retyped(recipes: Mapping[str, Recipe]) -> Iterator[Retyped]:
    for key, recipe in recipes.items():
        if recipe.packed and (old := recipe.packed.stored_codes).dtype != recipe.stored.dtype:
            new = recipe.stored
            yield Retyped(key, old.dtype.name, new.dtype.name, new.size_bytes - old.size_bytes)


def _companions(
    model: Model, stored: Model, unpacked: Collection[QuantisedWeight]
) -> dict[str, Recipe]:
    """Returns copies of the stored tensors that are not weights, such as markers and input scales.

    Those that belong to a layer which is written as plain floats are left out.
    """
    stems = tuple(weight.found_as.removesuffix("weight") for weight in unpacked)
    taken = set(model.weights)
    taken.update(key for weight in unpacked for key in weight.parts)
    return {
        key: Recipe(tensor, tensor)
        for key, tensor in stored.weights.items()
        if key not in taken and not key.startswith(stems)
    }


def _with_plain_names(
    checkpoint: Checkpoint, unpacked: Mapping[str, QuantisedWeight]
) -> Checkpoint:
    """Gives each decoded weight's name to its codes, so that it takes their shard and place."""
    renamed = {
        next(iter(weight.parts)): (key, weight.stored_codes)
        for key, weight in unpacked.items()
        if key == weight.found_as
    }
    return with_tensors_replaced(checkpoint, renamed)


def _with_fresh_headers(
    checkpoint: Checkpoint, dtype: DType | None, stays_quantised: bool, count: int
) -> Checkpoint:
    """Updates the header entries that the merge makes false, and leaves the others as they are."""
    fresh = {"split.tensors.count": gguf.entry("split.tensors.count", count, gguf.INT32)}
    if dtype and checkpoint.is_gguf:
        fresh["general.file_type"] = gguf.entry(
            "general.file_type", _FILE_TYPES[dtype.name], gguf.UINT32
        )
    shards = tuple(
        replace(
            shard,
            header=shard.header
            and {key: fresh.get(key, entry) for key, entry in shard.header.items()},
            metadata={
                k: v
                for k, v in shard.metadata.items()
                if stays_quantised or k != comfy_markers.HEADER_KEY
            },
        )
        for shard in checkpoint.shards
    )
    return replace(checkpoint, shards=shards)


def _without_imatrix(checkpoint: Checkpoint) -> Checkpoint:
    """Drops what a GGUF header says of the text that its own weights were fitted to."""
    shards = tuple(
        replace(s, header=s.header and {k: e for k, e in s.header.items() if _IMATRIX not in k})
        for s in checkpoint.shards
    )
    return replace(checkpoint, shards=shards)


def _retyped_warnings(
    retyped: list[Retyped], weights: Mapping[str, LazyTensor], keeps_formats: bool
) -> Iterator[str]:
    """Names the types that became wider, apart for those that `--quantize same` would keep."""
    groups = defaultdict[bool, list[Retyped]](list)
    for tensor in retyped:
        groups[not keeps_formats and _can_be_kept(weights.get(tensor.name))].append(tensor)
    for can_be_kept, own in groups.items():
        kinds = listed({tensor.before for tensor in own})
        growth = size_text(sum(tensor.size_change_bytes for tensor in own))
        remedy = f"{offered('--quantize same')} keeps their types"
        if not can_be_kept:
            remedy = (
                f"lorafold cannot encode {kinds}, but llama-quantize makes the file small again"
            )
        yield (
            f"{counted(len(own), 'changed tensor')} in {kinds} became {own[0].after}, which adds "
            f"{growth}; {remedy}"
        )


def _unpacked_warnings(weights: Collection[QuantisedWeight], keeps_formats: bool) -> Iterator[str]:
    """Names the formats that became plain floats, although no `--dtype` asked for that."""
    if weights:
        schemes = listed({weight.scheme for weight in weights})
        remedy = "lorafold cannot encode that format"
        if not keeps_formats and all(map(_can_be_kept, weights)):
            remedy = f"{offered('--quantize same')} keeps the format"
        dtype = next(iter(weights)).plain_dtype.name
        yield f"{counted(len(weights), 'weight')} in {schemes} became {dtype}; {remedy}"


def _can_be_kept(weight: LazyTensor | None) -> bool:
    """Says whether `--quantize same` would write a weight in the types that it is stored in."""
    own = weight.in_own_format() if isinstance(weight, QuantisedWeight) else None
    return isinstance(own, PackableWeight) and own.output_specs()[0].dtype == own.stored_codes.dtype
