"""Stores a result in the dialect and container that it was read in."""

from __future__ import annotations

from collections.abc import Mapping

from lorafold.adapters.files import PEFT_CONFIG
from lorafold.deferred import torch
from lorafold.errors import UsageError
from lorafold.execution.outputs import write_files, write_memory
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.execution.tasks import copies
from lorafold.linalg.precision import Arithmetic
from lorafold.methods.matrices import Matrix
from lorafold.quantisation.rounding import narrowed
from lorafold.resizing.plans import Draft
from lorafold.resizing.reducer import Result
from lorafold.storage import hashes
from lorafold.storage.containers import container_for
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File, json_bytes
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import Stored


def require_room_for_scales(draft: Draft, destination: Destination) -> None:
    label = draft.form.adapter.label
    if draft.form.adapter.checkpoint.is_gguf and draft.form.dtype == DTYPES["float64"]:
        raise UsageError("llama.cpp loads no float64 adapter; use --dtype float32")
    names = [*draft.revision.texts, *[PEFT_CONFIG] * (draft.revision.config is not None)]
    if names and destination.is_file:
        raise UsageError(
            f"the result keeps its scale in {names[-1]}, so the output must be a folder, "
            f"not the file {destination.label}"
        )
    if (sign := draft.revision.misleading) and destination.path.with_name(sign).exists():
        raise UsageError(
            f"beside {sign}, {destination.label} would pass for PiSSA, which it no longer is; "
            "write it to another folder"
        )
    if (needed := draft.revision.container) and container_for(destination.path) not in (
        needed,
        None,
    ):
        raise UsageError(
            f"the output must end in {needed.endings[0]}, which alone holds the scale of {label}"
        )


def tensors_of(result: Result) -> dict[str, Stored]:
    """New values are in memory; the rest stay in the input until they are copied."""
    draft, adapter = result.draft, result.draft.form.adapter
    fresh = dict(draft.revision.constants)
    for reduction in result.reductions.values():
        fresh |= reduction.tensors
    for module, gain in draft.revision.gains.items():
        if bias := module.tensors.get("bias"):
            fresh[bias.name] = gain * Matrix.of(bias).load(Arithmetic(double=True)).view(bias.shape)
    tensors = {}
    for key, spec in draft.specs.items():
        tensor = in_memory(key, fresh[key]) if key in fresh else adapter.checkpoint.tensors[key]
        if tensor.dtype != spec.dtype:
            tensor = in_memory(key, narrowed(tensor.load(), spec.dtype, key))
        tensors[key] = tensor
    return tensors


def store(
    result: Result,
    destination: Destination | None,
    runner: Runner,
    files: Mapping[str, File] | None = None,
) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
    """The tensors, if there is no destination, and the header's metadata."""
    draft, tensors = result.draft, tensors_of(result)
    renewed = hashes.renewed(draft.metadata(None), tensors)
    if destination is None:
        _, values = write_memory(draft.specs, lambda key: copies(key, tensors[key]), runner)
        return values, draft.metadata(renewed)
    arrangement = draft.arrangement(renewed)
    if not destination.is_file:
        arrangement.texts.update(draft.revision.texts)
        if draft.revision.config is not None:
            arrangement.texts[PEFT_CONFIG] = json_bytes(draft.revision.config)
        others = draft.form.adapter.checkpoint.side_files()[0] | dict(files or {})
        arrangement.copies.update({n: f for n, f in others.items() if n not in arrangement.texts})
    write_files(destination, arrangement, lambda key: copies(key, tensors[key]), runner)
    return None, draft.metadata(renewed)
