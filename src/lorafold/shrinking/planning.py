"""Plans a narrowed model from the sizes and the method asked for, before any value is read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lorafold.architectures.core.widths import WidthRequest, Widths, WidthTable
from lorafold.calibration.session import CalibrationSession
from lorafold.calibration.settings import CalibrationOptions
from lorafold.errors import UnsupportedError, UsageError
from lorafold.models.labelling import LabelledModel
from lorafold.models.model import dtype_settings
from lorafold.shrinking.activation import mask_by_activation
from lorafold.shrinking.mlp_training import MlpTraining
from lorafold.shrinking.pruning import PruningMask
from lorafold.shrinking.rotation import rotate_model
from lorafold.shrinking.sizes import legal_widths
from lorafold.storage.dtypes import DType
from lorafold.storage.tensors import LazyTensor, TensorSpec

METHODS = ("slice", "activation", "rotate")


@dataclass(frozen=True, kw_only=True)
class ShrinkPlan:
    """The method, widths, tensor shapes and config changes of a narrowed model."""

    labelled: LabelledModel
    method: str  # one of METHODS
    refits: bool  # whether the layers are refitted by least squares
    rotates_stream: bool  # whether the residual stream is rotated into another basis
    widths: Widths  # of the result
    sliced: PruningMask  # what `slice` keeps; its shapes hold for every method
    specs: dict[str, TensorSpec]  # of the result's tensors
    config_changes: dict[str, object]

    def tensors(
        self, session: CalibrationSession, training: MlpTraining | None = None
    ) -> dict[str, LazyTensor]:
        """Returns the narrowed tensors by name, whose values are computed when they are read.

        For `activation` and `rotate`, this runs the calibration text. Tied tensors of one type stay
        one object. With `training`, a refit also trains each MLP that loses units.
        """
        labelled, specs = self.labelled, self.specs
        if self.method == "rotate":
            tensors = rotate_model(
                session,
                labelled,
                self.widths,
                specs,
                rotates_stream=self.rotates_stream,
                refit=self.refits,
                training=training,
            )
        else:
            mask = self.sliced
            if self.method == "activation":
                mask = mask_by_activation(session, labelled, self.widths, mask)
            tensors = {n: mask.cut(part, specs[n].dtype) for n, part in labelled.parts.items()}
        tied = [name for name in labelled.tied if name in tensors]
        return tensors | {
            n: tensors[tied[0]] for n in tied if specs[n].dtype == specs[tied[0]].dtype
        }

    def warnings(self, is_healed: bool = False) -> Iterator[str]:
        """Yields what the user should know about the result of this plan."""
        width_table = self.labelled.width_table
        if self.widths == width_table.widths:
            yield "these are the sizes that the model has, so nothing is narrowed"
        elif self.method == "slice" and not is_healed:
            better = (
                "; --calibrate TEXT keeps far more of its quality"
                if width_table.CALIBRATION
                else ""
            )
            yield (
                "the method slice looks at no data, so the result is a starting point for "
                f"training and not a finished model{better}"
            )
        if width_table.config.get("auto_map"):
            yield (
                f"{width_table.label} names code of its own (auto_map); the model was narrowed as "
                f"a stock {width_table.name}"
            )


def plan_shrink(
    labelled: LabelledModel,
    request: WidthRequest,
    method: str | None,
    settings: CalibrationOptions,
    refit: bool,
    dtype: DType | None,
) -> ShrinkPlan:
    """Returns the plan for narrowing a model, and refuses sizes or a method that do not suit it.

    A `method` of None is the best that the inputs allow, and a `dtype` of None keeps each tensor's
    type.
    """
    width_table, config = labelled.width_table, labelled.model.config
    widths = legal_widths(width_table, request)
    is_narrower = widths.hidden < width_table.widths.hidden
    method = _choose_method(method, width_table, settings, refit, is_narrower)
    sliced = PruningMask(width_table.slices(widths), width_table.factors(widths))
    specs = {
        n: TensorSpec(dtype or p.tensor.dtype, sliced.shape(p)) for n, p in labelled.parts.items()
    }
    changes = {k: v for k, v in width_table.settings(widths).items() if config.get(k) != v}
    changes |= dtype_settings(config, dtype) if dtype else {}
    rotates = method == "rotate"
    can_rotate = bool(width_table.CALIBRATION and width_table.CALIBRATION.can_rotate_stream)
    rotates_stream = rotates and can_rotate and (is_narrower or request.hidden is not None)
    return ShrinkPlan(
        labelled=labelled,
        method=method,
        refits=rotates and refit,
        rotates_stream=rotates_stream,
        widths=widths,
        sliced=sliced,
        specs=specs,
        config_changes=changes,
    )


def _choose_method(
    asked: str | None,
    width_table: WidthTable,
    settings: CalibrationOptions,
    refit: bool,
    narrows_stream: bool,
) -> str:
    """Returns the method that was asked for, or else the best that the inputs allow."""
    if asked not in (None, *METHODS):
        raise UsageError(f"--method is one of {', '.join(METHODS)}, not {asked!r}")
    language, name = width_table.CALIBRATION, width_table.name
    possible = METHODS[: 1 + bool(language) + bool(language and language.sublayers)]
    if narrows_stream and language and language.sublayers and not language.can_rotate_stream:
        if asked == "rotate":
            raise UnsupportedError(
                f"the residual stream of this {name} cannot be rotated, because a norm follows "
                "each attention and MLP; use --method activation, or leave out --hidden"
            )
        possible = METHODS[:2]
    method = asked or (possible[-1] if settings.calibrates else "slice")
    if method not in possible:
        raise UnsupportedError(f"--method {method} is not for {name}; use {' or '.join(possible)}")
    if settings.calibrates and not language:
        option = "--calibrate" if settings.calibrate else "--heal"
        raise UnsupportedError(
            f"{option} is for language models, and {name} is not one; leave it out"
        )
    if settings.generates and not settings.calibrate and not (language and language.final_norm):
        raise UsageError(f"{name} cannot write text of its own, so --heal needs --calibrate TEXT")
    if settings.evaluate and not (language and language.final_norm):
        raise UnsupportedError(f"--evaluate needs a model that predicts the next token, not {name}")
    if (method == "slice") == bool(settings.calibrate) and not settings.generates:
        need = "uses no data, so leave out" if settings.calibrate else "needs"
        raise UsageError(f"--method {method} {need} --calibrate TEXT")
    if not refit and method != "rotate":
        raise UsageError(
            f"--no-refit belongs to --method rotate, and the method here is {method}; leave it out"
        )
    return method
