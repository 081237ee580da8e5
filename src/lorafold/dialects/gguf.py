"""Reads and writes llama.cpp's adapters.

They have one alpha over each pair's rank, and the names, orders and stacks of a GGUF base.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Module, Orientation, Ranks, Scale, ScaleSettings
from lorafold.adapters.builder import AS_PLAIN_LORA, AdapterBuilder, own_scale
from lorafold.adapters.expert_axis import ExpertFactors
from lorafold.adapters.files import AdapterFiles
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.packings import Packing
from lorafold.adapters.stacked import StackedExperts
from lorafold.adapters.sums import Term, sum_of
from lorafold.adapters.weight_updates import PlaceInStack, WeightUpdate, common_dtype
from lorafold.architectures.core import llama_cpp
from lorafold.architectures.core.gguf_mappings import GgufMapping, GgufTensorName
from lorafold.call_log import has_option
from lorafold.errors import InputError, MismatchError, UnsupportedError
from lorafold.limits import LARGEST_NUMBER
from lorafold.matching.gguf_targets import GgufTargets
from lorafold.matching.names import WeightIndex
from lorafold.methods.keys import group_by_module, require_roles, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import ModuleTensors
from lorafold.methods.updates import LowRankUpdate
from lorafold.models.model import Model
from lorafold.models.ties import find_tie, head_name
from lorafold.quantisation import ggml
from lorafold.storage.containers import GGUF
from lorafold.storage.dtypes import FLOAT32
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
    architecture = str(checkpoint.gguf_field(_ARCHITECTURE))
    power = 0.5 if checkpoint.gguf_field("adapter.lora.use_rslora") else 1.0
    modules = [
        _module(GgufTensorName(architecture, key), own, alpha, power)
        for key, own in groups.modules.items()
    ]
    # Where two tensors hold parts of one parameter, only their own names tell them apart.
    uses = Counter(module.name for module in modules)
    modules = [
        replace(module, name=key.removesuffix(".weight")) if uses[module.name] > 1 else module
        for key, module in zip(groups.modules, modules, strict=True)
    ]
    is_activated = "adapter.alora.invocation_tokens" in (checkpoint.shards[0].header or {})
    return Adapter(
        dialect="gguf",
        checkpoint=replace(checkpoint, shards=(replace(checkpoint.shards[0], tensors=tensors),)),
        modules=tuple(modules),
        plan_resized=partial(_plan_resized, power if alpha else 0.0),
        unsupported_reason=f"{files.label} is aLoRA, which acts on only some tokens; "
        "serve it unmerged"
        if is_activated
        else None,
        bind=_require_architecture,
    )


def _module(tensor: GgufTensorName, own: ModuleTensors, alpha: float, power: float) -> Module:
    """Reads the factors for one tensor. The module has the name of the first parameter in it."""
    (up, down), is_embedding = require_roles(own, "up", "down"), tensor.key == _TABLE
    update: Lora | ExpertFactors
    if len(up.shape) == len(down.shape) == 3 and not is_embedding:
        update = ExpertFactors.of(up, down)
    else:
        matrix = LazyMatrix.of(down)
        update = Lora(LazyMatrix.of(up), matrix.T if is_embedding else matrix)
        if {len(up.shape), len(down.shape)} != {2} or up.shape[1] != update.rank or not up.count:
            raise shape_error(up, down)
    rank = up.shape[-1]

    mapping = llama_cpp.gguf_mapping_named(tensor.architecture)
    sources = mapping.sources(tensor.key) if mapping else []
    name = sources[0].name if sources else tensor.key
    # Matching itself finds out that a Conv1D is transposed.
    is_plain = len(up.shape) == 2 and not sources[1:]
    is_plain = is_plain and all(replace(s, transposed=False).is_renamed_only for s in sources)
    orientation = Orientation.BY_LAYER if sources and sources[0].transposed else Orientation.PLAIN
    return Module(
        name.removesuffix(".weight"),
        name,
        update,
        Scale(_ALPHA, alpha or rank**power, rank**power),
        tensors=own,
        orientation=Orientation.TRANSPOSED if is_embedding else orientation,
        packing=update.packing if isinstance(update, ExpertFactors) else Packing(),
        transposed_factors=("down",) * is_embedding,
        gguf_tensor=None if is_plain else tensor,
    )


def _require_architecture(model: Model, adapter: Adapter) -> tuple[Model, Adapter]:
    """Refuses a base of another architecture, which may share names but not row order."""
    ours, theirs = (
        adapter.checkpoint.gguf_field(_ARCHITECTURE),
        model.checkpoint.gguf_field(_ARCHITECTURE),
    )
    if not theirs and llama_cpp.gguf_mapping_named(ours) and model.model_type:
        # A multimodal model may have been converted as a whole, or as its language model.
        configs = model.language_configs
        found = (llama_cpp.gguf_mapping_for(configs[level:]) for level in range(len(configs)))
        known = [mapping.name for mapping in found if mapping]
        model_type = str(configs[-1].get("model_type") or model.model_type)
        theirs = ours if ours in known else next(iter(known), model_type)
    if llama_cpp.is_rotated(model.checkpoint):
        raise UnsupportedError(
            f"{model.label} stores its weights in a rotated basis, into which {adapter.label} "
            "cannot be merged; give both to llama.cpp, with --lora"
        )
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
    """Builds a GGUF adapter. It needs a base with a config, which tells names and orders."""
    base = builder.base
    mapping = base and (
        base.gguf_layout.mapping
        if base.gguf_layout
        else llama_cpp.gguf_mapping_for(base.language_configs)
    )
    if not base or not mapping:
        known = ", ".join(llama_cpp.mapped_architectures())
        what = f"an adapter for {base.model_type or base.label if base else 'an unknown model'}"
        ask = "pass as --base" if has_option("--base") else "the base must be"
        raise builder.refusal(what, f"{ask} a model, with its config, of one of {known}")
    alpha = 0.0
    for key, matrices in _by_tensor(changes, base, mapping, builder).items():
        first, keys = next(filter(None, matrices)), (f"{key}.lora_a", f"{key}.lora_b")
        rank = max(sum_of(own.terms, own.matrix).rank or 1 for own in matrices if own)
        alpha = alpha or own_scale(first) * rank
        if not first.in_stack:
            is_table = first.is_embedding
            builder.pair(first, *keys, alpha / rank, is_table, ("down",) * is_table)
        else:
            _add_stack(matrices, keys, alpha / rank, builder)
    fields = {
        _ARCHITECTURE: mapping.name,
        "general.type": "adapter",
        "adapter.type": "lora",
    }
    builder.header = {key: entry(key, value) for key, value in fields.items()} | {
        _ALPHA: entry(_ALPHA, alpha)
    }
    return builder.read_as(read, "adapter.gguf")


def _add_stack(
    experts: Sequence[WeightUpdate | None],
    keys: tuple[str, str],
    scale: float,
    builder: AdapterBuilder,
) -> None:
    """Adds the two factors for a stack, whose first axis counts the experts."""
    changed = list(filter(None, experts))
    terms = [term for change in changed for term in change.terms]
    if not builder.reduces and not all(isinstance(t.update, LowRankUpdate) for t in terms):
        raise builder.refusal(f"{changed[0].name}, which is not low-rank", AS_PLAIN_LORA)
    updates = tuple(
        sum_of([replace(t, scale=t.scale / scale) for t in e.terms], e.matrix) if e else None
        for e in experts
    )
    count, (outs, ins) = len(experts), changed[0].matrix
    # Only a power of two goes into the factors without rounding them again.
    is_exact = all(abs(math.frexp(term.scale / scale)[0]) in (0, 0.5) for term in terms)
    dtype = common_dtype([*(change.dtype for change in changed), *[FLOAT32] * (not is_exact)])
    whole = Term.of(StackedExperts(updates, (outs, ins)), scale)
    rank = (
        builder.pair(replace(changed[0], terms=(whole,), dtype=dtype, in_stack=None), *keys, scale)
        // count
    )
    for key, shape in zip(keys, ((count, rank, ins), (count, outs, rank)), strict=True):
        builder.tensors[key] = replace(builder.tensors[key], shape=shape)


def _by_tensor(
    changes: Sequence[WeightUpdate], base: Model, mapping: GgufMapping, builder: AdapterBuilder
) -> dict[str, list[WeightUpdate | None]]:
    """Returns the update of each matrix in each tensor that changes, or None for an idle expert."""
    targets, tie = GgufTargets(base, mapping), find_tie(base, base.architecture)
    is_tied = head_name(base) not in base.weights or not llama_cpp.can_load_a_head(mapping.name)
    tied = WeightIndex(dict.fromkeys(tie.names, tie.embedding) if tie and is_tied else {}, "")
    tensors: dict[str, list[WeightUpdate | None]] = {}
    for change in changes:
        if change.replaces or len(change.shape) != 2:
            raise builder.refusal(change.name, _MERGE_IT)
        if tied.name(change.name):
            raise builder.refusal(
                f"a change of {change.name} on a base whose embeddings and output head are tied",
                _MERGE_IT,
            )
        builder.refuse_dora(change)
        if not (terms := targets.terms(change)):
            what = f"{change.name}, to which llama.cpp's {mapping.name} applies no adapter"
            raise builder.refusal(what, _MERGE_IT)
        for placement, term, experts in terms:
            matrices = tensors.setdefault(placement.target, [None] * (experts or 1))
            earlier = matrices[placement.expert or 0]
            matrices[placement.expert or 0] = replace(
                change,
                shape=placement.shape,
                terms=(*earlier.terms, term) if earlier else (term,),
                dtype=common_dtype([change.dtype, (earlier or change).dtype]),
                in_stack=None
                if placement.expert is None
                else PlaceInStack(placement.target, placement.expert, experts, False),
            )
    return tensors


OUTPUT = OutputDialect(name="gguf", write=write, needs_config=True)
