"""The record by which an adapter method tells the dialects how it is stored."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from lorafold.methods.transforms import ADDITION, Transform, WeightFunction
from lorafold.methods.updates import NoUpdate, Update
from lorafold.storage.tensors import LazyTensor

_Value = TypeVar("_Value")
ModuleTensors = Mapping[str, LazyTensor]  # the tensors of one module, by their roles
# The fields of the PEFT config, or else any `network_args` that kohya's scripts put in the header.
MethodSettings = Mapping[str, Any]
# The roles that a module of any method may have: its alpha, and DoRA's two spellings.
SHARED_ROLES = ("alpha", "dora_scale", "magnitude")


@dataclass(frozen=True, kw_only=True)
class AdapterMethod:
    """One way of adapting a weight, such as LoRA or LoHa: its keys, and the reader of its tensors.

    `endings` and `peft_endings` map each role to a regex for the ending of its key, after the
    module's name. Roles and endings may be the same as another method's.
    """

    name: str  # as its authors spell it
    read: Callable[[ModuleTensors, MethodSettings], Update | WeightFunction]
    endings: Mapping[str, str] = field(default_factory=dict)  # in kohya's, ComfyUI's and like files
    # Literal endings that other tensors may have too, and so count only beside one of `endings`.
    companion_endings: Mapping[str, str] = field(default_factory=dict)
    # The literal endings under which `convert` copies its tensors to kohya's and ComfyUI's dialect.
    # Give them only if those loaders know the method, and the update is linear in each tensor.
    copied_endings: Mapping[str, str] = field(default_factory=dict)
    peft_type: str | None = None  # as `adapter_config.json` names it, if PEFT's folders are read
    peft_endings: Mapping[str, str] = field(default_factory=dict)
    peft_fields: tuple[str, ...] = ()  # the config's fields that `read` takes into account
    # Further fields that name modules. `read` sees each as a boolean, for its own module.
    peft_module_lists: tuple[str, ...] = ()
    peft_alpha: str | None = None  # the config's field for alpha; with none the scale is 1
    peft_rank: str | None = None  # its field for what alpha is divided by, if not the update's rank
    # Says whether a config is from a release of PEFT that recorded alpha, but trained without it.
    peft_ignored_alpha: Callable[[MethodSettings], bool] | None = None
    # Its `up` and `down` are LoRA's, so that `resize` can put new factors under their keys.
    has_lora_factors: bool = False

    def qualified(self, by_role: Mapping[str, _Value]) -> dict[str, _Value]:
        """Returns a table under the names that this method's roles have in a `Module`.

        Those begin with the method's name, so that no other code takes them for LoRA's.
        """
        return {self._prefix + role: value for role, value in by_role.items()}

    def update_and_transform(
        self, tensors: ModuleTensors, settings: MethodSettings
    ) -> tuple[Update, Transform]:
        """Reads one module's tensors, by qualified role, into the two parts of a `Module`."""
        if prefix := self._prefix:
            shared = {role: tensors[role] for role in SHARED_ROLES if role in tensors}
            own = {r.removeprefix(prefix): t for r, t in tensors.items() if r not in shared}
            tensors = own | {r: t for r, t in shared.items() if r not in own}
        effect = self.read(tensors, settings)
        if isinstance(effect, Update):
            return effect, ADDITION
        outs, ins = effect.shape
        return NoUpdate((outs or 0, ins or 0), effect.rank), effect

    @property
    def _prefix(self) -> str:
        return "" if self.has_lora_factors else f"{self.name} "
