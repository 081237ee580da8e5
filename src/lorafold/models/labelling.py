"""A model with the role of each of its tensors, checked to be whole."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from lorafold.architectures.core.axes import Part, assign_roles
from lorafold.architectures.core.width_lookup import architecture_of
from lorafold.architectures.core.widths import Architecture
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.models.model import Model
from lorafold.models.ties import find_tie
from lorafold.quantisation.schemes import quantisation
from lorafold.wording import some


@dataclass(frozen=True)
class Anatomy:
    model: Model
    architecture: Architecture
    parts: dict[str, Part]
    obsolete: list[str]

    @cached_property
    def tied(self) -> list[str]:
        """The names, stored or not, of a token table that is also the head."""
        config = self.model.config
        if not config.get("tie_word_embeddings", self.architecture.IS_TIED):
            return []
        is_bare = self.model.architecture == "GPT2Model"  # which is also loaded with a head
        tie = find_tie(self.model, "" if is_bare else self.model.architecture)
        names = tie.members(self.model) if tie else []
        return names if len(names) > 1 or (tie and not tie.splittable) else []


def anatomy_of(model: Model, config_label: str, purpose: str) -> Anatomy:
    architecture = architecture_of(model.config, config_label, purpose)
    if scheme := quantisation(model):
        raise UnsupportedError(
            f"{model.label} is quantised ({scheme}); {purpose} needs the 16-bit original"
        )
    anatomy = Anatomy(model, architecture, *assign_roles(architecture, model.weights, model.label))
    if missing := _missing(anatomy):
        raise MismatchError(
            f"{model.label} lacks {some(missing)}, which a loader would fill at random; is it only "
            "a part of the model?"
        )
    return anatomy


def _missing(anatomy: Anatomy) -> list[str]:
    """What one block has, every block needs."""
    architecture, keys = anatomy.architecture, {part.key for part in anatomy.parts.values()}
    inner = {
        re.sub(r"\d+", "{}", p.key, count=1) for p in anatomy.parts.values() if p.block is not None
    }
    wanted = [key.format(n) for key in sorted(inner) for n in range(architecture.layers)]
    wanted += architecture.REQUIRED
    if architecture.LANGUAGE and not anatomy.tied:
        wanted.append(f"{architecture.LANGUAGE.table}.weight")
        wanted += ["lm_head.weight"] * anatomy.model.architecture.endswith(
            ("CausalLM", "LMHeadModel")
        )
    return [key for key in wanted if key not in keys]
