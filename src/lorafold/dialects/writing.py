"""The dialects that can be written."""

from __future__ import annotations

from lorafold.adapters.output_dialects import Target
from lorafold.dialects import gguf, mlx
from lorafold.dialects.peft.writing import write_peft
from lorafold.dialects.single_file.writing import write_comfy, write_diffusers, write_kohya
from lorafold.errors import UsageError

_TARGETS = (
    Target("peft", write_peft, replaces=True),
    Target("diffusers", write_diffusers),
    Target(
        "kohya",
        write_kohya,
        lambda naming: not naming.kohya_keeps_diffusers_names,
        False,
        adds=True,
    ),
    Target("comfy", write_comfy, lambda _: True, adds=True),
    Target("gguf", gguf.write, needs_config=True),
    Target("mlx", mlx.write),
)
TARGETS = {target.name: target for target in _TARGETS}


def nearest_target(dialect: str) -> Target:
    kin = {"onetrainer": "kohya", "lycoris": "kohya", "xlabs": "comfy", "plain": "comfy"}
    return TARGETS.get(kin.get(dialect, dialect), TARGETS["peft"])._replace(keeps_layout=True)


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise UsageError(f"--to is one of {', '.join(TARGETS)}, not {name!r}")
    return TARGETS[name]
