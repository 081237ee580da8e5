"""Stores a resized adapter in its dialect's files, or returns it as tensors."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from lorafold.adapters.files import PEFT_CONFIG
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.execution.outputs import write_files, write_memory
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import copies
from lorafold.linalg.precision import Precision
from lorafold.methods.matrices import LazyMatrix
from lorafold.quantisation.rounding import cast_checked
from lorafold.resizing.plans import AdapterPlan
from lorafold.resizing.reducer import ResizedAdapter
from lorafold.storage import hashes
from lorafold.storage.containers import container_for
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File, json_bytes
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import CHUNK_ELEMENTS, LazyTensor


def require_room_for_scales(plan: AdapterPlan, destination: Destination) -> None:
    """Refuses an output that could not hold the adapter's scales, or would be misread."""
    label = plan.output_options.adapter.label
    if (
        plan.output_options.adapter.checkpoint.is_gguf
        and plan.output_options.dtype == DTYPES["float64"]
    ):
        raise UsageError("llama.cpp loads no float64 adapter; use --dtype float32")
    names = [*plan.scale_settings.texts, *[PEFT_CONFIG] * (plan.scale_settings.config is not None)]
    if names and destination.is_file:
        raise UsageError(
            f"the result keeps its scale in {names[-1]}, so the output must be a folder, "
            f"not the file {destination.label}"
        )
    if (sign := plan.scale_settings.misleading_file) and destination.path.with_name(sign).exists():
        raise UsageError(
            f"{destination.label} would be read as a PiSSA adapter, which it no longer is, because "
            f"{sign} lies beside it; write it to another folder"
        )
    if (needed := plan.scale_settings.container) and container_for(destination.path) not in (
        needed,
        None,
    ):
        raise UsageError(
            f"the output must end in {needed.endings[0]}, since no other kind of file holds the "
            f"scale of {label}"
        )


@dataclass(frozen=True, eq=False)
class _RetypedTensor(LazyTensor):
    """Another tensor's values in this one's type, rounded as they are read."""

    source: LazyTensor

    @property
    def identity(self) -> Hashable:
        return self.source.identity, self.dtype

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        return (cast_checked(c, self.dtype, self.name) for c in self.source.chunks(elements, step))


def tensors_of(result: ResizedAdapter) -> dict[str, LazyTensor]:
    """Returns every tensor of the output by key. Unchanged ones stay in the input until copied."""
    plan, adapter = result.plan, result.plan.output_options.adapter
    fresh = {key: in_memory(key, value) for key, value in plan.scale_settings.constants.items()}
    for reduction in result.reductions.values():
        fresh |= reduction.tensors
    for module, gain in plan.scale_settings.rescale.items():
        if bias := module.tensors.get("bias"):
            values = gain * LazyMatrix.of(bias).load(Precision(double=True)).view(bias.shape)
            fresh[bias.name] = in_memory(bias.name, values)
    tensors, stored = {}, adapter.checkpoint.tensors
    for key, spec in plan.specs.items():
        tensor = fresh[key] if key in fresh else stored[key]
        if tensor.dtype != spec.dtype:
            tensor = _RetypedTensor(spec.dtype, tensor.shape, key, tensor.origin, tensor)
        tensors[key] = tensor
    return tensors


def store(
    result: ResizedAdapter,
    destination: Destination | None,
    runner: Runner,
    files: Mapping[str, File] | None = None,
) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
    """Writes the adapter, and returns its tensors (only with no destination) and its header.

    `files` are copied beside it if the destination is a folder.
    """
    plan, tensors = result.plan, tensors_of(result)
    renewed = hashes.renewed(plan.metadata(None), tensors)
    if destination is None:
        _, values = write_memory(plan.specs, lambda key: copies(key, tensors[key]), runner)
        return values, plan.metadata(renewed)
    arrangement = plan.arrangement(renewed)
    if not destination.is_file:
        arrangement.texts.update(plan.scale_settings.texts)
        if plan.scale_settings.config is not None:
            arrangement.texts[PEFT_CONFIG] = json_bytes(plan.scale_settings.config)
        others = plan.output_options.adapter.checkpoint.side_files()[0] | dict(files or {})
        arrangement.copies.update({n: f for n, f in others.items() if n not in arrangement.texts})
    write_files(destination, arrangement, lambda key: copies(key, tensors[key]), runner)
    return None, plan.metadata(renewed)
