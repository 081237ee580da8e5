"""Reads and writes llama.cpp's adapters.

They have one alpha over each pair's rank, and the rows of Q and K in the order of a GGUF base.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Module, Orientation, Ranks, Scale, ScaleSettings
from lorafold.adapters.builder import AdapterBuilder, own_scale
from lorafold.adapters.files import AdapterFiles
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.sums import sum_of
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core import llama_cpp
from lorafold.errors import InputError, MismatchError, UnsupportedError
from lorafold.limits import LARGEST_NUMBER
from lorafold.methods.keys import group_by_module, require_roles, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.models.model import Model
from lorafold.models.rotary import interleaving
from lorafold.models.ties import find_tie
from lorafold.quantisation import ggml
from lorafold.storage.containers import GGUF
from lorafold.storage.gguf import entry
from lorafold.wording import some

_ROLES = {"down": r"\.lora_a", "up": r"\.lora_b"}
_ALPHA, _TABLE = "adapter.lora.alpha", "token_embd.weight"
_ARCHITECTURE = "general.architecture"
_MERGE_IT = "merge the adapter instead, or leave it out with --skip"


def recognises(files: AdapterFiles) -> bool:
    """Says whether the file is a GGUF file that calls itself an adapter."""
    return bool(files.checkpoint.gguf_field("general.type") == "adapter")


def read(files: AdapterFiles) -> Adapter:
    """Reads a GGUF adapter, under transformers' names if its architecture is mapped."""
    checkpoint = files.checkpoint
    tensors = ggml.logical(checkpoint)
    groups, alpha = group_by_module(tensors, _ROLES), checkpoint.gguf_field(_ALPHA) or 0.0
    if groups.others or checkpoint.gguf_field("adapter.type") != "lora":
        raise UnsupportedError(
            f"{files.label} holds more than low-rank pairs ({some(groups.others)}), which "
            "llama.cpp does not apply; use the adapter that it was converted from"
        )
    if not isinstance(alpha, int | float) or not abs(alpha) < LARGEST_NUMBER:
        raise InputError(f"{files.label}: {_ALPHA} should be a finite number, not {alpha!r}")
    architecture = llama_cpp.gguf_mapping_named(checkpoint.gguf_field(_ARCHITECTURE))
    power = 0.5 if checkpoint.gguf_field("adapter.lora.use_rslora") else 1.0
    modules = []
    for stem, own in groups.modules.items():
        (up, down), is_embedding = require_roles(own, "up", "down"), stem == _TABLE
        update = Lora(
            LazyMatrix.of(up), LazyMatrix.of(down).T if is_embedding else LazyMatrix.of(down)
        )
        if (
            {len(up.shape), len(down.shape)} != {2}
            or update.up.shape[1] != update.rank
            or not up.count
        ):
            raise shape_error(up, down)
        name = (architecture.in_transformers(stem) if architecture else None) or stem
        modules.append(
            Module(
                name.removesuffix(".weight"),
                name,
                update,
                Scale(_ALPHA, alpha or update.rank**power, update.rank**power),
                tensors=own,
                orientation=Orientation.TRANSPOSED if is_embedding else Orientation.PLAIN,
                transposed_factors=("down",) * is_embedding,
                is_interleaved=bool(architecture and architecture.is_interleaved),
            )
        )
    is_activated = "adapter.alora.invocation_tokens" in (checkpoint.shards[0].header or {})
    return Adapter(
        dialect="gguf",
        checkpoint=replace(checkpoint, shards=(replace(checkpoint.shards[0], tensors=tensors),)),
        modules=tuple(modules),
        plan_resized=partial(_plan_resized, power if alpha else 0.0),
        unsupported_reason=f"{files.label} is aLoRA, which acts on only some tokens"
        if is_activated
        else None,
        bind=_require_architecture,
    )


def _require_architecture(model: Model, adapter: Adapter) -> tuple[Model, Adapter]:
    """Refuses a base of another architecture, which may share names but not row order."""
    ours, theirs = (
        adapter.checkpoint.gguf_field(_ARCHITECTURE),
        model.checkpoint.gguf_field(_ARCHITECTURE),
    )
    if not theirs and llama_cpp.gguf_mapping_named(ours) and model.model_type:
        model_type = str(model.language_configs[-1].get("model_type") or model.model_type)
        known = llama_cpp.gguf_mapping_for(model_type)
        theirs = known.name if known else model_type
    if ours and theirs and ours != theirs:
        raise MismatchError(
            f"{adapter.label} is for a {ours}, but {model.label} is a {theirs}; was it trained on "
            "another model?"
        )
    return model, adapter


def _plan_resized(power: float, adapter: Adapter, ranks: Ranks, uniform: bool) -> ScaleSettings:
    rescale = {m: (rank / (m.rank or 1)) ** power for m, rank in ranks.items() if rank != m.rank}
    return ScaleSettings(rescale=rescale, container=GGUF)


def write(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Builds a GGUF adapter. It needs a base with a config, which tells names and row order."""
    base = builder.base
    architecture = llama_cpp.gguf_mapping_for(base.model_type) if base else None
    if not base or not architecture:
        known = ", ".join(llama_cpp.mapped_architectures())
        what = f"an adapter for {base.model_type or base.label if base else 'an unknown model'}"
        raise builder.refusal(what, f"pass as --base a model, with its config, of one of {known}")
    tie = find_tie(base, base.architecture)
    ranks = [sum_of(change.terms, change.matrix).rank or 1 for change in changes]
    alpha = own_scale(changes[0]) * ranks[0]
    for change, rank in zip(changes, ranks, strict=True):
        name = architecture.in_gguf(change.name)
        if not name or change.replaces or len(change.shape) != 2:
            raise builder.refusal(change.name, _MERGE_IT)
        is_tied = "lm_head.weight" not in base.weights or not llama_cpp.can_load_a_head(
            architecture.name
        )
        if tie and is_tied and change.name in tie.names:
            raise builder.refusal(
                f"a change of {change.name} on a base with tied tables", _MERGE_IT
            )
        builder.refuse_dora(change)
        moves = (
            interleaving(change.name, change.shape[0], base)
            if architecture.is_interleaved
            else None
        )
        change = (
            replace(change, terms=tuple(t.moved(moves) for t in change.terms)) if moves else change
        )
        builder.pair(
            change,
            f"{name}.lora_a",
            f"{name}.lora_b",
            alpha / rank,
            change.is_embedding,
            ("down",) * change.is_embedding,
        )
    fields = {
        _ARCHITECTURE: architecture.name,
        "general.type": "adapter",
        "adapter.type": "lora",
    }
    builder.header = {key: entry(key, value) for key, value in fields.items()} | {
        _ALPHA: entry(_ALPHA, alpha)
    }
    return builder.read_as(read, "adapter.gguf")


OUTPUT = OutputDialect(name="gguf", write=write, needs_config=True)
