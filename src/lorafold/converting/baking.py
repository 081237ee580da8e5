"""Bakes a strength or an alpha into an adapter that keeps its dialect and its keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Module, Ranks, Scale, ScaleSettings
from lorafold.adapters.curves import Curve
from lorafold.adapters.editing import with_tensors
from lorafold.call_log import call_log
from lorafold.converting.locating import scaled_modules
from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Precision
from lorafold.matching.schedules import Schedule
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.matrices import LazyMatrix
from lorafold.models.model import Model
from lorafold.quantisation.rounding import cast_checked
from lorafold.storage.spill import Spill
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import counted


def has_strength(schedule: Schedule, strength: float) -> bool:
    """Says whether an adapter's schedule and its own strength scale any update."""
    curves = (schedule.strength, schedule.own_strength)
    if schedule.block_weights or any(curve and curve.varies for curve in curves):
        return True
    return strength * schedule.strength_at(0) != 1


def unscaled_warnings(adapter: Adapter, skipped: Collection[str] = ()) -> list[str]:
    """Says which tensors a strength leaves as they are, as it does in a merge."""
    names = [*(own.parameter for own in adapter.replacements if not own.frozen), *adapter.bundled]
    count = sum(name not in skipped for name in names)
    text = f"{adapter.label} holds {counted(count, 'whole tensor')}, to which no strength applies"
    return [f"{text}; --skip leaves tensors out"] if count else []


def gains_of(
    adapter: Adapter,
    strength: float,
    schedule: Schedule,
    base: Model | None,
    fan_in_fan_out: bool | None,
) -> dict[str, float]:
    """Returns the number by which each module's update has to be multiplied, by its name.

    Where the files leave alpha open, the result is right under the schedule's alpha at depth 0.
    """
    alpha = schedule.alpha
    if not schedule.varies and not alpha:
        return {module.name: strength * schedule.strength_at(0) for module in adapter.modules}
    if alpha and any(module.scale.value is None for module in adapter.modules):
        call_log().warnings.append(
            f"the format of {adapter.label} has no place for an alpha, so use the result with "
            f"alpha {alpha.at(0):g}; `lorafold convert --to peft` writes a format that stores it"
        )
    # With no alpha given only the strengths are read, so an open alpha need not be refused.
    settled = replace(schedule, alpha=alpha or Curve.parse(1.0, "--alpha"))
    gains = {}
    for scaled in scaled_modules(adapter, strength, settled, base, fan_in_fan_out):
        module, gain = scaled.match.module, scaled.strength
        if alpha and module.scale.divisor is not None:
            old = alpha.at(0) if module.scale.alpha is None else module.scale.alpha
            if not old:
                raise UnsupportedError(
                    f"{adapter.label}: {module.name} has an alpha of 0, which resize cannot "
                    "replace; use `lorafold convert`"
                )
            gain *= alpha.at(scaled.depth) / old
        gains[module.name] = gain
    return gains


def baked(adapter: Adapter, gains: Mapping[str, float], spill: Spill) -> Adapter:
    """Returns the adapter with each named module's update multiplied by its gain.

    The modules carry the gain in their scale, so that norms and errors count it. It is stored in
    the factors, since every loader reads those alike.
    """
    own = {m: gains[m.name] for m in adapter.modules if gains.get(m.name, 1) != 1}
    if dependent := next((module for module in own if module.needs_base), None):
        raise UnsupportedError(
            f"{adapter.label} is {dependent.kind}, whose effect does not scale with its factors, "
            "so resize cannot apply a strength or an alpha to it; `lorafold convert` with --rank "
            "bakes one in, and writes plain LoRA"
        )
    if not own:
        return adapter
    scaled = {m: replace(m, scale=_scaled(m.scale, gain)) for m, gain in own.items()}
    wholes = {
        module.update.values.stored.name: _times(module.update.values.stored, gain, spill)
        for module, gain in own.items()
        if isinstance(module.update, DenseUpdate) and "bias" not in module.tensors
    }
    return replace(
        with_tensors(adapter, wholes),
        modules=tuple(scaled.get(module, module) for module in adapter.modules),
        plan_resized=partial(_plan_baked, adapter, scaled, own),
    )


def _scaled(scale: Scale, gain: float) -> Scale:
    if scale.divisor is None:
        return replace(scale, alpha=gain, divisor=1)
    if scale.alpha is None:
        return replace(scale, divisor=scale.divisor / gain if gain else float("inf"))
    return replace(scale, alpha=scale.alpha * gain)


def _times(tensor: LazyTensor, gain: float, spill: Spill) -> LazyTensor:
    values = LazyMatrix.of(tensor).load(Precision(double=True)).mul_(gain)
    rounded = cast_checked(values, tensor.dtype, tensor.name).view(tensor.shape)
    return replace(spill.put(tensor.name, rounded), origin=tensor.origin)


def _plan_baked(
    source: Adapter,
    scaled: Mapping[Module, Module],
    gains: Mapping[Module, float],
    adapter: Adapter,
    ranks: Ranks,
    uniform: bool,
) -> ScaleSettings:
    """Has the dialect plan for the modules as they were read, and adds the gains to its own."""
    old = {new: module for module, new in scaled.items()}
    unbaked = replace(adapter, modules=tuple(old.get(m, m) for m in adapter.modules))
    settings = source.plan_resized(unbaked, {old.get(m, m): r for m, r in ranks.items()}, uniform)
    rescale = {m: settings.rescale.get(m, 1.0) * gains.get(m, 1.0) for m in unbaked.modules}
    return replace(
        settings,
        rescale={scaled.get(m, m): gain for m, gain in rescale.items() if gain != 1},
        keys={scaled.get(module, module): keys for module, keys in settings.keys.items()},
    )
