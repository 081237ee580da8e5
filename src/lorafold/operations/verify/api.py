"""Defines `lorafold.verify`, which checks a merged checkpoint, and its report."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import AdapterHints, ConfigSource
from lorafold.calibration.settings import CalibrationOptions, TextSource
from lorafold.deferred import torch
from lorafold.dialects.peft.live import LiveModel
from lorafold.dialects.whole_models import open_whole_model
from lorafold.errors import InputError, MismatchError, UnsupportedError
from lorafold.execution.options import RunOptions
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Patterns, Selection
from lorafold.merging.edits import ApplyModule
from lorafold.merging.planning import MergeOptions, MergePlan, plan_merge
from lorafold.merging.recipes import Recipe
from lorafold.models.model import CONFIG, Model
from lorafold.operations.calls import operation
from lorafold.operations.evaluating import Evaluation, Evaluator, planned_model, whole_model
from lorafold.operations.inputs import open_inputs, parse_hints
from lorafold.operations.named_adapters import Adapters, parse_adapters
from lorafold.operations.reports import Report, UsedAdapter
from lorafold.operations.verify import grid_judging, judging
from lorafold.operations.verify.comparing import LeastSquaresSums
from lorafold.operations.verify.judging import Finding
from lorafold.operations.verify.measuring import compare_all, compare_as_rounded_first
from lorafold.operations.verify.pairing import Pairing, pair_up, pair_up_as_stored
from lorafold.operations.verify.quantised import GridSums
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.rounding import LOW_SHARE_KEPT
from lorafold.quantisation.schemes import quantisation, unclaimed_scheme
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import some

_REVERSED = 0.1  # how close to -1 the applied share is when the merge and its base are swapped


@dataclass(frozen=True, kw_only=True)
class VerifiedModule:
    """An adapter's module, with the strength at which the checkpoint was found to hold it."""

    name: str
    adapter: int  # its place in the report's list
    status: str
    expected_strength: float
    strength: float  # as estimated


@dataclass(frozen=True, kw_only=True)
class VerifyReport(Report):
    """The report of `verify`, which as a truth value says whether the merge is faithful."""

    merged: str
    base: str
    adapters: tuple[UsedAdapter, ...]
    faithful: bool
    verdict: str
    applied: float  # how many times the updates were applied: 1 when merged, 2 when merged twice
    kept: float | None  # of a faithful merge: the share of the updates that survived rounding
    modules: tuple[VerifiedModule, ...]
    not_replaced: tuple[str, ...]  # tensors that should have an adapter's values, and do not
    changed: tuple[str, ...]  # tensors that should be the base's, and are not
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    evaluation: Evaluation | None = None  # against the merge without any rounding

    def __bool__(self) -> bool:
        return self.faithful


