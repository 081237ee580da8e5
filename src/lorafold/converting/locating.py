"""Turns adapters into changes of weights, through the same matching as a merge."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

from lorafold.adapters.adapter import Adapter, Module, Orientation
from lorafold.adapters.sums import Term
from lorafold.adapters.weight_updates import Change, Source, common_dtype, gathered
from lorafold.architectures.core.blocks import block_and_role, stack_of
from lorafold.architectures.core.components import (
    DENOISER,
    OTHER,
    SECOND_DENOISERS,
    Address,
    address_of,
    is_encoder,
    prefix_of,
)
from lorafold.architectures.core.detection import Survey
from lorafold.architectures.core.name_tables import flat
from lorafold.architectures.core.qkv_order import Orders, unmarked
from lorafold.converting.effects import Rescaled, without_initial
from lorafold.converting.inferred_base import base_required, stand_in
from lorafold.dialects.peft.reading import PREFIX as PEFT_PREFIX
from lorafold.dialects.single_file.binding import with_orders
from lorafold.dialects.single_file.keys import split_prefix
from lorafold.errors import UnsupportedError
from lorafold.matching.adapters import Matching, bound, match_adapters, require_fit
from lorafold.matching.mismatches import require_alike
from lorafold.matching.names import matrix_shape
from lorafold.matching.replacements import Swap
from lorafold.matching.schedules import Dose, Schedule
from lorafold.matching.selection import Selection
from lorafold.merging.applying import with_followers
from lorafold.merging.base_weights import WeightLoader, weight_loaders
from lorafold.methods.dense import Dense
from lorafold.methods.kinds import BESIDE_ANY_KIND
from lorafold.methods.matrices import Matrix
from lorafold.methods.updates import Update
from lorafold.methods.views import reshaped, transposed
from lorafold.models.model import Model
from lorafold.models.ties import TABLE
from lorafold.placement import Placement, Run
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import Spec

_DIALECTS_WITH_COMPONENTS = ("kohya", "onetrainer", "lycoris", "diffusers", "comfy")
_SINGLE_FILE = (*_DIALECTS_WITH_COMPONENTS, "xlabs", "plain")
_TABLE = re.compile(
    r"(^|[._])(embed_(tokens|positions|in)|shared|wte|wpe|emb|relative_attention_bias"
    r"|(word|token|tok|position|token_type)_embeddings?)$"
)
# Parameters, and not layers.
_BARE = re.compile(r"(scale_shift_table\w*|(?<!adaln_)modulation|pos_embed|_pad_token)$")


@dataclass(frozen=True)
class Choices:
    schedule: Schedule
    selection: Selection
    fan_in_fan_out: bool | None
    reduces: bool
    is_one_file: bool
    keeps_dora: bool = False
    keeps_ties: bool = False  # whether the target changes a tied table under all its names


@dataclass(frozen=True)
class Located:
    changes: list[Change]
    survey: Survey
    skipped: list[str]
    warnings: list[str]


def is_table(module: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and bool(_TABLE.search(module))


def locate_changes(
    weighted: Sequence[tuple[Adapter, float]], base: Model | None, choices: Choices
) -> Located:
    adapters = [adapter for adapter, _ in weighted]
    for adapter in adapters:
        _require_rewritable(adapter, base is not None, choices)
    if base:
        if base.is_interleaved and any(adapter.needs_base for adapter in adapters):
            raise base_required(adapters[0].label, f"{base.label} has its rows in another order")
        model, adapters = bound(replace(base, is_interleaved=False), adapters)
        adapters = [_on_stacked_rows(adapter, model) for adapter in adapters]
    else:
        require_alike(adapters)
        model = stand_in(adapters, choices.reduces)
    declared = choices.fan_in_fan_out if base else False
    matchings, tie = match_adapters(model, adapters, choices.selection, declared)
    require_fit(matchings, model, allow_unmatched=False)
    survey = Survey.of(model.weights, model.label, is_whole=bool(base))
    specs: dict[str, Spec] = dict.fromkeys(tie.names, tie.table) if tie else {}
    specs |= model.weights

    changes: list[Change] = []
    for origin, (matching, (_, strength)) in enumerate(zip(matchings, weighted, strict=True)):
        loaders = weight_loaders(model, matching, tie) if base else {}
        own = _Changes(matching, origin, specs | {s.target: s.spec for s in matching.swaps}, survey)
        doses = list(choices.schedule.doses(matching.matches, strength, model.weights, survey))
        needs_blocks = choices.schedule.varies and not choices.schedule.by_tensor
        if needs_blocks and not base and doses and not any(dose.block for dose in doses):
            raise base_required(matching.adapter.label, "its names do not show its blocks")
        for dose in doses:
            changes += own.of_dose(dose, loaders.get(dose.match.module), choices.keeps_dora)
        swaps = matching.swaps
        if swaps and tie and not choices.keeps_ties:
            swaps = with_followers(matching, model, tie.members(model))
        changes += [own.of_swap(swap) for swap in swaps if not swap.replacement.frozen]
    skipped = [name for matching in matchings for name in matching.skipped]
    warnings = [*choices.selection.warnings(), *choices.schedule.warnings(adapters)]
    if not base and not survey.is_known and _share_no_stack(changes):
        warnings.append(
            "the adapters share no stack of blocks; are they for one model? --base checks"
        )
    if not base and choices.schedule.counts_adapted_blocks(survey):
        warnings.append("with no --base, depth runs over the blocks that the adapters change")
    return Located(gathered(changes), survey, skipped, warnings)


def _on_stacked_rows(adapter: Adapter, model: Model) -> Adapter:
    """Outputs have stacked QKV rows, so the base's order matters only where its values do."""
    orders = [unmarked(module.parameter)[1] for module in adapter.modules]
    if not any(order.base for order in orders):
        return adapter
    if not adapter.needs_base:
        return with_orders(adapter, lambda _, old: Orders(old.adapter))
    if any(order.base > 0 for order in orders):
        raise UnsupportedError(
            f"{adapter.label} depends on the weights of its base, and {model.label} has "
            "interleaved QKV rows; pass a single file or diffusers' folder as --base"
        )
    return adapter  # the order is open, and matching asks for it


