"""Turns adapters into changes of weights, through the same matching as a merge."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from lorafold.adapters.adapter import Adapter, Module, Orientation
from lorafold.adapters.sums import Term
from lorafold.adapters.weight_updates import SourceName, WeightUpdate, common_dtype, group_by_weight
from lorafold.architectures.core.blocks import block_and_role, stack_of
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
    is_token_embedding,
    may_be_embedding,
)
from lorafold.architectures.core.name_tables import flat
from lorafold.architectures.core.qkv_order import QkvOrders, unmarked
from lorafold.converting.effects import Rescaled, without_initial
from lorafold.converting.inferred_base import base_required, infer_base_shapes
from lorafold.dialects.peft.reading import PREFIX as PEFT_PREFIX
from lorafold.dialects.single_file.binding import with_orders
from lorafold.dialects.single_file.keys import split_prefix
from lorafold.errors import UnsupportedError
from lorafold.matching.adapters import MatchedAdapter, bind_to_base, match_adapters, require_fit
from lorafold.matching.mismatches import require_alike
from lorafold.matching.names import matrix_shape
from lorafold.matching.replacements import MatchedReplacement
from lorafold.matching.schedules import ScaledMatch, Schedule
from lorafold.matching.selection import Selection
from lorafold.merging.applying import with_followers
from lorafold.merging.base_weights import WeightLoader, weight_loaders
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.kinds import BESIDE_ANY_KIND
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import Update
from lorafold.methods.views import reshaped, transposed
from lorafold.models.model import Model
from lorafold.placement import IndexMap, Placement
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import TensorSpec

_DIALECTS_WITH_COMPONENTS = ("kohya", "onetrainer", "lycoris", "diffusers", "comfy")
_SINGLE_FILE = (*_DIALECTS_WITH_COMPONENTS, "xlabs", "plain")


@dataclass(frozen=True)
class ConvertOptions:
    schedule: Schedule
    selection: Selection
    fan_in_fan_out: bool | None
    reduces: bool
    is_one_file: bool
    keeps_dora: bool = False
    keeps_ties: bool = False  # whether the target changes a tied table under all its names


@dataclass(frozen=True)
class LocatedUpdates:
    changes: list[WeightUpdate]
    detected: DetectedLayout
    skipped: list[str]
    warnings: list[str]


def locate_updates(
    weighted: Sequence[tuple[Adapter, float]], base: Model | None, options: ConvertOptions
) -> LocatedUpdates:
    adapters = [adapter for adapter, _ in weighted]
    for adapter in adapters:
        _require_rewritable(adapter, base is not None, options)
    if base:
        if base.is_interleaved and any(adapter.needs_base for adapter in adapters):
            raise base_required(adapters[0].label, f"{base.label} has its rows in another order")
        model, adapters = bind_to_base(replace(base, is_interleaved=False), adapters)
        adapters = [_on_stacked_rows(adapter, model) for adapter in adapters]
    else:
        require_alike(adapters)
        model = infer_base_shapes(adapters, options.reduces)
    declared = options.fan_in_fan_out if base else False
    matched_adapters, tie = match_adapters(model, adapters, options.selection, declared)
    require_fit(matched_adapters, model, allow_unmatched=False)
    detected = DetectedLayout.of(model.weights, model.label, is_whole=bool(base))
    specs: dict[str, TensorSpec] = dict.fromkeys(tie.names, tie.table) if tie else {}
    specs |= model.weights

    changes: list[WeightUpdate] = []
    for origin, (matched_adapter, (_, strength)) in enumerate(
        zip(matched_adapters, weighted, strict=True)
    ):
        loaders = weight_loaders(model, matched_adapter, tie) if base else {}
        own = _UpdateLocator(
            matched_adapter,
            origin,
            specs | {s.target: s.spec for s in matched_adapter.replacements},
            detected,
        )
        scaled_matches = list(
            options.schedule.scaled_matches(
                matched_adapter.matches, strength, model.weights, detected
            )
        )
        needs_blocks = options.schedule.varies and not options.schedule.by_tensor
        if (
            needs_blocks
            and not base
            and scaled_matches
            and not any(scaled.block for scaled in scaled_matches)
        ):
            raise base_required(matched_adapter.adapter.label, "its names do not show its blocks")
        for scaled in scaled_matches:
            changes += own.of_module(scaled, loaders.get(scaled.match.module), options.keeps_dora)
        replacements = matched_adapter.replacements
        if replacements and tie and not options.keeps_ties:
            replacements = with_followers(matched_adapter, model, tie.members(model))
        changes += [
            own.of_replacement(matched)
            for matched in replacements
            if not matched.replacement.frozen
        ]
    skipped = [name for matched_adapter in matched_adapters for name in matched_adapter.skipped]
    warnings = [*options.selection.warnings(), *options.schedule.warnings(adapters)]
    if not base and not detected.is_known and _share_no_stack(changes):
        warnings.append(
            "the adapters share no stack of blocks; are they for one model? --base checks"
        )
    if not base and options.schedule.counts_adapted_blocks(detected):
        warnings.append("with no --base, depth runs over the blocks that the adapters change")
    return LocatedUpdates(group_by_weight(changes), detected, skipped, warnings)


def _on_stacked_rows(adapter: Adapter, model: Model) -> Adapter:
    """Outputs have stacked QKV rows, so the base's order matters only where its values do."""
    orders = [unmarked(module.parameter)[1] for module in adapter.modules]
    if not any(order.base for order in orders):
        return adapter
    if not adapter.needs_base:
        return with_orders(adapter, lambda _, old: QkvOrders(old.adapter))
    if any(order.base > 0 for order in orders):
        raise UnsupportedError(
            f"{adapter.label} depends on the weights of its base, and {model.label} has "
            "interleaved QKV rows; pass a single file or diffusers' folder as --base"
        )
    return adapter  # the order is open, and matching asks for it


