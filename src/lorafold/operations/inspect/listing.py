"""Lists the adapters of a folder, for `inspect --each`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from lorafold.errors import UsageError
from lorafold.operations.each.batches import FolderBatch
from lorafold.operations.each.duplicates import StoredValues, find_duplicates
from lorafold.operations.each.finding import Library
from lorafold.operations.each.previews import PreviewIndex
from lorafold.operations.each.report import DONE, FAILED, EachReport, details_of
from lorafold.operations.each.survey import SurveyedAdapter, Surveyor
from lorafold.operations.inspect.identity import family_of, named_base
from lorafold.operations.inspect.triggers import trigger_words

_STAGE = "Reading headers"


def list_each(batch: FolderBatch) -> EachReport:
    """Describes each adapter from its header, and marks those that repeat an earlier one."""
    if batch.options.get("spectrum"):
        raise UsageError(
            "--spectrum is for one adapter, so it does not go with --each; `lorafold resize "
            "--each --dry-run --rank N` gives the error of each"
        )
    batch.require_sound_options()
    library = Library.at(batch.folder)
    candidates = library.candidates()
    surveyor, previews = (
        Surveyor(library, batch.hints, family_of),
        PreviewIndex(library, candidates),
    )
    stored: dict[str, tuple[StoredValues, Hashable]] = {}
    for done, one in enumerate(candidates):
        batch.advance(_STAGE, done, len(candidates))
        with batch.attempt(library, one.path):
            adapter = surveyor.survey(one)
            words, found_in = trigger_words(
                adapter.metadata, map(library.file, previews.notes(one))
            )
            facts = _facts_of(adapter) | {"trigger_words": words, "trigger_source": found_in}
            if batch.options.get("base") is not None:
                report = batch.function(library.source(one.path), **batch.options)
                facts |= {"details": details_of(report), "warnings": report.warnings}
            batch.add(library, one.path, DONE, **facts)
            stored[str(one.path)] = adapter.values, adapter.scale
    batch.advance(_STAGE, len(candidates), len(candidates))
    _mark_duplicates(batch, stored)
    return batch.report(library)


def _facts_of(adapter: SurveyedAdapter) -> dict[str, Any]:
    traits = adapter.traits
    return {
        "dialect": traits.dialect,
        "ranks": traits.ranks,
        "size_bytes": adapter.size_bytes,
        "family": traits.family,
        "trained_on": traits.base or named_base(adapter.metadata),
        "warnings": tuple(filter(None, [traits.unsupported_reason])),
    }


def _mark_duplicates(
    batch: FolderBatch, stored: Mapping[str, tuple[StoredValues, Hashable]]
) -> None:
    originals, problems = find_duplicates(stored, partial(batch.advance, "Finding duplicates"))
    for name, original in originals.items():
        path = PurePosixPath(name)
        batch.items[path] = replace(batch.items[path], duplicate_of=original)
    for name, problem in problems.items():
        path = PurePosixPath(name)
        batch.items[path] = replace(batch.items[path], status=FAILED, problem=problem)
