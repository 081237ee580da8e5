"""Defines `lorafold.resize`, which lowers an adapter's ranks, and its report."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.bases import open_base, other_base_warning
from lorafold.adapters.files import ConfigSource
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.dialects.reading import open_adapter
from lorafold.dialects.single_file.pairs import as_lora_pairs
from lorafold.errors import UnsupportedError, UsageError
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.matching.packed import may_be_convolution
from lorafold.merging.base_weights import on_base
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.methods.transforms import WeightLoader
from lorafold.models.model import Model
from lorafold.operations.calls import operation
from lorafold.operations.inputs import parse_hints
from lorafold.operations.resize.calibrating import Calibration
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.methods import ResizeMethod
from lorafold.resizing.modules import resize_modules_of
from lorafold.resizing.outcomes import relative_error
from lorafold.resizing.reducer import RankReducer, ResizedAdapter
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class ResizeReport(WrittenAdapter):
    """The report of `resize`: the written adapter, and how it compares with a plain SVD."""

    adapter: str
    dialect: str
    method: str
    size_before_bytes: int
    svd_error: float  # under --method svd, at the same ranks
    kl: float | None  # from the unreduced adapter, on the text of --evaluate
    svd_kl: float | None  # the same for a plain SVD at these ranks


@operation
def resize(
    adapter: Source,
    output: str | os.PathLike[str] | None = None,
    *,
    rank: int | None = None,
    conv_rank: int | None = None,
    max_size: int | str | None = None,
    max_error: float | None = None,
    rule: str | None = None,
    pad: bool = False,
    method: str = "svd",
    density: float | None = None,
    seed: int = 0,
    base: Source | None = None,
    calibrate: TextSource | Iterable[TextSource] | None = None,
    evaluate: TextSource | None = None,
    windows: int = 32,
    window_tokens: int = 256,
    tokenizer: str | os.PathLike[str] | None = None,
    config: ConfigSource | None = None,
    fused_parts: str | Iterable[int] | None = None,
    initial: Source | None = None,
    fan_in_fan_out: bool | None = None,
    qkv_order: str | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> ResizeReport:
    """Lowers an adapter's ranks, and writes it in the dialect that it was read in.

    `adapter` and `base` may each be a file, a folder, a Hub reference or a state dict. With no
    `output`, the report carries the tensors, and the config or metadata that go with them.
    `progress` is called with a stage, the bytes done and the bytes in all. The other options are
    those of the command line.

    Raises `LorafoldError`, and then leaves no output.
    """
    rank_target = RankTarget.parse(rank, conv_rank, max_size, max_error, rule)
    if rank_target == RankTarget() and not pad:
        raise UsageError("say how small: give --rank, --max-size, --max-error or --rule")
    request = OutputRequest.parse(
        output, dtype=dtype, force=force, dry_run=dry_run, is_adapter=True
    )
    run = RunOptions.parse(device=device, workers=workers, progress=progress)
    writer = AdapterWriter(rank_target=rank_target, request=request, run=run, pad=pad, seed=seed)
    texts = CalibrationOptions.parse(
        calibrate=calibrate,
        evaluate=evaluate,
        tokenizer=tokenizer,
        windows=windows,
        window_tokens=window_tokens,
        device=device,
    )
    hints = parse_hints(config, fused_parts, initial, qkv_order)
    chosen = ResizeMethod(name=method, density=density, seed=seed)
    _require_compatible(chosen, rank_target, texts, has_base=base is not None)
    request.check([*hints.paths, *texts.paths])

    source = open_adapter(adapter, HubAccess(progress=progress), hints)
    return resize_opened(
        source, writer, chosen, base=base, fan_in_fan_out=fan_in_fan_out, texts=texts
    )


def resize_opened(
    source: Adapter,
    writer: AdapterWriter,
    method: ResizeMethod,
    *,
    base: Source | None = None,
    fan_in_fan_out: bool | None = None,
    texts: CalibrationOptions | None = None,
) -> ResizeReport:
    """Resizes an adapter that is open already, and returns the report. `resize` ends in this."""
    _require_resizable(source, has_base=base is not None)
    prepared = _prepare(
        source, base, fan_in_fan_out, texts if texts and texts.paths else None, writer
    )
    reduced = _reduce(prepared, method, writer)
    origin = writer.mirrored(source, prepared.warnings())
    return ResizeReport(
        **vars(writer.store(reduced.result, origin, plain_svd=reduced.plain_svd)),
        adapter=source.label,
        dialect=source.dialect,
        method=method.name,
        size_before_bytes=source.checkpoint.size_bytes,
        svd_error=relative_error(reduced.plain_svd),
        kl=reduced.kl,
        svd_kl=reduced.svd_kl,
    )


@dataclass(frozen=True)
class _PreparedAdapter:
    """An adapter that is ready to be reduced, with what any `--base` contributes."""

    adapter: Adapter
    model: Model | None
    bases: dict[Module, WeightLoader]  # they read each module's weight in the base
    calibration: Calibration | None

    def warnings(self) -> list[str]:
        """Returns the warnings about the texts that have run, and about a base of another name."""
        other_base = other_base_warning(self.adapter, self.model) if self.model else None
        of_texts = self.calibration.session.warnings if self.calibration else ()
        return [*of_texts, *filter(None, [other_base])]


@dataclass(frozen=True)
class _ReducedAdapter:
    """An adapter's new factors, beside those of a plain SVD at the same ranks."""

    result: ResizedAdapter
    plain_svd: ResizedAdapter  # is `result` itself, unless that is random or calibrated
    kl: float | None = None  # from the unreduced adapter, on the text of --evaluate
    svd_kl: float | None = None


