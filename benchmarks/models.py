"""Generate Llama-shaped bases and PEFT adapters that the stock libraries load.

Values are slices, at random offsets, of one pool of normal values, streamed to the file. So
generating takes about as long as a copy, in flat memory. Importing this module does not import
torch: `base` and `adapter` write in a child process, and reuse what an earlier run wrote.
"""

import json
import math
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import in_child, remove

STD = 0.02
POOL = 1 << 22
SHARD_BYTES = 2 * 10**9
DTYPES = {"bfloat16": ("BF16", 2), "float16": ("F16", 2), "float32": ("F32", 4)}
HEADS, KEY_VALUE_HEADS = 32, 8
EMBEDDING = "model.embed_tokens"
PEFT_PREFIX = "base_model.model."


class Noise(NamedTuple):
    """A tensor to generate: normal around zero, or within a few percent of a non-zero `mean`."""

    shape: tuple[int, ...]
    mean: float = 0.0


@dataclass(frozen=True)
class Llama:
    """The shape of a base with grouped-query attention and an untied head.

    With `experts`, it is a Mixtral, and `mlp` is the width of one expert.
    """

    hidden: int
    mlp: int
    layers: int
    vocabulary: int = 32_000
    dtype: str = "bfloat16"
    experts: int = 0

    @property
    def name(self) -> str:
        family = f"mixtral{self.experts}" if self.experts else "llama"
        return f"{family}-{self.hidden}-{self.mlp}-{self.layers}-{self.vocabulary}-{self.dtype}"

    def scaled(self, scale: float) -> "Llama":
        """Change depth and widths alike, to about `scale` times the bytes."""
        side = scale ** (1 / 3)
        return replace(
            self,
            hidden=max(1, round(self.hidden * side / 64)) * 64,
            mlp=max(1, round(self.mlp * side / 64)) * 64,
            layers=max(1, round(self.layers * side)),
            vocabulary=max(64, round(self.vocabulary * side**2)),
        )

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """Give the rows and columns of a layer's projections, by module name."""
        hidden, mlp, key_value = self.hidden, self.mlp, self.hidden // HEADS * KEY_VALUE_HEADS
        shapes = {
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (key_value, hidden),
            "self_attn.v_proj": (key_value, hidden),
            "self_attn.o_proj": (hidden, hidden),
        }
        experts = (f"block_sparse_moe.experts.{number}" for number in range(self.experts))
        mlps = [(f"{expert}.w1", f"{expert}.w3", f"{expert}.w2") for expert in experts]
        for gate, up, down in mlps or [("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")]:
            shapes |= {gate: (mlp, hidden), up: (mlp, hidden), down: (hidden, mlp)}
        return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}

    def tensors(self) -> dict[str, Noise]:
        """List every tensor of the model."""
        table, norm = Noise((self.vocabulary, self.hidden)), Noise((self.hidden,), mean=1.0)
        modules = {EMBEDDING: table}
        for layer in range(self.layers):
            modules |= {name: Noise(shape) for name, shape in self.projections(layer).items()}
            if self.experts:
                router = Noise((self.experts, self.hidden))
                modules[f"model.layers.{layer}.block_sparse_moe.gate"] = router
            modules[f"model.layers.{layer}.input_layernorm"] = norm
            modules[f"model.layers.{layer}.post_attention_layernorm"] = norm
        modules |= {"model.norm": norm, "lm_head": table}
        return {f"{name}.weight": tensor for name, tensor in modules.items()}


