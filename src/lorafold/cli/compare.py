"""Declares the command `lorafold compare`, and turns its report into text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Annotated, Any

import lorafold
from lorafold.cli import evaluation
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.cli.terminal import facts, labelled, percent, table
from lorafold.wording import counted, some

if TYPE_CHECKING:
    from lorafold.operations.compare.report import CompareReport, Similarity

_MATRIX_INPUTS = 8  # more would not fit 80 columns
_GROUP_PAIRS = 3
_GROUP_ROWS = 40
_DIRECTIONS = {  # by the least cosine for which each is said
    0.9999: "the same way",
    0.9: "nearly the same way",
    0.1: "partly the same way",
    -0.1: "in unrelated directions",
    -0.9: "partly in opposite directions",
    -1.0: "in opposite directions",
}
_KEY = (
    ("weights", "the number of weight tensors that the figures cover"),
    ("norm", "the size of those values together (their Frobenius norm)"),
    ("cosine", "1 is the same direction, 0 unrelated, and -1 the opposite"),
    ("distance", "the norm of the difference, as a share of the earlier input's"),
)


@o.with_options(
    f"base {o.SCHEDULE} only skip {evaluation.OPTIONS} {o.HINTS} device workers plot",
    common="base evaluate plot",
    base=o.option(
        "--base",
        "BASE",
        "Compare what each input changes in this model. Default: none, or the one that the "
        "adapters name if a base is needed.",
    ),
    evaluate=o.evaluate("whether the other inputs answer like the first"),
    plot=o.option("--plot", "FILE", "Draw the differences, as a .png, .svg or .pdf."),
)
def command(
    inputs: Annotated[
        list[str],
        o.argument(
            "A[:STRENGTH] B[:STRENGTH]...",
            "Two or more adapters or models, or one trainer's folder of checkpoints.",
        ),
    ],
    **options: Any,
) -> None:
    """Measure how adapters, checkpoints or models differ.

    Examples:
      # See how alike two adapters are, in all and block by block
      lorafold compare style.safetensors noise.safetensors
      # Draw how the checkpoints of a training run drift
      lorafold compare my-run --plot drift.png
      # Try one adapter at three strengths on a text
      lorafold compare code:0.5 code:1 code:1.5 --evaluate sample.txt
    """
    run_command(lorafold.compare, inputs, options=options, lines=_lines, figure="compare")


def short_names(report: CompareReport) -> tuple[str, list[str]]:
    """Returns the folder that all inputs are in, if any, and their names without it."""
    names = [own.name for own in report.inputs]
    for folder in (report.inputs[0].run, names[0].rpartition("/")[0]):
        start = f"{folder}".rstrip("/") + "/"
        if folder and all(f"{name}/".startswith(start) for name in names):
            return start, [name[len(start) :] or "(final)" for name in names]
    return "", names


def _lines(report: CompareReport) -> Iterator[str]:
    yield _verdict(report)
    if len(report.inputs) == 2 and (distance := report.overall.distance[0][1]):
        yield f"They differ by {_distance(distance)} of the first one's norm."
    yield from facts(report, _facts(report))
    yield ""
    yield from (*_inputs(report), "", *labelled(_KEY))
    is_sweep = _differ_only_in_strength(report)
    if 2 < len(report.inputs) <= _MATRIX_INPUTS and not is_sweep:
        yield ""
        numbers = [f"#{index + 1}" for index in range(len(report.inputs))]
        rows = zip(numbers, report.overall.cosine, strict=True)
        yield from table(["cosine", *numbers], ([n, *map(_cosine, row)] for n, row in rows))
    if not is_sweep:
        for title, groups in (("block", report.blocks), ("layer type", report.roles)):
            yield from _groups(title, groups, report)
    yield from _groups("saved tensor", report.saved, report)
    yield from evaluation.evaluation_lines(report.evaluation)


def _verdict(report: CompareReport) -> str:
    overall, count = report.overall, len(report.inputs)
    subject = f"The {count} {'updates' if report.compared == 'updates' else 'models'}"
    cosines = [overall.cosine[i][j] for i, j in combinations(range(count), 2)]
    if not any(overall.norms):
        return f"{subject} are zero."
    if all(distance == 0 for row in overall.distance for distance in row):
        but = any(len(set(own.norms)) > 1 or any(own.distance[0]) for own in report.saved)
        return f"{subject} are identical{', but their saved tensors are not' * but}."
    if not (known := [cosine for cosine in cosines if cosine is not None]):
        return f"Of the {count} inputs, only one has an update."
    lowest, highest = _cosine(min(known)), _cosine(max(known))
    cosine = f"cosine {lowest}" if lowest == highest else f"cosines from {lowest} to {highest}"
    if _direction(min(known)) != _direction(max(known)):
        return f"{subject} differ in how alike they are ({cosine})."
    return f"{subject} point {_direction(known[0])} ({cosine})."


def _direction(cosine: float) -> str:
    return next(words for least, words in _DIRECTIONS.items() if cosine >= least)


def _facts(report: CompareReport) -> Iterator[tuple[str, str]]:
    yield "folder", short_names(report)[0]
    yield "base", report.base or ""
    if report.compared == "weights":
        yield "base", "none, so whole weights are compared; --base compares the changes from it"
    total, shared = report.overall.weights, report.shared
    if report.compared == "updates" and any(own.lacks for own in report.inputs):
        count = shared.weights if shared else 0
        yield "weights", f"{total:,}, of which all inputs change {count:,}; the rest count as zero"
    if shared:
        last = len(report.inputs) - 1
        cosine, distance = _cosine(shared.cosine[0][last]), _distance(shared.distance[0][last])
        figures = f"#{last + 1} against #1 has cosine {cosine} and distance {distance}"
        yield "shared", f"on the weights that all inputs change, {figures}"
    yield "skipped", some(report.skipped)


def _inputs(report: CompareReport) -> Iterator[str]:
    _, names = short_names(report)
    rows = [
        [
            f"#{index + 1} {names[index]}",
            own.rank,
            own.weights,
            own.norm,
            *(
                [None] * 3
                if own.against is None
                else [f"#{own.against + 1}", *_figures(report.overall, own.against, index)]
            ),
        ]
        for index, own in enumerate(report.inputs)
    ]
    return table(["input", "rank", "weights", "norm", "against", "cosine", "distance"], rows)


def _differ_only_in_strength(report: CompareReport) -> bool:
    """Says whether the inputs are one adapter at several strengths, so that all blocks agree."""
    return len({own.name.removesuffix(f":{own.strength:g}") for own in report.inputs}) == 1 and (
        all(abs(cosine or 1) > 1 - 1e-9 for cosine in report.overall.cosine[0])
    )


def _groups(title: str, groups: Sequence[Similarity], report: CompareReport) -> Iterator[str]:
    """Yields a table with a row for each group, or for those that differ most if they are many."""
    if not groups:
        return
    last = len(report.inputs) - 1
    pairs = [(own.against, i) for i, own in enumerate(report.inputs) if own.against is not None]
    pairs = pairs if len(pairs) <= _GROUP_PAIRS else [(0, last)]
    yield ""
    if len(groups) > _GROUP_ROWS:
        total, shown = len(groups), _GROUP_ROWS // 2
        groups = sorted(groups, key=lambda own: -max(_gap(own, i, j) for i, j in pairs))[:shown]
        yield f"The {shown} of {counted(total, title)} that differ most (--json has all):"
    if len(pairs) == 1:
        header = ["norm #1", f"norm #{last + 1}", "cosine", "distance"]
        rows = [[g.name, g.norms[0], g.norms[last], *_figures(g, 0, last)] for g in groups]
    else:
        header = [text for i, j in pairs for text in (f"cos #{j + 1},#{i + 1}", "distance")]
        rows = [[g.name, *(text for i, j in pairs for text in _figures(g, i, j))] for g in groups]
    yield from table([title, *header], rows)


def _gap(group: Similarity, first: int, second: int) -> float:
    """Returns the distance for sorting, where a change from nothing is the largest of all."""
    distance = group.distance[first][second]
    return distance if distance is not None else float("inf") if group.norms[second] else 0.0


def _figures(group: Similarity, first: int, second: int) -> tuple[str, str]:
    return _cosine(group.cosine[first][second]), _distance(group.distance[first][second])


def _cosine(cosine: float | None) -> str:
    return "-" if cosine is None else f"{cosine:z.4f}"


def _distance(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{100 * share:.1e}%" if 0 < share < 1e-6 else percent(share)
