"""Everything in a shrink that runs text through the model."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from lorafold.deferred import torch, transformers
from lorafold.errors import InputError, OutputError, UnsupportedError, UsageError
from lorafold.linalg.arithmetic import choose_device
from lorafold.operations.shrink.architectures.base import Widths
from lorafold.operations.shrink.calibration import activation, texts
from lorafold.operations.shrink.calibration.blocks import Network
from lorafold.operations.shrink.calibration.scores import perplexity, predict
from lorafold.operations.shrink.calibration.turning import rotated
from lorafold.operations.shrink.cuts import Selection
from lorafold.operations.shrink.report import CalibrationSource
from lorafold.operations.shrink.subjects import Subject
from lorafold.storage.files import LocalFile
from lorafold.storage.hub import Access, Progress
from lorafold.storage.sources import locate
from lorafold.storage.tensors import Spec, Stored
from lorafold.weights.models import CONFIG
from lorafold.weights.tokenizers import TEMPLATE, TOKENIZER, VOCABULARY
from lorafold.wording import counted

TextSource: TypeAlias = "str | os.PathLike[str]"

_EVALUATED_WINDOWS = 16


@dataclass(frozen=True)
class Settings:
    calibrate: tuple[Path, ...]
    evaluate: Path | None
    tokenizer: TextSource | None
    windows: int
    window_tokens: int
    device: str

    @staticmethod
    def parse(
        calibrate: TextSource | Iterable[TextSource] | None,
        evaluate: TextSource | None,
        tokenizer: TextSource | None,
        windows: int,
        window_tokens: int,
        device: str | torch.device,
    ) -> Settings:
        given = [calibrate] if isinstance(calibrate, str | os.PathLike) else list(calibrate or ())
        for name, value, least in (
            ("windows", windows, max(1, len(given))),
            ("window-tokens", window_tokens, 4),
        ):
            if type(value) is not int or value < least:
                raise UsageError(f"--{name} is a whole number from {least} up, not {value!r}")
        evaluated = None if evaluate is None else _text_file(evaluate)
        runs = bool(given or evaluated)
        if runs and not find_spec("transformers"):
            raise UnsupportedError(
                "--calibrate and --evaluate need transformers: pip install 'lorafold[calibrate]'"
            )
        device = "cuda" if runs and device == "auto" and torch.cuda.is_available() else device
        files = tuple(map(_text_file, given))
        return Settings(files, evaluated, tokenizer, windows, window_tokens, choose_device(device))

    @property
    def paths(self) -> list[Path]:
        return [*self.calibrate, *filter(None, [self.evaluate])]


def _text_file(source: TextSource) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):  # noqa: PTH113
        raise InputError(f"{str(source)[:200]} is not a file; name each file of text")
    return Path(source)


class Job:
    def __init__(self, subject: Subject, settings: Settings, progress: Progress | None) -> None:
        self._subject, self._settings = subject, settings
        self._progress = progress or (lambda stage, done, total: None)
        self.sources: tuple[CalibrationSource, ...] = ()
        self.warnings: list[str] = []

    @contextmanager
    def started(self, output: Path | None) -> Iterator[None]:
        """Reads every text first, so that a bad one is refused before minutes of work."""
        # Beside the output, since the usual temporary folder may be small, or in memory.
        near = next(parent for parent in output.parents if parent.is_dir()) if output else None
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            with tempfile.TemporaryDirectory(".lorafold", ".", near) as folder, torch.no_grad():
                self._scratch = Path(folder)
                self._read_texts(self._tokenizer())
                yield
        except OSError as error:
            raise OutputError(f"cannot write temporary files: {error}") from error
        finally:
            transformers.logging.set_verbosity(verbosity)

    def select(self, new: Widths, sliced: Selection) -> Selection:
        subject = self._subject
        return activation.select(
            self.network(),
            self.windows,
            subject.architecture,
            subject.parts.values(),
            new,
            sliced,
        )

    def rotate(
        self, new: Widths, specs: Mapping[str, Spec], turns: bool, refit: bool
    ) -> dict[str, Stored]:
        return rotated(
            self.network(), self.windows, self._subject, new, specs, turns, refit, self._scratch
        )

    def perplexity(
        self, stage: str, tensors: Mapping[str, Stored], config: Mapping[str, Any]
    ) -> float | None:
        """On the values as they are stored."""
        if not self._settings.evaluate:
            return None
        return perplexity(predict(self.network(tensors, config), self.evaluated, stage))

    def network(
        self, tensors: Mapping[str, Stored] | None = None, config: Mapping[str, Any] | None = None
    ) -> Network:
        subject = self._subject
        architecture, tensors = subject.architecture, tensors or subject.model.weights
        language = architecture.LANGUAGE
        assert language
        keyed = {architecture.module_name(name): tensor for name, tensor in tensors.items()}
        if table := next((tensors[name] for name in subject.tied if name in tensors), None):
            keyed = dict.fromkeys([f"{language.table}.weight", "lm_head.weight"], table) | keyed
        return Network(
            config or architecture.config, keyed, language, self._settings.device, self._progress
        )

    def _tokenizer(self) -> Any:
        """Loaded from copies of its own files, so that it may lie on the Hub and runs no code."""
        subject, given = self._subject, self._settings.tokenizer
        places = [subject.model.checkpoint.location, subject.config_location]
        places = places if given is None else [locate(given, Access())]
        folders = [place.folder for place in places if place]
        folder = next((f for f in folders if any(map(VOCABULARY.fullmatch, f.names))), None)
        if folder is None:
            raise InputError(f"{given or subject.model.label} has no tokenizer; pass --tokenizer")
        names = [n for n in folder.names if TOKENIZER.fullmatch(n) or TEMPLATE.fullmatch(n)]
        own = folder.find("tokenizer_config.json")
        if not own or "tokenizer_class" not in own.read_json():
            names.append(CONFIG)  # whose model type would otherwise override that class
        for name in names:
            if "/" not in name and (file := folder.find(name)):
                (self._scratch / name).write_bytes(file.read())
        try:
            return transformers.AutoTokenizer.from_pretrained(
                self._scratch, trust_remote_code=False
            )
        except Exception as error:  # the tokenizers library raises plain ones
            cause = " ".join(str(error).replace(str(self._scratch), folder.label).split())
            raise InputError(f"cannot load the tokenizer in {folder.label}: {cause}") from error

    def _read_texts(self, tokenizer: Any) -> None:
        settings, config = self._settings, self._subject.architecture.config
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
