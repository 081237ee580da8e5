"""Write SmolLM2-135M in 4-bit formats, and decode those without lorafold."""

import json
import shutil
from pathlib import Path

from benchmarks import measure, shrink

GROUP = 32
HEAD_WIDTH = 64
LLAMA_QUANTIZE = {"q4_0": ([], "Q4_0"), "q4_k": (["--tensor-type", "ffn_down=q4_k"], "Q4_K_M")}


def base(work: Path, source: Path, name: str) -> Path:
    """Return the model as int4, mlx, f16, q4_0 or q4_k, which is written on first use."""
    path = work / (f"base-{name}" if name in ("int4", "mlx") else f"base-{name}.gguf")
    if path.exists():
        return path
    if name == "int4":
        write_int4(source, path)
    elif name == "mlx":
        import mlx_lm

        mlx_lm.convert(str(source), str(path), quantize=True, q_group_size=GROUP, dtype="float16")
    elif name == "f16":
        from tests.support import quantised

        quantised.save_model(path, shrink.load(source), quantised.Type.F16, vocabulary=source)
    else:
        options, kind = LLAMA_QUANTIZE[name]
        measure.run(["llama-quantize", *options, base(work, source, "f16"), path, kind, 1])
    return path


def write_int4(source: Path, folder: Path) -> None:
    """Round the projections to symmetric int4, with compressed-tensors' scales and packing."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        groups = tensors.pop(name).float().unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(2) / 7.5).bfloat16()
        codes = (groups / scales[..., None]).round().clamp(-8, 7).add(8).byte().flatten(1)
        tensors[f"{name}_packed"] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
        tensors |= {f"{name}_scale": scales, f"{name}_shape": torch.tensor(codes.shape)}
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "weights": weights | {"group_size": GROUP}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings |= {"quantization_status": "compressed", "config_groups": {"group_0": group}}
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = settings | {"ignore": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))


def decoded(path: Path) -> dict:
    """Return a model's weights in float32, under transformers' names."""
    import torch
    from safetensors.torch import load_file

    if path.is_file():
        return decoded_gguf(path)
    tensors = load_file(path / "model.safetensors")

    def codes(key: str):
        pairs = tensors.pop(key).view(torch.uint8)
        return torch.stack([pairs & 15, pairs >> 4], 2).view(len(pairs), -1, GROUP).float()

    for layer in [key.removesuffix("_packed") for key in tensors if key.endswith("_packed")]:
        del tensors[f"{layer}_shape"]
        values = (codes(f"{layer}_packed") - 8) * tensors.pop(f"{layer}_scale")[..., None]
        tensors[layer] = values.flatten(1)
    for layer in [key.removesuffix(".scales") for key in tensors if key.endswith(".scales")]:
        scales, biases = (
            tensors.pop(f"{layer}.{part}")[..., None] for part in ("scales", "biases")
        )
        tensors[f"{layer}.weight"] = (codes(f"{layer}.weight") * scales + biases).flatten(1)
    return {name: tensor.float() for name, tensor in tensors.items()}


def nearest(folder: Path, updates: dict) -> dict:
    """Return an int4 model's weights with updates added, and rounded under its own scales."""
    from safetensors.torch import load_file

    weights, stored = decoded(folder), load_file(folder / "model.safetensors")
    for name, update in updates.items():
        scales = stored[f"{name}_scale"].float().repeat_interleave(GROUP, 1)
        weights[name] = ((weights[name] + update) / scales).round().clamp(-8, 7) * scales
    return weights


def decoded_gguf(path: Path) -> dict:
    import gguf
    import torch

    outer = {"token_embd": "embed_tokens", "output_norm": "norm"}
    inner = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    inner |= {f"attn_{own}": f"self_attn.{own[0]}_proj" for own in ("q", "k", "v", "output")}
    inner |= {f"ffn_{own}": f"mlp.{own}_proj" for own in ("gate", "up", "down")}
    weights = {}
    for tensor in gguf.GGUFReader(path).tensors:
        *block, role, _ = tensor.name.split(".")
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if role in ("attn_q", "attn_k"):  # llama.cpp interleaves the two halves of each head
            values = values.unflatten(0, (-1, HEAD_WIDTH // 2, 2)).transpose(1, 2).flatten(0, 2)
        if block or role in outer:
            name = f"layers.{block[1]}.{inner[role]}" if block else outer[role]
            weights[f"model.{name}.weight"] = values
    return weights
