"""Weighs names and shapes against every family's table, and keeps the families that fit."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from lorafold.architectures.core.architecture import Architecture
from lorafold.architectures.core.blocks import split_block
from lorafold.architectures.core.declarations import Declarations
from lorafold.architectures.core.name_tables import ORIGINAL, NameTable, Shapes, pattern_of
from lorafold.architectures.core.traits import WIDTH, PublishedSize

# A model this wide was made to be used, so its sizes are evidence. A toy's may be anything.
_FULL_SIZE = 1024
_FIRST_NUMBER = re.compile(r"(?<=_)\d{1,9}(?=_)")
_TEXT_STREAM = re.compile(r"_add_[qkv]_proj$|_ff_context_")
_DIFFUSERS_WORDS = re.compile(r"transformer_blocks|_to_(q|k|v|out)")


@dataclass(frozen=True, kw_only=True)
class ShapeSample:
    """The modules of one denoiser, or those of them that an adapter changes."""

    shapes: Shapes = field(hash=False)
    layers: frozenset[str]  # those that are linear layers or convolutions of the denoiser
    is_whole: bool
    has_prefix: bool  # the keys say that they are a denoiser's
    has_original_prefix: bool  # kohya's or ComfyUI's, after which original names are usual
    declared: Declarations


@dataclass(kw_only=True)
class FamilyEvidence:
    """How well the module names and shapes of a model or an adapter fit one family."""

    name_table: NameTable
    known: dict[str, tuple[int, ...]] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    unknown_layers: list[str] = field(default_factory=list)
    parts: set[str] = field(default_factory=set)  # the known modules, under diffusers' names
    lengths: dict[str, int] = field(default_factory=dict)  # by the letters of its proportions
    blocks: dict[str, int] = field(default_factory=dict)  # the least count in each stack
    is_proportioned: bool = True
    has_original_names: bool = False
    has_telltale: bool = False  # a name that is rare outside the family
    is_declared: bool = False  # a config or a header names the family

    @property
    def width(self) -> int:
        """The hidden size, or 0 if no layer shows it."""
        return self.lengths.get(WIDTH, 0)

    @property
    def has_core(self) -> bool:
        """Whether the sample has every layer that marks a model as one of the family."""
        return all(any(re.fullmatch(c, p) for p in self.parts) for c in self.name_table.traits.core)

    @property
    def published(self) -> list[PublishedSize]:
        """The family's published models that the sample could be a part of."""
        return [
            size
            for size in self.name_table.traits.published
            if self.width and self.is_proportioned and self.is_within(size)
            if all(size.lengths.get(letter, n) == n for letter, n in self.lengths.items())
        ]

    def is_within(self, size: PublishedSize) -> bool:
        """Says whether a model of this size has all of the sample's blocks."""
        return all(self.blocks.get(stack, 0) <= count for stack, count in size.blocks.items())

    def ends_with(self, size: PublishedSize) -> bool:
        """Says whether two or more stacks all end where this model's do, which is no accident."""
        return len(size.blocks) > 1 and all(self.blocks.get(s) == n for s, n in size.blocks.items())

    @property
    def is_scaled_copy(self) -> bool:
        """Whether all lengths relate to the width as they do in a published model."""
        return any(
            all(
                size.lengths[letter] * self.width == length * size.lengths[WIDTH]
                for letter, length in self.lengths.items()
                if letter in size.lengths
            )
            for size in self.name_table.traits.published
        )

    @property
    def may_be_lookalike(self) -> bool:
        """Whether a model that only shares the family's diffusers names fits as well."""
        return not self.has_original_names and any(
            size.lengths[WIDTH] == self.width and (self.ends_with(size) or not self.published)
            for size in self.name_table.traits.lookalikes
        )

    @property
    def is_convincing(self) -> bool:
        """Whether names, sizes or a config set the family apart from models with no table."""
        is_distinct = self.has_telltale or self.is_declared or bool(self.published)
        return is_distinct and not self.may_be_lookalike

    @property
    def is_of_unpublished_size(self) -> bool:
        """Whether the sample is too wide for a toy, but like no published model."""
        return self.width >= _FULL_SIZE and not self.published


@dataclass(frozen=True)
class FamilyVerdict:
    """The families that a sample may belong to, from the likeliest to the least likely."""

    likely: Sequence[FamilyEvidence]  # those that fit best
    possible: Sequence[FamilyEvidence]  # those too that only the proportions of a toy speak against
    resembled: Sequence[NameTable]  # all with telltale names in it, though it may be none of them
    acquainted: Sequence[NameTable]  # all that know any name in it


@lru_cache(maxsize=4)
def recognise(sample: ShapeSample, families: tuple[Architecture, ...]) -> FamilyVerdict:
    """Weighs a sample against every family. Their order only decides the order of the result.

    Several steps of a command ask about one model, and share the result, so none may change it.
    """
    typical = _typical(sample.shapes)
    patterns = set(map(pattern_of, typical))
    tables = (
        (family, family.name_table_for(sample.shapes, sample.is_whole)) for family in families
    )
    weighed = [
        _weigh(f, name_table, sample, typical)
        for f, name_table in tables
        if name_table and name_table.may_know(patterns)
    ]
    weighed = [evidence for evidence in weighed if evidence.known]
    found = [e for e in weighed if not _is_another_model(e, sample)]
    fewest = min((len(e.unknown) for e in found), default=0)
    found = [e for e in found if len(e.unknown) == fewest]
    found = [e for e in found if _has_fitting_size(e, is_alone=len(found) == 1)]
    found = _as_declared(found, sample)
    if not sample.has_original_prefix or sample.is_whole:
        found = _preferring(found, lambda e: not e.name_table.traits.borrows_names)
    if sample.is_whole:
        found = _preferring(found, lambda e: e.has_core)
    found = _preferring(found, lambda e: bool(e.published))
    possible = _preferring(found, lambda e: any(map(e.ends_with, e.published)))
    likely = _preferring(possible, lambda e: e.is_proportioned)
    if any(e.has_telltale for e in likely):
        likely = _preferring(likely, lambda e: e.is_scaled_copy)
    return FamilyVerdict(
        likely,
        possible,
        [e.name_table for e in weighed if e.has_telltale],
        [e.name_table for e in weighed],
    )


