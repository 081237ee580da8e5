"""Tells from its name what kind of layer a module is, by the patterns that the families state."""

from __future__ import annotations

import re
from functools import cache

from lorafold.architectures import registry
from lorafold.architectures.core.architecture import Architecture, LayerKind

# A name that shows the kind on the right also shows the one on the left.
_IMPLIED_BY = {
    LayerKind.EMBEDDING: (LayerKind.TOKEN_EMBEDDING,),
    LayerKind.PERHAPS_EMBEDDING: (LayerKind.TOKEN_EMBEDDING, LayerKind.EMBEDDING),
    LayerKind.ROW_PER_TOKEN: (LayerKind.TOKEN_EMBEDDING,),
    LayerKind.PERHAPS_CONV1D: (LayerKind.WIDENING_CONV1D,),
}


def is_kind(module: str, kind: LayerKind) -> bool:
    """Says whether a module's name, without `.weight` or `.bias`, shows this kind of layer."""
    return bool(_pattern(registry.ARCHITECTURES, kind).search(module))


def is_embedding(module: str, shape: tuple[int, ...]) -> bool:
    """Says whether a module is surely an embedding, of tokens or of anything else."""
    return len(shape) == 2 and is_kind(module, LayerKind.EMBEDDING)


def is_token_embedding(parameter: str) -> bool:
    """Says whether a parameter, named with its `.weight`, holds a language model's token vectors.

    It is false for a token embedding to which no head is ever tied, such as CLIP's or RWKV's.
    """
    module, _, ending = parameter.rpartition(".")
    return ending == "weight" and is_kind(module, LayerKind.TOKEN_EMBEDDING)


def may_be_embedding(module: str) -> bool:
    """Says whether a module is an embedding, or has a name that one could have."""
    return is_kind(module, LayerKind.PERHAPS_EMBEDDING)


def is_bare_parameter(module: str) -> bool:
    """Says whether a name is that of a parameter itself, and not of a layer with a `.weight`."""
    return is_kind(module, LayerKind.BARE_PARAMETER)


@cache
def _pattern(architectures: tuple[Architecture, ...], kind: LayerKind) -> re.Pattern[str]:
    """Joins what all families say about a kind, and about the kinds that imply it."""
    kinds = (kind, *_IMPLIED_BY.get(kind, ()))
    stated = (a.layer_kinds[k] for a in architectures for k in kinds if k in a.layer_kinds)
    return re.compile("|".join(f"(?:{regex})" for regex in stated))
