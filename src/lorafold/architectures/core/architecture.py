"""The record in which a family's file states everything that is known about the family."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from lorafold.architectures.core.blocks import Block
from lorafold.architectures.core.gguf_mappings import GgufMapping
from lorafold.architectures.core.name_tables import NameMapping, NameTable, Shapes
from lorafold.architectures.core.rules import Rename
from lorafold.architectures.core.widths import WidthTable


class LayerKind(Enum):
    """What a module's name can show about its layer. One name may show several of these."""

    TOKEN_EMBEDDING = auto()  # a language model's token vectors, to which its head may be tied
    EMBEDDING = auto()  # any `nn.Embedding`, which stores (in, out)
    PERHAPS_EMBEDDING = auto()  # named like one, as some linear layers are too
    ROW_PER_TOKEN = auto()  # it may grow with the vocabulary, unless it lies in a block
    PERHAPS_LANGUAGE_HEAD = auto()  # a language model's head, if it has the token embedding's shape
    TASK_HEAD = auto()  # a top-level module that an adapter may add to a model
    PERHAPS_CONV1D = auto()  # a linear layer that GPT-2 and its relatives store as (in, out)
    WIDENING_CONV1D = auto()  # one of those with more outputs than inputs, so its shape tells
    BARE_PARAMETER = auto()  # a parameter of its own, and not a layer with a `.weight`


@dataclass(frozen=True, kw_only=True)
class ModelType:
    """What transformers does with the models whose config has one `model_type`."""

    # The prefix that a class with a head gives to the model's body, which may be "". State it only
    # if transformers loads the tensors as they are stored, and their names show which are ordinary
    # layers, since lorafold then never imports transformers to ask. A test checks each such type.
    body_prefix: str | None = None
    head: str | None = None  # the module that predicts tokens, if it is not `lm_head`
    encoder_and_decoder_share_embedding: bool = False
    # A false `tie_word_embeddings` means "do not scale the decoder's output". Such models load
    # stored embeddings that differ as separate, whatever the flag says.
    tie_flag_means_scaling: bool = False
    uses_conv1d: bool = False  # its layers of the kind `PERHAPS_CONV1D` store (in, out)
    has_transposed_experts: bool = False  # they are stacked as (experts, in, out)
    refused_by_peft: tuple[str, ...] = ()  # layers, by their last name, that PEFT will not adapt


def model_types(names: str, facts: ModelType) -> dict[str, ModelType]:
    """Returns a table that gives the same facts to several model types, separated by spaces."""
    return dict.fromkeys(names.split(), facts)


class LbwList(NamedTuple):
    """The meaning of a list of block weights in the format of LoRA Block Weight (LBW)."""

    model: str  # the one that lists of this length are for
    blocks: list[Block] | None  # of the numbers after the first; None if it is for another model


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """Everything that is known about one model family. A family states only what it needs.

    Names do not always show the family, so `layer_kinds`, `renames`, `fusions` and `mlx_modules`
    are tried on every model. They must be specific enough to be wrong for none.
    """

    # A diffusion model's names in both layouts. Where they depend on the model's sizes, it is a
    # function of the shapes, and of whether those are a whole model's rather than an adapter's.
    name_table: NameTable | Callable[[Shapes, bool], NameTable] | None = None
    # Given the modules that the table knows, says whether any of their names is rare elsewhere.
    recognises: Callable[[Shapes], bool] = lambda shapes: False
    # Reads an LBW list from its length, the blocks at hand, and for an adapter the models that it
    # may be for (None for a whole model). Returns None unless the list is one of this family's.
    lbw_list: Callable[[int, Sequence[Block], Sequence[str] | None], LbwList | None] | None = None

    model_types: Mapping[str, ModelType] = field(default_factory=dict)  # by the config's name
    layer_kinds: Mapping[LayerKind, str] = field(default_factory=dict)  # regexes on module names
    renames: tuple[Rename, ...] = ()  # of modules in a block, between memory and disk
    fusions: Sequence[NameMapping] = ()  # weights that are fused in one of those two places
    gguf: tuple[GgufMapping, ...] = ()  # llama.cpp's names, for each of its architectures
    mlx_modules: str | None = None  # a regex for whole names that are the same in mlx-lm
    # The roles of the axes, for shrink: one table, or several for different model types.
    widths: type[WidthTable] | tuple[type[WidthTable], ...] = ()

    def name_table_for(self, shapes: Shapes, is_whole: bool) -> NameTable | None:
        """Returns the family's name table, with any details that these shapes settle."""
        table = self.name_table
        return table(shapes, is_whole) if callable(table) else table
