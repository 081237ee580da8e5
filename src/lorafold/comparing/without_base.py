"""Lines up adapters by their own names and shapes, where there is no base to match them on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from lorafold.adapters.adapter import Adapter, Replacement
from lorafold.adapters.weight_updates import WeightUpdate, group_by_weight
from lorafold.architectures.core.blocks import block_and_role, stack_of
from lorafold.architectures.core.components import DENOISER
from lorafold.architectures.core.name_tables import flat
from lorafold.comparing.spellings import respelled
from lorafold.comparing.weights import ComparedWeight, Lineup, WeightChange, by_shape
from lorafold.converting.inferred_base import base_required
from lorafold.converting.locating import locate_updates
from lorafold.converting.options import ConvertOptions
from lorafold.converting.renaming import Renamer
from lorafold.dialects.writing import output_dialect_named
from lorafold.errors import UnsupportedError
from lorafold.matching.mismatches import require_one_architecture
from lorafold.matching.selection import Selection
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.merging.planning import MergeOptions
from lorafold.merging.recipes import Recipe
from lorafold.wording import counted, some


def line_up_adapters(weighted: Sequence[tuple[Adapter, float]], options: MergeOptions) -> Lineup:
    """Returns each adapter's update of each weight, under names that fuse as little as possible.

    Raises `UnsupportedError` where only a base could settle an update or a name.
    """
    weighted = [(without_frozen_base(adapter, None), strength) for adapter, strength in weighted]
    adapters = [adapter for adapter, _ in weighted]
    require_one_architecture(adapters)
    are_gguf = all(adapter.checkpoint.is_gguf for adapter in adapters)
    bare = [(_only_updates(adapter, are_gguf), strength) for adapter, strength in weighted]
    saved, skipped = _saved_tensors(adapters, options.selection)
    located = locate_updates(
        bare,
        None,
        ConvertOptions(
            schedule=options.schedule,
            selection=options.selection,
            fan_in_fan_out=options.fan_in_fan_out,
            reduces=True,
            is_one_file=False,
        ),
    )
    # Under a name that no input has, no dialect's own spelling is kept.
    target = replace(output_dialect_named("diffusers"), name="compare")
    label = some([adapter.label for adapter in adapters], 2)
    renamer = Renamer(label=label, detected=located.detected, target=target, has_base=False)
    updates = group_by_weight(respelled(renamer.split(located.changes), label))
    if not located.detected.is_known:
        _require_shared_stacks(updates, adapters)
    warnings = [text for adapter in adapters for text in adapter.warnings]
    # Stacks that differ are refused above, and the report tells of weights that are not shared.
    warnings += [text for text in located.warnings if "share no stack" not in text]
    if saved:
        warnings.append(
            f"{counted(len(saved), 'saved tensor')} ({some([own.name for own in saved], 2)}) could "
            "be compared only as values, separately from the updates; pass --base to compare "
            "their change from the base too"
        )
    return Lineup(
        weights=[_compared(update, len(adapters)) for update in updates],
        saved=saved,
        skipped=[*located.skipped, *skipped],
        warnings=warnings,
    )


def _is_plain(replacement: Replacement) -> bool:
    """Says whether a saved tensor is a whole new value, which can be compared with no base."""
    return replacement.rows is None and not replacement.frozen


def _only_updates(adapter: Adapter, keeps_row_order: bool) -> Adapter:
    """Returns an adapter without its saved tensors, and refuses one that has nothing else.

    GGUF adapters all have llama.cpp's order of rows, so among them that need not be undone.
    """
    modules = adapter.modules
    if not modules:
        raise base_required(adapter.label, "it holds whole tensors and no update")
    if keeps_row_order:
        modules = tuple(
            replace(m, gguf_tensor=None, parameter=f"{m.name}.weight") if m.gguf_tensor else m
            for m in modules
        )
    others = tuple(r for r in adapter.replacements if not _is_plain(r))
    return replace(adapter, modules=modules, replacements=others)


def _saved_tensors(
    adapters: Sequence[Adapter], selection: Selection
) -> tuple[list[ComparedWeight], list[str]]:
    """Returns the tensors that the adapters save whole, and the names of those that are skipped."""
    found: dict[str, dict[int, WeightChange]] = defaultdict(dict)
    skipped = []
    for index, adapter in enumerate(adapters):
        for replacement in adapter.replacements:
            name, tensor = replacement.parameter, replacement.tensor
            if not selection.takes(name.removesuffix(".weight")):
                skipped.append(name)
            elif replacement.rows is not None:
                raise base_required(adapter.label, f"it trains single tokens of {name}")
            elif _is_plain(replacement) and tensor.dtype.is_float:
                found[name][index] = WeightChange(Recipe(tensor, tensor))
    inputs = range(len(adapters))
    saved = (ComparedWeight(name, tuple(map(own.get, inputs))) for name, own in found.items())
    return [part for weight in saved for part in by_shape(weight)], skipped


def _compared(update: WeightUpdate, inputs: int) -> ComparedWeight:
    component = update.module_path.component
    name = update.name if component == DENOISER else f"{component}.{update.name}"
    terms = [[term for term in update.terms if term.origin == index] for index in range(inputs)]
    changes = (WeightChange.of_terms(name, update.matrix, own) if own else None for own in terms)
    return ComparedWeight(name, tuple(changes))


def _require_shared_stacks(updates: Sequence[WeightUpdate], adapters: Sequence[Adapter]) -> None:
    """Refuses adapters whose blocks are named differently, which would pass for unrelated ones."""
    stacks: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    examples: dict[tuple[str, int], str] = {}
    for update in updates:
        component, module, _ = update.module_path
        if block := block_and_role(flat(module))[0]:
            for term in update.terms:
                stacks[component][term.origin].add(stack_of(block))
                examples.setdefault((component, term.origin), module)
    for component, own in stacks.items():
        for first, second in _disjoint_pairs(own):
            raise UnsupportedError(
                f"{adapters[first].label} and {adapters[second].label} seem to be for different "
                f"models: the first has names like {examples[component, first]}, and the "
                f"second like {examples[component, second]}; if one model has the layers of both, "
                "pass it as --base"
            )


def _disjoint_pairs(sets: Mapping[int, set[str]]) -> Iterator[tuple[int, int]]:
    return ((i, j) for i, j in combinations(sorted(sets), 2) if sets[i].isdisjoint(sets[j]))
