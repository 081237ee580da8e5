"""Write a tiny random Llama to DIR/base and a PEFT adapter for it to DIR/adapter, offline.

Try them with `lorafold merge DIR/base DIR/adapter -o DIR/merged`.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

HIDDEN, MLP, LAYERS, HEADS, VOCABULARY = 64, 128, 2, 4, 256
RANK, ALPHA = 8, 16
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN, HIDDEN),
    "self_attn.v_proj": (HIDDEN, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}


def noise(rows: int, columns: int) -> torch.Tensor:
    return 0.02 * torch.randn(rows, columns)


def write_base(folder: Path) -> None:
    weights = {
        "model.embed_tokens.weight": noise(VOCABULARY, HIDDEN),
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": noise(VOCABULARY, HIDDEN),
    }
    for layer in range(LAYERS):
        for name, shape in PROJECTIONS.items():
            weights[f"model.layers.{layer}.{name}.weight"] = noise(*shape)
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = torch.ones(HIDDEN)
    weights = {name: weight.bfloat16() for name, weight in weights.items()}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": False,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_adapter(folder: Path, base: Path) -> None:
    factors = {}
    for layer in range(LAYERS):
        for name, (rows, columns) in PROJECTIONS.items():
            module = f"base_model.model.model.layers.{layer}.{name}"
            factors[f"{module}.lora_A.weight"] = noise(RANK, columns)
            factors[f"{module}.lora_B.weight"] = noise(rows, RANK)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base.resolve()),
        "r": RANK,
        "lora_alpha": ALPHA,
        "target_modules": [name.rpartition(".")[2] for name in PROJECTIONS],
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(factors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", metavar="DIR", type=Path)
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    write_base(folder / "base")
    write_adapter(folder / "adapter", folder / "base")
    print(f"Wrote {folder / 'base'} and {folder / 'adapter'}")


if __name__ == "__main__":
    main()
