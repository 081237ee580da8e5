"""Reduces all modules to the ranks that a sizing asks for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorafold.deferred import torch
from lorafold.execution.journal import Record
from lorafold.execution.runner import Memo, Runner
from lorafold.execution.threads import worker_count
from lorafold.resizing.methods import Method, Reduction, reduce
from lorafold.resizing.modules import Subject
from lorafold.resizing.plans import Draft, Form, Kept, Slot
from lorafold.resizing.sizing import Budgets, Sizing, Spectra, squared_loss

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
    runner: Runner

    def spectra(self) -> Spectra:
        memo = Memo([f"spectrum {s.module.name}" for s in self.subjects], Record, _value)
        found = self._runner("Analysing").map(_spectrum, self.subjects, _size, memo=memo)
        return dict(zip(self.subjects, found, strict=True))

    def at(self, form: Form, kept: Kept, method: Method) -> Result:
        draft = form.draft(kept)
        # Made beforehand: among the large temporaries, they would keep freed memory from reuse.
        specs = (item for slot in draft.slots.values() for item in slot.specs.items())
        homes = {key: torch.empty(spec.shape, dtype=spec.dtype.native) for key, spec in specs}

        def keep(reduction: Reduction) -> Reduction:
            tensors = {
                k: homes[k].copy_(t) if k in homes else t for k, t in reduction.tensors.items()
            }
            return replace(reduction, tensors=tensors)

        jobs = [(subject, draft.slots[subject], method) for subject in self.subjects]
        keys = [f"{s.module.name} {slot.kept} {slot.rank} {slot.gain}" for s, slot, _ in jobs]
        found = self._runner("Reducing").map(
            _reduce, jobs, lambda job: _size(job[0]), memo=Memo(keys, _dump, _load), keep=keep
        )
        return Result(draft, dict(zip(self.subjects, found, strict=True)))

    def _runner(self, stage: str) -> Runner:
        largest = max((subject.working_bytes for subject in self.subjects), default=0)
        asked = self.runner.workers
        workers = min(worker_count(asked), max(1, _WORKING_BYTES // max(1, largest)))
        return replace(self.runner, stage=stage, workers=asked or workers)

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


def _size(subject: Subject) -> int:
    return subject.stored_bytes


def _spectrum(subject: Subject) -> list[float]:
    return subject.spectrum()


def _reduce(job: tuple[Subject, Slot, Method]) -> Reduction:
    return reduce(*job)


def _value(record: Record) -> list[float]:
    return list(record.value)


def _dump(reduction: Reduction) -> Record:
    return Record([reduction.squared_norm, reduction.squared_error], reduction.tensors)


def _load(record: Record) -> Reduction:
    return Reduction(dict(record.tensors), *record.value)
