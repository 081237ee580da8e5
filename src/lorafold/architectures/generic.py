"""What many families share, and the single facts about models that have no file of their own.

Adapters keep the names that transformers had in memory when they were trained, which differ by
release and from those on disk. The renames here let such a model merge without a file.
"""

import re

from lorafold.architectures.core.architecture import Architecture, LayerKind, ModelType, model_types
from lorafold.architectures.core.name_tables import mappings
from lorafold.architectures.core.rules import Rename, renames

# In each rename, the name that transformers has in memory comes first, and that on disk second.
# Rules spell out whole paths, since a tail such as `self_attn.q_proj` fits several towers.
TOWER_RENAMES = (
    Rename("^model.language_model", "^language_model.model"),
    Rename("^model.language_model", "^model"),
    Rename("^language_model.model", "^model"),
    Rename("^model.visual", "^visual"),
    Rename("^model.layers", "^backbone.layers"),
    Rename("^lm_head", "^language_model.lm_head"),
    Rename("^lm_head", "^embed_out"),
)
LEVEL_RENAMES = (
    Rename("vision_tower", "vision_tower.vision_model"),
    Rename("backbone.model", "backbone.conv_encoder.model"),
)
_DETR = {
    "self_attn.o_proj": "self_attn.out_proj",
    "encoder_attn.o_proj": "encoder_attn.out_proj",
    "mlp.fc1": "fc1",
    "mlp.fc2": "fc2",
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
_BLOCK_RENAMES = (
    *renames("encoder.layers.{}.", "encoder.layers.{}.", _DETR),
    *renames("decoder.layers.{}.", "decoder.layers.{}.", _DETR),
    *renames("mlp.", "block_sparse_moe.", _MIXTRAL),
    *renames("feed_forward.", "feed_forward.", _MIXTRAL),
    Rename("experts.gate_up_proj", "input_linear.weight"),
    Rename("experts.down_proj", "output_linear.weight"),
    Rename("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
    Rename("mlp.down_proj", "mlp.weights_out"),
)
PARAMETER_RENAMES = (
    Rename("LayerNorm.weight", "LayerNorm.gamma"),
    Rename("LayerNorm.bias", "LayerNorm.beta"),
    Rename("parametrizations.weight.original0", "weight_g"),
    Rename("parametrizations.weight.original1", "weight_v"),
)

_FUSIONS = [
    *mappings("experts.{}.", "experts.{}.", {"gate_up_proj": "gate_proj up_proj"}),
    *mappings("mlp.", "mlp.", {"weights_in": "gate_proj up_proj"}),
]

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

# A module's stacks of experts, in the order in which every model defines those that it has.
EXPERT_STACKS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")

# The model types whose experts are stacked as (experts, in, out).
_TRANSPOSED_EXPERTS = frozenset({"gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter"})

_MODEL_TYPES = {
    **model_types(
        "cohere cohere2 starcoder2 stablelm glm glm4 exaone4 seed_oss opt",
        ModelType(body_prefix="model"),
    ),
    **model_types("gpt_neo gptj gpt_bigcode bloom falcon", ModelType(body_prefix="transformer")),
    **model_types("whisper moonshine", ModelType(head="proj_out")),
    **model_types("gpt_neox gpt_neox_japanese", ModelType(head="embed_out")),
    **model_types("biogpt trocr", ModelType(head="output_projection")),
    **model_types("xlm flaubert", ModelType(head="pred_layer.proj")),
    "xlnet": ModelType(head="lm_loss"),
    "git": ModelType(head="output"),
    **dict.fromkeys(_TRANSPOSED_EXPERTS, ModelType(has_transposed_experts=True)),
    **model_types(
        "falcon_h1 mamba mamba2 falcon_mamba nemotron_h",
        ModelType(refused_by_peft=("out_proj", "conv1d")),
    ),
}

# Names of embeddings may also follow an underscore, as they do in kohya's flattened keys. Those of
# token embeddings may not, or `patch_embedding` and `time_embedding` would be among them.
_LAYER_KINDS = {
    LayerKind.TOKEN_EMBEDDING: r"(^|\.)(embed_tokens|embed_in|(word_)?embeddings?|tok_embeddings"
    r"|transformer\.w)$",
    LayerKind.EMBEDDING: r"(^|[._])(embed_(tokens|positions|in)"
    r"|(word|token|tok|position|token_type)_embeddings?)$",
    LayerKind.PERHAPS_EMBEDDING: r"emb[^.]*$",
    LayerKind.ROW_PER_TOKEN: r"head\b|embed_out|proj_out",
    LayerKind.PERHAPS_LANGUAGE_HEAD: r"(^|\.)(output|head|unembed|embed_out|ff_out)$",
    LayerKind.TASK_HEAD: r"classifier|head|pooler|score|summary|^cls$",
}

ARCHITECTURE = Architecture(
    model_types=_MODEL_TYPES, layer_kinds=_LAYER_KINDS, renames=_BLOCK_RENAMES, fusions=_FUSIONS
)
