"""The dialects that can be written."""

from __future__ import annotations

from lorafold.adapters.output_dialects import OutputDialect
from lorafold.dialects import gguf, mlx
from lorafold.dialects.peft.writing import write_peft
from lorafold.dialects.single_file.writing import write_comfy, write_diffusers, write_kohya
from lorafold.errors import UsageError

_OUTPUT_DIALECTS = (
    OutputDialect("peft", write_peft, replaces=True),
    OutputDialect("diffusers", write_diffusers),
    OutputDialect(
        "kohya",
        write_kohya,
        lambda name_table: not name_table.kohya_keeps_diffusers_names,
        False,
        adds=True,
    ),
    OutputDialect("comfy", write_comfy, lambda _: True, adds=True),
    OutputDialect("gguf", gguf.write, needs_config=True),
    OutputDialect("mlx", mlx.write),
)
OUTPUT_DIALECTS = {target.name: target for target in _OUTPUT_DIALECTS}


def nearest_output_dialect(dialect: str) -> OutputDialect:
    kin = {"onetrainer": "kohya", "lycoris": "kohya", "xlabs": "comfy", "plain": "comfy"}
    return OUTPUT_DIALECTS.get(kin.get(dialect, dialect), OUTPUT_DIALECTS["peft"])._replace(
        keeps_layout=True
    )


def output_dialect_named(name: str) -> OutputDialect:
    if name not in OUTPUT_DIALECTS:
        raise UsageError(f"--to is one of {', '.join(OUTPUT_DIALECTS)}, not {name!r}")
    return OUTPUT_DIALECTS[name]
