"""Tells which diffusion family an adapter is for, and compares that with a base's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.architectures.core.declarations import Declarations
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.architectures.core.qkv_order import QkvOrders, marked, unmarked
from lorafold.errors import MismatchError
from lorafold.models.declarations import header_notes


def detect_layout(adapter: Adapter) -> DetectedLayout:
    """Returns the model family and components that the names and shapes in an adapter show."""
    shapes = {r.parameter: r.tensor.shape for r in adapter.replacements}
    for module in adapter.modules:  # a shape with an open size says nothing about proportions
        shapes[module.parameter] = module.update.shape if all(module.update.shape) else (1,)
    return DetectedLayout(shapes, is_whole=False, declared=declared_by([adapter]))


def declared_by(adapters: Sequence[Adapter]) -> Declarations:
    """Returns what the configs and headers of some adapters say about their base."""
    classes = {adapter.training.model_class for adapter in adapters} - {None}
    bases = (adapter.training.base for adapter in adapters)
    notes = (note for adapter in adapters for note in header_notes(adapter.checkpoint))
    return Declarations(
        classes.pop() if len(classes) == 1 else None, (*filter(None, bases), *notes)
    )


def family_difference(own: DetectedLayout, base: str) -> str:
    """Returns the clause that says an adapter is for one family, and its base of another."""
    return f"it is {own.article} {own.title} adapter; the base is {base}"


def require_same_family(
    own: DetectedLayout, base: DetectedLayout, label: str, base_label: str
) -> None:
    """Refuses an adapter for one published family, though all of its names fit another's base.

    Where some names have no place in the base, matching refuses it, and lists those too.
    """
    if not own.is_published or not base.is_published or own.may_be(base):
        return
    name_table = base.candidates[0]
    held = {
        part
        for name in base.shapes
        if (mapping := name_table.resolve(name))
        for part in mapping.parts
    }
    if all(
        (mapping := name_table.resolve(name)) and held.issuperset(mapping.parts)
        for name in own.shapes
    ):
        raise MismatchError(
            f"{label} does not fit {base_label} ({family_difference(own, base.title)}); use the "
            "model that it was trained on"
        )


def with_orders(adapter: Adapter, orders_of: Callable[[str, QkvOrders], QkvOrders]) -> Adapter:
    """Returns the adapter with a new mark for the order of QKV rows on each parameter.

    `orders_of` takes a parameter's plain name and its present mark, and returns the new mark.
    """

    def renamed(parameter: str) -> str:
        name, old = unmarked(parameter)
        return parameter if (new := orders_of(name, old)) == old else marked(name, new)

    modules = (replace(m, parameter=renamed(m.parameter)) for m in adapter.modules)
    replacements = (replace(r, parameter=renamed(r.parameter)) for r in adapter.replacements)
    return replace(adapter, modules=tuple(modules), replacements=tuple(replacements))
