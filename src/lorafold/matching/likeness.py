"""What an adapter's names and shapes show about the model that it is for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import permutations

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.dialects.diffusion.kinds import WIDE_KINDS
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.layouts.diffusion.families import Survey
from lorafold.weights.models import Model


def survey_of(adapter: Adapter) -> Survey:
    shapes = {r.parameter: r.tensor.shape for r in adapter.replacements}
    return Survey(shapes | {m.parameter: m.update.shape for m in adapter.modules}, is_whole=False)


def kernel_of(module: Module, survey: Survey) -> tuple[int, ...]:
    """LoHa and LoKr may store a convolution flattened, so that only a table knows its kernel."""
    update, address = module.update, survey.addresses[module.parameter]
    if update.kernel or update.kind not in WIDE_KINDS:
        return update.kernel
    naming = survey.naming_of(address)
    link = naming.resolve(address.module) if naming else None
    kernel = naming.kernel(link.parts[0]) if naming and link else ()
    if (not link and "conv" in address.module) or update.shape[1] % math.prod(kernel):
        raise UnsupportedError(
            f"{module.origin} does not show the kernel of {module.name}; pass the model that it "
            "is for as --base"
        )
    return kernel


def require_alike(adapters: Sequence[Adapter]) -> None:
    """With no base to match on, only their names can show that they are for different models."""
    surveys = [(adapter, survey_of(adapter)) for adapter in adapters]
    for (first, ours), (second, theirs) in permutations(surveys, 2):
        if not ours.naming or not theirs.shapes:
            continue
        is_stranger = not theirs.candidates and not any(map(ours.naming.resolve, theirs.shapes))
        if is_stranger or (theirs.naming and not ours.naming.may_be(theirs.naming)):
            raise MismatchError(
                f"{first.label} is for {ours.naming.title}, and {second.label} for "
                f"{theirs.naming.title if theirs.naming else 'another model'}; if one model has "
                "the layers of both, pass it as --base"
            )


def unlike(adapter: Adapter, model: Model) -> str | None:
    """None unless they look like different kinds of model."""
    own = survey_of(adapter)
    ours = [naming.title for naming in ([own.naming] if own.naming else own.candidates)]
    base = Survey.of(model.weights, model.label).naming
    theirs = base.title if base else model.model_type or model.config.get("_class_name")
    if not ours or theirs in ours or not theirs or (not base and not own.naming):
        return None
    if base and own.naming and base.may_be(own.naming):
        return None
    article = "an" if ours[0].startswith("SD") else "a"
    return f"it is {article} {' or '.join(ours)} adapter; the base is {theirs}"
