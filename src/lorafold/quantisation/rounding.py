"""How a sum reaches its stored type, and how much of an update survives the trip."""

from __future__ import annotations

import hashlib
import math
from dataclasses import astuple, dataclass

from lorafold.deferred import torch
from lorafold.errors import OutputError, UsageError
from lorafold.storage.dtypes import DTYPES, DType

LOW_SHARE_KEPT = 0.9  # below which a report warns
_OUTPUT_TYPES = ("float64", "float32", "bfloat16", "float16")
_SHORT_NAMES = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def parse_dtype(dtype: object) -> DType | None:
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in _OUTPUT_TYPES:
        raise UsageError(f"--dtype is one of {', '.join(_OUTPUT_TYPES)}, not {name!r}")
    return DTYPES[name]


def cast_checked(values: torch.Tensor, dtype: DType, name: str) -> torch.Tensor:
    """A dense copy on the CPU. Values that were finite have to stay so."""
    result = values.to("cpu", dtype.native).contiguous()
    low, high = torch.aminmax(values) if values.numel() else values.new_zeros(2)
    if torch.finfo(dtype.native).max < (worst := max(-low.item(), high.item())) < math.inf:
        raise OutputError(f"{name} overflows {dtype.name}, at {worst:.3g}; use --dtype float32")
    return result


def seeded(seed: int, *place: object) -> torch.Generator:
    """Random numbers that depend on a place in the work, and not on who gets there when."""
    text = f"({', '.join([str(seed), *map(repr, place)])})"  # NumPy's 3 has a repr of its own
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest, "little"))


@dataclass(frozen=True)
class Rounding:
    mode: str = "nearest"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.mode not in ("nearest", "stochastic"):
            raise UsageError(f"--rounding is nearest or stochastic, not {self.mode!r}")

    def generator(self, *place: object) -> torch.Generator | None:
        return seeded(self.seed, *place) if self.mode == "stochastic" else None

    def narrow(self, values: torch.Tensor, out: torch.Tensor, *place: object) -> torch.Tensor:
        if self.mode == "stochastic" and out.itemsize < values.itemsize:
            values = _to_a_neighbour(values, torch.finfo(out.dtype), seeded(self.seed, *place))
        return out.copy_(values)


def spacing(values: torch.Tensor, target: torch.finfo) -> torch.Tensor:
    """How far apart the numbers of `target` are around each value, which has 32 or 64 bits."""
    integer, exponent_bits = (
        (torch.int64, 0x7FF << 52) if values.itemsize == 8 else (torch.int32, 0xFF << 23)
    )
    binade = (values.view(integer) & exponent_bits).view(values.dtype)
    return binade.clamp_(target.smallest_normal, target.max).mul_(target.eps)


def _to_a_neighbour(
    values: torch.Tensor, target: torch.finfo, generator: torch.Generator
) -> torch.Tensor:
    """Moves each value to one of the two that `target` has around it, unbiased."""
    step = spacing(values, target)
    steps = values / step
    below = steps.floor()
    draws = torch.rand(values.shape, generator=generator, dtype=torch.float32).to(values.device)
    return below.add_(draws < steps.sub_(below)).mul_(step)


@dataclass(frozen=True)
class RoundingStats:
    """Sums that compare the update that was meant with the one that the stored values show."""

    meant: float = 0.0  # <meant, meant>
    shown: float = 0.0  # <shown, meant>
    missed: float = 0.0  # <shown - meant, shown - meant>
    moved: float = 0.0  # elements that were meant to move
    stuck: float = 0.0  # those of them that did not
    sampled: float = 0

    def __add__(self, other: RoundingStats) -> RoundingStats:
        return RoundingStats(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))


def measure_survival(
    before: torch.Tensor, exact: torch.Tensor, after: torch.Tensor, weight: float
) -> RoundingStats:
    """`after` is `exact` as stored. The sample stands for `weight` times as many elements."""
    meant = (exact - before).nan_to_num_(0.0, 0.0, 0.0)
    shown = after.to(exact.dtype) - before.to(after.dtype).to(exact.dtype)
    shown.nan_to_num_(0.0, 0.0, 0.0)
    moved = meant.bool()
    count = torch.count_nonzero(moved)
    stuck = count - torch.count_nonzero(moved.logical_and_(shown.bool()))
    sums = [meant.dot(meant), shown.dot(meant), shown.sub_(meant).dot(shown), count, stuck]
    a, b, c, d, e = (weight * total.item() for total in sums)
    return RoundingStats(a, b, c, d, e, exact.numel())
