"""Gathers the text that healing trains on: the user's, mixed with what the original writes.

A model that is trained on one kind of text forgets the others, unless its own writing is mixed in.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from lorafold.calibration import texts
from lorafold.calibration.generating import generate, openings
from lorafold.calibration.session import CalibrationSession
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.deferred import torch
from lorafold.quantisation.rounding import seeded
from lorafold.shrinking.healing.settings import WINDOWS_PER_STEP
from lorafold.storage.files import LocalFile

_GIVEN_SHARE = 3 / 4  # of the steps, if the user's text is long enough
_MOST_USES_OF_GIVEN = 2
_USES_OF_GENERATED = 2  # writing a window costs half as much as a step on it
_HELD_BACK_GIVEN, _HELD_BACK_GENERATED = 4, 2  # windows
# The given and the generated text that the cut gets beside `--windows`, as multiples of that.
_FOR_LEAST_SQUARES, _FOR_UNITS, _FOR_BLOCKS = (4, 1), (2, 2), (1, 1)
_MOST_CACHE_BYTES = 2**29  # of the keys and values of the windows that are written at once


@dataclass(frozen=True, kw_only=True)
class HealingText:
    """Batches of tokens, each (windows, positions)."""

    for_the_cut: list[torch.Tensor]  # joins the calibration text, since the refit needs more
    steps: list[torch.Tensor]  # one batch for each step
    held_back: list[torch.Tensor]  # is neither calibrated nor trained on
    generated_tokens: int


def gather_text(
    session: CalibrationSession, steps: int, *, writes: bool, holds_blocks: bool, trains_mlps: bool
) -> HealingText:
    """Reads the text for that many steps. A model that `writes` adds more, the less is given.

    If there is memory for the whole model, which `holds_blocks` says, the cut gets more text.
    More of that is generated for a cut that `trains_mlps`, which drops what its text does not use.
    """
    generator, calibrated = seeded(0, "healing"), session.options.windows
    if not writes:
        given, held_back = _given_batches(session, steps * WINDOWS_PER_STEP, generator)
        batches = list(islice(cycle(given), steps))
        return HealingText(for_the_cut=[], steps=batches, held_back=held_back, generated_tokens=0)

    on_given = math.ceil(steps * _GIVEN_SHARE)
    shares = (_FOR_UNITS if trains_mlps else _FOR_LEAST_SQUARES) if holds_blocks else _FOR_BLOCKS
    more_windows, more_written = (calibrated * share for share in shares)
    wanted = on_given * WINDOWS_PER_STEP + more_windows
    given, held_back = _given_batches(session, wanted, generator)
    on_given = min(on_given, _MOST_USES_OF_GIVEN * len(given))
    for_steps = math.ceil((steps - on_given) * WINDOWS_PER_STEP / _USES_OF_GENERATED)
    held = _HELD_BACK_GENERATED + _HELD_BACK_GIVEN * (not held_back)
    written = _generated(session, held + max(more_written, for_steps), generator, holds_blocks)
    own, theirs = cycle(_shuffled(written[:-held], generator).split(WINDOWS_PER_STEP)), cycle(given)
    more_given = given[::-1][: min(more_windows // WINDOWS_PER_STEP, len(given) // 2)]
    is_given = ((step + 1) * on_given // steps > step * on_given // steps for step in range(steps))
    return HealingText(
        for_the_cut=[*texts.batches([written[:more_written]]), *more_given],
        steps=[next(theirs if turn else own) for turn in is_given],
        held_back=[*held_back, *written[-held:].split(WINDOWS_PER_STEP)],
        generated_tokens=written.numel(),
    )


def _given_batches(
    session: CalibrationSession, windows: int, generator: torch.Generator
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns the batches to train on, with the files in turn, and those to hold back."""
    paths = session.options.calibrate
    calibrated = {tuple(row) for batch in session.windows for row in batch.tolist()}
    trained: list[Sequence[torch.Tensor]] = []
    held_back: list[torch.Tensor] = []
    for path in paths:
        wanted = (windows + session.options.windows) // len(paths) + 2 * _HELD_BACK_GIVEN
        found = texts.windows_of(
            LocalFile(path), session.tokenizer, wanted, session.window_tokens, spread=True
        )
        found = _shuffled(found.unique(dim=0), generator)
        unseen = [i for i, row in enumerate(found.tolist()) if tuple(row) not in calibrated]
        held = unseen[: min(math.ceil(_HELD_BACK_GIVEN / len(paths)), len(found) // 4)]
        held_back += found[held].split(WINDOWS_PER_STEP) if held else []
        trained.append(
            found[[i for i in range(len(found)) if i not in held]].split(WINDOWS_PER_STEP)
        )
    return list(_in_turn(trained)), held_back


def _in_turn(by_file: Sequence[Sequence[torch.Tensor]]) -> Iterator[torch.Tensor]:
    for index in range(max(map(len, by_file), default=0)):
        yield from (batches[index % len(batches)] for batches in by_file)


def _shuffled(windows: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return windows[torch.randperm(len(windows), generator=generator)]


def _generated(
    session: CalibrationSession, count: int, generator: torch.Generator, holds_blocks: bool
) -> torch.Tensor:
    network = WholeNetwork(session.network(), holds_blocks=holds_blocks)
    table, length = session.width_table, session.window_tokens
    cache_bytes = 8 * table.layers * table.widths.kv_heads * table.widths.head_dim * length
    rounds = math.ceil(count / max(1, _MOST_CACHE_BYTES // cache_bytes))
    starts, written = openings(session.tokenizer, count, generator), []
    for index in range(rounds):

        def advance(done: int, before: int = index * length) -> None:
            session.progress("Generating text", before + done, rounds * length)

        own = starts[index * count // rounds : (index + 1) * count // rounds]
        written.append(generate(network, own, length, generator, advance))
    return torch.cat(written)
