"""Writes kohya's dialect, ComfyUI's, and that of diffusers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.changes import Change
from lorafold.adapters.dialects.diffusion import reading
from lorafold.adapters.dialects.diffusion.kinds import BESIDE_ANY_KIND, WIDE_KINDS
from lorafold.adapters.dialects.peft.writing import put_layers
from lorafold.adapters.sheets import AS_PLAIN_LORA, Sheet, own_scale
from lorafold.adapters.updates.dense import Dense
from lorafold.deferred import torch
from lorafold.layouts.diffusion.components import (
    DENOISER,
    FIRST_ENCODER,
    SECOND_DENOISER,
    SECOND_ENCODER,
    T5,
)
from lorafold.layouts.diffusion.links import flat

_KEPT_WHOLE = ("tucker", *WIDE_KINDS)
_ENDINGS = {"up": "lora_up.weight", "down": "lora_down.weight", "mid": "lora_mid.weight"}


def write_diffusers(changes: Sequence[Change], sheet: Sheet) -> Adapter:
    """The scale goes into the factors, so that it is right in loaders that ignore the header."""
    naming = sheet.naming
    folders = {
        DENOISER: naming.component if naming else "transformer",
        T5: naming.t5 if naming else FIRST_ENCODER,
    }
    for component in dict.fromkeys(change.address.component for change in changes):
        own = [change for change in changes if change.address.component == component]
        if whole := next((change for change in own if change.replaces), None):
            remedy = "use --to peft or comfy, or leave it out with --skip"
            raise sheet.refusal(f"a new value for {whole.name}", remedy)
        put_layers(own, sheet, f"{folders.get(component, component)}.", lambda _: 1.0)
        if component == T5:
            sheet.warnings.append("diffusers' pipelines load no adapter into T5; `merge` does")
    return sheet.read_as(reading.read, "pytorch_lora_weights.safetensors")


def write_kohya(changes: Sequence[Change], sheet: Sheet) -> Adapter:
    components, title = {c.address.component for c in changes}, sheet.naming and sheet.naming.title
    has_one_encoder = title in ("SD1.5", "SD2", "SD1.5 or SD2", "SD UNet", None)
    is_numbered = not has_one_encoder or SECOND_ENCODER in components
    prefixes = {
        DENOISER: "lora_unet_",
        SECOND_DENOISER: "lora_unet_",
        FIRST_ENCODER: "lora_te1_" if is_numbered else "lora_te_",
        SECOND_ENCODER: "lora_te2_",
        T5: "lora_te3_",
    }
    sheet.metadata = (
        dict.fromkeys(["ss_network_dim", "ss_network_alpha"], "Dynamic") | sheet.metadata
    )
    return _write(changes, sheet, prefixes, flat)


def write_comfy(changes: Sequence[Change], sheet: Sheet) -> Adapter:
    title = sheet.naming.title if sheet.naming else ""
    encoders = {
        FIRST_ENCODER: {"SD2": "clip_h", "Qwen-Image": "qwen25_7b"}.get(title, "clip_l"),
        SECOND_ENCODER: "clip_g",
        T5: "umt5xxl" if title == "Wan" else "t5xxl",
    }
    prefixes = {component: f"text_encoders.{n}.transformer." for component, n in encoders.items()}
    prefixes |= dict.fromkeys([DENOISER, SECOND_DENOISER], "diffusion_model.")
    return _write(changes, sheet, prefixes, str)


def _write(
    changes: Sequence[Change], sheet: Sheet, prefixes: dict[str, str], spell: Callable[[str], str]
) -> Adapter:
    components = {change.address.component for change in changes}
    if {DENOISER, SECOND_DENOISER} <= components:
        remedy = f"write one file with --only {DENOISER}, and one with --only {SECOND_DENOISER}"
        raise sheet.refusal("two transformers, which it names alike", remedy)
    if SECOND_DENOISER in components:
        sheet.warnings.append(
            f"the result is for {SECOND_DENOISER} (Wan 2.2's low-noise model), which its keys do "
            "not show; load it into that one"
        )
    for change in changes:
        component, module, is_bias = change.address
        if component not in prefixes or (change.replaces and is_bias):
            raise sheet.refusal(change.name, "use --to peft, or leave it out with --skip")
        stem = prefixes[component] + spell(module)
        is_flat = (
            change.is_dense or change.parameter or len(change.shape) < 2 or min(change.matrix) == 1
        )
        dense = tuple(t for t in change.terms if is_flat or isinstance(t.update, Dense))
        if thin := tuple(term for term in change.terms if term not in dense):
            _put_module(replace(change, terms=thin), stem, sheet)
        if dense:
            ending = "set_weight" if change.replaces else "diff_b" if is_bias else "diff"
            sheet.whole(replace(change, terms=dense), f"{stem}.{ending}")
    sheet.tensors |= sheet.bundled
    sheet.bundled = {}
    return sheet.read_as(reading.read, "adapter.safetensors")


def _put_module(change: Change, stem: str, sheet: Sheet) -> None:
    term, module, scale = change.terms[0], change.terms[0].module, own_scale(change)
    is_alone = len(change.terms) == 1 and term.height == change.shape[0] == term.update.shape[0]
    is_as_stored = is_alone and term.is_all_of(change.shape[0]) and not sheet.reduces
    rank = term.update.rank
    if module and is_as_stored and term.update.kind in _KEPT_WHOLE and (rank or term.scale == 1):
        for role in [role for role in module.tensors if role not in BESIDE_ANY_KIND]:
            sheet.put(f"{stem}.{_ENDINGS.get(role, role)}", module.tensors[role])
        scale = term.scale
    else:
        rank = sheet.pair(change, f"{stem}.lora_down.weight", f"{stem}.lora_up.weight", scale)
    sheet.put(f"{stem}.alpha", torch.tensor(scale * (rank or 1), dtype=torch.float32))

    if module and module.magnitude and module.magnitude.axis:
        if not is_alone:
            what = f"{change.address.module}, whose DoRA has norms over other rows than its own"
            raise sheet.refusal(what, f"with --base, {AS_PLAIN_LORA}")
        sheet.put(f"{stem}.dora_scale", module.magnitude.values.stored)
    elif (magnitudes := sheet.magnitudes(change)) is not None:
        sheet.put(f"{stem}.dora_scale", magnitudes.view(-1, *[1] * (len(change.shape) - 1)))
        sheet.warnings.append(
            "ComfyUI takes DoRA's row norms before the update, unlike the trainers, and diffusers "
            f"drops dora_scale; for either, with --base, {AS_PLAIN_LORA}"
        )
