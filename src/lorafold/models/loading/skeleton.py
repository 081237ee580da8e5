"""Asks the installed transformers for a model's parameters, and for how it loads a checkpoint."""

from __future__ import annotations

import copy
import logging
import re
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

from lorafold.deferred import install_command, torch, transformers
from lorafold.models.loading.conversions import Operation
from lorafold.models.loading.operations import converted, copied
from lorafold.models.loading.parameters import parameters_of
from lorafold.models.loading.strips import StoredLayout
from lorafold.models.model import CONFIG, Model
from lorafold.storage.tensors import TensorSpec

# Config entries by which a file could make transformers fetch or run other code.
_UNSAFE = re.compile(r"auto_map|custom_pipelines|quantization_config|.*_implementation.*")
_DEPTH = re.compile(r"(^|_)(layers?|blocks|depths?)$")
_MOST_LAYERS = 4096  # beyond the number of stored tensors
_MOST_LABELS = 1_000_000
_QUIET = threading.Lock()


class NoSkeletonError(Exception):
    """An error whose text is a clause that says why transformers cannot describe a model."""


class Skeleton:
    """One of transformers' models built without weights, to show its parameters and loading."""

    def __init__(self, model: Model, architecture: str | None = None) -> None:
        """Builds `architecture`, by default the config's own class. Raises `NoSkeletonError`."""
        self.architecture = architecture or model.architecture
        self._network, self._conversions = _built(model, self.architecture)
        self.parameters = parameters_of(self._network)

    @cached_property
    def modules(self) -> list[str]:
        """The path of every module, including those without parameters."""
        return [name for name, _ in self._network.named_modules(remove_duplicate=False)]

    def with_buffers(self, device: str) -> Any:
        """Builds the model again to be run: in float32, with its buffers, but with no weights."""
        config = copy.deepcopy(self._network.config)
        with _quietly(), parameters_on_meta():
            network = type(self._network)._from_config(
                config, dtype=torch.float32, experts_implementation="eager"
            )
        for module in network.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer if buffer.is_meta else buffer.to(device))
        return network

    def layouts(self, weights: Mapping[str, TensorSpec]) -> dict[str, StoredLayout]:
        """Says, for each parameter that a checkpoint has, which stored rows it is made of."""
        loading = import_module("transformers.core_model_loading")
        renamings, converters = self._rules()
        by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
        prefix, parameters = self._network.base_model_prefix, self.parameters
        found: dict[str, StoredLayout] = {}
        groups: dict[str, dict[str, list[str]]] = {}
        for stored in sorted(weights, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                stored, renamings, converters, prefix, parameters
            )
            if name not in parameters and stored in parameters:
                name, pattern = stored, None
            if name in parameters and pattern is None:
                found.setdefault(name, copied(stored, weights[stored].shape))
            elif name in parameters:
                groups.setdefault(name, {}).setdefault(pattern, []).append(stored)
        for first, group in groups.items():
            converter = by_pattern[next(iter(group))]
            sources = [name for p in converter.source_patterns for name in group.get(p, ())]
            patterns = converter.target_patterns
            targets = [first.replace(patterns[0], pattern) for pattern in patterns]
            found |= converted(
                [Operation.of(operation) for operation in converter.operations],
                {name: weights[name].shape for name in sources},
                {name: parameters[name].shape for name in targets if name in parameters},
                len(group),
                _head_counts(self._network.config),
            )
        return {name: found[name] for name in parameters if name in found}

    def misread_by_peft(self, modules: list[str]) -> list[str]:
        """Lists the modules whose factors PEFT loses, by renaming their keys a second time."""
        mapping = import_module("transformers.conversion_mapping")
        if mapping.get_checkpoint_conversion_mapping(self._network.config.model_type) is None:
            return []
        renamings, _ = self._rules()
        misread = []
        for module in modules:
            key = renamed = f"{module}.lora_A.weight"
            for renaming in renamings:
                renamed, _ = renaming.rename_source_key(renamed)
            if not key.endswith(renamed):  # PEFT undoes the loss of a prefix
                misread.append(module)
        return misread

    def _rules(self) -> tuple[list[Any], list[Any]]:
        """Returns new copies of the renamings and the converters, since some keep state."""
        rules = copy.deepcopy(self._conversions)
        converters = [rule for rule in rules if hasattr(rule, "operations")]
        return [rule for rule in rules if rule not in converters], converters


