"""From the weights that a quantised base stands for, back to the tensors that are stored."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lorafold.architectures.core import llama_cpp
from lorafold.errors import UnsupportedError
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.model import QUANTISATION, Model, updated
from lorafold.quantisation import comfy_markers
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.unexplained import Unexplained
from lorafold.storage import gguf
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32, DType
from lorafold.storage.tensors import LazyTensor, TensorSpec
from lorafold.wording import counted, size_text

_FILE_TYPES = {"float32": 0, "float16": 1, "bfloat16": 32}
# Whatever else a GGUF file has in float32, its runtimes may need in float32.
_NARROWED_IN_GGUF = re.compile(
    r"(attn_(q|k|v|qkv|output)|ffn_(up|down|gate)|^output|^token_embd)\.weight$"
)


@dataclass(frozen=True)
class Retyped:
    name: str
    before: str
    after: str
    size_change_bytes: int


def as_stored(plan: MergePlan, dtype: DType | None) -> tuple[MergePlan, list[Retyped]]:
    """The plan under the stored names and types. With a `dtype`, nothing stays quantised."""
    model, packed = plan.model, plan.model.stored
    if not packed:
        return plan, []
    architecture = llama_cpp.gguf_mapping_named(
        packed.checkpoint.gguf_field("general.architecture")
    )
    recipes: dict[str, Recipe] = {}
    retyped, is_packed = [], False
    for name, recipe in plan.recipes.items():
        weight, key = model.weights.get(name, recipe.source), name
        if packed.checkpoint.is_gguf:
            key = (architecture.in_gguf(name) if architecture else None) or name
            recipe = _in_gguf(key, recipe, weight, packed, dtype)
        if isinstance(weight, Unexplained) and dtype:
            weight.refuse()
        if not isinstance(weight, QuantisedWeight):
            recipes[key] = recipe
        elif dtype or weight.plain_dtype:
            recipes[key] = replace(
                recipe, spec=TensorSpec(dtype or weight.plain_dtype or FLOAT32, recipe.spec.shape)
            )
        else:
            recipes |= _packed(key, recipe, weight)
            is_packed = True
            if (spec := recipes[key].stored).dtype != (codes := weight.parts[0]).dtype:
                retyped.append(
                    Retyped(
                        key, codes.dtype.name, spec.dtype.name, spec.size_bytes - codes.size_bytes
                    )
                )
    if is_packed and not packed.checkpoint.is_gguf:  # markers, and the scales of activations
        is_mixed = [
            n for n, w in model.weights.items() if isinstance(w, QuantisedWeight) and w.plain_dtype
        ]
        stems = tuple(name.removesuffix("weight") for name in is_mixed)
        rest = {
            n: t
            for n, t in packed.weights.items()
            if n not in model.weights and not n.startswith(stems)
        }
        recipes = {name: Recipe(tensor, tensor) for name, tensor in rest.items()} | recipes
    recipes = {name: recipes[name] for name in packed.weights if name in recipes} | recipes

    changes = {} if packed.checkpoint.is_gguf else plan.config_changes
    if not is_packed and packed.setting(QUANTISATION):
        changes = updated(changes, packed.with_setting(QUANTISATION, None), keeps_removals=True)
    checkpoint = _described(packed.checkpoint, dtype, is_packed, len(recipes))
    stored = replace(packed, checkpoint=checkpoint)
    warnings = (*plan.warnings, *_warnings(retyped))
    return replace(
        plan, model=stored, recipes=recipes, config_changes=changes, warnings=warnings
    ), retyped


def _in_gguf(
    key: str, recipe: Recipe, weight: LazyTensor, packed: Model, dtype: DType | None
) -> Recipe:
    if dtype and dtype.name not in _FILE_TYPES:
        raise UnsupportedError(f"a GGUF file cannot be {dtype.name}; use float32")
    if recipe.spec.count != weight.count or (key not in packed.weights and key != "output.weight"):
        raise UnsupportedError(
            f"the adapter adds or resizes {key}, which the rest of a GGUF file would not follow; "
            "merge into the safetensors original, then convert that with llama.cpp"
        )
    architecture = packed.checkpoint.gguf_field("general.architecture")
    if key not in packed.weights and not llama_cpp.can_load_a_head(architecture):
        raise UnsupportedError(
            f"the adapter makes the head differ from the token table, but llama.cpp's "
            f"{architecture} always uses one table for both; leave them out with "
            "--skip 'lm_head|embed_tokens', or merge into the safetensors original"
        )
    stays = weight.dtype == FLOAT32 and not _NARROWED_IN_GGUF.search(key)
    if isinstance(weight, QuantisedWeight):
        return recipe
    return replace(
        recipe, spec=TensorSpec(FLOAT32 if stays else recipe.spec.dtype, recipe.spec.shape)
    )


def _packed(key: str, recipe: Recipe, weight: QuantisedWeight) -> dict[str, Recipe]:
    stem, stored_stem = (name.removesuffix("weight") for name in (key, weight.parts[0].name))
    names = [key, *(stem + part.name.removeprefix(stored_stem) for part in weight.parts[1:])]
    if recipe.source is weight and not recipe.edits:
        return {name: Recipe(part, part) for name, part in zip(names, weight.parts, strict=True)}
    if recipe.spec.shape != weight.shape:
        raise UnsupportedError(f"the adapter resizes {key}, which is {weight.scheme}; pass --dtype")
    encoder = weight.encoder()
    assert encoder
    scales = {
        n: Recipe(p, p, follows=key) for n, p in zip(names[1:], weight.parts[1:], strict=True)
    }
    return {key: replace(recipe, encoder=encoder, outputs=tuple(names)), **scales}


def _described(
    checkpoint: Checkpoint, dtype: DType | None, is_packed: bool, count: int
) -> Checkpoint:
    """With only those notes in its headers changed that no longer hold."""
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
                if is_packed or k != comfy_markers.HEADER_KEY
            },
        )
        for shard in checkpoint.shards
    )
    return replace(checkpoint, shards=shards)


def _warnings(retyped: list[Retyped]) -> Iterator[str]:
    if retyped:
        kinds = " and ".join(sorted({tensor.before for tensor in retyped}))
        growth = size_text(sum(tensor.size_change_bytes for tensor in retyped))
        yield (
            f"gguf cannot encode {kinds}, so {counted(len(retyped), 'changed tensor')} became "
            f"{retyped[0].after}, which adds {growth}; llama-quantize makes the file small again"
        )
