"""Gives `--calibrate` to the commands that lower ranks.

    calibrator = AdapterCalibrator(texts, reference, base, fan_in_fan_out, progress)
    ...  # the plain SVD
    result, plain_svd, calibration = calibrator.improved(plain, writer)

It weighs each module's directions by their worth to the reference's answers, then trains the
factors toward those answers, and then keeps whichever result is closest on held-back text.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from lorafold.calibration.adapters.distilling import Lesson, Teacher, TrainedPair, distil
from lorafold.calibration.adapters.lessons import DividedText
from lorafold.calibration.adapters.memory import shortage
from lorafold.calibration.adapters.sensitivity import SensitivityProbe
from lorafold.calibration.adapters.sites import Site
from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.causal.whole import DifferentiableNetwork
from lorafold.calibration.session import CalibrationSource, TextSession, running_quietly
from lorafold.calibration.settings import CalibrationOptions
from lorafold.calibration.tasks import TextTask, task_of
from lorafold.calibration.tokenizers import config_beside
from lorafold.calibration.variants import Variant, VariantNetworks
from lorafold.call_log import call_log, new_call_log, took_effect
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.merging.planning import MergePlan, plan_merge
from lorafold.models.model import Model
from lorafold.models.tokenizers import is_tokenizer_file
from lorafold.operations.evaluating import as_trained, planned_model, whole_model
from lorafold.operations.evaluating_adapters import as_stored
from lorafold.operations.writing import AdapterWriter
from lorafold.quantisation.rounding import seeded
from lorafold.resizing.calibrated import CalibratedReducer
from lorafold.resizing.pair_sites import PairKey, pair_sites
from lorafold.resizing.plans import KeptRanks
from lorafold.resizing.reducer import ResizedAdapter
from lorafold.storage.hub import Progress
from lorafold.wording import counted, some

# With distilling to follow, more text than this is better spent on that.
_PROBED_TOKENS = 4096
_FEWEST_HELD_BACK_TOKENS = 16  # on fewer, a result that is worse than the SVD often looks better


@dataclass(frozen=True, kw_only=True)
class AdapterCalibration:
    """What `--calibrate` did. Each loss is on held-back text, for factors as they are stored."""

    result: str  # the one that was kept: "distilled", "weighted" or "svd"
    sources: tuple[CalibrationSource, ...]
    held_back_tokens: int
    measure: str  # "kl" in nats a token, or "states" for their relative squared error
    loss: float
    svd_loss: float  # of the plain SVD, with its own ranks or with these, whichever is lower
    weighted_loss: float  # before distilling
    steps: int  # of distilling that the result has had
    fits_in_memory: bool  # whether the whole model did, which distilling needs
    uncalibrated: tuple[str, ...]  # the modules that were left to the plain SVD


class CalibratedResult(NamedTuple):
    """A result, the plain SVD at its ranks, and what the report says of them."""

    result: ResizedAdapter
    plain_svd: ResizedAdapter
    calibration: AdapterCalibration | None


class _Candidate(NamedTuple):
    """A result that may be written, with its loss on the held-back text."""

    name: str
    result: ResizedAdapter
    loss: float
    steps: int = 0


class AdapterCalibrator:
    """A reference, its base and the text of `--calibrate`, to which one result can be fitted.

    Making one refuses a bad text, a missing tokenizer and a model that text cannot run. That takes
    little time, so a command does it before its own work.
    """

    # What the steps of `improved` leave for the next.
    _reference: DifferentiableNetwork
    _teacher: Teacher
    _sites: dict[PairKey, list[Site]]
    _fits: bool

    def __init__(
        self,
        texts: CalibrationOptions,
        reference: Variant,
        base: Model,
        fan_in_fan_out: bool | None,
        progress: Progress | None,
    ) -> None:
        self._base, self._options, self._device = base, as_trained(fan_in_fan_out), texts.device
        self._progress, self._size_bytes = progress, base.checkpoint.size_bytes
        own_configs = reference.own_config, whole_model("base", base).own_config
        self._configs = [*own_configs, config_beside(texts.tokenizer)]
        with running_quietly():
            model = reference.described(self._configs)
            task = _task(model, reference.is_for_embeddings)
            self._networks = VariantNetworks(model, task, texts.device, None)
        self._configs.insert(0, model.config)
        files = {name: file for name, file in reference.files.items() if is_tokenizer_file(name)}
        config, location = model.language_configs[-1], base.checkpoint.location
        session = TextSession(reference.model, config, texts, location, files)
        with session.started(None):
            length = session.window_tokens
            if task is not TextTask.CAUSAL:  # RoBERTa's config counts two positions too many
                length = min(length, session.tokenizer.model_max_length)
            self._text = DividedText.of(session, length)
        self._networks.reference.require_known([*self._text.fitted, *self._text.held_back])
        call_log().warnings += session.warnings

    def improved(self, plain: ResizedAdapter, writer: AdapterWriter) -> CalibratedResult:
        """Returns the best result that meets the writer's target, of which `plain` is the SVD."""
        target, plans = writer.rank_target, plain.plan.module_plans
        loses_rank = any(plan.kept < min(s.rank, s.max_rank) for s, plan in plans.items())
        if not loses_rank and not (target.rule and plans):
            call_log().warnings.append("--calibrate has no effect, since no module loses rank")
            return CalibratedResult(plain, plain, None)
        held_back_tokens = sum(tokens.numel() for tokens in self._text.held_back)
        if held_back_tokens < _FEWEST_HELD_BACK_TOKENS:
            call_log().warnings.append(
                f"--calibrate leaves only {counted(held_back_tokens, 'token')} to check a result "
                "on, so the result is the plain SVD; give more text"
            )
            return CalibratedResult(plain, plain, None)
        with running_quietly():
            merge = self._merge_plan(plain)
            self._sites = pair_sites(plain.plan, merge, self._network(merge).model)
            self._check_memory(plain)
            reducer = CalibratedReducer(plain.plan, writer.reducer((), is_read=True), writer.seed)
            self._study_reference(reducer, writer.seed)

            kept = reducer.ranks(target)
            is_same = all(kept[each] == plan.kept for each, plan in plans.items())
            same_ranks = plain if is_same else reducer.result(kept, {})
            # A rule gives a plain SVD another size, at which it is no yardstick.
            plains = [same_ranks] if is_same or target.rule else [plain, same_ranks]
            svds = [_Candidate("svd", own, self._loss(own)) for own in plains]
            fitted = self._fitted(reducer, kept)
        best = min(*svds, *fitted, key=lambda candidate: candidate.loss)
        calibration = AdapterCalibration(
            result=best.name,
            sources=self._text.sources,
            held_back_tokens=held_back_tokens,
            measure="kl" if self._teacher.head else "states",
            loss=best.loss,
            svd_loss=min(candidate.loss for candidate in svds),
            weighted_loss=fitted[0].loss,
            steps=best.steps,
            fits_in_memory=self._fits,
            uncalibrated=tuple(each.module.name for each in reducer.uncalibrated),
        )
        call_log().warnings += _warnings(calibration, any(each.module.dora for each in plans))
        plain_svd = best.result if best.name == "svd" else same_ranks
        return CalibratedResult(best.result, plain_svd, calibration)

    def _check_memory(self, plain: ResizedAdapter) -> None:
        specs = (s for plan in plain.plan.module_plans.values() for s in plan.specs.values())
        tokens = max(batch.numel() for batch in self._text.fitted)
        lack = shortage(self._networks.reference, tokens, sum(spec.count for spec in specs))
        self._fits = not lack
        if lack:
            call_log().warnings.append(
                f"distilling needs {lack}, so the factors were only weighted by the text, which "
                "gains less; to distil them too, free some memory or lower --window-tokens"
            )

    def _study_reference(self, reducer: CalibratedReducer, seed: int) -> None:
        """Measures the sensitivities in the reference, and keeps what it answers to the text."""
        sites = {
            sensitivity: self._sites.get((each, index), ())
            for each, own in reducer.sensitivities.items()
            for index, sensitivity in enumerate(own)
        }
        took_effect("seed")
        probe, lessons = SensitivityProbe(sites, seeded(seed, "labels")), []
        network = DifferentiableNetwork(self._networks.reference, holds_blocks=self._fits)
        for done, tokens in enumerate(self._text.fitted):
            self._advance("Calibrating", done, len(self._text.fitted))
            is_probed = not self._fits or probe.answers < _PROBED_TOKENS
            states = probe.run(network, tokens) if is_probed else network.last_states(tokens)
            lessons.append(Lesson(tokens, states))
        held_back = [Lesson(own, network.last_states(own)) for own in self._text.held_back]
        self._teacher = Teacher(head=network.head, lessons=lessons, held_back=held_back)
        self._reference = network
        network.release()
        self._advance("Calibrating", len(lessons), len(lessons))
        reducer.order(probe.answers)

    def _fitted(self, reducer: CalibratedReducer, kept: KeptRanks) -> list[_Candidate]:
        """Returns the weighted result, and after it the distilled one if training has gained."""
        pairs = reducer.best_pairs(kept)
        weighted = reducer.result(kept, pairs)
        trained = {
            (each, index): TrainedPair(pair, each.scale, self._sites[each, index], self._device)
            for (each, index), pair in pairs.items()
            if self._fits and not each.module.dora  # DoRA's effect is not that of adding its pair
        }
        if not trained:
            return [_Candidate("weighted", weighted, self._loss(weighted))]
        with self._running(weighted) as network:
            loss, steps = distil(network, list(trained.values()), self._teacher, self._advance)
        candidates = [_Candidate("weighted", weighted, loss)]
        if steps:
            result = reducer.result(kept, pairs | {key: own.best for key, own in trained.items()})
            candidates.append(_Candidate("distilled", result, self._loss(result), steps))
        return candidates

    def _loss(self, result: ResizedAdapter) -> float:
        self._advance("Checking", 0, 1)
        with self._running(result) as network:
            loss = self._teacher.held_back_loss(network)
        self._advance("Checking", 1, 1)
        return loss

    @contextmanager
    def _running(self, result: ResizedAdapter) -> Iterator[DifferentiableNetwork]:
        """Yields the base with a result, as a loader would apply it from its files."""
        network = DifferentiableNetwork(
            self._network(self._merge_plan(result)), holds_blocks=self._fits, like=self._reference
        )
        yield network
        network.release()

    def _merge_plan(self, result: ResizedAdapter) -> MergePlan:
        try:
            with new_call_log():  # no option of the user's bears on reading a result
                return plan_merge(self._base, [(as_stored(result), 1.0)], self._options)
        except MismatchError as error:
            raise MismatchError(
                f"the result cannot be run in the output's format ({error}); leave out "
                "--calibrate, or work on the adapter in PEFT's format"
            ) from error

    def _network(self, plan: MergePlan) -> CausalNetwork:
        model = planned_model("result", plan).described(self._configs)
        return self._networks.like_reference(model, is_base=False)[0]

    def _advance(self, stage: str, done: int, total: int) -> None:
        """Reports passes through the model as the bytes of the weights that they go through."""
        if self._progress:
            self._progress(stage, done * self._size_bytes, total * self._size_bytes)


def _task(model: Model, is_for_embeddings: bool) -> TextTask:
    """Returns how a model is run: for its next tokens, or else for the last states of its body."""
    task = task_of(model, is_for_embeddings)
    if model.config.get("is_encoder_decoder"):
        raise UnsupportedError(
            f"{model.label} has an encoder and a decoder, and --calibrate is for models with one "
            "of them; leave it out, and --evaluate still shows what the plain SVD loses"
        )
    return task if task is TextTask.CAUSAL else TextTask.EMBEDDING


def _warnings(calibration: AdapterCalibration, has_dora: bool) -> Iterator[str]:
    if calibration.result == "svd":
        yield "the result is the plain SVD, since calibration came no closer on held-back text"
        return
    if names := calibration.uncalibrated:
        yield (
            f"--calibrate left {counted(len(names), 'module')} to the plain SVD ({some(names)}): "
            "it cannot fit modules that the text never reaches, convolutions, tied or saved "
            "embeddings and heads, or extracted stacks of experts"
        )
    if calibration.fits_in_memory and has_dora:
        yield "DoRA's factors are weighted by the text, but not distilled, which gains less"
