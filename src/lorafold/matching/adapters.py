"""Accounts for every tensor of some adapters: placed in a base, skipped, or unmatched."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib.util import find_spec

from lorafold.adapters.adapter import Adapter, Module
from lorafold.architectures.core.components import FIRST_ENCODER, T5, module_path_of
from lorafold.call_log import offered
from lorafold.deferred import install_command
from lorafold.errors import MismatchError
from lorafold.matching.mismatches import architecture_mismatch
from lorafold.matching.modules import MatchedModule, place_modules, refs_of
from lorafold.matching.names import WeightIndex
from lorafold.matching.orientation import Orientations
from lorafold.matching.parts import FusedParts
from lorafold.matching.refs import WeightRef
from lorafold.matching.replacements import MatchedReplacement, match_replacement
from lorafold.matching.selection import Selection
from lorafold.models.heads import LABEL_LAYER
from lorafold.models.loading.model_types import loads_as_stored
from lorafold.models.model import Model, model_of
from lorafold.models.ties import Tie, find_tie, has_language_head
from lorafold.quantisation.schemes import (
    packed_error,
    refuse_packed,
    refuse_rotated,
    unclaimed_scheme,
)
from lorafold.quantisation.unexplained import UnexplainedWeight
from lorafold.storage.pipelines import WholePipeline
from lorafold.wording import counted, some

_USE_ITS_BASE = "use the model that the adapter was trained on"
_TOWER = re.compile(r"vision|visual|audio|multi_?modal")


@dataclass
class MatchedAdapter:
    """An adapter whose parts are sorted into those placed in a base, unmatched, and skipped."""

    adapter: Adapter
    _: KW_ONLY
    matches: list[MatchedModule] = field(default_factory=list)
    replacements: list[MatchedReplacement] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def bind_to_base(model: Model, adapters: Sequence[Adapter]) -> tuple[Model, list[Adapter]]:
    """Returns the base as the adapters' trainers saw it, and the adapters completed from it.

    Only a dialect that needs the base, to rename it or to settle an order of rows, changes either.
    """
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
) -> tuple[list[MatchedAdapter], Tie | None]:
    """Finds the place of each adapter's modules and whole tensors in a base, from headers alone.

    It also returns the base's tie, since a tied name can be a target though it is not stored.
    `fan_in_fan_out` is the user's word on whether square weights are stored (in, out).
    """
    tie = find_tie(model, _loaded_class(model, adapters))
    absent = dict.fromkeys(tie.names, tie.embedding) if tie else {}
    if tie:
        absent |= {copy: model.weights[original] for copy, original in tie.biases.items()}
    weight_index = WeightIndex(absent | model.weights, model.label, model)
    matched_adapters = [MatchedAdapter(adapter) for adapter in adapters]
    # Whole tensors come first, since a module may adapt a head that is itself new.
    for matched_adapter in matched_adapters:
        _match_replacements(matched_adapter, weight_index, selection, model)
    orientations = Orientations(model, fan_in_fan_out)
    for matched_adapter in matched_adapters:
        located, parts = {}, FusedParts(weight_index, model)
        for module in matched_adapter.adapter.modules:
            refs = refs_of(module, weight_index, parts)
            if selection.has_patterns and not _is_selected(module, refs, selection):
                matched_adapter.skipped.append(module.name)
            elif refs:
                located[module] = refs
            else:
                matched_adapter.unmatched.append(module.name)
        targets = [name for refs in located.values() for ref in refs for name in ref.targets]
        _refuse_codes(targets, weight_index, model)
        try:
            for match in place_modules(located, weight_index, orientations):
                if match.layer and selection.skips(match.module.name):
                    matched_adapter.skipped.append(match.module.name)
                else:
                    matched_adapter.matches.append(match)
        except MismatchError as error:
            if difference := architecture_mismatch(matched_adapter.adapter, model):
                raise MismatchError(
                    f"{_wrong_family(matched_adapter, model, difference)}: {error}"
                ) from None
            _refuse_unexplained(targets, model)  # whose shapes may be those of packed codes
            raise
    return matched_adapters, tie


def _is_selected(module: Module, refs: Sequence[WeightRef], selection: Selection) -> bool:
    names = [name.removesuffix(".weight") for ref in refs for name in ref.targets]
    return selection.takes(module.name, *names, *selection.component_of(module.parameter))


def _loaded_class(model: Model, adapters: Sequence[Adapter]) -> str:
    """Returns the class that the result will be loaded as, as far as ties depend on it."""
    for adapter in adapters:
        if any(LABEL_LAYER.fullmatch(r.parameter) for r in adapter.replacements):
            return "ForClassification"
        trained_as = adapter.training.model_class
        if trained_as and has_language_head(trained_as):
            return trained_as
        if (adapter.training.task or "").endswith("_LM"):
            return "ForCausalLM"
    return model.architecture


def _match_replacements(
    matched_adapter: MatchedAdapter, weight_index: WeightIndex, selection: Selection, model: Model
) -> None:
    for replacement in sorted(
        matched_adapter.adapter.replacements, key=lambda r: r.rows is not None
    ):
        name = replacement.parameter
        names = (name, weight_index.name(name) or name)
        if not selection.takes(*(name.removesuffix(".weight") for name in names)):
            matched_adapter.skipped.append(name)
            continue
        try:
            replacements = match_replacement(replacement, matched_adapter.adapter, weight_index)
        except MismatchError:
            _refuse_unexplained(names[1:], model)
            raise
        if replacements:
            if replacement.tensor.dtype.is_float:
                targets = [s.target for s in replacements if s.target in weight_index.specs]
                _refuse_codes(targets, weight_index, model)
            matched_adapter.replacements += replacements
            for matched in replacements:
                weight_index.put(matched.target, matched.spec)
        else:
            matched_adapter.unmatched.append(name)


def _refuse_codes(targets: Iterable[str], weight_index: WeightIndex, model: Model) -> None:
    for name in targets:
        if not (dtype := weight_index.specs[name].dtype).holds_weights:
            scheme = unclaimed_scheme(model) or f"{name} is {dtype.name}"
            raise packed_error(model.label, scheme, f"{name}, which is packed")


def _refuse_unexplained(targets: Sequence[str], model: Model) -> None:
    refuse_packed(model, targets)
    for name in targets:
        if isinstance(weight := model.weights.get(name), UnexplainedWeight):
            weight.refuse()


def require_plain_targets(
    matched_adapters: Sequence[MatchedAdapter], model: Model, tie: Tie | None
) -> None:
    """Refuses adapters that may change a packed weight, in a base whose scheme has no codec.

    Such a weight may be stored under any name, so a module without a place counts as packed.
    """
    scheme = unclaimed_scheme(model)
    for matched_adapter in matched_adapters:
        targets = [name for match in matched_adapter.matches for name in match.targets]
        targets += [matched.target for matched in matched_adapter.replacements]
        _refuse_rotated_components(targets, model)
        if not scheme:
            continue
        if tie and not set(targets).isdisjoint(tie.names):
            targets += tie.names
        refuse_packed(model, targets)
        if unmatched := matched_adapter.unmatched:
            changed = f"{some(unmatched, 1)}, for which the base has no plain weight"
            raise packed_error(model.label, scheme, changed)


def _refuse_rotated_components(targets: Sequence[str], model: Model) -> None:
    """Refuses to change a pipeline's component whose own config says that it was rotated."""
    if isinstance(pipeline := model.checkpoint, WholePipeline):
        changed = {name.partition(".")[0] for name in targets}
        for name, component in pipeline.components.items():
            if name in changed:
                refuse_rotated(model_of(component))


