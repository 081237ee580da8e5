"""Tells which model family an adapter or a base belongs to, for the report of `inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.families import detect_layout
from lorafold.architectures.core import diffusers_classes
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.identification import Identity, identify
from lorafold.architectures.core.name_tables import DIFFUSERS
from lorafold.models.declarations import declared_in
from lorafold.models.model import Model
from lorafold.operations.inspect.report import InspectReport
from lorafold.storage.checkpoints import Checkpoint

_TRANSFORMERS, _LLAMA_CPP = "transformers", "llama.cpp"  # the layouts of language models
_LLAMA_CPP_NAMES = ("blk.", "enc.blk.", "v.blk.", "token_embd.")


def with_model_family(report: InspectReport, model: Model) -> InspectReport:
    """Adds a base's family and layout, from its config where it has one."""
    declared = declared_in(model)
    if identity := _in_llama_cpp((model.stored or model).checkpoint):
        return _with(report, identity)
    if model.model_type and not declared.class_name:
        return _with(report, Identity((model.model_type,), _TRANSFORMERS))
    identity = identify(DetectedLayout.of(model.weights, model.label, declared=declared))
    if not identity.families and (name := model.checkpoint.gguf_field("general.architecture")):
        identity = Identity((str(name),))
    report = replace(report, architecture=report.architecture or declared.class_name)
    return _with(report, identity)


def with_adapter_family(
    report: InspectReport, adapter: Adapter, checkpoint: Checkpoint
) -> InspectReport:
    """Adds the family and the layout of an adapter's base, and the task that its config names."""
    return _with(replace(report, task=adapter.training.task), _identity_of(adapter, checkpoint))


def family_of(adapter: Adapter) -> str | None:
    """Returns the family of an adapter's base, as the report's field of that name has it."""
    return " or ".join(_identity_of(adapter, adapter.checkpoint).families) or None


def named_base(metadata: Mapping[str, str]) -> str | None:
    """Returns the base that a trainer named in a file's header, if any."""
    keys = ("ss_base_model_version", "modelspec.architecture")
    return next(filter(None, map(metadata.get, keys)), None)


def _identity_of(adapter: Adapter, checkpoint: Checkpoint) -> Identity:
    task, name = adapter.training.task, adapter.training.model_class
    identity = _in_llama_cpp(checkpoint)
    if not identity and name not in diffusers_classes.by_name() and (task or name):
        identity = Identity((name,) if name else (), _TRANSFORMERS)
    identity = identity or identify(detect_layout(adapter))
    if not identity.families and name:
        identity = Identity((diffusers_classes.title_of(name),), DIFFUSERS)
    return identity


def _in_llama_cpp(checkpoint: Checkpoint) -> Identity | None:
    """Returns a GGUF file's architecture, unless it is a diffusion model under its own names."""
    name = checkpoint.gguf_field("general.architecture")
    has_its_names = any(key.startswith(_LLAMA_CPP_NAMES) for key in checkpoint.tensors)
    return Identity((str(name),), _LLAMA_CPP) if name and has_its_names else None


def _with(report: InspectReport, identity: Identity) -> InspectReport:
    return replace(
        report,
        family=" or ".join(identity.families) or None,
        families=identity.families,
        layout=identity.layout,
        lookalikes=identity.lookalikes,
    )
