"""Rules that give a module its rank from its own singular values, which come falling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from lorafold.errors import UsageError
from lorafold.matching.curves import number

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
