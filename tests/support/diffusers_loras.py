"""LoRAs as diffusers trains, saves, loads and fuses them."""

import copy
import json
import re

import torch
from diffusers.loaders.lora_base import LoraBaseMixin
from diffusers.utils.peft_utils import recurse_remove_peft_layers
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.utils import get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file

FILE = "pytorch_lora_weights.safetensors"


def trained(model, layers, **settings):
    """A copy of the model with non-zero factors on those layers, of mixed ranks and alphas."""
    model, exact = copy.deepcopy(model), [f"^{re.escape(name)}" for name in layers]
    config = LoraConfig(
        r=2,
        lora_alpha=3,
        target_modules="|".join(map(re.escape, layers)),
        rank_pattern=dict.fromkeys(exact[1:12:3], 3),
        alpha_pattern=dict.fromkeys(exact[1:12:4], 5),
        **settings,
    )
    model.add_adapter(config)
    torch.manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_magnitude" in name:
                parameter.mul_(1 + torch.rand_like(parameter) / 4)
            elif ".lora_" in name:
                parameter.normal_(0, 0.2)
    return model


def save(folder, **components):
    """One file for several components, as a pipeline's `save_lora_weights` writes it."""
    LoraBaseMixin._save_lora_weights(
        save_directory=folder,
        lora_layers={name: get_peft_model_state_dict(own) for name, own in components.items()},
        lora_metadata={n: own.peft_config["default"].to_dict() for n, own in components.items()},
    )
    return folder / FILE


def fused(model):
    """The weights once the model's adapter is fused into them, which uses the model up."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.merge()
    return recurse_remove_peft_layers(model).state_dict()


def load(path, mixin, **components):
    """Copies of the components with the file loaded, by a pipeline's loader or else their own.

    Every tensor of the file has become a parameter, and every factor has come from the file.
    """
    components = copy.deepcopy(components)
    if mixin:
        absent = dict.fromkeys(mixin._lora_loadable_modules)
        state = absent | components | {"components": components, "hf_device_map": None}
        type("Pipeline", (mixin,), state)().load_lora_weights(path.parent, weight_name=path.name)
    else:
        for name, model in components.items():
            model.load_lora_adapter(path.parent, weight_name=path.name, prefix=name)
    parameters = (pair for model in components.values() for pair in model.named_parameters())
    loaded = [tensor for name, tensor in parameters if ".lora_" in name]
    assert _fingerprints(loaded) == _fingerprints(load_file(path).values())
    return components


def content(path):
    """All that a loader reads from a file, in a form that can be compared."""
    with safe_open(path, "pt") as file:
        config = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    tensors = {key: (t.shape, *_fingerprints([t])) for key, t in load_file(path).items()}
    return json.dumps([tensors, config], sort_keys=True)


def _fingerprints(tensors):
    return sorted(hash(tensor.detach().float().numpy().tobytes()) for tensor in tensors)
