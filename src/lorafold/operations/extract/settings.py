"""Finds what a fine-tune has changed besides its weights: its config and the files beside it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from lorafold.adapters.companions import GENERATION_CONFIG, MODULES, same_content
from lorafold.errors import InputError
from lorafold.models.configs import changed_settings
from lorafold.models.model import Model
from lorafold.models.tokenizers import TEMPLATE, Tokenizer, tokenizer_files
from lorafold.storage.checkpoints import WEIGHTS_NAMES, is_weights_file
from lorafold.storage.files import File
from lorafold.wording import some

_BOOKKEEPING = re.compile(r"^_|version|cache|^output_|name_or_path|_class$|^pad")
_SENTENCE_TRANSFORMERS = re.compile(
    r"modules\.json|sentence_\w+_config\.json|config_sentence_transformers\.json|\d+_\w+/.*"
)
_OTHER_SETTINGS = re.compile(
    r"generation_config\.json|\w*processor_config\.json|added_tokens\.json"
    r"|scheduler/scheduler_config\.json"
)
# A trainer's state, and further copies of the model's own weights.
_NOT_TRAINED = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|model|pytorch_model"
    r"|diffusion_pytorch_model|tf_model|flax_model|rust_model|consolidated)\b.*"
    r"|(rng_state|random_states|optimizer|pytorch_model|model)_.*|.*\.(onnx|gguf|tflite).*"
)
_END_TOKEN = "eos_token_id"
_TOKEN_KEYS = frozenset({"added_tokens", "chat_template", "eos_token", "bos_token"})


def carried_files(tuned: Model) -> dict[str, File]:
    """Returns the files that go into a PEFT folder, where their loaders look for them."""
    files = _files(tuned)
    has_modules = MODULES in files
    return tokenizer_files(tuned.checkpoint) | {
        name: file
        for name, file in files.items()
        if name == GENERATION_CONFIG or (has_modules and _SENTENCE_TRANSFORMERS.fullmatch(name))
    }


def settings_warnings(base: Model, tuned: Model, carried: Mapping[str, File]) -> Iterator[str]:
    """Names each trained setting or file that will not take effect with the adapter."""
    old, files = _files(base), _files(tuned)
    changed = [name for name, file in files.items() if _is_changed(name, file, old.get(name), base)]
    if GENERATION_CONFIG in changed and GENERATION_CONFIG in carried:
        yield (
            f"{files[GENERATION_CONFIG].label} differs from the base's settings. It is copied "
            "beside the adapter, but PEFT does not read it; load it with "
            "GenerationConfig.from_pretrained"
        )
    if lost := [name for name in changed if name not in carried]:
        yield (
            f"the adapter does not hold {some(lost, 8)}, which {tuned.label} has changed or added; "
            "take them from there when you use it"
        )
    keys = changed_settings(base.config, tuned.config)
    old_ends, ends = (_token_ids(model.setting(_END_TOKEN)) for model in (base, tuned))
    if old_ends and ends and old_ends != ends and not ends <= _generation_ends(carried):
        if ends == {_end_token(carried)} != {_end_token(tokenizer_files(base.checkpoint))}:
            yield (
                f"{tuned.label} has another {_END_TOKEN} than the base. `lorafold merge` takes it "
                "from the tokenizer beside the adapter, but PEFT does not; pass it to generate()"
            )
        else:
            keys.append(_END_TOKEN)
    labels = tuned.config.get("id2label")
    if isinstance(labels, dict) and labels != base.config.get("id2label"):
        is_placeholder = all(name == f"LABEL_{index}" for index, name in labels.items())
        keys += [] if is_placeholder or not base.config else ["id2label"]
    if keys:
        yield (
            f"the two configs differ in {some(keys, 8)}, which no adapter holds; use the "
            "fine-tune's settings with it"
        )


def _token_ids(setting: object) -> set[int]:
    listed = setting if isinstance(setting, list) else [setting]
    return {number for number in listed if isinstance(number, int)}


def _generation_ends(files: Mapping[str, File]) -> set[int]:
    """Returns the tokens at which the generation config among the files stops."""
    file = files.get(GENERATION_CONFIG)
    return _token_ids(_settings(file).get(_END_TOKEN)) if file else set()


def _end_token(files: Mapping[str, File]) -> int | None:
    """Returns the number of the end token of the tokenizer among the files, if they show it."""
    with suppress(InputError):
        if text := (tokenizer := Tokenizer(files)).special_token("eos"):
            return tokenizer.token_id(text)
    return None


def _files(model: Model) -> dict[str, File]:
    """Returns the files in a model's folder that may have been trained, but for its weights."""
    checkpoint = model.checkpoint
    if not checkpoint.location or not checkpoint.is_folder:
        return {}
    own = {shard.name for shard in checkpoint.shards} | {checkpoint.index_name, *WEIGHTS_NAMES}
    names = [n for n in checkpoint.location.folder.names if n not in own and _may_be_trained(n)]
    return {name: file for name in names if (file := checkpoint.beside(name))}


def _may_be_trained(name: str) -> bool:
    if any(kind.fullmatch(name) for kind in (_SENTENCE_TRANSFORMERS, _OTHER_SETTINGS, TEMPLATE)):
        return True
    is_weights = "/" not in name and is_weights_file(name) and not _NOT_TRAINED.fullmatch(name)
    return is_weights or name in ("tokenizer.json", "tokenizer_config.json")


def _is_changed(name: str, file: File, old: File | None, base: Model) -> bool:
    """Tells whether a fine-tune's file says something else than the base's `old` one, if any."""
    if name == GENERATION_CONFIG and not old:  # transformers then reads the config instead
        return any(base.setting(k) != v for k, v in _settings(file).items() if v is not None)
    if TEMPLATE.fullmatch(name) and not old:  # earlier releases keep it in the tokenizer's config
        config = base.checkpoint.beside("tokenizer_config.json")
        template = str(config.read_json().get("chat_template")) if config else ""
        return template.encode().strip() != file.read().strip()
    if not old:  # releases differ in which of a tokenizer's files they write
        return "token" not in name or not tokenizer_files(base.checkpoint)
    if not name.endswith(".json") or name == MODULES:
        return not same_content(file, old)
    ours, theirs = _settings(file), _settings(old)
    if name.startswith("tokenizer"):
        return any(ours[key] != theirs[key] for key in _TOKEN_KEYS & ours.keys() & theirs.keys())
    keys = ours.keys() | theirs.keys() if name == GENERATION_CONFIG else ours.keys() & theirs.keys()
    return any(ours.get(key) != theirs.get(key) for key in keys)


def _settings(file: File) -> dict[str, Any]:
    """Returns the entries of a JSON file, without those that only record how it was saved."""
    try:
        return {k: v for k, v in file.read_json().items() if not _BOOKKEEPING.search(k)}
    except InputError:  # it is only compared, so any content will do
        return {"content": file.read()}
