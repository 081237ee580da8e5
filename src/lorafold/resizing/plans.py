"""Works out what follows from an adapter's ranks alone: its keys, shapes, scales and file size."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath

from lorafold.adapters.adapter import Adapter, ScaleSettings
from lorafold.resizing.modules import ResizeModule
from lorafold.storage import hashes
from lorafold.storage.arrangement import OutputLayout, OutputTensors, arrange
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.storage.tensors import TensorSpec

KeptRanks = Mapping[ResizeModule, int]


@dataclass(frozen=True, kw_only=True)
class ModulePlan:
    """The rank, the rescaling and the stored tensors that one module gets in the output."""

    kept: int
    rank: int  # with any padding
    gain: float  # by which its product is multiplied, to make up for a change of scale
    dtype: DType | None
    specs: dict[str, TensorSpec]  # of the new `up` and `down`, by key; none if the stored ones stay


@dataclass(frozen=True)
class OutputOptions:
    """An adapter with the path, type and padding that it is to be stored with, at any ranks."""

    adapter: Adapter
    path: PurePath = PurePath("folder")
    dtype: DType | None = None
    pad: bool = False

    def plan(self, kept: KeptRanks) -> AdapterPlan:
        """Returns the plan of the output at those ranks, without computing any factor."""
        kept = self._shared(kept)
        top = max(kept.values(), default=0)
        ranks = {resizable.module: top if self.pad else rank for resizable, rank in kept.items()}
        scale_settings = self.adapter.plan_resized(self.adapter, ranks, self.pad)
        module_plans = {
            s: self._module_plan(s, rank, ranks[s.module], scale_settings)
            for s, rank in kept.items()
        }
        return AdapterPlan(self, scale_settings, module_plans)

    def _shared(self, kept: KeptRanks) -> KeptRanks:
        """Gives one rank to modules that share a name in the config, or are tied."""
        groups: dict[object, list[ResizeModule]] = {}
        for resizable in kept:
            tied = self.adapter.training.keeps_ties and resizable.module.is_token_table
            groups.setdefault(tied or resizable.module.name, []).append(resizable)
        return {s: max(kept[other] for other in group) for group in groups.values() for s in group}

    def _module_plan(
        self, resizable: ResizeModule, kept: int, rank: int, scale_settings: ScaleSettings
    ) -> ModulePlan:
        module = resizable.module
        gain, stored = (
            scale_settings.rescale.get(module, 1.0),
            (module.tensors[r] for r in ("up", "down")),
        )
        keys = scale_settings.keys.get(module) or [tensor.name for tensor in stored]
        specs = dict(zip(keys, resizable.specs(rank, self.dtype), strict=True))
        same_types = all(self.dtype in (None, t.dtype) for t in module.tensors.values() if t.shape)
        same_form = resizable.is_self_contained and module not in scale_settings.keys
        if kept == rank == module.rank and gain == 1 and same_types and same_form:
            specs = {}
        return ModulePlan(kept=kept, rank=rank, gain=gain, dtype=self.dtype, specs=specs)


@dataclass(frozen=True)
class AdapterPlan:
    """An output adapter at chosen ranks, complete but for the values of its new factors."""

    output_options: OutputOptions
    scale_settings: ScaleSettings
    module_plans: dict[ResizeModule, ModulePlan]

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The type and shape of every output tensor by its key, in the order of the input."""
        successors: dict[str, dict[str, TensorSpec]] = {}
        for resizable, module_plan in self.module_plans.items():
            if module_plan.specs:
                tensors, (up, down) = resizable.module.tensors, module_plan.specs.items()
                successors |= {tensors[role].name: {} for role in resizable.factor_roles}
                successors |= {tensors["up"].name: dict([up]), tensors["down"].name: dict([down])}
        specs: dict[str, TensorSpec] = {}
        for key, tensor in self.output_options.adapter.checkpoint.tensors.items():
            specs |= successors.get(
                key, {key: TensorSpec(self._type(key, tensor.dtype), tensor.shape)}
            )
        return specs

    def _type(self, key: str, own: DType) -> DType:
        """Returns a tensor's output type. An alpha changes type only if it keeps its value."""
        dtype, constant = self.output_options.dtype, self.scale_settings.constants.get(key)
        if not dtype or not (own.holds_weights or constant is not None):
            return own
        if constant is None or constant.to(dtype.native).item() == constant.item():
            return dtype
        return DTYPES[str(constant.dtype).removeprefix("torch.")]

    def arrangement(self, renewed: Mapping[str, str] | None = None) -> OutputLayout:
        """Returns the layout of the output's files, down to the offset of each tensor.

        `renewed` are the header's new hashes. Without them, placeholders of their length stand in.
        """
        metadata = self.metadata(renewed)
        tensors = OutputTensors(self.specs, metadata=metadata)
        source = self.output_options.adapter.checkpoint
        if envelope := self.scale_settings.envelope:
            source = replace(source, shards=(replace(source.shards[0], envelope=envelope),))
        return arrange(self._as_loaders_name_it(source), tensors, self.output_options.path)

    def _as_loaders_name_it(self, source: Checkpoint) -> Checkpoint:
        """Names the weights file as the loader of a folder expects it."""
        stem, (first, *others) = self.scale_settings.weights_stem, source.shards
        if not stem or first.name == f"{stem}.bin":
            return source
        first = replace(first, name=f"{stem}.safetensors", envelope=None)
        if source.index_name:  # no loader of adapters reads shards
            return replace(
                source, shards=(replace(first, tensors=source.tensors),), index_name=None
            )
        return replace(source, shards=(first, *others))

    def metadata(self, renewed: Mapping[str, str] | None) -> dict[str, str]:
        """Returns the output's header, with the `renewed` hashes or placeholders for them."""
        old = self.scale_settings.metadata or self.output_options.adapter.checkpoint.metadata
        current = {key: value for key, value in old.items() if key not in hashes.KEYS}
        return current | dict(hashes.placeholders(old) if renewed is None else renewed)

    @property
    def size_bytes(self) -> int:
        """The exact size of the output's weights file, with its header."""
        return sum(plan.size_bytes for plan in self.arrangement().plans.values())
