"""Fits a merge's rounding to a text, and measures the result on another.

The merge is first computed with plain rounding, into a scratch folder. The text then runs through
the exact model, and each block's weights are fitted to the inputs that they met there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass, replace
from typing import Any

from lorafold.calibration.causal.configs import causal_class, gguf_config
from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.causal.parameters import CausalModel
from lorafold.calibration.causal.scores import divergences
from lorafold.calibration.causal.uses import StoredMatrix
from lorafold.calibration.session import CalibrationSource, TextSession
from lorafold.calibration.settings import CalibrationOptions
from lorafold.calibration.tokenizers import config_beside
from lorafold.call_log import took_effect
from lorafold.execution.options import OutputRequest, RunOptions
from lorafold.merging.exact import ExactWeight
from lorafold.merging.merged_model import MergedModel
from lorafold.merging.rounding_loss import (
    RoundingLoss,
    RoundingStats,
    rounding_loss,
    stochastic_warnings,
)
from lorafold.models.model import Model
from lorafold.models.tokenizers import tokenizer_files
from lorafold.operations.merge.fitting import MatrixInputs, WeightFit
from lorafold.operations.merge.observing import SeenInputs, SplitText, inputs_by_block
from lorafold.operations.merge.staging import StagedMerge, output_key
from lorafold.quantisation.base import QuantisedWeight
from lorafold.quantisation.fitting.metric import InputMetric
from lorafold.quantisation.rounding import Rounding
from lorafold.storage.tensors import FileTensor, LazyTensor
from lorafold.wording import counted, some

_LITTLE_KEPT = 0.1
_TABLE_DAMPING = 1.0  # a tied head's rows are also looked up, and there every error counts alike


@dataclass(frozen=True, kw_only=True)
class TextFit:
    """What `--calibrate` did with each quantised weight that the merge wrote."""

    sources: tuple[CalibrationSource, ...]
    held_back_tokens: int
    fitted: tuple[str, ...]
    no_better: tuple[str, ...]  # these keep plain rounding, which did as well on held-back text
    not_fitted: tuple[str, ...]  # so do these, since the text gave no inputs or the format no grid


@dataclass(frozen=True, kw_only=True)
class TextScores:
    """What running text through a merged model showed."""

    fit: TextFit | None = None
    is_fitted: bool = False  # some weight was fitted, or in a dry run would be tried
    rounding_loss: RoundingLoss | None = None  # of the fitted result, if any weight was fitted
    kl: float | None = None
    plain_kl: float | None = None
    warnings: tuple[str, ...] = ()


@contextmanager
def calibrated(
    merged: MergedModel,
    base: Model,
    texts: CalibrationOptions,
    rounding: Rounding,
    request: OutputRequest,
    run: RunOptions,
) -> Iterator[tuple[MergedModel, TextScores]]:
    """Yields the merge to write, whose fitted tensors last until the `with` block ends."""
    if not texts.paths:
        yield merged, TextScores()
        return
    config = _language_config(merged, texts, request.dry_run)
    warnings = [*_format_warnings(merged)] if texts.calibrate else []
    can_fit = bool(texts.calibrate) and any(r.packed for r in merged.plan.recipes.values())
    if request.dry_run or not (can_fit or texts.evaluate):
        took_effect("tokenizer", "window_tokens", *["windows"] * bool(texts.calibrate))
        yield merged, TextScores(is_fitted=can_fit, warnings=tuple(warnings))
        return
    trained = {n: f for a in merged.plan.adapters for n, f in tokenizer_files(a.checkpoint).items()}
    session = TextSession(base, config, texts, merged.plan.model.checkpoint.location, trained)
    with session.started(request.path):
        job = _TextJob(StagedMerge(merged.plan, session.scratch), config, rounding, texts, run)
        fit = job.fit(session) if can_fit else None
        scores = TextScores(fit=fit, warnings=(*warnings, *session.warnings, *job.warnings))
        if fit and fit.fitted:
            loss = job.rounding_loss()
            notes = (*scores.warnings, *stochastic_warnings(rounding, merged.plan))
            notes += () if texts.evaluate else tuple(_lost_update_warnings(loss))
            scores = replace(scores, is_fitted=True, rounding_loss=loss, warnings=notes)
            merged = replace(merged, plan=job.staged.as_copies())
        yield merged, job.evaluated(session, scores) if texts.evaluate else scores


class _TextJob:
    """A merge that is staged with plain rounding, and whose weights may then be fitted."""

    def __init__(
        self,
        staged: StagedMerge,
        config: Mapping[str, Any],
        rounding: Rounding,
        texts: CalibrationOptions,
        run: RunOptions,
    ) -> None:
        self.staged, self.warnings = staged, list[str]()
        self._rounding, self._texts, self._runner = rounding, texts, run.runner
        self._measured = staged.compute(rounding, run.device, run.runner.at("Rounding"))
        model = staged.model()
        self._plain = dict(model.decoded_tensors)
        self._exact = staged.exact_weights(self._plain)
        self._model = CausalModel(model, self._exact, [config])
        self._fits: dict[str, WeightFit] = {}  # of the weights that were fitted

    def fit(self, session: TextSession) -> TextFit:
        """Fits every weight that can be, and stages the result in place of plain rounding's."""
        recipes = {n: self.staged.plan.recipes[output_key(n, w)] for n, w in self._plain.items()}
        packed = {name: recipe for name, recipe in recipes.items() if recipe.packed}
        found = {n: WeightFit.of(r, self._plain[n], self._texts.device) for n, r in packed.items()}
        fits = {name: fit for name, fit in found.items() if fit}
        text, tried = SplitText.of(session.windows), set[str]()
        with closing(inputs_by_block(self._network(self._exact), text, fits)) as blocks:
            for seen in blocks:
                for name, inputs in _by_weight(seen).items():
                    if name not in tried:  # blocks may share a weight
                        tried.add(name)
                        self._fit_weight(name, fits[name], inputs)
                    inputs.clear()
        if others := [name for name in packed if name not in fits]:
            types = {recipe.packed.type_name for n in others if (recipe := packed[n]).packed}
            self.warnings.append(
                f"--calibrate cannot fit {' and '.join(sorted(types))}, so plain rounding stays in "
                f"{counted(len(others), 'weight')}: {some(others)}"
            )
        return TextFit(
            sources=session.sources,
            held_back_tokens=sum(batch.numel() for batch in text.held_back),
            fitted=tuple(name for name in packed if name in self._fits),
            no_better=tuple(name for name in packed if name in tried and name not in self._fits),
            not_fitted=tuple(name for name in packed if name not in tried),
        )

    def rounding_loss(self) -> RoundingLoss | None:
        """Measures how much of the update the staged tensors hold."""
        measured, weights = dict(self._measured), self.staged.model().decoded_tensors
        for name, fit in self._fits.items():
            written = WeightFit.of(fit.recipe, weights[name], fit.device)
            assert written
            tensors = (*(ExactWeight.of(name, r) for r in (fit.recipe.original, fit.recipe)),)
            elements = range(written.plain.count if fit.recipe.updates else 0)
            chunks = zip(*(t.chunks(elements) for t in (*tensors, written.plain)), strict=True)
            measured[fit.recipe.outputs[0]] = [
                astuple(RoundingStats.of(before.float(), exact, after, 1.0))
                for before, exact, after in chunks
            ]
        return rounding_loss([own for all_ in measured.values() for own in all_], self._rounding)

    def evaluated(self, session: TextSession, scores: TextScores) -> TextScores:
        """Returns the scores with the KL of the result, and that of plain rounding."""
        others = {"Evaluating plain rounding": self._network(self._plain)}
        if self._fits:
            others["Evaluating the result"] = self._network(self.staged.model().decoded_tensors)
        found = divergences(self._network(self._exact), others, session.evaluated)
        scores = replace(scores, plain_kl=found[0], kl=found[-1])
        if found[-1] <= found[0]:
            return scores
        warning = (
            f"on {self._texts.evaluate}, calibration did worse than plain rounding (KL "
            f"{found[-1]:.3g} against {found[0]:.3g}); calibrate on more text, of that kind too"
        )
        return replace(scores, warnings=(*scores.warnings, warning))

    def _fit_weight(
        self, name: str, fit: WeightFit, inputs: Mapping[StoredMatrix, MatrixInputs]
    ) -> None:
        """Stages a weight's fit if it is any better, and deletes the files that nothing needs."""
        tensors, sink = self.staged.new_files(fit.recipe.outputs)
        spare: list[FileTensor] = list(tensors.values())
        if fit.write(inputs, sink, replace(self._runner, progress=None)):
            spare = [] if self._texts.evaluate else [self.staged.tensors[key] for key in tensors]
            self.staged.tensors |= tensors
            self._fits[name] = fit
        for path in filter(None, (tensor.file.path for tensor in spare)):
            path.unlink()

    def _network(self, weights: Mapping[str, LazyTensor]) -> CausalNetwork:
        progress = self._runner.progress or (lambda stage, done, total: None)
        return CausalNetwork(self._model, weights, self._texts.device, progress)


