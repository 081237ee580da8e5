"""Declares the command `lorafold verify`, and turns its report into text."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import typer

import lorafold
from lorafold.cli import evaluation
from lorafold.cli import options as o
from lorafold.cli.running import run_command
from lorafold.cli.terminal import facts, table
from lorafold.wording import some

_SHOWN = 10
_REASONS = {
    "not merged": "It holds none of the update.",
    "merged twice": "It holds the update twice.",
    "another scale": (
        "It holds the update at another strength. If the merge had one, give it here too, as in "
        "ADAPTER:0.8."
    ),
    "partly merged": "It holds some parts of the adapter as expected, but not others.",
    "altered": "No strength was found that explains its weights. It may hold another adapter.",
    "other tensors changed": "It holds the update, but other tensors differ from the base's.",
}


@o.with_options(
    f"{o.SCHEDULE} only skip allow_unmatched {evaluation.OPTIONS} {o.HINTS} device workers ray",
    common="evaluate alpha json",
    evaluate=o.evaluate("whether it answers like the base with its adapters"),
)
def command(
    merged: Annotated[str, o.argument("MERGED", f"The model to check: {o.SOURCE}.")],
    base: Annotated[
        str,
        o.argument(
            "BASE", "The model before the merge. Leave it out if the adapter's config names it."
        ),
    ],
    adapters: Annotated[
        list[str] | None,
        o.argument("ADAPTER[:STRENGTH]...", "The adapters that it should hold, as in merge."),
    ] = None,
    **options: Any,
) -> None:
    """Check that a merged model really holds its adapters.

    Examples:
      # Check that merged is base with my-adapter at strength 0.8
      lorafold verify merged base my-adapter:0.8
      # Give the alpha of an adapter whose file does not record it
      lorafold verify merged.pth rwkv.pth rwkv-lora.pth --alpha 32

    Any tool may have made the merge. The exit status is 0 only if the merge is faithful.
    """
    report = run_command(
        lorafold.verify, merged, base, adapters or (), options=options, lines=_lines
    )
    if not report.faithful:
        raise typer.Exit(1)


def _lines(report: "lorafold.VerifyReport") -> Iterator[str]:
    yield from _verdict(report)
    yield from facts(report, _facts(report))
    if odd := [module for module in report.modules if module.status != "merged"]:
        yield ""
        if len(odd) > _SHOWN:
            yield f"The first {_SHOWN} of {len(odd):,} unconfirmed modules (--json has all):"
        rows = [(m.name, m.expected_strength, round(m.strength, 3), m.status) for m in odd[:_SHOWN]]
        yield from table(("module", "strength", "found", "verdict"), rows)
    yield from evaluation.evaluation_lines(report.evaluation)


def _verdict(report: "lorafold.VerifyReport") -> Iterator[str]:
    subject = f"{report.merged} is {'a' if report.faithful else 'not a'} faithful"
    if not report.adapters:
        yield f"{subject} copy of {report.base}."
    elif report.verdict == "too small to tell":
        yield f"{report.merged} cannot be verified."
        yield "The update is so small that rounding would leave no trace of it."
    else:
        yield f"{subject} merge."
        yield from filter(None, [_REASONS.get(report.verdict)])


def _facts(report: "lorafold.VerifyReport") -> Iterator[tuple[str, str]]:
    if report.adapters:
        yield "verdict", report.verdict
        yield "base", report.base
    for adapter in report.adapters:
        yield "adapter", f"{adapter.source} at strength {adapter.strength:g}"
    counts = Counter(module.status for module in report.modules)
    yield "modules", ", ".join(f"{count:,} {status}" for status, count in counts.items())
    if report.modules and report.verdict != "altered":  # then no multiple describes it
        yield "found", _times_applied(report.applied)
    yield "rounding", "" if report.kept is None else f"{report.kept:.1%} of the update survived"
    for label, names, meaning in (
        ("not replaced", report.not_replaced, "should have the adapter's values"),
        ("changed", report.changed, "should have the base's values"),
        ("missing", report.missing, "should be in the checkpoint"),
        ("unexpected", report.unexpected, "should not be in the checkpoint"),
    ):
        yield label, f"{some(names)}, which {meaning}" if names else ""


def _times_applied(times: float) -> str:
    number = f"{round(times, 4) + 0.0:.3g}"  # adding zero turns -0 into 0
    words = {"0": "none of the update", "1": "the update once", "2": "the update twice"}
    return words.get(number, f"{number} times the update")
