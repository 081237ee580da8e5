"""Measures the norm and the singular values of each update, for `inspect --spectrum`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Module
from lorafold.dialects.single_file.pairs import as_lora_pairs
from lorafold.execution.runner import Runner
from lorafold.linalg.precision import Precision
from lorafold.methods.updates import NoUpdate
from lorafold.operations.inspect.report import InspectedModule, InspectReport, RankCost
from lorafold.publishing.naming import recorded_input
from lorafold.publishing.provenance import Provenance
from lorafold.publishing.stamps import stamped
from lorafold.resizing.modules import resize_modules_of
from lorafold.resizing.plans import OutputOptions
from lorafold.resizing.reducer import RankReducer
from lorafold.resizing.sizing import RankTarget, Spectra, squared_loss
from lorafold.storage.hub import Progress
from lorafold.storage.sources import Source


def with_spectra(
    report: InspectReport,
    adapter: Adapter,
    entries: Mapping[Module, InspectedModule],
    progress: Progress | None,
    source: Source,
) -> InspectReport:
    """Returns the report with each module's spectrum, and the error and size at each rank.

    It reads all of the adapter's factors. `entries` are the report's modules so far.
    """
    stored, adapter = adapter.modules, as_lora_pairs(adapter, dict.fromkeys(adapter.modules, ()))
    paired = dict(zip(stored, adapter.modules, strict=True))
    entries = {paired[module]: entry for module, entry in entries.items()}
    spectra = RankReducer(resize_modules_of(adapter), Runner(progress=progress)).spectra()
    modules, costs = _measured(entries, spectra), _rank_costs(adapter, spectra, source)
    return replace(report, modules=tuple(modules), rank_costs=tuple(costs))


def _measured(
    entries: Mapping[Module, InspectedModule], spectra: Spectra
) -> Iterator[InspectedModule]:
    scaled = {s.module: [abs(s.scale) * value for value in row] for s, row in spectra.items()}
    for module, entry in entries.items():
        if values := scaled.get(module):
            rank = _effective_rank(values)
            norm = math.hypot(*values)
            yield replace(entry, norm=norm, effective_rank=rank, singular_values=tuple(values))
        elif isinstance(module.update, NoUpdate):  # only a base would show its size
            yield entry
        else:
            norm = module.update.to_dense(Precision()).norm().item()
            yield replace(entry, norm=abs(entry.scale or 1) * norm)


def _effective_rank(values: Sequence[float]) -> float:
    total = sum(values)
    shares = [value / total for value in values if value]
    return math.exp(-sum(share * math.log(share) for share in shares)) if shares else 0.0


def _rank_costs(adapter: Adapter, spectra: Spectra, source: Source) -> Iterator[RankCost]:
    """Yields the cost at each power of two below the highest rank, and at that rank.

    Each size includes the recipe that `resize --rank` would put in the header.
    """
    inputs = (replace(recorded_input("adapter", source), strength=1.0),)
    top, total = max(map(len, spectra.values()), default=0), squared_loss(spectra, {})
    powers = [2**power for power in range(top.bit_length())]
    for rank in dict.fromkeys([*powers, top] if top else []):
        kept = RankTarget(rank=rank).highest(list(spectra))
        error = math.sqrt(squared_loss(spectra, kept) / total) if total else 0.0
        recipe = Provenance(command="resize", inputs=inputs, options={"rank": rank})
        written = replace(adapter, checkpoint=stamped(adapter.checkpoint, recipe))
        yield RankCost(rank, error, OutputOptions(adapter=written).plan(kept).size_bytes)
