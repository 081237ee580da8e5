"""Decides the form of each difference: low-rank, carried whole, or left out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lorafold.adapters.changes import Change, common_dtype
from lorafold.adapters.matrices import Matrix
from lorafold.adapters.updates.dense import Dense
from lorafold.adapters.updates.sums import Term
from lorafold.adapters.updates.views import transposed
from lorafold.adapters.writing import Target
from lorafold.layouts.diffusion.components import DENOISER, ENCODERS, OTHER, Address, address_of
from lorafold.layouts.diffusion.families import Survey
from lorafold.matching.orientation import Orientations
from lorafold.matching.selection import Selection
from lorafold.operations.extract.differences import Difference
from lorafold.rewriting.locating import is_table
from lorafold.weights.heads import LABEL_LAYER
from lorafold.weights.models import Model
from lorafold.weights.ties import find_tie, head_name

_ROUTER = re.compile(r"(mlp|moe)\.(gate|router)$")  # which transformers has as no linear layer


@dataclass
class Sorting:
    tuned: Model
    target: Target
    selection: Selection
    fan_in_fan_out: bool | None
    changes: list[Change] = field(default_factory=list)
    carried: list[Difference] = field(default_factory=list)
    omitted: list[Difference] = field(default_factory=list)
    saved_modules: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.survey = Survey.of(self.tuned.weights, self.tuned.label)
        self._tie = find_tie(self.tuned, self.tuned.architecture)
        self._orientations = Orientations(self.tuned, self.fan_in_fan_out)

    def sort(self, changed: Sequence[Difference]) -> None:
        wholes = []
        for difference in changed:
            address = self._address(difference.name)
            names = (difference.name.removesuffix(".weight"), address.component)
            if not self.selection.takes(*names) or address.component == OTHER:
                self.omitted.append(difference)
            elif self._is_layer(difference, address):
                self.changes.append(self._low_rank(difference, address))
            else:
                wholes.append(difference)
        for difference in wholes:
            # Dialects that add can also replace a matrix that the base has, but add no tensor.
            is_in_base = not difference.is_new or (difference.base and difference.tuned.shape[1:])
            is_held = self.target.replaces or (self.target.adds and is_in_base)
            (self.carried if is_held else self.omitted).append(difference)
        if self.target.replaces:
            self._save_modules()
            return
        for difference in self.carried:
            change = self._value(difference.name)
            added = replace(change, terms=(Term.of(difference),), replaces=False, is_dense=True)
            own = change if difference.is_new else added
            for name in (difference.name, *self._unstored_twins(difference.name)):
                self.changes.append(replace(own, address=self._address(name)))

    def _unstored_twins(self, name: str) -> list[str]:
        """A tied head is not in the files, but has to change with its table."""
        if not (tie := self._tie):
            return []
        twins = [copy for copy, original in tie.biases.items() if original == name]
        twins += tie.names if name == tie.table.name else ()
        return [twin for twin in twins if twin not in self.tuned.weights]

    def _save_modules(self) -> None:
        """PEFT copies a module whole. A layer's bias and a tied table are changed in place."""
        weights, tie = self.tuned.weights, self._tie
        tied = tie.members(self.tuned) if tie else []
        adapted = {change.address.module for change in self.changes}
        names = [d.name for d in self.carried if d.name not in tied[1:] or tied[0] not in weights]
        members: dict[str, list[str]] = {}
        for name in weights:
            members.setdefault(name.rpartition(".")[0], []).append(name)
        parents = {module[:end] for module in members for end, c in enumerate(module) if c == "."}
        for name in list(names):
            module, address = name.rpartition(".")[0], self._address(name)
            is_plain = all(n.endswith((".weight", ".bias")) for n in members[module])
            is_plain = is_plain and f"{module}.weight" in weights
            is_apart = address.module not in adapted and not (len(tied) > 1 and name in tied)
            if is_plain and is_apart and module not in parents and not self.survey.naming:
                self.saved_modules.append(address.module)
                names += members[module]
        self.changes += map(self._value, dict.fromkeys(names))

    def _address(self, name: str) -> Address:
        address = self.survey.addresses.get(name) or address_of(name)
        has_components = self.survey.naming or self.tuned.is_pipeline
        if has_components or address.component in ENCODERS:
            return address._replace(component=address.component or DENOISER)
        return Address(DENOISER, re.sub(r"\.(weight|bias)$", "", name), address.is_bias)

    def _is_layer(self, difference: Difference, address: Address) -> bool:
        name, shape, module = difference.name, difference.tuned.shape, address.module
        has_bias = name.removesuffix("weight") + "bias" in self.tuned.weights
        may_be_table = len(shape) == 2 and "emb" in module.rpartition(".")[2] and not has_bias
        is_head = name == head_name(self.tuned) or (
            LABEL_LAYER.fullmatch(name) and not self.survey.naming
        )
        return not (
            difference.is_new
            or not name.endswith("weight")
            or min(difference.shape) == 1
            or is_table(module, shape)
            or may_be_table
            or is_head
            or _ROUTER.search(module)
        )

    def _low_rank(self, difference: Difference, address: Address) -> Change:
        shape, dtype = difference.tuned.shape, common_dtype([difference.tuned.dtype])
        if len(shape) == 2 and self._orientations.is_transposed(difference.name):
            terms = (Term.of(transposed(difference)),)
            return Change(address, shape[::-1], terms, dtype, is_conv1d=True)
        return Change(address, shape, (Term.of(difference),), dtype)

    def _value(self, name: str) -> Change:
        tensor, address = self.tuned.weights[name], self._address(name)
        is_bare = not name.endswith(("weight", "bias", ".scale"))
        terms = (Term.of(Dense(Matrix.of(tensor))),)
        bare = address.module if is_bare else None
        return Change(address, tensor.shape, terms, tensor.dtype, replaces=True, parameter=bare)
