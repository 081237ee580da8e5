"""Reads numbers that a user gives, and curves of them over a model's depth."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from lorafold.errors import UsageError
from lorafold.limits import LARGEST_NUMBER


@dataclass(frozen=True)
class Curve:
    """A value that varies with depth, along straight lines between some points."""

    points: tuple[tuple[float, float], ...]  # (depth, value), by rising depth

    @staticmethod
    def parse(curve: float | str, option: str) -> Curve:
        """Reads a curve, which `option` names in errors.

        `0.8` is constant, `1..0.5` is linear, and `0:1,0.5:2,1:0` lists points in any order.
        """
        text = str(curve)
        try:
            if ":" in text:
                pairs = [point.split(":") for point in text.split(",")]
                points = sorted(
                    (parse_number(depth), parse_number(value)) for depth, value in pairs
                )
            elif ".." in text and "..." not in text:
                first, last = text.split("..")
                points = [(0.0, parse_number(first)), (1.0, parse_number(last))]
            else:
                points = [(0.0, parse_number(text))]
        except ValueError:
            raise UsageError(
                f"{option} {text!r} is not a curve; write a number (0.8), a line from the first "
                "block to the last (1..0.5), or depth:value points (0:1,0.5:2,1:0)"
            ) from None
        depths = [depth for depth, _ in points]
        if repeated := [depth for depth, after in pairwise(depths) if depth == after]:
            raise UsageError(
                f"{option} {text!r} gives the depth {repeated[0]:g} twice; keep one of those points"
            )
        if depths[0] < 0 or depths[-1] > 1:
            raise UsageError(f"{option} {text!r}: depths run from 0 (first block) to 1 (last)")
        return Curve(tuple(points))

    @property
    def varies(self) -> bool:
        """Whether the value differs between depths."""
        return len({value for _, value in self.points}) > 1

    def at(self, depth: float) -> float:
        """Returns the value at a depth. Beyond the first and the last point, the curve is flat."""
        after = bisect_right(self.points, (depth, math.inf))
        if after in (0, len(self.points)):
            return self.points[max(after - 1, 0)][1]
        (start, low), (stop, high) = self.points[after - 1 : after + 1]
        return low + (high - low) * (depth - start) / (stop - start)


def parse_number(value: object) -> float:
    """Returns a value as a float, and raises ValueError unless it is safely finite in float32."""
    parsed = float(str(value))
    if not abs(parsed) < LARGEST_NUMBER:
        raise ValueError(value)
    return parsed


def parse_numbers(values: str | Iterable[float], option: str) -> tuple[float, ...]:
    """Reads numbers from a sequence, or from text such as `1,0,0.5` or `[1, 0, 0.5]`."""
    try:
        items = values.strip().strip("[]").split(",") if isinstance(values, str) else values
        return tuple(parse_number(int(item) if isinstance(item, bool) else item) for item in items)
    except (ValueError, TypeError):
        raise UsageError(f"{option} is a list of numbers such as 1,0,1, not {values!r}") from None
