"""Runs text through the base with the adapter active, to see what each module is given."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.files import Hints
from lorafold.calibration.network import Network, watching
from lorafold.calibration.scores import Prediction, divergence, predict
from lorafold.calibration.session import Session
from lorafold.calibration.settings import Settings
from lorafold.deferred import torch
from lorafold.dialects.reading import read_adapter
from lorafold.errors import UnsupportedError
from lorafold.linalg.precision import Arithmetic
from lorafold.matching.schedules import Schedule
from lorafold.matching.selection import Selection
from lorafold.merging.planning import Choices, Plan, plan_merge
from lorafold.merging.recipes import Recipe
from lorafold.models.labelling import anatomy_of
from lorafold.models.model import CONFIG, Model, updated
from lorafold.models.tokenizers import tokenizer_files
from lorafold.resizing import storing
from lorafold.resizing.modules import CalibratedSubject, Subject, WideSubject
from lorafold.resizing.reducer import Result
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.hub import Access, Progress
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import CHUNK_ELEMENTS, Stored

_RIDGE = 0.03  # the share of plain weight error that is mixed in, for what the text never shows


@dataclass(frozen=True, eq=False)
class _Merged(Stored):
    """A weight with its updates, unrounded. It is read in whole rows."""

    recipe: Recipe

    @property
    def identity(self) -> Hashable:
        return id(self)

    def chunks(self, elements: range, step: int = CHUNK_ELEMENTS) -> Iterator[torch.Tensor]:
        return (tile.values for tile in self.recipe.tiles(elements, Arithmetic(), step))


class Calibration:
    def __init__(
        self,
        model: Model,
        adapter: Adapter,
        settings: Settings,
        fan_in_fan_out: bool | None,
        progress: Progress | None,
    ) -> None:
        anatomy = anatomy_of(model, f"{model.label}/{CONFIG}", "calibration")
        language = anatomy.architecture.LANGUAGE
        if not language or (settings.evaluate and not language.final_norm):
            need = "predicts the next token" if language else "reads text"
            raise UnsupportedError(f"{model.label} is no model that {need}, so it cannot be run")
        self._model, self._architecture = model, anatomy.architecture
        self._choices = Choices(
            Schedule.parse(1, None, "block", None), Selection(), False, fan_in_fan_out
        )
        self._plan, trained = self._planned(adapter), tokenizer_files(adapter.checkpoint)
        self.session = Session(anatomy, settings, progress, adapters_tokenizer=trained)
        self._reference: Prediction | None = None

    def weighted(self, subjects: Sequence[Subject]) -> list[Subject]:
        """Relative to the usual size of each layer's output, so that layers can be compared."""
        if any(isinstance(subject, WideSubject) for subject in subjects):
            raise UnsupportedError("--calibrate needs plain LoRA; resize to a high rank first")
        network, (application,) = self._network(self._plan), self._plan.applications
        targets = {dose.match.module.name: dose.match.targets[0] for dose in application.doses}
        names = {s: self._architecture.module_name(targets[s.module.name]) for s in subjects}
        by_layer = {name.removesuffix(".weight"): subject for subject, name in names.items()}
        sums: dict[Subject, torch.Tensor] = {}
        downs: dict[Subject, torch.Tensor] = {}

        def down(subject: Subject) -> torch.Tensor:
            if subject not in downs:
                pairs = subject.pairs(subject.base() if subject.base else None)
                downs[subject] = network.take(torch.stack([pair.down for pair in pairs]))
            return downs[subject]

        def see(name: str, given: torch.Tensor, made: torch.Tensor) -> None:
            subject, size = by_layer[name], made.norm(dim=-1).median().clamp_min(1e-20)
            if given.is_floating_point():
                inner = down(subject) @ given.flatten(0, -2).T / size
            else:
                inner = down(subject)[:, :, given.flatten()] / size
            sums[subject] = sums.get(subject, 0) + (inner @ inner.mT).cpu().double()

        layers = {n: m for n, m in network.model.named_modules() if n in by_layer}
        with watching(layers, see):
            batches = network.start(self.session.windows)
            for batch in batches if network.language.table in by_layer else ():
                see(network.language.table, batch.tokens, batch.stream)
            for number, _ in network.each_block("Calibrating"):
                network.run(number, batches)
                downs.clear()

        found: list[Subject] = []
        for subject in subjects:
            prior = (down(subject) @ down(subject).mT).cpu().double()
            downs.clear()
            own = sums.get(subject, prior)  # a layer outside the blocks, such as a head
            share = own.diagonal(0, 1, 2).sum() / prior.diagonal(0, 1, 2).sum().clamp_min(1e-300)
            values, vectors = torch.linalg.eigh(own + _RIDGE * share * prior)
            roots = vectors * values.clamp_min(0).sqrt()[:, None]
            found.append(CalibratedSubject(**vars(subject), roots=roots))
        return found

    def divergence(self, result: Result, stage: str) -> float:
        """KL from the unreduced adapter, of the result as it is stored and read again."""
        if self._reference is None:
            original = self._network(self._plan)
            self._reference = predict(original, self.session.evaluated, "Evaluating the original")
        draft = result.draft
        shard = Shard("", storing.tensors_of(result), metadata=draft.metadata(None))
        checkpoint = Checkpoint(draft.form.adapter.label, (shard,))
        reduced = read_adapter(checkpoint, Access(), Hints(draft.revision.config))
        reduced = replace(reduced, replacements=draft.form.adapter.replacements)  # from any file
        network = self._network(self._planned(reduced))
        return divergence(self._reference, predict(network, self.session.evaluated, stage))

    def _planned(self, adapter: Adapter) -> Plan:
        return plan_merge(self._model, [(adapter, 1.0)], self._choices)

    def _network(self, plan: Plan) -> Network:
        tensors: dict[str, Stored] = {
            name: _Merged(FLOAT32, r.spec.shape, name, r.source.origin, r) if r.edits else r.source
            for name, r in plan.recipes.items()
        }
        return self.session.network(tensors, updated(self._model.config, plan.config_changes))
