"""Matches projections that only one of the adapter and the base fuses, such as Q, K and V.

The parts may differ in height, so their rows follow from the shapes, and the config checks them.
Only fusions whose order of rows is known are listed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.architectures.core.experts import GATE_AND_UP
from lorafold.architectures.core.name_tables import RowSpan
from lorafold.matching.names import WeightIndex, shape_mismatch
from lorafold.matching.refs import WeightRef
from lorafold.models.model import Model

_PHI3_TYPES = frozenset({"phi3", "phi3_v", "phi4mm", "phi4_multimodal"})


@dataclass(frozen=True, kw_only=True)
class StackedFusion:
    """A weight that holds the rows of several projections, one part after another.

    Two neighbouring parts have the same height. The other rows, if any, come before or after them.
    """

    parent: str
    whole: str
    parts: tuple[str, ...]
    twins: int = 0  # the first of the two parts that have the same height
    has_other_rows: bool = True
    # Returns a twin's height by the config, given the whole height, or None if the config lacks it.
    twin_height: Callable[[Model, int], float | None] = lambda model, height: None
    # Says whether a base's weight of that name has its rows in this order.
    holds_in: Callable[[Model, str], bool] = lambda model, name: True

    def heights(self, part: int, rows: int, total: int) -> list[int] | None:
        """Returns the height of every part, given that of one and of the whole, if they fit."""
        twin = rows if part - self.twins in (0, 1) else (total - rows) // 2
        heights = [twin, twin]
        heights.insert(0 if self.twins else 2, rest := total - 2 * twin)
        fits = (
            twin > 0 and heights[part] == rows and (rest > 0 if self.has_other_rows else not rest)
        )
        return heights if fits else None


def _numbers(model: Model, *keys: str) -> list[int]:
    values = [model.setting(key) for key in keys]
    return values if all(type(value) is int and value > 0 for value in values) else []


def _product_of(*keys: str) -> Callable[[Model, int], float | None]:
    def product(model: Model, height: int) -> float | None:
        numbers = _numbers(model, *keys)
        return numbers[0] * numbers[1] if numbers else None

    return product


def _key_height(model: Model, height: int) -> float | None:
    heads = _numbers(model, "num_attention_heads", "num_key_value_heads")
    return height * heads[1] / (heads[0] + 2 * heads[1]) if heads else None


def _is_phi3(model: Model, name: str) -> bool:
    """Other models have a `qkv_proj` too, but with Q, K and V for one head at a time."""
    if model.model_type:
        return model.model_type in _PHI3_TYPES
    return name.replace("self_attn.qkv_proj", "mlp.gate_up_proj") in model.weights


FUSIONS = (
    StackedFusion(
        parent="self_attn",
        whole="qkv_proj",
        parts=("q_proj", "k_proj", "v_proj"),
        twins=1,
        twin_height=_key_height,
        holds_in=_is_phi3,
    ),
    StackedFusion(parent="mlp", whole="gate_up_proj", parts=GATE_AND_UP, has_other_rows=False),
    StackedFusion(  # Qwen3.5's linear attention
        parent="linear_attn",
        whole="in_proj_qkv",
        parts=("in_proj_q", "in_proj_k", "in_proj_v"),
        twin_height=_product_of("linear_num_key_heads", "linear_key_head_dim"),
    ),
    StackedFusion(  # Nemotron's Mamba layers, whose last rows are those of B, C and the time step
        parent="mixer",
        whole="in_proj",
        parts=("gate_proj", "x_proj"),
        twin_height=_product_of("mamba_num_heads", "mamba_head_dim"),
        holds_in=lambda model, name: model.model_type == "nemotron_h",
    ),
)
_BY_PART = {(f.parent, part): f for f in FUSIONS for part in f.parts}
_BY_WHOLE = {(f.parent, f.whole): f for f in FUSIONS}


def _split(parameter: str) -> tuple[str, tuple[str, str]]:
    """Returns the path of a weight's parent, and the last names of that parent and of its layer."""
    path, _, layer = parameter.removesuffix(".weight").rpartition(".")
    return path, (path.rpartition(".")[2], layer)


def fusion_of_part(parameter: str) -> tuple[StackedFusion, int, str] | None:
    """Returns the fusion that a weight may be a part of, its place there, and the whole's name."""
    path, key = _split(parameter)
    if not (fusion := _BY_PART.get(key)) or not parameter.endswith(".weight"):
        return None
    return fusion, fusion.parts.index(key[1]), f"{path}.{fusion.whole}.weight"


class FusedParts:
    """The rows that the modules of one adapter take of the base's fused weights."""

    def __init__(self, weight_index: WeightIndex, model: Model) -> None:
        self._index, self._model = weight_index, model
        self._heights: dict[str, list[int]] = {}  # of the parts of each weight, once one shows them

    def ref(self, module: Module) -> WeightRef | None:
        """Returns a module's rows of a fused weight, or None if it is not such a part.

        It refuses a height that the base, its config or the adapter's other parts rule out.
        """
        index, shape = self._index, module.update.shape
        if module.parameter in index.specs or not (found := fusion_of_part(module.parameter)):
            return None
        fusion, part, name = found
        if not (target := index.name(name)) or index.ref_by_tables(module.parameter):
            return None
        if not fusion.holds_in(self._model, target) or not index.specs[target].shape:
            return None
        whole, total = WeightRef((target,)), index.specs[target].shape[0]
        heights = fusion.heights(part, shape[0], total)
        if (
            not heights
            or fusion.twin_height(self._model, total) not in (None, heights[1])
            or self._heights.setdefault(target, heights) != heights
        ):
            raise shape_mismatch(module.origin, module.name, shape, whole, index)
        start = sum(heights[:part])
        return replace(whole, part=RowSpan(start, start + shape[0], total))


def split_ref(parameter: str, weight_index: WeightIndex) -> WeightRef | None:
    """Returns the separate weights that hold a fused parameter's rows, if the base has them all."""
    path, key = _split(parameter)
    if not (fusion := _BY_WHOLE.get(key)) or not parameter.endswith(".weight"):
        return None
    refs = [weight_index.ref_by_tables(f"{path}.{part}.weight") for part in fusion.parts]
    targets = [ref.targets[0] for ref in refs if ref and ref == WeightRef(ref.targets[:1])]
    return WeightRef(tuple(targets)) if len(targets) == len(refs) else None


def is_fused_otherwise(adapter: Adapter, model: Model) -> bool:
    """Says whether an adapter has a weight in parts that the base has whole, or the reverse."""
    index = WeightIndex(model.weights, model.label)
    parts = FusedParts(index, model)
    absent = (module for module in adapter.modules if not index.name(module.parameter))
    return any(parts.ref(module) or split_ref(module.parameter, index) for module in absent)