def require_fit(
    matched_adapters: Sequence[MatchedAdapter],
    model: Model,
    allow_unmatched: bool,
    option: str = "--skip",
) -> None:
    """Refuses adapters that have modules with no place in the base, or nothing left to apply.

    The message suggests `option` as the command's way to go on without those modules.
    """
    for matched_adapter in matched_adapters:
        adapter, unmatched = matched_adapter.adapter, matched_adapter.unmatched
        placed = matched_adapter.matches if adapter.modules else matched_adapter.replacements
        # Some names of two families agree, so not even --allow-unmatched lets this pass.
        if unmatched and (difference := architecture_mismatch(adapter, model)):
            wrong = _wrong_family(matched_adapter, model, difference)
            raise MismatchError(f"{wrong}; {_USE_ITS_BASE}")
        if unmatched and not placed and not matched_adapter.skipped:
            trained_on = adapter.training.base
            raise MismatchError(
                f"nothing in {adapter.label} fits {model.label}: the adapter has names like "
                f"{unmatched[-1]}, and the base has names like {_typical_name(model)}"
                + (f"; it was trained on {trained_on}" if trained_on else "")
                + (_hint(model, unmatched) or f"; {_USE_ITS_BASE}")
            )
        if unmatched and not allow_unmatched:
            advice = "check the base" + (f", or leave them out with {option}" if option else "")
            if option and _lacks_only_text_encoders(matched_adapter):
                advice = (
                    "they are for a text encoder, so use a base that includes it, or leave them "
                    f"out with {offered('--skip text_encoder')}"
                )
            raise MismatchError(
                f"{adapter.label} has {counted(len(unmatched), 'module')} with no place in "
                f"{model.label}: {some(unmatched)}; {advice}{_hint(model, unmatched)}"
            )
    if not any(matched.matches or matched.replacements for matched in matched_adapters):
        names = [name for matched_adapter in matched_adapters for name in matched_adapter.skipped]
        raise MismatchError(
            f"--only and --skip leave no module that fits; there are {some(names)}, so change the "
            "patterns to keep some of them"
        )


def _lacks_only_text_encoders(matched_adapter: MatchedAdapter) -> bool:
    """Says whether the unmatched modules are exactly those of the adapter's text encoders."""
    return set(matched_adapter.unmatched) == {
        module.name
        for module in matched_adapter.adapter.modules
        if module_path_of(module.parameter).component.startswith((FIRST_ENCODER, T5))
    }


def _hint(model: Model, unmatched: Sequence[str]) -> str:
    """Returns the likely cause of unmatched modules, if the base's format suggests one."""
    if any(".switch_mlp." in name for name in model.weights) and "experts" in str(unmatched):
        return (
            "; mlx-lm renames experts, so merge into the original model, and give this base to "
            f"{offered('--like')}"
        )
    if model.gguf_layout and any(map(_TOWER.search, unmatched)):
        return (
            "; llama.cpp keeps a vision or audio tower in another file, so leave its modules out "
            f"with {offered('--skip')}"
        )
    if not model.model_type or loads_as_stored(model) or find_spec("transformers"):
        return ""
    return (
        "; if the model is newer than lorafold, install transformers, which knows its names "
        f"(`{install_command('calibrate')}`)"
    )


def _wrong_family(matched_adapter: MatchedAdapter, model: Model, difference: str) -> str:
    return f"{matched_adapter.adapter.label} does not fit {model.label} ({difference})"


def _typical_name(model: Model) -> str:
    names = [name for name, weight in model.weights.items() if len(weight.shape) > 1]
    return (names or list(model.weights) or ["nothing"])[len(names) // 2].removesuffix(".weight")
