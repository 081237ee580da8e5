"""mlx-lm's adapters: transposed factors, one rank, and a scale that no rank divides."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lorafold.adapters.adapter import Adapter, Magnitude, Module, Ranks, Revision, Scale, Training
from lorafold.adapters.builder import Sheet, own_scale
from lorafold.adapters.files import PEFT_CONFIG, AdapterFiles
from lorafold.adapters.weight_updates import Change
from lorafold.errors import UnsupportedError
from lorafold.methods.keys import group_by_module, require
from lorafold.methods.lora import LowRank, misfit
from lorafold.methods.matrices import Matrix
from lorafold.models.ties import TABLE
from lorafold.storage.files import MemoryFile, json_bytes
from lorafold.wording import some

WEIGHTS_NAME = "adapters.safetensors"

_ROLES = {"down": r"\.lora_a", "up": r"\.lora_b", "magnitude": r"\.m"}
# mlx-lm ignores names that its model lacks, so only those that it surely has are written.
_SAME_IN_MLX = re.compile(r"lm_head|model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj")


def recognises(files: AdapterFiles) -> bool:
    return any(key.endswith(".lora_a") for key in files.tensors)


def read(files: AdapterFiles) -> Adapter:
    grouping, file = group_by_module(files.tensors, _ROLES), files.peft_config
    if grouping.others:
        raise UnsupportedError(
            f"{files.label} has tensors of an unknown kind: {some(grouping.others)}"
        )
    config = file.read_json() if file else {}
    scale: float | None
    match config.get("lora_parameters"):
        case {"scale": int(scale) | float(scale), **rest} if (
            abs(scale) < 1e30 and "alpha" not in rest
        ):
            pass
        case _:  # early releases multiplied it by alpha / rank, or ignored alpha
            scale = None
    doubt = f"{files.label} has no {PEFT_CONFIG} that settles its scale (alpha is scale × rank)"
    modules = []
    for stem, own in grouping.modules.items():
        up, down = require(own, "up", "down")
        update, norms = LowRank(Matrix.of(up).T, Matrix.of(down).T), own.get("magnitude")
        is_pair = {len(up.shape), len(down.shape)} == {2} and up.shape[0] == update.rank > 0
        if not is_pair or (norms and norms.count != update.shape[0]):
            raise misfit(*own.values())
        rank = update.rank
        factor = (
            Scale(doubt, None, rank) if scale is None else Scale(PEFT_CONFIG, scale * rank, rank)
        )
        magnitude = Magnitude(Matrix.of(norms, 1), 0) if norms else None
        modules.append(
            Module(
                stem,
                f"{stem}.weight",
                update,
                factor,
                own,
                magnitude=magnitude,
                flipped=("up", "down"),
            )
        )
    table = next((module.name for module in modules if TABLE.search(module.parameter)), None)
    base = config.get("model")
    return Adapter(
        "mlx",
        files.checkpoint,
        tuple(modules),
        partial(_revise, config),
        training=Training(base if isinstance(base, str) else None),
        obstacle=table
        and f"{files.label} adapts {table}, whose head mlx-lm may tie to it; use mlx_lm.fuse",
        has_one_rank=True,
    )


def _revise(config: dict[str, Any], adapter: Adapter, ranks: Ranks, uniform: bool) -> Revision:
    if not isinstance(parameters := config.get("lora_parameters"), dict):
        return Revision({})
    return Revision(
        {}, config=config | {"lora_parameters": parameters | {"rank": max(ranks.values())}}
    )


def write(changes: Sequence[Change], sheet: Sheet) -> Adapter:
    scale, rescaled = own_scale(changes[0]), []
    for change in changes:
        name = change.address.module
        if change.replaces or change.address.is_bias or not _SAME_IN_MLX.fullmatch(name):
            raise sheet.refusal(
                change.name, "merge the adapter instead, or leave it out with --skip"
            )
        if name == "lm_head" and (not sheet.base or change.name not in sheet.base.weights):
            raise sheet.refusal(
                "lm_head, unless --base has one of its own", "merge the adapter instead"
            )
        sheet.pair(change, f"{name}.lora_a", f"{name}.lora_b", scale, flipped=("up", "down"))
        if (magnitudes := sheet.magnitudes(change)) is not None:
            sheet.put(f"{name}.m", magnitudes)
            rescaled.append(change)
    if 0 < len(rescaled) < len(changes):
        sheet.refuse_dora(rescaled[0])
    keys = [change.address.module for change in changes]
    config = {
        "fine_tune_type": "dora" if rescaled else "lora",
        "model": sheet.training.base,
        "num_layers": 0,  # the keys name each module in full
        "lora_parameters": {"rank": 1, "scale": scale, "dropout": 0.0, "keys": keys},
    }
    adapter = sheet.read_as(read, WEIGHTS_NAME, MemoryFile(PEFT_CONFIG, json_bytes(config)))
    return replace(adapter, training=sheet.training)
