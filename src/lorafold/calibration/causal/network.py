"""Runs text through a model of transformers, with only one block's weights in memory.

    network = CausalNetwork(CausalModel(model, weights), weights, "cpu", progress)
    with network.started(windows) as batches:
        for number in network.each_block("Calibrating"):
            with network.watching(see):
                outputs = [network.run(batch) for batch in batches]
            network.put(key, better_values)
        logits = network.logits(batches[0])

Two networks of one model go in step under `zip(a.each_block(s), b.each_block(s), strict=True)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import zip_longest
from typing import Any

from lorafold.calibration.causal.parameters import CausalModel
from lorafold.calibration.causal.pausing import PausableCall, pause
from lorafold.calibration.causal.products import (
    intercepting,
    looked_up,
    products_in,
    projected,
    require_row,
)
from lorafold.calibration.causal.structure import ModelParts
from lorafold.calibration.causal.uses import StoredMatrix
from lorafold.calibration.network import release_freed_memory, require_finite
from lorafold.calibration.tasks import TextTask
from lorafold.call_log import text_options
from lorafold.deferred import torch
from lorafold.errors import LorafoldError, UnsupportedError
from lorafold.storage.sources import in_memory
from lorafold.storage.tensors import LazyTensor

Watcher = Callable[[StoredMatrix, "torch.Tensor"], None]


@dataclass(frozen=True)
class _Waiting:
    """A forward pass that waits before a block, or before the head, with that call's arguments."""

    block: int | None
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class TextBatch:
    """Some windows of text of one length, on their way through the model."""

    tokens: torch.Tensor  # (windows, positions)
    forward: PausableCall
    waiting: _Waiting

    @property
    def stream(self) -> torch.Tensor:
        """The input of the block that comes next, or after the last block that of the head."""
        args, options = self.waiting.args, self.waiting.options
        stream: torch.Tensor = args[0] if args else options["hidden_states"]
        return stream


