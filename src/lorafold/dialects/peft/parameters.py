"""Tells which parameter a PEFT module changes, which its keys show only for ordinary layers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from lorafold.adapters.adapter import Orientation
from lorafold.architectures.generic import EXPERT_STACKS
from lorafold.dialects.peft.config import PeftConfig
from lorafold.errors import InputError, UnsupportedError
from lorafold.methods.updates import Update
from lorafold.wording import some

_INNER = ".base_layer"


@dataclass(frozen=True)
class PeftTarget:
    """The parameter that a module of a PEFT adapter changes, and how PEFT applies it there."""

    name: str  # that rank and alpha patterns are matched against
    parameter: str
    orientation: Orientation
    _: KW_ONLY
    experts: int = 0
    boost: int = 1  # by which PEFT multiplies the update as it loads the file


def target_of(
    stem: str, update: Update, stems: Mapping[str, object], config: PeftConfig
) -> PeftTarget:
    """Returns the target of the module called `stem`. `stems` are all the adapter's modules."""
    name = stem.replace(_INNER, "")
    has_bare = config.fields.get("target_parameters") is not None
    if has_bare and (parameters := _bare_parameters(name, config)):
        return _bare_target(stem, parameters, update, stems, config)
    if name.endswith(".experts"):
        remedy = "" if config.fields else "; pass the adapter's config as --config"
        raise InputError(
            f"{config.label}: target_parameters does not say what {stem} changes{remedy}"
        )
    # nn.MultiheadAttention holds a packed input projection, and wraps its output projection.
    if f"{stem}{_INNER}.out_proj" in stems:
        return PeftTarget(name, f"{name}.in_proj_weight", Orientation.PLAIN)
    if stem.endswith(f"{_INNER}.out_proj"):
        boost = 2 if config.version < (0, 22, 0) else 1  # those releases applied it twice
        return PeftTarget(
            name.removesuffix(".out_proj"),
            f"{name}.weight",
            Orientation.PLAIN,
            experts=0,
            boost=boost,
        )
    flagged = config.get("fan_in_fan_out", bool, False)
    return PeftTarget(
        name, f"{name}.weight", Orientation.DOUBTFUL if flagged else Orientation.BY_LAYER
    )


def _bare_parameters(name: str, config: PeftConfig) -> set[str]:
    """Returns those of a module's parameters that `target_parameters` lists."""
    entries = (entry.rpartition(".") for entry in config.names("target_parameters"))
    return {
        parameter
        for module, _, parameter in entries
        if f".{name}".endswith(f".{module or 'experts'}")
    }


def _bare_target(
    stem: str,
    parameters: set[str],
    update: Update,
    stems: Mapping[str, object],
    config: PeftConfig,
) -> PeftTarget:
    module = stem.replace(_INNER, "")
    if len(parameters) > 1 and not parameters.issubset(EXPERT_STACKS):
        raise UnsupportedError(
            f"{config.label}: the keys of {module} do not tell apart {some(sorted(parameters))}; "
            "merge it in PEFT, with merge_and_unload()"
        )
    # Wrappers nest in the order in which the model defines its parameters, the first innermost.
    outermost_first = [p for p in reversed(EXPERT_STACKS) if p in parameters] or list(parameters)
    depth = stem.count(_INNER)
    if depth >= len(parameters) or module + _INNER * (len(parameters) - 1) not in stems:
        raise InputError(
            f"{config.label}: target_parameters does not fit the factors of {module}; use the "
            "config that was saved with these weights"
        )
    name = f"{module}.{outermost_first[depth]}"

    rank = config.rank_of(name)
    if rank <= 0 or not update.rank or update.rank % rank:
        raise InputError(
            f"{config.label} gives {name} rank {rank}, which its factors do not have; use the "
            "config that was saved with these weights"
        )
    if update.rank == rank and not module.endswith("experts"):
        return PeftTarget(name, name, Orientation.PLAIN)
    if config.version < (0, 19, 0):  # axis 1 of the stack was always taken for the input
        orientation = Orientation.TRANSPOSED
    else:
        orientation = Orientation.REVERSED if config.version == (0, 19, 0) else Orientation.BY_LAYER
    return PeftTarget(name, name, orientation, experts=update.rank // rank)
