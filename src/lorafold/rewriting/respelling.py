"""Gives changes the names of a dialect's layout, cutting and fusing their rows on the way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from lorafold.adapters.changes import Change, gathered
from lorafold.adapters.writing import Target
from lorafold.errors import MismatchError
from lorafold.layouts.diffusion.components import ENCODERS
from lorafold.layouts.diffusion.families import Survey
from lorafold.layouts.diffusion.links import Link, Naming
from lorafold.layouts.placement import Run
from lorafold.rewriting.stand_ins import base_required
from lorafold.wording import shape_text, some


@dataclass
class Respelling:
    label: str
    survey: Survey
    target: Target
    has_base: bool
    unknown: list[str] = field(default_factory=list)  # modules that no table has

    def split(self, changes: Sequence[Change]) -> list[Change]:
        """Under diffusers' names, which fuse nothing."""
        return gathered(part for change in changes for part in self._parts(change))

    def spelled(self, changes: Sequence[Change]) -> list[Change]:
        """From changes that are split."""
        naming, candidates = self.survey.naming, self.survey.candidates
        is_open = not naming and any(map(self.target.has_original_names, candidates))
        if is_open:
            titles = " or ".join(candidate.title for candidate in candidates)
            raise base_required(
                self.label, f"its names could be those of {titles}, or of a like model"
            )
        if not naming or not self.target.has_original_names(naming):
            return list(changes)
        if not naming.knows_original_names:
            raise base_required(self.label, "its names do not show how many blocks each level has")
        return gathered(self._fused(change, naming) for change in changes)

    def warnings(self) -> Iterator[str]:
        if self.unknown and self.survey.naming:
            yield (
                f"the table for {self.survey.naming.title} lacks {some(self.unknown)}, whose names "
                "are kept; a loader may know them by others"
            )

    def _link(self, change: Change) -> Link | None:
        module, naming = change.address.module, self.survey.naming_of(change.address)
        if self.target.name == "peft" and module.startswith("encoder.layers."):
            return None  # CLIP as this release of transformers has it
        if naming:
            return naming.resolve(module)
        links = {candidate.resolve(module) for candidate in self.survey.candidates}
        return links.pop() if len(links) == 1 else None

    def _parts(self, change: Change) -> Iterator[Change]:
        module = change.address.module
        if not (link := self._link(change)):
            is_flattened = "." not in module and any(map(str.isdigit, module.split("_")))
            is_ldm = self.survey.naming and not self.survey.naming.knows_original_names
            if not self.has_base and self.target.needs_dots and (is_flattened or is_ldm):
                raise base_required(self.label, f"no table restores the name of {module}")
            self.unknown += [module] if change.address.component not in ENCODERS else []
            yield change
            return
        unit, rest = divmod(change.matrix[0], sum(link.shares))
        is_uneven = len(set(link.shares)) > 1 and change.shape[1:] not in ((), (unit,))
        if rest or is_uneven or (link.transposed and not change.is_conv1d):
            raise MismatchError(
                f"{self.label}: {module} is {shape_text(change.shape)}, which is not the shape of "
                f"{some(link.parts, 4)}; lorafold has no table for this variant"
            )
        for index, part in enumerate(link.parts):
            start, height = unit * link.span(index).start, unit * link.shares[index]
            moved = _moved(change, part, height, _moves(link, height, start, 0))
            if moved.terms:
                yield replace(moved, is_conv1d=change.is_conv1d and not link.transposed)

    def _fused(self, change: Change, naming: Naming) -> Change:
        found = naming.from_diffusers(change.address.module)
        if not found or change.address.component in ENCODERS:
            return change
        (link, index), height = found, change.matrix[0]
        unit = height // link.shares[index]
        moves = _moves(link, height, 0, unit * link.span(index).start)
        return _moved(change, link.original, unit * sum(link.shares), moves)


def _moves(link: Link, height: int, source: int, target: int) -> list[Run]:
    half = height // 2
    if link.swapped:
        return [Run.of(half, 0, half), Run.of(half, half, 0)]
    return [Run.of(height, source, target)]


def _moved(change: Change, module: str, height: int, moves: list[Run]) -> Change:
    terms = (term.moved(moves) for term in change.terms)
    return replace(
        change,
        address=change.address._replace(module=module),
        shape=(height, *change.shape[1:]),
        terms=tuple(term for term in terms if term.rows),
        parameter=change.parameter and module,
    )
