"""An adapter, in the one form that every dialect is read into."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Any

from lorafold.adapters.curves import Curve
from lorafold.adapters.packings import ExpertPacking, Packing
from lorafold.architectures.core.gguf_mappings import GgufTensorName
from lorafold.architectures.core.layer_kinds import is_token_embedding
from lorafold.deferred import torch
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.methods.dense import DenseUpdate
from lorafold.methods.dora import Dora
from lorafold.methods.lora import Lora
from lorafold.methods.transforms import (
    ADDITION,
    Transform,
)
from lorafold.methods.updates import NoUpdate, Update
from lorafold.models.model import Model
from lorafold.placement import IndexMap
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.containers import Container
from lorafold.storage.shards import Envelope
from lorafold.storage.tensors import LazyTensor


@dataclass(frozen=True)
class Scale:
    """The factor by which a module's update is multiplied, alpha / divisor, with its source.

    The divisor is the rank, or its square root for rsLoRA.
    """

    source: str
    alpha: float | None = None  # None when the files leave it open; `source` then says why
    divisor: float | None = None  # None for an update that takes no alpha

    @property
    def value(self) -> float | None:
        """The factor itself, or None if the files leave alpha open."""
        if self.divisor is None:
            return 1.0
        return None if self.alpha is None else self.alpha / self.divisor

    @property
    def known(self) -> float:
        """The factor itself. It raises `MismatchError` if the files leave alpha open."""
        if self.value is None:
            raise MismatchError(
                f"{self.source}, so its scale is in doubt; correct the config, or pass the right "
                "one as --config"
            )
        return self.value


NO_ALPHA = Scale("no alpha")  # for an update that is applied as it is stored


class Orientation(Enum):
    """What an adapter says about whether its target is stored (out, in) or (in, out)."""

    BY_LAYER = auto()  # nothing: the base's architecture tells
    TRANSPOSED = auto()
    PLAIN = auto()
    DOUBTFUL = auto()  # it may be transposed, even where the architecture does not say so
    REVERSED = auto()  # the factors have in and out the wrong way round


@dataclass(frozen=True, eq=False)
class Module:
    """What an adapter holds for one weight: an update, its scale, and how the two are applied."""

    name: str  # as the trainer called it
    parameter: str  # the weight that it changes, under the trainer's name
    update: Update
    scale: Scale
    _: KW_ONLY
    tensors: Mapping[str, LazyTensor]  # all that it is made of, by role
    row_order: tuple[IndexMap, ...] | None = None  # maps its rows to transformers', if they differ
    transform: Transform = ADDITION
    orientation: Orientation = Orientation.BY_LAYER
    packing: Packing = Packing()
    transposed_factors: tuple[str, ...] = ()  # those of `up` and `down` that are stored transposed
    gguf_tensor: GgufTensorName | None = None  # if llama.cpp does more than rename the parameter

    @property
    def origin(self) -> str:
        """The name of the file that the module was read from, for messages."""
        return next(iter(self.tensors.values())).origin

    @property
    def experts(self) -> int:
        """The number of experts whose factors it stacks, or 0 for an ordinary module."""
        return self.packing.count if isinstance(self.packing, ExpertPacking) else 0

    @property
    def needs_base(self) -> bool:
        """Whether its effect depends on the weight that it changes."""
        return self.transform.needs_base

    @property
    def dora(self) -> Dora | None:
        """Its DoRA, which some dialects can store, or None if it has none."""
        return self.transform if isinstance(self.transform, Dora) else None

    @property
    def transform_without_dora(self) -> Transform:
        """What it does to its weight before any DoRA rescales the result."""
        return self.dora.inner if self.dora else self.transform

    @property
    def has_factors(self) -> bool:
        """Whether it is stored as LoRA's `up` and `down`, whose rank can be changed in place."""
        return "up" in self.tensors

    @property
    def is_of_other_method(self) -> bool:
        """Whether it is neither LoRA's factors nor a dense difference, as LoHa and IA³ are."""
        return not self.has_factors and not isinstance(self.update, DenseUpdate)

    @property
    def is_token_table(self) -> bool:
        """Whether it changes the token embedding, or the head that may be tied to that."""
        return is_token_embedding(self.parameter) or self.parameter.endswith("lm_head.weight")

    @property
    def kind(self) -> str:
        """The name of its method in reports, such as `lora`, `dora` or `loha+dora`."""
        kinds = self.transform.kinds
        goes_unsaid = kinds and self.update.kind in (Lora.kind, NoUpdate.kind)
        return "+".join(kinds if goes_unsaid else (self.update.kind, *kinds))

    @property
    def rank(self) -> int | None:
        """The rank of each of its low-rank pairs, or None if its update has no rank."""
        rank = self.update.rank
        return rank and rank // self.packing.spread()[1]


