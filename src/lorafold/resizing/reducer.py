"""Brings all modules of an adapter to the ranks that a rank, size or error target asks for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lorafold.calibration.network import release_freed_memory
from lorafold.execution.journal import JournalRecord
from lorafold.execution.runner import JournalFormat, Runner
from lorafold.execution.threads import worker_count
from lorafold.resizing.analyses import ModuleAnalysis
from lorafold.resizing.methods import ResizedFactors, ResizeMethod, reduce
from lorafold.resizing.modules import FullRankModule, ResizeModule
from lorafold.resizing.plans import AdapterPlan, KeptRanks, ModulePlan, OutputOptions
from lorafold.resizing.sizing import RankAllocator, RankTarget, Spectra, squared_loss
from lorafold.storage.spill import Spill
from lorafold.storage.tensors import MetaTensor

_WORKING_BYTES = 200_000_000  # for all threads together, unless one module alone needs more
_TRIMMED_BYTES = 2**23  # a dense SVD this large leaves holes in the heap, which add up with depth
_ATTEMPTS = 8


@dataclass(frozen=True)
class ResizedAdapter:
    """An adapter's plan together with the factors that were computed for it."""

    plan: AdapterPlan
    reductions: dict[ResizeModule, ResizedFactors]
    is_calibrated: bool = False  # it is fitted to a model's answers, and not to its weights

    @property
    def squared_norm(self) -> float:
        """The squared norm of all the scaled updates before they were resized."""
        return math.fsum(reduction.squared_norm for reduction in self.reductions.values())

    @property
    def squared_error(self) -> float:
        """The squared distance between the old updates and the new, as stored."""
        return math.fsum(reduction.squared_error for reduction in self.reductions.values())


