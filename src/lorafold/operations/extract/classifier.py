"""Decides the form of each difference: low-rank, carried whole, or left out."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.stacked import StackedExperts
from lorafold.adapters.sums import Term
from lorafold.adapters.weight_updates import WeightUpdate, common_dtype
from lorafold.architectures.core.components import (
    DENOISER,
    ENCODERS,
    OTHER,
    ModulePath,
    module_path_of,
)
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.layer_kinds import (
    is_embedding,
    may_be_embedding,
)
from lorafold.architectures.core.text_encoders import BARE_PROJECTION
from lorafold.dialects.peft.memory_names import named
from lorafold.matching.orientation import Orientations
from lorafold.matching.selection import Selection
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import Update
from lorafold.methods.views import transposed
from lorafold.models.declarations import declared_in
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.loading.parameters import ParameterKind
from lorafold.models.ties import head_name
from lorafold.operations.extract.differences import Difference
from lorafold.operations.extract.models import ModelPair
from lorafold.storage.tensors import LazyTensor, same_values

_ROUTER = re.compile(r"(mlp|moe)\.(gate|router)$")  # in transformers, it is no linear layer


class DifferenceClassifier:
    """The sorter of a fine-tune's changed tensors into low-rank, carried whole, and omitted.

    `classify` fills its lists. `target` is the output dialect, which decides what can be carried.
    """

    def __init__(
        self,
        models: ModelPair,
        target: OutputDialect,
        selection: Selection,
        fan_in_fan_out: bool | None,
    ) -> None:
        self.models, self.target, self.selection = models, target, selection
        self.fan_in_fan_out = fan_in_fan_out
        self.changes: list[WeightUpdate] = []  # all that the adapter holds
        self.carried: list[Difference] = []  # what it holds whole
        self.omitted: list[Difference] = []  # what it does not hold
        self.saved_modules: list[str] = []  # for PEFT's `modules_to_save`
        self.overruled: list[str] = []  # layers that --fan-in-fan-out is wrong for
        self.tuned, self._tie, skeleton = models.tuned, models.tie, models.skeleton
        # No diffusion table applies to a model that transformers has described.
        weights, declared = {} if skeleton else self.tuned.weights, declared_in(self.tuned)
        self.detected = DetectedLayout.of(weights, self.tuned.label, declared=declared)
        self._parameters = skeleton.parameters if skeleton else {}
        self._orientations = Orientations(self.tuned, fan_in_fan_out)
        self._shown_orientations = Orientations(self.tuned, None)

    def _selectable_names(self, name: str) -> list[str]:
        """Returns what --only and --skip are matched against: names in memory and on disk."""
        names = (name, *self.models.sources.get(name, ()))
        return [*(n.removesuffix(".weight") for n in names), self._module_path(name).component]

    def classify(self, changed: Sequence[Difference]) -> None:
        """Decides the form of each changed tensor, and adds it to the lists."""
        not_layers = []
        for difference in changed:
            module_path = self._module_path(difference.name)
            is_taken = self.selection.takes(*self._selectable_names(difference.name))
            if not is_taken or module_path.component == OTHER:
                self.omitted.append(difference)
            elif self._is_layer(difference, module_path):
                self.changes.append(self._low_rank(difference, module_path))
            else:
                not_layers.append(difference)
        for difference in not_layers:
            # Dialects that add can also replace a matrix that the base has, but add no tensor.
            is_in_base = not difference.is_new or (difference.base and difference.tuned.shape[1:])
            is_held = self.target.replaces or (self.target.adds and is_in_base)
            (self.carried if is_held else self.omitted).append(difference)
        if self.target.replaces:
            self._save_modules()
            return
        for difference in self.carried:
            change = self._new_value(difference.name)
            added = replace(change, terms=(Term.of(difference),), replaces=False, is_dense=True)
            own = change if difference.is_new else added
            for name in (difference.name, *self._unstored_tied_names(difference.name)):
                self.changes.append(replace(own, module_path=self._module_path(name)))

    def _unstored_tied_names(self, name: str) -> list[str]:
        """Returns the names that are tied to a tensor but not stored, which must change with it."""
        if not (tie := self._tie):
            return []
        tied = [copy for copy, original in tie.biases.items() if original == name]
        tied += tie.names if name == tie.embedding.name else ()
        return [other for other in tied if other not in self.tuned.weights]

    def _save_modules(self) -> None:
        """Adds the carried tensors in PEFT's form, and lists the modules that PEFT saves whole.

        Such a module needs all of its tensors. An adapted layer's bias and a tied table are instead
        changed in place.
        """
        weights, tie = self.tuned.weights, self._tie
        tied = tie.members(self.tuned) if tie else []
        adapted = {change.module_path.module for change in self.changes}
        names = [d.name for d in self.carried if d.name not in tied[1:] or tied[0] not in weights]
        untouched = {d.name: d.base for d in self.omitted if not d.is_new}
        members: dict[str, list[str]] = {}
        for name in weights:
            members.setdefault(name.rpartition(".")[0], []).append(name)
        parents = {module[:end] for module in members for end, c in enumerate(module) if c == "."}
        for name in list(names):
            module, module_path = name.rpartition(".")[0], self._module_path(name)
            is_plain = all(n.endswith((".weight", ".bias")) for n in members[module])
            is_plain = is_plain and f"{module}.weight" in weights
            is_apart = module_path.module not in adapted and not (len(tied) > 1 and name in tied)
            is_apart = is_apart and not self._is_shared(name)
            if is_plain and is_apart and module not in parents and not self.detected.name_table:
                self.saved_modules.append(module_path.module)
                names += members[module]
        self.changes += [
            self._new_value(name, untouched.get(name)) for name in dict.fromkeys(names)
        ]

    def _is_shared(self, name: str) -> bool:
        """Tells whether transformers ties a tensor to an alias, as it does unless their values
        differ.
        """
        aliases = self._parameters[name].aliases if name in self._parameters else ()
        weights = self.tuned.weights
        return any(same_values(weights.get(a, weights[name]), weights[name]) for a in aliases)

    def _module_path(self, name: str) -> ModulePath:
        module_path = self.detected.module_paths.get(name) or module_path_of(name)
        has_components = self.detected.name_table or self.tuned.is_pipeline
        if has_components or (module_path.component in ENCODERS and not self.models.skeleton):
            return module_path._replace(component=module_path.component or DENOISER)
        return ModulePath(DENOISER, re.sub(r"\.(weight|bias)$", "", name), module_path.is_bias)

    def _is_layer(self, difference: Difference, module_path: ModulePath) -> bool:
        """Tells whether a tensor is the weight of a layer that can take LoRA factors."""
        name, shape, module = difference.name, difference.tuned.shape, module_path.module
        if parameter := self._parameters.get(name):
            if not parameter.suits_lora or parameter.kind is ParameterKind.EMBEDDING:
                return False
            if parameter.kind is ParameterKind.STACK:
                return difference.base is not None and difference.base.shape == shape
        if module == BARE_PROJECTION:
            return not difference.is_new
        has_bias = name.removesuffix("weight") + "bias" in self.tuned.weights
        lacks_bias = len(shape) == 2 and may_be_embedding(module) and not has_bias
        is_head = name in (head_name(self.tuned), "lm_head.weight") or (
            LABEL_LAYER.fullmatch(name) and not self.detected.name_table
        )
        may_be_other = is_embedding(module, shape) or lacks_bias or is_head
        is_vector = min(difference.shape) == 1
        holds_vectors = self.target.adds or self.target.replaces
        if difference.is_new or not name.endswith("weight") or (is_vector and holds_vectors):
            return False
        if may_be_other or is_vector or _ROUTER.search(module):
            return len(shape) > 1 and not self.tuned.model_type and self.detected.is_linear(name)
        return True

    def _low_rank(self, difference: Difference, module_path: ModulePath) -> WeightUpdate:
        shape, dtype = difference.tuned.shape, common_dtype([difference.tuned.dtype])
        parameter = self._parameters.get(difference.name)
        update: Update = difference
        is_bare = module_path.module == BARE_PROJECTION  # which OpenCLIP stores as (in, out)
        is_conv1d = len(shape) == 2 and (is_bare or self._is_conv1d(difference.name))
        if is_conv1d:
            update, shape = transposed(difference), shape[::-1]
        elif parameter and parameter.kind is ParameterKind.STACK:
            experts: tuple[Update, ...] = difference.by_expert()
            experts = tuple(map(transposed, experts)) if parameter.is_transposed else experts
            shape = experts[0].shape
            update = StackedExperts(experts, experts[0].shape)
        change = WeightUpdate(
            module_path=module_path,
            shape=shape,
            terms=(Term.of(update),),
            dtype=dtype,
            is_conv1d=is_conv1d,
        )
        return named(change, difference.name, parameter) if parameter else change

    def _is_conv1d(self, name: str) -> bool:
        """Tells whether a weight is stored as (in, out), as transformers' Conv1D stores it.

        PEFT goes by the layer's class, so where that is known it overrules --fan-in-fan-out.
        """
        if parameter := self._parameters.get(name):
            is_conv1d = parameter.kind is ParameterKind.CONV1D
        elif self.models.is_plain:
            is_conv1d = self._shown_orientations.is_transposed(name)
        else:
            return self._orientations.is_transposed(name)
        self.overruled += [] if self.fan_in_fan_out in (None, is_conv1d) else [name]
        return is_conv1d

    def _new_value(self, name: str, tensor: LazyTensor | None = None) -> WeightUpdate:
        """Returns the update that replaces a tensor with `tensor`, or else with the fine-tune's."""
        tensor, module_path = tensor or self.tuned.weights[name], self._module_path(name)
        is_bare = not name.endswith(("weight", "bias", ".scale"))
        is_bare = is_bare or (self.target.replaces and module_path.module == name)
        terms = (Term.of(DenseUpdate(LazyMatrix.of(tensor))),)
        bare = module_path.module if is_bare else None
        return WeightUpdate(
            module_path=module_path,
            shape=tensor.shape,
            terms=terms,
            dtype=tensor.dtype,
            replaces=True,
            parameter=bare,
        )
