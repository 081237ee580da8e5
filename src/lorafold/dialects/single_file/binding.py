"""Settles what only an adapter and its base show together: their families, and the QKV order."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from lorafold.adapters import noise_levels
from lorafold.adapters.adapter import Adapter, Binder
from lorafold.adapters.families import detect_layout, require_same_family, with_orders
from lorafold.architectures.core.components import (
    DENOISER,
    DENOISERS,
    NO_COMPONENT,
    SECOND_DENOISERS,
    module_path_of,
)
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.name_tables import NameTable
from lorafold.architectures.core.qkv_order import OPEN, QkvOrders, is_single_file
from lorafold.call_log import took_effect
from lorafold.errors import MismatchError
from lorafold.models.model import Model
from lorafold.models.ties import is_causal

# DiffSynth-Studio alone trains on interleaved rows, and alone leaves PEFT's adapter name in keys.
_DIFFSYNTH = re.compile(r"\.lora_[AB]\.default\.weight$")


def with_layout_checks(adapter: Adapter, qkv_order: str | None) -> Adapter:
    """Marks the adapter's interleaved modules, and has it check any base that it is bound to.

    `qkv_order` is the user's word on the base.
    """
    if _is_interleaved(adapter) and (name_table := _with_two_orders(detect_layout(adapter))):
        adapter = with_orders(adapter, lambda name, _: QkvOrders(_fused_head(name_table, name)))
    return replace(adapter, bind=partial(_bind, qkv_order, adapter.bind))


def _bind(
    qkv_order: str | None, inner: Binder | None, model: Model, adapter: Adapter
) -> tuple[Model, Adapter]:
    model, adapter = inner(model, adapter) if inner else (model, adapter)
    if adapter.training.task == "CAUSAL_LM" and is_causal(model):  # neither is of any family
        return model, adapter
    own = detect_layout(adapter)
    if (placed := noise_levels.for_base(adapter, own, model)) is not adapter:
        adapter, own = placed, detect_layout(placed)
    has_second = any(
        module_path.component in SECOND_DENOISERS for module_path in own.module_paths.values()
    )
    if not (own.is_published or has_second or any(map(_has_two_orders, own.verdict.acquainted))):
        return model, adapter
    base = DetectedLayout.of(model.weights, model.label)
    require_same_family(own, base, adapter.label, model.label)
    adapter = _with_denoiser_checked(adapter, own, base, model)
    if name_table := _with_two_orders(base):
        return model, _ordered_as(base, name_table, model, adapter, qkv_order)
    return model, with_orders(adapter, lambda *_: QkvOrders()) if _with_two_orders(own) else adapter


def _with_denoiser_checked(
    adapter: Adapter, own: DetectedLayout, base: DetectedLayout, model: Model
) -> Adapter:
    """Refuses, or warns, where the keys name a second denoiser and the base may be the first."""
    components = {module_path.component for module_path in own.module_paths.values()}
    second = next((name for name in SECOND_DENOISERS if name in components), None)
    if not second or base.is_pipeline:
        return adapter
    label, folder = model.label, base.folder
    if second == noise_levels.LOW_FOLDER and (sign := noise_levels.level_of_base(model)):
        folder = second if sign.level == noise_levels.LOW else "transformer"
    if folder == second and DENOISER not in components:
        return adapter
    named = f"{adapter.label} has keys for {second} ({SECOND_DENOISERS[second]})"
    if folder == "transformer" and DENOISER not in components:
        raise MismatchError(
            f"{named}, and {label} is the other transformer; give the pipeline or its {second} "
            "folder as the base"
        )
    doubt = f"{named}; any of them that are used are right only if {label} is that model"
    if folder == second:
        doubt = f"{named}, which {label} is; any other keys that are used are for the other model"
    return replace(adapter, warnings=(*adapter.warnings, doubt))


def _ordered_as(
    base: DetectedLayout,
    name_table: NameTable,
    model: Model,
    adapter: Adapter,
    qkv_order: str | None,
) -> Adapter:
    """Adds the base's order to the marks, and says where it was assumed."""
    is_fused = any(_fused_head(name_table, name) for name in base.module_paths)
    order = qkv_order or ("stacked" if _is_one_file(model) else None)
    is_interleaved, reached = _is_interleaved(adapter), []

    def orders_of(parameter: str, _: QkvOrders) -> QkvOrders:
        if not (head := _fused_head(name_table, parameter, or_part=True)):
            return QkvOrders()
        reached.append(parameter)
        theirs = {"stacked": 0, "interleaved": head, None: OPEN}[order]
        ours = _fused_head(name_table, parameter) if is_interleaved else 0
        return QkvOrders(ours, theirs if is_fused else 0)

    adapter = with_orders(adapter, orders_of)
    if not is_fused or not reached:
        return adapter
    took_effect("qkv_order")
    warnings = list(adapter.warnings)
    if order and not qkv_order:
        warnings.append(
            f"the fused QKV rows of {model.label} are taken to be stacked, as in every published "
            "single file; if it was made from the makers' shards, pass --qkv-order interleaved"
        )
    return replace(adapter, warnings=tuple(warnings))


def require_known_qkv_order(first: Model, second: Model) -> None:
    """Refuses to compare two models whose fused QKV rows may be in different orders."""
    fused = []
    for model in (first, second):
        detected = DetectedLayout.of(model.weights, model.label)
        if (name_table := _with_two_orders(detected)) and any(
            _fused_head(name_table, name) for name in detected.module_paths
        ):
            fused.append(model)
    doubtful = [model for model in fused if not _is_one_file(model)]
    if len(doubtful) == 1:
        raise MismatchError(
            f"the files of {doubtful[0].label} do not show whether its fused QKV rows are stacked "
            "or interleaved; give both models as single files, or both in diffusers' layout"
        )


def _is_one_file(model: Model) -> bool:
    checkpoint = model.checkpoint
    is_file = bool(checkpoint.location) and not checkpoint.is_folder
    return is_file and len(checkpoint.shards) == 1 and is_single_file(checkpoint.shards[0].name)


def _is_interleaved(adapter: Adapter) -> bool:
    return any(map(_DIFFSYNTH.search, adapter.checkpoint.tensors))


def _with_two_orders(detected: DetectedLayout) -> NameTable | None:
    """Returns the detected family's table, if its files differ in the order of QKV rows."""
    name_tables = [*detected.candidates, *detected.verdict.resembled]
    return next(filter(_has_two_orders, name_tables), None)


def _has_two_orders(name_table: NameTable) -> bool:
    return any(mapping.head_rows for mapping in name_table.mappings)


def _fused_head(name_table: NameTable, parameter: str, or_part: bool = False) -> int:
    """Gives the rows of a head if this is a fused weight that may be interleaved, and else 0."""
    component, module, _ = module_path_of(parameter)
    mapping, whole = name_table.from_original(module), or_part and name_table.from_diffusers(module)
    mapping = mapping or (whole[0] if whole else None)
    return mapping.head_rows if mapping and component in (*DENOISERS, NO_COMPONENT) else 0
