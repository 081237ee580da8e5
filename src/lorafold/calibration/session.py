"""The texts of one job as tokens, and the networks that they are run through."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafold.calibration import texts
from lorafold.calibration.network import Network
from lorafold.calibration.scores import perplexity, predict
from lorafold.calibration.settings import CalibrationOptions
from lorafold.calibration.tokenizers import load_tokenizer
from lorafold.call_log import took_effect
from lorafold.deferred import torch, transformers
from lorafold.errors import OutputError
from lorafold.linalg.isolation import SharedOverride
from lorafold.models.labelling import LabelledModel
from lorafold.storage.files import File, LocalFile
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Location, locate
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import counted

_EVALUATED_WINDOWS = 16
_QUIET_TRANSFORMERS = SharedOverride(
    lambda: transformers.logging.get_verbosity(),
    lambda level: transformers.logging.set_verbosity(level),
    logging.ERROR,
)


@dataclass(frozen=True)
class CalibrationSource:
    source: str
    tokens: int


class CalibrationSession:
    def __init__(
        self,
        labelled: LabelledModel,
        settings: CalibrationOptions,
        progress: Progress | None,
        config_location: Location | None = None,
        adapters_tokenizer: Mapping[str, File] | None = None,
    ) -> None:
        self._adapters_tokenizer = adapters_tokenizer or {}
        self._anatomy, self._settings = labelled, settings
        self._places = [labelled.model.checkpoint.location, config_location]
        self._progress = progress or (lambda stage, done, total: None)
        self.sources: tuple[CalibrationSource, ...] = ()
        self.warnings: list[str] = []

    @contextmanager
    def started(self, output: Path | None) -> Iterator[None]:
        """Reads every text first, so that a bad one is refused before minutes of work."""
        # On the output's disk, since the usual temporary folder may be small, or in memory.
        near = next(filter(Path.is_dir, (output, *output.parents))) if output else None
        try:
            with (
                _QUIET_TRANSFORMERS.applied(),
                tempfile.TemporaryDirectory(".lorafold", ".", near) as folder,
                torch.no_grad(),
            ):
                self.scratch = Path(folder)
                given = self._settings.tokenizer
                places = self._places if given is None else [locate(given, HubAccess())]
                label = str(given or self._anatomy.model.label)
                trained = self._adapters_tokenizer if given is None else {}
                self._read_texts(load_tokenizer(places, trained, label, self.scratch))
                yield
        except OSError as error:
            raise OutputError(f"cannot write temporary files: {error}") from error

    def perplexity(
        self, stage: str, tensors: Mapping[str, LazyTensor], config: Mapping[str, Any]
    ) -> float | None:
        """On the values as they are stored."""
        if not self._settings.evaluate:
            return None
        return perplexity(predict(self.network(tensors, config), self.evaluated, stage))

    def network(
        self,
        tensors: Mapping[str, LazyTensor] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Network:
        labelled = self._anatomy
        architecture, tensors = labelled.architecture, tensors or labelled.model.weights
        language = architecture.LANGUAGE
        assert language
        keyed = {architecture.module_name(name): tensor for name, tensor in tensors.items()}
        if table := next((tensors[name] for name in labelled.tied if name in tensors), None):
            keyed = dict.fromkeys([f"{language.table}.weight", "lm_head.weight"], table) | keyed
        return Network(
            config or architecture.config, keyed, language, self._settings.device, self._progress
        )

    def _read_texts(self, tokenizer: Any) -> None:
        settings, config = self._settings, self._anatomy.architecture.config
        took_effect("tokenizer", "window_tokens", "device", *["windows"] * bool(settings.calibrate))
        longest = config.get("n_positions") or config.get("max_position_embeddings")
        length = min(settings.window_tokens, longest if isinstance(longest, int) else 2**62)
        each, spare = divmod(settings.windows, len(settings.calibrate) or 1)
        found = []
        for index, path in enumerate(settings.calibrate):
            count = each + (index < spare)
            found.append(texts.windows_of(LocalFile(path), tokenizer, count, length, spread=True))
            self.sources += (CalibrationSource(str(path), found[-1].numel()),)
            if found[-1].numel() < count * length:
                self.warnings.append(
                    f"{path} gives only {counted(found[-1].numel(), 'token')} of its share of "
                    f"{count * length:,}; what calibration omits is lost, so give more text"
                )
        self.windows, self.evaluated = texts.batches(found), []
        if settings.evaluate:
            file = LocalFile(settings.evaluate)
            self.evaluated = texts.batches(
                [texts.windows_of(file, tokenizer, _EVALUATED_WINDOWS, length, spread=False)]
            )
            if any(path.samefile(settings.evaluate) for path in settings.calibrate):
                self.warnings.append(
                    f"{settings.evaluate} also calibrated the result, which flatters its score"
                )
