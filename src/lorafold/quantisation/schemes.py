"""Names a model's quantisation scheme, and says what can be done with one that no codec claims."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from lorafold.call_log import has_option, offered
from lorafold.errors import UnsupportedError
from lorafold.quantisation.base import PackableWeight, QuantisedWeight
from lorafold.quantisation.unexplained import RelatedKeys, UnexplainedWeight, is_of_activations
from lorafold.quantisation.zero_points import layout_of
from lorafold.storage.tensors import LazyTensor

_MLX_KEY = "quantization"
CONFIG_KEYS = ("quantization_config", _MLX_KEY)  # where a config describes its quantisation
# The last parts of the tensor names that give a scheme away. A tensor that a codec has claimed is
# no longer among a model's weights, so a new codec needs no change here.
_TELLTALES = {
    "NVFP4": r"(\w+_)?weight_scale_2|weight_global_scale",
    "GPTQ or AWQ": r"qweight|qzeros|pre_quant_scale",
    "bitsandbytes": r"absmax|SCB|bitsandbytes__\w+",
    "compressed-tensors": r"weight_packed|weight_zero_point",
    "MXFP4": r"\w+_proj_blocks",
    "HQQ": r"W_q",
    "MLX": r"biases",
    "quanto": r"_data|_scale",
    "torchao": r"_weight_qdata",
    "scaled codes": r"(\w+_proj_)?weight_scale(_inv)?|scale_weight|comfy_quant",
}
_TELLTALE = re.compile("|".join(f"({pattern})" for pattern in _TELLTALES.values()))
_ROTATION = re.compile(r"transform_config|rotat|hadamard|quarot|spin_?quant|quip", re.IGNORECASE)
_UNDONE_IN_EACH_LAYER = ("higgs", "fp_quant")  # methods whose rotations touch no other tensor
_STATISTICS = re.compile(r"\.(running_mean|running_var|num_batches_tracked)$")
_REMEDY = "merge into the 16-bit original, then quantise the result"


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
    if scheme := unclaimed_scheme(model):
        folder = "" if stated_settings(model) else "give its folder with its config.json, or "
        remedy = _REMEDY if has_option("--quantize") else "use the 16-bit original"
        raise UnsupportedError(f"{model.label} is quantised ({scheme}); {folder}{remedy}")


def refuse_unless_copyable(model: DecodedModel) -> None:
    """Refuses a model in an unclaimed scheme, unless its plain tensors can be merged on their own.

    Its packed tensors are then copied, and `refuse_packed` keeps adapters away from them.
    """
    if not unclaimed_scheme(model):
        return
    refuse_rotated(model)
    weights = model.weights.values()
    # If nothing is packed, the scheme is about the floats themselves, in some unknown way.
    has_codes = _scheme_shown_by_names(model) or any(map(_holds_codes, weights))
    # A weight that became floats would take with it the config that the packed ones need.
    if not has_codes or any(_becomes_floats(weight) for weight in weights):
        refuse_quantised(model)


def refuse_rotated(model: DecodedModel) -> None:
    """Raises `UnsupportedError` if the model's quantisation settings state a rotation."""
    if rotation := stated_rotation(stated_settings(model)):
        raise UnsupportedError(
            f"{model.label} is quantised ({unclaimed_scheme(model)}) and rotated ({rotation}), so "
            f"even its plain tensors are not the original's; {_REMEDY}"
        )


def refuse_packed(model: DecodedModel, targets: Iterable[str]) -> None:
    """Refuses to change any but plain tensors of a model whose scheme no codec claims.

    A float tensor is not plain if anything beside it may scale it, or if it is itself a scale.
    """
    if not (scheme := unclaimed_scheme(model)):
        return
    weights, related = model.weights, RelatedKeys(model.weights)
    for name in targets:
        weight = weights.get(name)
        if isinstance(weight, QuantisedWeight) and not isinstance(weight, UnexplainedWeight):
            continue
        if weight and (isinstance(weight, QuantisedWeight) or _holds_codes(weight)):
            raise packed_error(model.label, scheme, f"{name}, which is packed")
        if sign := next(_signs_of_packing(name, weights, related), None):
            raise packed_error(model.label, scheme, f"{name}, which goes with {sign}")


