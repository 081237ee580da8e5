"""Runs a text through variants of one model, and reports whether they answer the same.

    evaluator = Evaluator(texts, reference, whole_model("base", base), progress)
    ...  # the command's own work
    evaluation = evaluator.run([with_adapters("result", base, [(adapter, 1.0)])])

No variant is ever written or whole in memory.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import open_named_base
from lorafold.adapters.companions import MODULES
from lorafold.adapters.families import detect_layout
from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.causal.scores import ScoreSums, outputs_of, prediction_sums
from lorafold.calibration.embeddings import Embedder, lists_pooling
from lorafold.calibration.examples import examples_for
from lorafold.calibration.session import TextSession, running_quietly
from lorafold.calibration.settings import CalibrationOptions
from lorafold.calibration.tasks import TextTask, is_headless, task_of
from lorafold.calibration.tokenizers import config_beside
from lorafold.calibration.variants import Variant, VariantNetworks
from lorafold.call_log import call_log, text_options
from lorafold.dialects.whole_models import open_given_base
from lorafold.errors import MismatchError, UnsupportedError, UsageError
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Selection
from lorafold.merging.exact import ExactWeight
from lorafold.merging.planning import MergeOptions, MergePlan, plan_merge
from lorafold.merging.side_files import side_files
from lorafold.models.model import Model
from lorafold.models.tokenizers import is_tokenizer_file
from lorafold.storage.files import LocalFile
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source
from lorafold.wording import some

_VARIANTS_AT_ONCE = 7  # each holds its states for the whole text, until the last has run


@dataclass(frozen=True, kw_only=True)
class Score:
    """How one model answered, as means over the answers. A figure that does not apply is None."""

    name: str
    loss: float | None  # in nats a token
    kl: float | None  # KL(reference ‖ this model), in nats
    top1_agreement: float | None  # the share of answers whose first choice is the reference's
    cosine: float | None  # between its embeddings and the reference's
    score_error: float | None  # the root mean square of its scores minus the reference's
    borrowed: tuple[str, ...] = ()  # what it lacks, or lacks rows of, and took from the reference


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What `--evaluate` found. Every model is compared with the reference."""

    text: str
    task: str  # a value of `TextTask`
    examples: int  # windows or lines of the text
    answers: int  # the predictions or embeddings that each mean is taken over
    reference: Score
    results: tuple[Score, ...]
    base: Score | None  # the yardstick


def open_text_base(
    base: Source | None, adapters: Sequence[Adapter], progress: Progress | None
) -> Model:
    """Opens the base to run text through, which by default is the first that an adapter names.

    Adapters for diffusion models are refused before their base, a long download, is fetched.
    """
    access = HubAccess(progress=progress)
    if base is None or (isinstance(base, str) and not os.path.exists(base)):
        require_for_text(adapters)
    if base is not None:
        return open_given_base(base, adapters[0], access)
    if not (naming := next((adapter for adapter in adapters if adapter.training.base), None)):
        raise UsageError(
            f"to run the model for {text_options()}, you need --base; {adapters[0].label} does not "
            "name its own"
        )
    return open_named_base(naming, access, remedy="pass the base as --base")


def require_for_text(adapters: Iterable[Adapter]) -> None:
    """Refuses an adapter whose names show that it is for a diffusion model."""
    for adapter in adapters:
        is_of_transformers = adapter.training.task or adapter.training.model_type
        if not is_of_transformers and detect_layout(adapter).name_table:
            raise UnsupportedError(
                f"{adapter.label} is for a diffusion model, which does not answer to text; leave "
                f"out {text_options()}, and go by the error in the weights"
            )


def whole_model(name: str, model: Model) -> Variant:
    """Returns a checkpoint as a variant, with the values that it stores."""
    return Variant(
        name=name, model=model, weights=model.weights, files=side_files(model, []).merged
    )


def planned_model(name: str, plan: MergePlan) -> Variant:
    """Returns a merge as a variant, without rounding. It answers as the base with its adapters."""
    return Variant(
        name=name,
        model=plan.model,
        weights={key: ExactWeight.of(key, recipe) for key, recipe in plan.recipes.items()},
        config_changes=plan.config_changes,
        files=side_files(plan.model, plan.adapters).merged,
        is_for_embeddings=any(map(_is_for_embeddings, plan.adapters)),
    )


def _is_for_embeddings(adapter: Adapter) -> bool:
    task = adapter.training.task
    return task == "FEATURE_EXTRACTION" if task else is_headless(adapter.training.model_class)


def with_adapters(
    name: str,
    base: Model,
    weighted: Sequence[tuple[Adapter, float]],
    options: MergeOptions | None = None,
) -> Variant:
    """Returns a base with adapters at their strengths as a variant. It reads only headers."""
    return planned_model(name, plan_merge(base, weighted, options or as_trained()))


def as_trained(fan_in_fan_out: bool | None = None) -> MergeOptions:
    """Returns the options that apply all of an adapter at its own scale."""
    return MergeOptions(
        schedule=Schedule.parse(1, None, "block", None),
        selection=Selection(),
        fan_in_fan_out=fan_in_fan_out,
    )


