"""Measures the weights of a comparison, and adds up the figures of its report."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from lorafold.adapters.adapter import Adapter
from lorafold.comparing.grouping import blocks_and_roles
from lorafold.comparing.measuring import PairSums, measure
from lorafold.comparing.weights import ComparedWeight, Lineup
from lorafold.execution.runner import Runner
from lorafold.models.model import Model
from lorafold.operations.compare.opening import OpenedInput
from lorafold.operations.compare.report import ComparedInput, CompareReport, Similarity
from lorafold.wording import counted, some


def report_of(
    opened: Sequence[OpenedInput], base: Model | None, lineup: Lineup, runner: Runner
) -> CompareReport:
    """Measures every weight once, and returns the figures for all of them and for each group."""
    weights, saved = lineup.weights, lineup.saved
    sums = runner.at("Comparing").map(measure, [*weights, *saved], _size_bytes)
    sums, saved_sums = sums[: len(weights)], sums[len(weights) :]
    if base:
        weights, sums = _changed(weights, sums)

    def over(name: str, places: Iterable[int]) -> Similarity:
        return Similarity.of(name, [sums[place] for place in places], [True] * len(opened))

    overall = over("overall", range(len(weights)))
    shared = [place for place, weight in enumerate(weights) if all(weight.changes)]
    blocks, roles = blocks_and_roles(weights)
    inputs = tuple(_entry(own, index, weights, overall) for index, own in enumerate(opened))
    are_updates = bool(base) or isinstance(opened[0].content, Adapter)
    return CompareReport(
        compared="updates" if are_updates else "weights",
        base=base.label if base else None,
        inputs=inputs,
        overall=overall,
        shared=over("shared", shared) if 0 < len(shared) < len(weights) else None,
        blocks=tuple(over(*group) for group in blocks.items()),
        roles=tuple(over(*group) for group in roles.items()),
        saved=tuple(
            Similarity.of(weight.name, [own], list(map(bool, weight.changes)))
            for weight, own in zip(saved, saved_sums, strict=True)
        ),
        skipped=tuple(dict.fromkeys(lineup.skipped)),
        warnings=(*lineup.warnings, *_warnings(inputs, len(shared), base)),
    )


def _changed(
    weights: Sequence[ComparedWeight], sums: Sequence[PairSums]
) -> tuple[list[ComparedWeight], list[PairSums]]:
    """Leaves out the whole tensors that turned out to be the base's, as most of a merge's are."""
    kept_weights, kept_sums = [], []
    for weight, own in zip(weights, sums, strict=True):
        pairs = zip(weight.changes, own.products.diagonal().tolist(), strict=True)
        changes = tuple(c if c and (square or not c.before) else None for c, square in pairs)
        if any(changes):
            kept_weights.append(ComparedWeight(weight.name, changes))
            kept_sums.append(own)
    return kept_weights, kept_sums


def _size_bytes(weight: ComparedWeight) -> int:
    """Weighs a weight for the progress bar, by the values that are read to measure it."""
    count = 0
    for change in filter(None, weight.changes):
        updates = [edit.operands.update for edit in change.low_rank_edits or ()]
        count += sum((own.rank or 0) * sum(own.shape) for own in updates) or change.count
    return 4 * count


def _entry(
    own: OpenedInput, index: int, weights: Sequence[ComparedWeight], overall: Similarity
) -> ComparedInput:
    adapter = own.content if isinstance(own.content, Adapter) else None
    ranks = [module.rank for module in adapter.modules if module.rank] if adapter else []
    lacks = tuple(weight.name for weight in weights if not weight.changes[index])
    return ComparedInput(
        name=own.name,
        source=own.content.label,
        kind="adapter" if adapter else "model",
        dialect=adapter.dialect if adapter else None,
        strength=own.named.strength,
        rank=max(ranks, default=None),
        run=own.run,
        step=own.step,
        against=index - 1 if own.follows else 0 if index else None,
        norm=overall.norms[index] or 0.0,
        weights=len(weights) - len(lacks),
        lacks=lacks,
    )


def _warnings(inputs: Sequence[ComparedInput], shared: int, base: Model | None) -> Iterator[str]:
    """Warns where absent weights, and not the values, may account for the figures."""
    if not base and inputs[0].kind == "model":
        for own in (own for own in inputs if own.lacks):
            yield (
                f"{own.name} lacks {counted(len(own.lacks), 'tensor')} ({some(own.lacks, 2)}); "
                "such tensors count as zeros, unless you leave them out with --skip"
            )
    elif not base and not shared and all(own.weights for own in inputs):
        yield (
            "no weight is changed by all of the adapters; if they only name the same layers "
            "differently, pass their model as --base"
        )
