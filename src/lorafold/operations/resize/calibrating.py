"""Runs text through the base with the adapter active, to calibrate a resize."""

from __future__ import annotations

from collections.abc import Sequence

from lorafold.adapters.adapter import Adapter
from lorafold.calibration.network import watching
from lorafold.calibration.session import CalibrationSession
from lorafold.calibration.settings import CalibrationOptions
from lorafold.deferred import torch
from lorafold.errors import UnsupportedError
from lorafold.merging.exact import ExactWeight
from lorafold.merging.planning import plan_merge
from lorafold.models.labelling import label_model
from lorafold.models.model import CONFIG, Model, updated
from lorafold.models.tokenizers import tokenizer_files
from lorafold.operations.evaluating import as_trained
from lorafold.resizing.modules import CalibratedModule, FullRankModule, ResizeModule
from lorafold.storage.hub import Progress

_RIDGE = 0.03  # the share of plain weight error that is mixed in, for what the text never shows


class Calibration:
    """A base with an adapter applied, and the texts that `resize` runs through it."""

    def __init__(
        self,
        model: Model,
        adapter: Adapter,
        texts: CalibrationOptions,
        fan_in_fan_out: bool | None,
        progress: Progress | None,
    ) -> None:
        labelled = label_model(model, f"{model.label}/{CONFIG}", "calibration")
        if not labelled.width_table.CALIBRATION:
            raise UnsupportedError(
                f"{model.label} is no model that reads text, so it cannot be run"
            )
        self._width_table, trained = labelled.width_table, tokenizer_files(adapter.checkpoint)
        self._plan = plan_merge(model, [(adapter, 1.0)], as_trained(fan_in_fan_out))
        self._config = updated(model.config, self._plan.config_changes)
        self.session = CalibrationSession(labelled, texts, progress, adapters_tokenizer=trained)

    def weighted(self, resizables: Sequence[ResizeModule]) -> list[ResizeModule]:
        """Returns the modules, each weighted by the inputs that it sees on the calibration text.

        The weight is a root of the covariance of `down @ input`, as (pairs, rank, rank). It is
        relative to the usual size of the layer's output, so that the errors of different layers can
        be compared.
        """
        if any(isinstance(resizable, FullRankModule) for resizable in resizables):
            raise UnsupportedError("--calibrate needs plain LoRA; resize to a high rank first")
        tensors = {name: ExactWeight.of(name, own) for name, own in self._plan.recipes.items()}
        network = self.session.network(tensors, self._config)
        (applied,) = self._plan.applied_adapters
        targets = {
            scaled.match.module.name: scaled.match.targets[0] for scaled in applied.scaled_matches
        }
        names = {s: self._width_table.module_name(targets[s.module.name]) for s in resizables}
        by_layer = {name.removesuffix(".weight"): resizable for resizable, name in names.items()}
        covariances: dict[ResizeModule, torch.Tensor] = {}
        downs: dict[ResizeModule, torch.Tensor] = {}

        def down(resizable: ResizeModule) -> torch.Tensor:
            if resizable not in downs:
                pairs = resizable.pairs(resizable.base() if resizable.base else None)
                downs[resizable] = network.take(torch.stack([pair.down for pair in pairs]))
            return downs[resizable]

        def accumulate(name: str, inputs: torch.Tensor, outputs: torch.Tensor) -> None:
            resizable, size = by_layer[name], outputs.norm(dim=-1).median().clamp_min(1e-20)
            if inputs.is_floating_point():
                inner = down(resizable) @ inputs.flatten(0, -2).T / size
            else:
                inner = down(resizable)[:, :, inputs.flatten()] / size
            covariance = (inner @ inner.mT).cpu().double()
            covariances[resizable] = covariances.get(resizable, 0) + covariance

        layers = {n: m for n, m in network.model.named_modules() if n in by_layer}
        with watching(layers, accumulate):
            batches = network.start(self.session.windows)
            for batch in batches if network.language.embedding in by_layer else ():
                accumulate(network.language.embedding, batch.tokens, batch.stream)
            for number, _ in network.each_block("Calibrating"):
                network.run(number, batches)
                downs.clear()

        found: list[ResizeModule] = []
        for resizable in resizables:
            prior = (down(resizable) @ down(resizable).mT).cpu().double()
            downs.clear()
            own = covariances.get(resizable, prior)  # a layer outside the blocks, such as a head
            share = own.diagonal(0, 1, 2).sum() / prior.diagonal(0, 1, 2).sum().clamp_min(1e-300)
            values, vectors = torch.linalg.eigh(own + _RIDGE * share * prior)
            roots = vectors * values.clamp_min(0).sqrt()[:, None]
            found.append(CalibratedModule(**vars(resizable), roots=roots))
        return found
