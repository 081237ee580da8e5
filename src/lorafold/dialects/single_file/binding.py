"""Settles what only an adapter and its base show together: their families, and the QKV order."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Binder
from lorafold.adapters.families import require_same_family, survey_of
from lorafold.architectures.core.components import (
    DENOISER,
    DENOISERS,
    SECOND_DENOISERS,
    UNSAID,
    address_of,
)
from lorafold.architectures.core.detection import Survey
from lorafold.architectures.core.name_tables import Naming
from lorafold.architectures.core.qkv_order import OPEN, Orders, is_single_file, marked, unmarked
from lorafold.call_log import took_effect
from lorafold.errors import MismatchError
from lorafold.models.model import Model

# DiffSynth-Studio alone trains on interleaved rows, and alone leaves PEFT's adapter name in keys.
_DIFFSYNTH = re.compile(r"\.lora_[AB]\.default\.weight$")


def with_layout_checks(adapter: Adapter, qkv_order: str | None) -> Adapter:
    """Marks the adapter's interleaved modules, and has it check any base that it is bound to.

    `qkv_order` is the user's word on the base. An adapter that has the checks stays as it is.
    """
    if isinstance(adapter.bind, partial) and adapter.bind.func is _bind:
        return adapter
    if _is_interleaved(adapter) and (naming := _with_two_orders(survey_of(adapter))):
        adapter = with_orders(adapter, lambda name, _: Orders(_fused_head(naming, name)))
    return replace(adapter, bind=partial(_bind, qkv_order, adapter.bind))


def with_orders(adapter: Adapter, orders_of: Callable[[str, Orders], Orders]) -> Adapter:
    """Marks each parameter anew. `orders_of` takes its plain name and its present mark."""

    def renamed(parameter: str) -> str:
        name, old = unmarked(parameter)
        return parameter if (new := orders_of(name, old)) == old else marked(name, new)

    modules = (replace(m, parameter=renamed(m.parameter)) for m in adapter.modules)
    replacements = (replace(r, parameter=renamed(r.parameter)) for r in adapter.replacements)
    return replace(adapter, modules=tuple(modules), replacements=tuple(replacements))


def _bind(
    qkv_order: str | None, inner: Binder | None, model: Model, adapter: Adapter
) -> tuple[Model, Adapter]:
    model, adapter = inner(model, adapter) if inner else (model, adapter)
    own = survey_of(adapter)
    has_second = any(address.component in SECOND_DENOISERS for address in own.addresses.values())
    if not (own.is_published or has_second or any(map(_has_two_orders, own.verdict.acquainted))):
        return model, adapter
    base = Survey.of(model.weights, model.label)
    require_same_family(own, base, adapter.label, model.label)
    adapter = _with_denoiser_checked(adapter, own, base, model.label)
    if naming := _with_two_orders(base):
        return model, _ordered_as(base, naming, model, adapter, qkv_order)
    return model, with_orders(adapter, lambda *_: Orders()) if _with_two_orders(own) else adapter


def _with_denoiser_checked(adapter: Adapter, own: Survey, base: Survey, label: str) -> Adapter:
    """Refuses, or warns, where the keys name a second denoiser and the base may be the first."""
    components = {address.component for address in own.addresses.values()}
    second = next((name for name in SECOND_DENOISERS if name in components), None)
    if not second or base.is_pipeline or base.folder == second:
        return adapter
    named = f"{adapter.label} has keys for {second} ({SECOND_DENOISERS[second]})"
    if base.folder == "transformer" and DENOISER not in components:
        raise MismatchError(
            f"{named}, and {label} is the other transformer; give the pipeline or its {second} "
            "folder as the base"
        )
    doubt = f"{named}; any of them that are used are right only if {label} is that model"
    return replace(adapter, warnings=(*adapter.warnings, doubt))


def _ordered_as(
    base: Survey, naming: Naming, model: Model, adapter: Adapter, qkv_order: str | None
) -> Adapter:
    """Adds the base's order to the marks, and says where it was assumed."""
    is_fused = any(_fused_head(naming, name) for name in base.addresses)
    order = qkv_order or ("stacked" if _is_one_file(model) else None)
    is_interleaved, reached = _is_interleaved(adapter), []

    def orders_of(parameter: str, _: Orders) -> Orders:
        if not (head := _fused_head(naming, parameter, or_part=True)):
            return Orders()
        reached.append(parameter)
        theirs = {"stacked": 0, "interleaved": head, None: OPEN}[order]
        ours = _fused_head(naming, parameter) if is_interleaved else 0
        return Orders(ours, theirs if is_fused else 0)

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
        survey = Survey.of(model.weights, model.label)
        if (naming := _with_two_orders(survey)) and any(
            _fused_head(naming, name) for name in survey.addresses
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


def _with_two_orders(survey: Survey) -> Naming | None:
    """Gives the table of the surveyed family, if its files differ in the order of QKV rows."""
    namings = [*survey.candidates, *survey.verdict.resembled]
    return next(filter(_has_two_orders, namings), None)


def _has_two_orders(naming: Naming) -> bool:
    return any(link.head_rows for link in naming.links)


def _fused_head(naming: Naming, parameter: str, or_part: bool = False) -> int:
    """Gives the rows of a head if this is a fused weight that may be interleaved, and else 0."""
    component, module, _ = address_of(parameter)
    link, whole = naming.from_original(module), or_part and naming.from_diffusers(module)
    link = link or (whole[0] if whole else None)
    return link.head_rows if link and component in (*DENOISERS, UNSAID) else 0