@operation
def verify(
    merged: Source,
    base: Source | LiveModel,
    adapters: Adapters = (),
    *,
    strength: float | str = 1.0,
    alpha: float | str | None = None,
    depth_by: str = "block",
    block_weights: str | Iterable[float] | None = None,
    only: Patterns = None,
    skip: Patterns = None,
    allow_unmatched: bool = False,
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
    ray: str | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Tells whether `merged` is `base` with the adapters merged in, by whichever tool.

    The arguments after `merged` are those of `merge`. An unfaithful merge is no error: the report's
    `faithful` and `verdict` tell. With no adapters, a GGUF or quantised checkpoint is checked as a
    copy of `base`. `evaluate` adds figures to the report, and has no bearing on the verdict.

    Raises `LorafoldError`.
    """
    options = MergeOptions(
        schedule=Schedule.parse(strength, alpha, depth_by, block_weights),
        selection=Selection(only, skip),
        allow_unmatched=allow_unmatched,
        fan_in_fan_out=fan_in_fan_out,
    )
    run = RunOptions.parse(device=device, workers=workers, progress=progress, ray=ray)
    hints = parse_hints(config, fused_parts, initial, qkv_order)
    texts = CalibrationOptions.for_evaluation(evaluate, tokenizer, window_tokens, device)

    actual, model, weighted = _open(merged, base, adapters, hints, HubAccess(progress=progress))
    plan = plan_merge(model, weighted, options)
    evaluator = _evaluator(texts, plan, progress)
    inputs = [actual.checkpoint, model.checkpoint]
    inputs += [checkpoint for adapter in plan.adapters for checkpoint in adapter.checkpoints]
    if quantisation(actual) or (actual.gguf_layout and not model.checkpoint.is_gguf):
        plan, pairing = pair_up_as_stored(plan, actual)
    else:
        pairing = pair_up(plan, actual)
    judged = partial(_report, plan, pairing, actual=actual, base=model, weighted=weighted)
    with run.started(inputs) as (runner, _):
        sums = compare_all(pairing, len(plan.adapters), run.device, runner.at("Verifying"))
        if not (report := judged(sums)).faithful:
            again = compare_as_rounded_first(pairing, sums, run.device, runner.at("Checking again"))
            report = judged(sums | again) if again else report
    return _evaluated(report, evaluator, actual) if evaluator else report


def _open(
    merged: Source,
    base: Source | LiveModel,
    adapters: Adapters,
    hints: AdapterHints,
    access: HubAccess,
) -> tuple[Model, Model, Sequence[tuple[Adapter, float]]]:
    """Opens the checkpoint to verify, its base, and the adapters with their strengths.

    It refuses a checkpoint that was quantised in a scheme with no codec.
    """
    order = "give the merged model first, then its base, then the adapters"
    lone = None if parse_adapters(adapters) else open_whole_model(merged, access, order)
    may_be_copy = bool(lone and (lone.checkpoint.is_gguf or quantisation(lone)))
    model, weighted = open_inputs(base, adapters, hints, access, may_stand_alone=may_be_copy)
    actual = lone or open_whole_model(merged, access, order)
    if (scheme := unclaimed_scheme(actual)) and not unclaimed_scheme(model):
        remedy = "verify the merge before it is quantised"
        if not actual.config:
            remedy = f"give its folder, with the {CONFIG} that describes the format"
        raise UnsupportedError(
            f"{actual.label} is quantised ({scheme}), which lorafold cannot decode; {remedy}"
        )
    return actual, model, weighted


def _evaluator(
    texts: CalibrationOptions, plan: MergePlan, progress: Progress | None
) -> Evaluator | None:
    """Returns an evaluator whose reference is the exact merge, or None if there is no text."""
    if not texts.evaluate:
        return None
    base = whole_model("base", plan.model)
    if not plan.adapters:
        return Evaluator(texts, base, None, progress)
    return Evaluator(texts, planned_model("exact merge", plan), base, progress)


def _evaluated(report: VerifyReport, evaluator: Evaluator, actual: Model) -> VerifyReport:
    """Adds the evaluation. A checkpoint that is too wrong to be run keeps its verdict."""
    try:
        return replace(report, evaluation=evaluator.run([whole_model("checkpoint", actual)]))
    except (InputError, MismatchError, UnsupportedError) as error:
        if report.faithful:
            raise
        return replace(report, warnings=(*report.warnings, f"--evaluate has no figures: {error}"))


def _report(
    plan: MergePlan,
    pairing: Pairing,
    sums: Mapping[str, Any],
    *,
    actual: Model,
    base: Model,
    weighted: Sequence[tuple[Adapter, float]],
) -> VerifyReport:
    """Judges each module and the other tensors, and returns the verdict with its reasons."""
    quantised = [own for own in sums.values() if isinstance(own, GridSums)]
    limit = grid_judging.most_error(quantised)
    modules = list(_modules(plan, sums, limit))
    whole = judging.pooled([finding for _, finding in modules])
    if overall := grid_judging.overall_finding(quantised):
        whole = judging.with_overall(whole, overall)
    not_replaced, changed = _wrong_tensors(plan, pairing, sums, limit)
    lost = _lost_head(plan, pairing, is_same_class=actual.architecture == base.architecture)
    missing = [name for name in pairing.missing if name not in lost]
    verdict = whole.status
    if not_replaced and verdict == judging.MERGED:
        verdict = judging.PARTLY if modules else judging.NOT_MERGED
    if verdict == judging.MERGED and (changed or missing or pairing.unexpected):
        verdict = judging.OTHERS
    warnings = []
    if lost:
        warnings.append(
            f"{actual.label} is of another class of model than the base, and lacks the base's "
            f"head ({some(lost)})"
        )
    if verdict == judging.RESCALED and abs(whole.share + 1) < _REVERSED:
        warnings.append(
            f"{actual.label} is {base.label} with the update taken away; if the two are swapped, "
            "give the merged model first and its base second"
        )
    kept = judging.share_kept(sums.values()) if verdict == judging.MERGED else None
    warnings += (
        _rounding_warnings(quantised, kept, actual.label) if verdict == judging.MERGED else ()
    )
    return VerifyReport(
        merged=actual.label,
        base=base.label,
        adapters=UsedAdapter.all_of(weighted),
        faithful=verdict == judging.MERGED,
        verdict=verdict,
        applied=whole.share,
        kept=kept,
        modules=tuple(module for module, _ in modules),
        not_replaced=tuple(not_replaced),
        changed=tuple(changed),
        missing=tuple(missing),
        unexpected=tuple(pairing.unexpected),
        warnings=tuple(warnings),
    )


def _lost_head(plan: MergePlan, pairing: Pairing, is_same_class: bool) -> list[str]:
    """Returns the base's head, if the checkpoint lacks it because it was saved with another one."""
    if is_same_class and not plan.config_changes.get("architectures"):
        return []
    lost = [
        name for name in pairing.missing if not plan.recipes.get(name) or plan.recipes[name].is_copy
    ]
    is_in_a_block = any(part.isdigit() for name in lost for part in name.split("."))
    return [] if is_in_a_block else lost


def _modules(
    plan: MergePlan, sums: Mapping[str, Any], limit: float
) -> Iterator[tuple[VerifiedModule, Finding]]:
    """Yields each module's entry for the report, with the finding that it was made from."""
    found: dict[int, list[Finding]] = defaultdict(list)
    for name, recipe in plan.recipes.items():
        own = [Finding(judging.ALTERED, 0.0, 1e-30)] * len(recipe.updates)
        if recipe.updates and isinstance(sums.get(name), GridSums):
            own = grid_judging.grid_findings(sums[name], limit)
        elif recipe.updates and name in sums:
            own = judging.findings(sums[name])
        for edit, finding in zip(recipe.updates, own, strict=True):
            assert isinstance(edit, ApplyModule)  # as every method is
            found[id(edit.operands.update)].append(finding)
    for index, applied in enumerate(plan.applied_adapters):
        for scaled in applied.scaled_matches:
            finding = judging.pooled([f for u, _ in scaled.match.pieces for f in found[id(u)]])
            module = VerifiedModule(
                name=scaled.match.module.name,
                adapter=index,
                status=finding.status,
                expected_strength=scaled.strength,
                strength=scaled.strength * finding.share,
            )
            yield module, finding


def _wrong_tensors(
    plan: MergePlan, pairing: Pairing, sums: Mapping[str, Any], limit: float
) -> tuple[list[str], list[str]]:
    """Returns the tensors that no update changes and that have wrong values, in two lists.

    The first has those that an adapter should have replaced, and the second all others.
    """
    names = list(pairing.reshaped)
    for name, result in sums.items():
        recipe, actual = pairing.pairs[name]
        names += [] if recipe.updates or _is_right(result, recipe, actual, limit) else [name]
    recipes = plan.recipes
    replaced = [
        n for n in names if n in recipes and (recipes[n].is_replaced or recipes[n].overwrites)
    ]
    return replaced, [name for name in names if name not in replaced]


def _is_right(
    result: LeastSquaresSums | GridSums | int, recipe: Recipe, actual: LazyTensor, limit: float
) -> bool:
    """Says whether a tensor that no update changes has its values, as far as rounding allows."""
    if not isinstance(result, GridSums):
        return not (result if isinstance(result, int) else result.outliers)
    source = recipe.source
    assert isinstance(actual, QuantisedWeight)
    was_on_grid = isinstance(source, QuantisedWeight) and source.scheme == actual.scheme
    return grid_judging.is_within_rounding(result, was_on_grid and not recipe.edits, limit)


def _rounding_warnings(quantised: list[GridSums], kept: float | None, label: str) -> Iterator[str]:
    """Says what a faithful merge has lost to rounding, and where its check was a loose one."""
    if not all(map(grid_judging.is_nearest, quantised)):
        yield (
            f"the quantised values of {label} are not the nearest to this merge, so it is "
            "confirmed only roughly. That is expected after calibration or stochastic rounding. "
            "Otherwise it holds another small change, such as a further adapter"
        )
    if kept is not None and kept < LOW_SHARE_KEPT:
        remedy = "`lorafold merge --dtype float32` keeps all of it"
        if quantised:
            remedy = "`lorafold merge --like`, on the 16-bit original, loses none of it"
        yield f"only {kept:.0%} of the update survived the rounding of {label}; {remedy}"
