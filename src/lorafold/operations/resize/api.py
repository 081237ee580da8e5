"""`lorafold.resize`."""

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
from lorafold.matching.packed import may_be_convolution
from lorafold.merging.base_weights import on_base
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.methods.transforms import WeightLoader
from lorafold.operations.calls import operation
from lorafold.operations.inputs import hints_of
from lorafold.operations.resize.calibrating import Calibration
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing.methods import ResizeMethod
from lorafold.resizing.modules import resize_modules_of
from lorafold.resizing.outcomes import relative_error
from lorafold.resizing.reducer import RankReducer
from lorafold.resizing.sizing import RankTarget
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class ResizeReport(WrittenAdapter):
    adapter: str
    dialect: str
    method: str
    size_before_bytes: int
    svd_error: float  # under --method svd, at the same ranks
    kl: float | None  # from the unreduced adapter, on the text of --evaluate
    svd_kl: float | None  # likewise without calibration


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
    writer = AdapterWriter.of(
        rank_target,
        output,
        dtype,
        device,
        progress,
        force=force,
        workers=workers,
        pad=pad,
        seed=seed,
        dry_run=dry_run,
    )
    texts = CalibrationOptions.parse(calibrate, evaluate, tokenizer, windows, window_tokens, device)
    hints, chosen = (
        hints_of(config, fused_parts, initial, qkv_order),
        ResizeMethod(method, density, seed),
    )
    if chosen.is_random and max_error is not None:
        raise UsageError(f"--method {method} cannot keep to a --max-error; use svd")
    if texts.paths and base is None:
        raise UsageError("--calibrate and --evaluate run the model, so they need --base")
    if texts.calibrate and (chosen.is_random or max_error is not None):
        raise UsageError("--calibrate goes with --method svd, and --rank, --max-size or --rule")
    writer.check([*hints.paths, *texts.paths])
    source = open_adapter(adapter, HubAccess(progress=progress), hints)
    return resize_opened(
        source, writer, chosen, base, fan_in_fan_out, texts if texts.paths else None
    )


def resize_opened(
    source: Adapter,
    writer: AdapterWriter,
    method: ResizeMethod,
    base: Source | None = None,
    fan_in_fan_out: bool | None = None,
    texts: CalibrationOptions | None = None,
) -> ResizeReport:
    _require_resizable(source, has_base=base is not None)
    if method.is_random:
        took_effect("seed")
    progress, model, calibration = writer.runner.progress, None, None
    loaders: dict[Module, WeightLoader] = {}
    kernels: dict[Module, tuple[int, ...]] = {}
    if base is not None:
        model = open_base(base, source, HubAccess(source.reads_base or bool(texts), progress))
    adapter = without_frozen_base(source, model)
    if model:
        adapter, loaders, kernels = on_base(model, adapter, fan_in_fan_out)
        calibration = (
            Calibration(model, adapter, texts, fan_in_fan_out, progress) if texts else None
        )
    writer.check([*source.checkpoint.paths, *(model.checkpoint.paths if model else ())])

    stored, adapter = adapter.modules, as_lora_pairs(adapter, kernels)
    bases = {new: loaders[old] for old, new in zip(stored, adapter.modules, strict=True) if loaders}
    reducer = RankReducer(resize_modules_of(adapter, writer.device, bases), writer.runner)
    output_options = writer.output_options(adapter, writer.rank_target.highest(reducer.resizables))
    kl = svd_kl = None
    with calibration.session.started(writer.path) if calibration else nullcontext():
        chosen = reducer
        if calibration and texts and texts.calibrate:
            chosen = replace(reducer, resizables=calibration.weighted(reducer.resizables))
        result = best = chosen.sized(output_options, writer.rank_target, method)
        if method.is_random or chosen is not reducer:
            kept = {
                s.module: module_plan.kept for s, module_plan in result.plan.module_plans.items()
            }
            best = reducer.at(
                output_options, {s: kept[s.module] for s in reducer.resizables}, ResizeMethod()
            )
        if calibration and texts and texts.evaluate:
            kl = svd_kl = calibration.divergence(result, "Evaluating the result")
            if best is not result:
                svd_kl = calibration.divergence(best, "Evaluating the plain SVD")

    warnings = list(calibration.session.warnings if calibration else ())
    warnings += filter(None, [other_base_warning(adapter, model)] if model else [])
    return ResizeReport(
        adapter=source.label,
        dialect=source.dialect,
        method=method.name,
        size_before_bytes=source.checkpoint.size_bytes,
        svd_error=relative_error(best),
        kl=kl,
        svd_kl=svd_kl,
        **writer.store(result, best, writer.mirrored(source, warnings)),
    )


def _require_resizable(adapter: Adapter, has_base: bool) -> None:
    adapter.require_usable()
    if not resize_modules_of(adapter) and not any(m.is_of_other_method for m in adapter.modules):
        raise UnsupportedError(f"{adapter.label} has no low-rank module to resize")
    others = as_lora_pairs(adapter, dict.fromkeys(adapter.modules, ())).modules
    if other := next((module for module in others if module.is_of_other_method), None):
        raise UnsupportedError(
            f"{adapter.label} is {other.kind}, which has no rank to lower; `lorafold convert` with "
            "--base and --rank turns it into plain LoRA"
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
