"""Takes out of an adapter what `--only` and `--skip` leave out, and keeps its dialect."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.adapters.adapter import Adapter, Module
from lorafold.adapters.editing import is_in_own_file, without_parts
from lorafold.dialects.trimming import must_stay, trimmed
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.matching.adapters import bind_to_base, match_adapters
from lorafold.matching.selection import Selection
from lorafold.models.model import Model
from lorafold.wording import some


@dataclass(frozen=True)
class SelectedAdapter:
    """The part of an adapter that is to be resized, and the names of the rest."""

    adapter: Adapter
    skipped: tuple[str, ...] = ()
    zeroed: tuple[str, ...] = ()  # skipped modules whose keys have to stay, with no effect


def selected(
    adapter: Adapter, selection: Selection, base: Model | None, fan_in_fan_out: bool | None
) -> SelectedAdapter:
    """Applies a selection as a merge would: with a base, to the names of the targets too."""
    names = _skipped_names(adapter, selection, base, fan_in_fan_out)
    modules = [m for m in adapter.modules if _is_skipped(m, names, selection)]
    wholes = [own for own in adapter.replacements if own.parameter in names]
    bundled = [key for key in adapter.bundled if not selection.takes(key)]
    skipped = [*(m.name for m in modules), *(own.parameter for own in wholes), *bundled]
    if not skipped:
        return SelectedAdapter(adapter)
    if modules and all(m in modules or "bias" in m.tensors for m in adapter.modules):
        raise MismatchError(
            f"--only and --skip leave no module of {adapter.label}; check their patterns against "
            f"its names, such as {some(skipped)}"
        )
    if beside := next((own for own in wholes if not is_in_own_file(own, adapter)), None):
        raise UnsupportedError(
            f"{beside.parameter} lies in {beside.tensor.origin}, which resize copies as it is; "
            "leave it out with `lorafold convert`"
        )
    staying = must_stay(adapter, modules)
    rest = without_parts(adapter, [m for m in modules if m not in staying], wholes, bundled)
    return SelectedAdapter(
        trimmed(adapter, rest), tuple(dict.fromkeys(skipped)), tuple(m.name for m in staying)
    )


def _is_skipped(module: Module, names: set[str], selection: Selection) -> bool:
    """PEFT's trained bias belongs to its layer's factors, unless `--skip` names it."""
    if "bias" not in module.tensors or module.has_factors:
        return module.name in names
    return module.name.removesuffix(".bias") in names or selection.skips(module.name)


def _skipped_names(
    adapter: Adapter, selection: Selection, base: Model | None, fan_in_fan_out: bool | None
) -> set[str]:
    if base:
        (matched,), _ = match_adapters(*bind_to_base(base, [adapter]), selection, fan_in_fan_out)
        return set(matched.skipped)
    wholes = (own.parameter for own in adapter.replacements)
    return {name for name in wholes if not selection.takes(name.removesuffix(".weight"))} | {
        module.name
        for module in adapter.modules
        if not selection.takes(
            module.name,
            module.parameter.removesuffix(".weight"),
            *selection.component_of(module.parameter),
        )
    }
