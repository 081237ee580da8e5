"""Reads torchtune's `adapter_model.pt`, with the alpha from its YAML or JSON config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePath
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
from lorafold.adapters.files import PEFT_CONFIG, AdapterFiles
from lorafold.adapters.wrappers import unwrapped
from lorafold.dialects.open_alpha import keep_alpha
from lorafold.dialects.torchtune import names
from lorafold.errors import InputError, LorafoldError, UnsupportedError
from lorafold.limits import LARGEST_NUMBER
from lorafold.methods.dora import Dora
from lorafold.methods.keys import group_by_module, require_roles, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.transforms import ADDITION, Transform
from lorafold.models.model import CONFIG, Model
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File, LocalFolder
from lorafold.storage.sources import Source
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

_ENDINGS = {"down": r"\.lora_a\.weight", "up": r"\.lora_b\.weight", "magnitude": r"\.magnitude"}
_RUN_CONFIG = "torchtune_config.yaml"
_OPEN_LAYOUT = "torchtune's names and order of rows depend on the model's family"


def recognises(files: AdapterFiles) -> bool:
    """Says whether any key is that of a factor on one of torchtune's layers."""
    stems = (
        k.removesuffix(".lora_a.weight") for k in files.tensors if k.endswith(".lora_a.weight")
    )
    return any(names.is_module(unwrapped(stem)) for stem in stems)


def refuse_recipe_state(source: Source) -> None:
    """Refuses the file in which torchtune keeps its optimiser, and says which one to use."""
    if isinstance(source, str | os.PathLike) and PurePath(source).name in (
        "recipe_state",
        "recipe_state.pt",
    ):
        raise InputError(
            f"{source} holds the state of torchtune's optimiser and no weights; the adapter is "
            "adapter_model.pt, in the folder of an epoch"
        )


def read(files: AdapterFiles) -> Adapter:
    """Reads the adapter. Its modules get transformers' names and order of rows from the base."""
    groups = group_by_module({unwrapped(k): t for k, t in files.tensors.items()}, _ENDINGS)
    if strange := [*groups.others, *(name for name in groups.modules if not names.is_module(name))]:
        raise UnsupportedError(
            f"{files.label} has tensors that lorafold does not know from torchtune: "
            f"{some(strange)}; merge it with torchtune"
        )
    file = files.peft_config or _run_config(files.checkpoint)
    fields = _fields(file) if file else {}
    modules = (_module(name, own, fields, file) for name, own in groups.modules.items())
    base = fields.get("base_model_name_or_path")
    adapter = Adapter(
        dialect="torchtune",
        checkpoint=files.checkpoint,
        modules=tuple(modules),
        plan_resized=partial(_plan_resized, fields) if file else keep_alpha,
        training=TrainingInfo(base=base if isinstance(base, str) else None, task="CAUSAL_LM"),
        has_one_rank=True,
        bind=_bind,
        open_without_base=_OPEN_LAYOUT,
    )
    return _by_copied_config(adapter)


def _run_config(checkpoint: Checkpoint) -> File | None:
    """Returns the run's YAML file, which torchtune saves one level above an epoch's folder."""
    folder = checkpoint.location.folder if checkpoint.location else None
    if (own := checkpoint.beside(_RUN_CONFIG)) or not isinstance(folder, LocalFolder):
        return own
    path = folder.path.absolute()
    is_of_run = path.name.startswith(("epoch_", "step_"))
    return LocalFolder(path.parent).find(_RUN_CONFIG) if is_of_run else None


def _fields(file: File) -> dict[str, Any]:
    """Returns the settings of either kind of config, under the names of `adapter_config.json`."""
    settings = file.read_json() if file.label.lower().endswith(".json") else file.read_yaml()
    if not isinstance(model := settings.get("model"), dict):
        return settings
    checkpointer = settings.get("checkpointer")
    base = checkpointer.get("checkpoint_dir") if isinstance(checkpointer, dict) else None
    fields = {"r": model.get("lora_rank"), "lora_alpha": model.get("lora_alpha")}
    return fields | ({"base_model_name_or_path": base} if isinstance(base, str) else {})


def _module(
    name: str, tensors: dict[str, LazyTensor], fields: Mapping[str, Any], file: File | None
) -> Module:
    up, down = require_roles(tensors, "up", "down")
    update = Lora.of(up, down)
    transform: Transform = ADDITION
    if magnitudes := tensors.get("magnitude"):
        if magnitudes.count != update.shape[0]:
            raise shape_error(up, magnitudes)
        transform = Dora(LazyMatrix.of(magnitudes, 1), axis=0)
    alpha, rank = fields.get("lora_alpha"), update.rank
    if not file:
        cause = f"{up.origin} comes without its {PEFT_CONFIG} or {_RUN_CONFIG}, which hold alpha"
        scale = Scale(f"{cause} (if you have either file, pass it as --config)", None, rank)
    elif type(alpha) not in (int, float) or not abs(alpha or 0) < LARGEST_NUMBER:
        scale = Scale(f"{file.label} gives no number as lora_alpha", None, rank)
    elif fields.get("r") not in (None, rank):
        doubt = f"{file.label} gives rank {fields['r']}, but {name} has rank {rank}"
        scale = Scale(doubt, None, rank)
    else:
        scale = Scale(PurePath(file.label).name, alpha, rank)
    return Module(
        name,
        f"{name}.weight",
        update,
        scale,
        tensors=tensors,
        transform=transform,
        orientation=Orientation.PLAIN,
    )


def _bind(model: Model, adapter: Adapter) -> tuple[Model, Adapter]:
    modules = tuple(names.on_base(module, model) for module in adapter.modules)
    return model, replace(adapter, modules=modules, open_without_base=None)


def _by_copied_config(adapter: Adapter) -> Adapter:
    """Settles the layout by the base's config, which torchtune copies beside the adapter.

    Phi-3 fuses its projections, so only the base itself shows their heights.
    """
    if file := adapter.checkpoint.beside(CONFIG):
        with suppress(LorafoldError):  # the base settles it then
            model = Model(adapter.checkpoint, file.read_json())
            if model.model_type not in ("", "phi3"):
                return _bind(model, adapter)[1]
    return adapter


def _plan_resized(
    fields: Mapping[str, Any], adapter: Adapter, ranks: Ranks, uniform: bool
) -> ScaleSettings:
    rank, scale = max(ranks.values()), next(iter(ranks)).scale.known
    return ScaleSettings(config={**fields, "r": rank, "lora_alpha": scale * rank})
