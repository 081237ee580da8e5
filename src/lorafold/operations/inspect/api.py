"""Defines `lorafold.inspect`, which describes an adapter or a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.bases import other_base_warning
from lorafold.adapters.files import ADAPTER_WEIGHTS_NAMES, ConfigSource
from lorafold.architectures.core.blocks import BlockOrder, block_and_role, natural
from lorafold.call_log import took_effect
from lorafold.dialects.peft.live import LiveModel, is_live_model
from lorafold.dialects.reading import read_adapter
from lorafold.dialects.whole_models import open_given_base
from lorafold.errors import LorafoldError, NotAnAdapterError, UsageError
from lorafold.matching.adapters import MatchedAdapter, bind_to_base, match_adapters
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Selection
from lorafold.merging.merged_model import plan_merged_model
from lorafold.merging.planning import MergeOptions
from lorafold.methods.updates import NoUpdate
from lorafold.models.decoding import decoded
from lorafold.models.model import Model, model_of
from lorafold.operations.calls import operation
from lorafold.operations.each.api import with_each
from lorafold.operations.inputs import parse_hints
from lorafold.operations.inspect.identity import named_base, with_adapter_family, with_model_family
from lorafold.operations.inspect.listing import list_each
from lorafold.operations.inspect.report import Fit, InspectedModule, InspectReport, ShardSummary
from lorafold.operations.named_adapters import parse_adapter
from lorafold.publishing.stamps import read_provenance
from lorafold.quantisation.schemes import quantisation
from lorafold.storage import checkpoints
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.pipelines import open_weights
from lorafold.storage.sources import Source


@with_each(list_each)
@operation
def inspect(
    path: Source | LiveModel,
    *,
    base: Source | None = None,
    spectrum: bool = False,
    config: ConfigSource | None = None,
    fused_parts: str | Iterable[int] | None = None,
    initial: Source | None = None,
    fan_in_fan_out: bool | None = None,
    qkv_order: str | None = None,
    progress: Progress | None = None,
) -> InspectReport:
    """Describes an adapter or a model from its headers and configs.

    `path` and `base` may each be a file, a folder, a Hub reference or a state dict. `path` may also
    be a `PeftModel`. `base` adds whether the adapter fits it. Only `spectrum` reads the factors, or
    downloads them.

    With `each=True`, `path` is a folder of adapters, and the result is an `EachReport` that lists
    them, marks duplicates, and names the files that cannot be read.

    Raises `LorafoldError`.
    """
    source = parse_adapter(path).source if is_live_model(path) else cast(Source, path)
    access = HubAccess(download=spectrum, progress=progress)
    checkpoint = open_weights(source, access, (*ADAPTER_WEIGHTS_NAMES, *checkpoints.WEIGHTS_NAMES))
    hints = parse_hints(config, fused_parts, initial, qkv_order)
    try:
        adapter = read_adapter(checkpoint, access, hints)
    except NotAnAdapterError as error:
        if spectrum or base is not None:
            raise UsageError(f"--base, --spectrum and --plot need an adapter: {error}") from error
        model = decoded(model_of(checkpoint))
        return with_model_family(_of_model(model), model)

    ordered = sorted(adapter.modules, key=lambda module: natural(module.name))
    entries = {module: _entry(module) for module in ordered}
    report = _of_adapter(adapter, checkpoint, entries, spectrum)
    report = with_adapter_family(report, adapter, checkpoint)
    if base is not None:
        model = open_given_base(base, adapter, HubAccess(download=False))
        fit, warnings = _fit(adapter, model, fan_in_fan_out)
        report = replace(report, fit=fit, warnings=(*report.warnings, *warnings))
    if spectrum:
        from lorafold.operations.inspect.spectra import with_spectra  # spares start-up time

        report = with_spectra(report, adapter, entries, progress, source)
    return report


def _of_adapter(
    adapter: Adapter,
    checkpoint: Checkpoint,
    entries: Mapping[Module, InspectedModule],
    spectrum: bool,
) -> InspectReport:
    of_modules = {tensor.name for module in entries for tensor in module.tensors.values()}
    return replace(
        _of_files(checkpoint, "adapter"),
        dialect=adapter.dialect,
        trained_on=adapter.training.base or named_base(checkpoint.metadata),
        modules=tuple(entries.values()),
        extra_tensors=tuple(key for key in adapter.checkpoint.tensors if key not in of_modules),
        warnings=tuple(_warnings(adapter, spectrum)),
    )


def _of_files(checkpoint: Checkpoint, kind: str) -> InspectReport:
    """Returns a report with only what the headers show: sizes, types, shards and metadata."""
    dtypes = Counter[str]()
    for tensor in {tensor.identity: tensor for tensor in checkpoint.tensors.values()}.values():
        dtypes[tensor.dtype.name] += tensor.count
    return InspectReport(
        source=checkpoint.label,
        kind=kind,
        size_bytes=checkpoint.size_bytes,
        parameters=dtypes.total(),
        dtypes=dict(dtypes.most_common()),
        shards=tuple(ShardSummary(s.name, len(s.tensors), s.size_bytes) for s in checkpoint.shards),
        metadata=checkpoint.metadata,
        recipe=read_provenance(checkpoint),
    )


def _of_model(model: Model) -> InspectReport:
    name = model.architecture or model.config.get("_class_name") or model.model_type
    name = model.checkpoint.gguf_field("general.architecture") or name
    files = _of_files((model.stored or model).checkpoint, "model")
    return replace(
        files,
        parameters=_of_files(model.checkpoint, "model").parameters,
        architecture=str(name) or None,
        blocks=len(BlockOrder(model.weights).ordered),
        quantisation=quantisation(model),
    )


def _entry(module: Module) -> InspectedModule:
    (block, role), scale = block_and_role(module.name), module.scale
    return InspectedModule(
        name=module.name,
        kind=module.kind,
        block=block or None,
        role=role,
        shape=module.update.shape,
        rank=module.rank,
        alpha=scale.alpha,
        scale=scale.value,
        scale_source=scale.source,
    )


def _warnings(adapter: Adapter, spectrum: bool) -> Iterator[str]:
    yield from adapter.warnings
    if adapter.unsupported_reason:
        yield adapter.unsupported_reason
    if spectrum and adapter.needs_base:
        has_no_factors = any(isinstance(module.update, NoUpdate) for module in adapter.modules)
        command = (
            "convert --dry-run --base BASE --rank N"
            if has_no_factors
            else "resize --dry-run --base BASE --rank N"
        )
        cause = "the spectrum is that of the stored factors, but this adapter's effect also depends"
        if has_no_factors:
            cause = "this adapter has no spectrum of its own, since its effect depends"
        yield f"{cause} on the base; `lorafold {command}` gives the error of the whole effect"


def _fit(adapter: Adapter, model: Model, fan_in_fan_out: bool | None) -> tuple[Fit, Sequence[str]]:
    """Plans the merge as `merge` does, and returns how it fits with that plan's warnings.

    An alpha that the files leave open is no fault of the base, so the plan supposes one.
    """
    open_scale = next((m.scale for m in adapter.modules if m.scale.value is None), None)
    schedule = Schedule.parse(1, 1 if open_scale else None, "block", None)
    options = MergeOptions(schedule=schedule, selection=Selection(), fan_in_fan_out=fan_in_fan_out)
    problem, warnings = None, tuple(filter(None, [other_base_warning(adapter, model)]))
    matched_adapter = MatchedAdapter(adapter=adapter)
    try:
        merged = plan_merged_model(model, [(adapter, 1.0)], options)
        matched_adapter = merged.plan.applied_adapters[0].matched_adapter
        warnings = merged.plan.warnings
        merged.files.require_loadable()
    except LorafoldError as error:
        problem = str(error)
        took_effect("fan_in_fan_out")  # it may well be needed once this is mended
        with suppress(LorafoldError):
            bound_model, adapters = bind_to_base(model, [adapter])
            (matched_adapter,), _ = match_adapters(
                bound_model, adapters, options.selection, options.fan_in_fan_out
            )
    if open_scale:
        warnings += (f"{open_scale.source}; merge refuses it until you pass that value as --alpha",)
    changed = {name for match in matched_adapter.matches for name in match.targets}
    changed |= {matched.target for matched in matched_adapter.replacements}
    fit = Fit(
        base=model.label,
        fits=problem is None,
        weights_changed=len(changed),
        unmatched=tuple(matched_adapter.unmatched),
        problem=problem,
    )
    return fit, warnings
