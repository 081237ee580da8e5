"""Fine-tunes of tiny models that transformers rearranges on loading, and checks in PEFT."""

import re
import sys
import warnings

import peft
import torch
import transformers

from tests.support import models

_TEXT = models.FAMILIES["llama"][1]
_MAMBA = {"vocab_size": models.VOCAB, "hidden_size": models.HIDDEN, "num_hidden_layers": 1}
# Model type: its usual task, and a config. These add to `models.FAMILIES`.
FAMILIES = {
    "gte": ("MaskedLM", models.FAMILIES["bert"][1]),
    "laguna": (
        "CausalLM",
        models.FAMILIES["qwen2_moe"][1] | {"num_attention_heads_per_layer": [2, 2]},
    ),
    "llama4_text": (
        "CausalLM",
        _TEXT | {"head_dim": 8, "num_local_experts": 3, "intermediate_size_mlp": 20},
    ),
    "mamba": ("CausalLM", _MAMBA | {"state_size": 4, "time_step_rank": 5}),
    "molmo2_text": ("", _TEXT | {"head_dim": 8}),
}


def save_base(folder, family, **changes):
    """Saves a model in its published layout, and returns it as loaded from there."""
    task, config = (models.FAMILIES | FAMILIES)[family]
    torch.manual_seed(0)
    model = models.auto_class(task).from_config(
        transformers.AutoConfig.for_model(family, **config | changes)
    )
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder).eval()


@torch.no_grad()
def fine_tune(model, pattern=""):
    """Adds a rank of 2 to each parameter whose name matches, and to each expert in a stack."""
    for name, values in model.named_parameters():
        if not re.search(pattern, name):
            continue
        is_stack = values.ndim == 3 and "expert" in name
        for matrix in values if is_stack else [values.view(len(values), -1)]:
            matrix += 0.05 * torch.randn(len(matrix), 2) @ torch.randn(2, matrix.shape[1])
    return model


def in_peft(model, base, adapter):
    """Loads an adapter on the base, as `model`'s class. PEFT must find all that it expects."""
    loaded = type(model).from_pretrained(base)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|did not match)")
        return peft.PeftModel.from_pretrained(loaded, adapter).eval()


def assert_same_weights(actual, expected):
    """Checks that two models have the same parameters, to float32's rounding."""
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)


def notable(report):
    """Returns a report's warnings, but for those that only concern other runtimes."""
    return [warning for warning in report.warnings if "ranks are mixed" not in warning]


def hide_transformers(monkeypatch):
    """Makes the part of transformers that lorafold asks fail to import."""
    monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
