"""Runs text through the base with the adapter active, to calibrate and evaluate a resize."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import AdapterHints
from lorafold.calibration.network import Network, watching
from lorafold.calibration.scores import Prediction, divergence, predict
from lorafold.calibration.session import CalibrationSession
from lorafold.calibration.settings import CalibrationOptions
from lorafold.deferred import torch
from lorafold.dialects.reading import read_adapter
from lorafold.errors import UnsupportedError
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Selection
from lorafold.merging.exact import ExactWeight
from lorafold.merging.planning import MergeOptions, MergePlan, plan_merge
from lorafold.models.labelling import label_model
from lorafold.models.model import CONFIG, Model, updated
from lorafold.models.tokenizers import tokenizer_files
from lorafold.resizing import storing
from lorafold.resizing.modules import CalibratedModule, FullRankModule, ResizeModule
from lorafold.resizing.reducer import ResizedAdapter
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.shards import Shard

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
        language = labelled.width_table.CALIBRATION
        if not language or (texts.evaluate and not language.final_norm):
            need = "predicts the next token" if language else "reads text"
            raise UnsupportedError(f"{model.label} is no model that {need}, so it cannot be run")
        self.texts = texts
        self._model, self._width_table = model, labelled.width_table
        self._options = MergeOptions(
            schedule=Schedule.parse(1, None, "block", None),
            selection=Selection(),
            fan_in_fan_out=fan_in_fan_out,
        )
        self._plan, trained = self._planned(adapter), tokenizer_files(adapter.checkpoint)
        self.session = CalibrationSession(labelled, texts, progress, adapters_tokenizer=trained)
        self._reference: Prediction | None = None

    def weighted(self, resizables: Sequence[ResizeModule]) -> list[ResizeModule]:
        """Returns the modules, each weighted by the inputs that it sees on the calibration text.

        The weight is a root of the covariance of `down @ input`, as (pairs, rank, rank). It is
        relative to the usual size of the layer's output, so that the errors of different layers can
        be compared.
        """
        if any(isinstance(resizable, FullRankModule) for resizable in resizables):
            raise UnsupportedError("--calibrate needs plain LoRA; resize to a high rank first")
        network, (applied,) = self._network(self._plan), self._plan.applied_adapters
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

    def divergence(self, result: ResizedAdapter, stage: str) -> float:
        """Returns the KL divergence of the result from the unreduced adapter, in nats a token.

        The result is taken as it would be stored and read again, so its rounding counts.
        """
        if self._reference is None:
            original = self._network(self._plan)
            self._reference = predict(original, self.session.evaluated, "Evaluating the original")
        plan = result.plan
        shard = Shard("", storing.tensors_of(result), metadata=plan.metadata(None))
        checkpoint = Checkpoint(plan.output_options.adapter.label, (shard,))
        reduced = read_adapter(
            checkpoint, HubAccess(), AdapterHints(config=plan.scale_settings.config)
        )
        # Tensors that are replaced whole may lie in files beside the adapter's own.
        reduced = replace(reduced, replacements=plan.output_options.adapter.replacements)
        network = self._network(self._planned(reduced))
        return divergence(self._reference, predict(network, self.session.evaluated, stage))

    def _planned(self, adapter: Adapter) -> MergePlan:
        return plan_merge(self._model, [(adapter, 1.0)], self._options)

    def _network(self, plan: MergePlan) -> Network:
        tensors = {name: ExactWeight.of(name, recipe) for name, recipe in plan.recipes.items()}
        return self.session.network(tensors, updated(self._model.config, plan.config_changes))