def _share_no_stack(changes: Sequence[WeightUpdate]) -> bool:
    stacks: dict[int, set[str]] = {}
    for change in changes:
        block, _ = block_and_role(flat(change.module_path.module))
        stacks.setdefault(change.terms[0].origin, set()).add(stack_of(block))
    return any(first.isdisjoint(second) for first, second in combinations(stacks.values(), 2))


def _require_rewritable(adapter: Adapter, has_base: bool, options: ConvertOptions) -> None:
    adapter.require_usable()
    for module in adapter.modules:
        if module.experts and not has_base:
            raise UnsupportedError(
                f"{adapter.label}: {module.name} adapts stacked experts, which only its own PEFT "
                "config describes; pass a --base that stores them one by one, or merge it instead"
            )
        if not has_base and (module.initial or (module.magnitude and not options.keeps_dora)):
            raise base_required(adapter.label, f"the effect of {module.kind} depends on the base")
    for replacement in adapter.replacements:
        if replacement.rows is not None and options.selection.takes(replacement.parameter):
            raise UnsupportedError(
                f"{adapter.label} trains single tokens of {replacement.parameter}, which only its "
                "own PEFT config describes; merge it instead, or leave that out with --skip"
            )
        may_be_tied = replacement.in_place and is_token_embedding(replacement.parameter)
        if may_be_tied and not has_base and not options.keeps_ties:
            raise base_required(adapter.label, f"a head may be tied to {replacement.parameter}")
        if replacement.frozen and not has_base:
            raise base_required(
                adapter.label, f"{replacement.parameter} may hold the update already"
            )


@dataclass(frozen=True)
class _UpdateLocator:
    matched_adapter: MatchedAdapter
    origin: int
    specs: dict[str, TensorSpec]
    detected: DetectedLayout

    @property
    def has_base(self) -> bool:
        return self.detected.is_whole

    @cached_property
    def _has_one_peft_prefix(self) -> bool:
        """Says whether a name that starts with it has it from a trainer that borrows PEFT's."""
        return not any(
            key.startswith(2 * PEFT_PREFIX)
            for key in self.matched_adapter.adapter.checkpoint.tensors
        )

    def of_module(
        self, scaled: ScaledMatch, weight: WeightLoader | None, keeps_dora: bool
    ) -> Iterator[WeightUpdate]:
        module = scaled.match.module
        dtype = common_dtype(
            t.dtype for role, t in module.tensors.items() if role not in BESIDE_ANY_KIND
        )
        for update, placements in scaled.match.pieces:
            stored: Module | None = module
            scale = scaled.scale_value
            if weight and module.initial:
                update = without_initial(module, scale, weight)
            if weight and module.magnitude and not keeps_dora:
                update, scale, stored = Rescaled(module, update, scale, weight), 1.0, None
            for placement in placements:
                term = Term(
                    update,
                    scale * scaled.strength,
                    placement.rows,
                    stored,
                    self.origin,
                    scaled.strength,
                )
                yield self._placed(module, term, placement, dtype, len(scaled.match.targets) == 1)

    def of_replacement(self, matched: MatchedReplacement) -> WeightUpdate:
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
        module_path = self._address(name, matched.target, not matched.placement)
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
        if key.endswith(".set_weight") or self.matched_adapter.adapter.dialect not in _SINGLE_FILE:
            return True
        module_path = self.detected.module_paths.get(matched.target) or module_path_of(parameter)
        return key.endswith((".weight", ".bias")) or bool(self.detected.mapping_of(module_path))

    def _source(self, parameter: str) -> SourceName:
        dialect, parameter = self.matched_adapter.adapter.dialect, unmarked(parameter)[0]
        is_its_own = dialect not in _SINGLE_FILE or split_prefix(parameter)[0] == dialect
        return SourceName(dialect if is_its_own else "", parameter)

    def _placed(
        self, module: Module, term: Term, placement: Placement, dtype: DType, is_only: bool
    ) -> WeightUpdate:
        spec, update = self.specs[placement.target], term.update
        is_only = is_only and term.update.shape in (placement.shape, placement.shape[::-1])
        is_named_whole = is_only or (module.packing.spread()[1] > 1 and not module.experts)
        module_path = self._address(module.parameter, placement.target, is_named_whole)
        shape, table = spec.shape, is_embedding(module_path.module, spec.shape)
        if placement.expert is not None:
            raise UnsupportedError(
                f"{module.origin}: the base stacks the experts of {module.name}; "
                + ("merge or resize it instead" if module.experts else "leave out --base")
            )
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

    def _address(self, parameter: str, target: str, is_one_to_one: bool) -> ModulePath:
        """A table's names where there is one, and else the adapter's own, with the base's dots."""
        ours = module_path_of(parameter)
        theirs = self.detected.module_paths.get(target) or module_path_of(target)
        has_components = self.matched_adapter.adapter.dialect in _DIALECTS_WITH_COMPONENTS
        if ours.component == OTHER and has_components:
            return theirs._replace(component=prefix_of(parameter)[:-1])
        # A component's own folder or file does not say which one it is.
        is_named = is_encoder(ours.component) and not theirs.component and has_components
        if is_named or ours.component in SECOND_DENOISERS:
            return theirs._replace(component=ours.component)
        # In a PEFT adapter, `text_encoder` is a module of the model, as in BLIP.
        is_own_module = self.matched_adapter.adapter.dialect == "peft" and bool(ours.component)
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
