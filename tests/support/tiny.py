"""Builds a very small model of any class in transformers, from its default config."""

import contextlib
import re
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto

_DEPTH = re.compile(r"(n|num)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth")
# The most that a setting may be, by the first regex that fits its name.
_CAPS = {
    r"(n|topk)_group|first_k_dense_replace": 1,
    r"num_experts_per_tok|moe_(top)?k|top_k_experts": 2,
    r"num_key_value_heads": 2,
    r".*(^|_)(n|num|attention|key|value)_heads?|(.*_)?(n|num)_(\w+_)?experts": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 6,
    r"(.*_)?head_dim|d_kv|d_head|hidden_size_per_layer_input": 12,
    r"(moe|shared|expert)_.*(intermediate|hidden)_size|k?[qv]_lora_rank": 20,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_?ff|[nd]_inner|(mlp|hidden)_dim": 40,
    r"(\w+_)?hidden_size|d_model|n_embd|(emb(ed)?_)?dim|embedding_size|\w*(proj\w*|output)_dim": 48,
    r".*token_(id|index)": 199,
    r"vocab_size.*|unpadded_vocab_size": 200,
}
_DERIVED = ("out_features", "out_indices", "stage_names")
_BACKBONE = {
    "model_type": "resnet",
    "depths": [1] * 4,
    "hidden_sizes": [8] * 4,
    "embedding_size": 8,
}
# Values for the settings that some default configs leave empty, though their models need them.
_NEEDED = {
    "head_dim": 12,
    "vocab_size": 200,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "vocabulary_map": {},
}
_MOST_PARAMETERS = 30_000_000
# The class of a model type is that of the first of these tasks that it has.
_TASKS = """IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM CTC
    AUDIO_CLASSIFICATION IMAGE_CLASSIFICATION OBJECT_DETECTION SEMANTIC_SEGMENTATION""".split()


def _usual_classes():
    classes = {}
    for task in _TASKS:
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            classes.setdefault(model_type, name if isinstance(name, str) else name[0])
    return dict(sorted(classes.items()))


USUAL_CLASSES = _usual_classes()


class NotBuiltError(Exception):
    """Says why transformers gives no small model of a class."""


def _smaller(settings, depth, is_narrow):
    """Returns a config's settings with at most `depth` blocks, and if asked with narrow layers."""
    depths = [v for k, v in settings.items() if _DEPTH.fullmatch(str(k)) and type(v) is int]
    has_stages = "depths" in settings  # whose widths follow from one another
    if settings.get("model_type") == "timm_backbone":  # the tests do not install timm
        return _BACKBONE | {"out_indices": settings["out_indices"]}
    result = {key: value for key, value in settings.items() if has_stages or key not in _DERIVED}
    for key, value in result.items():
        is_list = isinstance(value, list | tuple)
        if value is None and key in _NEEDED:
            result[key] = _NEEDED[key]
        elif key == "per_layer_config" and depth and value:
            result[key] = {depth - 1: list(value.values())[-1]}
        elif isinstance(value, dict) and "label" not in str(key):
            result[key] = _smaller(value, depth, is_narrow)
        elif key == "depths" and is_list:
            result[key] = [1] * len(value)
        elif has_stages:
            continue
        elif is_list and depth and len(value) > depth and len(value) in depths:
            result[key] = [*value[: depth - 1], value[-1]]  # the last block is often special
        elif type(value) is int and _DEPTH.fullmatch(str(key)):
            result[key] = min(value, depth or value)
        elif type(value) is int and is_narrow:
            caps = (cap for regex, cap in _CAPS.items() if re.fullmatch(regex, str(key)))
            result[key] = min(value, next(caps, value))
    return result


def outline(model_class, most=float("inf")):
    """Builds a class without weights, from the smallest variant of its config that works."""
    errors = []
    for variant in ((2, True), (4, True), (None, True), (2, False), None):
        try:
            with warnings.catch_warnings(action="ignore"), torch.device("meta"):
                config = model_class.config_class()
                if variant:
                    config = type(config).from_dict(_smaller(config.to_dict(), *variant))
                model = model_class(config)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {' '.join(str(error).split())[:100]}")
            continue
        if model.num_parameters() <= most:
            return model
        errors.append(f"it keeps {model.num_parameters():,} parameters")
    raise NotBuiltError(errors[0])


def model_class(name):
    """Returns one of transformers' model classes, unless it needs a package that is absent."""
    with contextlib.suppress(Exception):
        found = getattr(transformers, name)
        if issubclass(found, transformers.PreTrainedModel):
            return found
    raise NotBuiltError(f"{name} cannot be imported")


def build(model_type):
    """Returns a small model with random weights, of the class that a model type is known for."""
    outlined = outline(model_class(USUAL_CLASSES[model_type]), _MOST_PARAMETERS)
    torch.manual_seed(0)
    return type(outlined)(outlined.config).float()
