"""The options that name the texts to run through a model, and say how much of them to run."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

from lorafold.deferred import install_command, torch
from lorafold.errors import InputError, UnsupportedError
from lorafold.linalg.precision import choose_device
from lorafold.storage.files import refuse_broken_link
from lorafold.storage.sources import local_path
from lorafold.wording import parse_count

TextSource: TypeAlias = "str | os.PathLike[str]"


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions:
    """The checked options of a job that calibrates or evaluates on text."""

    calibrate: tuple[Path, ...]
    evaluate: Path | None
    tokenizer: TextSource | None  # None for the model's own
    windows: int  # over all the files of `calibrate`
    window_tokens: int
    device: str
    generates: bool = False  # whether the model writes text of its own to calibrate on

    @staticmethod
    def parse(
        calibrate: TextSource | Iterable[TextSource] | None,
        evaluate: TextSource | None,
        tokenizer: TextSource | None,
        windows: int,
        window_tokens: int,
        device: str | torch.device,
        *,
        generates: bool = False,
    ) -> CalibrationOptions:
        """Checks the options as a user gave them, and returns them as one record.

        If there is a text to run, transformers must be installed, and the device `auto` is CUDA
        where that is available.
        """
        given = [calibrate] if isinstance(calibrate, str | os.PathLike) else list(calibrate or ())
        windows = parse_count(windows, "--windows", max(1, len(given)))
        window_tokens = parse_count(window_tokens, "--window-tokens", 4)
        evaluated = None if evaluate is None else _text_file(evaluate)
        runs = bool(given or evaluated or generates)
        if runs and not find_spec("transformers"):
            option = "--heal" if generates else "--calibrate" if given else "--evaluate"
            raise UnsupportedError(
                f"{option} needs transformers; run {install_command('calibrate')}"
            )
        device = "cuda" if runs and device == "auto" and torch.cuda.is_available() else device
        files = tuple(map(_text_file, given))
        return CalibrationOptions(
            calibrate=files,
            evaluate=evaluated,
            tokenizer=tokenizer,
            windows=windows,
            window_tokens=window_tokens,
            device=choose_device(device),
            generates=generates,
        )

    @staticmethod
    def for_evaluation(
        evaluate: TextSource | None,
        tokenizer: TextSource | None,
        window_tokens: int,
        device: str | torch.device,
    ) -> CalibrationOptions:
        """Checks the options of a command that has `--evaluate`, but no `--calibrate`."""
        return CalibrationOptions.parse(None, evaluate, tokenizer, 1, window_tokens, device)

    @property
    def calibrates(self) -> bool:
        """Whether there is text to fit the result to, given or generated."""
        return bool(self.calibrate) or self.generates

    @property
    def paths(self) -> list[Path]:
        """All the text files, which are none for a job that runs no text."""
        return [*self.calibrate, *filter(None, [self.evaluate])]


def _text_file(source: TextSource) -> Path:
    path = local_path(os.fspath(source)) if isinstance(source, str | os.PathLike) else None
    if path:
        refuse_broken_link(path)
    if not path or not os.path.isfile(path):
        raise InputError(f"{str(source)[:200]} is not a file; name each file of text")
    return path
