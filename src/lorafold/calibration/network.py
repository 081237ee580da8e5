"""Runs a model through transformers' own modules, with only one block's weights in memory."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lorafold.architectures.core.widths import CalibrationModules
from lorafold.deferred import torch, transformers
from lorafold.errors import InputError, MismatchError
from lorafold.linalg.precision import all_finite
from lorafold.models.loading.skeleton import parameters_on_meta
from lorafold.storage.tensors import LazyTensor, row_tiles

_HEAD = "lm_head.weight"
_TILE_ROWS = 2048  # whatever the width, so that the logits of two models come in like tiles


class _PastTheBlocksError(Exception):
    """Ends a forward pass once the last block has been reached."""


@dataclass
class Batch:
    """Some windows of text of one length, on their way through the blocks."""

    tokens: torch.Tensor  # (windows, positions)
    stream: torch.Tensor  # (windows, positions, hidden), after the last block that was run
    # For each block, the arguments that it takes beside the stream, such as masks and positions.
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]]


class Network:
    """A transformers model in float32, whose blocks get their weights only while they are run.

    `tensors` are named as in transformers' model without a head, and `table` is the token embedding
    among them. `advance` is told the progress. A caller calls `start`, and then `run` for each
    block that `each_block` yields.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        tensors: Mapping[str, LazyTensor],
        language: CalibrationModules,
        device: str,
        advance: Callable[[str, int, int], None],
    ) -> None:
        self.tensors, self.language, self.device = tensors, language, device
        self.advance = advance
        self.model = _without_weights(config).eval()
        self.embedding = self.stored(f"{language.embedding}.weight")
        self.blocks = list(self.model.get_submodule(language.blocks))
        self._logit_cap = getattr(self.model.config, "final_logit_softcapping", None)

    @property
    def head(self) -> LazyTensor | None:
        """The language head's weight, (vocabulary, hidden), if the model has one."""
        return self.tensors.get(_HEAD)

    def capped(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns the head's outputs as the model gives them, which in Gemma 2 is through tanh."""
        return self._logit_cap * (logits / self._logit_cap).tanh() if self._logit_cap else logits

    def stored(self, key: str) -> LazyTensor:
        """Returns the weight of that name, and refuses a model that lacks it."""
        if key not in self.tensors:
            raise MismatchError(
                f"the model lacks {key}, so it cannot be run; check that its config.json belongs "
                "to these weights"
            )
        return self.tensors[key]

    def take(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a tensor in float32 on the network's device."""
        return tensor.to(self.device, torch.float32)

    def tiles(self, table: LazyTensor) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields an embedding or a head in float32 tiles of rows, each after its first row's
        number.
        """
        for start, tile in row_tiles(table, elements=_TILE_ROWS * table.shape[1]):
            yield start, self.take(tile)

    def start(self, batches: list[torch.Tensor]) -> list[Batch]:
        """Returns batches of tokens, each (windows, positions), ready for the first block.

        It runs all that comes before the blocks, and records the masks and positions that the model
        hands to each block. Only the rows of the embedding that the tokens use are kept in memory.
        """
        used, indices = torch.cat([b.flatten() for b in batches]).unique(return_inverse=True)
        if used[-1] >= self.embedding.shape[0]:
            raise MismatchError(
                f"the tokenizer gives token {int(used[-1])}, but the model has only "
                f"{self.embedding.shape[0]} tokens; pass this model's tokenizer as --tokenizer"
            )
        vectors = torch.cat(
            [
                tile[used[(used >= start) & (used < start + len(tile))] - start]
                for start, tile in self.tiles(self.embedding)
            ]
        )
        # The embedding module is bypassed, and Gemma's also scales what it looks up.
        vectors *= float(
            getattr(self.model.get_submodule(self.language.embedding), "embed_scale", 1)
        )
        started: list[Batch] = []

        def record_call(
            block: Any, stream: torch.Tensor, *rest: Any, **options: Any
        ) -> torch.Tensor:
            started[-1].stream = stream
            started[-1].calls.append((rest, options))
            if block is self.blocks[-1]:
                raise _PastTheBlocksError
            return stream

        skipped = (f"{self.language.blocks}.", f"{self.language.embedding}.", "pooler.")
        self.load(self.model, "", skipped)
        for block in self.blocks:
            block.forward = partial(record_call, block)
        for tokens, own_indices in zip(
            batches, indices.split([b.numel() for b in batches]), strict=True
        ):
            started.append(Batch(tokens.to(self.device), vectors[own_indices.view_as(tokens)], []))
            with suppress(_PastTheBlocksError):
                self.model(inputs_embeds=started[-1].stream, use_cache=False)
        for block in self.blocks:
            del block.forward
        return started

    def each_block(self, stage: str) -> Iterator[tuple[int, Any]]:
        """Yields each block after its number, with its weights loaded until the next is taken.

        Progress is reported under the name `stage`.
        """
        size_bytes = 4 * sum(parameter.numel() for parameter in self.blocks[0].parameters())
        for number, block in enumerate(self.blocks):
            self.advance(stage, number * size_bytes, len(self.blocks) * size_bytes)
            self.load(block, f"{self.language.blocks}.{number}.")
            yield number, block
            block.to("meta")
            release_freed_memory()
        self.advance(stage, len(self.blocks) * size_bytes, len(self.blocks) * size_bytes)

    def run(self, number: int, batches: list[Batch]) -> None:
        """Runs the loaded block of that number, whose output becomes each batch's stream."""
        for batch in batches:
            rest, options = batch.calls[number]
            batch.stream = require_finite(
                self.blocks[number](batch.stream, *rest, **options), number
            )

    def final_norm(self) -> Any:
        """Returns the norm between the last block and the head. `start` loads its weights."""
        return self.model.get_submodule(self.language.final_norm)

    def load(self, module: Any, prefix: str, skipped: tuple[str, ...] = ()) -> None:
        """Loads a module's parameters, except those whose names start with one of `skipped`."""
        names = [name for name, _ in module.named_parameters() if not name.startswith(skipped)]
        values = {name: self.take(self.stored(prefix + name).load()) for name in names}
        module.load_state_dict(values, strict=False, assign=True)
        for part in module.modules():
            for name, buffer in part.named_buffers(recurse=False):
                if not buffer.is_meta:
                    setattr(part, name, buffer.to(self.device))


def require_finite(stream: torch.Tensor, block: int, label: str = "the model") -> torch.Tensor:
    """Returns the stream after a block, and refuses the model if it has NaN or infinite values."""
    if not all_finite(stream):
        raise InputError(
            f"{label} gives NaN or infinite values by block {block}, so its weights may be "
            "damaged; check that it runs in transformers, or download it again"
        )
    return stream


@contextmanager
def watching(
    modules: Mapping[str, Any], see: Callable[[str, torch.Tensor, torch.Tensor], None]
) -> Iterator[None]:
    """Calls `see(name, input, output)` whenever one of the modules is run in the `with` block."""

    def hook(name: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        see(name, inputs[0], output)

    handles = [module.register_forward_hook(partial(hook, n)) for n, module in modules.items()]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def release_freed_memory() -> None:
    """Returns freed memory to the system on Linux.

    glibc keeps the holes that a block's tensors leave, and the next block's do not fit them.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _without_weights(config: Mapping[str, Any]) -> Any:
    """Builds transformers' model for a config, with its parameters on the meta device."""
    fields = {key: value for key, value in config.items() if key != "auto_map"}
    try:
        with parameters_on_meta():
            return transformers.AutoModel.from_config(
                transformers.AutoConfig.for_model(**fields),
                dtype=torch.float32,
                attn_implementation=None,  # the model's default, whatever the config asks for
                trust_remote_code=False,
            )
    except Exception as error:  # the errors of transformers' validators share no base class
        cause = " ".join(str(error).split())
        raise InputError(
            f"transformers cannot build a model from the config: {cause}. Check the model's "
            "config.json, or upgrade transformers if the model is new"
        ) from error