def _by_weight(
    seen: dict[StoredMatrix, SeenInputs],
) -> dict[str, dict[StoredMatrix, MatrixInputs]]:
    """Turns a block's inputs into metrics, and empties `seen` so that their memory is free.

    A matrix is left out if the text gave it nothing to fit on, or nothing to judge the fit by.
    """
    matrices = defaultdict[SeenInputs, list[StoredMatrix]](list)
    for matrix in list(seen):
        matrices[seen.pop(matrix)].append(matrix)
    found = defaultdict[str, dict[StoredMatrix, MatrixInputs]](dict)
    while matrices:
        inputs, sharing = matrices.popitem()
        if inputs.fitting.tokens and inputs.held_back.tokens:
            inputs.fitting.finish()
            inputs.held_back.finish()
            metric = InputMetric.of(inputs.fitting, _TABLE_DAMPING * inputs.is_also_looked_up)
            for matrix in sharing if metric else ():
                assert metric
                found[matrix.key][matrix] = MatrixInputs(metric, inputs.held_back)
    return found


def _language_config(
    merged: MergedModel, texts: CalibrationOptions, is_dry_run: bool
) -> Mapping[str, Any]:
    """Returns the config of the language model that is written, and refuses any other model."""
    model = merged.decoded_plan.model
    if not model.checkpoint.is_gguf:
        causal_class(model.config, model.label)
        return model.language_configs[-1]
    if is_dry_run and model.gguf_layout:  # its header may not be on this machine
        return {}
    of_base = {} if merged.base.checkpoint.is_gguf else merged.base.config
    return gguf_config(model, model.decoded_tensors, [of_base, config_beside(texts.tokenizer)])