def _prepare(
    source: Adapter,
    base: Source | None,
    fan_in_fan_out: bool | None,
    texts: CalibrationOptions | None,
    writer: AdapterWriter,
) -> _PreparedAdapter:
    """Opens any base, matches the adapter to it, and checks the output against both."""
    progress, model, calibration = writer.run.runner.progress, None, None
    loaders: dict[Module, WeightLoader] = {}
    kernels: dict[Module, tuple[int, ...]] = {}
    if base is not None:
        access = HubAccess(download=source.reads_base or bool(texts), progress=progress)
        model = open_base(base, source, access)
    adapter = without_frozen_base(source, model)
    if model:
        adapter, loaders, kernels = on_base(model, adapter, fan_in_fan_out)
    if model and texts:
        calibration = Calibration(model, adapter, texts, fan_in_fan_out, progress)
    writer.request.check([*source.checkpoint.paths, *(model.checkpoint.paths if model else ())])

    stored, adapter = adapter.modules, as_lora_pairs(adapter, kernels)
    bases = {new: loaders[old] for old, new in zip(stored, adapter.modules, strict=True) if loaders}
    return _PreparedAdapter(adapter, model, bases, calibration)


def _reduce(
    prepared: _PreparedAdapter, method: ResizeMethod, writer: AdapterWriter
) -> _ReducedAdapter:
    """Chooses the ranks and computes the factors, and runs any texts through the model."""
    if method.is_random:
        took_effect("seed")
    adapter, calibration = prepared.adapter, prepared.calibration
    modules = resize_modules_of(adapter, writer.run.device, prepared.bases)
    plain = reducer = RankReducer(modules, writer.run.runner)
    options = writer.output_options(adapter, writer.rank_target.highest(modules))
    with calibration.session.started(writer.request.path) if calibration else nullcontext():
        if calibration and calibration.texts.calibrate:
            reducer = replace(plain, resizables=calibration.weighted(modules))
        result = plain_svd = reducer.sized(options, writer.rank_target, method)
        if method.is_random or reducer is not plain:
            kept = {each.module: plan.kept for each, plan in result.plan.module_plans.items()}
            ranks = {each: kept[each.module] for each in modules}
            plain_svd = plain.at(options, ranks, ResizeMethod())
        if not (calibration and calibration.texts.evaluate):
            return _ReducedAdapter(result, plain_svd)
        kl = svd_kl = calibration.divergence(result, "Evaluating the result")
        if plain_svd is not result:
            svd_kl = calibration.divergence(plain_svd, "Evaluating the plain SVD")
    return _ReducedAdapter(result, plain_svd, kl, svd_kl)


def _require_compatible(
    method: ResizeMethod, rank_target: RankTarget, texts: CalibrationOptions, has_base: bool
) -> None:
    """Refuses options that cannot go together."""
    bounds_error = rank_target.max_error is not None
    if method.is_random and bounds_error:
        raise UsageError(f"--method {method.name} cannot keep to a --max-error; use svd")
    if texts.paths and not has_base:
        raise UsageError("--calibrate and --evaluate run the model, so they need --base")
    if texts.calibrate and (method.is_random or bounds_error):
        raise UsageError("--calibrate goes with --method svd, and --rank, --max-size or --rule")


def _require_resizable(adapter: Adapter, has_base: bool) -> None:
    """Refuses an adapter that has no factors, or that cannot be understood without its base."""
    adapter.require_usable()
    if not resize_modules_of(adapter) and not any(m.is_of_other_method for m in adapter.modules):
        raise UnsupportedError(f"{adapter.label} has no low-rank module to resize")
    others = as_lora_pairs(adapter, dict.fromkeys(adapter.modules, ())).modules
    if other := next((module for module in others if module.is_of_other_method), None):
        raise UnsupportedError(
            f"{adapter.label} is {other.kind}, which resize cannot write in its own dialect; "
            f"`lorafold convert` with {'--base and ' * other.needs_base}--rank turns it into "
            "plain LoRA"
        )
    dependent = next((module for module in adapter.modules if module.needs_base), None)
    if dependent and not has_base:
        named = f" (it names {adapter.training.base})" if adapter.training.base else ""
        raise UnsupportedError(
            f"{adapter.label} is {'DoRA' if dependent.dora else dependent.kind}, whose effect "
            f"depends on the base; pass that as --base{named}"
        )
    if not has_base and (unsure := next(filter(may_be_convolution, adapter.modules), None)):
        raise UnsupportedError(
            f"{adapter.label}: {unsure.name} has the shapes of a convolution, whose rank loralib "
            "counts in kernels; pass the base as --base, which shows its kernel"
        )
