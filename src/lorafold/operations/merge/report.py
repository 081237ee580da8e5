"""What a merge did, or would do."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import starmap

from lorafold.adapters import companions
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.execution.tasks import Measured
from lorafold.folding.encoding import Retyped
from lorafold.folding.merged_model import MergedModel
from lorafold.folding.planning import Plan
from lorafold.folding.recipes import Recipe
from lorafold.folding.side_files import dropped_weights_warnings
from lorafold.operations.reports import Report, UsedAdapter, unreported
from lorafold.storage.files import File
from lorafold.weights.rounding import LOW_SHARE_KEPT, Rounding, Survival
from lorafold.weights.tokenizers import is_tokenizer_file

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
    adapter_files: tuple[str, ...]  # tokenizer, settings and heads that an adapter brought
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
        is_possible = any(_can_round_stochastically(r) for r in plan.recipes.values() if r.updates)
        if loss.mode == "nearest" and loss.kept < LOW_SHARE_KEPT and is_possible:
            remedies.append("--rounding stochastic keeps it on average, with more noise")
        if plan.model.checkpoint.is_gguf and plan.model.checkpoint.noted("tokenizer.ggml.model"):
            remedies.append("`lorafold convert --to gguf` keeps the adapter apart, and whole")
        verdict = ", which is worse than not merging" if loss.error > 1 else ""
        yield (
            f"the update is small for {' and '.join(sorted(types))}: rounding left "
            f"{loss.unchanged:.0%} of the adapted weights unchanged, for an error of "
            f"{loss.error:.0%} of the update{verdict}. {'; '.join(remedies)}"
        )


def stochastic_warnings(rounding: Rounding, plan: Plan) -> Iterator[str]:
    """Names the types that are rounded to nearest although stochastic rounding was asked for."""
    if rounding.mode != "stochastic":
        return
    computed = [r for r in plan.recipes.values() if not r.is_copy and not r.follows]
    if any(map(_can_round_stochastically, computed)):
        took_effect("rounding", "seed")
    if types := {
        r.encoder.name for r in computed if r.encoder and not _can_round_stochastically(r)
    }:
        took_effect("rounding")
        yield (
            f"--rounding stochastic does not apply to {' and '.join(sorted(types))}, so those "
            "tensors are rounded to nearest; --dtype float16 keeps more of a small update"
        )


def _can_round_stochastically(recipe: Recipe) -> bool:
    if recipe.encoder:
        return recipe.encoder.can_round_stochastically
    return recipe.spec.dtype.size_bytes < max(4, recipe.source.dtype.size_bytes)


def lost_file_warnings(merged: MergedModel, is_folder: bool) -> Iterator[str]:
    """Names the trained files of the base and the adapters that the merged model does not get."""
    remedy = "the model has no place for it, or takes that of another adapter"
    if not is_folder:
        remedy = "only a folder as the output can hold such files"
    checkpoints = [adapter.checkpoint for adapter in merged.plan.adapters]
    yield from companions.lost_file_warnings(checkpoints, _kept_files(merged, is_folder), remedy)
    if is_folder:
        yield from dropped_weights_warnings(merged.plan.model, merged.plan.adapters)


def adapters_left_out(merged: MergedModel, is_folder: bool) -> Iterator[str]:
    """Yields the adapters' files and archive entries that the merged model does not get."""
    kept = _kept_files(merged, is_folder)
    for adapter in merged.plan.adapters:
        files = companions.carried_files(adapter.checkpoint)
        yield from (files[name].label for name in companions.lost_files(files, kept))
        yield from (*adapter.checkpoint.left_out(None), *adapter.bundled)


def _kept_files(merged: MergedModel, is_folder: bool) -> Mapping[str, File]:
    """Bare weights go on with the base's files. A GGUF file takes a tokenizer into its header."""
    files = merged.files
    if is_folder:
        return files.merged
    is_gguf = merged.plan.model.checkpoint.is_gguf
    in_header = {n: f for n, f in files.merged.items() if is_gguf and is_tokenizer_file(n)}
    return {**files.of_base, **in_header}
