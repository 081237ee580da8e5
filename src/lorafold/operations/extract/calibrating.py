"""Runs text for `extract`, to fit the adapter to the fine-tune's answers and to compare them."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.calibration.settings import CalibrationOptions
from lorafold.converting.conversion import ConvertedAdapter
from lorafold.models.model import Model
from lorafold.operations.calibrating_adapters import AdapterCalibration, AdapterCalibrator
from lorafold.operations.evaluating import Evaluation, whole_model
from lorafold.operations.evaluating_adapters import AdapterEvaluator
from lorafold.operations.writing import AdapterWriter, WrittenAdapter
from lorafold.storage.hub import Progress


@dataclass(frozen=True)
class TextRuns:
    """What `--calibrate` and `--evaluate` ask of an extraction, which may be nothing."""

    calibrator: AdapterCalibrator | None = None
    evaluator: AdapterEvaluator | None = None

    @staticmethod
    def of(
        texts: CalibrationOptions,
        base: Model,
        tuned: Model,
        fan_in_fan_out: bool | None,
        progress: Progress | None,
    ) -> TextRuns:
        """Refuses texts and models that cannot be run, before any long work."""
        if not texts.paths:
            return TextRuns()
        arguments = texts, whole_model("fine-tune", tuned), base, fan_in_fan_out, progress
        return TextRuns(
            AdapterCalibrator(*arguments) if texts.calibrate else None,
            AdapterEvaluator(*arguments) if texts.evaluate else None,
        )

    def write(
        self, writer: AdapterWriter, converted: ConvertedAdapter
    ) -> tuple[WrittenAdapter, Evaluation | None, AdapterCalibration | None]:
        """Computes the adapter's factors, calibrates and evaluates them, and stores them."""
        result = plain_svd = writer.compute(converted, is_read=self != TextRuns())
        calibration = None
        if self.calibrator:
            result, plain_svd, calibration = self.calibrator.improved(result, writer)
        results = {"result": result} | ({} if plain_svd is result else {"plain SVD": plain_svd})
        evaluation = self.evaluator.run(results) if self.evaluator else None
        return writer.store(result, converted, plain_svd=plain_svd), evaluation, calibration
