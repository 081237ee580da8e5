"""Gives each tensor of a model its roles in the width table, and checks that the model is whole."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from lorafold.architectures.core.axes import LabelledTensor, assign_roles
from lorafold.architectures.core.width_lookup import width_table_of
from lorafold.architectures.core.widths import WidthTable
from lorafold.errors import MismatchError, UnsupportedError
from lorafold.models.model import Model
from lorafold.models.ties import find_tie
from lorafold.quantisation.schemes import quantisation
from lorafold.wording import some


@dataclass(frozen=True)
class LabelledModel:
    """A whole model with its width table, its labelled tensors and its obsolete buffers' names."""

    model: Model
    width_table: WidthTable
    parts: dict[str, LabelledTensor]
    obsolete: list[str]

    @cached_property
    def tied(self) -> list[str]:
        """The names, stored or not, of a token embedding that is also the head.

        It may read values.
        """
        config = self.model.config
        if not config.get("tie_word_embeddings", self.width_table.IS_TIED):
            return []
        gets_head = self.model.architecture in self.width_table.ALSO_LOADED_WITH_HEAD
        tie = find_tie(self.model, "" if gets_head else self.model.architecture)
        names = tie.members(self.model) if tie else []
        return names if len(names) > 1 or (tie and not tie.splittable) else []


def label_model(model: Model, config_label: str, purpose: str) -> LabelledModel:
    """Labels every tensor of a model, and refuses one that is quantised or incomplete.

    In messages, `config_label` names the config, and `purpose` what the labels are needed for.
    """
    width_table = width_table_of(model.config, config_label, purpose)
    if scheme := quantisation(model):
        raise UnsupportedError(
            f"{model.label} is quantised ({scheme}); {purpose} needs the 16-bit original"
        )
    labelled = LabelledModel(
        model, width_table, *assign_roles(width_table, model.weights, model.label)
    )
    if missing := _missing(labelled):
        raise MismatchError(
            f"{model.label} lacks {some(missing)}, which a loader would fill at random; is it only "
            "a part of the model?"
        )
    return labelled


def _missing(labelled: LabelledModel) -> list[str]:
    """Lists the tensors that the model needs and lacks. What one block has, every block needs."""
    width_table, keys = labelled.width_table, {part.key for part in labelled.parts.values()}
    inner = {
        re.sub(r"\d+", "{}", p.key, count=1) for p in labelled.parts.values() if p.block is not None
    }
    wanted = [key.format(n) for key in sorted(inner) for n in range(width_table.layers)]
    wanted += width_table.REQUIRED
    if width_table.CALIBRATION and not labelled.tied:
        wanted.append(f"{width_table.CALIBRATION.embedding}.weight")
        wanted += ["lm_head.weight"] * labelled.model.architecture.endswith(
            ("CausalLM", "LMHeadModel")
        )
    return [key for key in wanted if key not in keys]
