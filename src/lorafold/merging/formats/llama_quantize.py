"""Makes the template for one of llama.cpp's file types, with the mix of `llama-quantize`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from lorafold.deferred import gguf as library
from lorafold.errors import UnsupportedError
from lorafold.merging.formats.templates import Template, ZeroTensor, with_parts
from lorafold.merging.gguf_edits import require_place_in_gguf, under_gguf_keys
from lorafold.merging.planning import MergePlan
from lorafold.models.decoding import decoded
from lorafold.models.model import Model
from lorafold.quantisation.base import QuantisedWeight
from lorafold.storage import gguf
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.dtypes import DType, GgmlType
from lorafold.storage.tensors import LazyTensor


class FileType(NamedTuple):
    """One of llama.cpp's recipes for a whole file."""

    number: int  # as `general.file_type` has it
    usual: str  # the type of most tensors
    is_mixed: bool = False  # some layers get more bits for their values and down projections


FILE_TYPES = {
    "Q8_0": FileType(7, "Q8_0"),
    "Q6_K": FileType(18, "Q6_K"),
    "Q5_K_M": FileType(17, "Q5_K", is_mixed=True),
    "Q4_K_M": FileType(15, "Q4_K", is_mixed=True),
    "Q4_0": FileType(2, "Q4_0"),
}
_QUANTISATION_VERSION = 2
_FOR_SHORT_ROWS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}  # types with blocks of 32
_TOKEN_TABLES = ("token_embd.weight", "per_layer_token_embd.weight")
_VALUES = re.compile(r"attn_(v|qkv|qkv_gate|kv_b)\.weight")
_BLOCK = re.compile(r"blk\.(\d+)\.")
# Matrices that are small, or that llama.cpp uses in other ways than as a factor of a product.
_NEVER_QUANTISED = re.compile(
    r"(_norm|ffn_gate_inp|ffn_gate_tid2eid|engram_gate|shortconv\.conv|conv2d_spatial|attn_rel_b"
    r"|indexer\.[kq]_proj|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused))\.weight"
    r"|altup|laurel|per_layer_model_proj|ssm_conv1d|conv_dw|^(position_embd|token_types)\.weight$"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)"
)
# Architectures with further rules of their own, which are not followed here.
_SPECIAL = re.compile(
    r"limite|inkling2.*|zaya1|metis16|kimi.k31|glm5.?next|xing4.0|vllm.decision2|muse.spark"
)
_BLOCKS_AT_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def template(plan: MergePlan, file_type: str) -> Template:
    """Returns the template for a GGUF base in one of `FILE_TYPES`."""
    stored = _require_language_model(plan.model, file_type)
    keyed = under_gguf_keys(plan, None)
    weights = {key: keyed.model.weights.get(key, r.source) for key, r in keyed.recipes.items()}
    for key, weight in weights.items():
        require_place_in_gguf(key, keyed.recipes[key], weight, stored)
    mix = _Mix(stored.checkpoint, FILE_TYPES[file_type], weights)
    parts = {key: {key: _zeros(key, w, mix.type_of(key, w))} for key, w in weights.items()}
    checkpoint = with_parts(stored.checkpoint, parts)
    numbers = {"quantization_version": _QUANTISATION_VERSION, "file_type": mix.file_type.number}
    fresh = {(k := f"general.{n}"): gguf.entry(k, v, gguf.UINT32) for n, v in numbers.items()}
    first, *others = checkpoint.shards
    first = replace(first, header=(first.header or {}) | fresh)
    return Template(decoded(Model(replace(checkpoint, shards=(first, *others)), {})))


def _require_language_model(model: Model, file_type: str) -> Model:
    """Returns the base as it is stored, and refuses one that `llama-quantize` has no mix for."""
    if not model.checkpoint.is_gguf or not model.stored:
        raise UnsupportedError(
            f"--quantize {file_type} needs a GGUF base, and {model.label} is not one; pass --like "
            f"with a {file_type} GGUF file of this base instead"
        )
    name = str(model.checkpoint.gguf_field("general.architecture"))
    has_blocks = type(model.checkpoint.gguf_field(f"{name}.block_count")) is int
    is_language = has_blocks or any(map(_BLOCK.match, model.stored.weights))
    if not is_language or _SPECIAL.fullmatch(name):
        raise UnsupportedError(
            f"{model.label} is a {name}, for which lorafold does not know the tensors that may be "
            f"{file_type}; pass --like with a {file_type} file of this base instead"
        )
    return model.stored