@dataclass(frozen=True)
class RankReducer:
    """The engine that analyses and resizes a set of modules, on a runner's threads."""

    resizables: Sequence[ResizeModule]
    runner: Runner
    # Each result's factors go to a store like this. With None, only their errors are kept.
    spill: Spill | None = field(default_factory=Spill)
    analyses: Mapping[ResizeModule, ModuleAnalysis] = field(default_factory=dict)

    def spectra(self) -> Spectra:
        """Returns the singular values of every module."""
        return {resizable: own.spectrum for resizable, own in self._analysed({}).items()}

    def _analysed(self, highest: KeptRanks) -> dict[ResizeModule, ModuleAnalysis]:
        """Analyses every module, and keeps what reducing it to at most its `highest` rank needs."""
        spill = Spill(self.spill.output if self.spill else None)
        found = self._runner("Analysing").map(
            _analyse,
            [(resizable, highest.get(resizable)) for resizable in self.resizables],
            lambda job: job[0].stored_bytes,
            journal_format=JournalFormat(
                [f"spectrum {s.module.name}" for s in self.resizables],
                lambda analysis: JournalRecord(list(analysis.spectrum)),
                lambda record: ModuleAnalysis(list(record.value)),
            ),
            keep=lambda analysis: analysis.spilled(spill),
        )
        return dict(zip(self.resizables, found, strict=True))

    def at(
        self, output_options: OutputOptions, kept: KeptRanks, method: ResizeMethod
    ) -> ResizedAdapter:
        """Computes the factors of every module at the given ranks."""
        plan, spill = output_options.plan(kept), self.spill and self.spill.another()

        def keep(reduction: ResizedFactors) -> ResizedFactors:
            tensors = {
                key: spill.put(key, t.load()) if spill else MetaTensor(t.dtype, t.shape, key, "")
                for key, t in reduction.tensors.items()
            }
            return replace(reduction, tensors=tensors)

        jobs = [
            (s, plan.module_plans[s], method, self._analysis(s, plan.module_plans[s]))
            for s in self.resizables
        ]
        keys = [
            f"{s.module.name} {module_plan.kept} {module_plan.rank} {module_plan.gain}"
            for s, module_plan, _, _ in jobs
        ]
        found = self._runner("Reducing").map(
            _reduce,
            jobs,
            lambda job: job[0].stored_bytes,
            journal_format=JournalFormat(keys, _dump, _load),
            keep=keep,
        )
        return ResizedAdapter(plan, dict(zip(self.resizables, found, strict=True)))

    def _analysis(self, resizable: ResizeModule, module_plan: ModulePlan) -> ModuleAnalysis | None:
        """Returns a module's analysis, if that kept enough for the planned rank.

        A module that is tied to another may get a rank above its own highest.
        """
        analysis, columns = (
            self.analyses.get(resizable),
            module_plan.kept * resizable.module.packing.width,
        )
        if not analysis or not analysis.mixes:
            return None
        *_, rank, kept_columns = analysis.mixes.shape
        return analysis if kept_columns >= min(rank, columns) else None

    def _runner(self, stage: str) -> Runner:
        largest = max((resizable.working_bytes for resizable in self.resizables), default=0)
        asked = self.runner.workers
        workers = min(worker_count(asked), max(1, _WORKING_BYTES // max(1, largest)))
        return replace(self.runner, stage=stage, workers=asked or workers)

    def sized(
        self, output_options: OutputOptions, rank_target: RankTarget, method: ResizeMethod
    ) -> ResizedAdapter:
        """Chooses the ranks that meet a target, and computes the factors at those."""
        highest = rank_target.highest(self.resizables)
        if not rank_target.needs_spectra:
            return self.at(output_options, highest, method)
        # A cluster's nodes could not read what this one has kept.
        reducer = replace(self, analyses=self._analysed({} if self.runner.cluster else highest))
        spectra = {resizable: own.spectrum for resizable, own in reducer.analyses.items()}
        if rule := rank_target.rule:
            return reducer.at(output_options, rank_target.by_rule(rule, spectra), method)
        budgets = RankAllocator(output_options, spectra, highest)
        if limit_bytes := rank_target.max_size_bytes:
            return reducer.at(output_options, budgets.within_size(limit_bytes), method)

        return reducer._within_error(
            output_options, budgets, spectra, highest, (rank_target.max_error or 0) ** 2, method
        )

    def _within_error(
        self,
        output_options: OutputOptions,
        budgets: RankAllocator,
        spectra: Spectra,
        highest: KeptRanks,
        share: float,
        method: ResizeMethod,
    ) -> ResizedAdapter:
        """Searches for the smallest result whose squared error is within that `share`.

        The bound is on the stored factors, whose rounding shows only once they are made. DoRA's
        error is not even that of its factors, so there the search goes both ways.
        """
        is_rescaled = any(resizable.module.dora for resizable in self.resizables)
        whole = squared_loss(spectra, {})
        allowed, passed, failed, best = share * whole, 0.0, whole, None
        for attempt in range(_ATTEMPTS):
            result = self.at(output_options, kept := budgets.within_loss(allowed), method)
            excess = result.squared_error - share * result.squared_norm
            if excess <= 0 or kept == highest:
                passed, best = allowed, result
                if not is_rescaled or excess >= 0:
                    break
            else:
                failed = squared_loss(spectra, kept)
            if not is_rescaled:
                allowed = failed - excess * 2**attempt
                continue
            allowed *= share * result.squared_norm / (result.squared_error or math.inf)
            margin = (failed - passed) / 8 if best and failed < whole else 0
            if not passed + margin < allowed < failed - margin:
                allowed = (passed + failed) / 2
        return best or self.at(output_options, highest, method)


def _analyse(job: tuple[ResizeModule, int | None]) -> ModuleAnalysis:
    analysis = ModuleAnalysis.of(*job)
    if isinstance(job[0], FullRankModule) and job[0].working_bytes > _TRIMMED_BYTES:
        release_freed_memory()
    return analysis


def _reduce(
    job: tuple[ResizeModule, ModulePlan, ResizeMethod, ModuleAnalysis | None],
) -> ResizedFactors:
    return reduce(*job)


def _dump(reduction: ResizedFactors) -> JournalRecord:
    values = {key: tensor.load() for key, tensor in reduction.tensors.items()}
    return JournalRecord([reduction.squared_norm, reduction.squared_error], values)


def _load(record: JournalRecord) -> ResizedFactors:
    return ResizedFactors.of(record.tensors, *record.value)
