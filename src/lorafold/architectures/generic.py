"""The names that transformers gives weights in memory (first), against those on disk (second).

Adapters keep the names that were in memory when they were trained, which differ by release.
Rules spell out whole paths, since a tail such as `self_attn.q_proj` fits several towers.
"""

import re

from lorafold.architectures.core.rules import Fusion, Rename, renames

_TOWERS = (
    Rename("^model.language_model", "^language_model.model"),
    Rename("^model.language_model", "^model"),
    Rename("^model.visual", "^visual"),
    Rename("^model.layers", "^backbone.layers"),
    Rename("^lm_head", "^language_model.lm_head"),
    Rename("^lm_head", "^embed_out"),
)
_LEVELS = (
    Rename("vision_tower", "vision_tower.vision_model"),
    Rename("backbone.model", "backbone.conv_encoder.model"),
)
_VIT_ATTENTION = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
}
_VIT_MLP = {"mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"}
_VIT_NORMS = {name: name for name in ("layernorm_before", "layernorm_after")}
_SWIN_ATTENTION = {
    ours: theirs.replace("attention.attention", "attention.self")
    for ours, theirs in _VIT_ATTENTION.items()
}
_DETR = {
    "self_attn.o_proj": "self_attn.out_proj",
    "encoder_attn.o_proj": "encoder_attn.out_proj",
    "mlp.fc1": "fc1",
    "mlp.fc2": "fc2",
}
_NOMIC = {
    "self_attn.o_proj": "attn.out_proj",
    "mlp.up_proj": "mlp.fc11",
    "mlp.gate_proj": "mlp.fc12",
    "mlp.down_proj": "mlp.fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}
_MIXTRAL = {
    "experts.{}.gate_proj": "experts.{}.w1",
    "experts.{}.up_proj": "experts.{}.w3",
    "experts.{}.down_proj": "experts.{}.w2",
    "experts.gate_up_proj": "experts.gate_up_proj",
    "experts.down_proj": "experts.down_proj",
    "gate": "gate",
    "router": "gate",
}
_BLOCKS = (
    *renames("layers.{}.", "encoder.layer.{}.", _VIT_ATTENTION | _VIT_MLP | _VIT_NORMS),
    *renames("encoder.layer.{}.", "encoder.layer.{}.", _VIT_ATTENTION),  # DINOv2
    *renames("blocks.{}.", "blocks.{}.", _SWIN_ATTENTION | _VIT_MLP),
    *renames("encoder.layers.{}.", "encoder.layers.{}.", _DETR),
    *renames("decoder.layers.{}.", "decoder.layers.{}.", _DETR),
    *renames("layers.{}.", "encoder.layers.{}.", _NOMIC),
    *renames("mlp.", "block_sparse_moe.", _MIXTRAL),
    *renames("feed_forward.", "feed_forward.", _MIXTRAL),
    Rename("experts.gate_up_proj", "input_linear.weight"),
    Rename("experts.down_proj", "output_linear.weight"),
    Rename("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
    Rename("mlp.down_proj", "mlp.weights_out"),
)
_PARAMETERS = (
    Rename("LayerNorm.weight", "LayerNorm.gamma"),
    Rename("LayerNorm.bias", "LayerNorm.beta"),
    Rename("parametrizations.weight.original0", "weight_g"),
    Rename("parametrizations.weight.original1", "weight_v"),
)

# At most one rule of each stage applies to a name.
RENAMES = (_TOWERS, _LEVELS, _BLOCKS, _PARAMETERS)

FUSIONS = (
    Fusion("experts.{}.gate_up_proj", ("experts.{}.gate_proj", "experts.{}.up_proj")),
    Fusion("encoder.layers.{}.attn.Wqkv", tuple(f"layers.{{}}.self_attn.{p}_proj" for p in "qkv")),
    Fusion("mlp.weights_in", ("mlp.gate_proj", "mlp.up_proj")),
)

# Names on disk that most models change on loading. Used where transformers cannot be asked.
RENAMED_ON_LOADING = re.compile(
    r"^(embed_out|language_model\.(model|lm_head)|visual|vision_tower|multi_modal_projector)\b"
    r"|block_sparse_moe\.(gate|\w+_linear)\b|\.experts\.\d|attention\.attention\.|conv_encoder"
    r"|swin\..*\.attention\.self\.|Norm\.(gamma|beta)|encoder\.layers\.\d+\.(attn\.Wqkv|mlp\.fc1[12])"
)
# The names of Llama's tensors, which many decoders share.
LLAMA_STYLE = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.\d+\.(self_attn\.(q|k|v|o|qkv)_(proj|norm)"
    r"|mlp\.(gate|up|down|gate_up)_proj|\w+_layernorm)))\.(weight|bias)"
)

# Leading segments that tell one tower from another, and so are never dropped from a name.
TOWER_WORDS = ("encoder", "decoder", "vis", "text", "audio", "language", "layer", "block")

# Their linear layers of these names are Conv1D, which stores (in, out).
CONV1D_MODELS = frozenset({"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"})
CONV1D_LAYERS = frozenset({"c_attn", "q_attn", "c_proj", "c_fc"})

# A module's stacks of experts, in the order in which every model defines those that it has.
EXPERT_STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")

# Their experts are stacked as (experts, in, out).
TRANSPOSED_EXPERTS = frozenset({"gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter"})