def _share_no_stack(changes: Sequence[Change]) -> bool:
    stacks: dict[int, set[str]] = {}
    for change in changes:
        block, _ = block_and_role(flat(change.address.module))
        stacks.setdefault(change.terms[0].origin, set()).add(stack_of(block))
    return any(first.isdisjoint(second) for first, second in combinations(stacks.values(), 2))


def _require_rewritable(adapter: Adapter, has_base: bool, choices: Choices) -> None:
    adapter.require_usable()
    for module in adapter.modules:
        if module.experts and not has_base:
            raise UnsupportedError(
                f"{adapter.label}: {module.name} adapts stacked experts, which only its own PEFT "
                "config describes; pass a --base that stores them one by one, or merge it instead"
            )
        if not has_base and (module.initial or (module.magnitude and not choices.keeps_dora)):
            raise base_required(adapter.label, f"the effect of {module.kind} depends on the base")
    for replacement in adapter.replacements:
        if replacement.rows is not None and choices.selection.takes(replacement.parameter):
            raise UnsupportedError(
                f"{adapter.label} trains single tokens of {replacement.parameter}, which only its "
                "own PEFT config describes; merge it instead, or leave that out with --skip"
            )
        may_be_tied = replacement.in_place and TABLE.search(replacement.parameter)
        if may_be_tied and not has_base and not choices.keeps_ties:
            raise base_required(adapter.label, f"a head may be tied to {replacement.parameter}")
        if replacement.frozen and not has_base:
            raise base_required(
                adapter.label, f"{replacement.parameter} may hold the update already"
            )


