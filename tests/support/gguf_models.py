"""Tiny models of the architectures that GGUF files are mapped for, and llama.cpp to run them."""

import copy
import json
import os
import shutil
import subprocess

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

VOCABULARY = 288
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEAD, TIED = {"head_dim": 16}, {"tie_word_embeddings": True}
_FOUR = {"num_hidden_layers": 4}  # llama.cpp wants layers with and without a sliding window
_TWO = {"num_experts_per_tok": 2}
_LOCAL = _TWO | {"num_local_experts": 3}
_QWEN = _TWO | {"num_experts": 3, "moe_intermediate_size": 40, "norm_topk_prob": True}
_SHARED = _QWEN | {"shared_expert_intermediate_size": 24}
_ROUTED = _TWO | {"n_routed_experts": 4, "moe_intermediate_size": 40, "n_shared_experts": 1}
_ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = _ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32}
_LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "head_dim": 32}
_LINEAR |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "full_attention_interval": 2}
_LINEAR |= {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 8}
_GRANITE = _MAMBA | {"shared_intermediate_size": 96, "position_embedding_type": "nope"}
_PER_LAYER = HEAD | TIED | {"vocab_size_per_layer_input": VOCABULARY}
_PER_LAYER |= {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
_PER_LAYER |= {"layer_types": ["sliding_attention", "full_attention"]}
_LFM = TIED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_OLD = {"num_key_value_heads": None, "intermediate_size": 256}


def _mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def _seeing(text, **vision):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_hidden_layers": 1}
    sizes |= {"num_heads": 2, "num_attention_heads": 2, "out_hidden_size": 64}
    return {"text_config": text, "vision_config": sizes | vision}


# A model type, with a note after any colon, and how its config differs from SIZES.
MODELS = {
    "llama": {"attention_bias": True},
    "mistral": {},
    "mixtral": _LOCAL,
    "llava": _seeing({"model_type": "llama"}),
    "ministral3": HEAD,
    "mistral3": _seeing(HEAD | {"model_type": "ministral3"}, head_dim=8),
    "llama4_text": HEAD
    | _LOCAL
    | {"intermediate_size_mlp": 80, "interleave_moe_layer_step": 2}
    | _FOUR,
    "smollm3": {},
    "arcee": {},
    "apertus": {},
    "qwen2": {},
    "qwen2_moe": _SHARED | {"norm_topk_prob": False},
    "qwen2_vl": _seeing(_mrope(2, 3, 3), embed_dim=16),
    "qwen2_5_vl": _seeing(_mrope(2, 3, 3)),
    "qwen3": HEAD,
    "qwen3_moe": HEAD | _QWEN,
    "qwen3_vl": _seeing(HEAD | _mrope(4, 2, 2), deepstack_visual_indexes=[]),
    "qwen3_vl_moe": _seeing(HEAD | _QWEN | _mrope(4, 2, 2), deepstack_visual_indexes=[]),
    "qwen3_next": _LINEAR | _SHARED,
    "qwen3_5_text": _LINEAR | _mrope(2, 1, 1, partial_rotary_factor=0.25),
    "qwen3_5": _seeing(_LINEAR | _mrope(2, 1, 1, partial_rotary_factor=0.25)),
    "qwen3_5_moe_text": _LINEAR | _SHARED | _mrope(2, 1, 1, partial_rotary_factor=0.25),
    "gemma": HEAD | TIED,
    "gemma2": HEAD | TIED | {"query_pre_attn_scalar": 16},
    "gemma3_text": HEAD | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6},
    "gemma3": _seeing(HEAD | TIED | {"query_pre_attn_scalar": 16, "num_hidden_layers": 6}),
    "gemma3n_text": _PER_LAYER | {"laurel_rank": 8, "activation_sparsity_pattern": [0.95, 0.95]},
    "gemma4_text": _PER_LAYER | {"global_head_dim": 32},
    "gemma4_text:experts": _PER_LAYER
    | {"global_head_dim": 32, "enable_moe_block": True, "num_experts": 3, "top_k_experts": 2}
    | {"moe_intermediate_size": 40},
    "phi": {"intermediate_size": 256, "num_key_value_heads": 4},
    "phi3": {"original_max_position_embeddings": 256},
    "phimoe": _LOCAL
    | {"original_max_position_embeddings": 256, "attention_bias": True, "lm_head_bias": True},
    "glm": HEAD,
    "glm4": HEAD,
    "glm4v": _seeing(_mrope(2, 1, 1, partial_rotary_factor=0.5)),
    "glm4_moe": HEAD | _ROUTED | {"use_qk_norm": True, "num_nextn_predict_layers": 0},
    "glm4v_moe": _seeing(HEAD | _ROUTED | _mrope(2, 1, 1, partial_rotary_factor=0.5)),
    "glm4_moe_lite": _LATENT | {"scoring_func": "sigmoid"},
    "glm_moe_dsa": _LATENT | {"index_head_dim": 16, "index_n_heads": 2},
    "solar_open": HEAD | _ROUTED | {"first_k_dense_replace": 0},
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | {"scoring_func": "sigmoid"},
    "youtu": {key: value for key, value in _LATENT.items() if key not in _ROUTED},
    "dots1": _ROUTED | {"num_key_value_heads": 4, "scoring_func": "sigmoid"},
    "granite": {},
    "granitemoe": _LOCAL,
    "granitemoeshared": _LOCAL | {"shared_intermediate_size": 24},
    "granitemoehybrid": _GRANITE | _LOCAL | {"layer_types": ["mamba", "attention"]},
    "granitemoehybrid:dense": _GRANITE
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "layer_types": ["mamba", "attention"]},
    "granitemoehybrid:attention": _GRANITE
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "layer_types": ["attention"] * 2}
    | {"position_embedding_type": "rope"},
    "olmo": {},
    "olmo2": {},
    "olmo3": _FOUR,
    "olmoe": _TWO | {"num_experts": 3, "num_key_value_heads": 4},
    "gpt_oss": HEAD | _LOCAL | {"intermediate_size": 64},
    "gpt2": _OLD | {"n_ctx": 256},
    "gpt_bigcode": _OLD,
    "gpt_neox": _OLD,
    "bloom": _OLD | TIED,
    "falcon": _OLD | {"num_kv_heads": 1},
    "falcon:grouped": _OLD | {"num_kv_heads": 2, "new_decoder_architecture": True},
    "mamba": {"intermediate_size": 128},
    "falcon_mamba": {"intermediate_size": 128},
    "mamba2": HEAD | {"num_heads": 8, "n_groups": 1, "intermediate_size": 128, "chunk_size": 8},
    "lfm2": _LFM,
    "lfm2_moe": _LFM | _QWEN | {"num_dense_layers": 1},
    "cohere": TIED,
    "cohere2": _FOUR | TIED | {"rotary_pct": 1.0},
    "ernie4_5": HEAD,
    "ernie4_5_moe": {
        "moe_num_experts": 3,
        "moe_k": 2,
        "intermediate_size": 160,
        "moe_intermediate_size": 40,
    },
    "exaone4": {},
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD
    | {"num_experts": 3, "moe_topk": [2, 2], "moe_intermediate_size": [96, 96]}
    | {"num_shared_expert": [1, 1]},
    "jais2": {"num_key_value_heads": 4},
    "minimax_m2": HEAD | _LOCAL,
    "nemotron": {},
    "seed_oss": HEAD,
    "stablelm": {},
    "starcoder2": {},
}
_PUBLISHED = {
    "phimoe": {"architectures": ["PhiMoEForCausalLM"]},
    "minimax_m2": {"rotary_dim": 16, "scoring_func": "sigmoid"},
}


