"""Divides the calibration text into what a result is fitted to, and what it is checked on."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.calibration import texts
from lorafold.calibration.session import CalibrationSource, TextSession
from lorafold.deferred import torch
from lorafold.quantisation.rounding import seeded
from lorafold.storage.files import LocalFile

STEP_TOKENS = 512  # in one batch, unless a single window is longer
_HELD_BACK_WINDOWS = 4  # besides those of --windows
_PARTS = 4  # of a short file, one part in this many is held back


@dataclass(frozen=True, kw_only=True)
class DividedText:
    """Batches of tokens, each (windows, positions)."""

    fitted: list[torch.Tensor]  # in a random order, so that any first few stand for all
    held_back: list[torch.Tensor]
    sources: tuple[CalibrationSource, ...]  # with the tokens that each gave to `fitted`

    @staticmethod
    def of(session: TextSession, length: int) -> DividedText:
        """Reads windows of that length. Every file gets its share of both kinds."""
        options, generator = session.options, seeded(0, "calibration")
        each, spare = divmod(options.windows, len(options.calibrate))
        held = max(1, _HELD_BACK_WINDOWS // len(options.calibrate))
        fitted, held_back, sources = [], [], []
        for index, path in enumerate(options.calibrate):
            wanted = each + (index < spare)
            windows = texts.windows_of(
                LocalFile(path), session.tokenizer, wanted + held, length, spread=True, least=_PARTS
            )
            windows = windows[torch.randperm(len(windows), generator=generator)]
            cut = max(1, len(windows) - wanted, min(held, len(windows) // _PARTS))
            size = max(1, STEP_TOKENS // windows.shape[1])
            held_back += windows[:cut].split(size)
            fitted += windows[cut:].split(size)
            sources.append(CalibrationSource(str(path), windows[cut:].numel()))
        fitted = [fitted[i] for i in torch.randperm(len(fitted), generator=generator)]
        return DividedText(fitted=fitted, held_back=held_back, sources=tuple(sources))
