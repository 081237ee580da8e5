"""Names the classified differences in the output dialect, as an adapter."""

from __future__ import annotations

from collections.abc import Sequence

from lorafold.adapters.adapter import Adapter, TrainingInfo
from lorafold.adapters.builder import AdapterBuilder
from lorafold.converting.renaming import Renamer
from lorafold.dialects.peft.memory_names import is_llama_style, unchecked_warnings
from lorafold.dialects.peft.writing import is_for_diffusers, write_named
from lorafold.models.model import Model
from lorafold.operations.extract.classifier import DifferenceClassifier
from lorafold.storage.spill import Spill

_TASKS = {"ForCausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM"}


def build_adapter(classifier: DifferenceClassifier, spill: Spill) -> tuple[Adapter, list[str]]:
    """Returns the adapter, whose factors are still to be computed, and warnings about its names."""
    models, target, label = classifier.models, classifier.target, classifier.tuned.label
    training = _training(models.base, models.tuned, classifier.saved_modules)
    builder = AdapterBuilder(
        label=label,
        target=target.name,
        name_table=classifier.detected.name_table,
        reduces=True,
        spill=spill,
        training=training,
        base=models.base,
    )
    if models.skeleton:
        return write_named(classifier.changes, builder, models.skeleton), []
    renamer = Renamer(label=label, detected=classifier.detected, target=target, has_base=True)
    changes = renamer.renamed(renamer.split(classifier.changes))
    warnings = list(renamer.warnings())
    if target.name != "peft":
        return target.write(changes, builder), warnings
    if models.unchecked and (models.tuned.model_type or not is_for_diffusers(changes, builder)):
        names = [change.name for change in changes]
        # A state dict comes from a model in memory. With no config, Llama's names are enough.
        is_trusted = not models.tuned.checkpoint.location
        is_trusted = is_trusted or (not models.tuned.model_type and is_llama_style(names))
        warnings += unchecked_warnings(names, models.unchecked, is_trusted)
    return write_named(changes, builder, None), warnings


def _training(base: Model, tuned: Model, saved_modules: Sequence[str]) -> TrainingInfo:
    """Returns what the adapter's config says of its base, its task and the modules saved whole."""
    task = next((task for end, task in _TASKS.items() if tuned.architecture.endswith(end)), None)
    return TrainingInfo(
        base=base.label if base.checkpoint.is_folder else None,
        task=task,
        model_class=None if task else tuned.architecture or None,
        saved_modules=tuple(dict.fromkeys(saved_modules)),
    )
