"""GGUF files made and read by the gguf package, and llama.cpp's order of rows."""

import json

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType


def interleaved(rows, heads):
    return rows.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def in_gguf(state, config, architecture="llama"):
    """What llama.cpp's converter makes of a model's tensors."""
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, tensor in state.items():
        count = heads.get(name.split(".")[-2]) if architecture == "llama" else None
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            key = names.get_name(name, (".weight", ".bias"))
            tensors[key] = interleaved(tensor, count) if count else tensor
    return tensors


def write(path, tensors, architecture, kind=Type.F32, describe=None, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    if describe:
        describe(writer)
    for name, tensor in tensors.items():
        if tensor.dtype == torch.uint8:
            writer.add_tensor(name, tensor.numpy(), raw_dtype=kind)
        else:
            own = kind if tensor.ndim > 1 else Type.F32
            writer.add_tensor(
                name, gguf.quantize(tensor.detach().float().numpy(), own), raw_dtype=own
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_model(path, model, kind=Type.F32, architecture="llama", vocabulary=None, **options):
    """With the folder of a byte-pair tokenizer as `vocabulary`, llama.cpp can run it."""
    config = model.config

    def describe(writer):
        writer.add_file_type(7)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        if not vocabulary:
            writer.add_token_list([f"w{number}" for number in range(config.vocab_size)])
            return
        tokenizer = json.loads((vocabulary / "tokenizer.json").read_text("utf-8"))
        pairs, special = tokenizer["model"], {token["id"] for token in tokenizer["added_tokens"]}
        writer.add_token_types([3 if n in special else 1 for n in range(len(pairs["vocab"]))])
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(pairs["vocab"], key=pairs["vocab"].get))
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in pairs["merges"]])
        writer.add_bos_token_id(config.bos_token_id)
        writer.add_eos_token_id(config.eos_token_id)
        writer.add_add_bos_token(False)

    tensors = in_gguf(model.state_dict(), config, architecture)
    return write(path, tensors, architecture, kind, describe, **options)


def read(*paths):
    """Each tensor's values, and each one's type and bytes."""
    tensors = [tensor for path in paths for tensor in gguf.GGUFReader(path).tensors]
    values = {
        t.name: torch.tensor(np.array(gguf.dequantize(t.data, t.tensor_type))) for t in tensors
    }
    return values, {t.name: (t.tensor_type, t.data.tobytes()) for t in tensors}


def fields(path):
    """The header's entries, without the recipe, which every output gains."""
    found, others = gguf.GGUFReader(path).fields, ("GGUF.", "lorafold.")
    return {key: field.contents() for key, field in found.items() if not key.startswith(others)}


def contents(path):
    return fields(path), read(path)[1]