@dataclass(frozen=True)
class Lora:
    """An adapter on all projections, and optionally on the embedding table."""

    rank: int = 16
    dora: bool = False
    embedding: bool = False

    @property
    def name(self) -> str:
        return f"rank{self.rank}{'-dora' * self.dora}{'-embedding' * self.embedding}"

    @property
    def alpha(self) -> int:
        return 2 * self.rank

    def tensors(self, model: Llama) -> dict[str, Noise]:
        """List every tensor of the adapter. DoRA's magnitudes are near the merged rows' norms."""
        tensors = {}
        merged_variance = STD**2 + self.alpha**2 / self.rank * STD**4

        def add(module: str, down: str, up: str, rows: int, columns: int) -> None:
            tensors[f"{PEFT_PREFIX}{module}.{down}"] = Noise((self.rank, columns))
            tensors[f"{PEFT_PREFIX}{module}.{up}"] = Noise((rows, self.rank))
            if self.dora:
                norm = math.sqrt(columns * merged_variance)
                tensors[f"{PEFT_PREFIX}{module}.lora_magnitude_vector"] = Noise((rows,), norm)

        if self.embedding:
            add(EMBEDDING, "lora_embedding_A", "lora_embedding_B", model.hidden, model.vocabulary)
        for layer in range(model.layers):
            for module, shape in model.projections(layer).items():
                add(module, "lora_A.weight", "lora_B.weight", *shape)
        return tensors


def write_safetensors(path: Path, tensors: dict[str, Noise], dtype: str) -> None:
    """Stream generated tensors to a file. The file's name seeds the values."""
    import torch

    code, width = DTYPES[dtype]
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (shape, _) in tensors.items():
        start, end = end, end + math.prod(shape) * width
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    offsets = random.Random(path.name)
    generator = torch.Generator().manual_seed(offsets.getrandbits(32))
    pool = (torch.randn(2 * POOL, generator=generator) * STD).to(getattr(torch, dtype))
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape, mean in tensors.values():
            for left in range(math.prod(shape), 0, -POOL):
                values = pool.narrow(0, offsets.randrange(POOL), min(left, POOL))
                if mean:
                    values = mean * (1 + values)
                file.write(values.view(torch.uint8).numpy())


def write_base(folder: Path, model: Llama) -> None:
    """Write the shards, their index and config.json."""
    shards: list[dict[str, Noise]] = []
    total = room = 0
    for name, tensor in model.tensors().items():
        length = math.prod(tensor.shape) * DTYPES[model.dtype][1]
        if length > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        total, room = total + length, room - length
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_safetensors(folder / file, shard, model.dtype)
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": model.dtype,
        "hidden_size": model.hidden,
        "intermediate_size": model.mlp,
        "num_hidden_layers": model.layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_VALUE_HEADS,
        "vocab_size": model.vocabulary,
        "tie_word_embeddings": False,
    }
    if model.experts:
        config |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
        config["num_local_experts"] = model.experts
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def write_adapter(folder: Path, model: Llama, lora: Lora) -> None:
    """Write float32 factors, and a config that names the base beside this folder."""
    write_safetensors(folder / "adapter_model.safetensors", lora.tensors(model), "float32")
    targets = [*model.projections(0), *[EMBEDDING] * lora.embedding]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(folder.parent / model.name),
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "use_dora": lora.dora,
        "target_modules": list(dict.fromkeys(module.rpartition(".")[2] for module in targets)),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def generated(folder: Path, write: Callable[..., None], *arguments: object) -> Path:
    """Return `folder`, first filling it by `write(folder, *arguments)` in a child if it is new.

    The folder gets its name only when complete, so an interrupted run leaves nothing to reuse.
    """
    if not folder.exists():
        print(f"generating {folder}", file=sys.stderr)
        partial = folder.with_name(f"{folder.name}.partial")
        remove(partial)
        partial.mkdir(parents=True)
        in_child(write, partial, *arguments)
        partial.rename(folder)
    return folder


def base(work: Path, model: Llama) -> Path:
    """Return the folder of a base, generating it if need be."""
    return generated(work / model.name, write_base, model)


def adapter(work: Path, model: Llama, lora: Lora) -> Path:
    """Return the folder of an adapter for `model`, generating it if need be."""
    return generated(work / f"{model.name}-{lora.name}", write_adapter, model, lora)
