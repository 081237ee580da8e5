"""Reads the `lora_A` and `lora_B` keys that all trainers built on loralib have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

from lorafold.adapters.adapter import Adapter, Module, Orientation, Replacement, Scale
from lorafold.adapters.files import AdapterFiles
from lorafold.adapters.packings import FusedPacking
from lorafold.adapters.wrappers import unwrapped
from lorafold.dialects.open_alpha import keep_alpha
from lorafold.errors import InputError, MismatchError, UnsupportedError
from lorafold.methods.keys import group_by_module, require_roles, shape_error
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.pissa import Pissa
from lorafold.placement import IndexMap
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

_ROLES = {"down": r"(?:^|\.)lora_A", "up": r"(?:^|\.)lora_B"}
_INITIAL_ROLES = {"down": r"\.init_lora_A", "up": r"\.init_lora_B"}
_DIFFUSION = re.compile(r"^(diffusion_model|unet)\.|\.alpha$|\.(qkv|proj)_[xy]\.")  # as Mochi has
_OTHER_METHODS = re.compile(r"(^|\.)(disha|gbmm|lora_\w+)(\.|$)")


def stems(files: AdapterFiles) -> list[str]:
    """Returns the names of the modules, or nothing if the file does not have loralib's keys."""
    if any(map(_DIFFUSION.search, files.tensors)):
        return []
    ending = re.compile(r"(^|\.)(lora_[AB]|disha)$")
    return [ending.sub("", unwrapped(key)) for key in files.tensors if ending.search(key)]


@dataclass(frozen=True)
class LoralibTrainer:
    """A trainer that saves loralib's keys, and does not save its alpha with them."""

    name: str
    usual_alpha: str
    orientation: Orientation = Orientation.PLAIN

    def read(self, files: AdapterFiles) -> Adapter:
        """Reads the adapter. The caller places the parts of modules that have several pairs."""
        tensors = {unwrapped(key): tensor for key, tensor in files.tensors.items()}
        groups = group_by_module(tensors, _ROLES)
        if strange := [key for key in groups.others if _OTHER_METHODS.search(key)]:
            raise UnsupportedError(
                f"{files.label} has tensors of a method other than LoRA: {some(strange)}; "
                "merge it with its trainer"
            )
        doubt = (
            f"{files.label} does not hold its alpha ({self.name} usually has {self.usual_alpha})"
        )
        modules = [self._module(stem, own, doubt) for stem, own in groups.modules.items()]
        if files.initial:
            modules = _less_initial(modules, files.initial)
        adapted = {module.parameter for module in modules}
        twins = {f"{stem}.conv.{name}" for stem in groups.modules for name in ("weight", "bias")}
        replacements = [
            Replacement(
                key, tensor, frozen=not adapted.isdisjoint({key, key.replace(".conv.", ".")})
            )
            for key, tensor in groups.others.items()
            if key not in twins or key.replace(".conv.", ".") not in tensors
        ]
        return Adapter(
            dialect=self.name,
            checkpoint=files.checkpoint,
            modules=tuple(modules),
            plan_resized=keep_alpha,
            replacements=tuple(replacements),
        )

    def _module(self, stem: str, tensors: Mapping[str, LazyTensor], doubt: str) -> Module:
        up, down = require_roles(tensors, "up", "down")
        if (len(up.shape), len(down.shape)) != (2, 2) or not up.count or not down.count:
            raise shape_error(up, down)
        rank = up.shape[1]
        count, rest = divmod(down.shape[0], rank)
        if rest:
            raise shape_error(up, down)
        update, weight = Lora(LazyMatrix.of(up), LazyMatrix.of(down)), f"{stem}.weight".lstrip(".")
        module = Module(
            stem,
            weight,
            update,
            Scale(doubt, None, rank),
            tensors=tensors,
            orientation=self.orientation,
        )
        return replace(module, packing=FusedPacking(count)) if count > 1 else module


def part_count(module: Module) -> int:
    """Returns how many parts of a fused weight a module has a pair for."""
    return module.packing.spread()[1]


def in_blocks(module: Module, mask: Sequence[bool], heights: Sequence[int] = ()) -> Module:
    """Returns a fused module with its pairs placed in the blocks of rows that `mask` picks.

    The blocks have the given `heights`, or else are equal.
    """
    count, rows = part_count(module), module.update.shape[0]
    heights = heights or [rows // count] * len(mask)
    if sum(mask) != count or len(mask) != len(heights) or sum(compress(heights, mask)) != rows:
        raise MismatchError(
            f"{module.tensors['up'].origin}: {module.name} adapts {count} parts of {rows} rows in "
            f"all, which the mask {','.join(str(int(m)) for m in mask)} does not give; pass "
            "--fused-parts with a 1 for each adapted part and a 0 for each other"
        )
    runs = [(IndexMap.of(height, 0, sum(heights[:index])),) for index, height in enumerate(heights)]
    shares = tuple(compress(heights, mask))
    return replace(
        module, packing=FusedPacking(count, shares, tuple(compress(runs, mask)), sum(heights))
    )


def _less_initial(modules: list[Module], initial: Checkpoint) -> list[Module]:
    """Takes PiSSA's stored initial factors off each module. That method applies no alpha."""
    tensors = {key.removeprefix("model."): tensor for key, tensor in initial.tensors.items()}
    starts = group_by_module(tensors, _INITIAL_ROLES).modules
    if odd := sorted(starts.keys() ^ {module.name for module in modules}):
        raise InputError(
            f"{initial.label} and the adapter differ in their modules ({some(odd)}); "
            "are they from one training run?"
        )
    result = []
    for module in modules:
        trained = Lora.of(*require_roles(module.tensors, "up", "down"))
        start = Lora.of(*require_roles(starts[module.name], "up", "down"))
        if (start.shape, start.rank) != (trained.shape, trained.rank):
            raise MismatchError(
                f"{initial.label}: {module.name} differs in shape from the adapter; give --initial "
                "the file from the same training run"
            )
        result.append(replace(module, update=Pissa(trained, start), scale=Scale("PiSSA")))
    return result