class CausalNetwork:
    """A text model in float32, whose blocks get their weights only while they are run.

    `weights` are decoded and under their stored keys, as for `CausalModel`. The token tables and
    the head are never in memory whole. `advance` is told the progress. `borrowed` has
    parameters, by their names in memory, that take the place of the model's own.
    """

    def __init__(
        self,
        model: CausalModel,
        weights: Mapping[str, LazyTensor],
        device: str,
        advance: Callable[[str, int, int], None],
        borrowed: Mapping[str, LazyTensor] | None = None,
    ) -> None:
        self.model, self.device, self._advance = model, device, advance
        self._weights = dict(weights)
        self.parameters = model.parameters(self._weights) | dict(borrowed or {})
        self.parts = ModelParts.of(model.skeleton.with_buffers(device), model.task, model.label)
        self.loaded: dict[str, torch.Tensor] = {}  # the parameters in memory, by their names there
        self._batches: list[TextBatch] = []
        self._matrices_of = cache(model.matrices_of)
        for name in self.parts.required:
            wanted, found = model.skeleton.parameters[name].shape, self.parameters.get(name)
            if not found or _squeezed(found.shape) != _squeezed(wanted):
                raise model.misfit(name)
        # Anything but a lookup or a product with a table would give NaN, and so be noticed.
        self.tables = {id(self._unload(name)): name for name in self.parts.tables}
        self.load(self.parts.outside)
        if factors := weights.get("rope_freqs.weight"):
            self.parts.slow_down_rope(factors.load().to(device))
        for number, block in enumerate(self.parts.blocks):
            block.register_forward_pre_hook(partial(_wait_before, number), with_kwargs=True)

    def keys_in(self, block: int) -> set[str]:
        """Returns the keys of the stored weights of a block."""
        return {key for name in self.parts.in_block[block] for key in self.model.keys_of(name)}

    def require_known(self, windows: Iterable[torch.Tensor]) -> None:
        """Refuses tokens that the model has no rows for, before any are run."""
        highest = max(int(tokens.max()) for tokens in windows)
        require_row(highest, max(self.parameters[name].shape[0] for name in self.parts.tables))

    @contextmanager
    def started(
        self, windows: Iterable[torch.Tensor], continuations: Iterable[torch.Tensor | None] = ()
    ) -> Iterator[list[TextBatch]]:
        """Yields batches of tokens, each (windows, positions), that wait before the first block.

        For a model with a decoder, `continuations` has the tokens that each batch's should predict.
        """
        with ExitStack() as stack:
            stack.callback(self._batches.clear)
            for window, continuation in zip_longest(windows, continuations):
                tokens = window.to(self.device)
                forward = PausableCall(partial(self._forward, tokens, continuation))
                stack.callback(forward.close)
                self._batches.append(TextBatch(tokens, forward, self._resume(forward)))
            yield list(self._batches)

    def each_block(self, stage: str) -> Iterator[int]:
        """Yields each block's number, with its weights loaded and the batches waiting before it.

        The batches then pass the block, with the weights as `put` has left them. Progress is
        reported under the name `stage`.
        """
        sizes = [
            4 * sum(math.prod(self.model.skeleton.parameters[name].shape) for name in names)
            for names in self.parts.in_block
        ]
        while (number := self._batches[0].waiting.block) is not None:
            self._advance(stage, sum(sizes[:number]), sum(sizes))
            self.load(self.parts.in_block[number])
            yield number
            for batch in self._batches:
                batch.waiting = self._resume(batch.forward)
                require_finite(batch.stream, number, self.model.label)
            self.release(self.parts.in_block[number])
            release_freed_memory()
        self._advance(stage, sum(sizes), sum(sizes))

    def run(self, batch: TextBatch) -> torch.Tensor:
        """Returns the loaded block's output for a batch, which stays before that block."""
        waiting = batch.waiting
        assert waiting.block is not None
        args = [own.clone() if own is batch.stream else own for own in waiting.args]
        with self.explained():
            output = self.parts.blocks[waiting.block](*args, **waiting.options)
        stream: torch.Tensor = output[0] if isinstance(output, tuple | list) else output
        return stream

    @contextmanager
    def watching(self, see: Watcher) -> Iterator[None]:
        """Calls `see(matrix, inputs)` whenever `run` multiplies inputs by a stored matrix.

        The inputs are (tokens, in), in the order of the matrix as it is stored. Matrices that meet
        the same inputs, as Q, K and V do, get views of one tensor. An expert sees only its tokens.
        A weight that is `put` inside the `with` block is no longer seen.
        """
        addresses = {t.untyped_storage().data_ptr(): (n, t) for n, t in self.loaded.items()}
        last: dict[StoredMatrix, torch.Tensor] = {}

        def handle(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
            for name, expert, is_transposed, inputs in products_in(function, args, addresses):
                found = self._matrices_of(name, expert, is_transposed)
                # The parts of a fused weight meet the same inputs, which count once.
                for matrix in [own for own in found if last.get(own) is not inputs]:
                    flat, order = inputs.reshape(-1, inputs.shape[-1]), found[matrix]
                    see(matrix, flat if order is None else flat[:, order])
                last.clear()
                last.update(dict.fromkeys(found, inputs))
            return function(*args, **options)

        with intercepting(handle):
            yield

    def put(self, key: str, values: LazyTensor | torch.Tensor) -> None:
        """Gives a stored weight other values, in its stored shape. The network keeps `values`."""
        self._weights[key] = values if isinstance(values, LazyTensor) else in_memory(key, values)
        self.load([name for name in self.loaded if key in self.model.keys_of(name)])

    def logits(self, batch: TextBatch) -> torch.Tensor:
        """Ends the pass of a batch that is past the blocks, and returns the model's output.

        That of a language model is (windows, positions, vocabulary). For embeddings it is the last
        states, and for questions the logits of the answer's start and end, (windows, 2, positions).
        """
        logits = self._resume(batch.forward)
        return require_finite(logits, len(self.parts.blocks) - 1, self.model.label)

    def _forward(self, tokens: torch.Tensor, continuation: torch.Tensor | None) -> torch.Tensor:
        root, task = self.parts.root, self.model.task
        options: dict[str, Any] = {"input_ids": tokens}
        if task is TextTask.CAUSAL or hasattr(root.config, "use_cache"):
            options["use_cache"] = False
        if continuation is not None:  # the model's own code makes the decoder's input of them
            options["labels"] = continuation.to(self.device)
        with torch.no_grad(), intercepting(self._read_tables):
            found = root(**options)
        if task is TextTask.QUESTION_ANSWERING:
            output = torch.stack([found.start_logits, found.end_logits], 1)
        else:
            output = found.last_hidden_state if task is TextTask.EMBEDDING else found.logits
        if not self.parts.head:
            pause(_Waiting(None, (output,)))
        return output

    def _read_tables(self, function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Computes a lookup in a token table, or the head's product, from the stored weight."""
        if len(args) > 1 and (name := self.tables.get(id(args[1]))):
            if function is torch.nn.functional.embedding:
                return looked_up(self.parameters[name], args[0])
            if function is torch.nn.functional.linear:
                pause(_Waiting(None, args[:1]))
                return projected(self.parameters[name], args[0], (*args, None)[2])
        return function(*args, **options)

    def _resume(self, forward: PausableCall) -> Any:
        with self.explained():
            return forward.resume()

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns a failure of the model's own code in a `with` block into a refusal."""
        try:
            yield
        except (LorafoldError, MemoryError, OSError):
            raise
        except Exception as error:  # the models' own code may raise anything
            cause = " ".join(str(error).split())[:200]
            raise UnsupportedError(
                f"transformers cannot run {self.model.label}: {cause}. To go on without running "
                f"it, leave out {text_options()}"
            ) from error

    def load(self, names: Iterable[str]) -> None:
        """Reads those parameters into the model."""
        for name in (name for name in names if name in self.parameters):
            values = self.parameters[name].load().to(self.device)
            shape = self.model.skeleton.parameters[name].shape
            self.loaded[name] = self.parts.assign(name, values.reshape(shape))

    def release(self, names: Iterable[str]) -> None:
        """Frees those parameters, as far as they are loaded."""
        for name in names:
            if self.loaded.pop(name, None) is not None:
                self._unload(name)

    def _unload(self, name: str) -> torch.Tensor:
        nothing = torch.full((), math.nan, dtype=torch.float32, device=self.device)
        return self.parts.assign(name, nothing.expand(self.model.skeleton.parameters[name].shape))


def _wait_before(number: int, _: object, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    pause(_Waiting(number, args, options))


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
