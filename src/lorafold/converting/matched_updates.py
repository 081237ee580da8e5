"""Turns the modules and saved tensors of one matched adapter into updates of named weights."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from lorafold.adapters.adapter import Adapter, Module, Orientation
from lorafold.adapters.files import PEFT_PREFIX
from lorafold.adapters.sums import Term
from lorafold.adapters.weight_updates import SourceName, WeightUpdate, common_dtype
from lorafold.architectures.core.components import (
    DENOISER,
    OTHER,
    SECOND_DENOISERS,
    ModulePath,
    is_encoder,
    module_path_of,
    prefix_of,
)
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.layer_kinds import (
    is_bare_parameter,
    is_embedding,
    may_be_embedding,
)
from lorafold.architectures.core.name_tables import flat
from lorafold.architectures.core.qkv_order import unmarked
from lorafold.converting.experts import expert_update
from lorafold.converting.inferred_base import base_required
from lorafold.converting.options import ConvertOptions
from lorafold.errors import UnsupportedError
from lorafold.matching.adapters import MatchedAdapter
from lorafold.matching.names import matrix_shape
from lorafold.matching.replacements import MatchedReplacement
from lorafold.matching.schedules import ScaledMatch, Schedule
from lorafold.merging.applying import repeated_for_tied_names
from lorafold.merging.base_weights import weight_loaders
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import SHARED_ROLES
from lorafold.methods.transforms import EffectOnWeight, Transform, WeightLoader
from lorafold.methods.updates import Update
from lorafold.methods.views import reshaped, transposed
from lorafold.models.model import Model
from lorafold.models.ties import Tie
from lorafold.placement import IndexMap, Placement
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import TensorSpec


def with_strengths(
    matched: MatchedAdapter,
    strength: float,
    schedule: Schedule,
    model: Model,
    detected: DetectedLayout,
) -> list[ScaledMatch]:
    """Returns the adapter's matched modules, each with its strength under the schedule."""
    modules = list(schedule.scaled_matches(matched.matches, strength, model.weights, detected))
    needs_blocks = schedule.varies and not schedule.by_tensor and not detected.is_whole
    if needs_blocks and modules and not any(scaled.block for scaled in modules):
        raise base_required(
            matched.adapter.label,
            "its names do not show its blocks, which a strength by depth or by block needs",
        )
    return modules


def transform_to_apply(module: Module, keeps_dora: bool) -> Transform:
    """Returns the part of a module's transform that has to become an ordinary update."""
    return module.transform_without_dora if keeps_dora else module.transform


