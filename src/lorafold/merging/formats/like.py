"""Moves a plan onto the model that `--like` names, which must be a copy of the base."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from lorafold.architectures.core import llama_cpp
from lorafold.architectures.core.blocks import split_block
from lorafold.errors import UnsupportedError, UsageError
from lorafold.merging.formats.counterparts import Counterpart, Counterparts, not_the_base
from lorafold.merging.formats.gguf_keys import under_template_keys
from lorafold.merging.formats.same_base import require_same_values
from lorafold.merging.formats.templates import ZeroTensor, usual_dtype, with_parts
from lorafold.merging.planning import MergePlan
from lorafold.merging.recipes import Recipe
from lorafold.models.decoding import decoded
from lorafold.models.model import BUFFERS, CONFIG, Model, updated
from lorafold.models.ties import find_tie, head_name
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.schemes import refuse_quantised, stated_settings
from lorafold.storage.tensors import LazyTensor, TensorSpec
from lorafold.wording import counted, some

_REMEDY = "merge without --like, then quantise the result"


def like(plan: MergePlan, template: Model, is_file: bool) -> MergePlan:
    """Returns the base's plan as one for a template's weights. `is_file` describes the output."""
    base = plan.model
    _require_usable(template, base, is_file)
    tie = find_tie(base, base.architecture)
    tied = tie.members(base) if tie else []
    weights = {name: tie.embedding for name in tied if tie} | base.weights
    search = Counterparts(template, base, weights)
    found = {name: own for name in template.weights if (own := search.of(name))}
    used = {source for counterpart in found.values() for source in counterpart.sources}
    _require_same_layers(template, base, found, used, tied)
    originals = {name: Recipe(weight, weight) for name, weight in weights.items()}
    warnings = require_same_values(template, base, _pairs(plan, template, found, originals))

    # A name that is still tied has no recipe of its own.
    recipes = {name: plan.recipes[tie.names[0]] for name in tied if tie} | plan.recipes
    head = head_name(base)
    if head in tied and head not in used and _are_apart(recipes[head], recipes[tied[0]]):
        template, name = _with_head(template, recipes[head], plan)
        found[name] = Counterparts(template, base, weights).of(name) or Counterpart((head,))
    used = {source for own in found.values() for source in own.sources} | set(tied)
    warnings += _left_out_warnings(template, plan, used)
    _require_same_shapes(template, found, recipes, weights)
    return replace(
        plan,
        model=template,
        recipes=_moved(template, found, recipes),
        config_changes=_config_changes(plan, template),
        warnings=(*plan.warnings, *warnings),
    )


def _require_usable(template: Model, base: Model, is_file: bool) -> None:
    refuse_quantised(template)
    if is_file and template.stored and stated_settings(template.stored):
        raise UsageError(
            f"the format of {template.label} is described in {CONFIG}, so the output must be a "
            "folder"
        )
    if template.is_pipeline and not base.is_pipeline:
        raise UnsupportedError(
            f"{template.label} is a whole pipeline, and {base.label} is not; give --like the "
            "folder of one component"
        )
    is_unmapped = not template.gguf_layout and any(n.startswith("blk.") for n in template.weights)
    if is_unmapped and not base.checkpoint.is_gguf:
        name = template.checkpoint.gguf_field("general.architecture")
        raise UnsupportedError(
            f"{template.label} is a {name} model, and lorafold does not know whether llama.cpp "
            "rearranged its weights; merge without --like, then convert the result with llama.cpp"
        )


def _moved(
    template: Model, found: Mapping[str, Counterpart], recipes: Mapping[str, Recipe]
) -> dict[str, Recipe]:
    """Returns a recipe for each of the template's weights. Those that only it has are copied."""
    return {
        name: found[name].recipe(name, weight, recipes) if name in found else Recipe(weight, weight)
        for name, weight in template.weights.items()
    }


def _pairs(
    plan: MergePlan,
    template: Model,
    found: Mapping[str, Counterpart],
    originals: Mapping[str, Recipe],
) -> dict[str, tuple[LazyTensor, LazyTensor]]:
    """Pairs each tensor of the template with the base's values in the same order."""
    bare = replace(plan, model=template, recipes=_moved(template, found, originals))
    pairs = {}
    for key, recipe in under_template_keys(bare).recipes.items():
        if recipe.source is not (weight := template.decoded_tensors[key]):
            pairs[key] = weight, recipe.source
    return {key: pair for key, pair in pairs.items() if not BUFFERS.search(key)}


