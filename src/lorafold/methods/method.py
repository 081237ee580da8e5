"""The record by which an adapter method tells the dialects how it is stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lorafold.methods.transforms import ADDITION, Transform, WeightFunction
from lorafold.methods.updates import NoUpdate, Update
from lorafold.storage.tensors import LazyTensor

ModuleTensors = Mapping[str, LazyTensor]  # the tensors of one module, by their roles
MethodSettings = Mapping[str, Any]  # the fields of the PEFT config, or none if there is no config
# The roles that a module of any method may have: its alpha, and DoRA's two spellings.
SHARED_ROLES = ("alpha", "dora_scale", "magnitude")


@dataclass(frozen=True, kw_only=True)
class AdapterMethod:
    """One way of adapting a weight, such as LoRA or LoHa: its keys, and the reader of its tensors.

    `endings` and `peft_endings` map each role to a regex for the ending of its key, after the
    module's name. No two methods may use one role's name for different things.
    """

    name: str  # as its authors spell it
    read: Callable[[ModuleTensors, MethodSettings], Update | WeightFunction]
    endings: Mapping[str, str] = field(default_factory=dict)  # in kohya's, ComfyUI's and like files
    # The literal endings under which `convert` copies its tensors to kohya's and ComfyUI's dialect.
    # Give them only if those loaders know the method, and the update is linear in each tensor.
    copied_endings: Mapping[str, str] = field(default_factory=dict)
    peft_type: str | None = None  # as `adapter_config.json` names it, if PEFT's folders are read
    peft_endings: Mapping[str, str] = field(default_factory=dict)
    peft_fields: tuple[str, ...] = ()  # the config's fields that it has heeded, besides LoRA's
    peft_alpha: str = "alpha"  # the config's field for alpha, if the update has a rank

    def update_and_transform(
        self, tensors: ModuleTensors, settings: MethodSettings
    ) -> tuple[Update, Transform]:
        """Reads one module's tensors into the two parts that a `Module` has."""
        effect = self.read(tensors, settings)
        if isinstance(effect, Update):
            return effect, ADDITION
        outs, ins = effect.shape
        return NoUpdate((outs or 0, ins or 0)), effect
