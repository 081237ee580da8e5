"""Recognises bases whose stored values are codes, to which no update can be added."""

import re

from lorafold.errors import UnsupportedError
from lorafold.weights.models import Model

_TELLTALES = {
    "GPTQ or AWQ": r"qweight|qzeros",
    "bitsandbytes": r"absmax|SCB|bitsandbytes__\w+",
    "scaled fp8": r"weight_scale(_inv)?|scale_weight|scaled_fp8|comfy_quant",
    "compressed-tensors": r"weight_packed",
    "MXFP4": r"\w+_proj_blocks",
    "HQQ": r"W_q",
    "MLX": r"biases",
}
_TELLTALE = re.compile("|".join(f"({pattern})" for pattern in _TELLTALES.values()))


def refuse_quantised(model: Model) -> None:
    if scheme := quantisation(model):
        raise UnsupportedError(
            f"{model.label} is quantised ({scheme}); merge into the 16-bit original, "
            "then quantise the result"
        )


def quantisation(model: Model) -> str | None:
    if settings := model.setting("quantization_config") or model.setting("quantization"):
        method = settings.get("quant_method") if isinstance(settings, dict) else None
        return str(method or "by its config.json")
    for name in model.weights:
        last = name.rpartition(".")[2]
        if _TELLTALE.fullmatch(last):
            scheme = next(s for s, pattern in _TELLTALES.items() if re.fullmatch(pattern, last))
            return f"{scheme}, as {name} shows"
    return None
