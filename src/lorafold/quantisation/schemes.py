"""Names a model's quantisation scheme, and refuses the schemes that no codec claims."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Protocol

from lorafold.errors import UnsupportedError
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage.tensors import LazyTensor

_MLX_KEY = "quantization"
CONFIG_KEYS = ("quantization_config", _MLX_KEY)  # where a config describes its quantisation
# The last parts of the tensor names that give a scheme away. A tensor that a codec has claimed is
# no longer among a model's weights, so a new codec needs no change here.
_TELLTALES = {
    "NVFP4": r"weight_scale_2|weight_global_scale",
    "GPTQ or AWQ": r"qweight|qzeros|pre_quant_scale",
    "bitsandbytes": r"absmax|SCB|bitsandbytes__\w+",
    "compressed-tensors": r"weight_packed|weight_zero_point",
    "MXFP4": r"\w+_proj_blocks",
    "HQQ": r"W_q",
    "MLX": r"biases",
    "quanto": r"_data|_scale",
    "torchao": r"_weight_qdata",
    "scaled codes": r"weight_scale(_inv)?|scale_weight|comfy_quant",
}
_TELLTALE = re.compile("|".join(f"({pattern})" for pattern in _TELLTALES.values()))


class DecodedModel(Protocol):
    """What this module needs of a `Model`, from which the codecs have taken what they claim."""

    @property
    def label(self) -> str:
        """The model's name in messages."""

    @property
    def weights(self) -> Mapping[str, LazyTensor]:
        """The weights by name."""

    @property
    def decoded_tensors(self) -> Mapping[str, LazyTensor]:
        """The weights as the codecs give them."""

    def setting(self, key: str) -> Any:
        """Returns a value of the config, or None."""


def refuse_quantised(model: DecodedModel) -> None:
    """Raises `UnsupportedError` if the model is quantised in a scheme that no codec claims."""
    if scheme := _unclaimed_scheme(model):
        raise UnsupportedError(
            f"{model.label} is quantised ({scheme}); merge into the 16-bit original, "
            "then quantise the result"
        )


def quantisation(model: DecodedModel) -> str | None:
    """Returns the name of the model's schemes, claimed or not, or None if it is not quantised."""
    schemes = {
        weight.scheme
        for weight in model.decoded_tensors.values()
        if isinstance(weight, QuantisedWeight)
    }
    return _unclaimed_scheme(model) or ", ".join(sorted(schemes)) or None


def stated_settings(model: DecodedModel) -> Any:
    """Returns what the model's config says about its quantisation, or None."""
    return next(filter(None, map(model.setting, CONFIG_KEYS)), None)


def _unclaimed_scheme(model: DecodedModel) -> str | None:
    settings, shown = stated_settings(model), _scheme_shown_by_names(model)
    if not settings:
        return shown
    if isinstance(settings, dict) and settings.get("quant_method"):
        return str(settings["quant_method"])
    match model.setting(_MLX_KEY):  # MLX names no method
        case {"bits": _, "group_size": _}:
            return "MLX"
    return shown if shown and shown.startswith("MLX") else "by its config.json"


def _scheme_shown_by_names(model: DecodedModel) -> str | None:
    names = {last: n for n in model.weights if _TELLTALE.fullmatch(last := n.rpartition(".")[2])}
    for scheme, pattern in _TELLTALES.items():
        if name := next((n for last, n in names.items() if re.fullmatch(pattern, last)), None):
            return f"{scheme}, as {name} shows"
    return None
