"""IA³, which multiplies each output of a layer, or each input, by a trained gain."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.linalg.precision import Precision
from lorafold.methods.keys import ADAPTER_NAME, misfit_error, misshapen_error, require_roles
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.settings import is_on
from lorafold.methods.transforms import LoadedWeightFunction, RowFunction
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True, kw_only=True)
class OutputGains(LoadedWeightFunction):
    """The function W′ = diag(offset + gains) @ W."""

    kind = "ia3"
    is_row_by_row = True
    gains: LazyTensor
    offset: float = 0.0  # LyCORIS stores a gain's difference from 1
    scales_bias: bool = True

    @property
    def shape(self) -> tuple[int, None]:
        return self.gains.count, None

    def load(self, precision: Precision) -> RowFunction:
        gains = LazyMatrix.of(self.gains, 1).load(precision) + self.offset
        return lambda weight, rows: weight * gains[rows]

    def for_bias(self) -> OutputGains | None:
        return self if self.scales_bias else None

    def cautions(self, scale: float | None) -> Iterator[str]:
        if not self.scales_bias:
            yield (
                "biases are left as they are, as in LyCORIS since 3.0; earlier releases scaled "
                "them too, and the file does not show its release"
            )


@dataclass(frozen=True, kw_only=True)
class InputGains(LoadedWeightFunction):
    """The function W′ = W @ diag(offset + gains), where a kernel's taps share their gain."""

    kind = "ia3"
    is_row_by_row = True
    gains: LazyTensor
    offset: float = 0.0
    layer: tuple[int, ...] = ()  # the weight's (out, in, *kernel), once the base has shown it

    @property
    def shape(self) -> tuple[None, int | None]:
        is_convolution = len(self.gains.shape) > 2
        return None, None if is_convolution else self.gains.count

    def fitted_to(self, shape: tuple[int, ...]) -> InputGains:
        # Each group of a convolution's outputs sees only its own group of the inputs.
        groups, rest = divmod(self.gains.count, shape[1] or 1)
        if rest or shape[0] % groups or (groups > 1 and len(shape) == 2):
            raise misfit_error(self.gains, shape)
        return replace(self, layer=shape)

    def load(self, precision: Precision) -> RowFunction:
        outs, channels, *kernel = self.layer
        gains = LazyMatrix.of(self.gains, channels).load(precision) + self.offset
        gains = gains.repeat_interleave(math.prod(kernel), dim=1)
        if len(gains) == 1:
            return lambda weight, rows: weight * gains
        group_of_row = torch.arange(outs, device=gains.device) // (outs // len(gains))
        return lambda weight, rows: weight * gains[group_of_row[rows]]


def _read_peft(tensors: ModuleTensors, settings: MethodSettings) -> OutputGains | InputGains:
    (gains,) = require_roles(tensors, "gains")
    _require_vector(gains, least_axes=2)
    is_on_inputs = settings.get("feedforward_modules")
    if len(gains.shape) == 2 and gains.count > 1:  # a convolution's gains are always a row
        is_on_inputs = gains.shape[0] == 1
    if is_on_inputs is None:
        raise InputError(
            f"{gains.origin} does not show whether {gains.name} scales inputs or outputs; pass "
            "PEFT's config, with its feedforward_modules, as --config"
        )
    return InputGains(gains=gains) if is_on_inputs else OutputGains(gains=gains)


def _read_lycoris(tensors: ModuleTensors, settings: MethodSettings) -> OutputGains | InputGains:
    gains, side = require_roles(tensors, "gains", "side")
    _require_vector(gains, least_axes=1)
    if side.count != 1 or (is_on_inputs := side.scalar()) not in (0, 1):
        raise InputError(f"{side.origin}: {side.name} should be one number, 0 or 1")
    if is_on_inputs:
        return InputGains(gains=gains, offset=1.0)
    return OutputGains(gains=gains, offset=1.0, scales_bias=is_on(settings, "bypass_mode"))


def _require_vector(gains: LazyTensor, least_axes: int) -> None:
    if len(gains.shape) < least_axes or not gains.count or gains.count not in gains.shape[:2]:
        raise misshapen_error(gains, "one row or one column of gains")


_PEFT_ENDINGS = {"gains": rf"\.ia3_l{ADAPTER_NAME}"}
METHOD = AdapterMethod(
    name="IA³",
    read=_read_peft,
    endings=_PEFT_ENDINGS,
    peft_type="IA3",
    peft_endings=_PEFT_ENDINGS,
    peft_fields=("init_ia3_weights",),
    peft_module_lists=("feedforward_modules",),
)
LYCORIS_METHOD = AdapterMethod(
    name="LyCORIS's IA³",
    read=_read_lycoris,
    endings={"side": r"\.on_input"},
    companion_endings={"gains": ".weight"},
)
