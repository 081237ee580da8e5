"""Holds the texts of one job as tokens, and builds the networks that they are run through."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lorafold.architectures.core.widths import CalibrationModules
from lorafold.calibration import texts
from lorafold.calibration.network import Network
from lorafold.calibration.scores import perplexity, predict
from lorafold.calibration.settings import CalibrationOptions
from lorafold.calibration.tokenizers import load_gguf_tokenizer, load_tokenizer
from lorafold.call_log import took_effect
from lorafold.deferred import torch, transformers
from lorafold.errors import OutputError
from lorafold.linalg.isolation import SharedOverride
from lorafold.models.labelling import LabelledModel
from lorafold.models.model import Model
from lorafold.storage.files import File, LocalFile
from lorafold.storage.hub import HubAccess, Progress
from lorafold.storage.sources import Location, locate
from lorafold.storage.tensors import LazyTensor
from lorafold.wording import counted

_QUIET_TRANSFORMERS = SharedOverride(
    lambda: transformers.logging.get_verbosity(),
    lambda level: transformers.logging.set_verbosity(level),
    logging.ERROR,
)


@contextmanager
def running_quietly() -> Iterator[None]:
    """Turns gradients off for a `with` block, and lets transformers log only errors."""
    with _QUIET_TRANSFORMERS.applied(), torch.inference_mode(False), torch.no_grad():
        yield


@dataclass(frozen=True)
class CalibrationSource:
    """A calibration file as reports list it, with the number of tokens that it gave."""

    source: str
    tokens: int


class TextSession:
    """The tokenised texts and the scratch folder of one job that runs text through a model.

    Inside `started`, `windows` and `evaluated` hold the calibration text and the evaluation text as
    batches of tokens, each (windows, positions), and `scratch` is a temporary folder. Unless the
    options name a tokenizer, it is the one in or beside the model, or beside its config, with
    `adapters_tokenizer` laid over it. `config` is the language model's.
    """

    def __init__(
        self,
        model: Model,
        config: Mapping[str, Any],
        options: CalibrationOptions,
        config_location: Location | None = None,
        adapters_tokenizer: Mapping[str, File] | None = None,
    ) -> None:
        self._adapters_tokenizer = adapters_tokenizer or {}
        self._model, self.options = model, options
        self._config_location = config_location
        longest = config.get("n_positions") or config.get("max_position_embeddings")
        is_limited = isinstance(longest, int) and 0 < longest < options.window_tokens
        self.window_tokens = int(longest or 0) if is_limited else options.window_tokens
        self.sources: tuple[CalibrationSource, ...] = ()
        self.warnings: list[str] = []

    @contextmanager
    def started(self, output: Path | None) -> Iterator[None]:
        """Reads the texts, and keeps the scratch folder for a `with` block.

        Every text is read first, so that a bad one is refused before minutes of work. In the block,
        gradients are off and transformers logs only errors.
        """
        # The scratch folder goes on the output's disk, as the usual one may be small or in memory.
        parent = next(filter(Path.is_dir, (output, *output.parents))) if output else None
        try:
            with (
                running_quietly(),
                tempfile.TemporaryDirectory(".lorafold", ".", parent) as folder,
            ):
                self.scratch = Path(folder)
                self.tokenizer = self._tokenizer()
                self._read_texts(self.tokenizer)
                yield
        except OSError as error:
            raise OutputError(
                f"cannot write temporary files in {parent or tempfile.gettempdir()} ({error}); "
                "check its free space and permissions"
            ) from error

    def _tokenizer(self) -> Any:
        model, trained = self._model, self._adapters_tokenizer
        if (given := self.options.tokenizer) is not None:
            return load_tokenizer([locate(given, HubAccess())], {}, str(given), self.scratch)
        if model.checkpoint.is_gguf:
            return load_gguf_tokenizer((model.stored or model).checkpoint)
        locations = [model.checkpoint.location, self._config_location]
        return load_tokenizer(locations, trained, model.label, self.scratch)

    def _read_texts(self, tokenizer: Any) -> None:
        """Tokenises the texts. The calibration files get equal shares of the windows."""
        options, length = self.options, self.window_tokens
        took_effect("tokenizer", "window_tokens", "device", *["windows"] * options.calibrates)
        each, spare = divmod(options.windows, len(options.calibrate) or 1)
        windows_by_file = []
        for index, path in enumerate(options.calibrate):
            count = each + (index < spare)
            windows = texts.windows_of(LocalFile(path), tokenizer, count, length, spread=True)
            windows_by_file.append(windows)
            self.sources += (CalibrationSource(str(path), windows.numel()),)
            if windows.numel() < count * length:
                self.warnings.append(
                    f"{path} gives only {counted(windows.numel(), 'token')} of the "
                    f"{count * length:,} that calibration asks of it; the result may be worse on "
                    "other text, so give more text"
                )
        self.windows, self.evaluated = texts.batches(windows_by_file), []
        if options.evaluate:
            file = LocalFile(options.evaluate)
            self.evaluated = texts.batches(
                [texts.windows_of(file, tokenizer, texts.EVALUATED_WINDOWS, length, spread=False)]
            )
            if any(path.samefile(options.evaluate) for path in options.calibrate):
                self.warnings.append(
                    f"{options.evaluate} also calibrated the result, which flatters its score; "
                    "give --evaluate another text"
                )


class CalibrationSession(TextSession):
    """The session of a model with a width table, which also builds the networks that run it."""

    def __init__(
        self,
        labelled: LabelledModel,
        options: CalibrationOptions,
        progress: Progress | None,
        config_location: Location | None = None,
        adapters_tokenizer: Mapping[str, File] | None = None,
    ) -> None:
        config = labelled.width_table.config
        super().__init__(labelled.model, config, options, config_location, adapters_tokenizer)
        self._labelled = labelled
        self.width_table = labelled.width_table
        self.progress = progress or (lambda stage, done, total: None)

    @property
    def language(self) -> CalibrationModules:
        """The modules that text runs through."""
        assert self.width_table.CALIBRATION
        return self.width_table.CALIBRATION

    def perplexity(
        self, stage: str, tensors: Mapping[str, LazyTensor], config: Mapping[str, Any]
    ) -> float | None:
        """Returns the perplexity of a model on the evaluation text, or None if there is none.

        The tensors are read in their stored types, so the score includes their rounding.
        """
        if not self.options.evaluate:
            return None
        return perplexity(predict(self.network(tensors, config), self.evaluated, stage))

    def network(
        self,
        tensors: Mapping[str, LazyTensor] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Network:
        """Returns a network with these tensors and this config, by default the model's own."""
        labelled = self._labelled
        width_table, tensors = labelled.width_table, tensors or labelled.model.weights
        language = self.language
        by_module_name = {width_table.module_name(name): tensor for name, tensor in tensors.items()}
        if table := next((tensors[name] for name in labelled.tied if name in tensors), None):
            by_module_name = (
                dict.fromkeys([f"{language.embedding}.weight", "lm_head.weight"], table)
                | by_module_name
            )
        return Network(
            config or width_table.config,
            by_module_name,
            language,
            self.options.device,
            self.progress,
        )
