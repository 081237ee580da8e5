"""Reads litgpt's adapters, whose fused attention is described by two YAML files."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from lorafold import limits
from lorafold.adapters.adapter import Adapter, Module, Ranks, Scale, ScaleSettings, TrainingInfo
from lorafold.adapters.files import AdapterFiles
from lorafold.adapters.packings import FusedPacking
from lorafold.deferred import yaml
from lorafold.dialects.loralib.pairs import LoralibTrainer, in_blocks, part_count, stems
from lorafold.dialects.open_alpha import keep_alpha
from lorafold.errors import InputError, MismatchError
from lorafold.limits import LARGEST_NUMBER
from lorafold.models.model import Model
from lorafold.placement import IndexMap
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File

_TRAINER = LoralibTrainer("litgpt", "16")
_SETTINGS, _SIZES, _OLD_SIZES = "hyperparameters.yaml", "model_config.yaml", "lit_config.json"
_QKV = re.compile(r"transformer\.h\.\d+\.attn\.(qkv|attn)")
_MASK_DEFAULTS = {"lora_query": True, "lora_key": False, "lora_value": True}

Mask = tuple[bool, ...]


def recognises(files: AdapterFiles) -> bool:
    """Says whether the keys, or the YAML file beside them, are litgpt's."""
    names = stems(files)
    return any(map(_QKV.fullmatch, names)) or bool(names and files.checkpoint.beside(_SIZES))


def read(files: AdapterFiles) -> Adapter:
    """Reads the adapter, with its alpha and the rows of Q, K and V from the YAML files."""
    adapter, file = _TRAINER.read(files), files.given_config() or files.checkpoint.beside(_SETTINGS)
    settings, mask = file.read_yaml() if file else {}, files.given_fused_parts()
    if file:
        mask = mask or _mask(settings, file)
        modules = [replace(m, scale=_scale(m, settings, file)) for m in adapter.modules]
        adapter = replace(adapter, modules=tuple(modules))
    sizes = _sizes_file(files.checkpoint)
    return replace(
        _laid_out(adapter, mask, sizes) if sizes else adapter,
        plan_resized=partial(_plan_resized, settings, sizes) if file else keep_alpha,
        training=TrainingInfo(base=_base(settings, files.checkpoint), weights_name="lit_model.pth"),
        has_one_rank=True,
        bind=None if sizes else partial(_bind, mask),
    )


def _mask(settings: Mapping[str, Any], file: File) -> Mask:
    """Returns which of Q, K and V were trained."""
    flags = {key: settings.get(key, usual) for key, usual in _MASK_DEFAULTS.items()}
    for key, value in flags.items():
        if value not in (True, False, None):
            raise InputError(f"{file.label}: {key} should be true or false, not {value!r}")
    return tuple(map(bool, flags.values()))


def _scale(module: Module, settings: Mapping[str, Any], file: File) -> Scale:
    alpha, rank = settings.get("lora_alpha"), settings.get("lora_r", module.rank)
    if type(alpha) not in (int, float) or not abs(alpha or 0) < LARGEST_NUMBER:
        return Scale(f"{file.label} gives no number as lora_alpha", None, module.rank)
    if rank != module.rank:
        doubt = f"{file.label} gives rank {rank}, but {module.name} has rank {module.rank}"
        return Scale(doubt, None, module.rank)
    return Scale(_SETTINGS, alpha, rank)


def _base(settings: Mapping[str, Any], checkpoint: Checkpoint) -> str | None:
    """Returns the base's path.

    A relative one starts where training ran, usually above its output.
    """
    if not isinstance(name := settings.get("checkpoint_dir"), str):
        return None
    above = [parent for path in checkpoint.paths[:1] for parent in path.absolute().parents]
    return str(next((root / name for root in (Path(), *above) if os.path.isdir(root / name)), name))


def _sizes_file(checkpoint: Checkpoint) -> File | None:
    return checkpoint.beside(_SIZES) or checkpoint.beside(_OLD_SIZES)


def _bind(mask: Mask | None, model: Model, adapter: Adapter) -> tuple[Model, Adapter]:
    if sizes := _sizes_file(model.checkpoint):
        return model, _laid_out(adapter, mask, sizes)
    if any(_QKV.fullmatch(module.name) for module in adapter.modules):
        raise MismatchError(
            f"neither {adapter.label} nor {model.label} has {_SIZES} beside it, which tells the "
            "rows of Q, K and V; copy it from the base's folder"
        )
    return model, adapter


def _laid_out(adapter: Adapter, mask: Mask | None, file: File) -> Adapter:
    sizes = file.read_yaml()
    try:
        heads = int(sizes["n_head"])
        groups = int(sizes.get("n_query_groups") or heads)
        size = int(sizes.get("head_size") or sizes["n_embd"] // heads)
        per_group = (heads // groups * size, size, size)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(
            f"{file.label} does not give the number and size of heads; copy the original from the "
            "base's folder"
        ) from error
    limits.require_within(limits.CHANNELS, max(heads, groups, size), file.label, "channels")

    def lay_out(module: Module) -> Module:
        if not (found := _QKV.fullmatch(module.name)):
            return module
        count = part_count(module)
        if not mask and count < 3:
            return replace(module, packing=FusedPacking(count))
        own = mask or (True,) * 3
        module = in_blocks(module, own, [groups * rows for rows in per_group])
        # `attn.attn` interleaves its rows by group. Training heeded that only for a part of the
        # three, and only since the YAML files came; the merge has to do as training did.
        if found[1] == "qkv" or count == 3 or file.label.endswith(_OLD_SIZES):
            return module
        runs = [_interleaved(per_group, part, groups) for part in compress(range(3), own)]
        assert isinstance(module.packing, FusedPacking)
        return replace(module, packing=replace(module.packing, runs=tuple(runs)))

    return replace(adapter, modules=tuple(map(lay_out, adapter.modules)))


def _interleaved(per_group: tuple[int, ...], part: int, groups: int) -> tuple[IndexMap, ...]:
    rows, first, stride = per_group[part], sum(per_group[:part]), sum(per_group)
    return tuple(IndexMap.of(rows, group * rows, group * stride + first) for group in range(groups))


def _plan_resized(
    settings: Mapping[str, Any], sizes: File | None, adapter: Adapter, ranks: Ranks, uniform: bool
) -> ScaleSettings:
    texts = {Path(sizes.label).name: sizes.read()} if sizes else {}
    revised = {**settings, "lora_r": max(ranks.values())}
    texts[_SETTINGS] = yaml.safe_dump(revised, sort_keys=False).encode()
    return ScaleSettings(rescale=keep_alpha(adapter, ranks, uniform).rescale, texts=texts)
