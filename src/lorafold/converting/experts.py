"""Converts stacked experts one expert at a time, and infers their stacks where there is no base."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module, Orientation
from lorafold.adapters.expert_axis import ExpertFactors
from lorafold.adapters.sums import Term
from lorafold.adapters.weight_updates import PlaceInStack, SourceName, WeightUpdate
from lorafold.architectures.core.components import DENOISER, ModulePath
from lorafold.architectures.core.experts import GATE_AND_UP, IN_LIST, TRANSPOSED_UNKNOWN_TO_PEFT
from lorafold.converting.inferred_base import base_required
from lorafold.matching.experts import one_expert_ref, stack_orientation
from lorafold.matching.names import WeightIndex
from lorafold.matching.parts import fusion_of_part
from lorafold.methods.views import transposed
from lorafold.models.model import Model
from lorafold.placement import IndexMap, Placement
from lorafold.storage.dtypes import FLOAT32, DType
from lorafold.storage.tensors import MetaTensor

_GPT_OSS = {"model_type": "gpt_oss", "tie_word_embeddings": False}
_Shapes = dict[str, tuple[int, ...]]


def expert_update(
    module: Module, term: Term, placement: Placement, dtype: DType, model: Model
) -> WeightUpdate:
    """Returns the update of one expert in a stack, as that of a linear layer of its own."""
    assert placement.expert is not None
    stack, is_transposed = model.weights[placement.target], placement.transposed
    is_from_peft = module.experts and not isinstance(module.update, ExpertFactors)
    if is_from_peft and stack_orientation(placement.target, model):
        is_transposed, update = True, transposed(term.update)
        term = replace(term, update=update, rows=(IndexMap.of(update.shape[0]),))
    is_flipped = model.model_type in TRANSPOSED_UNKNOWN_TO_PEFT
    if not model.model_type and is_from_peft:  # PEFT takes the factors as it gave them
        is_flipped = is_transposed and module.update.shape == placement.shape
    parent, _, layer = placement.target.removesuffix(".weight").rpartition(".")
    return WeightUpdate(
        ModulePath(DENOISER, f"{parent}.{placement.expert}.{layer}", False),
        placement.shape[::-1] if is_transposed else placement.shape,
        (term,),
        dtype,
        sources=(SourceName("", module.parameter),),
        in_stack=PlaceInStack(placement.target, placement.expert, stack.shape[0], is_flipped),
    )


def with_inferred_stacks(model: Model, adapters: Sequence[Adapter]) -> tuple[Model, list[Adapter]]:
    """Completes the model that adapters imply with transformers' stacks and fused weights.

    It refuses adapters whose layout only the true base can settle.
    """
    for adapter in adapters:
        if adapter.open_without_base:
            raise base_required(adapter.label, adapter.open_without_base)
    adapters = list(map(_as_peft_takes_them, adapters))
    is_gpt_oss = any(adapter.training.model_type == "gpt_oss" for adapter in adapters)
    config = _GPT_OSS if is_gpt_oss else {}
    shapes: _Shapes = {}
    for adapter in adapters:
        for name, shape in (*_stacks(adapter, is_gpt_oss), *_fused_weights(adapter)):
            shapes.setdefault(name, shape)
    if not shapes:
        return model, adapters
    if is_gpt_oss:  # which stacks its experts as (experts, in, out)
        shapes = {name: (shape[0], *shape[:0:-1]) for name, shape in shapes.items()}
    added = {name: MetaTensor(FLOAT32, shape, name, model.label) for name, shape in shapes.items()}
    index = WeightIndex(added, model.label)
    stacked = {m.parameter for adapter in adapters for m in adapter.modules if m.experts}

    def is_inside(name: str) -> bool:
        fusion = fusion_of_part(name)
        return bool(
            name in stacked or one_expert_ref(name, index) or (fusion and fusion[2] in added)
        )

    tensors = {name: t for name, t in model.weights.items() if not is_inside(name)} | added
    shards = (replace(model.checkpoint.shards[0], tensors=tensors),)
    return Model(replace(model.checkpoint, shards=shards), dict(config)), adapters


def _stacks(adapter: Adapter, is_gpt_oss: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the name and the (experts, out, in) of each stack that an adapter changes."""
    lists: dict[str, dict[int, Module]] = {}
    has_usual_attention = any("_attn." in module.name for module in adapter.modules)
    for module in adapter.modules:
        parent, _, layer = module.parameter.rpartition(".")
        outs, ins = module.update.shape
        is_half = isinstance(module.update, ExpertFactors) and layer in GATE_AND_UP
        if is_half and not parent.endswith(".mixer.experts"):  # Nemotron's experts have no gate
            if not is_gpt_oss and not (adapter.dialect == "tinker" and has_usual_attention):
                cause = f"the files do not say which rows of the fused experts {module.name} has"
                raise base_required(adapter.label, cause)
            yield f"{parent}.gate_up_proj", (module.experts, 2 * outs, ins)
        elif module.experts and module.orientation is Orientation.REVERSED:
            yield module.parameter, (module.experts, ins, outs)
        elif module.experts:
            yield module.parameter, (module.experts, outs, ins)
        elif found := IN_LIST.fullmatch(module.parameter):
            stack = f"{found['parent']}.{found['layer']}"
            lists.setdefault(stack, {})[int(found["expert"])] = module
    count = 1 + max(map(max, lists.values()), default=0)
    for stack, experts in lists.items():
        if len(experts) < count:
            raise base_required(adapter.label, f"it adapts only some of the experts in {stack}")
        yield stack, (count, *experts[0].update.shape)


def _fused_weights(adapter: Adapter) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields each weight that Tinker trains in parts, though transformers always fuses it."""
    shapes: dict[str, dict[int, tuple[int, int]]] = {}
    for module in adapter.modules if adapter.dialect == "tinker" else ():
        found = fusion_of_part(module.parameter)
        if found and found[0].parent in ("linear_attn", "mixer"):
            shapes.setdefault(found[2], {})[found[1]] = module.update.shape
    for name, parts in shapes.items():
        if len(parts) < 3:
            raise base_required(adapter.label, f"it adapts only some of the rows of {name}")
        yield name, (sum(outs for outs, _ in parts.values()), parts[0][1])


def _as_peft_takes_them(adapter: Adapter) -> Adapter:
    """Settles which way round the stacked factors of PEFT's earlier releases are."""
    stacks = {module.parameter: module for module in adapter.modules if module.experts}
    if all(m.orientation in (Orientation.BY_LAYER, Orientation.PLAIN) for m in stacks.values()):
        return adapter
    settled = {m: _turned(m, stacks, adapter.label) for m in stacks.values()}
    return replace(adapter, modules=tuple(settled.get(m, m) for m in adapter.modules))


def _turned(module: Module, stacks: Mapping[str, Module], label: str) -> Module:
    """Marks a module as reversed if the shapes of its layer's two stacks show it to be."""
    parent = module.parameter.rpartition(".")[0]
    widening, narrowing = (stacks.get(f"{parent}.{name}_proj") for name in ("gate_up", "down"))
    # Llama 4, whose factors PEFT now wants reversed, has its experts under `feed_forward`.
    if widening and narrowing and not parent.endswith("feed_forward.experts"):
        outs, ins = narrowing.update.shape
        if widening.update.shape == (2 * ins, outs):
            return replace(module, orientation=Orientation.BY_LAYER)
        if widening.update.shape == (ins, 2 * outs):
            return replace(module, orientation=Orientation.REVERSED)
    raise base_required(label, f"the files do not say which way round {module.name} is")
