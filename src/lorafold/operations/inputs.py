"""Reads the arguments that name adapters and their base."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import open_named_base
from lorafold.adapters.curves import parse_numbers
from lorafold.adapters.files import PEFT_CONFIG, QKV_ORDERS, AdapterHints, ConfigSource
from lorafold.call_log import call_log
from lorafold.dialects.peft.live import LiveModel, is_live_model, with_own_weights
from lorafold.dialects.peft.wrapped import holds_its_base, split_off_base
from lorafold.dialects.reading import open_adapter
from lorafold.dialects.whole_models import open_given_base, open_whole_model
from lorafold.errors import InputError, NotAnAdapterError, UsageError
from lorafold.execution.options import OutputRequest
from lorafold.merging.frozen_base import without_frozen_base
from lorafold.models.model import CONFIG, Model
from lorafold.operations.named_adapters import (
    Adapters,
    NamedAdapter,
    OneAdapter,
    parse_adapter,
    parse_adapters,
)
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.pipelines import Pipeline
from lorafold.storage.sources import Source, locate

_EXTRACT = "if it is a fine-tuned model, `lorafold extract BASE TUNED` makes an adapter of it"
_BASE_FIRST = "the base comes first, then the adapters"


def parse_hints(
    config: ConfigSource | None,
    fused_parts: str | Iterable[int] | None,
    initial: Source | None,
    qkv_order: str | None,
) -> AdapterHints:
    """Returns the arguments that describe an adapter as one record, and refuses wrong values."""
    mask = None if fused_parts is None else parse_numbers(fused_parts, "--fused-parts")
    if mask is not None and (not any(mask) or not set(mask) <= {0, 1}):
        raise UsageError(
            f"--fused-parts is 1 for each adapted part and 0 for the others, not {fused_parts!r}"
        )
    if qkv_order not in (None, *QKV_ORDERS):
        raise UsageError(f"--qkv-order is {' or '.join(QKV_ORDERS)}, not {qkv_order!r}")
    parts = None if mask is None else tuple(map(bool, mask))
    return AdapterHints(config=config, fused_parts=parts, initial=initial, qkv_order=qkv_order)


def open_adapters(
    listed: Sequence[NamedAdapter], access: HubAccess, hints: AdapterHints, remedy: str = _EXTRACT
) -> list[tuple[Adapter, float]]:
    """Opens each adapter, and warns where a `--config` that one needs reaches another too.

    `remedy` is the next step for a source that is no adapter.
    """
    each = zip(listed, hints.for_each(len(listed)), strict=True)
    weighted = [_opened(named, access, own, remedy) for named, own in each]
    is_shared = len(weighted) > 1 and not isinstance(hints.config, list | tuple | None)
    for adapter, _ in weighted if is_shared else ():
        own = adapter.checkpoint.beside(PEFT_CONFIG)
        if own and not any(own.path and own.path.samefile(p) for p in hints.paths if p.exists()):
            call_log().warnings.append(
                f"--config goes to every adapter, and so also takes the place of {own.label}; to "
                "keep that, put each config beside its adapter instead"
            )
    return weighted


def open_one_adapter(
    adapter: OneAdapter, access: HubAccess, hints: AdapterHints
) -> tuple[Adapter, float]:
    """Opens the adapter of a command that takes only one, and returns it with its strength."""
    [weighted] = open_adapters([parse_adapter(adapter)], access, hints)
    return weighted


def _opened(
    named: NamedAdapter, access: HubAccess, hints: AdapterHints, remedy: str
) -> tuple[Adapter, float]:
    try:
        adapter = open_adapter(named.source, access, hints)
    except NotAnAdapterError as error:
        raise NotAnAdapterError(f"{error}; {remedy}") from error
    except InputError as error:
        # A pipeline has no weights at its top, or several exports of the whole model.
        if isinstance(error.__cause__, OSError) or not _is_pipeline(named.source, access):
            raise
        raise NotAnAdapterError(
            f"{named.source} is a diffusers pipeline, not an adapter; {remedy}"
        ) from None
    own = replace(adapter, own_strength=named.strength_curve, own_alpha=named.alpha)
    return own, named.strength


def open_inputs(
    base: Source | LiveModel,
    adapters: Adapters,
    hints: AdapterHints,
    access: HubAccess,
    request: OutputRequest | None = None,
    may_stand_alone: bool = False,
) -> tuple[Model, Sequence[tuple[Adapter, float]]]:
    """Opens a base and its adapters, and returns the model and each adapter with its strength.

    With no adapters, `base` is itself an adapter whose config names its base, or a whole
    checkpoint that holds both, or with `may_stand_alone` just a model. The adapters are opened, and
    any output is checked, before the base, which may be a long download.
    """
    listed = parse_adapters(adapters)
    if is_live_model(base):
        return _open_live_model(cast(LiveModel, base), listed, hints, access, request)
    base = cast(Source, base)
    if hints.initial is not None and len(listed) > 1:
        raise UsageError(
            "--initial belongs to one adapter, and several are given; give that one on its own"
        )
    if may_stand_alone and not listed and _is_pipeline(base, access):
        return open_alone(base, access, request), []
    remedy = "give a base and then at least one adapter"
    if listed:
        remedy = f"{_BASE_FIRST}, and {_EXTRACT}"
    try:
        weighted = open_adapters(listed or parse_adapters(base), access, hints, remedy)
    except NotAnAdapterError as error:
        if listed:
            raise
        if may_stand_alone:
            return open_alone(base, access, request), []
        raise UsageError(str(error)) from error
    paths = [path for adapter, _ in weighted for path in adapter.checkpoint.paths]
    paths += hints.paths
    if request and isinstance(base, str | os.PathLike):
        request.check([*paths, Path(base)])
    first = weighted[0][0]
    is_own_base = _is_same(base, listed[0].source) if listed else not _names_a_fuller_base(first)
    if is_own_base and holds_its_base(first):
        model, first = split_off_base(first)
        weighted[0] = first, weighted[0][1]
    elif listed:
        remedy = f"{_BASE_FIRST}. To make one adapter of several, use `lorafold combine`"
        model = open_given_base(base, first, access, remedy)
    else:
        model = open_named_base(first, access)
    if request:
        request.check([*paths, *model.checkpoint.paths])
    return model, weighted


def _open_live_model(
    live: LiveModel,
    listed: Sequence[NamedAdapter],
    hints: AdapterHints,
    access: HubAccess,
    request: OutputRequest | None,
) -> tuple[Model, Sequence[tuple[Adapter, float]]]:
    """Opens a PEFT model in memory. The base that it names lends its layout and its tokenizer."""
    if listed:
        raise UsageError(
            f"the base is a {type(live).__name__} with adapters of its own; pass it alone to merge "
            "those, or give the base as a path and this model as an adapter"
        )
    saved = with_own_weights(live)
    (first, _), *others = open_adapters([NamedAdapter(own) for own in saved], access, hints)
    if first.training.base or not holds_its_base(first):
        model = open_named_base(first, access)
    else:
        model, first = split_off_base(first)
    if request:
        request.check(model.checkpoint.paths)
    return model, [(first, 1.0), *others]


def open_alone(
    source: Source, access: HubAccess, request: OutputRequest | None, remedy: str = _BASE_FIRST
) -> Model:
    """Opens a model that no adapter has to fit, and checks that the output does not replace it."""
    if request and isinstance(source, str | os.PathLike):
        request.check([Path(source)])
    model = open_whole_model(source, access, remedy)
    if request:
        request.check(model.checkpoint.paths)
    return model


def _is_pipeline(source: Source, access: HubAccess) -> bool:
    return isinstance(source, str | os.PathLike) and bool(Pipeline.at(locate(source, access)))


def _is_same(first: Source, second: Source) -> bool:
    if isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike):
        return os.path.realpath(first) == os.path.realpath(second)
    return first is second


def _names_a_fuller_base(adapter: Adapter) -> bool:
    """Says whether an adapter names a local base, which has the config that it lacks itself."""
    base = adapter.training.base
    has_config = base and os.path.isfile(Path(base, CONFIG))
    return bool(has_config) and not adapter.checkpoint.beside(CONFIG)


def open_optional_base(
    base: Source | None,
    weighted: Sequence[tuple[Adapter, float]],
    hints: AdapterHints,
    request: OutputRequest,
    progress: Progress | None,
) -> tuple[Model | None, list[tuple[Adapter, float]]]:
    """Opens any `--base` for adapters that are open already, and checks the output against all.

    It returns the base, and the adapters without any frozen base weights that they were saved with.
    A base on the Hub is downloaded only if an adapter needs its values.
    """
    adapters = [adapter for adapter, _ in weighted]
    access = HubAccess(download=any(adapter.reads_base for adapter in adapters), progress=progress)
    model = None if base is None else open_given_base(base, adapters[0], access)
    weighted = [(without_frozen_base(adapter, model), strength) for adapter, strength in weighted]
    paths = [path for adapter, _ in weighted for path in adapter.checkpoint.paths]
    request.check([*hints.paths, *paths, *(model.checkpoint.paths if model else ())])
    return model, weighted
