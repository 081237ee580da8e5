"""Opens the inputs of a comparison, each of which may be an adapter, a model or a run folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.bases import open_named_base
from lorafold.adapters.curves import Curve
from lorafold.adapters.files import AdapterHints
from lorafold.comparing.runs import RunCheckpoint, checkpoints_in
from lorafold.dialects.peft.wrapped import holds_its_base, split_off_base
from lorafold.dialects.whole_models import open_given_base, open_whole_model
from lorafold.errors import NotAnAdapterError, UsageError
from lorafold.models.model import Model
from lorafold.models.opening import open_model
from lorafold.operations.inputs import open_adapters
from lorafold.operations.named_adapters import NamedAdapter
from lorafold.storage.hub import HubAccess
from lorafold.storage.pipelines import Pipeline
from lorafold.storage.sources import Source, locate
from lorafold.wording import listed


@dataclass(frozen=True)
class OpenedInput:
    """An adapter or a model to compare, with how the user named it."""

    content: Adapter | Model
    named: NamedAdapter
    run: str | None = None
    step: int | None = None
    follows: bool = False  # the input before it is the checkpoint before it in its run

    @property
    def name(self) -> str:
        """Its label, with any strength and alpha of its own as the command line takes them."""
        named, parts = self.named, [self.content.label]
        if named.strength_curve or named.strength != 1:
            parts.append(_curve_text(named.strength_curve or Curve(((0, named.strength),))))
        if named.alpha:
            parts.append(f"alpha={_curve_text(named.alpha)}")
        return ":".join(parts)


def _curve_text(curve: Curve) -> str:
    if [depth for depth, _ in curve.points] in ([0], [0, 1]):
        return "..".join(f"{value:g}" for _, value in curve.points)
    return ",".join(f"{depth:g}:{value:g}" for depth, value in curve.points)


def _no_run(given: Sequence[NamedAdapter]) -> str:
    """Returns the end of a message about a lone folder that has no checkpoints, or else ""."""
    source = given[0].source if given else None
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):
        return ""
    return (
        f"; nothing in {source} is numbered as a checkpoint is, such as checkpoint-500 or "
        "NAME-000004.safetensors, so name each input"
    )


def open_compared(
    given: Sequence[NamedAdapter], access: HubAccess, hints: AdapterHints
) -> list[OpenedInput]:
    """Opens what the user named, with a run folder's checkpoints in its place."""
    runs = [checkpoints_in(named.source) for named in given]
    if sum(len(run) or 1 for run in runs) < 2:
        found = f"; the only checkpoint is {runs[0][0].path}" if any(runs) else _no_run(given)
        raise UsageError(
            f"give at least two adapters or models, or a run folder with two checkpoints{found}"
        )
    opened = []
    for named, run, own_hints in zip(given, runs, hints.for_each(len(given)), strict=True):
        if run:
            opened += _of_run(named, run, access, own_hints)
        else:
            opened.append(OpenedInput(_open(named, access, own_hints), named))
    return opened


def _of_run(
    named: NamedAdapter, run: Sequence[RunCheckpoint], access: HubAccess, hints: AdapterHints
) -> list[OpenedInput]:
    assert isinstance(named.source, str | os.PathLike)
    contents = [_open(replace(named, source=path), access, hints) for path, _ in run]
    return [
        OpenedInput(content, named, os.fspath(named.source), checkpoint.step, follows=index > 0)
        for index, (content, checkpoint) in enumerate(zip(contents, run, strict=True))
    ]


def _open(named: NamedAdapter, access: HubAccess, hints: AdapterHints) -> Adapter | Model:
    source = named.source
    if not (isinstance(source, str | os.PathLike) and Pipeline.at(locate(source, access))):
        try:
            [(adapter, _)] = open_adapters([named], access, hints)
        except NotAnAdapterError:
            pass
        else:
            adapter.require_usable()
            return adapter
    model = open_model(source, access)
    if named != NamedAdapter(source):
        raise UsageError(
            f"{model.label} is a whole model, which takes no strength or alpha; make an adapter "
            "of it first, with lorafold extract"
        )
    return model


def named_bases(adapters: Sequence[Adapter]) -> list[str]:
    """Returns the bases that adapters name. Mirrors keep a model's own name, and so count once."""
    names = filter(None, (adapter.training.base for adapter in adapters))
    return list({name.rstrip("/").rpartition("/")[2].lower(): name for name in names}.values())


def open_common_base(
    base: Source | None, adapters: Sequence[Adapter], access: HubAccess, need: str
) -> Model:
    """Opens `base`, or else the one that the adapters name or hold. `need` says why it must."""
    if base is not None:
        if adapters:
            return open_given_base(base, adapters[0], access)
        return open_whole_model(
            base, access, "--base takes the model that the inputs were made from"
        )
    if whole := next(filter(holds_its_base, adapters), None):
        return split_off_base(whole)[0]
    if len(names := named_bases(adapters)) != 1:
        named = f"the adapters name {listed(names)}" if names else "no adapter names its own"
        raise UsageError(f"{need}, and {named}; pass the model that they are for as --base")
    naming = next(adapter for adapter in adapters if adapter.training.base)
    return open_named_base(naming, access, remedy=f"{need}, so pass that as --base")
