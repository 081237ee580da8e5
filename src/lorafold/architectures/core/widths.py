"""Width tables, which tell `shrink` and calibration how a family's tensors depend on its sizes.

The defaults suit a transformer whose heads split its width evenly, so such a family needs only
class attributes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from lorafold import limits
from lorafold.errors import InputError


class IllegalSizeError(Exception):
    """An error that says which of a family's rules a requested size breaks."""


@dataclass(frozen=True)
class WidthRequest:
    """The sizes that the user asks `shrink` for. None leaves a size to the family's rules."""

    hidden: int | None = None
    mlp: int | None = None
    heads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Widths:
    """A transformer's hidden size, its MLP's inner size, and the number and size of its heads."""

    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int


class KeptIndices(NamedTuple):
    """The positions along an axis that stay, in rising order, out of `size`."""

    size: int
    positions: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """An attention or an MLP, which adds `norm_after(module(norm(stream)))` to the stream.

    The `readers` are the layers in `module` that take its input, and the `writer` is the one that
    gives its output. A norm that the family lacks is None.
    """

    norm: str | None
    module: str
    readers: Mapping[str, str]  # each with the role of its output, or the roles joined by "+"
    writer: str
    role: str  # of the writer's input
    norm_after: str | None = None
    # The norms in `module` that span all heads, each with the reader whose output it takes.
    norms_across_heads: Mapping[str, str] = field(default_factory=dict)


class CalibrationModules(NamedTuple):
    """The modules that calibration runs, as transformers names them."""

    embedding: str  # the token embedding
    blocks: str  # the list of blocks
    final_norm: str | None = None  # of a model that predicts the next token
    sublayers: tuple[Sublayer, ...] = ()  # of a model whose layers can be refitted

    @property
    def can_rotate_stream(self) -> bool:
        """Whether all gains lie between the stream and a layer, which can take them over."""
        return bool(self.final_norm and self.sublayers) and all(
            sublayer.norm and not sublayer.norm_after for sublayer in self.sublayers
        )


