"""Words the warnings for an output whose module names may not be those that its loader expects."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from lorafold.adapters.output_dialects import OutputDialect
from lorafold.adapters.weight_updates import WeightUpdate
from lorafold.architectures.core.components import DENOISERS
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.identification import closer_lookalikes
from lorafold.architectures.core.name_tables import flat
from lorafold.wording import some

_DIFFUSION_DIALECTS = ("diffusers", "kohya", "comfy")


def of_unknown_family(
    label: str, changes: Sequence[WeightUpdate], target: OutputDialect, has_base: bool
) -> Iterator[str]:
    """Yields a warning that names were kept for want of a table, if that may matter."""
    dialects = {source.dialect for change in changes for source in change.sources}
    if target.keeps_layout and dialects == {target.name}:
        return
    if target.name not in _DIFFUSION_DIALECTS and not dialects & {"kohya", "comfy"}:
        return
    if target.name == "peft" and has_base:  # its writer checks the names against transformers
        return
    if not dialects:
        remedy = "they are right for a loader that reads these model files"
    elif has_base:
        remedy = "they are those of --base, which should be the model that the loader reads"
    else:
        remedy = "pass the model that the loader reads as --base, to check them"
    yield (
        f"lorafold does not know the model family of {label}, so its module names are kept, "
        f"though a loader for --to {target.name} may expect others; {remedy}"
    )


def of_family(label: str, detected: DetectedLayout, has_base: bool) -> Iterator[str]:
    """Yields a warning if a table was followed between layouts on less than full evidence."""
    evidence, title = detected.verdict.likely[0], detected.title
    check = "" if has_base else "; pass --base to check"
    if evidence.unknown_layers:
        yield (
            f"{label} is taken for a variant of {title}, in which lorafold does not know "
            f"{some(evidence.unknown_layers)}; its own loader may use other names{check}"
        )
    elif not has_base and evidence.is_of_unpublished_size:
        yield (
            f"{label} has the names and proportions of {title}, but not its published sizes, and "
            f"is taken for a resized one{check}"
        )
    elif has_base or evidence.has_original_names or evidence.is_declared:
        return
    elif evidence.name_table.doubt:
        yield f"{label} is taken for {title}, though {evidence.name_table.doubt}{check}"
    elif others := closer_lookalikes(detected):
        yield (
            f"{label} is taken for {title}, though it leaves out just those layers that "
            f"{' or '.join(others[:3])} lacks, whose loaders may use other names{check}"
        )


def of_names(
    changes: Sequence[WeightUpdate], detected: DetectedLayout, target: OutputDialect
) -> Iterator[str]:
    """Yields warnings about a known family's modules that the new dialect's loader may skip."""
    name_table = detected.candidates[0]
    modules = [c.module_path.module for c in changes if c.module_path.component in DENOISERS]
    if unknown := [module for module in modules if not name_table.resolve(module)]:
        yield (
            f"lorafold does not know {some(unknown)} as layers of {detected.title}, so their names "
            "are kept; check that your loader finds them"
        )
    for (dialect, pattern), caution in name_table.cautions.items():
        if dialect == target.name and any(re.search(pattern, flat(name)) for name in modules):
            yield caution
