"""Tells the entries of a header that loaders need from those that `--strip` takes out."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from lorafold.adapters.metadata import DIFFUSERS_CONFIGS, RECIPE
from lorafold.adapters.trigger_words import trigger_keys
from lorafold.publishing.credentials import has_credential
from lorafold.publishing.paths import has_path, has_rooted_path, is_path_setting, last_part, without
from lorafold.quantisation.comfy_markers import HEADER_KEY, MODELOPT_HEADER_KEY
from lorafold.storage.shards import Shard

TAG_COUNTS = "ss_tag_frequency"
# What a loader takes a scale, a method, a family or a quantisation from.
_NEEDED = {DIFFUSERS_CONFIGS, HEADER_KEY, MODELOPT_HEADER_KEY} | set(
    """format alpha lora_alpha config tensor_names ss_network_module ss_network_args ss_v2
    ss_base_model_version modelspec.architecture modelspec.prediction_type modelspec.timestep_range
    """.split()
)
_NEEDED_IN_GGUF = re.compile(
    r"general\.(architecture|type|alignment|file_type|quantization_version)$"
    r"|(tokenizer|split|adapter|clip|comfy|prism)\."
)
# These match a key's words in lower case, joined by underscores.
_PRIVATE = re.compile(
    r"""(^|_)(datasets?|comments?|workflow|wandb|secret|password|tag_frequency|bucket_info)(_|$)
    |(^|_)(tags|captions|prompts?|notes?|dirs?|directory|folders?|files?|filenames?|paths)$
    |(^|_)(?<!name_or_)path$
    |(^|_)(user|user_?name|host|host_?name|e_?mail|session_id|api_key)$
    |(^|_)(hf|hugging_?face|hub|api|auth|access)_token$
    |(^|_)(ot|train|training)_(config|args|arguments|data|images)$|^(tag|caption)$""",
    re.VERBOSE,
)
_SETTING = re.compile(r"true|false|none|[-+\d.e]+", re.IGNORECASE)
_NEVER_A_SETTING = re.compile(r"dataset|comment|session|password|secret")
_OF_A_PATTERN = re.compile(r"[*|^$]")
_GGUF_NAME = "general.name"  # llama.cpp tells some tokenizers by a word in it


def is_needed(key: str, shard: Shard) -> bool:
    """Tells whether a file may load wrongly, or not at all, without that entry of its header."""
    if shard.header is not None:
        architecture = shard.header.get("general.architecture")
        is_of_model = architecture is not None and key.startswith(f"{architecture.value}.")
        return is_of_model or bool(_NEEDED_IN_GGUF.match(key)) or key == "config"
    # safetensors notes a tied tensor under its own name, and torchao a quantised one's settings.
    is_of_tensor = shard.metadata.get(key) in shard.tensors or key.endswith((".weight", ".bias"))
    return key in _NEEDED or is_of_tensor


def stripped(entries: Mapping[str, object], shard: Shard) -> dict[str, object]:
    """Returns a header without paths, credentials, lists of data and tags, and comments.

    An entry that holds JSON loses only its private fields, and one that loaders need only its
    paths and credentials. Trigger words and the recipe stay.
    """
    texts = {key: value for key, value in entries.items() if isinstance(value, str)}
    triggers = set(trigger_keys(texts)) - {TAG_COUNTS}
    kept = {}
    for key, value in entries.items():
        if _always_stays(key):
            kept[key] = value
        elif is_needed(key, shard):
            kept[key] = _cleaned(value, is_needed=True)
        elif key == _GGUF_NAME and has_path(str(value)):
            kept[key] = last_part(str(value))
        elif key in triggers or not _is_private_key(key, value):
            cleaned = _cleaned(value, is_needed=False)
            kept |= {} if _is_private_value(cleaned) else {key: cleaned}
    return kept


def still_private(entries: Mapping[str, object]) -> list[str]:
    """Returns the keys whose values have a path or a credential, as one that loaders need may."""
    texts = {k: v for k, v in entries.items() if isinstance(v, str) and not _always_stays(k)}
    return [key for key, text in texts.items() if has_rooted_path(text) or has_credential(text)]


def _always_stays(key: str) -> bool:
    return key == RECIPE or key.startswith("tokenizer.")


def _is_private_key(key: str, value: object) -> bool:
    """Tells whether a name is that of a private note. A switch or a number seldom is one."""
    words = re.sub(r"[^a-z\d]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key).lower())
    is_setting = _SETTING.fullmatch(str(value)) and not _NEVER_A_SETTING.search(words)
    return has_path(key) or bool(_PRIVATE.search(words) and not is_setting)


def _is_private_field(key: str, value: object) -> bool:
    return _is_private_key(key, value) or (isinstance(value, str) and _is_private_value(value))


def _is_private_setting(key: str, value: object) -> bool:
    """Tells whether a field that a loader may read has to go. A pattern only looks like a path."""
    is_rooted = isinstance(value, str) and has_rooted_path(value)
    is_path = is_rooted and not _OF_A_PATTERN.search(str(value))
    return is_path or is_path_setting(key, value) or has_credential(value)


def _is_private_value(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_private_value, value))
    return has_credential(value) or (isinstance(value, str) and has_path(value))


def _cleaned(value: object, *, is_needed: bool) -> object:
    """Returns a text of JSON without its private fields, and any other value as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(value)
            cleaned = without(parsed, _is_private_setting if is_needed else _is_private_field)
            return value if cleaned == parsed else json.dumps(cleaned)
    return value
