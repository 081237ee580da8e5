"""Accounts for every tensor of some adapters: placed in a base, skipped, or unmatched."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec

from lorafold.adapters.adapter import Adapter
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.matching.mismatches import unlike
from lorafold.matching.modules import Match, place, sites_of
from lorafold.matching.names import Catalogue
from lorafold.matching.orientation import Orientations
from lorafold.matching.replacements import Swap, swaps_for
from lorafold.matching.selection import Selection
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.model import Model
from lorafold.models.ties import Tie, find_tie, has_language_head
from lorafold.wording import counted, some


@dataclass
class Matching:
    adapter: Adapter
    matches: list[Match] = field(default_factory=list)
    swaps: list[Swap] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def bound(model: Model, adapters: Sequence[Adapter]) -> tuple[Model, list[Adapter]]:
    """The base as the adapters' trainers saw it, and the adapters with what the base adds."""
    result = []
    for adapter in adapters:
        model, adapter = adapter.bind(model, adapter) if adapter.bind else (model, adapter)
        result.append(adapter)
    return model, result


def match_adapters(
    model: Model,
    adapters: Sequence[Adapter],
    selection: Selection,
    fan_in_fan_out: bool | None = None,
) -> tuple[list[Matching], Tie | None]:
    """From headers alone. A name that the tie adds to the base's can be a target too."""
    tie = find_tie(model, _architecture(model, adapters))
    absent = dict.fromkeys(tie.names, tie.table) if tie else {}
    if tie:
        absent |= {copy: model.weights[original] for copy, original in tie.biases.items()}
    catalogue = Catalogue(absent | model.weights, model.label, model)
    matchings = [Matching(adapter) for adapter in adapters]
    for matching in matchings:  # first, since a module may adapt a head that is itself new
        _match_replacements(matching, catalogue, selection)
    orientations = Orientations(model, fan_in_fan_out)
    for matching in matchings:
        located = {}
        for module in matching.adapter.modules:
            sites = sites_of(module, catalogue)
            names = [name.removesuffix(".weight") for site in sites for name in site.targets]
            if not selection.takes(module.name, *names, *selection.component_of(module.parameter)):
                matching.skipped.append(module.name)
            elif sites:
                located[module] = sites
            else:
                matching.unmatched.append(module.name)
        try:
            matching.matches += place(located, catalogue, orientations)
        except MismatchError as error:
            if difference := unlike(matching.adapter, model):
                raise MismatchError(
                    f"{_of_another_kind(matching, model, difference)}: {error}"
                ) from None
            raise
        _refuse_codes((name for match in matching.matches for name in match.targets), catalogue)
    return matchings, tie


def _architecture(model: Model, adapters: Sequence[Adapter]) -> str:
    """The class that the result will be loaded as, as far as ties depend on it."""
    for adapter in adapters:
        if any(LABEL_LAYER.fullmatch(r.parameter) for r in adapter.replacements):
            return "ForClassification"
        trained_as = adapter.training.model_class
        if trained_as and has_language_head(trained_as):
            return trained_as
        if (adapter.training.task or "").endswith("_LM"):
            return "ForCausalLM"
    return model.architecture


def _match_replacements(matching: Matching, catalogue: Catalogue, selection: Selection) -> None:
    for replacement in sorted(matching.adapter.replacements, key=lambda r: r.rows is not None):
        name = replacement.parameter
        names = (name, catalogue.name(name) or name)
        if not selection.takes(*(name.removesuffix(".weight") for name in names)):
            matching.skipped.append(name)
        elif swaps := swaps_for(replacement, matching.adapter, catalogue):
            if replacement.tensor.dtype.is_float:
                _refuse_codes((s.target for s in swaps if s.target in catalogue.specs), catalogue)
            matching.swaps += swaps
            for swap in swaps:
                catalogue.put(swap.target, swap.spec)
        else:
            matching.unmatched.append(name)


def _refuse_codes(targets: Iterable[str], catalogue: Catalogue) -> None:
    for name in targets:
        if not (dtype := catalogue.specs[name].dtype).holds_weights:
            raise UnsupportedError(
                f"{catalogue.label} is quantised ({name} is {dtype.name}); merge into the 16-bit "
                "original, then quantise the result"
            )


def require_fit(
    matchings: Sequence[Matching], model: Model, allow_unmatched: bool, option: str = "--skip"
) -> None:
    """Refuses modules with no place in the base. `option` is the command's way to go on without."""
    for matching in matchings:
        adapter, unmatched = matching.adapter, matching.unmatched
        placed = matching.matches if adapter.modules else matching.swaps
        # Some names of two families agree, so not even --allow-unmatched lets this pass.
        if unmatched and (difference := unlike(adapter, model)):
            raise MismatchError(_of_another_kind(matching, model, difference))
        if unmatched and not placed and not matching.skipped:
            trained_on = adapter.training.base
            raise MismatchError(
                f"nothing in {adapter.label} fits {model.label}: the adapter has names like "
                f"{unmatched[-1]}, and the base like {_typical_name(model)}"
                + (f"; it was trained on {trained_on}" if trained_on else "")
                + _without_transformers(model)
            )
        if unmatched and not allow_unmatched:
            raise MismatchError(
                f"{adapter.label} has {counted(len(unmatched), 'module')} with no place in "
                f"{model.label}: {some(unmatched)}; check the base"
                + (f", or leave them out with {option}" if option else "")
                + _without_transformers(model)
            )
    if not any(matching.matches or matching.swaps for matching in matchings):
        names = [name for matching in matchings for name in matching.skipped]
        raise MismatchError(f"--only and --skip leave no module that fits; there are {some(names)}")


def _without_transformers(model: Model) -> str:
    if not model.model_type or loads_as_stored(model) or find_spec("transformers"):
        return ""
    return "; transformers may rename them on loading, which lorafold follows if it is installed"


def _of_another_kind(matching: Matching, model: Model, difference: str) -> str:
    return f"{matching.adapter.label} does not fit {model.label} ({difference})"


def _typical_name(model: Model) -> str:
    names = [name for name, weight in model.weights.items() if len(weight.shape) > 1]
    return (names or list(model.weights) or ["nothing"])[len(names) // 2].removesuffix(".weight")
