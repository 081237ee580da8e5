"""Reduces all modules to the ranks that a sizing asks for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from lorafold.deferred import torch
from lorafold.execution.outputs import Runner
from lorafold.execution.threads import worker_count
from lorafold.operations.resize.drafts import Draft, Form, Kept
from lorafold.operations.resize.methods import Method, Reduction, reduce
from lorafold.operations.resize.sizing import Budgets, Sizing, Spectra, squared_loss
from lorafold.operations.resize.subjects import Subject
from lorafold.storage.hub import Progress

_Result = TypeVar("_Result")
_WORKING_BYTES = 200_000_000  # for all threads together, unless one module alone needs more
_ATTEMPTS = 8


@dataclass(frozen=True)
class Result:
    draft: Draft
    reductions: dict[Subject, Reduction]

    @property
    def squared_norm(self) -> float:
        return math.fsum(reduction.squared_norm for reduction in self.reductions.values())

    @property
    def squared_error(self) -> float:
        return math.fsum(reduction.squared_error for reduction in self.reductions.values())


@dataclass(frozen=True)
class Reducer:
    subjects: Sequence[Subject]
    progress: Progress | None = None
    workers: int | None = None

    def each(self, stage: str, work: Callable[[Subject], _Result]) -> dict[Subject, _Result]:
        largest = max((subject.working_bytes for subject in self.subjects), default=0)
        workers = min(worker_count(self.workers), max(1, _WORKING_BYTES // max(1, largest)))
        runner = Runner(stage, self.progress, self.workers or workers)
        results = runner.map(work, self.subjects, lambda subject: subject.stored_bytes)
        return dict(zip(self.subjects, results, strict=True))

    def spectra(self) -> Spectra:
        return self.each("Analysing", lambda subject: subject.spectrum())

    def at(self, form: Form, kept: Kept, method: Method) -> Result:
        draft = form.draft(kept)
        # Made beforehand: among the large temporaries, they would keep freed memory from reuse.
        specs = (item for slot in draft.slots.values() for item in slot.specs.items())
        homes = {key: torch.empty(spec.shape, dtype=spec.dtype.native) for key, spec in specs}

        def work(subject: Subject) -> Reduction:
            reduction = reduce(subject, draft.slots[subject], method)
            tensors = {
                k: homes[k].copy_(t) if k in homes else t for k, t in reduction.tensors.items()
            }
            return replace(reduction, tensors=tensors)

        return Result(draft, self.each("Reducing", work))

    def sized(self, form: Form, sizing: Sizing, method: Method) -> Result:
        highest = sizing.highest(self.subjects)
        if not sizing.needs_spectra:
            return self.at(form, highest, method)
        spectra = self.spectra()
        if sizing.rule:
            return self.at(form, sizing.by_rule(sizing.rule, spectra), method)
        budgets = Budgets(form, spectra, highest)
        if sizing.max_size_bytes:
            return self.at(form, budgets.within_size(sizing.max_size_bytes), method)

        return self._within_error(
            form, budgets, spectra, highest, (sizing.max_error or 0) ** 2, method
        )

    def _within_error(
        self,
        form: Form,
        budgets: Budgets,
        spectra: Spectra,
        highest: Kept,
        share: float,
        method: Method,
    ) -> Result:
        """The bound is on the stored factors, whose rounding shows only once they are made.

        DoRA's error is not even that of its factors, so there the search goes both ways.
        """
        is_rescaled = any(subject.module.magnitude for subject in self.subjects)
        whole = squared_loss(spectra, {})
        allowed, passed, failed, best = share * whole, 0.0, whole, None
        for attempt in range(_ATTEMPTS):
            result = self.at(form, kept := budgets.within_loss(allowed), method)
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
        return best or self.at(form, highest, method)
