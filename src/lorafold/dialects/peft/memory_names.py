"""Gives updates the names that transformers has in memory, since PEFT skips any others."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain

from lorafold.adapters.adapter import Adapter, Module, TrainingInfo
from lorafold.adapters.files import PEFT_PREFIX
from lorafold.adapters.stacked import StackedExperts
from lorafold.adapters.sums import Term, sum_of
from lorafold.adapters.weight_updates import WeightUpdate, common_dtype
from lorafold.architectures.core.alternative_names import NameIndex
from lorafold.architectures.core.components import DENOISER, ModulePath
from lorafold.architectures.generic import LLAMA_STYLE, RENAMED_ON_LOADING
from lorafold.methods.updates import LowRankUpdate
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.loading.parameters import Parameter, ParameterKind
from lorafold.models.loading.skeleton import NoSkeletonError, Skeleton, other_classes
from lorafold.models.loading.strips import StoredLayout, Strip, with_index_maps
from lorafold.models.model import Model
from lorafold.placement import IndexMap
from lorafold.storage.dtypes import FLOAT32
from lorafold.wording import some

MERGE_APPLIES_IT = "`lorafold merge` applies all of it"
_OWN_KEY = re.compile(r"lora_B$|^(transformer|unet)\..*\.lora_B\.weight$")  # loralib's, diffusers'


def is_named_in_memory(module: Module | None) -> bool:
    """Tells whether a module's name is one that its trainer had in memory, as PEFT's are."""
    key = module.tensors["up"].name if module and "up" in module.tensors else ""
    return key.startswith(PEFT_PREFIX) or bool(_OWN_KEY.search(key))


def skeleton_for(base: Model, training: TrainingInfo, names: Collection[str]) -> Skeleton:
    """Builds the class that an adapter is for, which is the first to have its trainer's `names`.

    Raises `NoSkeletonError`.
    """
    first = Skeleton(base, training.model_class)
    if first.parameters.keys() >= set(names):
        return first
    if has_own_code(base) and base.weights.keys() >= set(names):
        raise NoSkeletonError(f"the adapter may be for the code that {base.label} comes with")
    for architecture in () if training.model_class else other_classes(base, training.task):
        with suppress(NoSkeletonError):
            if (other := Skeleton(base, architecture)).parameters.keys() >= set(names):
                return other
    return first


def has_own_code(model: Model) -> bool:
    """Tells whether a model may also be loaded with `trust_remote_code`, which renames nothing."""
    classes = model.config.get("auto_map")
    return isinstance(classes, dict) and any(key.startswith("AutoModel") for key in classes)


def unchecked_warnings(names: Sequence[str], reason: str, is_trusted: bool) -> list[str]:
    """Warns about names that transformers has not confirmed, for the given `reason`.

    Names that a trainer had in memory (`is_trusted`) are doubted only if they look outdated.
    """
    if renamed := list(filter(RENAMED_ON_LOADING.search, names)):
        return [
            f"transformers 5 renames {some(renamed)} on loading in most models, so PEFT may fail "
            f"or apply only a part of this adapter. That could not be checked, since {reason}; "
            f"{MERGE_APPLIES_IT}"
        ]
    if is_trusted:
        return []
    return [
        f"the adapter's names could not be checked against transformers, since {reason}. PEFT "
        f"skips any that the model in memory lacks; {MERGE_APPLIES_IT}"
    ]


def is_llama_style(names: Sequence[str]) -> bool:
    """Tells whether all names are those of the usual decoder, which no release has renamed."""
    return all(map(LLAMA_STYLE.fullmatch, names))


def needs_renaming(adapter: Adapter, base: Model) -> bool:
    """Tells whether a PEFT adapter has names that the installed transformers no longer uses."""
    names = [module.parameter for module in adapter.modules]
    with suppress(NoSkeletonError):
        if not loads_as_stored(base):
            known = skeleton_for(base, adapter.training, names).parameters
            names += [r.parameter for r in adapter.replacements if r.parameter in base.weights]
            return not known.keys() >= set(names)
    return False


def outdated_name_warnings(adapter: Adapter) -> list[str]:
    """Warns about a PEFT adapter that is copied with no base to check its names against."""
    names = [module.name for module in adapter.modules]
    return unchecked_warnings(names, "no --base was given", is_trusted=True)


@dataclass
class MemoryRenamer:
    """The step that moves updates from a base's stored tensors to its parameters in memory."""

    base: Model
    skeleton: Skeleton
    reduces: bool  # whether ranks will be lowered, so that a stack may hold dense updates
    sources: dict[str, list[str]] = field(default_factory=dict)  # the old names, by the new one

    def __post_init__(self) -> None:
        self._layouts = self.skeleton.layouts(self.base.weights)
        self._in_memory = NameIndex(self.skeleton.parameters, self.base.label)
        self._on_disk = NameIndex(self.base.weights, self.base.label)
        self._uses: dict[str, list[tuple[str, int, Strip, IndexMap]]] = {}
        for name, layout in self._layouts.items():
            for expert, matrix in enumerate(layout.matrices):
                for strip, run in with_index_maps(matrix):
                    self._uses.setdefault(strip.tensor, []).append((name, expert, strip, run))

    def renamed(self, changes: Sequence[WeightUpdate]) -> list[WeightUpdate]:
        """Returns a change for each parameter. One that cannot be moved keeps its name."""
        parts: dict[tuple[str, bool], list[tuple[int, WeightUpdate]]] = {}
        kept = []
        for change in changes:
            moved = list(self._moved(change))
            kept += [] if moved else [change]
            for name, expert, part in moved:
                parts.setdefault((name, change.replaces), []).append((expert, part))
                self.sources.setdefault(name, []).append(change.name)
        return [self._joined(name, own) for (name, _), own in parts.items()] + kept

    def _stored_name(self, change: WeightUpdate) -> str | None:
        """A change has its adapter's name if it covers one stored tensor, and else the base's."""
        names = [change.name, change.module_path.module]
        if stored := next((name for name in names if name in self._uses), None):
            return stored
        layout = self._layouts.get(self._in_memory.find(change.name) or "")
        if layout and len(layout.sources) == 1:
            return layout.sources[0]
        return self._on_disk.find(change.name)

    def _moved(self, change: WeightUpdate) -> Iterator[tuple[str, int, WeightUpdate]]:
        uses = self._uses.get(self._stored_name(change) or "", [])
        if not uses and (name := self._in_memory.find(change.name)):  # a tied head, or a new one
            yield name, 0, change
        if not all(self._can_move(change, name, strip) for name, _, strip, _ in uses):
            return
        for name, expert, _, (rows, stored) in uses:
            if self._layouts[name].is_copy:
                yield name, 0, change
                continue
            moves = [IndexMap(stored, rows)]
            if stored.step > 1:
                moves = [IndexMap.of(1, old, new) for old, new in zip(stored, rows, strict=True)]
            if terms := tuple(t for term in change.terms if (t := term.moved(moves)).rows):
                yield name, expert, replace(change, terms=terms, is_conv1d=False)

    def _can_move(self, change: WeightUpdate, name: str, strip: Strip) -> bool:
        layout, parameter = self._layouts[name], self.skeleton.parameters[name]
        if layout.is_copy:
            return True
        if layout.is_stack:
            is_thin = all(isinstance(term.update, LowRankUpdate) for term in change.terms)
            is_dora = any(term.module and term.module.dora for term in change.terms)
            if change.replaces or is_dora or parameter.is_transposed:
                return False
            return strip.expert is None and (is_thin or self.reduces)
        return strip.transposed == change.is_conv1d

    def _joined(self, name: str, parts: list[tuple[int, WeightUpdate]]) -> WeightUpdate:
        parameter = self.skeleton.parameters[name]
        layout = self._layouts.get(name, StoredLayout((), is_copy=True))
        first, terms = parts[0][1], tuple(chain(*(part.terms for _, part in parts)))
        change = replace(first, terms=terms, dtype=common_dtype(part.dtype for _, part in parts))
        if layout.is_stack:
            change = replace(change, shape=parameter.shape[1:])
            by_expert: list[list[Term]] = [[] for _ in layout.matrices]
            for expert, part in parts:
                by_expert[expert] += part.terms
            updates = tuple(sum_of(own, change.matrix) if own else None for own in by_expert)
            change = replace(change, terms=(Term.of(StackedExperts(updates, change.matrix)),))
            if not self.reduces:  # scales go into the factors, which must not be rounded again
                change = replace(change, dtype=common_dtype([change.dtype, FLOAT32]))
        elif not layout.is_copy:
            change = replace(change, shape=parameter.shape)
        return named(change, name, parameter)


def named(change: WeightUpdate, name: str, parameter: Parameter) -> WeightUpdate:
    """Returns the change under a parameter's name, marked if only `target_parameters` reach it."""
    module_path = ModulePath(
        DENOISER, re.sub(r"\.(weight|bias)$", "", name), name.endswith(".bias")
    )
    is_bare = module_path.module == name
    if not change.replaces and parameter.kind in (ParameterKind.MATRIX, ParameterKind.STACK):
        is_bare = True
    is_embedding = parameter.kind is ParameterKind.EMBEDDING and not change.is_conv1d
    return replace(
        change,
        module_path=module_path,
        parameter=name if is_bare else None,
        is_embedding=is_embedding,
    )
