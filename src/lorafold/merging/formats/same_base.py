"""Refuses a `--like` model whose values are not the base's, rounded."""

from __future__ import annotations

import re
from collections.abc import Mapping
from statistics import median

from lorafold.architectures.core.blocks import split_block
from lorafold.errors import UnsupportedError
from lorafold.merging.formats.counterparts import not_the_base
from lorafold.merging.formats.likeness import SampleGap, difference, rescaled_difference
from lorafold.models.model import Model
from lorafold.quantisation.schemes import stated_settings
from lorafold.storage.tensors import LazyTensor

# How many times the error of rounding to nearest a quantised copy may have, in any tensor and in
# the median one. Tools that feed errors forward, as GPTQ does, move weights further on purpose.
_LIMITS, _LIMITS_WITH_FEEDBACK = (3.0, 1.6), (4.0, 2.0)
# If the median tensor shows that the copy was rounded to nearest, no other may be much further.
_NEAREST, _LIMIT_AMONG_NEAREST, _SUSPECT = 1.02, 1.25, 1.1
_WITH_FEEDBACK = ("gptq", "compressed-tensors", "auto-round")
_FROM_THE_HUB = 12  # the number of tensors that a dry run compares, since each read is a request
_RESCALING_GAIN = 1.15  # factors that are not there lower the error by a few percent
_FITTED_TO_INPUTS = re.compile(r"(input|activation|[qkv])_scale|\.scales$|pre_quant_scale")


def require_same_values(
    template: Model, base: Model, pairs: Mapping[str, tuple[LazyTensor, LazyTensor]]
) -> list[str]:
    """Compares each of the template's tensors with the base's values for it, and returns warnings.

    A template whose layers AWQ or SmoothQuant rescaled passes with a warning, since the output has
    the base's own weights and norms, and so needs no such factors.
    """
    names = [name for name, (copy, _) in pairs.items() if copy.count]
    files = [shard.file for model in (template, base) for shard in model.checkpoint.shards]
    if any(file.is_skimmed for file in files if file):
        names = names[:: max(1, len(names) // _FROM_THE_HUB)]
    settings = stated_settings(template.stored or template)
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    has_feedback = method in _WITH_FEEDBACK
    found = {name: difference(*pairs[name]) for name in names}
    if not _worst(found, has_feedback):
        return [] if has_feedback else _distance_warnings(template, base, found)
    rescaled = _without_rescaling(found, pairs) if settings else found
    if worst := _worst(rescaled, has_feedback):
        cause = f"its {worst} differs by {found[worst].error:.2%}"
        raise not_the_base(template, base, f"{cause}, which is more than rounding explains")
    stored = (template.stored or template).weights
    fitted = (k for k in stored if _FITTED_TO_INPUTS.search(k) and not _is_part(k, template))
    if key := next(fitted, None):
        raise UnsupportedError(
            f"{template.label} has rescaled layers, and its {key} is right only for those, not for "
            f"the base's layers; merge into {template.label} itself, or use --quantize"
        )
    return [
        f"the layers of {template.label} were rescaled before rounding, as AWQ does, and the "
        "result has the base's unscaled layers, so it may lose more in rounding; --calibrate makes "
        "up for that"
    ]


def _worst(found: Mapping[str, SampleGap], has_feedback: bool) -> str | None:
    """Returns the tensor that shows best that two models differ, or None if they do not."""
    for_any, for_median = _LIMITS_WITH_FEEDBACK if has_feedback else _LIMITS
    is_nearest = not has_feedback and _usual_excess(found) <= _NEAREST

    def limit(gap: SampleGap) -> float:
        if not gap.is_quantised:
            return 1.001
        return _LIMIT_AMONG_NEAREST if is_nearest and gap.is_exact else for_any

    if over := [name for name, gap in found.items() if not gap.excess <= limit(gap)]:
        return max(over, key=lambda name: found[name].error)
    quantised = {name: gap.excess for name, gap in found.items() if gap.is_quantised}
    if quantised and median(quantised.values()) > for_median:
        return max(quantised, key=quantised.__getitem__)
    return None


def _usual_excess(found: Mapping[str, SampleGap]) -> float:
    return median([gap.excess for gap in found.values() if gap.is_exact] or [1.0])


def _distance_warnings(template: Model, base: Model, found: Mapping[str, SampleGap]) -> list[str]:
    """Warns of a template that a sample cannot tell from a lightly tuned relative of the base."""
    if (excess := _usual_excess(found)) <= _SUSPECT:
        return []
    return [
        f"{template.label} is {excess:.1f} times as far from {base.label} as plain rounding leaves "
        "a copy, so it was calibrated or lightly tuned; the result has none of its weights"
    ]


def _without_rescaling(
    found: Mapping[str, SampleGap], pairs: Mapping[str, tuple[LazyTensor, LazyTensor]]
) -> Mapping[str, SampleGap]:
    """Returns the differences that remain in blocks whose matrices were rescaled, and elsewhere.

    The vectors of such a block hold the inverse factors, so they are left out.
    """
    blocks = {name: place[0] for name in found if (place := split_block(name))}
    fitted = {n: rescaled_difference(*pairs[n]) for n in blocks if len(pairs[n][0].shape) > 1}
    gained = [n for n, own in fitted.items() if found[n].error > _RESCALING_GAIN * own.error]
    if not (rescaled := {blocks[name] for name in gained}):
        return found
    outside = {name: own for name, own in found.items() if blocks.get(name) not in rescaled}
    inside = {name: own for name, own in fitted.items() if blocks[name] in rescaled}
    return outside | {n: min(own, found[n], key=lambda d: d.excess) for n, own in inside.items()}


def _is_part(key: str, template: Model) -> bool:
    """Says whether a stored tensor is one of a weight's own, which a merge writes anew."""
    weight = template.weights.get(f"{key.rpartition('.')[0]}.weight")
    return key in getattr(weight, "parts", ())
