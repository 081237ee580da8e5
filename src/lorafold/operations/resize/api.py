"""`lorafold.resize`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.dialects.diffusion.kinds import WIDE_KINDS
from lorafold.adapters.files import PEFT_CONFIG, ConfigSource, Hints
from lorafold.adapters.reading import open_adapter
from lorafold.deferred import torch
from lorafold.errors import UnsupportedError, UsageError
from lorafold.execution.runner import Runner
from lorafold.execution.staging import Destination
from lorafold.linalg.arithmetic import choose_device
from lorafold.matching.reshaped import may_be_convolution
from lorafold.operations.bases import WeightLoader, on_base
from lorafold.operations.inputs import hints_of, open_base, other_base_warning
from lorafold.operations.resize import report, storing
from lorafold.operations.resize.blanks import with_pairs
from lorafold.operations.resize.calibrating import Calibration
from lorafold.operations.resize.drafts import Form
from lorafold.operations.resize.methods import Method
from lorafold.operations.resize.reducing import Reducer
from lorafold.operations.resize.report import ResizeReport
from lorafold.operations.resize.sizing import Sizing
from lorafold.operations.resize.subjects import subjects_of
from lorafold.operations.shrink.calibration.job import Settings, TextSource
from lorafold.storage.hub import Access, Progress
from lorafold.storage.sources import Source
from lorafold.weights.rounding import parse_dtype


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
    density: float = 0.1,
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
    sizing = Sizing.parse(rank, conv_rank, max_size, max_error, rule)
    if sizing == Sizing() and not pad:
        raise UsageError("say how small: give --rank, --max-size, --max-error or --rule")
    request = Request(
        sizing,
        Method(method, density, seed),
        pad=pad,
        base=base,
        hints=hints_of(config, fused_parts, initial),
        fan_in_fan_out=fan_in_fan_out,
        dtype=dtype,
        device=device,
        workers=workers,
        dry_run=dry_run,
        force=force,
        texts=Settings.parse(calibrate, evaluate, tokenizer, windows, window_tokens, device),
    )
    return carry_out(request, adapter, output, progress)


@dataclass(frozen=True)
class Request:
    sizing: Sizing
    method: Method = Method()
    pad: bool = False
    base: Source | None = None
    hints: Hints = Hints()
    fan_in_fan_out: bool | None = None
    dtype: str | torch.dtype | None = None
    device: str | torch.device = "auto"
    workers: int | None = None
    dry_run: bool = False
    force: bool = False
    texts: Settings | None = None


def carry_out(
    request: Request,
    source: Source,
    output: str | os.PathLike[str] | None,
    progress: Progress | None,
) -> ResizeReport:
    sizing, method, access = request.sizing, request.method, Access(progress=progress)
    if method.is_random and sizing.max_error is not None:
        raise UsageError(f"--method {method.name} cannot keep to a --max-error; use svd")
    texts = request.texts if request.texts and request.texts.paths else None
    if texts and request.base is None:
        raise UsageError("--calibrate and --evaluate run the model, so they need --base")
    if texts and texts.calibrate and (method.is_random or sizing.max_error is not None):
        raise UsageError("--calibrate goes with --method svd, and --rank, --max-size or --rule")
    dtype, device = parse_dtype(request.dtype), choose_device(request.device)
    destination = None if output is None else Destination.of(output, request.force)
    adapter = open_adapter(source, access, request.hints)
    reads_base = _require_resizable(adapter, has_base=request.base is not None)
    model, checkpoint = None, adapter.checkpoint
    loaders: dict[Module, WeightLoader] = {}
    kernels: dict[Module, tuple[int, ...]] = {}
    if request.base is not None:
        model = open_base(
            request.base, adapter, replace(access, download=reads_base or bool(texts))
        )
        adapter, loaders, kernels = on_base(model, adapter, request.fan_in_fan_out)
    calibration = None
    if texts and model:
        calibration = Calibration(model, adapter, texts, request.fan_in_fan_out, progress)
    stored, adapter = adapter.modules, with_pairs(adapter, kernels)
    bases = {new: loaders[old] for old, new in zip(stored, adapter.modules, strict=True) if loaders}
    reducer = Reducer(subjects_of(adapter, device, bases), progress, request.workers)
    form = Form(adapter, dtype=dtype, pad=request.pad or adapter.has_one_rank)
    if destination:
        destination.check([*adapter.checkpoint.paths, *(model.checkpoint.paths if model else ())])
        form = replace(form, path=destination.path)
        storing.require_room_for_scales(form.draft(sizing.highest(reducer.subjects)), destination)

    kl = svd_kl = None
    place = destination.path if destination else None
    with calibration.job.started(place) if calibration else nullcontext():
        chosen = reducer
        if calibration and texts and texts.calibrate:
            chosen = replace(reducer, subjects=calibration.weighted(reducer.subjects))
        result = best = chosen.sized(form, sizing, method)
        if method.is_random or chosen is not reducer:
            kept = {s.module: slot.kept for s, slot in result.draft.slots.items()}
            best = reducer.at(form, {s: kept[s.module] for s in reducer.subjects}, Method())
        if calibration and texts and texts.evaluate:
            kl = svd_kl = calibration.divergence(result, "Evaluating the result")
            if best is not result:
                svd_kl = calibration.divergence(best, "Evaluating the plain SVD")
    tensors = metadata = None
    if not request.dry_run:
        tensors, metadata = storing.store(result, destination, Runner("Writing", progress))

    owned = {tensor.name for s in reducer.subjects for tensor in s.module.tensors.values()}
    other_base = other_base_warning(adapter, model) if model else None
    left_out = checkpoint.left_out(destination.path if destination else None)
    return ResizeReport(
        adapter=adapter.label,
        dialect=adapter.dialect,
        output=destination.label if destination else None,
        dry_run=request.dry_run,
        method=method.name,
        size_before_bytes=checkpoint.size_bytes,
        size_bytes=result.draft.size_bytes,
        error=report.relative_error(result),
        svd_error=report.relative_error(best),
        kl=kl,
        svd_kl=svd_kl,
        modules=tuple(report.resized_modules(result, best)),
        carried=tuple(key for key in adapter.checkpoint.tensors if key not in owned),
        left_out=tuple(name for name in left_out if name != PEFT_CONFIG),
        warnings=(
            *report.warnings_of(result, best, sizing),
            *filter(None, [other_base]),
            *(calibration.job.warnings if calibration else ()),
        ),
        tensors=tensors,
        config=result.draft.revision.config if tensors else None,
        metadata=metadata if tensors else None,
    )


def _require_resizable(adapter: Adapter, has_base: bool) -> bool:
    """Tells whether any module depends on the base."""
    if adapter.obstacle:
        raise UnsupportedError(adapter.obstacle)
    if not subjects_of(adapter) and not any(m.update.kind in WIDE_KINDS for m in adapter.modules):
        raise UnsupportedError(f"{adapter.label} has no low-rank module to resize")
    dependent = next((module for module in adapter.modules if module.needs_base), None)
    if dependent and not has_base:
        named = f" (it names {adapter.training.base})" if adapter.training.base else ""
        raise UnsupportedError(
            f"{adapter.label} is {'DoRA' if dependent.magnitude else dependent.kind}, whose effect "
            f"depends on the base; pass that as --base{named}"
        )
    if not has_base and (unsure := next(filter(may_be_convolution, adapter.modules), None)):
        raise UnsupportedError(
            f"{adapter.label}: {unsure.name} has the shapes of a convolution, whose rank loralib "
            "counts in kernels; pass the base as --base, which shows its kernel"
        )
    return dependent is not None
