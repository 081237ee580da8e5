"""GLoRA as PEFT trains it, which scales and shifts each element of a weight and of its bias.

It has five terms, A to E. Each is a low-rank product, a vector, a constant, or absent.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lorafold.deferred import torch
from lorafold.linalg.precision import Precision
from lorafold.methods.keys import (
    ADAPTER_NAME,
    misfit_error,
    misshapen_error,
    require_roles,
    two_forms_error,
)
from lorafold.methods.lora import Lora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod, MethodSettings, ModuleTensors
from lorafold.methods.transforms import LoadedWeightFunction, RowFunction


@dataclass(frozen=True)
class GloraTerm:
    """One of the five terms, as a matrix that is the product of its factors."""

    factors: tuple[LazyMatrix, ...]  # two, or one column, or one element, or none for 0

    def require_fit(self, height: int, width: int, layer: tuple[int, ...]) -> None:
        """Refuses a term that does not have that shape, or broadcast to it as its kind does."""
        if len(self.factors) == 2:
            fits = (self.factors[0].shape[0], self.factors[1].shape[1]) == (height, width)
        else:
            fits = all(factor.shape[0] in (1, height) for factor in self.factors)
        if not fits:
            raise misfit_error(self.factors[0].stored, layer)

    def load(self, precision: Precision) -> Callable[[slice], torch.Tensor]:
        """Reads the factors, and returns a function that gives some rows of their product."""
        first, *rest = [f.load(precision) for f in self.factors] or [precision.zeros(1, 1)]

        def rows_of(rows: slice) -> torch.Tensor:
            own = first if len(first) == 1 else first[rows]
            return own @ rest[0] if rest else own

        return rows_of


@dataclass(frozen=True)
class GloraBias(LoadedWeightFunction):
    """The function b′ = b + b ⊙ D + E + W @ C."""

    kind = "glora"
    reads_layer_weight = True
    prompt: GloraTerm  # C, as (in, 1)
    gain: GloraTerm  # D
    shift: GloraTerm  # E

    @property
    def shape(self) -> tuple[None, int]:
        return None, 1

    def load(self, precision: Precision) -> RowFunction:
        prompt = self.prompt.load(precision)(slice(None))
        gain, shift = self.gain.load(precision), self.shift.load(precision)

        def apply(both: torch.Tensor, rows: slice) -> torch.Tensor:
            bias, weight = both[:, :1], both[:, 1:]
            return bias * (1 + gain(rows)) + shift(rows) + weight @ prompt.expand(len(weight.T), 1)

        return apply


@dataclass(frozen=True)
class GloraWeight(LoadedWeightFunction):
    """The function W′ = W + W ⊙ A + B."""

    kind = "glora"
    is_row_by_row = True
    gain: GloraTerm  # A
    shift: GloraTerm  # B
    bias: GloraBias

    @property
    def shape(self) -> tuple[int | None, int | None]:
        match self.gain.factors:
            case up, down:
                return up.shape[0], down.shape[1]
            case (column,) if column.shape[0] > 1:
                return column.shape[0], None
        return None, None

    def fitted_to(self, shape: tuple[int, ...]) -> GloraWeight:
        (outs, ins), bias = shape[:2], self.bias
        for term in (self.gain, self.shift):
            term.require_fit(outs, ins if len(shape) == 2 else 0, shape)
        for term, height in ((bias.prompt, ins), (bias.gain, outs), (bias.shift, outs)):
            term.require_fit(height, 1, shape)
        return self

    def load(self, precision: Precision) -> RowFunction:
        gain, shift = self.gain.load(precision), self.shift.load(precision)
        return lambda weight, rows: torch.addcmul(weight, weight, gain(rows)).add_(shift(rows))

    def for_bias(self) -> GloraBias | None:
        bias = self.bias
        return bias if bias.prompt.factors or bias.gain.factors or bias.shift.factors else None


def _read(tensors: ModuleTensors, settings: MethodSettings) -> GloraWeight:
    a, b, c, d, e = (_read_term(tensors, letter) for letter in "ABCDE")
    for letter, term, other in (("A", a, b), ("B", b, a), ("D", d, e), ("E", e, d)):
        if other.factors and not term.factors:  # one setting gives both their form
            require_roles(tensors, f"{letter}.{'Xd' if len(other.factors) == 2 else 'X'}")
    return GloraWeight(a, b, GloraBias(c, d, e))


def _read_term(tensors: ModuleTensors, letter: str) -> GloraTerm:
    whole, *pair = (tensors.get(f"{letter}.{part}") for part in ("X", "Xd", "Xu"))
    if whole and any(pair):
        raise two_forms_error(whole, *filter(None, pair))
    if whole:
        if not whole.count or whole.shape[:1] != (whole.count,):
            raise misshapen_error(whole, "one column")
        return GloraTerm((LazyMatrix.of(whole, 1),))
    if not any(pair):
        return GloraTerm(())
    product = Lora.of(*require_roles(tensors, f"{letter}.Xd", f"{letter}.Xu"))
    return GloraTerm((product.up, product.down))


_ENDINGS = {
    f"{letter}.{part}": rf"\.glora_{letter}{ADAPTER_NAME}\.{part}"
    for letter in "ABCDE"
    for part in ("Xd", "Xu", "X", "zeros")  # an absent term is saved as a buffer of zeros
}
METHOD = AdapterMethod(
    name="PEFT's GLoRA",
    read=_read,
    endings=_ENDINGS,
    peft_type="GLORA",
    peft_endings=_ENDINGS,
    peft_fields=("config_A_B", "config_C", "config_D_E", "init_weights"),
)
