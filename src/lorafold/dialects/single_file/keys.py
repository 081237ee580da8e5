"""Lists the prefixes and endings that trainers put around a module's name in a key."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from lorafold.adapters.wrappers import unwrapped
from lorafold.methods import diag_oft, lora
from lorafold.methods.keys import ADAPTER_NAME
from lorafold.methods.registry import single_file_endings

_XLABS = {
    "double": {
        "qkv_lora1": "img_attn.qkv",
        "proj_lora1": "img_attn.proj",
        "qkv_lora2": "txt_attn.qkv",
        "proj_lora2": "txt_attn.proj",
    },
    "single": {"qkv": "linear1_qkv", "proj": "linear2"},  # `_lora` went with the suffix
}


# The key endings that belong to no one adapter method, by role.
_COMMON_ENDINGS = {
    "alpha": r"\.alpha",
    "bias": rf"\.lora_B{ADAPTER_NAME}\.bias",
    "dora_scale": r"\.dora_scale",
    "magnitude": rf"\.lora_magnitude_vector{ADAPTER_NAME}(?:\.weight)?|\.magnitude",
    "diff": r"\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    "diff_m": r"\.diff_m",  # lightx2v's, for the `modulation` of one of Wan's blocks
    "set_weight": r"\.set_weight",
}
BUNDLED = "bundle_emb."
# What only an adapter has. A model's own layers may be called `up` and `down`.
_TELLTALE = re.compile(
    r"[._]lora(_(down|up|A|B|linear_layer)\b|\d?\.(down|up)\.)|\.(hada|lokr|b?oft)_"
    r"|\.(diff|diff_[bm]|w_norm|b_norm|set_weight)$"
)
# Tensors that change how their module's factors are applied, and the method that each belongs to.
FOREIGN = {
    r"\.boft_": "BOFT",
    r"\.oft_|\.rescale$": "an unknown kind of OFT",
    r"\.reshape_weight$": "an adapter that widens a layer",
}


def endings() -> dict[str, str]:
    """Returns a regex for the key ending of each role that a single file's tensors may have."""
    return single_file_endings() | _COMMON_ENDINGS


def has_adapter_key(keys: Iterable[str]) -> bool:
    """Says whether any of the keys is one that only an adapter has."""
    everyones = set(single_file_endings().values())
    own = sorted(everyones - {lora.METHOD.endings["up"], lora.METHOD.endings["down"]})
    pattern = rf"(?![a-zA-Z0-9])(?:{_TELLTALE.pattern}|(?:{'|'.join(own)})$)"
    return any(map(re.compile(pattern).search, keys))


class KeyPrefix(NamedTuple):
    """A regex for the start of a key, and the dialect that it shows."""

    pattern: str
    dialect: str


PREFIXES = (
    KeyPrefix(r"lora_(unet__?|te\d?_|prior_)", "kohya"),
    KeyPrefix(r"lora_transformer_", "onetrainer"),
    KeyPrefix(r"lycoris_", "lycoris"),
    KeyPrefix(r"(unet|transformer(_2|_ref)?|text_encoder(_\d)?|prior)\.", "diffusers"),
    KeyPrefix(r"(unconditional_transformer|text_conditioner|connectors)\.", "diffusers"),
    KeyPrefix(r"(diffusion_model|text_encoders\.\w+)\.", "comfy"),
    KeyPrefix(r"base_model\.model\.", "peft"),
    KeyPrefix(r"(?=(double|single)_blocks\.\d+\.processor\.)", "xlabs"),
    KeyPrefix(r"", "plain"),
)


def dialect_of_name(name: str) -> str:
    """Returns the dialect whose prefix a module's name has."""
    return split_prefix(name)[0]


def split_prefix(stem: str) -> tuple[str, str, str]:
    """Splits a module's name into its dialect, its prefix, and its path in the model.

    The path is brought up to date where an older trainer had another spelling.
    """
    stem = unwrapped(stem)
    if stem.startswith(diag_oft.KOHYA_PREFIX):
        stem = "lora_unet_" + stem.removeprefix(diag_oft.KOHYA_PREFIX)
    prefix, found = next((p, found) for p in PREFIXES if (found := re.match(p.pattern, stem)))
    path = re.sub(r"(^|_)_?orig_mod_", r"\1", unwrapped(stem[found.end() :]))  # also flattened
    block, _, layer = path.partition(".processor.")
    if name := _XLABS.get(block.partition("_blocks.")[0], {}).get(layer):
        path = f"{block}.{name}"
    # Before PEFT, diffusers kept the factors of attention in its processor.
    path = re.sub(r"(\.attn\d?)\.processor\.to_out$", r"\1.to_out.0", path)
    path = re.sub(r"(\.attn\d?)\.processor\.(?=(to_[qkv]|add_[qkv]_proj)$)", r"\1.", path)
    path = re.sub(r"(attentions\.\d+\.transformer_blocks\.\d+\.attn\d\.to_out)$", r"\1.0", path)
    path = re.sub(r"(encoder\.layers\.\d+\.self_attn)\.to_(q|k|v|out)$", r"\1.\2_proj", path)
    return prefix.dialect, found[0], path
