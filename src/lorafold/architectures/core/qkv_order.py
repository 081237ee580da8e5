"""Tells matching where the rows of a fused QKV weight are interleaved head by head.

Shapes do not show this order, so it travels as a mark in the name of an adapter's parameter.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from lorafold.placement import IndexMap

_PARTS = 3
_MARK = re.compile(r"@qkv:(\d+):(-?\d+)(?=(\.\w+)?$)")
_SHARD = re.compile(r"-\d+-of-\d+\.")
_ENDINGS = (".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".pth", ".bin")
OPEN = -1


class QkvOrders(NamedTuple):
    """The order of a fused QKV weight's rows, in the adapter and in the base.

    Each is the number of rows in a head if Q, K and V are interleaved head by head, 0 if they are
    stacked, and `OPEN` if the order is not known.
    """

    adapter: int = 0
    base: int = 0


def marked(parameter: str, orders: QkvOrders) -> str:
    """Puts a mark in a parameter's name, in place of any that it has. Stacked rows need none."""
    module, dot, ending = unmarked(parameter)[0].rpartition(".")
    mark = f"@qkv:{orders.adapter}:{orders.base}" if any(orders) else ""
    return f"{module}{mark}{dot}{ending}" if dot else ending


def unmarked(parameter: str) -> tuple[str, QkvOrders]:
    """Splits a parameter into its plain name and what its mark says."""
    if "@" not in parameter or not (found := _MARK.search(parameter)):
        return parameter, QkvOrders()
    return _MARK.sub("", parameter), QkvOrders(int(found[1]), int(found[2]))


def is_single_file(name: str) -> bool:
    """Says whether a file is named like a whole model. All such published files are stacked."""
    return name.endswith(_ENDINGS) and not _SHARD.search(name)


def divides(rows: int, head_rows: int) -> bool:
    """Says whether a fused weight consists of whole heads. A stacked one always does."""
    return not head_rows or rows % (_PARTS * head_rows) == 0


def regrouped(
    run: IndexMap, orders: QkvOrders, source_rows: int, target_rows: int
) -> Iterator[IndexMap]:
    """Turns an index map between two stacked weights into the maps between them as stored."""
    step = max(orders)
    for offset in range(0, len(run.source), step):
        source = _stored_row(run.source[offset], source_rows, orders.adapter)
        yield IndexMap.of(step, source, _stored_row(run.target[offset], target_rows, orders.base))


def _stored_row(row: int, rows: int, head_rows: int) -> int:
    """Finds the first row of one head's Q, K or V, given its place in the stacked order."""
    if not head_rows:
        return row
    part, within = divmod(row, rows // _PARTS)
    return _PARTS * within + part * head_rows
