"""Reads mmpretrain's factors under `backbone.module.`, with the neck and head as whole tensors."""

from __future__ import annotations

import ast
import re
from dataclasses import replace
from functools import partial
from typing import Any

from lorafold.adapters.adapter import (
    Adapter,
    Module,
    Orientation,
    Ranks,
    Replacement,
    Scale,
    ScaleSettings,
    TrainingInfo,
)
from lorafold.adapters.files import AdapterFiles
from lorafold.dialects.mmpretrain.assembly import assemble
from lorafold.dialects.mmpretrain.config import read_config
from lorafold.dialects.mmpretrain.settings import ConfigNode, exact_target
from lorafold.dialects.open_alpha import keep_alpha
from lorafold.errors import InputError
from lorafold.methods.keys import group_by_module, require_roles
from lorafold.methods.lora import Lora
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.containers import ARCHIVE
from lorafold.storage.files import MemoryFile
from lorafold.storage.shards import Envelope

_WRAPPED = "backbone.module."
_ROLES = {"down": r"\.lora_down\.weight", "up": r"\.lora_up\.weight"}
_FACTOR = re.compile(r"backbone\.module\..*\.lora_(down|up)\.weight")


def recognises(files: AdapterFiles) -> bool:
    """Says whether any key is that of a factor in mmpretrain's `LoRAModel`."""
    return any(map(_FACTOR.fullmatch, files.tensors))


def _meta(checkpoint: Checkpoint) -> dict[str, Any]:
    envelope = checkpoint.shards[0].envelope
    meta = envelope.root.get("meta") if envelope else None
    return meta if isinstance(meta, dict) else {}


def read(files: AdapterFiles) -> Adapter:
    """Reads the adapter, with its scales from `--config` or the config in the checkpoint."""
    meta, file = _meta(files.checkpoint), files.given_config()
    if not file and isinstance(text := meta.get("cfg"), str):
        file = MemoryFile(f"the config in {files.label}", text.encode(errors="replace"))
    config = ConfigNode(read_config(file) if file else {}, file.label if file else files.label)
    backbone = config.inner("model", "backbone")
    if file and backbone.type != "LoRAModel":
        raise InputError(
            f"{file.label}: model.backbone is not a LoRAModel; give the config of the LoRA "
            "training run as --config"
        )

    groups, modules = group_by_module(files.tensors, _ROLES), []
    for stem, tensors in groups.modules.items():
        update, name = Lora.of(*require_roles(tensors, "up", "down")), _unwrapped(stem)
        doubt = (
            f"{files.label} holds no config, which gives alpha (if you have the config, pass it as "
            "--config; mmpretrain's default alpha is 1)"
        )
        scale = Scale(doubt, None, update.rank)
        if file:
            source = file.label if files.config else "the checkpoint's config"
            scale = backbone.scale_of(stem.removeprefix(_WRAPPED), update.rank, source)
        modules.append(
            Module(
                name,
                f"{name}.weight",
                update,
                scale,
                tensors=tensors,
                orientation=Orientation.PLAIN,
            )
        )
    return Adapter(
        dialect="mmpretrain",
        checkpoint=files.checkpoint,
        modules=tuple(modules),
        plan_resized=partial(_plan_resized, config, meta) if file else keep_alpha,
        replacements=tuple(
            Replacement(_unwrapped(key), tensor) for key, tensor in groups.others.items()
        ),
        training=TrainingInfo(base=backbone.pretrained.get("checkpoint", str)),
        bind=partial(assemble, backbone, meta),
    )


def _unwrapped(key: str) -> str:
    return key.replace(_WRAPPED, "backbone.", 1).replace(".original_layer.", ".")


def _plan_resized(
    config: ConfigNode, meta: dict[str, Any], adapter: Adapter, ranks: Ranks, uniform: bool
) -> ScaleSettings:
    """Gives the checkpoint's config a target for each module, with its new rank."""
    targets = [
        exact_target(module.name.removeprefix("backbone."), rank, module.scale.known * rank)
        for module, rank in ranks.items()
    ]
    model = config.inner("model")
    backbone = model.inner("backbone").entries | {"rank": max(ranks.values()), "targets": targets}
    text = repr(model.entries | {"backbone": backbone})
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise InputError(
            f"{config.label}: model cannot be read whole without running it; use the config that "
            "training dumped"
        ) from None
    before = meta["cfg"] if isinstance(meta.get("cfg"), str) else ""
    meta = meta | {"cfg": f"{before}\nmodel = {text}\n"}
    old = adapter.checkpoint.shards[0].envelope or Envelope({"state_dict": {}}, ("state_dict",))
    envelope = replace(old, root=old.root | {"meta": meta})
    return ScaleSettings(envelope=envelope, container=ARCHIVE)
