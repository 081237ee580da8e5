"""Brings an adapter to the point where only its ranks remain to be chosen."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.bases import other_base_warning
from lorafold.calibration.settings import CalibrationOptions
from lorafold.converting.baking import baked, gains_of, has_strength, unscaled_warnings
from lorafold.converting.skipped import skipped_squared_norm
from lorafold.dialects.single_file.pairs import as_lora_pairs, becomes_a_pair
from lorafold.dialects.whole_models import open_given_base
from lorafold.errors import UnsupportedError, UsageError
from lorafold.matching.packed import may_be_convolution
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Selection
from lorafold.merging.base_weights import on_base
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.merging.planning import MergeOptions
from lorafold.methods.transforms import WeightLoader
from lorafold.models.model import Model
from lorafold.operations.calibrating_adapters import AdapterCalibrator
from lorafold.operations.evaluating import as_trained, open_text_base, with_adapters
from lorafold.operations.evaluating_adapters import AdapterEvaluator
from lorafold.operations.named_adapters import NamedAdapter
from lorafold.operations.named_bases import named_base_if_any, required_base
from lorafold.operations.resize.selecting import SelectedAdapter, selected
from lorafold.operations.tables import NEEDS_BASE, TableSettler, highest_rank
from lorafold.operations.writing import AdapterWriter
from lorafold.resizing.modules import resize_modules_of
from lorafold.storage.hub import HubAccess
from lorafold.storage.sources import Source


@dataclass(frozen=True, kw_only=True)
class Adjustments:
    """What `resize` does to an adapter besides lowering its ranks."""

    tables: TableSettler
    schedule: Schedule = field(default_factory=lambda: as_trained().schedule)
    strength: float = 1.0  # the adapter's own
    selection: Selection | None = None
    fan_in_fan_out: bool | None = None

    def changes(self, named: NamedAdapter) -> bool:
        """Says whether there is something to do even with no size option."""
        is_scaled = named.strength_curve or has_strength(self.schedule, named.strength)
        has_alpha = named.alpha or self.schedule.alpha
        return bool(is_scaled or has_alpha or self.selection or self.tables.mode == "reduce")

    @property
    def merge_options(self) -> MergeOptions:
        """The options under which a merge applies the original adapter as it is asked for."""
        selection = self.selection or Selection()
        return replace(as_trained(self.fan_in_fan_out), schedule=self.schedule, selection=selection)


@dataclass(frozen=True, kw_only=True)
class PreparedAdapter:
    """An adapter that is ready to be reduced, with what any base and texts contribute."""

    adapter: Adapter
    has_base: bool
    bases: dict[Module, WeightLoader]  # they read each module's weight in the base
    calibrator: AdapterCalibrator | None
    evaluator: AdapterEvaluator | None
    skipped: tuple[str, ...]
    skipped_squared_norm: float
    notes: tuple[str, ...]


def prepare(
    source: Adapter,
    adjustments: Adjustments,
    base: Source | None,
    texts: CalibrationOptions | None,
    writer: AdapterWriter,
) -> PreparedAdapter:
    """Opens any base, selects the modules, bakes the strength in, and settles the saved tables."""
    progress, tables, stated = (
        writer.run.runner.progress,
        adjustments.tables,
        adjustments.fan_in_fan_out,
    )
    schedule, strength = adjustments.schedule.of(source), adjustments.strength
    _require_resizable(source, writer)
    model = _base_to_match_on(source, schedule, base, texts, writer)
    writer.request.check([*source.checkpoint.paths, *(model.checkpoint.paths if model else ())])
    whole = without_frozen_base(source, model)
    evaluator = None
    if texts:
        options = adjustments.merge_options
        evaluator = AdapterEvaluator.of_adapters(
            texts, model, [(whole, strength)], options, progress
        )

    selection = adjustments.selection
    part = selected(whole, selection, model, stated) if selection else SelectedAdapter(whole)
    known = model or _base_for_tables(part.adapter, tables, writer)
    adapter = tables.without_unchanged(part.adapter, known)
    loaders: dict[Module, WeightLoader] = {}
    kernels: dict[Module, tuple[int, ...]] = {}
    if model:
        adapter, loaders, kernels = on_base(model, adapter, stated)
    gains = gains_of(adapter, strength, schedule, model, stated) | dict.fromkeys(part.zeroed, 0.0)
    calibrator = None
    if model and texts and texts.calibrate:
        plain = replace(baked(adapter, gains, writer.spill), own_strength=None, own_alpha=None)
        reference = with_adapters("original", model, [(plain, 1.0)], as_trained(stated))
        calibrator = AdapterCalibrator(texts, reference, model, stated, progress)

    stored, adapter = adapter.modules, baked(as_lora_pairs(adapter, kernels), gains, writer.spill)
    bases = {new: loaders[old] for old, new in zip(stored, adapter.modules, strict=True) if loaders}
    notes = [*(selection.warnings() if selection else ()), *adjustments.schedule.warnings([source])]
    notes += filter(None, [known and other_base_warning(source, known)])
    notes += unscaled_warnings(adapter) * has_strength(schedule, strength)
    is_sized = writer.rank_target.rank or writer.rank_target.needs_spectra
    return PreparedAdapter(
        adapter=tables.reduced(adapter, known, None if is_sized else highest_rank(adapter)),
        has_base=known is not None,
        bases=bases,
        calibrator=calibrator,
        evaluator=evaluator,
        skipped=part.skipped,
        skipped_squared_norm=skipped_squared_norm(
            [(whole, strength)], part.skipped, schedule, known
        ),
        notes=tuple(notes),
    )


def _base_to_match_on(
    source: Adapter,
    schedule: Schedule,
    base: Source | None,
    texts: CalibrationOptions | None,
    writer: AdapterWriter,
) -> Model | None:
    """Returns the base that was given, or else the named one if the factors depend on it."""
    request, progress = writer.request, writer.run.runner.progress
    if texts:
        return open_text_base(base, [source], progress)
    if base is not None:
        return open_given_base(
            base, source, HubAccess(download=source.reads_base, progress=progress)
        )
    if dependent := next((module for module in source.modules if module.needs_base), None):
        refusal = (
            f"{source.label} is {'DoRA' if dependent.dora else dependent.kind}, whose effect "
            "depends on the base; pass the base as --base"
        )
        return required_base(source, refusal, request, progress)
    if unsure := next(filter(may_be_convolution, source.modules), None):
        refusal = (
            f"{source.label}: {unsure.name} has the shapes of a convolution, whose rank loralib "
            "counts in kernels; pass the base as --base, which shows its kernel"
        )
        return required_base(source, refusal, request, progress)
    return named_base_if_any(source, request, progress) if schedule.varies else None


def _base_for_tables(adapter: Adapter, tables: TableSettler, writer: AdapterWriter) -> Model | None:
    request, progress = writer.request, writer.run.runner.progress
    if tables.needs_base(adapter):
        return required_base(adapter, f"{adapter.label}: {NEEDS_BASE}", request, progress)
    return named_base_if_any(adapter, request, progress) if tables.wants_base(adapter) else None


def _require_resizable(adapter: Adapter, writer: AdapterWriter) -> None:
    """Refuses an adapter that has no factors, and cannot be given any in its own dialect."""
    adapter.require_usable()
    wide = next((module for module in adapter.modules if module.is_of_other_method), None)
    if not resize_modules_of(adapter) and not wide:
        raise UnsupportedError(
            f"{adapter.label} has no low-rank module to resize; `lorafold inspect` shows what it "
            "holds"
        )
    others = (module for module in adapter.modules if not becomes_a_pair(module, adapter))
    if other := next((module for module in others if module.is_of_other_method), None):
        raise UnsupportedError(
            f"{adapter.label} is {other.kind}, which resize cannot write in its own format; "
            f"`lorafold convert` with {'--base and ' * other.needs_base}--rank turns it into plain "
            "LoRA"
        )
    if wide and not writer.reduces and not writer.pad:
        raise UsageError(
            f"{adapter.label} is {wide.kind}, which resize makes plain LoRA, so give --rank or "
            "another size option; `lorafold convert` can keep it as it is"
        )
