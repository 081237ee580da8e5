"""Derives lorafold's record of the conversion mapping from the installed transformers.

HF_HUB_OFFLINE=1 python -m tests.support.conversions
"""

import json
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import transformers
from transformers import conversion_mapping
from transformers.models.auto import configuration_auto, modeling_auto

from lorafold.models.loading import recorded
from lorafold.models.loading.conversions import Operation
from tests.support import tiny

_AUTO = {
    "ForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "Backbone": modeling_auto.MODEL_FOR_BACKBONE_MAPPING_NAMES,
    "Model": modeling_auto.MODEL_MAPPING_NAMES,
}
_USUAL_KINDS = ("WeightRenaming", "WeightConverter", "PrefixChange")


def _operation(operation):
    described = Operation.of(operation)
    values = ((f.name, getattr(described, f.name), f.default) for f in fields(described))
    return {name: value for name, value, default in values if value != default}


def _rule(rule):
    kind = type(rule).__name__
    described = {
        "kind": kind not in _USUAL_KINDS and kind,
        "sources": rule.source_patterns,
        "targets": rule.target_patterns,
        "operations": [_operation(operation) for operation in getattr(rule, "operations", ())],
        "offset": getattr(rule, "offset", 0),
    }
    return {key: value for key, value in described.items() if value}


def rules():
    """Returns the rules by class or model type. Those seen before are given by their first key."""
    result, firsts = {}, {}
    for key, own in sorted(conversion_mapping._build_checkpoint_conversion_mapping().items()):
        described = [_rule(rule) for rule in own]
        first = firsts.setdefault(json.dumps(described), key)
        result[key] = described if first == key else first
    return result


def classes_with_rules():
    """Yields each class that has rules, or a sub-model that may have some."""
    keys, seen = rules().keys(), set()
    for model_type in sorted(configuration_auto.CONFIG_MAPPING_NAMES):
        package = configuration_auto.model_type_to_module_name(model_type)
        if package in seen:
            continue
        seen.add(package)
        folder = Path(transformers.__file__).parent / "models" / package
        for file in sorted(folder.glob("modeling_*.py")):
            text = file.read_text(encoding="utf-8")
            is_composite = any(word in text for word in ("from_config(", "load_backbone("))
            is_named = any(f"class {key}(" in text for key in keys if key[0].isupper())
            types = {
                name
                for name in configuration_auto.CONFIG_MAPPING_NAMES.keys() & keys
                if configuration_auto.model_type_to_module_name(name) == package
            }
            if is_composite or is_named or types:
                yield from _classes_in(f"transformers.models.{package}.{file.stem}")


def _classes_in(name):
    try:
        module = import_module(name)
    except ImportError:  # it needs a package that the tests do not install
        return
    for found in list(vars(module).values()):
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if is_model and found.__module__ == name and "PreTrained" not in found.__name__:
            yield found


def _config_keys(config, wanted):
    """Returns the keys that lead from a config to one within it, or None."""
    if config is wanted:
        return []
    for key in getattr(config, "sub_configs", ()):
        if (rest := _config_keys(getattr(config, key, None), wanted)) is not None:
            return [key, *rest]
    return None


def _sub_models(module, path=""):
    for name, child in module.named_children():
        if isinstance(child, transformers.PreTrainedModel):
            yield path + name, child
        else:
            yield from _sub_models(child, f"{path}{name}.")


def describe(model, classes):
    """Adds a model's class and those of its sub-models to `classes`."""
    parts = list(_sub_models(model))
    entry = {"type": model.config.model_type, "prefix": model.base_model_prefix}
    entry["parts"] = [
        [path, type(part).__name__, " ".join(_config_keys(model.config, part.config) or ())]
        for path, part in parts
    ]
    classes.setdefault(type(model).__name__, entry)
    for _, part in parts:
        describe(part, classes)


def derive():
    """Returns the record's tables. It builds some hundred classes, which takes minutes."""
    classes = {}
    for model_class in classes_with_rules():
        if model_class.__name__ not in classes:
            try:
                describe(tiny.outline(model_class), classes)
            except tiny.NotBuiltError as error:
                print(f"{model_class.__name__} is not built: {error}")
    auto = {}
    for kind, table in _AUTO.items():
        for model_type, name in table.items():
            if name in classes:
                auto.setdefault(model_type, {})[kind] = name
    return {"rules": rules(), "classes": classes, "auto": auto}


def write():
    """Writes the record with one entry on each line, so that a change is easy to review."""
    tables = [
        f'"{title}": {{\n'
        + ",\n".join(f'"{key}": {json.dumps(table[key])}' for key in sorted(table))
        + "\n}"
        for title, table in derive().items()
    ]
    text = ",\n".join([f'"transformers_version": "{transformers.__version__}"', *tables])
    Path(recorded.__file__).with_name("conversions.json").write_text(f"{{\n{text}\n}}\n")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    write()
