"""Chooses every module's rank."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from lorafold.errors import OutputError, UsageError
from lorafold.linalg.allocation import Market
from lorafold.matching.schedules import number
from lorafold.resizing.modules import Subject
from lorafold.resizing.plans import Form, Kept
from lorafold.wording import parse_count, parse_size, size_text

_SLACK = 1 - 1e-12  # so that a share of exactly 1 is reached in spite of rounding


def _least_reaching(values: Sequence[float], share: float) -> int:
    sums = list(accumulate(values))
    return 1 + sum(total < share * sums[-1] * _SLACK for total in sums)


_COUNTS: dict[str, Callable[[Sequence[float], float], int]] = {
    "sv_fro": lambda values, p: _least_reaching([value**2 for value in values], p**2),
    "sv_cumulative": _least_reaching,
    "sv_ratio": lambda values, p: sum(value > values[0] / p for value in values),
}
NAMES = tuple(_COUNTS)
Rule = Callable[[Sequence[float], int], int]  # also given the smaller side of the weight


@dataclass(frozen=True)
class Least:
    """The least rank that meets a criterion."""

    name: str
    parameter: float

    @staticmethod
    def parse(text: str) -> Least:
        name, _, value = str(text).partition("=")
        try:
            parameter = number(value)
        except ValueError:
            parameter = 0
        if name not in NAMES or not (parameter >= 1 if name == "sv_ratio" else 0 < parameter <= 1):
            raise UsageError(
                "--rule is sv_fro=P or sv_cumulative=P with P above 0 and at most 1, or "
                f"sv_ratio=P with P from 1 up; not {text!r}"
            )
        return Least(name, parameter)

    def __call__(self, values: Sequence[float], side: int) -> int:
        return max(1, _COUNTS[self.name](values, self.parameter))


@dataclass(frozen=True)
class Kohya:
    """kohya's resize_lora.py takes one more than a criterion needs, and may raise a rank."""

    criterion: Least | None

    def __call__(self, values: Sequence[float], side: int) -> int:
        if values[0] <= 1e-6:
            return 1
        return min(side, self.criterion(values, side) + 1) if self.criterion else side


Spectra = Mapping[Subject, Sequence[float]]


@dataclass(frozen=True)
class Sizing:
    rank: int | None = None
    conv_rank: int | None = None
    max_size_bytes: int | None = None
    max_error: float | None = None
    rule: Rule | None = None

    def __post_init__(self) -> None:
        if self.max_error is not None and not 0 <= self.max_error < 1:
            raise UsageError(f"--max-error is a share below 1, such as 0.05, not {self.max_error}")
        if sum(goal is not None for goal in (self.max_size_bytes, self.max_error, self.rule)) > 1:
            raise UsageError("give only one of --max-size, --max-error and --rule")

    @staticmethod
    def parse(
        rank: int | None,
        conv_rank: int | None,
        max_size: int | str | None,
        max_error: float | None,
        rule: str | None,
    ) -> Sizing:
        rank = None if rank is None else parse_count(rank, "--rank")
        conv_rank = None if conv_rank is None else parse_count(conv_rank, "--conv-rank")
        size_bytes = None if max_size is None else parse_size(max_size)
        least = None if rule is None else Least.parse(rule)
        return Sizing(rank, conv_rank, size_bytes, max_error, least)

    @property
    def needs_spectra(self) -> bool:
        return (self.max_size_bytes, self.max_error, self.rule) != (None, None, None)

    def _cap(self, subject: Subject) -> int:
        return (self.conv_rank if subject.is_convolution else None) or self.rank or subject.side

    def highest(self, subjects: Sequence[Subject]) -> dict[Subject, int]:
        return {s: max(1, min(s.rank, s.side, self._cap(s))) for s in subjects}

    def by_rule(self, rule: Rule, spectra: Spectra) -> Kept:
        return {s: min(rule(values, s.side), self._cap(s)) for s, values in spectra.items()}


def squared_loss(spectra: Spectra, kept: Mapping[Subject, int]) -> float:
    """Of exact truncation. A module that `kept` lacks is lost whole."""
    tails = (s.scale * value for s, values in spectra.items() for value in values[kept.get(s, 0) :])
    return math.fsum(value**2 for value in tails)


class Budgets:
    """Ranks from 1 up to `highest`, chosen for the adapter as a whole."""

    def __init__(self, form: Form, spectra: Spectra, highest: Kept) -> None:
        self._form, self._spectra, self._highest = form, spectra, highest
        self._costs = {s: sum(spec.size_bytes for spec in s.specs(1, form.dtype)) for s in spectra}
        gains = [[(s.scale * v) ** 2 for v in spectra[s][1 : highest[s]]] for s in spectra]
        self._market = Market(gains, list(self._costs.values()))
        self._caps = range(1, max(highest.values()) + 1)

    def within_size(self, limit_bytes: int) -> Kept:
        least = self._size(self._capped(1))
        if least > limit_bytes:
            raise OutputError(
                f"{self._form.adapter.label} takes {least:,} bytes even at rank 1, which is above "
                f"--max-size {size_text(limit_bytes)}"
            )
        if self._form.pad:
            fitting = bisect_left(
                self._caps, True, key=lambda cap: self._size(self._capped(cap)) > limit_bytes
            )
            return self._capped(max(1, fitting))
        budget = limit_bytes - least
        while True:  # the header grows a little with the ranks
            counts = self._market.best_within(budget)
            excess = self._size(kept := self._ranks(counts)) - limit_bytes
            if excess <= 0 or budget <= 0:
                return kept if excess <= 0 else self._capped(1)
            spent = sum(n * cost for n, cost in zip(counts, self._costs.values(), strict=True))
            budget = spent - excess

    def within_loss(self, loss: float) -> Kept:
        if self._form.pad:
            failing = bisect_left(
                self._caps, True, key=lambda c: squared_loss(self._spectra, self._capped(c)) <= loss
            )
            return self._capped(failing + 1)
        unavoidable = squared_loss(self._spectra, self._highest)
        return self._ranks(self._market.cheapest_within(max(0.0, loss - unavoidable)))

    def _capped(self, cap: int) -> Kept:
        return {subject: min(cap, rank) for subject, rank in self._highest.items()}

    def _size(self, kept: Kept) -> int:
        return self._form.draft(kept).size_bytes

    def _ranks(self, counts: Sequence[int]) -> Kept:
        """A Tucker module stays whole where that is smaller than its reduced pair."""
        kept = {}
        for (subject, cost), count in zip(self._costs.items(), counts, strict=True):
            whole = self._highest[subject] == subject.module.rank and "mid" in subject.factor_roles
            stays = whole and not self._form.dtype and subject.stored_bytes <= cost * (1 + count)
            kept[subject] = self._highest[subject] if stays else 1 + count
        return kept
