"""Gives each adapter of a library its own place in the output."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from lorafold.adapters.files import PEFT_CONFIG
from lorafold.errors import OutputError, UsageError
from lorafold.operations.each.finding import Candidate, Library
from lorafold.storage.containers import GGUF, SAFETENSORS, container_for
from lorafold.storage.files import real_path
from lorafold.storage.sources import local_path

WITH_CONFIG = ("peft", "mlx")  # the dialects whose adapters are folders


def parse_output_folder(output: object) -> Path:
    """Returns the folder that `--output` names, and refuses a file."""
    if not isinstance(output, str | os.PathLike) or not (label := os.fspath(output)):
        raise UsageError("with each=True, name the output's folder, or pass dry_run=True")
    path = local_path(label)
    if container_for(path) and not path.is_dir():
        raise UsageError(f"with --each the output is a folder, not the file {label}")
    if blocker := next((p for p in (path, *path.parents) if p.exists() and not p.is_dir()), None):
        raise OutputError(f"{blocker} exists and is a file; choose another output")
    return path


def mirrored_outputs(
    library: Library, dialects: Mapping[Candidate, str | None], to: str | None
) -> dict[Candidate, Candidate]:
    """Returns the output of each candidate, by its dialect, as a path within the output's folder.

    No two are the same, even to a disk that ignores case, unless their sources differ only in case
    too. One that keeps its name has the first claim. Another gets its old ending into its name, so
    that `a.pt` becomes `a_pt.safetensors` if there is an `a.safetensors` already.
    """
    wanted = {one: _usual_output(library, one, dialect, to) for one, dialect in dialects.items()}
    outputs = {one: output for one, output in wanted.items() if output.path == one.path}
    taken = {_folded(output.path) for output in outputs.values()}
    folders = {_folded(parent) for one in dialects for parent in one.path.parents}
    for one in [one for one in wanted if one not in outputs]:
        outputs[one] = next(
            output
            for output in _alternatives(one, wanted[one])
            if _folded(output.path) not in taken and _folded(output.path) not in folders
        )
        taken.add(_folded(outputs[one].path))
    return outputs


def _usual_output(
    library: Library, one: Candidate, dialect: str | None, to: str | None
) -> Candidate:
    """Returns an adapter's output in the form that its dialect needs, whatever others there are."""
    if to is None:  # a resize keeps the form, but a file cannot go without the config beside it
        has_config = dialect in WITH_CONFIG and PEFT_CONFIG in library.files[one.home]
        is_folder = one.is_folder or has_config
    else:
        is_folder = to in WITH_CONFIG or (to == "diffusers" and one.is_folder)
    stem = one.stem or (real_path(library.root).name if library.root else Path(library.label).name)
    if is_folder:
        path = one.path if one.is_folder else one.path.with_name(stem)
        # Under a name with the ending of a file, the output would be written as one.
        name = path.name.replace(".", "_") if container_for(path) else path.name
        return Candidate(path.parent / name, weights="")
    container = GGUF if to == "gguf" else SAFETENSORS
    own = None if one.is_folder else container_for(one.path)
    if own is container or (own and to is None):
        return one
    return Candidate(one.path.parent / f"{stem}{container.endings[0]}")


def _alternatives(one: Candidate, usual: Candidate) -> Iterator[Candidate]:
    yield usual
    former = "folder" if one.is_folder else one.path.suffix.lstrip(".")
    for number in itertools.count(1):
        stem = f"{usual.stem}_{former}{f'_{number}' * (number > 1)}"
        name = stem if usual.is_folder else stem + usual.path.suffix
        yield Candidate(usual.path.with_name(name), usual.weights)


def _folded(path: PurePosixPath) -> str:
    return str(path).casefold()
