"""Declares and shows what `resize` and `convert` share: a baked-in strength, and saved tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lorafold.cli import options as o
from lorafold.cli.terminal import percent
from lorafold.wording import size_text

if TYPE_CHECKING:
    from lorafold.operations.tables import SavedTable

ADAPTER = o.argument("ADAPTER", f"{o.SOURCE} ADAPTER:0.7 bakes that strength in.")
TABLES = o.option(
    "--tables",
    "MODE",
    "Saved embeddings and heads: auto (default) drops those that equal the base's, reduce also "
    "makes low-rank updates of the others, and keep leaves them all.",
    words="auto keep reduce",
)
_MOST_TABLES = 6


def strength_text(strength: float) -> str:
    """Returns the fact about an adapter's own strength, or "" if it has none."""
    return "" if strength == 1 else f"{strength:g}, baked in"


def table_facts(tables: Sequence[SavedTable]) -> Iterator[str]:
    """Yields what became of each saved tensor. Those that are kept show among the carried."""
    changed = sorted((t for t in tables if t.outcome != "kept"), key=lambda t: -t.size_before_bytes)
    for table in changed[:_MOST_TABLES]:
        size = size_text(table.size_before_bytes) if table.size_before_bytes else "tied"
        outcome = "dropped, as it equals the base's"
        if table.error is not None:
            outcome = f"rank {table.rank}, error {percent(table.error)}"
        yield f"{table.name.removesuffix('.weight')} ({size}): {outcome}"
    if len(changed) > _MOST_TABLES:
        yield f"and {len(changed) - _MOST_TABLES} more (--json has all)"
