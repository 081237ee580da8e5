"""Reads the adapters of RWKV-LM-LoRA and RWKV-PEFT, whose trained norms come whole."""

from __future__ import annotations

import re
from dataclasses import replace

from lorafold.adapters.adapter import Adapter, Ranks, ScaleSettings
from lorafold.adapters.files import AdapterFiles
from lorafold.call_log import has_option
from lorafold.dialects.loralib.pairs import LoralibTrainer, stems
from lorafold.dialects.open_alpha import keep_alpha

_TRAINER = LoralibTrainer("rwkv", "32, or 16 by RWKV-PEFT's merge script")
_MODULE = re.compile(r"blocks\.\d+\.(att|ffn|ffnPre)\.(key|value|receptance|output|gate)")
_INITIAL = "init_pissa.pth"


def recognises(files: AdapterFiles) -> bool:
    """Says whether all modules have the names of RWKV's layers."""
    names = [name for name in stems(files) if name != "head"]
    return bool(names) and all(map(_MODULE.fullmatch, names))


def read(files: AdapterFiles) -> Adapter:
    """Reads the adapter. One that seems to be PiSSA is unusable until `--initial` is given."""
    adapter = _TRAINER.read(files)
    if files.initial:
        return replace(adapter, plan_resized=_as_plain_lora)
    if not (sign := files.checkpoint.beside(_INITIAL)):
        return adapter
    remedy = "pass" if has_option("--initial") else "first run `lorafold resize` on it with"
    doubt = (
        f"{_INITIAL} beside {files.label} suggests that it was trained with PiSSA. If so, {remedy} "
        f"--initial {sign.label}. If it is plain LoRA, as a resized one is, move the adapter away "
        "from that file"
    )
    return replace(adapter, unsupported_reason=doubt)


def _as_plain_lora(adapter: Adapter, ranks: Ranks, uniform: bool) -> ScaleSettings:
    return replace(keep_alpha(adapter, ranks, uniform), misleading_file=_INITIAL)