def _require_same_layers(
    template: Model,
    base: Model,
    found: Collection[str],
    used: Collection[str],
    tied: Collection[str],
) -> None:
    """Refuses a template with a layer that the base lacks, or without a block or head of it."""
    layout, last = template.gguf_layout, base.setting("num_hidden_layers")

    def is_extra(name: str) -> bool:  # as the blocks that predict further tokens are
        place = split_block(name)
        return bool(place and type(last) is int and place[0].number >= last)

    architecture = template.checkpoint.gguf_field("general.architecture")
    has_extra = template.checkpoint.gguf_field(f"{architecture}.nextn_predict_layers")
    for name, weight in template.weights.items():
        is_layer = sum(length > 1 for length in weight.shape) > 1 and not BUFFERS.search(name)
        is_computed = layout and (name not in layout.by_parameter or (has_extra and is_extra(name)))
        if name not in found and is_layer and not is_computed:
            cause = f"the base has nothing for its {name}, under any name that lorafold knows"
            raise not_the_base(template, base, cause)
    blocks = {place[0] for name in used if (place := split_block(name))}
    stacks = {block.stack for block in blocks}
    for name in (name for name in base.weights if name not in used and name not in tied):
        place = split_block(name)
        is_lost_block = place and place[0].stack in stacks and place[0] not in blocks
        if not used or name == head_name(base) or (is_lost_block and not is_extra(name)):
            raise not_the_base(template, base, f"it has nothing for the base's {name}")


def _require_same_shapes(
    template: Model,
    found: Mapping[str, Counterpart],
    recipes: Mapping[str, Recipe],
    weights: Mapping[str, LazyTensor],
) -> None:
    for name in (source for counterpart in found.values() for source in counterpart.sources):
        if recipes[name].spec.count != weights[name].count:
            raise UnsupportedError(
                f"the adapter resizes {name}, and the other tensors and settings of "
                f"{template.label} would not match the new size; {_REMEDY}"
            )


def _are_apart(head: Recipe, table: Recipe) -> bool:
    """Says whether an adapter has untied two tables. If they stay tied, they share a recipe."""
    return head is not table and any(r.edits or r.is_replaced for r in (head, table))


def _with_head(template: Model, head: Recipe, plan: MergePlan) -> tuple[Model, str]:
    """Gives a template with one table for both uses a head of its own, and returns its name too."""
    stored = template.stored or template
    parts = {key: {key: tensor} for key, tensor in stored.weights.items()}
    if template.checkpoint.is_gguf:
        architecture = template.checkpoint.gguf_field("general.architecture")
        if not llama_cpp.can_load_a_head(architecture):
            raise UnsupportedError(
                "the adapter makes the output head differ from the token embeddings, but "
                f"llama.cpp's {architecture} always uses one table for both; leave them out with "
                "--skip 'lm_head|embed_tokens'"
            )
        key, table = "output.weight", stored.weights["token_embd.weight"]
        spec = TensorSpec(table.dtype, table.shape)
    else:
        plain = (w.dtype for w in template.weights.values() if not isinstance(w, QuantisedWeight))
        dtype = next((dtype for dtype in plain if dtype.holds_weights), usual_dtype(plan))
        key, spec = head_name(template), TensorSpec(dtype, head.spec.shape)
    parts[key] = {key: ZeroTensor(spec.dtype, spec.shape, key, template.label)}
    extended = decoded(replace(stored, checkpoint=with_parts(stored.checkpoint, parts)))
    (name,) = extended.weights.keys() - template.weights.keys()
    return extended, name


def _left_out_warnings(template: Model, plan: MergePlan, used: Collection[str]) -> Iterator[str]:
    """Names the base's tensors that the template has no place for, and refuses any that changes."""
    left = {n: r for n, r in plan.recipes.items() if n not in used and not BUFFERS.search(n)}
    if changed := [name for name, recipe in left.items() if recipe.edits or recipe.is_replaced]:
        raise UnsupportedError(
            f"the adapter changes {some(changed)}, for which {template.label} has no place; leave "
            f"those out with --skip, or {_REMEDY}"
        )
    if left:
        yield (
            f"{template.label} has no place for {counted(len(left), 'tensor')} of the base "
            f"({some(left, 2)}), so the result lacks them too"
        )


def _config_changes(plan: MergePlan, template: Model) -> dict[str, object]:
    """Returns the changes to the template's config, whose levels need not be the base's."""
    merged = replace(plan.model, config=updated(plan.model.config, plan.config_changes))
    if not template.config:
        return {}
    if len(template.language_configs) == len(merged.language_configs):
        return plan.config_changes
    key = "tie_word_embeddings"
    is_untied = merged.setting(key) != plan.model.setting(key)
    return template.with_setting(key, False, everywhere=True) if is_untied else {}
