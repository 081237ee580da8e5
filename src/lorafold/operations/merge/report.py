"""What a merge did, or would do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap

from lorafold.deferred import torch
from lorafold.execution.tasks import Measured
from lorafold.folding.planning import Plan
from lorafold.operations.merge.encoding import Retyped
from lorafold.operations.reports import Report, UsedAdapter, unreported
from lorafold.weights.rounding import LOW_SHARE_KEPT, Rounding, Survival

_HIGH_ERROR = 0.3


@dataclass(frozen=True)
class MergedModule:
    """Its update is applied `strength` × `scale` times; `scale` is usually alpha / rank."""

    name: str
    adapter: int  # an index into the report's adapters
    kind: str
    targets: tuple[str, ...]
    block: str | None
    depth: float
    rank: int | None
    alpha: float | None
    scale: float
    scale_source: str
    strength: float


@dataclass(frozen=True)
class RoundingLoss:
    """Compares the update that was meant, D, with the change that the stored weights show, S."""

    mode: str
    kept: float  # <S, D> / <D, D>
    error: float  # |S - D| / |D|
    unchanged: float  # the share of the weights that should have moved and did not
    sampled: int  # the number of weights measured


@dataclass(frozen=True, kw_only=True)
class MergeReport(Report):
    base: str
    adapters: tuple[UsedAdapter, ...]
    output: str | None
    dry_run: bool
    size_bytes: int
    depth_by: str
    strength_curve: tuple[tuple[float, float], ...]  # (depth, value) points
    alpha_curve: tuple[tuple[float, float], ...] | None
    modules: tuple[MergedModule, ...]
    replaced: tuple[str, ...]
    added: tuple[str, ...]
    unmatched: tuple[str, ...]
    skipped: tuple[str, ...]
    left_out: tuple[str, ...]  # files and archive entries that the output does not have
    adapter_files: tuple[str, ...]  # tokenizer files that were taken from an adapter
    config_changes: Mapping[str, object]
    quantisation: str | None  # of the base
    retyped: tuple[Retyped, ...]  # changed tensors whose type could not be written
    rounding: RoundingLoss | None  # None in a dry run, or when no weight was meant to move
    tensors: Mapping[str, torch.Tensor] | None = unreported()


def merged_modules(plan: Plan) -> Iterator[MergedModule]:
    for index, application in enumerate(plan.applications):
        for dose in application.doses:
            module = dose.match.module
            yield MergedModule(
                module.name,
                index,
                module.kind,
                dose.match.targets,
                str(dose.block) if dose.block else None,
                dose.depth,
                module.rank,
                dose.scale.alpha,
                dose.scale_value,
                dose.scale.source,
                dose.strength,
            )


def rounding_loss(results: list[Measured], rounding: Rounding) -> RoundingLoss | None:
    total = sum(starmap(Survival, filter(None, results)), Survival())
    if not total.meant:
        return None
    error = math.sqrt(total.missed / total.meant)
    kept, unchanged = total.shown / total.meant, total.stuck / total.moved
    return RoundingLoss(rounding.mode, kept, error, unchanged, int(total.sampled))


def rounding_warnings(loss: RoundingLoss | None, plan: Plan, ran: bool) -> Iterator[str]:
    types = {recipe.stored.dtype.name for recipe in plan.recipes.values() if recipe.updates}
    if loss is None:
        if ran and not any(r.is_replaced or r.overwrites for r in plan.recipes.values()):
            yield "no weight changed: the strength is 0, or the adapter is untrained"
    elif loss.kept < LOW_SHARE_KEPT or loss.error > _HIGH_ERROR:
        remedies = ["--dtype float32 keeps all of it"]
        if "bfloat16" in types:
            remedies.append("--dtype float16 keeps most of it at the same size")
        elif not types <= {"float16", "float32"}:
            remedies.append("--dtype float16 keeps most of it")
        if loss.mode == "nearest" and loss.kept < LOW_SHARE_KEPT:
            remedies.append("--rounding stochastic keeps it on average, with more noise")
        if plan.model.checkpoint.is_gguf and plan.model.checkpoint.noted("tokenizer.ggml.model"):
            remedies.append("`lorafold convert --to gguf` keeps the adapter apart, and whole")
        verdict = ", which is worse than not merging" if loss.error > 1 else ""
        yield (
            f"the update is small for {' and '.join(sorted(types))}: rounding left "
            f"{loss.unchanged:.0%} of the adapted weights unchanged, for an error of "
            f"{loss.error:.0%} of the update{verdict}. {'; '.join(remedies)}"
        )