@dataclass(frozen=True, kw_only=True)
class UpdateLocator:
    """The step that turns one matched adapter into updates of named weights."""

    matched_adapter: MatchedAdapter
    origin: int
    model: Model
    tie: Tie | None
    detected: DetectedLayout

    def updates(self, strength: float, options: ConvertOptions) -> Iterator[WeightUpdate]:
        """Yields an update for each weight that the adapter's modules or replacements change."""
        matched, model, schedule = (
            self.matched_adapter,
            self.model,
            options.schedule.of(self.adapter),
        )
        loaders = weight_loaders(model, matched, self.tie) if self.has_base else {}
        for scaled in with_strengths(matched, strength, schedule, model, self.detected):
            yield from self._of_module(scaled, loaders.get(scaled.match.module), options.keeps_dora)
        replacements = matched.replacements
        if replacements and self.tie and not options.keeps_ties:
            replacements = repeated_for_tied_names(matched, model, self.tie.members(model))
        yield from (self._of_replacement(own) for own in replacements if not own.replacement.frozen)

    @cached_property
    def _specs(self) -> dict[str, TensorSpec]:
        """The type and shape of every weight that the adapter can reach."""
        tied = dict.fromkeys(self.tie.names, self.tie.embedding) if self.tie else {}
        replaced = {own.target: own.spec for own in self.matched_adapter.replacements}
        return {**tied, **self.model.weights, **replaced}

    @property
    def adapter(self) -> Adapter:
        return self.matched_adapter.adapter

    @property
    def has_base(self) -> bool:
        return self.detected.is_whole

    @cached_property
    def _has_one_peft_prefix(self) -> bool:
        """Whether no key repeats PEFT's prefix, so that a name's own is only a borrowed one."""
        return not any(key.startswith(2 * PEFT_PREFIX) for key in self.adapter.checkpoint.tensors)

    def _of_module(
        self, scaled: ScaledMatch, weight: WeightLoader | None, keeps_dora: bool
    ) -> Iterator[WeightUpdate]:
        module = scaled.match.module
        dtype = common_dtype(
            t.dtype for role, t in module.tensors.items() if role not in SHARED_ROLES
        )
        for update, placements in scaled.match.pieces:
            scale = scaled.scale_value
            if weight:
                update, scale = transform_to_apply(module, keeps_dora).as_update(
                    update, scale, weight
                )
            for placement in placements:
                term = Term(
                    update,
                    scale * scaled.strength,
                    placement.rows,
                    module=None if isinstance(update, EffectOnWeight) else module,
                    origin=self.origin,
                    strength=scaled.strength,
                )
                yield self._placed(module, term, placement, dtype, len(scaled.match.targets) == 1)

    def _of_replacement(self, matched: MatchedReplacement) -> WeightUpdate:
        tensor, spec = matched.replacement.tensor, matched.spec
        if matched.placement and (
            matched.placement.transposed or matched.placement.expert is not None
        ):
            raise UnsupportedError(
                f"{tensor.origin}: the base stores {tensor.name} in another shape; leave out --base"
            )
        term = Term.of(DenseUpdate(LazyMatrix.of(tensor, matrix_shape(spec)[1])))
        term = replace(
            term,
            rows=matched.placement.rows if matched.placement else term.rows,
            origin=self.origin,
        )
        name = (
            matched.replacement.parameter
            if matched in self.matched_adapter.replacements
            else matched.target
        )
        module_path = self._module_path(name, matched.target, not matched.placement)
        is_bare = not matched.replacement.parameter.endswith(("weight", "bias"))
        bare = module_path.module if is_bare and not self.detected.name_table else None
        return WeightUpdate(
            module_path,
            spec.shape,
            (term,),
            tensor.dtype,
            replaces=True,
            parameter=bare,
            sources=(self._source(name),),
            is_of_unknown_role=not self.has_base and not self._is_declared(matched),
        )

    def _is_declared(self, matched: MatchedReplacement) -> bool:
        """Says whether a whole tensor's key shows it to be a new value for a model's parameter."""
        key, parameter = matched.replacement.tensor.name, matched.replacement.parameter
        if key.endswith(".set_weight") or not self.adapter.dialect_of_name:
            return True
        module_path = self.detected.module_paths.get(matched.target) or module_path_of(parameter)
        return key.endswith((".weight", ".bias")) or bool(self.detected.mapping_of(module_path))

    def _source(self, parameter: str) -> SourceName:
        dialect, parameter = self.adapter.dialect, unmarked(parameter)[0]
        is_its_own = (
            not self.adapter.dialect_of_name or self.adapter.dialect_of_name(parameter) == dialect
        )
        return SourceName(dialect if is_its_own else "", parameter)

    def _placed(
        self, module: Module, term: Term, placement: Placement, dtype: DType, is_only: bool
    ) -> WeightUpdate:
        if placement.expert is not None:
            return expert_update(module, term, placement, dtype, self.model)
        spec, update = self._specs[placement.target], term.update
        is_only = is_only and term.update.shape in (placement.shape, placement.shape[::-1])
        is_named_whole = is_only or (module.packing.spread()[1] > 1 and not module.experts)
        module_path = self._module_path(module.parameter, placement.target, is_named_whole)
        shape, table = spec.shape, is_embedding(module_path.module, spec.shape)
        if placement.shape != matrix_shape(spec):
            term = self._viewed(term, reshaped(update, matrix_shape(spec)))
        elif placement.transposed:
            is_declared = module.orientation is Orientation.TRANSPOSED
            is_like_one = (
                may_be_embedding(module_path.module) and module.orientation is Orientation.DOUBTFUL
            )
            if table := table or is_declared or is_like_one:
                term = self._viewed(term, transposed(update))
            else:
                shape = shape[::-1]
        return WeightUpdate(
            module_path,
            shape,
            (term,),
            dtype,
            is_embedding=table,
            is_conv1d=placement.transposed and not table,
            parameter=module_path.module if self._is_bare(module_path, placement, update) else None,
            sources=(self._source(module.parameter),),
        )

    def _is_bare(self, module_path: ModulePath, placement: Placement, update: Update) -> bool:
        """Says whether the target is a parameter of its own, and not a layer's weight or bias."""
        if self.has_base and placement.target.endswith((".weight", ".bias")):
            return False
        return is_bare_parameter(module_path.module) and (
            self.has_base or isinstance(update, DenseUpdate)
        )

    @staticmethod
    def _viewed(term: Term, update: Update) -> Term:
        return replace(term, update=update, rows=(IndexMap.of(update.shape[0]),))

    def _module_path(self, parameter: str, target: str, is_one_to_one: bool) -> ModulePath:
        """Returns the module's name in the family's table, or else its own with the base's dots."""
        ours = module_path_of(parameter)
        theirs = self.detected.module_paths.get(target) or module_path_of(target)
        has_components = self.adapter.has_component_prefixes
        if ours.component == OTHER and has_components:
            return theirs._replace(component=prefix_of(parameter)[:-1])
        # A component's own folder or file does not say which one it is.
        is_named = is_encoder(ours.component) and not theirs.component and has_components
        if is_named or ours.component in SECOND_DENOISERS:
            return theirs._replace(component=ours.component)
        # In a PEFT adapter, `text_encoder` is a module of the model, as in BLIP.
        is_own_module = self.adapter.dialect == "peft" and bool(ours.component)
        if self.detected.name_table or (is_encoder(theirs.component) and not is_own_module):
            return theirs._replace(component=theirs.component or DENOISER)
        names = unmarked(parameter)[0], target
        whole = [re.sub(r"\.(weight|bias)$", "", name) for name in names]
        if parameter.startswith(PEFT_PREFIX) and self._has_one_peft_prefix:
            whole = [name.removeprefix(PEFT_PREFIX) for name in whole]
        if not has_components:
            return ModulePath(DENOISER, whole[not is_one_to_one], ours.is_bias)
        module = whole[1] if flat(whole[1]) == flat(ours.module) else theirs.module
        return ModulePath(ours.component or DENOISER, module, ours.is_bias)