@dataclass(frozen=True, eq=False)
class Replacement:
    """A trained tensor that takes the place of the base's, as PEFT's `modules_to_save` do.

    No strength applies to it.
    """

    parameter: str
    tensor: LazyTensor
    _: KW_ONLY
    rows: tuple[int, ...] | None = None  # that it overwrites; by default it is the whole tensor
    in_place: bool = False  # it is the base's own tensor, so whatever is tied to that follows
    frozen: bool = False  # it should be an untrained copy of the base's
    is_incidental: bool = False  # it is in a whole state dict, though PEFT does not train it
    original: LazyTensor | None = None  # its value before training, if the file has that too


@dataclass(frozen=True, kw_only=True)
class TrainingInfo:
    """What an adapter records about the model that it was trained on."""

    base: str | None = None
    revision: str | None = None
    task: str | None = None
    model_class: str | None = None
    model_type: str | None = None  # as a config of transformers names it, if the keys show it
    keeps_ties: bool = False
    saved_modules: tuple[str, ...] = ()
    weights_name: str | None = None  # the trainer's own file, in a folder that has several


@dataclass(frozen=True, kw_only=True)
class ScaleSettings:
    """What a dialect stores beside factors of new ranks, so that each update keeps its size."""

    # Where a module's scale has to change, the old over the new. Its factors are multiplied by it.
    rescale: dict[Module, float] = field(default_factory=dict)
    keys: dict[Module, tuple[str, str]] = field(default_factory=dict)  # of `up` and `down`, if new
    constants: dict[str, torch.Tensor] = field(default_factory=dict)  # new alphas, by key
    metadata: dict[str, str] = field(default_factory=dict)  # all of the header's, if it changes
    config: dict[str, Any] | None = None  # for adapter_config.json
    texts: dict[str, bytes] = field(default_factory=dict)  # other files, by name
    envelope: Envelope | None = None  # the objects around the tensors of a torch archive
    container: Container | None = None  # the file format, if no other can hold the scales
    weights_stem: str | None = None  # the file name, without ending, that loaders need in a folder
    misleading_file: str | None = None  # a file beside which the result would be misread
    warnings: tuple[str, ...] = ()
    mixed_ranks_warning: str | None = None  # for when a language model's ranks come out mixed


Ranks = Mapping[Module, int]
# Takes an adapter, its new ranks, and whether all modules are to have one rank and one scale.
ResizePlanner = Callable[["Adapter", Ranks, bool], ScaleSettings]
Binder = Callable[[Model, "Adapter"], tuple[Model, "Adapter"]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Adapter:
    """An adapter in the form that every dialect is read into. Its tensors stay on the disk."""

    dialect: str  # as reports name it
    checkpoint: Checkpoint
    modules: tuple[Module, ...]
    plan_resized: ResizePlanner
    replacements: tuple[Replacement, ...] = ()
    training: TrainingInfo = field(default_factory=TrainingInfo)
    warnings: tuple[str, ...] = ()
    unsupported_reason: str | None = None  # why it cannot be merged, though it can be read
    has_one_rank: bool = False  # its trainer cannot load mixed ranks
    bundled: tuple[str, ...] = ()  # the keys of text embeddings that come with it
    bind: Binder | None = None  # settles what an adapter and its base only show together
    open_without_base: str | None = None  # why it cannot be converted unless the base is given
    base_weights: tuple[Checkpoint, ...] = ()  # the files beside it that replacements come from
    has_component_prefixes: bool = False  # its keys begin with a pipeline's component, as `unet.`
    # In a single file, whose keys may mix dialects, this returns the dialect of one name's prefix.
    dialect_of_name: Callable[[str], str] | None = None
    # What the user gave after this adapter's name. `Schedule.of` applies them.
    own_strength: Curve | None = None
    own_alpha: Curve | None = None

    @property
    def label(self) -> str:
        """The name of the adapter's file or folder, for messages."""
        return self.checkpoint.label

    @property
    def checkpoints(self) -> tuple[Checkpoint, ...]:
        """All the files of weights that the adapter was read from."""
        return self.checkpoint, *self.base_weights

    @property
    def needs_base(self) -> bool:
        """Whether the effect of any of its modules depends on the base's weights."""
        return any(module.needs_base for module in self.modules)

    @property
    def reads_base(self) -> bool:
        """Whether writing it anew reads the values of a base, and not only the headers."""
        return self.needs_base or any(r.is_incidental for r in self.replacements)

    def require_usable(self) -> None:
        """Raises `UnsupportedError` if the adapter can be inspected but not applied."""
        if self.unsupported_reason:
            raise UnsupportedError(self.unsupported_reason)
