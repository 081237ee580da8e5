"""Turns adapters into an update for each weight, through the same matching as a merge."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.families import declared_by, with_orders
from lorafold.adapters.weight_updates import WeightUpdate, group_by_weight
from lorafold.architectures.core.blocks import block_and_role, stack_of
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.layer_kinds import (
    is_token_embedding,
)
from lorafold.architectures.core.name_tables import flat
from lorafold.architectures.core.qkv_order import QkvOrders, unmarked
from lorafold.call_log import call_log
from lorafold.converting.experts import with_inferred_stacks
from lorafold.converting.inferred_base import base_required, infer_base_shapes
from lorafold.converting.matched_updates import UpdateLocator, transform_to_apply, with_strengths
from lorafold.converting.options import ConvertOptions
from lorafold.converting.wrapping import wrapped_alike
from lorafold.errors import UnsupportedError
from lorafold.matching.adapters import bind_to_base, match_adapters, require_fit
from lorafold.matching.mismatches import require_alike
from lorafold.matching.schedules import ScaledMatch, Schedule
from lorafold.matching.selection import Selection
from lorafold.methods.updates import NoUpdate
from lorafold.models.declarations import declared_in
from lorafold.models.model import Model

_DEPTH_WITHOUT_BASE = (
    "with no --base, depth runs over the blocks that the adapters change; pass --base to count "
    "all of the model's blocks, as merge does"
)


@dataclass(frozen=True)
class LocatedUpdates:
    """The update of each weight that adapters change, with the layout that names them."""

    changes: list[WeightUpdate]
    detected: DetectedLayout
    skipped: list[str]
    warnings: list[str]


def locate_updates(
    weighted: Sequence[tuple[Adapter, float]], base: Model | None, options: ConvertOptions
) -> LocatedUpdates:
    """Returns the update of each weight that the adapters change, summed over the adapters."""
    model, adapters = _model_to_match_on([adapter for adapter, _ in weighted], base, options)
    declared = options.fan_in_fan_out if base else False
    matched_adapters, tie = match_adapters(model, adapters, options.selection, declared)
    require_fit(matched_adapters, model, allow_unmatched=False)
    said = declared_in(base) if base else declared_by(adapters)
    detected = DetectedLayout.of(model.weights, model.label, bool(base), said)
    changes: list[WeightUpdate] = []
    for origin, matched in enumerate(matched_adapters):
        locator = UpdateLocator(
            matched_adapter=matched, origin=origin, model=model, tie=tie, detected=detected
        )
        changes += locator.updates(weighted[origin][1], options)
    if base and not detected.name_table:
        changes = wrapped_alike(changes, matched_adapters)
    skipped = [name for matched in matched_adapters for name in matched.skipped]
    warnings = [*options.selection.warnings(), *options.schedule.warnings(adapters)]
    if not base and not detected.is_known and _share_no_stack(changes):
        warnings.append(
            "the adapters share no stack of blocks, so they may be for different models; pass "
            "--base to check"
        )
    if not base and any(options.schedule.of(a).counts_adapted_blocks(detected) for a in adapters):
        warnings.append(_DEPTH_WITHOUT_BASE)
    return LocatedUpdates(group_by_weight(changes), detected, skipped, warnings)


def scaled_modules(
    adapter: Adapter,
    strength: float,
    schedule: Schedule,
    base: Model | None,
    fan_in_fan_out: bool | None,
) -> list[ScaledMatch]:
    """Returns each module of one adapter with the depth and strength that a merge would give it."""
    if base:
        model, adapters = bind_to_base(base, [adapter])
    else:
        alone = [replace(adapter, replacements=())]
        model, adapters = with_inferred_stacks(infer_base_shapes(alone, reduces=False), alone)
    (matched,), _ = match_adapters(model, adapters, Selection(), fan_in_fan_out if base else False)
    require_fit([matched], model, allow_unmatched=False)
    said = declared_in(base) if base else declared_by(adapters)
    detected = DetectedLayout.of(model.weights, model.label, bool(base), said)
    if not base and schedule.counts_adapted_blocks(detected):
        call_log().warnings.append(_DEPTH_WITHOUT_BASE)
    return with_strengths(matched, strength, schedule, model, detected)


def _model_to_match_on(
    adapters: list[Adapter], base: Model | None, options: ConvertOptions
) -> tuple[Model, list[Adapter]]:
    """Returns the base, or else the shapes that the adapters imply, and the bound adapters."""
    for adapter in adapters:
        _require_convertible(adapter, base is not None, options)
    if not base:
        require_alike(adapters)
        return with_inferred_stacks(infer_base_shapes(adapters, options.reduces), adapters)
    model, adapters = bind_to_base(base, adapters)
    return model, [_on_stacked_rows(adapter, model) for adapter in adapters]


def _on_stacked_rows(adapter: Adapter, model: Model) -> Adapter:
    """Drops the base's QKV order unless its values are needed, since outputs are stacked."""
    orders = [unmarked(module.parameter)[1] for module in adapter.modules]
    if not any(order.base for order in orders):
        return adapter
    if not adapter.needs_base:
        return with_orders(adapter, lambda _, old: QkvOrders(old.adapter))
    if any(order.base > 0 for order in orders):
        raise UnsupportedError(
            f"{adapter.label} depends on the weights of its base, and {model.label} has "
            "interleaved QKV rows; pass a single file or diffusers' folder as --base"
        )
    return adapter  # the order is open, and matching asks for it


def _share_no_stack(changes: Sequence[WeightUpdate]) -> bool:
    stacks: dict[int, set[str]] = {}
    for change in changes:
        block, _ = block_and_role(flat(change.module_path.module))
        stacks.setdefault(change.terms[0].origin, set()).add(stack_of(block))
    return any(first.isdisjoint(second) for first, second in combinations(stacks.values(), 2))


def _require_convertible(adapter: Adapter, has_base: bool, options: ConvertOptions) -> None:
    adapter.require_usable()
    for module in adapter.modules:
        if not has_base and transform_to_apply(module, options.keeps_dora).needs_base:
            cause = f"the effect of {module.kind} depends on the base"
            if isinstance(module.update, NoUpdate) and not options.reduces:
                cause += ", and becomes LoRA only at a --rank or another size option"
            raise base_required(adapter.label, cause)
    for replacement in adapter.replacements:
        if replacement.rows is not None and options.selection.takes(replacement.parameter):
            raise UnsupportedError(
                f"{adapter.label} trains single tokens of {replacement.parameter}, which only its "
                "own PEFT config describes; merge it instead, or leave that out with --skip"
            )
        may_be_tied = replacement.in_place and is_token_embedding(replacement.parameter)
        if may_be_tied and not has_base and not options.keeps_ties:
            raise base_required(
                adapter.label,
                f"only the base shows whether a head is tied to {replacement.parameter}",
            )
        if replacement.frozen and not has_base:
            raise base_required(
                adapter.label, f"its copy of {replacement.parameter} may hold the update already"
            )