def build(name):
    """The model, with random gains and biases too, since ones and zeros would hide mistakes."""
    settings, auto = copy.deepcopy(MODELS[name]), transformers.AutoModelForCausalLM
    if "text_config" in settings:
        settings["text_config"] = text = SIZES | settings["text_config"]
        settings["tie_word_embeddings"] = text["tie_word_embeddings"]
        auto = transformers.AutoModelForImageTextToText
    else:
        settings = SIZES | settings
        settings = {k: v for k, v in settings.items() if v is not None or k not in SIZES}
    model = auto.from_config(transformers.AutoConfig.for_model(name.split(":")[0], **settings))
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith(("weight", "scale"))
        parameter.data.normal_(0.8 * is_gain, 0.1)
    return model.eval()


def save_as_published(model, folder):
    """Saves a model with the spellings of its maker's release, which the converter expects."""
    model.save_pretrained(folder)
    kind, path = model.config.model_type, folder / "config.json"
    config = json.loads(path.read_text()) | _PUBLISHED.get(kind, {})
    if kind == "granitemoehybrid":
        names = {"full_attention": "attention", "linear_attention": "mamba"}
        config["layer_types"] = [names.get(name, name) for name in config["layer_types"]]
    path.write_text(json.dumps(config))
    if kind == "qwen3_vl_moe":
        tensors = load_file(folder / "model.safetensors")
        stacks = {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}
        save_file(tensors | stacks, folder / "model.safetensors", {"format": "pt"})
    if kind.startswith("gemma"):  # its token table is cut to the tokenizer's size
        words = {"model": {"vocab": dict.fromkeys(range(VOCABULARY))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(words))
    return folder


def is_language(name):
    return not any(word in name for word in ("visual", "vision", "multi_modal"))


def adapt(model, folder):
    """Saves a LoRA of the language layers, experts and routers, and returns PEFT's merge of it."""
    refused = ("out_proj",) * ("mamba" in model.config.model_type) + ("lm_head", "embed_out")
    layers = [
        name
        for name, module in model.named_modules()
        if type(module) is Conv1D or type(module).__name__ in ("Linear", "FalconLinear")
        if is_language(name) and not name.endswith(refused)
    ]
    stacks = {
        ".".join(name.split(".")[-2:])
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and ".experts." in name
    }
    config = peft.LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules=layers,
        target_parameters=sorted(stacks),
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    wrapped = peft.get_peft_model(model, config)
    for name, parameter in wrapped.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.15)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return wrapped.merge_and_unload().eval()


def run(model, *options):
    """The tokens of a prompt, and llama.cpp's logits for the next one."""
    if not (program := shutil.which("llama-debug")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp is not installed")
    folder = model.with_suffix(".logits")
    command = [program, "-m", model, "-p", "Folded,twice", "-c", 64, "-t", 1, "--no-warmup"]
    command += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--fit", "off"]
    command += ["--save-logits", "--logits-output-dir", folder, *options]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert not done.returncode, done.stderr[-1500:]
    stem = folder / f"llamacpp-{model.stem}"
    tokens, logits = np.fromfile(f"{stem}-tokens.bin", "int32"), np.fromfile(f"{stem}.bin", "f4")
    return torch.tensor(tokens).long(), torch.tensor(logits)


def logits_of(model, tokens):
    with torch.no_grad():
        return model(input_ids=tokens[None], use_cache=False).logits[0, -1]


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())
