"""Shows what `--evaluate` found, as a table with a row for each model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from lorafold.cli.terminal import labelled, table
from lorafold.wording import counted, some

if TYPE_CHECKING:
    from lorafold.operations.evaluating import Evaluation

OPTIONS = "evaluate window_tokens tokenizer"
_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "loss": ("loss", "{:.4f}".format),
    "kl": ("KL", "{:.3g}".format),
    "top1_agreement": ("same top-1", "{:.1%}".format),
    "cosine": ("cosine", "{:.6f}".format),
    "score_error": ("score error", "{:.3g}".format),
}
_MEANINGS = {
    "loss": "the cross-entropy on the text; lower is better",
    "kl": "the divergence from the reference; 0 means the same answers",
    "top1_agreement": "how often the model's first choice is the reference's",
    "cosine": "the similarity to the reference's embeddings; 1 means the same",
    "score_error": "the typical gap from the reference's scores; 0 means the same",
}
_ANSWERS = {
    "causal-lm": "predicted token",
    "masked-lm": "masked token",
    "seq2seq": "decoded token",
    "token-classification": "labelled token",
    "embedding": "embedding",
    "scoring": "score",
}


def evaluation_lines(evaluation: Evaluation | None) -> Iterator[str]:
    """Yields a blank line, a heading, the table and its key, or nothing if no text was run."""
    if evaluation is None:
        return
    reference, base = evaluation.reference, evaluation.base
    columns = {f: column for f, column in _COLUMNS.items() if getattr(reference, f) is not None}
    first = [f"{reference.name} (reference)"]
    first += [show(reference.loss or 0) if f == "loss" else "-" for f, (_, show) in columns.items()]
    rows = [
        [score.name, *(show(getattr(score, f)) for f, (_, show) in columns.items())]
        for score in (*evaluation.results, *filter(None, [base]))
    ]
    answers = counted(evaluation.answers, _ANSWERS.get(evaluation.task, "prediction"))
    yield ""
    yield f"How the models answer on {evaluation.text} ({answers}):"
    yield from table(["model", *(title for title, _ in columns.values())], [first, *rows])
    yield ""
    yield from labelled((title, _MEANINGS[field]) for field, (title, _) in columns.items())
    if base and base.borrowed:
        yield f"The base lacks all or part of {some(base.borrowed, 2)}, so it used the reference's."
