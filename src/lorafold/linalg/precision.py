"""The type and the device in which updates are computed and added."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.errors import UnsupportedError, UsageError


@dataclass(frozen=True)
class Precision:
    """The floating-point type and the device in which a job computes."""

    double: bool = False  # float64 rather than float32
    device: str = "cpu"

    @property
    def dtype(self) -> torch.dtype:
        """The torch type in which it computes."""
        return torch.float64 if self.double else torch.float32

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor in this type and on this device, which is not a copy if it was so."""
        return tensor.to(self.device, self.dtype)

    def empty(self, *shape: int) -> torch.Tensor:
        """Returns an uninitialised tensor of this type on this device."""
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def zeros(self, *shape: int) -> torch.Tensor:
        """Returns a tensor of zeros of this type on this device."""
        return self.empty(*shape).zero_()


def choose_device(device: str | torch.device) -> str:
    """Returns the device that `--device` names, and refuses one that this machine lacks.

    `auto` is the CPU: these jobs wait for the disk, and a transfer would only add to that.
    """
    name = str(device)
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise UsageError(f"--device is auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if name in ("auto", "cpu"):
        return "cpu"
    kind, _, index = name.partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else int(torch.backends.mps.is_available())
    if int(index or 0) >= count:
        raise UnsupportedError(f"torch finds no device {name} on this machine; use --device cpu")
    return name


def all_finite(values: torch.Tensor) -> bool:
    """Returns whether a tensor has no NaN and no infinity.

    It takes one pass and no temporary tensor, where `isfinite` takes several.
    """
    return not values.numel() or all(math.isfinite(end.item()) for end in torch.aminmax(values))
