"""Writes kohya's dialect, ComfyUI's, and that of diffusers."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.builder import AS_PLAIN_LORA, LEAST_SCALE, AdapterBuilder, own_scale
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.sums import FullRankSum, Term
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.components import DENOISERS
from lorafold.architectures.core.name_tables import flat
from lorafold.deferred import torch
from lorafold.dialects.peft.writing import put_layers
from lorafold.dialects.single_file import comfyui, reading
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.method import SHARED_ROLES
from lorafold.methods.registry import copied_endings
from lorafold.methods.updates import LowRankUpdate
from lorafold.wording import some


def write_diffusers(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Builds an adapter with diffusers' keys.

    The scale goes into the factors, so that it is right in loaders that ignore the header.
    """
    for prefix in dict.fromkeys(change.prefix for change in changes):
        own = [change for change in changes if change.prefix == prefix]
        if whole := next((change for change in own if change.replaces), None):
            remedy = "use --to peft or comfy, or leave it out with --skip"
            raise builder.refusal(f"a new value for {whole.name}", remedy)
        if table := next((change for change in own if change.is_embedding), None):
            remedy = "use --to peft or comfy, or leave it out with --skip"
            raise builder.refusal(f"a change of the embedding {table.name}", remedy)
        put_layers(own, builder, prefix, lambda _: 1.0)
    return builder.read_as(reading.read, "pytorch_lora_weights.safetensors")


