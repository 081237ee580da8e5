"""Converts adapters into one adapter in a chosen dialect, whose factors are still to be made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from lorafold.adapters import companions
from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import open_named_base, other_base_warning
from lorafold.adapters.builder import AdapterBuilder
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.adapters.metadata import DIFFUSERS_CONFIGS, as_plain_lora
from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.trigger_words import combined_notes
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.converting.locating import locate_updates
from lorafold.converting.options import ConvertOptions
from lorafold.converting.renaming import Renamer
from lorafold.converting.skipped import skipped_squared_norm
from lorafold.errors import InputError, MismatchError
from lorafold.matching.mismatches import require_one_architecture
from lorafold.models.model import Model
from lorafold.storage.files import File
from lorafold.storage.hub import HubAccess
from lorafold.storage.tensors import LazyTensor, same_values


@dataclass(frozen=True, kw_only=True)
class ConvertedAdapter:
    """An adapter that is about to be written, and what its report says of how it came about."""

    adapter: Adapter
    warnings: Sequence[str] = ()
    skipped: Sequence[str] = ()
    left_out: Sequence[str] = ()
    files: dict[str, File] | None = None  # that go beside it
    sources: Sequence[Adapter] = ()  # that it was made from
    skipped_squared_norm: float = 0.0


def convert_adapters(
    weighted: Sequence[tuple[Adapter, float]],
    model: Model | None,
    options: ConvertOptions,
    target: OutputDialect,
    mix: Callable[[WeightUpdate], WeightUpdate] = lambda change: change,
) -> ConvertedAdapter:
    """Locates, renames and joins the updates of adapters, and has a dialect write them.

    `weighted` pairs each adapter with its strength, and `mix` combines the terms of one weight.
    """
    adapters = [adapter for adapter, _ in weighted]
    first, label = adapters[0], " + ".join(adapter.label for adapter in adapters)
    require_one_architecture(adapters)
    if not model and target.needs_config and first.training.base:
        with suppress(InputError):  # the writer then asks for --base
            model = open_named_base(first, HubAccess(first.needs_base))
    located = locate_updates(weighted, model, replace(options, keeps_ties=target.replaces))
    names = Renamer(
        label=label, detected=located.detected, target=target, has_base=model is not None
    )
    bundled = _bundled(adapters)
    owner = next((adapter for adapter in adapters if adapter.replacements), first)  # of any head
    saved = [name for adapter in adapters for name in adapter.training.saved_modules]
    builder = AdapterBuilder(
        label=label,
        target=target.name,
        name_table=located.detected.name_table,
        reduces=options.reduces,
        spill=options.spill,
        training=replace(owner.training, saved_modules=tuple(dict.fromkeys(saved))),
        metadata=_notes(adapters, options.reduces),
        bundled={key: tensor for key, tensor in bundled.items() if options.selection.takes(key)},
        is_one_file=options.is_one_file,
        base=model,
    )
    skipped = [*located.skipped, *(key for key in bundled if key not in builder.bundled)]
    adapter = target.write(names.renamed([mix(c) for c in names.split(located.changes)]), builder)

    warnings = [warning for adapter in adapters for warning in adapter.warnings]
    warnings += filter(None, (other_base_warning(a, model) for a in adapters if model))
    if len(bases := {a.training.base.rpartition("/")[2] for a in adapters if a.training.base}) > 1:
        warnings.append(
            f"the adapters name different bases: {', '.join(sorted(bases))}; the result is right "
            "only if those hold the same weights"
        )
    files = _carried_files(owner, adapters) if target.replaces else {}
    applied = [name for a in adapters if a.base_weights for name in companions.BASE_WEIGHTS]
    beside = [name for a in adapters for name in a.checkpoint.left_out(None)]
    beside += [name for a in adapters for name in a.checkpoint.side_files()[0]]
    left_out = [n for n in beside if n not in (*files, *applied, PEFT_CONFIG, "README.md")]
    return ConvertedAdapter(
        adapter=adapter,
        warnings=[*warnings, *names.warnings(), *located.warnings],
        skipped=skipped,
        left_out=list(dict.fromkeys(left_out)),
        files=files,
        sources=adapters,
        skipped_squared_norm=skipped_squared_norm(weighted, skipped, options.schedule, model),
    )


def _carried_files(owner: Adapter, adapters: Sequence[Adapter]) -> dict[str, File]:
    """Returns the files of the adapter that owns any head, or else of the first that has some."""
    found = (companions.carried_files(adapter.checkpoint) for adapter in (owner, *adapters))
    return next(filter(None, found), {})


def _notes(adapters: Sequence[Adapter], reduces: bool) -> dict[str, str]:
    """Returns those entries of the inputs' headers that hold for the result."""
    metadata, *others = (adapter.checkpoint.metadata for adapter in adapters)
    if others:
        return combined_notes([metadata, *others])
    notes = as_plain_lora(metadata) if reduces else metadata
    return {key: value for key, value in notes.items() if key != DIFFUSERS_CONFIGS}


def _bundled(adapters: Sequence[Adapter]) -> dict[str, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    for adapter in adapters:
        for key in adapter.bundled:
            tensor = adapter.checkpoint.tensors[key]
            if not same_values(found.setdefault(key, tensor), tensor):
                raise MismatchError(
                    f"{found[key].origin} and {tensor.origin} both bundle the text embedding "
                    f"{key}, with different values; leave it out with --skip"
                )
    return found
