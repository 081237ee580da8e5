"""Makes examples of a text for each task: what a model is given, and what it should predict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lorafold.calibration import texts
from lorafold.calibration.tasks import TextTask
from lorafold.deferred import torch
from lorafold.errors import InputError
from lorafold.storage.files import File

UNSCORED = -100  # the target of a position at which nothing is predicted
_MASKED_EVERY = 7  # about the 15% of BERT's training
_MOST_LINES = 256
_LOGITS_AT_ONCE = 2**26


@dataclass(frozen=True)
class ExampleBatch:
    """Some examples of one length. Each tensor is (examples, positions)."""

    tokens: torch.Tensor
    targets: torch.Tensor | None = None  # the right token at each position of the output
    continuations: torch.Tensor | None = None  # what a decoder is led through

    @staticmethod
    def of_next_tokens(tokens: torch.Tensor) -> ExampleBatch:
        """Returns windows in which each position but the last predicts the token after it."""
        return ExampleBatch(tokens, torch.nn.functional.pad(tokens[:, 1:], (0, 1), value=UNSCORED))


def examples_for(task: TextTask, file: File, tokenizer: Any, length: int) -> list[ExampleBatch]:
    """Returns batches of examples from the start of a file, none longer than `length` tokens."""
    count = texts.EVALUATED_WINDOWS
    if not task.predicts_tokens:
        lines = texts.lines_of(file, tokenizer, _MOST_LINES, length, count * length)
        return [ExampleBatch(batch) for batch in texts.batches(lines)]
    if task is TextTask.SEQ2SEQ:
        halves = texts.windows_of(file, tokenizer, 2 * count, length // 2, spread=False, least=2)
        pairs = halves[: len(halves) // 2 * 2].unflatten(0, (-1, 2))
        return [ExampleBatch(b[:, 0], b[:, 1], b[:, 1].contiguous()) for b in pairs.split(count)]
    windows = texts.batches([texts.windows_of(file, tokenizer, count, length, spread=False)])
    if task is TextTask.MASKED:
        return [_masked(batch, tokenizer) for batch in windows]
    return [ExampleBatch.of_next_tokens(batch) for batch in windows]


def in_small_batches(batches: Iterable[ExampleBatch], vocabulary: int) -> Iterator[ExampleBatch]:
    """Splits batches so that the logits of each take little memory."""
    for batch in batches:
        step = max(1, _LOGITS_AT_ONCE // (vocabulary * batch.tokens.shape[1]))
        for start in range(0, len(batch.tokens), step):
            parts = (batch.targets, batch.continuations)
            rest = (None if part is None else part[start : start + step] for part in parts)
            yield ExampleBatch(batch.tokens[start : start + step], *rest)


def _masked(windows: torch.Tensor, tokenizer: Any) -> ExampleBatch:
    """Hides every seventh token of each window from the first on, not counting special ones."""
    if tokenizer.mask_token_id is None:
        raise InputError(
            "the tokenizer has no mask token, which a masked language model needs; pass the "
            "model's own as --tokenizer"
        )
    special = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    is_text = ~torch.isin(windows, torch.tensor(sorted(special)))
    is_hidden = is_text & (is_text.cumsum(1) % _MASKED_EVERY == 1)
    return ExampleBatch(
        windows.masked_fill(is_hidden, tokenizer.mask_token_id),
        windows.masked_fill(~is_hidden, UNSCORED),
    )
