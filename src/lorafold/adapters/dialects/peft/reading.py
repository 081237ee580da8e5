"""Reads PEFT's keys: `base_model.model.`, the module's path, and an ending for the role."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from lorafold.adapters.adapter import Adapter, Magnitude, Module, Orientation, Replacement, Scale
from lorafold.adapters.dialects.peft.config import Config
from lorafold.adapters.dialects.peft.parameters import target_of
from lorafold.adapters.dialects.peft.revising import revise
from lorafold.adapters.files import PEFT_CONFIG as CONFIG
from lorafold.adapters.files import AdapterFiles
from lorafold.adapters.keys import group_by_module, require
from lorafold.adapters.matrices import Matrix
from lorafold.adapters.open_alpha import keep_alpha
from lorafold.adapters.packings import Experts, Packing
from lorafold.adapters.updates.adaptive import Adaptive
from lorafold.adapters.updates.dense import Dense
from lorafold.adapters.updates.low_rank import LowRank, misfit
from lorafold.errors import InputError, UnsupportedError
from lorafold.storage.tensors import Stored
from lorafold.wording import some

NAME = "peft"
PREFIX = "base_model.model."

# A raw state dict has the adapter's own name, usually "default", before the parameter's.
_NAMED = r"(?:\.(?!weight$|bias$)[^.]+)?"
_ROLES = {
    "down": rf"\.lora_(?:embedding_)?A{_NAMED}(?:\.weight)?",
    "up": rf"\.lora_(?:embedding_)?B{_NAMED}(?:\.weight)?",
    "bias": rf"\.lora_B{_NAMED}\.bias",
    "gains": rf"\.lora_E{_NAMED}",
    "magnitude": rf"\.lora_magnitude_vector{_NAMED}(?:\.weight)?",
}
_TOKENS = re.compile(rf"\.token_adapter\.trainable_tokens_delta{_NAMED}$")
_WRAPPERS = re.compile(r"\.(?:token_adapter|base_layer)(?=\.|$)")
_COPIES = re.compile(r"\.modules_to_save(?:\.default)?(?=\.)")
_UNTRAINED = re.compile(r"\.original_module\.|\.ranknum\b|\.trainable_tokens_original\b")
_BORROWED = re.compile(r"\.alpha$|(\.lora[._]|_lora\.|_layer\.)down\.weight$")
_OTHER_METHODS = re.compile(r"\.(?:lora|hada|lokr|oft|boft|vera|ia3|dora)_|\.alpha$|\.lora\.")


def recognises(files: AdapterFiles) -> bool:
    """Other trainers borrow PEFT's prefix, but keep their scale in the file."""
    if "lora_adapter_metadata" in files.checkpoint.metadata or any(
        map(_BORROWED.search, files.tensors)
    ):
        return False
    if any(key.startswith(PREFIX) for key in files.tensors):
        return True
    return files.checkpoint.is_folder and files.checkpoint.beside(CONFIG) is not None


def read(files: AdapterFiles) -> Adapter:
    file = files.peft_config
    config = Config(file.read_json() if file else {}, file.label if file else files.label, CONFIG)
    grouping = group_by_module(_trained(files.tensors), _ROLES)
    if strange := [key for key in grouping.others if _OTHER_METHODS.search(key)]:
        raise UnsupportedError(
            config.obstacle or f"{files.label} has tensors of an unknown kind: {some(strange)}"
        )
    modules = [
        module
        for stem, tensors in grouping.modules.items()
        for module in _modules(stem, tensors, grouping.modules, config)
    ]
    # A weight that is saved whole has had its initial factors taken out already.
    saved = {_WRAPPERS.sub("", key) for key in grouping.others}
    modules = [replace(m, initial=None) if m.parameter in saved else m for m in modules]
    if not file:
        doubt = f"{files.label} comes without its {CONFIG}, which holds alpha (see also --config)"
        modules = [replace(m, scale=Scale(doubt, None, m.scale.divisor)) for m in modules]
    return Adapter(
        NAME,
        files.checkpoint,
        tuple(modules),
        partial(revise, config) if file else keep_alpha,
        tuple(_replacement(key, tensor, config) for key, tensor in grouping.others.items()),
        config.training,
        tuple(_warnings(modules, config)),
        config.obstacle,
    )