class WidthTable:
    """The roles of a family's axes and its rules for sizes, applied to one model's config.

    A family subclasses it. `widths` and `layers` are the model's present sizes.
    """

    MODEL_TYPES: ClassVar[tuple[str, ...]] = ()  # the configs that it is for
    WEIGHTS_NAME = "model.safetensors"  # the file that its library loads
    PREFIX = ""  # a regex for the prefix that the body's tensors have in a model with a head
    TENSORS: ClassVar[Mapping[str, str]]  # each tensor's axes, in the notation of `axes.py`
    OBSOLETE: ClassVar[tuple[str, ...]] = ()  # old buffers that today's loaders do not expect
    REQUIRED: ClassVar[tuple[str, ...]] = ()  # tensors outside the blocks that a model must have
    # The config's key for each field of `Widths` that it states.
    KEYS: ClassVar[Mapping[str, str]] = {
        "hidden": "hidden_size",
        "mlp": "intermediate_size",
        "heads": "num_attention_heads",
    }
    LAYERS = "num_hidden_layers"  # the config's key for the number of blocks
    EPSILON = ("layer_norm_eps", 1e-12)  # the config's key for the norms' epsilon, and its default
    GAIN_OFFSET = 0.0  # what a norm adds to its stored weight to get its gains
    NORMS_SUBTRACT_MEAN = False  # matters only for a stream that can be rotated
    BIAS_AXIS = 0  # the axis of a weight that its bias follows
    IS_TIED = True  # the default of `tie_word_embeddings`
    ALSO_LOADED_WITH_HEAD: ClassVar[tuple[str, ...]] = ()  # headless classes that get a tied head
    CALIBRATION: CalibrationModules | None = None  # for a model that text can be run through

    def __init__(self, config: Mapping[str, Any], label: str) -> None:
        self.config, self.label = config, label
        self.name = str(config.get("model_type"))
        self.tensors = dict(self.TENSORS)
        self.layers = self.count(self.LAYERS)
        self.widths = self.read_widths()
        channels = max(*astuple(self.widths), self.widths.heads * self.widths.head_dim)
        limits.require_within(limits.CHANNELS, channels, label, "channels")
        if not self.widths.head_dim or self.widths.heads % self.widths.kv_heads:
            raise InputError(f"{label}: its numbers of heads do not fit each other, or its width")
        key, default = self.EPSILON
        self.epsilon: float = config.get(key, default)
        if not isinstance(self.epsilon, int | float):
            raise InputError(f"{label}: {key} should be a number, not {self.epsilon!r}")

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Says whether a config describes a model of this family."""
        return config.get("model_type") in cls.MODEL_TYPES

    def count(self, key: str, default: int | None = None) -> int:
        """Returns a config entry, or its default, and refuses all but a positive whole number."""
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or value < 1:
            raise InputError(f"{self.label}: {key} should be a whole number, not {value!r}")
        return value

    def read_widths(self) -> Widths:
        """Reads the model's present sizes from its config."""
        hidden, heads = self.count(self.KEYS["hidden"]), self.count(self.KEYS["heads"])
        return Widths(
            hidden=hidden,
            mlp=self.count(self.KEYS["mlp"], 4 * hidden),
            heads=heads,
            kv_heads=heads,
            head_dim=hidden // heads,
        )

    def narrowed(self, request: WidthRequest) -> Widths:
        """Returns the sizes that a request leads to, or raises `IllegalSizeError`.

        Fewer heads alone drop whole heads. A hidden size alone keeps their number, if it can.
        """
        old = self.widths
        hidden = request.hidden or (request.heads or old.heads) * old.head_dim
        whole = hidden % old.heads and not hidden % old.head_dim
        heads = request.heads or (hidden // old.head_dim if whole else old.heads)
        if hidden % heads or hidden > heads * old.head_dim:
            raise IllegalSizeError(
                f"{heads} heads, of at most {old.head_dim} channels each, must share it equally"
            )
        mlp = request.mlp or old.mlp
        return replace(
            old, hidden=hidden, mlp=mlp, heads=heads, kv_heads=heads, head_dim=hidden // heads
        )

    def slices(self, new: Widths) -> dict[str, KeptIndices]:
        """Returns the indices that each role keeps when no calibration data chooses them."""
        old = self.widths
        heads = leading_of_each(old.heads, old.head_dim, new.heads, new.head_dim)
        return {
            "R": KeptIndices(old.hidden, range(new.hidden)),
            "M": KeptIndices(old.mlp, range(new.mlp)),
            "H": heads,
            "Q": heads,
        }

    def factors(self, new: Widths) -> dict[str, float]:
        """Returns the factors by which kept values are scaled, by their letters in `TENSORS`.

        `c` makes up for a norm's smaller divisor, and `q` for that of the attention scores. `s` is
        the `stream_scale`.
        """
        old = self.widths
        return {
            "c": math.sqrt(old.hidden / new.hidden),
            "q": math.sqrt(new.head_dim / old.head_dim),
            "s": self.stream_scale(new),
        }

    def stream_scale(self, new: Widths) -> float:
        """Returns the size of the narrow model's stream, relative to the original's."""
        return 1.0

    def new_epsilon(self, new: Widths) -> float:
        """Returns the narrow model's epsilon, which follows the mean square of its stream."""
        return self.epsilon * self.widths.hidden / new.hidden

    def settings(self, new: Widths) -> dict[str, object]:
        """Returns the entries that the narrowed model's config must have."""
        settings: dict[str, object] = {key: getattr(new, w) for w, key in self.KEYS.items()}
        if new.hidden != self.widths.hidden and self.new_epsilon(new) != self.epsilon:
            settings[self.EPSILON[0]] = self.new_epsilon(new)
        return settings

    def module_name(self, name: str) -> str:
        """Returns a stored tensor's name in the library's model without a head."""
        stem, dot, last = re.sub(f"^({self.PREFIX})", "", name).rpartition(".")
        return stem + dot + {"gamma": "weight", "beta": "bias"}.get(last, last)


def leading_of_each(groups: int, size: int, kept_groups: int, kept_size: int) -> KeptIndices:
    """Returns the first `kept_size` indices of each of the first `kept_groups` equal groups."""
    positions = [group * size + i for group in range(kept_groups) for i in range(kept_size)]
    return KeptIndices(groups * size, positions)
