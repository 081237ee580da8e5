"""Adapters as other trainers write them, and checks of what each command makes of one."""

import json
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import save_file

import lorafold
from tests.support import loading, models
from tests.support.models import ALPHA, PREFIX, RANK

SCALE = ALPHA / RANK
_TEXT = models.FAMILIES["llama"][1]
_QWEN35 = _TEXT | {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 5,
}
_CONFIGS = {name: config for name, (_, config) in (models.FAMILIES | loading.FAMILIES).items()} | {
    "phi3": _TEXT,
    "qwen2": _TEXT,
    "qwen3_5_text": _QWEN35,
}


def save_base(folder, family, stacked=False, **changes):
    """Saves a language model as it is published or, if `stacked`, as it is in memory."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **deepcopy(_CONFIGS[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_original_format=not stacked)
    return model.eval()


class Trainer:
    """Random factors under a trainer's names, and the model that they make of a base."""

    def __init__(self, model):
        self.model, self.tensors = deepcopy(model), {}

    def adapt(self, name, weight, shared=""):
        """Adds factors for a view of a weight as (out, in), or of a stack as (experts, out, in)."""
        *experts, outs, ins = weight.shape
        down = 0.2 * torch.randn(*([1] if shared == "A" else experts), RANK, ins)
        up = 0.2 * torch.randn(*([1] if shared == "B" else experts), outs, RANK)
        weight.data += (SCALE * up.double() @ down.double()).float()
        self.tensors[f"{PREFIX}{name}.lora_A.weight"] = down
        self.tensors[f"{PREFIX}{name}.lora_B.weight"] = up

    def save(self, folder):
        """Writes the factors as a PEFT folder."""
        folder.mkdir()
        save_file(self.tensors, folder / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
        text = json.dumps(config | {"target_modules": "all-linear"})
        (folder / "adapter_config.json").write_text(text)
        return folder


def assert_merges(base, adapter, expected):
    """The merged folder loads as the expected model, and `verify` and `inspect` agree."""
    merged = base.with_name("merged")
    lorafold.merge(base, adapter, merged, force=True)
    loading.assert_same_weights(type(expected).from_pretrained(merged), expected)
    assert lorafold.verify(merged, base, adapter).faithful
    assert lorafold.inspect(adapter, base=base).fit.fits


def assert_loads_in_peft(base, adapter, expected):
    """PEFT finds every factor that it expects, and they give the expected model."""
    loaded = loading.in_peft(expected, base, adapter)
    loading.assert_same_weights(loaded.merge_and_unload(), expected)


def assert_converts(base, adapter, expected, with_base=True):
    """`convert` and `combine` give folders with which PEFT makes the expected model."""
    out, options = base.with_name("converted"), {"base": base if with_base else None, "force": True}
    lorafold.convert(adapter, out, to="peft", **options)
    assert_loads_in_peft(base, out, expected)
    lorafold.combine([(adapter, 0.3), (adapter, 0.7)], out, **options)
    assert_loads_in_peft(base, out, expected)


def sampled(first, second, every):
    """Returns all pairs as test cases, of which all but one in `every` are left to the sweeps."""
    return [
        pytest.param(a, b, marks=[pytest.mark.sweep] * bool((i + j) % every))
        for i, a in enumerate(first)
        for j, b in enumerate(second)
    ]
