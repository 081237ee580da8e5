"""Measures how far the answers of some networks are from those of a reference."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.examples import UNSCORED, ExampleBatch, in_small_batches
from lorafold.calibration.tasks import TextTask
from lorafold.deferred import torch

_PREDICTIONS_AT_ONCE = 32


@dataclass
class ScoreSums:
    """One network's figures, each summed over its answers. Those that do not apply stay 0."""

    answers: int = 0
    loss: float = 0.0
    kl: float = 0.0
    agreements: int = 0
    cosine: float = 0.0
    squared_difference: float = 0.0

    def add_predictions(
        self, reference: torch.Tensor, own: torch.Tensor, targets: torch.Tensor | None
    ) -> None:
        """Adds logits, (answers, choices). `own` may have further choices after the reference's.

        The KL is the sum of p·(exp(d) - 1 - d) for d = log q - log p, whose terms never cancel, as
        those of -p·d do. At a choice that the reference lacks, that term is q.
        """
        log_p, log_q, choices = reference.log_softmax(-1), own.log_softmax(-1), reference.shape[1]
        self.answers += len(own)
        self.agreements += int((reference.argmax(-1) == own.argmax(-1)).sum())
        if targets is not None:
            self.loss -= log_q.gather(1, targets.to(own.device)[:, None]).sum().item()
        self.kl += log_q[:, choices:].exp().sum().item()
        q = log_q[:, :choices].exp()
        log_ratio, p = log_q[:, :choices].sub_(log_p), log_p.exp_()
        # Where q is far above p, exp(d) could overflow, and nothing cancels in q - p.
        gain = torch.where(log_ratio > 1, q.sub_(p), log_ratio.expm1().mul_(p))
        self.kl += gain.sub_(log_ratio.mul_(p)).sum().item()

    def add_scores(self, reference: torch.Tensor, own: torch.Tensor) -> None:
        """Adds numbers that are answers in themselves, as those of a reranker are."""
        self.answers += own.numel()
        self.squared_difference += (own.double() - reference.double()).square().sum().item()

    def add_embeddings(self, reference: torch.Tensor, own: torch.Tensor) -> None:
        """Adds vectors, (answers, width)."""
        self.answers += len(own)
        self.cosine += torch.cosine_similarity(reference.double(), own.double()).sum().item()


def outputs_of(
    networks: Sequence[tuple[str, CausalNetwork]], examples: Sequence[ExampleBatch]
) -> Iterator[tuple[ExampleBatch, int, torch.Tensor]]:
    """Yields each batch with the number of each network in turn, and that network's output.

    Each network comes after the stage under which its progress is reported. They all pass their
    blocks first, so that the logits of only one batch need be in memory.
    """
    first = networks[0][1]
    if first.parts.head:
        vocabulary = first.model.skeleton.parameters[first.parts.head].shape[0]
        examples = list(in_small_batches(examples, vocabulary))
    tokens, continuations = [e.tokens for e in examples], [e.continuations for e in examples]
    with ExitStack() as stack:
        waiting = []
        for stage, network in networks:
            waiting.append(stack.enter_context(network.started(tokens, continuations)))
            for _ in network.each_block(stage):
                pass
        for example, *batches in zip(examples, *waiting, strict=True):
            for index, ((_, network), batch) in enumerate(zip(networks, batches, strict=True)):
                yield example, index, network.logits(batch)


def prediction_sums(
    networks: Sequence[tuple[str, CausalNetwork]], examples: Sequence[ExampleBatch]
) -> list[ScoreSums]:
    """Scores the predictions of each network against those of the first, which is the reference."""
    sums, model = [ScoreSums() for _ in networks], networks[0][1].model
    is_multi_label = model.config.get("problem_type") == "multi_label_classification"
    for example, index, logits in outputs_of(networks, examples):
        if model.task is TextTask.CLASSIFICATION and is_multi_label:
            logits = torch.stack([torch.zeros_like(logits), logits], -1)  # each label is no or yes
        if index == 0:
            reference = logits
        ours, theirs = reference.flatten(0, -2), logits.flatten(0, -2)
        if model.task is TextTask.SCORING:
            sums[index].add_scores(ours.cpu(), theirs.cpu())
        elif example.targets is None:
            sums[index].add_predictions(ours.cpu().double(), theirs.cpu().double(), None)
        else:
            targets = example.targets.flatten()
            for rows in (targets != UNSCORED).nonzero()[:, 0].split(_PREDICTIONS_AT_ONCE):
                sums[index].add_predictions(ours[rows], theirs[rows], targets[rows])
    return sums


def divergences(
    reference: CausalNetwork, others: Mapping[str, CausalNetwork], windows: Iterable[torch.Tensor]
) -> list[float]:
    """Returns each network's mean KL(reference ‖ network) in nats a token, on batches of tokens.

    The keys of `others` are the stages under which their progress is reported. The last position
    of a window, which predicts nothing in the text, is left out.
    """
    networks = [("Evaluating the exact model", reference), *others.items()]
    _, *sums = prediction_sums(networks, [ExampleBatch.of_next_tokens(own) for own in windows])
    return [own.kl / own.answers for own in sums]
