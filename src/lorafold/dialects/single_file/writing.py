"""Writes kohya's dialect, ComfyUI's, and that of diffusers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.builder import AS_PLAIN_LORA, LEAST_SCALE, AdapterBuilder, own_scale
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.name_tables import flat
from lorafold.deferred import torch
from lorafold.dialects.peft.writing import put_layers
from lorafold.dialects.single_file import reading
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
        put_layers(own, builder, prefix, lambda _: 1.0)
    return builder.read_as(reading.read, "pytorch_lora_weights.safetensors")


def write_kohya(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Builds an adapter with kohya's keys, whose module names have underscores for dots."""
    builder.metadata = (
        dict.fromkeys(["ss_network_dim", "ss_network_alpha"], "Dynamic") | builder.metadata
    )
    if bare := [change.name for change in changes if change.parameter]:
        builder.warnings.append(
            f"ComfyUI finds only layers and norms by kohya's names, and will skip {some(bare)}; "
            "--to comfy writes names that it reads"
        )
    return _write(changes, builder, flat)


def write_comfy(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Builds an adapter with ComfyUI's keys, whose module names keep their dots."""
    return _write(changes, builder, str)


def _write(
    changes: Sequence[WeightUpdate], builder: AdapterBuilder, spell: Callable[[str], str]
) -> Adapter:
    for change in changes:
        _, module, is_bias = change.module_path
        if change.replaces and is_bias:
            raise builder.refusal(change.name, "use --to peft, or leave it out with --skip")
        stem = change.prefix + spell(module)
        has_pairs = all(isinstance(term.update, LowRankUpdate) for term in change.terms)
        is_vector = len(change.shape) < 2 or (min(change.matrix) == 1 and not has_pairs)
        is_flat = change.is_dense or change.parameter or is_vector
        dense = tuple(t for t in change.terms if is_flat or isinstance(t.update, DenseUpdate))
        if thin := tuple(term for term in change.terms if term not in dense):
            _put_module(replace(change, terms=thin), stem, builder)
        if dense:
            ending = "set_weight" if change.replaces else "diff_b" if is_bias else "diff"
            builder.whole(replace(change, terms=dense), f"{stem}.{ending}")
    builder.tensors |= builder.bundled
    builder.bundled = {}
    return builder.read_as(reading.read, "adapter.safetensors")


def _put_module(change: WeightUpdate, stem: str, builder: AdapterBuilder) -> None:
    term, module, scale = change.terms[0], change.terms[0].module, own_scale(change)
    is_alone = len(change.terms) == 1 and term.height == change.shape[0] == term.update.shape[0]
    is_as_stored = is_alone and term.is_all_of(change.shape[0]) and not builder.reduces
    rank = term.update.rank
    if module and is_as_stored and term.update is module.update and _is_copied(module):
        # Loaders ignore the alpha of a LoKr with whole factors, and disagree on an alpha of 0.
        # The update is linear in each of its tensors, so any one can take the scale instead.
        scale = term.scale if rank and abs(term.scale) > LEAST_SCALE else 1.0
        roles = sorted(role for role in module.tensors if role not in SHARED_ROLES)
        for role in roles:
            key = stem + copied_endings()[role]
            if role == roles[0] and scale != term.scale:
                builder.put_scaled(key, module.tensors[role], term.scale)
            else:
                builder.put(key, module.tensors[role])
    else:
        rank = builder.pair(change, f"{stem}.lora_down.weight", f"{stem}.lora_up.weight", scale)
    builder.put(f"{stem}.alpha", torch.tensor(scale * (rank or 1), dtype=torch.float32))

    if module and module.dora and module.dora.axis:
        if not is_alone:
            what = f"{change.module_path.module}, whose DoRA has norms over other rows than its own"
            raise builder.refusal(what, f"with --base, {AS_PLAIN_LORA}")
        builder.put(f"{stem}.dora_scale", module.dora.magnitudes.stored)
    elif (magnitudes := builder.magnitudes(change)) is not None:
        builder.put(f"{stem}.dora_scale", magnitudes.view(-1, *[1] * (len(change.shape) - 1)))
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
