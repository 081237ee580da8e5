"""Chooses ranks and factors by what each direction is worth to a model's answers."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lorafold.adapters.adapter import Module
from lorafold.calibration.adapters.sensitivity import OrderedPair, Sensitivity
from lorafold.deferred import torch
from lorafold.linalg import dense
from lorafold.linalg.factored import Factors
from lorafold.resizing.methods import ResizeMethod
from lorafold.resizing.modules import FullRankModule, ResizeModule, TableModule
from lorafold.resizing.pair_sites import PairKey
from lorafold.resizing.plans import AdapterPlan, KeptRanks
from lorafold.resizing.reducer import RankReducer, ResizedAdapter
from lorafold.resizing.sizing import RankAllocator, RankTarget, Spectra
from lorafold.resizing.stacks import ExpertStackModule

# An update with no thin factors is first reduced to this many times the rank of its plain SVD.
_ROOM = 4
_LEAST_ROOM = 32

# Pairs by their module and their number in it, which counts its experts or fused parts.
Pairs = Mapping[tuple[Module, int], Factors]


@dataclass(frozen=True)
class _GivenFactors(ResizeMethod):
    """The method that hands in pairs that are lowered already, and gives the rest a plain SVD."""

    pairs: Pairs = field(default_factory=dict)

    def lowered(self, resizable: ResizeModule, pair: Factors, index: int, rank: int) -> Factors:
        if given := self.pairs.get((resizable.module, index)):
            return given.truncated(rank)  # the same product, with factors of one size
        return super().lowered(resizable, pair, index, rank)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ProjectedModule(FullRankModule):
    """A full-rank update, split at the columns of its new `up`, so that its error adds up."""

    up: torch.Tensor

    def leading(
        self, weight: torch.Tensor | None, rank: int, seed: int
    ) -> tuple[list[Factors], float]:
        values, basis = self.update.to_dense(self.precision), torch.linalg.qr(self.up).Q
        pair = Factors(basis, basis.T @ values)
        return [pair], dense.squared_norm(values.addmm_(pair.up, pair.down, alpha=-1))


class CalibratedReducer:
    """The maker of results like a plain SVD's, whose plan it is given, but with other factors.

    `sensitivities` has one entry for each pair of the modules that can be calibrated. The caller
    fills them, and then calls `order`.
    """

    def __init__(self, plain: AdapterPlan, engine: RankReducer, seed: int) -> None:
        self._options, self._seed = plain.output_options, seed
        # A journal knows a module's factors only by their rank, so it would give the plain ones.
        self._engine = replace(engine, runner=replace(engine.runner, cluster=None, journal=None))
        self._plain = {each: plan.kept for each, plan in plain.module_plans.items()}
        self._ordered: dict[PairKey, OrderedPair] = {}
        usual = round(statistics.mean(self._plain.values()))
        self.sensitivities = {
            each: [Sensitivity(pair) for pair in self._pairs(each, max(usual, kept))]
            for each, kept in self._plain.items()
            if self._can_calibrate(each)
        }

    def _can_calibrate(self, resizable: ResizeModule) -> bool:
        is_tied = self._options.adapter.training.keeps_ties and resizable.module.is_token_table
        is_large = isinstance(resizable, TableModule | ExpertStackModule)
        return not (is_tied or is_large or resizable.is_convolution)

    def _pairs(self, resizable: ResizeModule, kept: int) -> list[Factors]:
        weight = resizable.base() if resizable.base else None
        return resizable.leading(weight, max(_LEAST_ROOM, _ROOM * kept), self._seed)[0]

    def order(self, answers: int) -> None:
        """Sorts the directions of every pair that has had a bearing on that many answers."""
        self._ordered = {
            (each, index): sensitivity.ordered(answers)
            for each, own in self.sensitivities.items()
            for index, sensitivity in enumerate(own)
            if sensitivity.is_measured
        }

    @property
    def uncalibrated(self) -> list[ResizeModule]:
        """The modules that keep the plain SVD, but for those that are zero and lose nothing."""
        measured = {each for each, _ in self._ordered}
        return [
            each
            for each in self._plain
            if each not in measured
            and (each not in self.sensitivities or _has_update(self.sensitivities[each]))
        ]

    def ranks(self, target: RankTarget) -> KeptRanks:
        """Returns the ranks that meet a target, where a size or a rule goes by their worth."""
        if not (target.needs_spectra and self._ordered):
            return self._plain
        spectra = self._spectra()
        if target.rule:  # it needs a whole spectrum, which a full-rank update does not have here
            thin = {s: values for s, values in spectra.items() if not isinstance(s, FullRankModule)}
            return {**self._plain, **target.by_rule(target.rule, thin)}
        assert target.max_size_bytes
        highest = {s: min(top, len(spectra[s])) for s, top in target.highest(list(spectra)).items()}
        return RankAllocator(self._options, spectra, highest).within_size(target.max_size_bytes)

    def _spectra(self) -> Spectra:
        """Returns the worth of each rank. What was not measured counts as the median pair does."""
        usual = statistics.median(
            (ordered.values.norm() / self.sensitivities[each][index].values.norm()).item()
            for (each, index), ordered in self._ordered.items()
        )
        spectra = {}
        for each in self._plain:
            if each not in self.sensitivities:
                spectra[each] = [usual * value for value in each.spectrum()]
                continue
            values = [
                ordered.values if (ordered := self._ordered.get((each, i))) else usual * own.values
                for i, own in enumerate(self.sensitivities[each])
            ]
            spectra[each] = torch.stack(values).norm(dim=0)[: each.max_rank].tolist()
        return spectra

    def best_pairs(self, kept: KeptRanks) -> dict[PairKey, Factors]:
        """Returns the best factors at those ranks, for each measured pair that has to change."""
        plans, pairs = self._options.plan(kept).module_plans, {}
        for (each, index), (pair, _) in self._ordered.items():
            if (rank := plans[each].kept) < min(each.rank, each.max_rank):
                pairs[each, index] = Factors(pair.up[:, :rank], pair.down[:rank])
        return pairs

    def result(self, kept: KeptRanks, pairs: Mapping[PairKey, Factors]) -> ResizedAdapter:
        """Returns the adapter with those pairs, and with the plain SVD wherever there is none."""
        ranks = {_measurable(each, pairs.get((each, 0))): rank for each, rank in kept.items()}
        given = {(each.module, index): pair for (each, index), pair in pairs.items()}
        method = _GivenFactors(seed=self._seed, pairs=given)
        result = replace(self._engine, resizables=list(ranks)).at(self._options, ranks, method)
        return replace(result, is_calibrated=bool(pairs))


def _has_update(sensitivities: Sequence[Sensitivity]) -> bool:
    return any(own.values.any() for own in sensitivities)


def _measurable(resizable: ResizeModule, pair: Factors | None) -> ResizeModule:
    """Returns the module in a form whose error is right for a pair that is not its SVD."""
    if not pair or not isinstance(resizable, FullRankModule) or resizable.module.dora:
        return resizable
    return _ProjectedModule(**vars(resizable), up=pair.up)