class _Mix:
    """The choice of a type for each tensor of one model."""

    def __init__(
        self, checkpoint: Checkpoint, file_type: FileType, weights: Mapping[str, LazyTensor]
    ) -> None:
        self.file_type, self._name = file_type, str(checkpoint.gguf_field("general.architecture"))

        def count(field: str) -> int:
            value = checkpoint.gguf_field(f"{self._name}.{field}")
            value = value[0] if isinstance(value, tuple) and value else value
            return value if type(value) is int else 0

        keys = sorted(weights, key=lambda key: (_block_of(key), key))
        self._blocks = count("block_count") or 1 + _block_of(keys[-1])
        self._experts, self._is_tied = count("expert_count"), "output.weight" not in weights
        self._value_count = sum(bool(_VALUES.search(key)) for key in keys)
        quantised = [key for key in keys if _is_quantised(key, weights[key])]
        self._values = _places(key for key in quantised if _VALUES.search(key))
        self._downs = _places(key for key in quantised if "ffn_down" in key)
        shares_keys = count("attention.head_count_kv") not in (0, count("attention.head_count"))
        self._is_70b = _BLOCKS_AT_70B.get(self._name) == self._blocks and (
            self._name != "llama" or (shares_keys and self._experts != 8)
        )

    def type_of(self, key: str, weight: LazyTensor) -> DType:
        """Returns the type for a tensor, which is its own if it is never quantised."""
        if not _is_quantised(key, weight):
            is_packed = isinstance(weight, QuantisedWeight)
            return _named("F16") if is_packed else weight.dtype
        wanted, length = self._wanted(key, weight.shape[-1]), weight.shape[-1]
        options = (wanted, _FOR_SHORT_ROWS.get(wanted, wanted), "F16")
        return next(_named(name) for name in options if not length % _block_length(name))

    def _wanted(self, key: str, length: int) -> str:
        (_, usual, is_mixed), is_falcon = self.file_type, self._name == "falcon"
        if key == "output.weight" or (self._is_tied and key in _TOKEN_TABLES):
            is_wide = is_falcon or usual == "Q8_0" or length % _block_length(usual)
            return "Q8_0" if is_wide else "Q6_K"
        if self._experts == 8 and (key in self._values or "attn_k.weight" in key):
            return "Q8_0"
        if key in self._values:
            if is_mixed and _gets_more_bits(self._values[key], self._value_count):
                return "Q6_K"
            return "Q5_K" if self._is_70b and usual == "Q4_K" else usual
        if key in self._downs and is_mixed:
            place = _block_of(key) if self._experts > 1 else self._downs[key]
            more = "Q5_K" if is_falcon and usual == "Q4_K" else "Q6_K"
            if more == "Q5_K" and place < self._blocks // 16:
                return "Q6_K"
            return more if _gets_more_bits(place, self._blocks) else usual
        is_output = "attn_output.weight" in key and not is_falcon
        return "Q5_K" if is_output and self._experts == 8 and usual == "Q4_K" else usual


def _is_quantised(key: str, weight: LazyTensor) -> bool:
    is_matrix = bool(weight.shape) and weight.count > weight.shape[-1] and weight.dtype.is_float
    return is_matrix and key.endswith("weight") and not _NEVER_QUANTISED.search(key)


def _gets_more_bits(place: int, count: int) -> bool:
    """Says whether a layer is in the first or last eighth, or is every third one between them."""
    first = count // 8
    return not first <= place < 7 * count // 8 or (place - first) % 3 == 2


def _block_of(key: str) -> int:
    return int(found[1]) if (found := _BLOCK.match(key)) else -1


def _places(keys: Iterable[str]) -> dict[str, int]:
    return {key: place for place, key in enumerate(keys)}


def _named(name: str) -> DType:
    dtype = gguf.dtype_of(int(library.GGMLQuantizationType[name]))
    assert dtype
    return dtype


def _block_length(name: str) -> int:
    return dtype.elements if isinstance(dtype := _named(name), GgmlType) else 1


def _zeros(key: str, weight: LazyTensor, dtype: DType) -> LazyTensor:
    shape = weight.shape
    if isinstance(dtype, GgmlType):
        shape = (*shape[:-1], shape[-1] // dtype.elements * dtype.block_bytes)
    return ZeroTensor(dtype, shape, key, weight.origin)
