"""Gives `--evaluate` to the commands that write an adapter.

    model, weighted = open_base_for(texts, base, weighted, hints, request, progress)
    evaluator = AdapterEvaluator.of_adapters(texts, model, weighted, options, progress)
    written, evaluation = write_evaluated(writer, converted, evaluator)

The result is evaluated before it is stored, so that a failure leaves no output.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import AdapterHints
from lorafold.calibration.settings import CalibrationOptions
from lorafold.calibration.variants import Variant
from lorafold.call_log import call_log, new_call_log, offered
from lorafold.converting.conversion import ConvertedAdapter
from lorafold.converting.options import ConvertOptions
from lorafold.dialects.reading import read_adapter
from lorafold.errors import MismatchError
from lorafold.execution.options import OutputRequest
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.merging.planning import MergeOptions
from lorafold.models.model import Model
from lorafold.operations.evaluating import (
    Evaluation,
    Evaluator,
    as_trained,
    open_text_base,
    whole_model,
    with_adapters,
)
from lorafold.operations.inputs import open_optional_base
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.resizing import storing
from lorafold.resizing.reducer import ResizedAdapter
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Source


def open_base_for(
    texts: CalibrationOptions,
    base: Source | None,
    weighted: Sequence[tuple[Adapter, float]],
    hints: AdapterHints,
    request: OutputRequest,
    progress: Progress | None,
) -> tuple[Model | None, list[tuple[Adapter, float]]]:
    """Does what `open_optional_base` does. With a text to run, there is always a base."""
    if not texts.paths:
        return open_optional_base(base, weighted, hints, request, progress)
    adapters = [adapter for adapter, _ in weighted]
    paths = [*hints.paths, *texts.paths, *(p for a in adapters for p in a.checkpoint.paths)]
    request.check(paths)  # before a download, which may be long
    model = open_text_base(base, adapters, progress)
    request.check([*paths, *model.checkpoint.paths])
    return model, [(without_frozen_base(a, model), strength) for a, strength in weighted]


class AdapterEvaluator:
    """An evaluator of new adapters for one base. Making one does all that can be checked early."""

    def __init__(
        self,
        texts: CalibrationOptions,
        reference: Variant,
        base: Model,
        fan_in_fan_out: bool | None,
        progress: Progress | None,
    ) -> None:
        self._base, self._files, self._options = base, reference.files, as_trained(fan_in_fan_out)
        self._evaluator = Evaluator(texts, reference, whole_model("base", base), progress)

    @staticmethod
    def of_adapters(
        texts: CalibrationOptions,
        base: Model | None,
        weighted: Sequence[tuple[Adapter, float]],
        options: ConvertOptions | MergeOptions,
        progress: Progress | None,
    ) -> AdapterEvaluator | None:
        """Returns an evaluator whose reference is the base with adapters, or None with no text.

        What `--only` and `--skip` leave out stays in the reference, so that its loss is measured.
        """
        if not (texts.evaluate and base):
            return None
        name = "original" if len(weighted) == 1 else "all adapters"
        whole = replace(as_trained(options.fan_in_fan_out), schedule=options.schedule)
        try:
            reference = with_adapters(name, base, weighted, whole)
        except MismatchError as error:
            selected = replace(whole, selection=options.selection)
            reference = with_adapters(name, base, weighted, selected)
            call_log().warnings.append(
                f"the reference of --evaluate also lacks what --only and --skip leave out: {error}"
            )
        return AdapterEvaluator(texts, reference, base, options.fan_in_fan_out, progress)

    def run(self, results: Mapping[str, ResizedAdapter]) -> Evaluation:
        """Evaluates each result, under its name in the report, as a loader would apply it."""
        return self._evaluator.run([self._variant(name, own) for name, own in results.items()])

    def _variant(self, name: str, result: ResizedAdapter) -> Variant:
        try:
            with new_call_log():  # no option of the user's bears on reading a result
                variant = with_adapters(name, self._base, [(as_stored(result), 1.0)], self._options)
        except MismatchError as error:
            raise MismatchError(
                f"the {name} cannot be evaluated in its format ({error}); leave out --evaluate, or "
                f"write PEFT's format with {offered('--to peft', 'convert')}"
            ) from error
        return replace(variant, files=self._files)


def as_stored(result: ResizedAdapter) -> Adapter:
    """Returns a result as it would be read from its files, so that its rounding counts."""
    plan, source = result.plan, result.plan.output_options.adapter.checkpoint
    shard = replace(
        source.shards[0],
        tensors=storing.tensors_of(result),
        metadata=plan.metadata(None),
        envelope=plan.scale_settings.envelope or source.shards[0].envelope,
    )
    hints = AdapterHints(config=plan.scale_settings.config)
    return read_adapter(replace(source, shards=(shard,)), HubAccess(), hints)


def write_evaluated(
    writer: AdapterWriter, converted: ConvertedAdapter, evaluator: AdapterEvaluator | None
) -> tuple[WrittenAdapter, Evaluation | None]:
    """Computes an adapter's factors, evaluates them if there is an evaluator, and stores them."""
    result = writer.compute(converted, is_read=evaluator is not None)
    evaluation = evaluator.run({"result": result}) if evaluator else None
    return writer.store(result, converted, plain_svd=result), evaluation
