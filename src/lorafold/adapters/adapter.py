"""An adapter, in the one form that every dialect is read into."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from lorafold.adapters.packings import ExpertPacking, Packing
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.deferred import torch
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.linalg.factored import Factors
from lorafold.linalg.precision import Precision
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.updates import Update
from lorafold.models.model import Model
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.containers import Container
from lorafold.storage.shards import Envelope
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class Scale:
    """alpha / divisor, and where that comes from."""

    source: str
    alpha: float | None = None  # None when the files leave it open; `source` then says why
    divisor: float | None = None  # None for an update that takes no alpha

    @property
    def value(self) -> float | None:
        if self.divisor is None:
            return 1.0
        return None if self.alpha is None else self.alpha / self.divisor

    @property
    def known(self) -> float:
        if self.value is None:
            raise MismatchError(f"{self.source}, so its scale is in doubt; mend the config")
        return self.value


class Orientation(Enum):
    """What an adapter says about whether its target is stored (out, in) or (in, out)."""

    BY_LAYER = auto()  # nothing: the base's architecture tells
    TRANSPOSED = auto()
    PLAIN = auto()
    DOUBTFUL = auto()  # it may be transposed, even where the architecture does not say so
    REVERSED = auto()  # the factors have in and out the wrong way round


@dataclass(frozen=True)
class Magnitude:
    """DoRA: after the update, each slice of the weight is rescaled to a trained norm."""

    values: LazyMatrix  # (length, 1)
    axis: int  # of the (out, in) update that the values run along
    group: int = 1  # how many neighbours along it share a value, as a kernel's taps do


@dataclass(frozen=True)
class BaseInit:
    """The part of the base weight that training began by taking out of it."""

    kind: str
    part: Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]
    scaled: bool  # whether it was taken out times the module's scale

    def factors(self, weight: torch.Tensor, rank: int, scale: float, sums: Precision) -> Factors:
        """In the units of an update that `scale` will multiply."""
        part = Factors(*map(sums.take, self.part(weight, rank)))
        return part if self.scaled else part.times(1 / (scale or 1))


@dataclass(frozen=True, eq=False)
class Module:
    name: str  # as the trainer called it
    parameter: str  # the weight that it changes, in the trainer's naming
    update: Update
    scale: Scale
    tensors: Mapping[str, LazyTensor]  # all that it is made of, by role
    orientation: Orientation = Orientation.BY_LAYER
    magnitude: Magnitude | None = None
    initial: BaseInit | None = None
    packing: Packing = Packing()
    flipped: tuple[str, ...] = ()  # those of `up` and `down` that are stored transposed
    is_interleaved: bool = False  # if it is Q or K, its rows are in llama.cpp's order

    @property
    def origin(self) -> str:
        return next(iter(self.tensors.values())).origin

    @property
    def experts(self) -> int:
        """How many the factors are stacked for."""
        return self.packing.count if isinstance(self.packing, ExpertPacking) else 0

    @property
    def needs_base(self) -> bool:
        """Whether its effect depends on the weight that it changes."""
        return bool(self.magnitude or self.initial)

    @property
    def is_token_table(self) -> bool:
        return is_token_embedding(self.parameter) or self.parameter.endswith("lm_head.weight")

    @property
    def kind(self) -> str:
        extras = ["dora"] if self.magnitude else []
        extras += [self.initial.kind] if self.initial else []
        plain = extras and self.update.kind == "lora"
        return "+".join(extras if plain else [self.update.kind, *extras])

    @property
    def rank(self) -> int | None:
        rank = self.update.rank
        return rank and rank // self.packing.spread()[1]


@dataclass(frozen=True, eq=False)
class Replacement:
    """A trained value that takes the place of the base's, whatever the strength."""

    parameter: str
    tensor: LazyTensor
    rows: tuple[int, ...] | None = None  # that it overwrites; by default it is the whole tensor
    in_place: bool = False  # it is the base's own tensor, so whatever is tied to that follows
    frozen: bool = False  # it should be an untrained copy of the base's
    is_incidental: bool = (
        False  # it came with a whole model's state dict, and PEFT does not train it
    )


@dataclass(frozen=True)
class TrainingInfo:
    """What an adapter records about the model that it was trained on."""

    base: str | None = None
    revision: str | None = None
    task: str | None = None
    model_class: str | None = None
    keeps_ties: bool = False
    saved_modules: tuple[str, ...] = ()
    weights_name: str | None = None  # the trainer's own file, in a folder that has several


@dataclass(frozen=True)
class ScaleSettings:
    """What a dialect changes around the factors when their ranks change."""

    rescale: dict[Module, float]  # the old scale over the new, where they differ
    keys: dict[Module, tuple[str, str]] = field(default_factory=dict)  # of `up` and `down`, if new
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # new values, by key
    metadata: dict[str, str] = field(default_factory=dict)  # all of the header's, if it changes
    config: dict[str, Any] | None = None  # for adapter_config.json
    texts: dict[str, bytes] = field(default_factory=dict)  # other files, by name
    envelope: Envelope | None = None
    container: Container | None = None  # if no other can hold the scales
    misleading: str | None = None  # a file beside which the result would be misread
    warnings: tuple[str, ...] = ()


Ranks = Mapping[Module, int]
ResizePlanner = Callable[
    ["Adapter", Ranks, bool], ScaleSettings
]  # the flag asks for one rank and one scale
Binder = Callable[[Model, "Adapter"], tuple[Model, "Adapter"]]


@dataclass(frozen=True, eq=False)
class Adapter:
    dialect: str
    checkpoint: Checkpoint
    modules: tuple[Module, ...]
    plan_resized: ResizePlanner
    replacements: tuple[Replacement, ...] = ()
    training: TrainingInfo = TrainingInfo()
    warnings: tuple[str, ...] = ()
    unsupported_reason: str | None = None  # why it cannot be merged, though it can be read
    has_one_rank: bool = False  # its trainer cannot load mixed ranks
    bundled: tuple[str, ...] = ()  # the keys of text embeddings that come with it
    bind: Binder | None = None  # settles what an adapter and its base only show together
    base_weights: tuple[Checkpoint, ...] = ()  # the files beside it that replacements come from

    @property
    def label(self) -> str:
        return self.checkpoint.label

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        return self.checkpoint, *self.base_weights

    @property
    def needs_base(self) -> bool:
        return any(module.needs_base for module in self.modules)

    @property
    def reads_base(self) -> bool:
        """Whether rewriting it reads the values of a base, and not only the headers."""
        return self.needs_base or any(r.is_incidental for r in self.replacements)

    def require_usable(self) -> None:
        if self.unsupported_reason:
            raise UnsupportedError(self.unsupported_reason)
