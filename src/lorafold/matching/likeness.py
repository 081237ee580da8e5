"""What an adapter's names and shapes show about the model that it is for."""

from __future__ import annotations

import math

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.dialects.diffusion.kinds import WIDE_KINDS
from lorafold.errors import UnsupportedError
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


def unlike(adapter: Adapter, model: Model) -> str | None:
    """None unless they look like different kinds of model."""
    own = survey_of(adapter)
    ours = [naming.title for naming in ([own.naming] if own.naming else own.candidates)]
    base = Survey.of(model.weights, model.label).naming
    theirs = base.title if base else model.model_type or model.config.get("_class_name")
    is_vague = any(title.startswith(("SD UNet", "SD1.5 or")) for title in [*ours, str(theirs)])
    if theirs in ours or not theirs or (not base and not own.naming):
        return None
    if is_vague and base and own.naming and base.component == own.naming.component:
        return None
    if not ours:
        return None
    article = "an" if ours[0].startswith("SD") else "a"
    return f"it is {article} {' or '.join(ours)} adapter; the base is {theirs}"
