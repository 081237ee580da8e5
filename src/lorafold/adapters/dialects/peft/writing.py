"""Writes a PEFT folder. diffusers has the same keys under other prefixes."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.changes import Change
from lorafold.adapters.dialects.peft import reading
from lorafold.adapters.dialects.peft.revising import scale_fields
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.adapters.sheets import AS_PLAIN_LORA, Sheet, own_scale
from lorafold.layouts.diffusion.components import FIRST_ENCODER
from lorafold.storage.files import MemoryFile, json_bytes
from lorafold.wording import some

_ELSEWHERE = "use --to comfy, or leave it out with --skip"


def write_peft(changes: Sequence[Change], sheet: Sheet) -> Adapter:
    components = list(dict.fromkeys(change.address.component for change in changes))
    if len(components) > 1:
        raise sheet.refusal(
            f"several models ({some(components)})",
            f"use --to diffusers, or take one at a time, as with --only {components[-1]}",
        )
    if components == [FIRST_ENCODER] and sheet.naming and sheet.naming.title != "SD3":
        changes = [_as_clip_text_model(change) for change in changes]
    layers = [change for change in changes if not change.replaces]
    scales = put_layers(layers, sheet, reading.PREFIX, own_scale)
    if not scales:
        raise sheet.refusal("an adapter with no low-rank module", "use --to comfy")
    saved = sheet.training.saved_modules
    for change in changes:
        if change.replaces:
            module, _, last = change.name.rpartition(".")
            name = f"{module}.base_layer.{last}" if module in scales else change.name
            sheet.whole(change, reading.PREFIX + name)
    names = [change.name for change in changes if change.replaces]
    keys, targets = list(sheet.tensors), list(scales)
    # PEFT takes a listed name for the ending of others, as `proj_out` is of each block's.
    has_short_name = any("." not in name and name != "lm_head" for name in targets)
    fields = {
        "peft_type": "LORA",
        "task_type": sheet.training.task,
        "base_model_name_or_path": sheet.training.base,
        "revision": sheet.training.revision,
        **scale_fields(scales),
        "target_modules": "|".join(map(re.escape, targets)) if has_short_name else targets,
        "modules_to_save": [m for m in saved if any(f"{m}." in name for name in names)] or None,
        "fan_in_fan_out": any(change.is_conv1d for change in layers),
        "use_dora": any(key.endswith(".lora_magnitude_vector") for key in keys),
        "lora_bias": any(key.endswith(".lora_B.bias") for key in keys),
    }
    if model_class := sheet.training.model_class:
        fields["auto_mapping"] = {"base_model_class": model_class, "parent_library": "transformers"}
    config = MemoryFile(PEFT_CONFIG, json_bytes(fields))
    return sheet.read_as(reading.read, "adapter_model.safetensors", config)


def _as_clip_text_model(change: Change) -> Change:
    """In transformers 5 that class has no `text_model` level, unlike the one with a projection."""
    module = change.address.module.removeprefix("text_model.")
    return replace(change, address=change.address._replace(module=module))


def put_layers(
    changes: Sequence[Change], sheet: Sheet, prefix: str, scale_of: Callable[[Change], float]
) -> dict[str, tuple[int, float]]:
    """Of one model, for all of whose modules a config says DoRA and biases, or for none."""
    layers = [change for change in changes if not change.address.is_bias]
    if odd := [change.name for change in layers if change.parameter or len(change.shape) < 2]:
        raise sheet.refusal(f"changes of tensors that are no layers ({some(odd)})", _ELSEWHERE)
    biases = {change.address.module: change for change in changes if change.address.is_bias}
    scales, rescaled = {}, []
    for change in layers:
        name, scale = change.address.module, scale_of(change)
        stem = f"{prefix}{name}.lora_"
        keys = ("embedding_A", "embedding_B") if change.is_table else ("A.weight", "B.weight")
        rank = sheet.pair(change, stem + keys[0], stem + keys[1], scale, change.is_table)
        scales[name] = rank, scale
        if (magnitudes := sheet.magnitudes(change)) is not None:
            kernel = [1] * (len(change.shape) - 2)
            # diffusers loads text encoders through transformers, which wants the parameter's name.
            ending = ".weight" * prefix.startswith("text_encoder")
            sheet.put(f"{stem}magnitude_vector{ending}", magnitudes.view(*kernel[:1], -1, *kernel))
            rescaled.append(name)
        if name in biases:
            sheet.whole(biases[name], f"{stem}B.bias", scale)
    if rescaled and len(rescaled) < len(scales):
        what = f"DoRA on only some modules ({some(rescaled)})"
        raise sheet.refusal(what, f"with --base, {AS_PLAIN_LORA}")
    if biases and (rescaled or biases.keys() != scales.keys()):
        raise sheet.refusal(f"changes of the biases of {some(biases)} alone", _ELSEWHERE)
    return scales