@dataclass(frozen=True)
class _Changes:
    matching: Matching
    origin: int
    specs: dict[str, Spec]
    survey: Survey

    @property
    def has_base(self) -> bool:
        return self.survey.is_whole

    @cached_property
    def _has_one_peft_prefix(self) -> bool:
        """Says whether a name that starts with it has it from a trainer that borrows PEFT's."""
        return not any(
            key.startswith(2 * PEFT_PREFIX) for key in self.matching.adapter.checkpoint.tensors
        )

    def of_dose(
        self, dose: Dose, weight: WeightLoader | None, keeps_dora: bool
    ) -> Iterator[Change]:
        module = dose.match.module
        dtype = common_dtype(
            t.dtype for role, t in module.tensors.items() if role not in BESIDE_ANY_KIND
        )
        for update, placements in dose.match.pieces:
            stored: Module | None = module
            scale = dose.scale_value
            if weight and module.initial:
                update = without_initial(module, scale, weight)
            if weight and module.magnitude and not keeps_dora:
                update, scale, stored = Rescaled(module, update, scale, weight), 1.0, None
            for placement in placements:
                term = Term(
                    update,
                    scale * dose.strength,
                    placement.rows,
                    stored,
                    self.origin,
                    dose.strength,
                )
                yield self._placed(module, term, placement, dtype, len(dose.match.targets) == 1)

    def of_swap(self, swap: Swap) -> Change:
        tensor, spec = swap.replacement.tensor, swap.spec
        if swap.placement and (swap.placement.transposed or swap.placement.expert is not None):
            raise UnsupportedError(
                f"{tensor.origin}: the base stores {tensor.name} in another shape; leave out --base"
            )
        term = Term.of(Dense(Matrix.of(tensor, matrix_shape(spec)[1])))
        term = replace(
            term, rows=swap.placement.rows if swap.placement else term.rows, origin=self.origin
        )
        name = swap.replacement.parameter if swap in self.matching.swaps else swap.target
        address = self._address(name, swap.target, not swap.placement)
        is_bare = not swap.replacement.parameter.endswith(("weight", "bias"))
        bare = address.module if is_bare and not self.survey.naming else None
        return Change(
            address,
            spec.shape,
            (term,),
            tensor.dtype,
            replaces=True,
            parameter=bare,
            sources=(self._source(name),),
            is_of_unknown_role=not self.has_base and not self._is_declared(swap),
        )

    def _is_declared(self, swap: Swap) -> bool:
        """Says whether a whole tensor's key shows it to be a new value for a model's parameter."""
        key, parameter = swap.replacement.tensor.name, swap.replacement.parameter
        if key.endswith(".set_weight") or self.matching.adapter.dialect not in _SINGLE_FILE:
            return True
        address = self.survey.addresses.get(swap.target) or address_of(parameter)
        return key.endswith((".weight", ".bias")) or bool(self.survey.link_of(address))

    def _source(self, parameter: str) -> Source:
        dialect, parameter = self.matching.adapter.dialect, unmarked(parameter)[0]
        is_its_own = dialect not in _SINGLE_FILE or split_prefix(parameter)[0] == dialect
        return Source(dialect if is_its_own else "", parameter)

    def _placed(
        self, module: Module, term: Term, placement: Placement, dtype: DType, is_only: bool
    ) -> Change:
        spec, update = self.specs[placement.target], term.update
        is_only = is_only and term.update.shape in (placement.shape, placement.shape[::-1])
        is_named_whole = is_only or (module.packing.spread()[1] > 1 and not module.experts)
        address = self._address(module.parameter, placement.target, is_named_whole)
        shape, table = spec.shape, is_table(address.module, spec.shape)
        if placement.expert is not None:
            raise UnsupportedError(
                f"{module.origin}: the base stacks the experts of {module.name}; "
                + ("merge or resize it instead" if module.experts else "leave out --base")
            )
        if placement.shape != matrix_shape(spec):
            term = self._viewed(term, reshaped(update, matrix_shape(spec)))
        elif placement.transposed:
            is_embedding = module.orientation is Orientation.TRANSPOSED
            is_like_one = (
                "emb" in address.module.rpartition(".")[2]
                and module.orientation is Orientation.DOUBTFUL
            )
            if table := table or is_embedding or is_like_one:
                term = self._viewed(term, transposed(update))
            else:
                shape = shape[::-1]
        return Change(
            address,
            shape,
            (term,),
            dtype,
            is_table=table,
            is_conv1d=placement.transposed and not table,
            parameter=address.module if self._is_bare(address, placement, update) else None,
            sources=(self._source(module.parameter),),
        )

    def _is_bare(self, address: Address, placement: Placement, update: Update) -> bool:
        """Says whether the target is a parameter of its own, and not a layer's weight or bias."""
        if self.has_base and placement.target.endswith((".weight", ".bias")):
            return False
        return bool(_BARE.search(address.module)) and (self.has_base or isinstance(update, Dense))

    @staticmethod
    def _viewed(term: Term, update: Update) -> Term:
        return replace(term, update=update, rows=(Run.of(update.shape[0]),))

    def _address(self, parameter: str, target: str, is_one_to_one: bool) -> Address:
        """A table's names where there is one, and else the adapter's own, with the base's dots."""
        ours = address_of(parameter)
        theirs = self.survey.addresses.get(target) or address_of(target)
        has_components = self.matching.adapter.dialect in _DIALECTS_WITH_COMPONENTS
        if ours.component == OTHER and has_components:
            return theirs._replace(component=prefix_of(parameter)[:-1])
        # A component's own folder or file does not say which one it is.
        is_named = is_encoder(ours.component) and not theirs.component and has_components
        if is_named or ours.component in SECOND_DENOISERS:
            return theirs._replace(component=ours.component)
        # In a PEFT adapter, `text_encoder` is a module of the model, as in BLIP.
        is_own_module = self.matching.adapter.dialect == "peft" and bool(ours.component)
        if self.survey.naming or (is_encoder(theirs.component) and not is_own_module):
            return theirs._replace(component=theirs.component or DENOISER)
        names = unmarked(parameter)[0], target
        whole = [re.sub(r"\.(weight|bias)$", "", name) for name in names]
        if parameter.startswith(PEFT_PREFIX) and self._has_one_peft_prefix:
            whole = [name.removeprefix(PEFT_PREFIX) for name in whole]
        if not has_components:
            return Address(DENOISER, whole[not is_one_to_one], ours.is_bias)
        module = whole[1] if flat(whole[1]) == flat(ours.module) else theirs.module
        return Address(ours.component or DENOISER, module, ours.is_bias)