def write_kohya(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Builds an adapter with kohya's keys, whose module names have underscores for dots."""
    builder.metadata = (
        dict.fromkeys(["ss_network_dim", "ss_network_alpha"], "Dynamic") | builder.metadata
    )
    builder.warnings += comfyui.kohya_name_warnings(changes)
    adapter = _write(changes, builder, flat)
    if misread := [module.name for module in adapter.modules if comfyui.is_misread(module.tensors)]:
        warning = (
            f"ComfyUI does not apply the Tucker cores or kernels of {some(misread)} as their "
            "trainer does; --to comfy writes the same update in a form that it gets right"
        )
        return replace(adapter, warnings=(*adapter.warnings, warning))
    return adapter


def write_comfy(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Builds an adapter with ComfyUI's keys, whose module names keep their dots."""
    return _write(changes, builder, str)


def _write(
    changes: Sequence[WeightUpdate], builder: AdapterBuilder, spell: Callable[[str], str]
) -> Adapter:
    for change in _one_for_each_weight(changes, builder):
        is_bias = change.module_path.is_bias
        if change.replaces and is_bias:
            raise builder.refusal(change.name, "use --to peft, or leave it out with --skip")
        stem = change.prefix + spell(_as_loaded(change, builder))
        has_pairs = all(isinstance(term.update, LowRankUpdate) for term in change.terms)
        is_vector = len(change.shape) < 2 or (min(change.matrix) == 1 and not has_pairs)
        is_flat = change.is_dense or change.parameter or is_vector
        # ComfyUI drops the factors of a weight that also has a `.diff`, so that takes them in.
        has_diff = any(isinstance(term.update, DenseUpdate) for term in change.terms)
        if is_flat or has_diff or change.replaces:
            builder.refuse_dora(change)
            ending = "set_weight" if change.replaces else "diff_b" if is_bias else "diff"
            builder.whole(change, f"{stem}.{ending}")
        else:
            _put_module(change, stem, builder)
    builder.tensors |= builder.bundled
    builder.bundled = {}
    return builder.read_as(reading.read, "adapter.safetensors")


def _one_for_each_weight(
    changes: Sequence[WeightUpdate], builder: AdapterBuilder
) -> Iterator[WeightUpdate]:
    """Adds to each new value any update of its weight, since ComfyUI would drop that update."""
    added = {(c.prefix, c.module_path): c for c in changes if not c.replaces}
    joined = []
    for change in (change for change in changes if change.replaces):
        is_whole = sum(term.height for term in change.terms) == change.matrix[0]
        if is_whole and (update := added.pop((change.prefix, change.module_path), None)):
            builder.refuse_dora(update)
            total = FullRankSum(change.terms + update.terms, change.matrix)
            change = replace(change, terms=(Term.of(total),))
            joined.append(change.name)
        yield change
    yield from added.values()
    if joined:
        builder.warnings.append(
            f"the updates of {some(joined)} are added to their new values, which no strength scales"
        )


def _as_loaded(change: WeightUpdate, builder: AdapterBuilder) -> str:
    """Returns a module's name in the spelling that the dialect's loader has for it."""
    component, module, _ = change.module_path
    if builder.name_table and component in DENOISERS:
        for (dialect, pattern), new in builder.name_table.spellings.items():
            module = re.sub(pattern, new, module) if dialect == builder.target else module
    return module


def _put_module(change: WeightUpdate, stem: str, builder: AdapterBuilder) -> None:
    term, module, scale = change.terms[0], change.terms[0].module, own_scale(change)
    is_alone = len(change.terms) == 1 and term.height == change.shape[0] == term.update.shape[0]
    is_as_stored = is_alone and term.is_all_of(change.shape[0]) and not builder.reduces
    rank = term.update.rank
    if module and is_as_stored and term.update is module.update and _is_copied(module):
        # Loaders ignore the alpha of a LoKr with whole factors, and disagree on an alpha of 0.
        # The update is linear in each of its tensors, so any one can take the scale instead.
        scale = term.scale if rank and abs(term.scale) > LEAST_SCALE else 1.0
        tensors = module.tensors
        if builder.target == COMFY.name:
            tensors = comfyui.in_working_form(tensors)
        roles = sorted(role for role in tensors if role not in SHARED_ROLES)
        for role in roles:
            key = stem + copied_endings()[role]
            if role == roles[0] and scale != term.scale:
                builder.put_scaled(key, tensors[role], term.scale)
            else:
                builder.put(key, tensors[role])
    else:
        rank = builder.pair(change, f"{stem}.lora_down.weight", f"{stem}.lora_up.weight", scale)
    builder.put(f"{stem}.alpha", torch.tensor(scale * (rank or 1), dtype=torch.float32))
    _put_magnitudes(change, stem, builder, is_alone)


def _put_magnitudes(
    change: WeightUpdate, stem: str, builder: AdapterBuilder, is_alone: bool
) -> None:
    """Adds any magnitudes of DoRA, with as many axes as the weight, since ComfyUI broadcasts them.

    `is_alone` says whether the update is one module that has all of the weight's rows.
    """
    dora = change.terms[0].module.dora if change.terms[0].module else None
    axes = len(change.shape)
    if dora and not builder.base:  # LoHa and LoKr flatten a kernel, and then only these show it
        axes = max(axes, len(dora.magnitudes.stored.shape))
    if dora and dora.axis:
        if not is_alone:
            what = f"{change.module_path.module}, whose DoRA has norms over other rows than its own"
            raise builder.refusal(what, f"with --base, {AS_PLAIN_LORA}")
        builder.put(
            f"{stem}.dora_scale", dora.magnitudes.stored.load().reshape(1, -1, *[1] * (axes - 2))
        )
    elif (magnitudes := builder.magnitudes(change)) is not None:
        builder.put(f"{stem}.dora_scale", magnitudes.view(-1, *[1] * (axes - 1)))
        builder.warnings.append(
            "ComfyUI takes DoRA's row norms before the update, unlike the trainers, and diffusers "
            f"drops dora_scale; for either, with --base, {AS_PLAIN_LORA}"
        )


def _is_copied(module: Module) -> bool:
    """Says whether a module that is more than a plain pair keeps its own tensors, as LoHa does."""
    roles = module.tensors.keys() - SHARED_ROLES
    return bool(roles - {"up", "down"}) and roles <= copied_endings().keys()


DIFFUSERS = OutputDialect(name="diffusers", write=write_diffusers)
KOHYA = OutputDialect(
    name="kohya",
    write=write_kohya,
    nearest_for=("onetrainer", "lycoris"),
    has_original_names=lambda name_table: not name_table.kohya_keeps_diffusers_names,
    needs_dots=False,
    adds=True,
)
COMFY = OutputDialect(
    name="comfy",
    write=write_comfy,
    nearest_for=("xlabs", "plain"),
    has_original_names=lambda _: True,
    adds=True,
)
