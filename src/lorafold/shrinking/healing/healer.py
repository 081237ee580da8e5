"""Runs the steps of healing around the cut, and keeps the result only if it is closer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lorafold.calibration.network import Network, release_freed_memory
from lorafold.calibration.scores import divergence, predict
from lorafold.calibration.sensitivity import stream_sensitivities
from lorafold.calibration.session import CalibrationSession, running_quietly
from lorafold.calibration.training import BYTES_PER_TRAINED_VALUE, USABLE_SHARE, free_bytes
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.call_log import took_effect
from lorafold.deferred import torch
from lorafold.errors import InputError, UnsupportedError, UsageError
from lorafold.quantisation.rounding import seeded
from lorafold.shrinking.healing.by_block import MOST_BATCHES, heal_by_block, relative_error
from lorafold.shrinking.healing.by_model import heal_by_model
from lorafold.shrinking.healing.settings import WINDOWS_PER_STEP, HealingOptions
from lorafold.shrinking.healing.texts import gather_text
from lorafold.shrinking.mlp_training import MlpTraining
from lorafold.shrinking.planning import ShrinkPlan
from lorafold.shrinking.pruning import DerivedTensor, PrunedTensor
from lorafold.shrinking.scratch import ScratchTensors
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import size_text, some

_SENSITIVITY_BATCHES = 10


@dataclass(frozen=True, kw_only=True)
class Healing:
    """What healing did, as the report gives it.

    The loss is measured on held-back text, from the weights as they are stored. It is the KL
    divergence from the original, or the relative squared error of the last states of a model that
    does not predict the next token.
    """

    by: str  # model or block
    steps: int  # of the result, and 0 if the cut was kept as it was
    generated_tokens: int
    loss_before: float
    loss: float


class Healer:
    """Narrows a model and then heals it. It chooses its form at once, before any long work."""

    def __init__(self, plan: ShrinkPlan, session: CalibrationSession, options: HealingOptions):
        self._plan, self._session, self._options = plan, session, options
        took_effect("heal_by")
        self._trains_mlps = plan.refits and plan.widths.mlp < session.width_table.widths.mlp
        with running_quietly():
            self._predicts = bool(session.language.final_norm and session.network().head)
        if not self._predicts and not session.options.calibrate:
            raise UsageError(
                f"{plan.labelled.model.label} has no language head, so it cannot write its own "
                "training text; --heal needs --calibrate TEXT"
            )
        self.form = self._choose_form()

    def healed(self, config: Mapping[str, Any]) -> tuple[dict[str, LazyTensor], Healing]:
        """Returns the healed tensors of the narrow model, which has that config."""
        session, length = self._session, self._options.length
        steps = length.steps if self.form == "model" else min(length.steps, MOST_BATCHES)
        self._text = text = gather_text(
            session,
            steps,
            writes=self._predicts,
            holds_blocks=self.form == "model",
            trains_mlps=self._trains_mlps,
        )
        if not text.held_back:
            raise InputError(
                f"{some([source.source for source in session.sources])}: no text is left for "
                "--heal to hold back; give more, or lower --windows or --window-tokens"
            )
        session.windows += text.for_the_cut
        cut = self._plan.tensors(session, self._mlp_training())
        loss_of = self._held_back_loss(narrowed := self._stream_map(cut))
        before = loss_of(session.network(cut, config))

        saved = ScratchTensors(session.scratch / "healed")
        networks = session.network(), session.network(cut, config)
        if self.form == "model":
            steps = heal_by_model(*networks, text, length, saved.save)
        else:
            steps = heal_by_block(*networks, text, length, narrowed=narrowed, save=saved.save)
        del networks
        release_freed_memory()

        result = cut | self._as_stored(saved, cut)
        if not steps or not (after := loss_of(session.network(result, config))) < before:
            self._session.warnings.append(
                "healing came no closer to the original on held-back text, so the result is the "
                "model as it was cut; more steps or more --calibrate text may help"
            )
            result, steps, after = cut, 0, before
        return result, Healing(
            by=self.form,
            steps=steps,
            generated_tokens=text.generated_tokens,
            loss_before=before,
            loss=after,
        )

    def _mlp_training(self) -> MlpTraining:
        """Returns how the cut trains its MLPs. A model that fits in memory tells what matters."""
        session, steps = self._session, self._options.length.steps
        if not (self._trains_mlps and self.form == "model"):
            return MlpTraining(most_steps=steps)
        batches = self._text.steps[:_SENSITIVITY_BATCHES]
        sensitivities = stream_sensitivities(
            WholeNetwork(session.network(), holds_blocks=True),
            batches,
            seeded(0, "sensitivity"),
            lambda done: session.progress("Measuring sensitivity", done, len(batches)),
        )
        return MlpTraining(most_steps=steps, sensitivities=sensitivities)

    def _choose_form(self) -> str:
        asked, session = self._options.form, self._session
        if not self._predicts:
            if asked == "model":
                raise UnsupportedError(
                    "--heal-by model needs a model that predicts the next token; use --heal-by "
                    "block"
                )
            return "block"
        if asked != "auto":
            return asked
        needed, free = self._bytes_for_whole_model(), free_bytes(session.options.device)
        if needed <= USABLE_SHARE * free:
            return "model"
        self._session.warnings.append(
            f"healing the whole model needs about {size_text(needed)} of memory and "
            f"{size_text(free)} is free, so it is healed one block at a time"
        )
        return "block"

    def _bytes_for_whole_model(self) -> int:
        """Estimates the memory of the original, the trained model and one step's activations."""
        plan, table = self._plan, self._session.width_table
        original = 4 * sum(part.tensor.count for part in plan.labelled.parts.values())
        trained = BYTES_PER_TRAINED_VALUE * sum(spec.count for spec in plan.specs.values())
        per_token = 4 * table.layers * (16 * plan.widths.hidden + 4 * plan.widths.mlp)
        trained += 4 * table.layers * (3 * plan.widths.hidden**2 + plan.widths.mlp**2)  # whitening
        return original + trained + per_token * WINDOWS_PER_STEP * self._session.window_tokens

    def _stream_map(self, cut: Mapping[str, LazyTensor]) -> Callable[[torch.Tensor], torch.Tensor]:
        """Returns what narrows a stream, which is what has narrowed the rows of the embedding."""
        table, key = self._session.width_table, f"{self._session.language.embedding}.weight"
        embedding = next(t for name, t in cut.items() if table.module_name(name) == key)
        kept = embedding.in_kept_columns if isinstance(embedding, DerivedTensor) else torch.clone
        scale = table.stream_scale(self._plan.widths)
        return lambda stream: scale * kept(stream)

    def _held_back_loss(
        self, narrowed: Callable[[torch.Tensor], torch.Tensor]
    ) -> Callable[[Network], float]:
        """Runs the original on the held-back text, and returns what measures a model against it."""
        session, windows, stage = self._session, self._text.held_back, "Checking held-back text"
        if self._predicts:
            reference = predict(session.network(), windows, stage)
            return lambda network: divergence(reference, predict(network, windows, stage))

        def states(network: Network) -> torch.Tensor:
            batches = network.start(windows)
            for number, _ in network.each_block(stage):
                network.run(number, batches)
            return torch.cat([batch.stream.flatten(0, 1) for batch in batches])

        wanted = narrowed(states(session.network()))
        return lambda network: relative_error(states(network), wanted).item()

    def _as_stored(
        self, saved: Mapping[str, LazyTensor], cut: Mapping[str, LazyTensor]
    ) -> dict[str, LazyTensor]:
        """Returns the trained tensors under their stored names, and in their stored types."""
        keys = {name: self._session.width_table.module_name(name) for name in cut}
        return {
            name: PrunedTensor.whole(saved[keys[name]], tensor.dtype, name, tensor.origin)
            for name, tensor in cut.items()
            if keys[name] in saved
        }
