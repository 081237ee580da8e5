"""Defines `lorafold.compare`, which tells how adapters, checkpoints of a run or models differ."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import ConfigSource
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.calibration.variants import Variant
from lorafold.call_log import call_log, took_effect
from lorafold.comparing.weights import Lineup
from lorafold.comparing.with_base import line_up_models, line_up_on_base
from lorafold.comparing.without_base import line_up_adapters
from lorafold.deferred import torch
from lorafold.errors import MismatchError, UnsupportedError, UsageError
from lorafold.execution.runner import Runner
from lorafold.execution.threads import worker_count
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.planning import MergeOptions
from lorafold.models.model import Model
from lorafold.operations.calls import operation
from lorafold.operations.compare.figures import report_of
from lorafold.operations.compare.opening import (
    OpenedInput,
    named_bases,
    open_common_base,
    open_compared,
)
from lorafold.operations.compare.report import CompareReport
from lorafold.operations.evaluating import Evaluator, require_for_text, whole_model, with_adapters
from lorafold.operations.inputs import parse_hints
from lorafold.operations.named_adapters import Adapters, parse_adapters
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source
from lorafold.wording import listed


@operation
def compare(
    inputs: Adapters,
    *,
    base: Source | None = None,
    strength: float | str = 1.0,
    alpha: float | str | None = None,
    depth_by: str = "block",
    block_weights: str | Iterable[float] | None = None,
    only: Patterns = None,
    skip: Patterns = None,
    evaluate: TextSource | None = None,
    window_tokens: int = 256,
    tokenizer: str | os.PathLike[str] | None = None,
    config: ConfigSource | None = None,
    fused_parts: str | Iterable[int] | None = None,
    initial: Source | None = None,
    fan_in_fan_out: bool | None = None,
    qkv_order: str | None = None,
    device: str | torch.device = "auto",
    workers: int | None = None,
    progress: Progress | None = None,
) -> CompareReport:
    """Measures the norms of some updates, and the cosine and relative distance of each pair.

    `inputs` is a list of adapters, models and run folders, in which an entry may be
    `(adapter, strength)`. A run folder stands for its checkpoints, and may be given alone. Where a
    base is needed and none is given, it is the one that the adapters name. The other options are
    those of the command line. Nothing is written.

    Raises `LorafoldError`.
    """
    options = MergeOptions(
        schedule=Schedule.parse(strength, alpha, depth_by, block_weights),
        selection=Selection(only, skip),
        fan_in_fan_out=fan_in_fan_out,
    )
    hints = parse_hints(config, fused_parts, initial, qkv_order)
    texts = CalibrationOptions.for_evaluation(evaluate, tokenizer, window_tokens, device)
    runner = Runner(progress=progress, workers=worker_count(workers))

    opened = open_compared(parse_adapters(inputs), HubAccess(progress=progress), hints)
    adapters = _adapters(opened)
    if not adapters and (options.schedule.varies or options.schedule.strength_at(0) != 1):
        raise UsageError(
            "--strength and --block-weights are for adapters, and these are all models; leave "
            "them out"
        )
    if texts.evaluate:
        require_for_text(adapters)
    model, lineup = _line_up(opened, base, options, bool(texts.evaluate), progress)
    if not (adapters or lineup.weights or lineup.saved):
        raise MismatchError("--only and --skip leave no weight to compare; check their patterns")
    call_log().warnings += _warnings(adapters, model, options.selection)
    if not texts.evaluate:
        return report_of(opened, model, lineup, runner)

    took_effect("device")
    reference, *others = (_variant(own, model, options) for own in opened)
    yardstick = whole_model("base", model) if model else None
    evaluator = Evaluator(texts, reference, yardstick, progress)
    return replace(report_of(opened, model, lineup, runner), evaluation=evaluator.run(others))


def _adapters(opened: Sequence[OpenedInput]) -> list[Adapter]:
    return [own.content for own in opened if isinstance(own.content, Adapter)]


def _line_up(
    opened: Sequence[OpenedInput],
    base: Source | None,
    options: MergeOptions,
    evaluates: bool,
    progress: Progress | None,
) -> tuple[Model | None, Lineup]:
    """Lines up the inputs, on a base only if one is given or needed, and returns that too."""
    adapters = _adapters(opened)
    models = [own.content for own in opened if isinstance(own.content, Model)]
    if base is None and not adapters:
        return None, line_up_models(models, options)
    need = "--evaluate needs the base" if evaluates else "a model and an adapter need their base"
    if base is None and not models and not evaluates:
        weighted = [(a, own.named.strength) for a, own in zip(adapters, opened, strict=True)]
        try:
            return None, line_up_adapters(weighted, options)
        except (MismatchError, UnsupportedError) as error:
            # Whatever a base would settle is refused with a message that asks for one.
            if "--base" not in str(error) or len(named_bases(adapters)) != 1:
                raise
            need = f"the comparison needs the base ({str(error).partition(';')[0]})"
    reads = evaluates or bool(models) or any(a.needs_base or a.replacements for a in adapters)
    model = open_common_base(base, adapters, HubAccess(download=reads, progress=progress), need)
    contents = [(own.content, own.named.strength) for own in opened]
    return model, line_up_on_base(contents, model, options)


def _variant(own: OpenedInput, base: Model | None, options: MergeOptions) -> Variant:
    if isinstance(own.content, Model):
        return whole_model(own.name, own.content)
    assert base
    return with_adapters(own.name, base, [(own.content, own.named.strength)], options)


def _warnings(
    adapters: Sequence[Adapter], base: Model | None, selection: Selection
) -> Iterator[str]:
    for adapter in adapters:
        if adapter.bundled:
            yield f"{adapter.label} bundles text embeddings, which are not compared"
    if not base and len(names := named_bases(adapters)) > 1:
        yield (
            f"the adapters name different bases, {listed(names)}; their cosine has a meaning only "
            "if one of those was trained from the other, or both from a third"
        )
    yield from selection.warnings()
