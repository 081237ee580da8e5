"""Declares and shows what `resize` and `convert` share: a baked-in strength, and saved tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lorafold.cli import options as o
from lorafold.cli.terminal import percent
from lorafold.wording import size_text

if TYPE_CHECKING:
    from lorafold.operations.tables import SavedTable

ADAPTER = o.argument(
    "ADAPTER", f"The adapter: {o.SOURCE}. ADAPTER:0.7 bakes a strength of 0.7 into the result."
)
TABLES = o.option(
    "--tables",
    "MODE",
    "What to do with embeddings and output heads that the adapter saved whole: auto drops those "
    "that equal the base's, reduce also turns the others into LoRA, and keep leaves them all. "
    "Default: auto.",
    words="auto keep reduce",
)
_MOST_TABLES = 6


def strength_facts(adapter: str, options: Mapping[str, Any]) -> Iterator[str]:
    """Yields each strength and alpha that the command line bakes into the result."""
    from lorafold.operations.named_adapters import parse_adapter  # spares start-up time

    own = adapter.removeprefix(str(parse_adapter(adapter).source)).removeprefix(":")
    yield from [f"{own}, baked in"] if own and own != "1" else []
    for name in ("strength", "alpha", "block_weights"):
        if (value := options.get(name)) is not None and (name, str(value)) != ("strength", "1"):
            yield f"--{name.replace('_', '-')} {value}, baked in"


def table_facts(tables: Sequence[SavedTable]) -> Iterator[str]:
    """Yields what became of each saved tensor. Those that are kept are listed elsewhere."""
    changed = sorted((t for t in tables if t.outcome != "kept"), key=lambda t: -t.size_before_bytes)
    for table in changed[:_MOST_TABLES]:
        size = (
            size_text(table.size_before_bytes)
            if table.size_before_bytes
            else "tied to the embedding"
        )
        outcome = "dropped, as it equals the base's"
        if table.error is not None:
            outcome = f"now a LoRA of rank {table.rank}, with an error of {percent(table.error)}"
        yield f"{table.name.removesuffix('.weight')} ({size}): {outcome}"
    if len(changed) > _MOST_TABLES:
        yield f"and {len(changed) - _MOST_TABLES} more (--json has all)"