def _lost_update_warnings(loss: RoundingLoss | None) -> Iterator[str]:
    """Warns of a fit that holds so little of the update that only its KL could speak for it."""
    if loss and loss.kept < _LITTLE_KEPT:
        yield (
            f"even with calibration only {loss.kept:.0%} of the update survived; --evaluate TEXT "
            "measures what is left of its effect, and a merge into the 16-bit original keeps it"
        )


def _format_warnings(merged: MergedModel) -> Iterator[str]:
    """Warns of a result in which `--calibrate` has nothing to fit, or only a wider type."""
    base, is_packed = merged.base, any(r.packed for r in merged.plan.recipes.values())
    is_quantised = any(isinstance(w, QuantisedWeight) for w in base.decoded_tensors.values())
    if merged.retyped:
        kinds = " and ".join(sorted({tensor.before for tensor in merged.retyped}))
        yield (
            f"--calibrate gains little where {kinds} becomes {merged.retyped[0].after}; it is made "
            "for --quantize same, which keeps the base's size"
        )
    elif not is_packed and merged.quantisation:
        yield "--calibrate has no effect, since no weight that changes is quantised"
    elif not is_packed:
        remedy = "--quantize same, and no --dtype" if is_quantised else "--quantize TYPE or --like"
        yield f"--calibrate has no effect, since the result is written in floats; pass {remedy}"
