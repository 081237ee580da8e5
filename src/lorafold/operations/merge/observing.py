"""Runs the calibration text through a model, and gathers the inputs of its matrices by block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from lorafold.calibration.causal.network import CausalNetwork
from lorafold.calibration.causal.uses import StoredMatrix
from lorafold.deferred import torch
from lorafold.quantisation.fitting.inputs import LayerInputs

_HELD_BACK_EVERY = 8  # one window in so many is held back
_TOKENS_PER_OPENING, _MOST_OPENINGS = 32, 512


@dataclass(frozen=True, eq=False)
class SeenInputs:
    """The inputs that some matrices share: those to fit on, and those to judge the fit by."""

    fitting: LayerInputs
    held_back: LayerInputs
    is_also_looked_up: bool = False  # the matrix is a head that is tied to the token table


@dataclass(frozen=True)
class SplitText:
    """The batches of tokens to fit on and those held back, each (windows, positions)."""

    fitting: list[torch.Tensor]
    held_back: list[torch.Tensor]

    @staticmethod
    def of(batches: Sequence[torch.Tensor]) -> SplitText:
        """Holds back windows from all over the text, or the end of a text of one window."""
        sizes = [len(batch) for batch in batches]
        if sum(sizes) == 1:
            cut = batches[0].shape[1] * 3 // 4
            return SplitText([batches[0][:, :cut]], [batches[0][:, cut:]])
        marks = (torch.arange(sum(sizes)).flip(0) % _HELD_BACK_EVERY == 0).split(sizes)
        pairs = list(zip(batches, marks, strict=True))
        fitting = [batch[~is_held] for batch, is_held in pairs if not is_held.all()]
        held_back = [batch[is_held] for batch, is_held in pairs if is_held.any()]
        return SplitText([*fitting, _openings(fitting)], held_back)


def _openings(batches: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns windows of two tokens from all over a text, which begin as its own windows do.

    A model makes the first token an attention sink, whose huge activations must come out right
    whichever token it is. A few long windows show too little of that.
    """
    pairs = torch.cat([batch.unfold(1, 2, 1).flatten(0, 1) for batch in batches])
    openings = pairs[:: max(_TOKENS_PER_OPENING, len(pairs) // _MOST_OPENINGS)].clone()
    if len(firsts := torch.cat([batch[:, 0] for batch in batches]).unique()) == 1:
        openings[:, 0] = firsts
    return openings


def inputs_by_block(
    network: CausalNetwork, text: SplitText, keys: Collection[str]
) -> Generator[dict[StoredMatrix, SeenInputs], None, None]:
    """Yields the inputs of the matrices in those weights, for each block and last for the head.

    Each mapping is emptied when the next is taken. The network can serve for nothing afterwards.
    """
    gatherer, left = _Gatherer(network, text, keys), set(keys)
    with network.started([*text.fitting, *text.held_back]) as batches:
        for number in network.each_block("Calibrating"):
            yield from gatherer.taken()  # of the block that the text has just passed
            if not left:
                return
            left -= network.keys_in(number)
        yield from gatherer.taken()
        tables = (name for name in network.parts.tables if name != network.parts.head)
        looked_up = {key for name in tables for key in network.model.keys_of(name)}
        for matrix, order in network.model.matrices_of(network.parts.head, None, False).items():
            for index, batch in enumerate(batches if order is None else ()):
                gatherer.see(index, matrix, batch.stream.flatten(0, -2), matrix.key in looked_up)
        yield from gatherer.taken()


class _Gatherer:
    """A watcher of the one pass that each batch makes through a block."""

    def __init__(self, network: CausalNetwork, text: SplitText, keys: Collection[str]) -> None:
        self._network, self._text, self._keys = network, text, keys
        self._seen: dict[StoredMatrix, SeenInputs] = {}
        self._followers: set[StoredMatrix] = set()  # those that share an earlier matrix's inputs
        self._last: tuple[torch.Tensor, SeenInputs] | None = None
        self._calls, self._watch = Counter[object](), ExitStack()
        # A pass runs on a thread of its own, so the watch must begin and end on that thread.
        for block in network.parts.blocks:
            block.register_forward_pre_hook(self._begin)
            block.register_forward_hook(lambda *_: self._watch.close(), always_call=True)

    def taken(self) -> Iterator[dict[StoredMatrix, SeenInputs]]:
        """Yields what has been seen, if anything, and then forgets it."""
        self._last = None
        if self._seen:
            yield self._seen
        self._seen.clear()
        self._followers.clear()

    def see(
        self, batch: int, matrix: StoredMatrix, inputs: torch.Tensor, is_table: bool = False
    ) -> None:
        """Notes the inputs that a matrix meets in the batch of that number."""
        if matrix.key not in self._keys or matrix in self._followers or not len(inputs):
            return
        if matrix not in self._seen:
            if self._last and _is_same_view(self._last[0], inputs):
                self._seen[matrix] = self._last[1]
                self._followers.add(matrix)
                return
            width = inputs.shape[1]
            self._seen[matrix] = SeenInputs(LayerInputs(width), LayerInputs(width), is_table)
        seen = self._seen[matrix]
        (seen.fitting if batch < len(self._text.fitting) else seen.held_back).add(inputs)
        self._last = inputs, seen

    def _begin(self, block: object, _: object) -> None:
        """Starts to watch a block. The batches pass it one after another, in their order."""
        batch = self._calls[block] % (len(self._text.fitting) + len(self._text.held_back))
        self._calls[block] += 1
        self._watch.enter_context(self._network.watching(partial(self.see, batch)))


def _is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    places = [(own.data_ptr(), own.shape, own.stride()) for own in (first, second)]
    return places[0] == places[1]
