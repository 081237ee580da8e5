"""Has a model write text of many kinds, which stands in for all that it was trained on."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lorafold.calibration.texts import special_tokens
from lorafold.calibration.whole_network import WholeNetwork
from lorafold.deferred import torch, transformers

# Each window begins with one of these. Left to itself a model writes mostly English prose, which
# the user's own text usually covers, so most of them lead elsewhere. None stands for any token.
_OPENINGS = (
    "import os\n",
    None,
    'def __init__(self):\n    """',
    "Problem. Let $",
    "#include <",
    "class Base:\n    ",
    "Question:",
    "function ",
    "# Copyright",
    None,
    "from typing import",
    "",
    "package ",
    "## Usage\n\n```",
    "    return self.",
    "Es ",
)
_CHAT_OPENING = [{"role": "user", "content": "\0"}]


def openings(tokenizer: Any, count: int, generator: torch.Generator) -> list[list[int]]:
    """Returns the first tokens of that many windows. A model that can chat gets chats too."""
    texts: list[str | None] = list(_OPENINGS)
    if isinstance(tokenizer.chat_template, str):
        texts[5::5] = [_start_of_chat(tokenizer)] * len(texts[5::5])
    start = special_tokens(tokenizer)[0]
    between_texts = tokenizer.bos_token_id or tokenizer.eos_token_id or 0
    found = []
    for text in (texts[index % len(texts)] for index in range(count)):
        if text is None:
            own = torch.randint(len(tokenizer), (1,), generator=generator).tolist()
        else:
            own = tokenizer(text, add_special_tokens=False)["input_ids"]
        found.append((own if own[: len(start)] == start else start + own) or [between_texts])
    return found


def _start_of_chat(tokenizer: Any) -> str:
    """Returns a chat up to where its user speaks, from which a model writes both sides."""
    try:
        text = tokenizer.apply_chat_template(_CHAT_OPENING, tokenize=False)
    except Exception:  # a template can raise any type of error
        return ""
    return str(text).partition("\0")[0]


def generate(
    network: WholeNetwork,
    starts: Sequence[list[int]],
    length: int,
    generator: torch.Generator,
    advance: Callable[[int], object],
) -> torch.Tensor:
    """Samples a window of `length` tokens from each start, at temperature 1: (windows, length).

    `advance` is told how many tokens each window has so far.
    """
    tokens = torch.full((len(starts), length), -1)
    for row, start in zip(tokens, starts, strict=True):
        given = start[: length // 2]
        row[: len(given)] = torch.tensor(given).clamp_max(len(network.embedding.weight) - 1)
    arguments = inspect.signature(network.model.forward).parameters
    keyword = "cache" if "cache" in arguments else "past_key_values"  # in older transformers
    cache = {keyword: transformers.DynamicCache(config=network.model.config)}
    for position in range(1, length):
        last = tokens[:, position - 1 : position].to(network.network.device)
        output = network.model(last, use_cache=True, **cache)
        drawn = draw(network.logits(output.last_hidden_state[:, 0]), generator)
        tokens[:, position] = tokens[:, position].where(tokens[:, position] >= 0, drawn)
        advance(position + 1)
    return tokens


def draw(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Samples a token from each row of logits, and returns them on the CPU."""
    # Looking a draw up in the running sums is several times faster than `multinomial`.
    sums = logits.softmax(1).cumsum_(1)
    draws = torch.rand(len(sums), 1, generator=generator, dtype=torch.float32).to(sums)
    return torch.searchsorted(sums, draws * sums[:, -1:]).clamp_max(sums.shape[1] - 1).cpu()[:, 0]
