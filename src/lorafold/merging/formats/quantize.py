"""Lists the types of `--quantize`, and moves a plan onto the template of one of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from lorafold.errors import UnsupportedError, UsageError
from lorafold.merging.formats import block_fp8, comfy_fp8, llama_quantize, packed_integers
from lorafold.merging.formats.rearranging import renamed_recipe
from lorafold.merging.formats.templates import Template
from lorafold.merging.planning import MergePlan
from lorafold.models.model import CONFIG, QUANTISATION, Model
from lorafold.quantisation.schemes import stated_settings

SAME = "same"
_TEMPLATES: dict[str, Callable[[MergePlan], Template]] = {
    "fp8": block_fp8.template,
    "int4": partial(packed_integers.template, bits=4),
    "int8": partial(packed_integers.template, bits=8),
    **{n: partial(llama_quantize.template, file_type=n) for n in llama_quantize.FILE_TYPES},
}


def parse_quantize(quantize: object, like: object, has_dtype: bool) -> str | None:
    """Returns `--quantize` in its usual spelling, and refuses options that contradict it."""
    given = {"--quantize": quantize is not None, "--like": like is not None, "--dtype": has_dtype}
    if len(options := [option for option, is_given in given.items() if is_given]) > 1:
        raise UsageError(f"{' and '.join(options)} each choose the output's types; pass only one")
    names = {name.lower(): name for name in (SAME, *_TEMPLATES)}
    if isinstance(like, str) and like.lower() in names and not os.path.exists(like):
        raise UsageError(
            f"--like takes a quantised copy of the base, and {like} is the name of a type; give "
            f"that copy's file or folder, or use --quantize {names[like.lower()]}"
        )
    if quantize is not None and str(quantize).lower() not in names:
        raise UsageError(
            f"--quantize is one of {', '.join(names.values())}, not {quantize!r}; --like gives "
            "other formats"
        )
    return None if quantize is None else names[str(quantize).lower()]


def quantised(plan: MergePlan, name: str, is_file: bool) -> MergePlan:
    """Returns a plan for the weights of a type's template. `is_file` describes the output."""
    is_for_comfy = name == "fp8" and (is_file or not plan.model.config)
    if name not in llama_quantize.FILE_TYPES:
        _require_safetensors(plan.model, name, is_file, is_for_comfy)
    template = comfy_fp8.template(plan) if is_for_comfy else _TEMPLATES[name](plan)
    model, changes = template.model, dict(plan.config_changes)
    if model.stored and (settings := stated_settings(model.stored)):
        changes[QUANTISATION] = settings
    recipes = {n: renamed_recipe(plan.recipes[n], n, weight) for n, weight in model.weights.items()}
    warnings = (*plan.warnings, *template.warnings)
    return replace(plan, model=model, recipes=recipes, config_changes=changes, warnings=warnings)


def _require_safetensors(model: Model, name: str, is_file: bool, is_for_comfy: bool) -> None:
    """Refuses a base or an output for which no program loads fp8, int4 or int8."""
    if model.checkpoint.is_gguf:
        raise UnsupportedError(
            f"{model.label} is a GGUF file, which cannot hold {name}; --quantize takes "
            f"{', '.join(llama_quantize.FILE_TYPES)} for it"
        )
    if model.is_pipeline or ("_class_name" in model.config and not is_for_comfy):
        raise UnsupportedError(
            f"{model.label} is for diffusers, which does not load this {name}; merge into the "
            "model's single file with --quantize fp8 for ComfyUI, or leave out --quantize"
        )
    if is_file and not is_for_comfy:
        raise UsageError(
            f"--quantize {name} is described in {CONFIG}, so the output must be a folder"
        )
