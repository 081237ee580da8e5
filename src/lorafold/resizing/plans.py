"""All of a resized adapter that follows from its ranks alone: keys, shapes, scales and size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

from lorafold.adapters.adapter import Adapter, Revision
from lorafold.resizing.modules import Subject
from lorafold.storage import hashes
from lorafold.storage.arrangement import Arrangement, Tensors, arrange
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.storage.tensors import Spec

Kept = Mapping[Subject, int]


@dataclass(frozen=True)
class Slot:
    """What becomes of one module."""

    kept: int
    rank: int  # with any padding
    gain: float  # by which its product is multiplied, to make up for a change of scale
    dtype: DType | None
    specs: dict[str, Spec]  # of the new `up` and `down`, by key; none if the stored ones stay


@dataclass(frozen=True)
class Form:
    """How the result is stored, whatever its ranks."""

    adapter: Adapter
    path: PurePath = PurePath("folder")
    dtype: DType | None = None
    pad: bool = False

    def draft(self, kept: Kept) -> Draft:
        kept = self._shared(kept)
        top = max(kept.values(), default=0)
        ranks = {subject.module: top if self.pad else rank for subject, rank in kept.items()}
        revision = self.adapter.revise(self.adapter, ranks, self.pad)
        slots = {s: self._slot(s, rank, ranks[s.module], revision) for s, rank in kept.items()}
        return Draft(self, revision, slots)

    def _shared(self, kept: Kept) -> Kept:
        """A config has one rank for one name, and tied modules share their very factors."""
        groups: dict[object, list[Subject]] = {}
        for subject in kept:
            tied = self.adapter.training.keeps_ties and subject.module.is_token_table
            groups.setdefault(tied or subject.module.name, []).append(subject)
        return {s: max(kept[other] for other in group) for group in groups.values() for s in group}

    def _slot(self, subject: Subject, kept: int, rank: int, revision: Revision) -> Slot:
        module = subject.module
        gain, stored = revision.gains.get(module, 1.0), (module.tensors[r] for r in ("up", "down"))
        keys = revision.keys.get(module) or [tensor.name for tensor in stored]
        specs = dict(zip(keys, subject.specs(rank, self.dtype), strict=True))
        same_types = all(self.dtype in (None, t.dtype) for t in module.tensors.values() if t.shape)
        same_form = subject.is_self_contained and module not in revision.keys
        if kept == rank == module.rank and gain == 1 and same_types and same_form:
            specs = {}
        return Slot(kept, rank, gain, self.dtype, specs)


@dataclass(frozen=True)
class Draft:
    form: Form
    revision: Revision
    slots: dict[Subject, Slot]

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """In the order of the input."""
        successors: dict[str, dict[str, Spec]] = {}
        for subject, slot in self.slots.items():
            if slot.specs:
                tensors, (up, down) = subject.module.tensors, slot.specs.items()
                successors |= {tensors[role].name: {} for role in subject.factor_roles}
                successors |= {tensors["up"].name: dict([up]), tensors["down"].name: dict([down])}
        specs: dict[str, Spec] = {}
        for key, tensor in self.form.adapter.checkpoint.tensors.items():
            specs |= successors.get(key, {key: Spec(self._type(key, tensor.dtype), tensor.shape)})
        return specs

    def _type(self, key: str, own: DType) -> DType:
        """An alpha changes its type only if it keeps its value."""
        dtype, constant = self.form.dtype, self.revision.constants.get(key)
        if not dtype or not (own.holds_weights or constant is not None):
            return own
        if constant is None or constant.to(dtype.native).item() == constant.item():
            return dtype
        return DTYPES[str(constant.dtype).removeprefix("torch.")]

    def arrangement(self, renewed: Mapping[str, str] | None = None) -> Arrangement:
        """`renewed` are the hashes, whose length is known before their values are."""
        metadata = self.metadata(renewed)
        tensors = Tensors(self.specs, metadata=metadata)
        source = self.form.adapter.checkpoint
        if envelope := self.revision.envelope:
            source = replace(source, shards=(replace(source.shards[0], envelope=envelope),))
        return arrange(self._as_loaders_name_it(source), tensors, self.form.path)

    def _as_loaders_name_it(self, source: Checkpoint) -> Checkpoint:
        """In a folder, a loader finds an adapter's weights by one name alone."""
        adapter, (first, *others) = self.form.adapter, source.shards
        if self.revision.config is not None:
            stem = "adapters" if adapter.dialect == "mlx" else "adapter_model"
        elif adapter.dialect == "diffusers" and not first.file:
            stem = "pytorch_lora_weights"
        else:
            return source
        if first.name == f"{stem}.bin":
            return source
        first = replace(first, name=f"{stem}.safetensors", envelope=None)
        if source.index_name:  # no loader of adapters reads shards
            return replace(
                source, shards=(replace(first, tensors=source.tensors),), index_name=None
            )
        return replace(source, shards=(first, *others))

    def metadata(self, renewed: Mapping[str, str] | None) -> dict[str, str]:
        old = self.revision.metadata or self.form.adapter.checkpoint.metadata
        current = {key: value for key, value in old.items() if key not in hashes.KEYS}
        return current | dict(hashes.placeholders(old) if renewed is None else renewed)

    @property
    def size_bytes(self) -> int:
        """Of the weights file, with its header."""
        return sum(plan.size_bytes for plan in self.arrangement().plans.values())
