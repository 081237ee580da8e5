"""The figures of `--evaluate`, from whole models of transformers and PEFT, in float64."""

import peft
import pytest
import torch

from tests.support import models, widths

WINDOW = 12  # tokens, of which the tokenizer adds the first
WORDS = widths.words(5 * (WINDOW - 1) + 4)  # five windows, and a rest that is not run
LINES = [WORDS[:4], WORDS[4:13], WORDS[13:17], WORDS[17:28], WORDS[28:30], WORDS[30:39]]


def tokens_of(words):
    return torch.tensor([1, *(int(word[1:]) for word in words)])


def windows(length=WINDOW):
    starts = range(0, len(WORDS) - length + 2, length - 1)
    return torch.stack([tokens_of(WORDS[at : at + length - 1]) for at in starts])


def save_texts(folder):
    """Returns the options for a running text, and for one with an example on each line."""
    (folder / "text.txt").write_text(" ".join(WORDS))
    (folder / "lines.txt").write_text("\n\n".join(map(" ".join, LINES)))
    return ({"evaluate": folder / n, "window_tokens": WINDOW} for n in ("text.txt", "lines.txt"))


def save_base(folder, family, task=None, **changes):
    return widths.saved(models.build(family, task, vocab_size=widths.VOCABULARY, **changes), folder)


def with_adapter(base, adapter, task="CausalLM", **options):
    return peft.PeftModel.from_pretrained(models.load(base, task, **options), adapter).eval()


@torch.no_grad()
def next_tokens(model):
    """Returns the logits of each prediction, and the right tokens."""
    return model(windows()).logits[:, :-1].flatten(0, 1), windows()[:, 1:].flatten()


@torch.no_grad()
def of_lines(model):
    """Returns the model's output for each line."""
    return [model(input_ids=tokens_of(line)[None]) for line in LINES]


def assert_figures(score, reference, own, targets=None):
    """Compares a score with what two tensors of logits, (answers, choices), give."""
    log_p, log_q = reference.double().log_softmax(1), own.double().log_softmax(1)
    kl = (log_p.exp() * (log_p - log_q[:, : log_p.shape[1]])).sum(1).mean().item()
    loss = None if targets is None else torch.nn.functional.nll_loss(log_q, targets).item()
    assert score.kl == pytest.approx(kl, rel=2e-3, abs=1e-9)
    assert score.loss == (loss and pytest.approx(loss, rel=1e-5))
    assert score.top1_agreement == (reference.argmax(1) == own.argmax(1)).double().mean()
    assert score.cosine is score.score_error is None


def assert_evaluation(evaluation, answer, reference, result, base):
    """`answer` takes each of the three models, and returns its logits with any right choices."""
    (expected, targets), scores = answer(reference), (evaluation.reference, *evaluation.results)
    assert evaluation.answers == len(expected)
    for score, model in zip((*scores, evaluation.base), (reference, result, base), strict=True):
        assert_figures(score, expected, answer(model)[0], targets)
    assert evaluation.base.kl > 1e-6
