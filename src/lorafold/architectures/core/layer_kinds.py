"""Tells from its name what kind of layer a weight belongs to."""

from __future__ import annotations

import re

_TOKEN_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|shared|wte|word_embeddings?|embeddings?|tok_embeddings|embed_in"
    r"|tokens_embed|transformer\.w)\.weight$"
)


_TABLE = re.compile(
    r"(^|[._])(embed_(tokens|positions|in)|shared|wte|wpe|emb|relative_attention_bias"
    r"|(word|token|tok|position|token_type)_embeddings?)$"
)


# Parameters, and not layers.
_BARE = re.compile(r"(scale_shift_table\w*|(?<!adaln_)modulation|pos_embed|_pad_token)$")


def is_embedding(module: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and bool(_TABLE.search(module))


def is_token_embedding(parameter: str) -> bool:
    return bool(_TOKEN_EMBEDDING.search(parameter))


def may_be_embedding(module: str) -> bool:
    return "emb" in module.rpartition(".")[2]


def is_bare_parameter(module: str) -> bool:
    return bool(_BARE.search(module))
