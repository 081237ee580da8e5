"""Names the packing of a quantised model, and refuses those that no codec has decoded."""

import re

from lorafold.errors import UnsupportedError
from lorafold.models.model import QUANTISATION, Model
from lorafold.quantisation.base import QuantisedWeight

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


def refuse_quantised(model: Model) -> None:
    if scheme := _undecoded(model):
        raise UnsupportedError(
            f"{model.label} is quantised ({scheme}); merge into the 16-bit original, "
            "then quantise the result"
        )


def quantisation(model: Model) -> str | None:
    schemes = {
        weight.scheme for weight in model.weights.values() if isinstance(weight, QuantisedWeight)
    }
    return _undecoded(model) or ", ".join(sorted(schemes)) or None


def _undecoded(model: Model) -> str | None:
    if settings := model.setting(QUANTISATION) or model.setting("quantization"):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        return str(method or "by its config.json")
    names = {last: n for n in model.weights if _TELLTALE.fullmatch(last := n.rpartition(".")[2])}
    for scheme, pattern in _TELLTALES.items():
        if name := next((n for last, n in names.items() if re.fullmatch(pattern, last)), None):
            return f"{scheme}, as {name} shows"
    return None