def _trained(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Without the prefix, and without the untrained and duplicate copies that PEFT leaves in."""
    trained: dict[str, Stored] = {}
    for key in sorted(tensors, key=lambda key: _COPIES.search(key) is not None):
        if not _UNTRAINED.search(key):
            name = _COPIES.sub("", key.removeprefix(PREFIX)).replace("_orig_mod.", "")
            trained.setdefault(name, tensors[key])
    return trained


def _modules(
    stem: str, tensors: dict[str, Stored], stems: Mapping[str, object], config: Config
) -> Iterator[Module]:
    up, down = require(tensors, "up", "down")
    update = (
        Adaptive.of(*require(tensors, "up", "down", "gains"))
        if config.adaptive or "gains" in tensors
        else LowRank.of(up, down)
    )
    if "gains" in tensors and not config.adaptive:
        raise InputError(f"{up.origin} holds AdaLoRA factors, but its config is not AdaLoRA's")
    target = target_of(stem, update, stems, config)
    embedding = ".lora_embedding_" in down.name
    scale = config.scale_of(target.name, update.rank // (target.experts or 1))
    if scale.alpha is not None:
        scale = replace(scale, alpha=scale.alpha * target.boost)

    magnitude = None
    if config.get("use_dora", bool, False) or "magnitude" in tensors:
        (norms,) = require(tensors, "magnitude")
        if norms.count != update.shape[0]:
            raise misfit(up, norms)
        magnitude = Magnitude(Matrix.of(norms, 1), axis=0)
    yield Module(
        target.name,
        target.parameter,
        update,
        scale,
        {role: tensor for role, tensor in tensors.items() if role != "bias"},
        Orientation.TRANSPOSED if embedding else target.orientation,
        magnitude,
        None if embedding else config.initial,
        Experts(target.experts) if target.experts else Packing(),
    )
    if bias := tensors.get("bias"):
        name = f"{target.name}.bias"
        yield Module(
            name, name, Dense(Matrix.of(bias, 1)), scale, {"bias": bias}, Orientation.PLAIN
        )


def _replacement(key: str, tensor: Stored, config: Config) -> Replacement:
    if not (found := _TOKENS.search(key)):
        is_copy = any(f"{module}." in key for module in config.names("modules_to_save"))
        in_place = bool(_WRAPPERS.search(key) or (config.fields and not is_copy))
        return Replacement(_WRAPPERS.sub("", key), tensor, in_place=in_place)
    name = key[: found.start()]
    rows = config.fields.get("trainable_token_indices")
    if isinstance(rows, dict):  # a head that is tied to the table has no entry of its own
        own = [entry for module, entry in rows.items() if name.endswith(module)]
        rows = next(iter(own or rows.values()), None)
    if (
        not isinstance(rows, list)
        or not all(type(row) is int and row >= 0 for row in rows)
        or tensor.shape[:1] != (len(rows),)
    ):
        raise InputError(f"{config.label}: trainable_token_indices does not list the rows of {key}")
    return Replacement(f"{name}.weight", tensor, tuple(rows), in_place=True)


def _warnings(modules: list[Module], config: Config) -> Iterator[str]:
    if config.unknown_fields and not config.obstacle:
        yield f"{config.label}: ignored the unknown fields {some(config.unknown_fields)}"
    if config.fields.get("target_parameters") or config.training.keeps_ties:
        return
    names = [m.name for m in modules if "up" in m.tensors and not m.name.endswith(".out_proj")]
    if unlisted := [name for name in names if not config.selects(name)]:
        yield (
            f"{config.label}: target_modules omits {some(unlisted)}, whose factors are in the file "
            "and are used; PEFT would leave them out, as --skip does"
        )
