"""Lists the dialects that adapters can be written in."""

from __future__ import annotations

from dataclasses import replace

from lorafold.adapters.output_dialects import OutputDialect
from lorafold.dialects import gguf, mlx
from lorafold.dialects.peft.writing import PEFT
from lorafold.dialects.single_file.writing import COMFY, DIFFUSERS, KOHYA
from lorafold.errors import UsageError

OUTPUT_DIALECTS = {
    dialect.name: dialect for dialect in (PEFT, DIFFUSERS, KOHYA, COMFY, gguf.OUTPUT, mlx.OUTPUT)
}


def nearest_output_dialect(dialect: str) -> OutputDialect:
    """Returns the dialect in which to write an adapter of that dialect, when none is asked for."""
    near = (own for own in OUTPUT_DIALECTS.values() if dialect in (own.name, *own.nearest_for))
    return replace(next(near, PEFT), keeps_layout=True)


def output_dialect_named(name: str) -> OutputDialect:
    """Returns the dialect that `--to` names."""
    if name not in OUTPUT_DIALECTS:
        raise UsageError(f"--to is one of {', '.join(OUTPUT_DIALECTS)}, not {name!r}")
    return OUTPUT_DIALECTS[name]
