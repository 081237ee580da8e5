"""Trains tensors for a few steps toward a teacher, and stops by text that is held back.

Such runs are short and their batches are small, so the noise of the steps is what limits them.
The result is therefore a running average of the tensors, which can be taken after any step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from lorafold.deferred import install_command, torch
from lorafold.errors import UnsupportedError

# Each trained value has a gradient, two moments and an average beside it, all in float32.
BYTES_PER_TRAINED_VALUE = 20
USABLE_SHARE = 0.8  # of the free memory, since the estimates of what training needs are rough
_WARM_UP_STEPS = 5
_RECENCY = 4  # the average weighs step t by t to this power
_PATIENCE = 2  # checks without a gain, after which it stops
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_CONTAINER_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # in cgroup v2 and v1


@dataclass(frozen=True, kw_only=True)
class TrainingLength:
    """How long to train: at most `steps`, and only while the held-back loss keeps falling."""

    steps: int
    check_every: int
    least_gain: float = 0.0  # the share by which a check must beat the best before it


@dataclass(frozen=True, kw_only=True)
class TrainingTask:
    """What a run of training needs from its caller."""

    rates: Mapping[torch.Tensor, float]  # the tensors to train in place, with their learning rates
    backward: Callable[[int], object]  # computes the gradients of the step of that number
    held_back_loss: Callable[[], float]
    keep: Callable[[], object]  # saves the tensors as they are, when they are the best so far
    momentum: float = 0.9


def relative_rate(tensor: torch.Tensor, share: float) -> float:
    """Returns a learning rate that is a share of the tensor's root mean square."""
    return share * tensor.detach().square().mean().sqrt().item()


def train(task: TrainingTask, length: TrainingLength) -> int:
    """Runs Adam, and returns the step at which `keep` was last called, or 0 if nothing was gained.

    The tensors are left as the last step made them, which is not the result.
    """
    tensors = list(task.rates)
    best, best_step, idle_checks = task.held_back_loss(), 0, 0
    groups = [{"params": [tensor], "lr": 0.0} for tensor in tensors]
    optimiser = torch.optim.Adam(groups, betas=(task.momentum, 0.99), eps=1e-12, fused=True)
    averages = [tensor.detach().clone() for tensor in tensors]
    for step in range(1, length.steps + 1):
        with torch.enable_grad():
            task.backward(step - 1)
        if not torch.nn.utils.clip_grad_norm_(tensors, 1.0).isfinite():
            break
        for group, rate in zip(optimiser.param_groups, task.rates.values(), strict=True):
            group["lr"] = rate * min(1, step / _WARM_UP_STEPS)
        optimiser.step()
        optimiser.zero_grad()
        for average, tensor in zip(averages, tensors, strict=True):
            average.lerp_(tensor.detach(), (_RECENCY + 1) / (_RECENCY + step))
        if step % length.check_every and step < length.steps:
            continue
        with _swapped(tensors, averages):
            loss = task.held_back_loss()
            idle_checks = 0 if loss < best * (1 - length.least_gain) else idle_checks + 1
            if loss < best:
                best, best_step = loss, step
                task.keep()
        if idle_checks >= _PATIENCE:
            break
    return best_step


@contextmanager
def _swapped(tensors: list[torch.Tensor], others: list[torch.Tensor]) -> Iterator[None]:
    own = [tensor.data for tensor in tensors]
    for tensor, other in zip(tensors, others, strict=True):
        tensor.data = other
    yield
    for tensor, values in zip(tensors, own, strict=True):
        tensor.data = values


def free_bytes(device: str) -> int:
    """Returns the memory that is free on a device, within the limit of a Linux container."""
    if device.startswith("cuda"):
        return int(torch.cuda.mem_get_info(torch.device(device).index)[0])
    if not find_spec("psutil"):
        raise UnsupportedError(
            "finding whether the model fits in memory needs psutil; run "
            f"{install_command('calibrate')}"
        )
    import psutil

    free, used = psutil.virtual_memory().available, psutil.Process().memory_info().rss
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            free = min(free, int((_CONTROL_GROUPS / name).read_text()) - used)
    return max(0, free)
