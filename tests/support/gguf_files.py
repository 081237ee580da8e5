"""Writes a tiny model of each order of rows and layout of experts as llama.cpp expects it.

The names come from the gguf package. That llama.cpp then agrees with transformers shows them right.
"""

import gguf
import torch

from tests.support import quantised
from tests.support.gguf_converter import add_vocabulary
from tests.support.gguf_models import VOCABULARY

_EXPERTS = {"expert_count": 3, "expert_used_count": 2}
_LINEAR = _EXPERTS | {"attention.key_length": 32, "attention.value_length": 32}
_LINEAR |= {"expert_feed_forward_length": 40, "expert_shared_feed_forward_length": 24}
_LINEAR |= {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2}
_LINEAR |= {"ssm.time_step_rank": 6, "ssm.inner_size": 96, "full_attention_interval": 2}
_ROTATED = {"rope.dimension_count": 8}
_SECTIONS = _ROTATED | {"rope.dimension_sections": [2, 1, 1, 0]}
_OLD = {"feed_forward_length": 256, "attention.head_count_kv": 4}
_SCALES = dict.fromkeys(
    ("attention.scale", "embedding_scale", "residual_scale", "logit_scale"), 1.0
)
_LATENT = {"attention.head_count_kv": 1, "attention.key_length": 40, "attention.value_length": 32}
_LATENT |= {"attention.q_lora_rank": 24, "attention.kv_lora_rank": 32}
_LATENT |= {"attention.key_length_mla": 24, "attention.value_length_mla": 12}
_ROUTED = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 40}
_ROUTED |= {"expert_gating_func": 2, "expert_weights_scale": 2.5, "expert_weights_norm": True}
_ROUTED |= {"expert_shared_count": 1, "leading_dense_block_count": 1}
_OSS = {"feed_forward_length": 64, "expert_feed_forward_length": 64}
_OSS |= {"attention.sliding_window": 128, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
_OSS |= {"rope.scaling.original_context_length": 4096}
_LLAMA4 = {"feed_forward_length": 80, "expert_feed_forward_length": 96}

# The architecture of each model, and what its header has besides the usual sizes.
HEADERS = {
    "mixtral": ("llama", _EXPERTS),
    "llama4_text": ("llama4", _EXPERTS | _LLAMA4 | {"interleave_moe_layer_step": 2}),
    "qwen3_next": ("qwen3next", _LINEAR | _ROTATED),
    "qwen3_5_moe_text": ("qwen35moe", _LINEAR | _SECTIONS),
    "deepseek_v3": ("deepseek2", _LATENT | _ROUTED | _ROTATED),
    "gpt_oss": ("gpt-oss", _EXPERTS | _OSS),
    "granitemoeshared": (
        "granitemoe",
        _EXPERTS | _SCALES | {"expert_shared_feed_forward_length": 24},
    ),
    "glm4v": ("glm4", _SECTIONS),
    "gemma2": ("gemma2", {}),
    "gpt2": ("gpt2", _OLD),
    "gpt_neox": ("gptneox", _OLD | {"rope.dimension_count": 4, "use_parallel_residual": True}),
    "falcon:grouped": ("falcon", {"feed_forward_length": 256}),
}


def _gathered(rows, groups, sizes):
    """The parts of a weight that has each of them for one group after another."""
    return [part.flatten(0, 1) for part in rows.unflatten(0, (groups, -1)).split(sizes, 1)]


def _cycled(rows):
    return rows.unflatten(0, (2, 3, -1)).transpose(0, 1).flatten(0, 2)


def _reordered(architecture, name, tensor):
    layer = name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]
    if layer in ("q_proj", "k_proj") and architecture in ("llama", "granitemoe"):
        return quantised.interleaved(tensor, len(tensor) // 16)
    if layer in ("q_proj", "k_proj") and architecture == "glm4":
        return tensor.unflatten(0, (-1, 16))[:, [0, 2, 4, 6, 1, 3, 5, 7, *range(8, 16)]].flatten(
            0, 1
        )
    if layer == "query_key_value":
        shape = (4, [16] * 3) if architecture == "gptneox" else (2, [32, 16, 16])
        return torch.cat(_gathered(tensor, *shape))
    if layer.startswith("c_"):
        return tensor.t()
    if architecture != "qwen35moe" or "linear_attn" not in name or layer == "norm":
        return tensor
    if layer in ("in_proj_qkv", "conv1d"):
        return torch.cat([tensor[:64], _cycled(tensor[64:])])
    return _cycled(tensor.T).T if layer == "out_proj" else _cycled(tensor)


def _pieces(architecture, name, tensor):
    """Yields what becomes of a parameter, by its stem in the file or by a name that gguf knows."""
    if ".experts." in name:
        ending = "bias" if name.endswith("bias") else "weight"
        if architecture in ("gpt-oss", "llama4") and ending == "weight":
            tensor = tensor.mT
        halves = (
            (tensor[:, ::2], tensor[:, 1::2]) if architecture == "gpt-oss" else tensor.chunk(2, 1)
        )
        pieces = {"down": tensor} if "down" in name else {"gate": halves[0], "up": halves[1]}
        yield from ((f"ffn_{part}_exps.{ending}", own) for part, own in pieces.items())
    elif "shared_mlp.input_linear" in name:
        yield from zip(
            ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"), tensor.chunk(2), strict=True
        )
    elif "kv_b_proj" in name:
        keys, values = tensor.unflatten(0, (4, -1)).split([16, 12], 1)
        yield from (("attn_k_b.weight", keys.mT), ("attn_v_b.weight", values))
    elif "in_proj_qkvz" in name:
        *qkv, gate = _gathered(tensor, 2, [16, 16, 48, 48])
        yield from (("attn_qkv.weight", torch.cat(qkv)), ("attn_gate.weight", gate))
    elif name.endswith("A_log"):
        yield "ssm_a", -tensor.exp()
    elif name.endswith(("dt_bias", "correction_bias", "sinks", "moe.router.weight")):
        stems = {"dt_bias": "ssm_dt.bias", "sinks": "attn_sinks.weight"}
        stems |= {"e_score_correction_bias": "exp_probs_b.bias", "weight": "ffn_gate_inp.weight"}
        yield stems[name.split(".")[-1]], tensor
    else:
        is_shifted = architecture.startswith(("gemma", "qwen")) and name.endswith("norm.weight")
        yield (
            None,
            tensor.squeeze(1)
            if "conv1d" in name
            else tensor + (is_shifted and "attn.norm" not in name),
        )


def tensors_of(model, architecture):
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, 4), {}
    for name, tensor in model.state_dict().items():
        name = name.replace("language_model.", "")
        if "visual" in name or (name == "lm_head.weight" and architecture == "gemma2"):
            continue
        block = next(filter(str.isdigit, name.split(".")), None)
        for stem, own in _pieces(architecture, name, _reordered(architecture, name, tensor)):
            key = f"blk.{block}.{stem}" if stem else names.get_name(name, (".weight", ".bias"))
            tensors[key] = own.contiguous().clone()
    return tensors


def save(path, model, name, kind=quantised.Type.F32):
    """Writes the model that `gguf_models.build` made for that name."""
    (architecture, own), config = HEADERS[name], model.config.get_text_config()
    fields = {"block_count": config.num_hidden_layers, "context_length": 256}
    fields |= {"embedding_length": 64, "feed_forward_length": 96}
    fields |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    fields["attention.layer_norm_epsilon"] = 1e-5
    fields["attention.layer_norm_rms_epsilon"] = getattr(config, "rms_norm_eps", 1e-5)
    fields["rope.freq_base"] = float(getattr(config, "rope_parameters", {}).get("rope_theta", 1e4))

    def describe(writer):
        add_vocabulary(writer, VOCABULARY)
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
        adders |= {str: writer.add_string, list: writer.add_array}
        for key, value in (fields | own).items():
            adders[type(value)](f"{architecture}.{key}", value)

    return quantised.write(path, tensors_of(model, architecture), architecture, kind, describe)
