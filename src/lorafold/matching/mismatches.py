"""Tells from names and shapes whether adapters and a base are for the same kind of model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import permutations

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.families import detect_layout, family_difference
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.models.model import Model


def kernel_of(module: Module, detected: DetectedLayout) -> tuple[int, ...]:
    """Returns the size of a module's kernel, which is empty for a linear layer.

    LoHa and LoKr may store a convolution flattened, so that only the family's table knows it.
    """
    update, module_path = module.update, detected.module_paths[module.parameter]
    if update.kernel or not module.is_of_other_method:
        return update.kernel
    name_table = detected.name_table_of(module_path)
    mapping = name_table.resolve(module_path.module) if name_table else None
    kernel = name_table.kernel(mapping.parts[0]) if name_table and mapping else ()
    if (not mapping and "conv" in module_path.module) or update.shape[1] % math.prod(kernel):
        raise UnsupportedError(
            f"{module.origin} does not show the kernel of {module.name}; pass the model that it "
            "is for as --base"
        )
    return kernel


def require_alike(adapters: Sequence[Adapter]) -> None:
    """Refuses adapters whose names show that they are for different model families."""
    detected_layouts = [(adapter, detect_layout(adapter)) for adapter in adapters]
    for (first, ours), (second, theirs) in permutations(detected_layouts, 2):
        if not ours.is_known or not theirs.shapes or ours.may_be(theirs):
            continue
        name_tables = [evidence.name_table for evidence in ours.verdict.possible]
        has_its_names = any(
            name_table.resolve(name) for name_table in name_tables for name in theirs.shapes
        )
        if theirs.is_known or not has_its_names:
            raise MismatchError(
                f"{first.label} is for {ours.title}, and {second.label} for "
                f"{theirs.title if theirs.is_known else 'another model'}; if one model has "
                "the layers of both, pass it as --base"
            )


def architecture_mismatch(adapter: Adapter, model: Model) -> str | None:
    """Returns a clause on how an adapter's family differs from a base's, if it does."""
    own, base = detect_layout(adapter), DetectedLayout.of(model.weights, model.label)
    if not own.candidates or own.may_be(base):
        return None
    if base.is_known:
        return family_difference(own, base.title)
    if not own.is_known or any(a.may_be(b) for a in own.candidates for b in base.verdict.resembled):
        return None
    theirs = model.model_type or model.config.get("_class_name")
    return family_difference(own, theirs) if theirs else None


def require_one_architecture(adapters: Sequence[Adapter]) -> None:
    """Refuses GGUF adapters that are for different architectures."""
    files = (adapter.checkpoint for adapter in adapters if adapter.checkpoint.is_gguf)
    named = {file.gguf_field("general.architecture"): file.label for file in files}
    if len(named) > 1:
        listed = " and ".join(f"{label} for a {name}" for name, label in named.items())
        raise MismatchError(
            f"the adapters are for different models: {listed}; give only adapters for one model"
        )
