"""Refuses a `--max-size` that no ranks can meet, and says what takes the room."""

from __future__ import annotations

import json
import math
import re
from collections import Counter

from lorafold.errors import OutputError
from lorafold.resizing.plans import AdapterPlan
from lorafold.resizing.table_changes import is_table
from lorafold.wording import size_text, some

_RECIPE_BYTES = 32  # the header records the limit, and so grows with its digits


def require_within_size(smallest: AdapterPlan, limit_bytes: int, tables: str | None) -> None:
    """Raises `OutputError` if an adapter is above the limit even with every rank at 1.

    `tables` is the value of `--tables`, or None on a command that lacks that option.
    """
    if (least := smallest.size_bytes) <= limit_bytes:
        return
    adapter, whole = smallest.output_options.adapter, _whole_tensor_bytes(smallest)
    size, limit = size_text(least), size_text(limit_bytes)
    if size == limit:
        size, limit = f"{least:,} bytes", f"{limit_bytes:,}"
    at = " even at rank 1" if smallest.module_plans else ""
    sentences = [f"the result for {adapter.label} takes {size}{at}, above --max-size {limit}"]
    larger = f"aise --max-size to {_rounded_up(least + _RECIPE_BYTES)}"
    notable = min(least - limit_bytes, least / 2)
    if whole and (whole.total() >= notable or not smallest.module_plans):
        names = some([f"{name} ({size_text(own)})" for name, own in whole.most_common()])
        sentences.append(f"No rank shrinks the tensors that it stores whole: {names}")
        sentences += _table_remedy(smallest, tables)
        sentences.append(f"You can leave them out with {_skip(smallest)}, or r{larger}")
    elif (notes := len(json.dumps(smallest.metadata(None)))) >= least / 2:
        sentences.append(f"The notes in its header take {size_text(notes)}")
        sentences.append(f"R{larger}, or first remove them with `lorafold metadata --remove`")
    else:
        sentences.append(f"R{larger}, or leave modules out with --skip")
    raise OutputError(". ".join(sentences))


def _whole_tensor_bytes(plan: AdapterPlan) -> Counter[str]:
    """Returns the output's bytes that belong to no low-rank module, by the name of their weight."""
    adapter, low_rank = plan.output_options.adapter, {s.module for s in plan.module_plans}
    names = {own.tensor.name: own.parameter for own in adapter.replacements}
    names |= {key: key for key in adapter.bundled}
    for module in (module for module in adapter.modules if module not in low_rank):
        names |= {tensor.name: module.name for tensor in module.tensors.values()}
    sizes = Counter[str]()
    for key in (key for key in names if key in plan.specs):
        sizes[names[key]] += plan.specs[key].size_bytes
    return sizes


def _table_remedy(plan: AdapterPlan, tables: str | None) -> list[str]:
    """Returns a sentence on `--tables reduce`, if the result has tables that it is for."""
    adapter = plan.output_options.adapter
    if adapter.dialect != "peft" or not any(map(is_table, adapter.replacements)):
        return []
    if tables == "reduce":
        return ["--tables reduce had to keep some whole, as it does where tokens were added"]
    effect = "stores a saved embedding or head as a low-rank change from the base"
    if tables:
        return [f"--tables reduce {effect}"]
    return [f"`lorafold resize --tables reduce`, run on a result made with --rank, {effect}"]


def _skip(plan: AdapterPlan) -> str:
    """Returns the option that leaves whole tensors out, with a pattern for any saved tables."""
    saved = filter(is_table, plan.output_options.adapter.replacements)
    layers = dict.fromkeys(own.parameter.removesuffix(".weight").split(".")[-1] for own in saved)
    return f"--skip '{'|'.join(map(re.escape, layers))}'" if layers else "--skip"


def _rounded_up(size_bytes: int) -> str:
    """Returns a size as `--max-size` takes it, rounded up to a tenth of its unit."""
    step = max(1, 1000 ** int(math.log10(size_bytes) // 3) // 10)
    return size_text(math.ceil(size_bytes / step) * step).replace(" ", "")
