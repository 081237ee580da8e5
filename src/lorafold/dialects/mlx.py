"""Reads and writes mlx-lm's adapters, which have transposed factors, one rank and a plain scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lorafold.adapters.adapter import (
    Adapter,
    Module,
    Orientation,
    Ranks,
    Scale,
    ScaleSettings,
    TrainingInfo,
)
from lorafold.adapters.builder import AdapterBuilder, own_scale
from lorafold.adapters.expert_axis import ExpertFactors
from lorafold.adapters.files import PEFT_CONFIG, AdapterFiles
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.architectures.core.mlx_names import has_name_in_mlx
from lorafold.errors import UnsupportedError
from lorafold.limits import LARGEST_NUMBER
from lorafold.methods.dora import Dora
from lorafold.methods.keys import group_by_module, require_roles, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import ModuleTensors
from lorafold.methods.transforms import ADDITION
from lorafold.storage.files import MemoryFile, json_bytes
from lorafold.wording import some

WEIGHTS_NAME = "adapters.safetensors"

_ROLES = {"down": r"\.lora_a", "up": r"\.lora_b", "magnitude": r"\.m"}


def recognises(files: AdapterFiles) -> bool:
    """Says whether any key ends as mlx-lm's factors do."""
    return any(key.endswith(".lora_a") for key in files.tensors)


def read(files: AdapterFiles) -> Adapter:
    """Reads an mlx-lm adapter, with the scale from its config."""
    groups, file = group_by_module(files.tensors, _ROLES), files.peft_config
    if groups.others:
        raise UnsupportedError(
            f"{files.label} has tensors of an unknown kind: {some(groups.others)}; merge it with "
            "mlx_lm.fuse"
        )
    config = file.read_json() if file else {}
    scale: float | None
    match config.get("lora_parameters"):
        case {"scale": int(scale) | float(scale), **rest} if (
            abs(scale) < LARGEST_NUMBER and "alpha" not in rest
        ):
            pass
        case _:  # early releases multiplied it by alpha / rank, or ignored alpha
            scale = None
    doubt = f"{files.label} has no {PEFT_CONFIG} that gives its scale (alpha is scale × rank)"
    modules = [_module(stem, own, scale, doubt) for stem, own in groups.modules.items()]
    table = next((module.name for module in modules if is_token_embedding(module.parameter)), None)
    base = config.get("model")
    return Adapter(
        dialect="mlx",
        checkpoint=files.checkpoint,
        modules=tuple(modules),
        plan_resized=partial(_plan_resized, config),
        training=TrainingInfo(base=base if isinstance(base, str) else None),
        unsupported_reason=table
        and f"{files.label} adapts {table}, whose head mlx-lm may tie to it; use mlx_lm.fuse",
        has_one_rank=True,
    )


def _module(stem: str, own: ModuleTensors, scale: float | None, doubt: str) -> Module:
    """Reads one layer's factors. Those of stacked experts have a third axis, and are not turned."""

    def scale_at(rank: int) -> Scale:
        return Scale(doubt, None, rank) if scale is None else Scale(PEFT_CONFIG, scale * rank, rank)

    (up, down), norms = require_roles(own, "up", "down"), own.get("magnitude")
    if len(up.shape) == len(down.shape) == 3 and not norms:
        stack = ExpertFactors.of(up, down)
        return Module(
            stem,
            f"{stem}.weight",
            stack,
            scale_at(up.shape[-1]),
            tensors=own,
            orientation=Orientation.PLAIN,
            packing=stack.packing,
        )
    update = Lora(LazyMatrix.of(up).T, LazyMatrix.of(down).T)
    is_pair = {len(up.shape), len(down.shape)} == {2} and up.shape[0] == update.rank > 0
    if not is_pair or (norms and norms.count != update.shape[0]):
        raise shape_error(*own.values())
    return Module(
        stem,
        f"{stem}.weight",
        update,
        scale_at(update.rank),
        tensors=own,
        transform=Dora(LazyMatrix.of(norms, 1), axis=0) if norms else ADDITION,
        transposed_factors=("up", "down"),
    )


def _plan_resized(
    config: dict[str, Any], adapter: Adapter, ranks: Ranks, uniform: bool
) -> ScaleSettings:
    if not isinstance(parameters := config.get("lora_parameters"), dict):
        return ScaleSettings()
    return ScaleSettings(
        config=config | {"lora_parameters": parameters | {"rank": max(ranks.values())}},
        weights_stem="adapters",
    )


def write(changes: Sequence[WeightUpdate], builder: AdapterBuilder) -> Adapter:
    """Builds an mlx-lm adapter, and refuses modules that mlx-lm would skip."""
    scale, rescaled = own_scale(changes[0]), []
    for change in changes:
        name = change.module_path.module
        if change.replaces or change.module_path.is_bias or not has_name_in_mlx(name):
            raise builder.refusal(
                change.name, "merge the adapter instead, or leave it out with --skip"
            )
        if name == "lm_head" and (not builder.base or change.name not in builder.base.weights):
            raise builder.refusal(
                "lm_head, unless the base is given and has one of its own",
                "merge the adapter instead",
            )
        builder.pair(
            change, f"{name}.lora_a", f"{name}.lora_b", scale, transposed_factors=("up", "down")
        )
        if (magnitudes := builder.magnitudes(change)) is not None:
            builder.put(f"{name}.m", magnitudes)
            rescaled.append(change)
    if 0 < len(rescaled) < len(changes):
        builder.refuse_dora(rescaled[0])
    keys = [change.module_path.module for change in changes]
    config = {
        "fine_tune_type": "dora" if rescaled else "lora",
        "model": builder.training.base,
        "num_layers": 0,  # the keys name each module in full
        "lora_parameters": {"rank": 1, "scale": scale, "dropout": 0.0, "keys": keys},
    }
    adapter = builder.read_as(read, WEIGHTS_NAME, MemoryFile(PEFT_CONFIG, json_bytes(config)))
    return replace(adapter, training=builder.training)


OUTPUT = OutputDialect(name="mlx", write=write)