def _as_declared(found: list[FamilyEvidence], sample: ShapeSample) -> list[FamilyEvidence]:
    """Keeps the family that the files name, or none if they name a model that has no table.

    Headers are often wrong, so a name counts only for a model that the layers fit anyway.
    """
    if not found:
        return found
    titles = [e.name_table.title for e in _preferring(found, lambda e: e.is_proportioned)]
    if not (title := sample.declared.choice(titles, sample.layers)):
        return found
    return [replace(e, is_declared=True) for e in found if e.name_table.title == title]


def _preferring(
    found: list[FamilyEvidence], test: Callable[[FamilyEvidence], bool]
) -> list[FamilyEvidence]:
    """Returns those that pass a test, or all of them if none does."""
    return list(filter(test, found)) or found


def _typical(shapes: Shapes) -> Shapes:
    """Keeps, of the blocks that have a module of one name and shape, only the last."""
    last: dict[object, tuple[int, str]] = {}
    for name, shape in shapes.items():
        found = _FIRST_NUMBER.search(name)
        key = (name[: found.start()], name[found.end() :], shape) if found else name
        entry = int(found[0]) if found else 0, name
        last[key] = max(last.get(key, entry), entry)
    return {name: shapes[name] for _, name in last.values()}


def _weigh(
    family: Architecture, name_table: NameTable, sample: ShapeSample, typical: Shapes
) -> FamilyEvidence:
    evidence = FamilyEvidence(name_table=name_table)
    for name, shape in typical.items():
        if not (mapping := name_table.resolve(name)):
            evidence.unknown.append(name)
            evidence.unknown_layers += [name] if name in sample.layers else []
            continue
        evidence.known[name] = shape
        evidence.parts.update(mapping.parts)
        evidence.has_original_names |= name_table.layout_of(name) == ORIGINAL
        if found := split_block(mapping.parts[0]):
            stack, number = found[0]
            evidence.blocks[stack] = max(evidence.blocks.get(stack, 0), number + 1)
        if name in sample.layers:
            unit, rest = divmod(shape[0], sum(mapping.shares))
            evidence.is_proportioned &= not rest
            for part, share in zip(mapping.parts, mapping.shares, strict=True):
                own = unit * share, shape[1]
                evidence.is_proportioned &= name_table.traits.measure(part, own, evidence.lengths)
    evidence.has_telltale = family.recognises(evidence.known)
    return evidence


def _is_another_model(evidence: FamilyEvidence, sample: ShapeSample) -> bool:
    """Tells a model of the family that has additions from one that only shares some names."""
    if not evidence.has_telltale:
        # Vision and language models have `blocks.0.attn.qkv` and `layers.0.feed_forward.w1` too.
        looks_like_denoiser = sample.has_prefix or any(map(_DIFFUSERS_WORDS.search, evidence.known))
        return bool(evidence.unknown_layers) or not looks_like_denoiser
    if _has_longer_levels(evidence):
        return True
    if not evidence.unknown_layers or evidence.has_core:
        return False
    stacks = {
        name[: found.start()] for name in evidence.known if (found := _FIRST_NUMBER.search(name))
    }
    has_usual_blocks = not any(name.startswith(tuple(stacks)) for name in evidence.unknown_layers)
    if evidence.has_original_names and stacks and has_usual_blocks and not sample.is_whole:
        return False  # original names are copied from model to model far less than diffusers'
    has_ends = any(not split_block(part) for part in evidence.parts)
    has_other_blocks = sample.is_whole and any(map(_FIRST_NUMBER.search, evidence.unknown_layers))
    return has_ends or has_other_blocks or len(evidence.unknown_layers) > len(evidence.known)


def _has_longer_levels(evidence: FamilyEvidence) -> bool:
    """Says whether some layers have the family's names, with numbers that none of its models has.

    AudioLDM2's UNet, for one, has three attention blocks where Stable Diffusion's has one.
    """
    name_table = evidence.name_table
    if not name_table.names_depend_on_sizes or evidence.has_original_names:
        return False
    return name_table.may_know(set(map(pattern_of, evidence.unknown_layers)))


def _has_fitting_size(evidence: FamilyEvidence, is_alone: bool) -> bool:
    """Says whether the sizes suit the family.

    A full-size model must be a published one, or one that was narrowed from it.
    """
    published = evidence.name_table.traits.published
    if evidence.width < _FULL_SIZE or not published:
        is_distinct = evidence.has_telltale and (evidence.has_original_names or is_alone)
        return evidence.is_proportioned or is_distinct
    if evidence.published or evidence.may_be_lookalike:
        return evidence.is_proportioned
    is_narrowed = any(
        evidence.width == size.lengths[WIDTH]
        or (evidence.width < size.lengths[WIDTH] and evidence.is_within(size))
        for size in published
    )
    # Plain attention at a size of its own is likelier a stranger's than a narrowed model's.
    is_specific = evidence.has_telltale or any(map(_TEXT_STREAM.search, evidence.known))
    return evidence.is_proportioned and is_specific and is_narrowed
