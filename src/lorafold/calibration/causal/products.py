"""Intercepts the products in a forward pass, whichever module or function forms them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, cast

from lorafold.deferred import torch
from lorafold.errors import MismatchError
from lorafold.storage.tensors import LazyTensor, row_tiles

_TILE_ELEMENTS = 2**21
_MATMULS = frozenset({"matmul", "__matmul__", "mm", "bmm"})


class Product(NamedTuple):
    """The product of some inputs with a parameter, or with one expert in it."""

    parameter: str
    expert: int | None
    is_transposed: bool  # the parameter is (in, out)
    inputs: torch.Tensor  # (..., in)


def intercepting(handle: Callable[..., Any]) -> AbstractContextManager[object]:
    """Returns a context in which this thread calls `handle(function, args, kwargs)` for torch."""
    mode = _mode_class()()
    mode.handle = handle
    return cast("AbstractContextManager[object]", mode)


@cache  # only the cycle collector frees a class, so one for each call would hold its tensors long
def _mode_class() -> Any:
    class Mode(torch.overrides.TorchFunctionMode):
        """A context that hands every call of torch to `handle`."""

        handle: Callable[..., Any]

        def __torch_function__(
            self, function: Any, types: object, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.handle(function, args, kwargs or {})

    return Mode


def products_in(
    function: Any, args: tuple[Any, ...], parameters: Mapping[int, tuple[str, torch.Tensor]]
) -> Iterator[Product]:
    """Yields the products with parameters that a call forms. Those are listed by their address."""
    match getattr(function, "__name__", ""), args:
        case "linear", (inputs, weight, *_):
            axis = -1
        case "addmm", (_, inputs, weight):
            axis = -2
        case name, (inputs, weight) if name in _MATMULS:
            axis = -2
        case _:
            return
    if weight.ndim < 2 or not (known := parameters.get(weight.untyped_storage().data_ptr())):
        return
    name, parameter = known
    is_transposed = weight.stride(axis) != 1
    if parameter.ndim not in (2, 3) or weight.shape[axis] != parameter.shape[-1 - is_transposed]:
        return
    if parameter.ndim == weight.ndim == 2:
        yield Product(name, None, is_transposed, inputs)
    elif weight.ndim == 2:
        offset = weight.storage_offset() - parameter.storage_offset()
        yield Product(name, offset // parameter.stride(0), is_transposed, inputs)
    elif weight.ndim == inputs.ndim == parameter.ndim and len(inputs) == len(parameter):
        yield from (Product(name, e, is_transposed, own) for e, own in enumerate(inputs))


def require_row(token: int, rows: int) -> None:
    """Refuses a token that lies beyond the rows of a model's embedding."""
    if token >= rows:
        raise MismatchError(
            f"the tokenizer gives token {token}, but the model has only {rows} tokens; pass this "
            "model's tokenizer as --tokenizer"
        )


def looked_up(table: LazyTensor, tokens: torch.Tensor) -> torch.Tensor:
    """Returns the rows of an embedding for some tokens, and holds no others in memory."""
    used, indices = tokens.cpu().unique(return_inverse=True)
    require_row(int(used[-1]), table.shape[0])
    rows = [
        tile[used[(used >= start) & (used < start + len(tile))] - start].float()
        for start, tile in row_tiles(table, elements=_TILE_ELEMENTS)
    ]
    return torch.cat(rows)[indices].to(tokens.device)


def projected(head: LazyTensor, states: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Returns states @ headᵀ + bias, with one tile of the head in memory at a time."""
    logits = states.new_empty(*states.shape[:-1], head.shape[0])
    for start, tile in row_tiles(head, elements=_TILE_ELEMENTS):
        logits[..., start : start + len(tile)] = states @ tile.to(states).T
    return logits if bias is None else logits.add_(bias)
