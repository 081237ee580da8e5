"""Tiny real transformers models, PEFT adapters on them, and checks of a merged folder.

The expected output of a merge is that of the unmerged adapter running in PEFT. PEFT's own merge
is never the oracle, since it is wrong for several of the cases under test.
"""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import Conv1d
from safetensors.torch import load_file, save_file

PREFIX = "base_model.model."
VOCAB = 40
HIDDEN = 16
RANK = 3
ALPHA = 5

_STACK = {
    "hidden_size": HIDDEN,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEXT = _STACK | _TOKENS | {"max_position_embeddings": 32}
_DECODER = _TEXT | {"num_key_value_heads": 1, "tie_word_embeddings": False}
_MOE = _DECODER | {"num_experts_per_tok": 2, "head_dim": 8}
_QWEN_MOE = _MOE | {"num_experts": 4, "moe_intermediate_size": 12}
_VISION = _STACK | {"image_size": 8, "patch_size": 4}
_SEQ2SEQ = _TOKENS | {"d_model": HIDDEN, "decoder_start_token_id": 1}
_BART = _SEQ2SEQ | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
}
_IMAGE_TOKEN = VOCAB - 1
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}

# Model type: its usual task, and a config.
FAMILIES = {
    "llama": ("CausalLM", _DECODER),
    "gpt2": ("CausalLM", _TOKENS | {"n_embd": HIDDEN, "n_layer": 2, "n_head": 2}),
    "gpt_neox": ("CausalLM", _TEXT),
    "qwen2_moe": ("CausalLM", _QWEN_MOE | {"shared_expert_intermediate_size": 20}),
    "qwen3_moe": ("CausalLM", _QWEN_MOE),
    "mixtral": ("CausalLM", _MOE | {"num_local_experts": 4}),
    "granitemoe": ("CausalLM", _MOE | {"num_local_experts": 4}),
    "gpt_oss": ("CausalLM", _MOE | {"num_local_experts": 4, "max_position_embeddings": 131072}),
    "bert": ("MaskedLM", _TEXT),
    "roberta": ("MaskedLM", _TEXT),
    "nomic_bert": ("MaskedLM", _TEXT),
    "distilbert": ("MaskedLM", _TOKENS | {"dim": HIDDEN, "hidden_dim": 24, "n_heads": 2}),
    "t5": ("Seq2SeqLM", _SEQ2SEQ | {"d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 2}),
    "bart": ("Seq2SeqLM", _BART),
    "whisper": ("SpeechSeq2Seq", _BART | {"num_mel_bins": 6, "max_source_positions": 5}),
    "vit": ("ImageClassification", _VISION),
    "dinov2": ("ImageClassification", _VISION),
    "llava": (
        "ImageTextToText",
        {
            "text_config": _DECODER | {"model_type": "llama", "num_key_value_heads": 2},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": _IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
    ),
    "qwen2_vl": (
        "ImageTextToText",
        {
            "text_config": _DECODER | {"rope_parameters": _MROPE},
            "vision_config": {"depth": 2, "embed_dim": 16, "hidden_size": HIDDEN, "num_heads": 2}
            | {"patch_size": 2},
            "image_token_id": _IMAGE_TOKEN,
        },
    ),
}


@dataclass(frozen=True)
class Trained:
    """A saved adapter, and the model's output without and with it."""

    path: Path
    task: str
    before: torch.Tensor
    after: torch.Tensor


def auto_class(task):
    """`AutoModelFor<task>`, or `AutoModel` for the empty task."""
    return getattr(transformers, f"AutoModelFor{task}" if task else "AutoModel")


def build(family, task=None, **changes):
    """A float32 model in which every parameter, biases and norms too, is distinct."""
    usual, config = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(config | changes))
    model = auto_class(usual if task is None else task).from_config(config)
    for parameter in model.parameters():
        noise = 0.2 * torch.randn_like(parameter)
        parameter.data = noise if parameter.ndim > 1 else parameter.data + noise
    return model.eval()


def save_base(folder, family, task=None, **changes):
    build(family, task, **changes).save_pretrained(folder)
    return folder


def load(folder, task, **options):
    """Load as a trainer would: a head that the folder lacks starts out random."""
    torch.manual_seed(1)
    return auto_class(task).from_pretrained(folder, dtype=torch.float32, **options).eval()


def reload(folder, task):
    """Load with the stock auto class, which must find every weight in the folder."""
    model, info = auto_class(task).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"], info["missing_keys"]
    assert not info["mismatched_keys"], info["mismatched_keys"]
    return model.eval()


def _inputs(config):
    random = torch.Generator().manual_seed(2)
    kind = config.model_type
    if kind in ("vit", "dinov2"):
        size = config.image_size
        return {"pixel_values": torch.randn(2, 3, size, size, generator=random)}
    # The last tokens of the vocabulary are among the inputs, so that added rows count.
    count = config.get_text_config().vocab_size
    ids = torch.tensor([[3, 7, 11, 5, 20, 9, count - 2, 2], [4, 30, 7, 8, count - 3, 13, 6, 2]])
    if kind == "whisper":
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": torch.randn(shape, generator=random), "decoder_input_ids": ids}
    if kind == "llava":
        ids[:, 1:5] = _IMAGE_TOKEN
        return {"input_ids": ids, "pixel_values": torch.randn(2, 3, 8, 8, generator=random)}
    if kind == "qwen2_vl":
        ids[:, 1] = _IMAGE_TOKEN
        return {
            "input_ids": ids,
            "mm_token_type_ids": (ids == _IMAGE_TOKEN).int(),
            "pixel_values": torch.randn(8, 24, generator=random),
            "image_grid_thw": torch.tensor([[1, 2, 2]] * 2),
        }
    if config.is_encoder_decoder:
        return {"input_ids": ids, "decoder_input_ids": ids.flip(0)}
    # A classifier with no padding token takes only one sequence at a time.
    return {"input_ids": ids[:1] if config.pad_token_id is None else ids}


@torch.no_grad()
def logits(model):
    """The logits on fixed inputs; for a headless model, the last hidden state."""
    output = model.eval()(**_inputs(model.config))
    return output["logits" if "logits" in output else "last_hidden_state"]


def lora(targets, **options):
    return LoraConfig(**{"target_modules": targets, "r": RANK, "lora_alpha": ALPHA} | options)


def attach(model, config, seed=3):
    """Wrap `model` in PEFT and move every trainable parameter, as training would."""
    torch.manual_seed(seed)
    wrapped = get_peft_model(model, config).eval()
    for module in wrapped.modules():
        if isinstance(module, Conv1d):  # Whisper reads the stride, which PEFT's wrapper hides.
            module.stride = module.base_layer.stride
    with torch.no_grad():
        for name, parameter in wrapped.named_parameters():
            if "lora_embedding_B" in name:
                parameter.mul_(0.2)  # It starts with unit variance, far above the other factors.
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return wrapped


def train(base, folder, config, task=None, *, model=None, seed=3, save=None, **options):
    """Save an adapter for the folder `base`, or for `model`, which was loaded from it."""
    if task is None:
        task = FAMILIES[read_config(base)["model_type"]][0]
    if model is None:
        model = load(base, task, **options)
    before = logits(model)
    wrapped = attach(model, config, seed)
    after = logits(wrapped)
    wrapped.save_pretrained(folder, **(save or {}))
    return Trained(folder, task, before, after)


def assert_logits(actual, expected, before, tolerance=1e-4):
    """`actual` is `expected`, and the adapter's effect is too large for that to be chance."""
    limit = tolerance * expected.abs().max().item()
    assert (expected - before).abs().max() > 20 * limit, "the adapter changes too little"
    torch.testing.assert_close(actual, expected, rtol=0, atol=limit)


def assert_merged(folder, adapter):
    """The folder behaves as base plus adapter. Returns the reloaded model."""
    model = reload(folder, adapter.task)
    assert_logits(logits(model), adapter.after, adapter.before)
    return model


def read_config(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit_config(folder, name="config.json", *, drop=(), **changes):
    config = read_config(folder, name) | changes
    (folder / name).write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


def edit_adapter_config(folder, **changes):
    edit_config(folder, "adapter_config.json", **changes)


def read_tensors(folder):
    """Every tensor of a model or adapter folder, by its name on disk."""
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def write_tensors(folder, tensors):
    """Overwrite the folder's only safetensors file."""
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, file, metadata={"format": "pt"})


def rename_tensors(folder, *replacements):
    """Apply (old, new) replacements in order to every name; each must occur."""
    tensors = read_tensors(folder)
    for old, new in replacements:
        assert any(old in name for name in tensors), f"no {old} in {list(tensors)}"
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    write_tensors(folder, tensors)


def changed_tensors(base, merged):
    """The names whose values differ between two folders, which must hold the same names."""
    old, new = read_tensors(base), read_tensors(merged)
    assert old.keys() == new.keys()
    return {name for name in old if not torch.equal(old[name], new[name])}


def deltas(folder, scale=ALPHA / RANK):
    """Each linear module's s·B·A in float64, by the name of the weight it belongs to."""
    tensors = read_tensors(folder)
    return {
        name.removeprefix(PREFIX).replace(".lora_A", ""): scale
        * (tensors[name.replace("lora_A", "lora_B")].double() @ down.double())
        for name, down in tensors.items()
        if name.endswith(".lora_A.weight")
    }


def logits_with(base, task, updates):
    """The base's logits with float64 `updates` added to the parameters they name."""
    model = load(base, task)
    for name, update in updates.items():
        parameter = model.get_parameter(name)
        parameter.data = (parameter.double() + update).float()
    return logits(model)
