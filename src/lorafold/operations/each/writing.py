"""Writes an output for every adapter of a folder, for `resize --each` and `convert --each`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from lorafold.errors import LorafoldError
from lorafold.execution.earlier_result import file_versions
from lorafold.execution.staging import Destination
from lorafold.operations.each.batches import FolderBatch
from lorafold.operations.each.finding import Candidate, Library, is_weights_name
from lorafold.operations.each.finished import AdapterCall, finished_adapter
from lorafold.operations.each.guarding import InputGuard
from lorafold.operations.each.mirroring import mirrored_outputs, parse_output_folder
from lorafold.operations.each.previews import PreviewIndex, copy_preview
from lorafold.operations.each.report import DONE, IGNORED, SKIPPED, EachReport, details_of
from lorafold.operations.each.survey import SurveyedAdapter, Surveyor, ranks_of
from lorafold.operations.named_adapters import parse_adapter
from lorafold.operations.writing import WrittenAdapter
from lorafold.storage.files import real_path

_STAGES = {"resize": "Resizing", "convert": "Converting"}


def write_each(batch: FolderBatch) -> EachReport:
    """Runs the command on each adapter that has no finished output, and copies the previews."""
    given, folder = batch.options.get("output"), parse_adapter(batch.folder).source
    root = None if given is None and batch.options.get("dry_run") else parse_output_folder(given)
    batch.require_sound_options()
    library = Library.at(folder, without=root and real_path(root))
    candidates = library.candidates()
    adapters = _surveyed(batch, library, candidates)
    # One that failed keeps its place, so that no other output moves once it is mended.
    dialects = {
        one: adapters[one].traits.dialect if one in adapters else None
        for one in candidates
        if one in adapters or batch.items[one.path].status != IGNORED
    }
    outputs = mirrored_outputs(library, dialects, batch.options.get("to"))
    tree = root and OutputTree(
        root=root,
        outputs=outputs,
        guard=InputGuard(library, root, [output.path for output in outputs.values()]),
        previews=PreviewIndex(library, candidates),
        library=library,
    )
    stage, total = _STAGES[batch.function.__name__], len(adapters)
    for done, (one, adapter) in enumerate(adapters.items()):
        batch.advance(stage, done, total)
        with batch.attempt(library, one.path):
            call = AdapterCall(
                function=batch.function,
                source=library.source(one.path),
                adapter=_named_like(batch.folder, folder, library.source(one.path)),
                options={name: v for name, v in batch.options.items() if name != "output"},
                hints=batch.hints,
                progress=batch.held_at(stage, done, total),
            )
            facts = tree.fill(one, call) if tree else _facts_of(call.run(None), None)
            facts |= {"dialect": adapter.traits.dialect, "size_before_bytes": adapter.size_bytes}
            batch.add(library, one.path, **facts)
    batch.advance(stage, total, total)
    return batch.report(library, root)


def _surveyed(
    batch: FolderBatch, library: Library, candidates: Collection[Candidate]
) -> dict[Candidate, SurveyedAdapter]:
    """Returns the candidates that are adapters. The others become items of the batch."""
    surveyor, adapters = Surveyor(library, batch.hints), {}
    for one in candidates:
        batch.advance(_STAGES[batch.function.__name__], 0, len(candidates))
        with batch.attempt(library, one.path):
            adapters[one] = surveyor.survey(one).without_metadata()
    return adapters


def _named_like(given: Any, folder: Any, source: Path | str) -> object:
    """Returns an adapter with any strength and alpha that the user gave to its folder."""
    if isinstance(given, tuple | list):
        return (source, *given[1:])
    own_values = os.fspath(given).removeprefix(os.fspath(folder))
    return f"{source}{own_values}" if own_values else source


@dataclass(frozen=True, kw_only=True)
class OutputTree:
    """The folder that mirrors a library, with the place of each adapter's output in it."""

    root: Path
    outputs: Mapping[Candidate, Candidate]
    guard: InputGuard
    previews: PreviewIndex
    library: Library

    def fill(self, one: Candidate, call: AdapterCall) -> dict[str, Any]:
        """Writes an adapter's output unless that is finished, and returns its item's fields."""
        output = self.outputs[one]
        path, others = self.root / output.path, self._names_of_others(output)
        self.guard.require_clear(path, output.is_folder)
        facts: dict[str, Any]
        if not call.options.get("force") and _is_there(path, others):
            finished = finished_adapter(call, path, output.is_folder)
            size_bytes = finished.checkpoint.size_bytes
            facts = {"status": SKIPPED, "ranks": ranks_of(finished), "size_bytes": size_bytes}
        elif others:
            facts = _facts_of(_run_among_others(call, path, others), path)
        else:
            facts = _facts_of(call.run(path), path)
        previews, warnings = self._copy_previews(one, call.options)
        warnings = (*facts.get("warnings", ()), *warnings)
        return facts | {"output": str(path), "previews": previews, "warnings": warnings}

    def _names_of_others(self, output: Candidate) -> set[str]:
        """Returns the entries of an output's folder that are other outputs, or lead to them.

        A trainer's run folder is an adapter, and has its checkpoints inside.
        """
        paths = (other.path for other in self.outputs.values() if output.is_folder)
        depth = len(parts := output.path.parts)
        return {p.parts[depth] for p in paths if p.parts[depth:] and p.parts[:depth] == parts}

    def _copy_previews(
        self, one: Candidate, options: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the previews that are with the output, and a warning for each of the others."""
        copies, warnings = [], []
        for target, source in self.previews.targets(one, self.outputs[one]).items():
            path, file = self.root / target, self.library.file(source)
            try:
                self.guard.require_clear(path)
                if not options.get("dry_run"):
                    copy_preview(file, path, bool(options.get("force")))
                copies.append(str(path))
            except LorafoldError as error:
                warnings.append(f"{file.label} was not copied: {error}")
        return tuple(copies), tuple(warnings)


def _is_there(path: Path, others: Collection[str]) -> bool:
    """Says whether an output has been written. A folder must have weights of its own."""
    if not path.is_dir():
        return path.exists()
    return any(is_weights_name(p.name) and p.name not in others for p in path.iterdir())


def _run_among_others(call: AdapterCall, path: Path, others: Collection[str]) -> WrittenAdapter:
    """Writes an adapter into a folder that other outputs lie in, and leaves those as they are."""
    if call.options.get("dry_run"):
        return call.run(None)
    force = bool(call.options.get("force"))
    versions = file_versions(path).items() if force else ()
    destination = Destination(
        label=str(path),
        path=real_path(path),
        is_file=False,
        force=force,
        is_adapter=True,
        replaceable={n: v for n, v in versions if PurePosixPath(n).parts[0] not in others},
    )
    with destination.staged() as staged:
        return call.run(staged)


def _facts_of(report: WrittenAdapter, output: Path | None) -> dict[str, Any]:
    """Returns the fields of the item that a command's report stands for."""
    return {
        "status": DONE,
        "ranks": tuple(sorted({module.rank for module in report.modules if module.rank})),
        "size_bytes": report.size_bytes,
        "error": report.error,
        "warnings": report.warnings,
        "details": details_of(report) | {"output": output and str(output)},
    }
