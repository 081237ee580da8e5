"""Chooses every module's rank: by a cap, by a rule on its singular values, or within a budget."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate

from lorafold.adapters.curves import parse_number
from lorafold.deferred import numpy
from lorafold.errors import UsageError
from lorafold.linalg.allocation import Knapsack
from lorafold.resizing.modules import ResizeModule
from lorafold.resizing.plans import KeptRanks, OutputOptions
from lorafold.wording import parse_count, parse_size

_SLACK = 1 - 1e-12  # so that a share of exactly 1 is reached in spite of rounding


def _least_reaching(values: Sequence[float], share: float) -> int:
    sums = list(accumulate(values))
    return 1 + sum(total < share * sums[-1] * _SLACK for total in sums)


_COUNTS: dict[str, Callable[[Sequence[float], float], int]] = {
    "sv_fro": lambda values, p: _least_reaching([value**2 for value in values], p**2),
    "sv_cumulative": _least_reaching,
    "sv_ratio": lambda values, p: sum(value > values[0] / p for value in values),
}
RULE_NAMES = tuple(_COUNTS)
Rule = Callable[[Sequence[float], int], int]  # also given the smaller side of the weight


@dataclass(frozen=True)
class RankRule:
    """A `--rule`, which gives a module the least rank whose singular values meet a criterion."""

    name: str
    parameter: float

    @staticmethod
    def parse(text: str) -> RankRule:
        """Reads a rule such as `sv_fro=0.9`."""
        name, _, value = str(text).partition("=")
        try:
            parameter = parse_number(value)
        except ValueError:
            parameter = 0
        if name not in RULE_NAMES or not (
            parameter >= 1 if name == "sv_ratio" else 0 < parameter <= 1
        ):
            raise UsageError(
                "--rule is sv_fro=P or sv_cumulative=P with P above 0 and at most 1, or "
                f"sv_ratio=P with P from 1 up; not {text!r}"
            )
        return RankRule(name, parameter)

    def __call__(self, values: Sequence[float], max_rank: int) -> int:
        return max(1, _COUNTS[self.name](values, self.parameter))


@dataclass(frozen=True)
class KohyaRankRule:
    """The rule of kohya's resize_lora.py, which takes one rank more than a criterion needs.

    With no criterion it gives the highest rank, so it may raise one.
    """

    criterion: RankRule | None

    def __call__(self, values: Sequence[float], max_rank: int) -> int:
        if values[0] <= 1e-6:
            return 1
        return min(max_rank, self.criterion(values, max_rank) + 1) if self.criterion else max_rank


Spectra = Mapping[ResizeModule, Sequence[float]]


@dataclass(frozen=True)
class RankTarget:
    """How small the user wants an adapter: a cap on ranks, and at most one size, error or rule."""

    rank: int | None = None
    _: KW_ONLY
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
    ) -> RankTarget:
        """Checks the values of the size options, and returns their target."""
        rank = None if rank is None else parse_count(rank, "--rank")
        conv_rank = None if conv_rank is None else parse_count(conv_rank, "--conv-rank")
        size_bytes = None if max_size is None else parse_size(max_size)
        least = None if rule is None else RankRule.parse(rule)
        return RankTarget(
            rank, conv_rank=conv_rank, max_size_bytes=size_bytes, max_error=max_error, rule=least
        )

    @property
    def needs_spectra(self) -> bool:
        """Whether the ranks depend on the modules' singular values."""
        return (self.max_size_bytes, self.max_error, self.rule) != (None, None, None)

    def _cap(self, resizable: ResizeModule) -> int:
        return (
            (self.conv_rank if resizable.is_convolution else None)
            or self.rank
            or resizable.max_rank
        )

    def highest(self, resizables: Sequence[ResizeModule]) -> dict[ResizeModule, int]:
        """Returns the highest rank that each module may have under the caps."""
        return {s: max(1, min(s.rank, s.max_rank, self._cap(s))) for s in resizables}

    def by_rule(self, rule: Rule, spectra: Spectra) -> KeptRanks:
        """Returns the rank that a rule gives each module, within the caps."""
        return {s: min(rule(values, s.max_rank), self._cap(s)) for s, values in spectra.items()}


def squared_loss(spectra: Spectra, kept: Mapping[ResizeModule, int]) -> float:
    """Returns the squared error of cutting each module to its `kept` rank, before rounding.

    A module that `kept` lacks is lost whole.
    """
    tails = (s.scale * value for s, values in spectra.items() for value in values[kept.get(s, 0) :])
    return math.fsum(value**2 for value in tails)


class RankAllocator:
    """The chooser of ranks under one budget for the whole adapter, in bytes or in error.

    Each module gets a rank from 1 up to its `highest`.
    """

    def __init__(self, output_options: OutputOptions, spectra: Spectra, highest: KeptRanks) -> None:
        self._output_options, self._spectra, self._highest = output_options, spectra, highest
        self._costs = {
            s: sum(spec.size_bytes for spec in s.specs(1, output_options.dtype)) for s in spectra
        }
        gains = [(s.scale * numpy.array(spectra[s][1 : highest[s]])) ** 2 for s in spectra]
        self._knapsack = Knapsack(gains, list(self._costs.values()))
        self._caps = range(1, max(highest.values()) + 1)

    def within_size(self, limit_bytes: int) -> KeptRanks:
        """Returns the ranks with the least error whose file has at most that size.

        The caller has checked that the file fits with every rank at 1.
        """
        least = self._size(self._capped(1))
        if self._output_options.pad:
            fitting = bisect_left(
                self._caps, True, key=lambda cap: self._size(self._capped(cap)) > limit_bytes
            )
            return self._capped(max(1, fitting))
        budget = limit_bytes - least
        while True:  # the header grows a little with the ranks
            counts = self._knapsack.best_within(budget)
            excess = self._size(kept := self._ranks(counts)) - limit_bytes
            if excess <= 0 or budget <= 0:
                return kept if excess <= 0 else self._capped(1)
            spent = sum(n * cost for n, cost in zip(counts, self._costs.values(), strict=True))
            budget = spent - excess

    def within_loss(self, loss: float) -> KeptRanks:
        """Returns the ranks with the fewest bytes whose squared error is at most `loss`."""
        if self._output_options.pad:
            failing = bisect_left(
                self._caps, True, key=lambda c: squared_loss(self._spectra, self._capped(c)) <= loss
            )
            return self._capped(failing + 1)
        unavoidable = squared_loss(self._spectra, self._highest)
        return self._ranks(self._knapsack.cheapest_within(max(0.0, loss - unavoidable)))

    def _capped(self, cap: int) -> KeptRanks:
        return {resizable: min(cap, rank) for resizable, rank in self._highest.items()}

    def _size(self, kept: KeptRanks) -> int:
        return self._output_options.plan(kept).size_bytes

    def _ranks(self, counts: Sequence[int]) -> KeptRanks:
        """Turns the units bought into ranks. A Tucker module stays whole if that is smaller."""
        kept = {}
        for (resizable, cost), count in zip(self._costs.items(), counts, strict=True):
            whole = (
                self._highest[resizable] == resizable.module.rank
                and "mid" in resizable.factor_roles
            )
            stays = (
                whole
                and not self._output_options.dtype
                and resizable.stored_bytes <= cost * (1 + count)
            )
            kept[resizable] = self._highest[resizable] if stays else 1 + count
        return kept