def _head_counts(config: Any) -> dict[str, Any]:
    """Returns the numbers of heads of a config and its sub-configs, under their usual name."""
    settings, heads = vars(config), "num_attention_heads"
    parts = {key: _head_counts(settings[key]) for key in config.sub_configs if settings.get(key)}
    return parts | {heads: settings.get(config.attribute_map.get(heads, heads), 1)}


def other_classes(model: Model, task: str | None) -> list[str]:
    """Names the classes besides its own that a trainer may have loaded a model as."""
    tables = {
        "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
        "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
        "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
        "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
        "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    }
    auto = import_module("transformers.models.auto.modeling_auto")
    wanted = [tables.get(task or "", "MODEL_MAPPING_NAMES"), "MODEL_MAPPING_NAMES"]
    names = [getattr(auto, table).get(model.model_type) for table in wanted]
    return [n for n in dict.fromkeys(names) if isinstance(n, str) and n != model.architecture]


def _built(model: Model, architecture: str) -> tuple[Any, list[Any]]:
    """Returns the model on the meta device, and its conversion mapping."""
    if not model.model_type or not architecture or model.checkpoint.is_gguf:
        raise NoSkeletonError(f"{model.label} has no {CONFIG} that names its model type and class")
    try:
        mapping = import_module("transformers.conversion_mapping")
    except ImportError:
        raise NoSkeletonError(
            f"transformers 5 is not installed (`{install_command('calibrate')}` adds it)"
        ) from None
    try:
        with _quietly():
            model_class: Any = getattr(transformers, architecture, None)
            is_model = isinstance(model_class, type) and issubclass(
                model_class, transformers.PreTrainedModel
            )
            if not is_model or model.model_type not in transformers.CONFIG_MAPPING:
                raise NoSkeletonError(f"the installed transformers has no {architecture}")
            settings = _safe(model.config, len(model.weights))
            config = transformers.CONFIG_MAPPING[model.model_type].from_dict(settings)
            if not isinstance(config, model_class.config_class):
                config = config.get_text_config()
            with torch.device("meta"):
                network = model_class(config)
            return network, mapping.get_model_conversion_mapping(network)
    except NoSkeletonError:
        raise
    except Exception as error:  # its validators and constructors share no base class
        cause = " ".join(str(error).split())[:200]
        raise NoSkeletonError(
            f"transformers cannot build {architecture} from the {CONFIG} of {model.label} ({cause})"
        ) from error


def _safe(config: Mapping[str, Any], tensor_count: int) -> dict[str, Any]:
    """Copies a config without what selects code, and refuses one that asks for a download."""
    if config.get("backbone") and not config.get("backbone_config"):
        raise ValueError("its backbone is defined elsewhere")
    safe = {}
    for key, value in config.items():
        counts = [n for n in (value if isinstance(value, list) else [value]) if type(n) is int]
        most = _MOST_LABELS if key == "num_labels" else tensor_count + _MOST_LAYERS
        is_count = key == "num_labels" or (_DEPTH.search(key) and "_per_" not in key)
        if is_count and max(counts, default=0) > most:
            raise ValueError(f"{key} is more than the weights can hold")
        if key == "architecture" and ":" in str(value):  # timm's way to name a Hub repository
            raise ValueError("its architecture is defined elsewhere")
        if not _UNSAFE.fullmatch(key):
            is_labels = key in ("id2label", "label2id")  # whose keys are no settings
            safe[key] = copy.copy(value) if is_labels else _decoded(value, tensor_count)
    return safe


def _decoded(value: Any, tensor_count: int) -> Any:
    """Copies a config's value. transformers writes infinity as `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return [_decoded(item, tensor_count) for item in value]
    if isinstance(value, dict):
        return float(value["__float__"]) if "__float__" in value else _safe(value, tensor_count)
    return value


@contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Puts the parameters of the models that this thread builds on the meta device.

    They take no memory there, while buffers, such as RoPE's frequencies, are still computed.
    """
    our_thread = threading.get_ident()

    def to_meta(module: object, name: str, parameter: torch.Tensor) -> Any:
        if threading.get_ident() != our_thread:  # the hook also sees the caller's other threads
            return None
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with (
        torch.random.fork_rng([]),
        torch.nn.modules.module.register_module_parameter_registration_hook(to_meta),
    ):
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """Holds back transformers' remarks on a config, which are about running the model."""
    with _QUIET, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity(logging.CRITICAL)
        try:
            yield
        finally:
            transformers.logging.set_verbosity(verbosity)