def packed_error(label: str, scheme: str, changed: str) -> UnsupportedError:
    """Returns the error for an adapter that changes a weight in a scheme that has no codec."""
    return UnsupportedError(
        f"{label} is quantised ({scheme}), and the adapter changes {changed}; {_REMEDY}, or leave "
        f"the quantised layers out with {offered('--skip')}"
    )


def quantisation(model: DecodedModel) -> str | None:
    """Returns the name of the model's schemes, claimed or not, or None if it is not quantised."""
    schemes = {
        weight.scheme
        for weight in model.decoded_tensors.values()
        if isinstance(weight, QuantisedWeight)
    }
    return unclaimed_scheme(model) or ", ".join(sorted(schemes)) or None


def stated_settings(model: DecodedModel) -> Any:
    """Returns what the model's config says about its quantisation, or None."""
    return next(filter(None, map(model.setting, CONFIG_KEYS)), None)


def stated_rotation(settings: object) -> str | None:
    """Returns the word by which quantisation settings say that the model was rotated, if any."""
    match settings:
        case {"quant_method": str(method)} if method in _UNDONE_IN_EACH_LAYER:
            return None
        case dict():
            inner = [part for entry in settings.items() if entry[1] for part in entry]
        case list():  # whose strings are the names of layers
            inner = [entry for entry in settings if isinstance(entry, dict)]
        case str() if "/" not in settings and _ROTATION.search(settings):
            return settings
        case _:
            return None
    return next(filter(None, map(stated_rotation, inner)), None)


def unclaimed_scheme(model: DecodedModel) -> str | None:
    """Returns the name of a scheme that the model shows and no codec claims, if there is one."""
    settings, shown = stated_settings(model), _scheme_shown_by_names(model)
    if not settings:
        return shown
    if isinstance(settings, dict) and settings.get("quant_method"):
        method = str(settings["quant_method"])
        layout = layout_of(settings) if method in ("gptq", "awq") else None
        return method if layout in (None, method) else f"{method}, in the {layout} layout"
    match model.setting(_MLX_KEY):  # MLX names no method
        case {"bits": _, "group_size": _}:
            return "MLX"
    return shown if shown and shown.startswith("MLX") else "by its config.json"


def _scheme_shown_by_names(model: DecodedModel) -> str | None:
    by_last_word = {name.rpartition(".")[2]: name for name in model.weights}
    names = {last: name for last, name in by_last_word.items() if _TELLTALE.fullmatch(last)}
    for scheme, pattern in _TELLTALES.items():
        if name := next((n for last, n in names.items() if re.fullmatch(pattern, last)), None):
            return f"{scheme}, as {name} shows"
    return None


def _holds_codes(tensor: LazyTensor) -> bool:
    """Returns whether a tensor may be a packed weight, unlike floats, a count or a mask."""
    is_other = tensor.dtype.holds_weights or tensor.dtype.name in ("bool", "int64")
    return isinstance(tensor, QuantisedWeight) or (tensor.count > 1 and not is_other)


def _becomes_floats(weight: LazyTensor) -> bool:
    return isinstance(weight, QuantisedWeight) and not isinstance(weight, PackableWeight)


def _signs_of_packing(
    name: str, weights: Mapping[str, LazyTensor], related: RelatedKeys
) -> Iterator[str]:
    """Yields the keys which show that a float tensor, or a new one, is part of a packed layer."""
    if name.endswith("bias"):
        return
    for key in related.of(name):
        if not is_of_activations(key) and not _STATISTICS.search(key):
            yield key
    layer = f"{name.rpartition('.')[0]}.weight"
    for key in (layer, *related.of(layer)):
        is_telltale = _TELLTALE.fullmatch(key.rpartition(".")[2])
        if key != name and key in weights and (is_telltale or _holds_codes(weights[key])):
            yield key