class Evaluator:
    """The text of `--evaluate` as examples, with the reference and the base that will answer it.

    Making one refuses a bad text, a missing tokenizer and a model that text cannot run. That takes
    little time, so a command does it before its own work.
    """

    def __init__(
        self,
        texts: CalibrationOptions,
        reference: Variant,
        base: Variant | None,
        progress: Progress | None,
    ) -> None:
        assert texts.evaluate
        self._text, self._reference, self._base = texts.evaluate, reference, base
        known = [reference, *filter(None, [base])]
        self._configs = [*(own.own_config for own in known), config_beside(texts.tokenizer)]
        self._files = next((own.files for own in known if MODULES in own.files), {})
        with running_quietly():
            model = reference.described(self._configs)
            self.task = task_of(model, reference.is_for_embeddings or lists_pooling(self._files))
            self._networks = VariantNetworks(model, self.task, texts.device, progress)
            self._configs.insert(0, model.config)
            if base:
                self._network(base)
            if self.task is TextTask.EMBEDDING:
                Embedder(self._files)  # which refuses steps that it cannot run
        session = TextSession(
            reference.model,
            model.language_configs[-1],
            replace(texts, calibrate=(), evaluate=None),
            known[-1].model.checkpoint.location,
            {name: file for name, file in reference.files.items() if is_tokenizer_file(name)},
        )
        with session.started(None):
            length = session.window_tokens
            if self.task is not TextTask.CAUSAL:  # RoBERTa's config counts two positions too many
                length = min(length, session.tokenizer.model_max_length)
            file = LocalFile(self._text)
            self._examples = examples_for(self.task, file, session.tokenizer, length)
            self._networks.reference.require_known(batch.tokens for batch in self._examples)

    def run(self, results: Sequence[Variant]) -> Evaluation:
        """Runs the text through the reference, each of the `results` and the base."""
        variants, others = [*results, *filter(None, [self._base])], list[Score]()
        with running_quietly():
            for start in range(0, len(variants) or 1, _VARIANTS_AT_ONCE):
                answers, (reference, *scores) = self._scores(variants[start:][:_VARIANTS_AT_ONCE])
                others += scores
        call_log().warnings += [
            f"{score.name} lacks all or part of {some(score.borrowed)}, and was evaluated with "
            f"the values of {reference.name} in their place; on its own it would do worse"
            for score in others[: len(results)]
            if score.borrowed
        ]
        return Evaluation(
            text=str(self._text),
            task=self.task.value,
            examples=sum(len(batch.tokens) for batch in self._examples),
            answers=answers,
            reference=reference,
            results=tuple(others[: len(results)]),
            base=others[-1] if self._base else None,
        )

    def _scores(self, others: Sequence[Variant]) -> tuple[int, list[Score]]:
        """Returns the number of answers, and the scores of the reference and of some others."""
        variants = [self._reference, *others]
        networks, borrowed = zip(
            (self._networks.reference, ()), *map(self._network, others), strict=True
        )
        stages = [(f"Evaluating {v.name}", own) for v, own in zip(variants, networks, strict=True)]
        if self.task is TextTask.EMBEDDING:
            sums = self._embedding_sums(stages, variants)
        else:
            sums = prediction_sums(stages, self._examples)
        return sums[0].answers, list(map(self._score, variants, sums, borrowed))

    def _network(self, variant: Variant) -> tuple[CausalNetwork, tuple[str, ...]]:
        model = variant.described(self._configs)
        return self._networks.like_reference(model, is_base=variant is self._base)

    def _embedding_sums(
        self, stages: Sequence[tuple[str, CausalNetwork]], variants: Sequence[Variant]
    ) -> list[ScoreSums]:
        """Compares embeddings. A variant that lists no pooling of its own gets the others'."""
        embedders = [Embedder(v.files if MODULES in v.files else self._files) for v in variants]
        sums = [ScoreSums() for _ in variants]
        for _, index, states in outputs_of(stages, self._examples):
            vectors = embedders[index](states.cpu())
            if index == 0:
                reference = vectors
            if vectors.shape != reference.shape and variants[index] is self._base:
                vectors = embedders[0](states.cpu())  # training gave it a projection
            if vectors.shape != reference.shape:
                raise MismatchError(
                    f"the embeddings of {variants[index].name} have {vectors.shape[1]} values, and "
                    f"those of {variants[0].name} {reference.shape[1]}, so they have no cosine; "
                    "leave out --evaluate"
                )
            sums[index].add_embeddings(reference, vectors)
        return sums

    def _score(self, variant: Variant, sums: ScoreSums, borrowed: tuple[str, ...]) -> Score:
        count, task = sums.answers, self.task
        chooses = task not in (TextTask.EMBEDDING, TextTask.SCORING)
        score_error = math.sqrt(sums.squared_difference / count)
        return Score(
            name=variant.name,
            loss=sums.loss / count if task.predicts_tokens else None,
            kl=max(0.0, sums.kl / count) if chooses else None,
            top1_agreement=sums.agreements / count if chooses else None,
            cosine=min(1.0, sums.cosine / count) if task is TextTask.EMBEDDING else None,
            score_error=score_error if task is TextTask.SCORING else None,
            borrowed=borrowed,
        )
