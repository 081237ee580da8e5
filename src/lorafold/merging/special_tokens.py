"""Keeps a merged model's settings in agreement with the tokenizer that an adapter brings.

Generation stops at the token that the generation config names, or in a GGUF file the header, and
not at the tokenizer's. So where training chose another end token, those have to follow.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from lorafold.adapters.companions import GENERATION_CONFIG
from lorafold.merging.planning import MergePlan
from lorafold.merging.side_files import SideFiles
from lorafold.models.model import CONFIG, updated
from lorafold.models.tokenizers import DEFAULT_TEMPLATE, Tokenizer, is_tokenizer_file
from lorafold.storage import gguf
from lorafold.storage.files import MemoryFile, json_bytes
from lorafold.storage.shards import GgufEntry
from lorafold.wording import some

_GGUF_ROLES = {"eos": "eos", "bos": "bos", "pad": "padding"}
_GGUF_TEMPLATE, _GGUF_TOKENS = "tokenizer.chat_template", "tokenizer.ggml.tokens"


def with_trained_tokens(plan: MergePlan, files: SideFiles) -> tuple[MergePlan, SideFiles]:
    """Returns the plan and the files with the special tokens of the adapter's tokenizer."""
    files = _with_bases_token_ids(files, plan)
    if not any(map(is_tokenizer_file, files.from_adapters)):
        return plan, files
    new, old = Tokenizer(files.merged), Tokenizer(files.of_base)
    numbers, warnings = _changed_tokens(new, old, plan)
    warnings += _missing_row_warnings(new, old, plan)
    plan = replace(plan, warnings=(*plan.warnings, *warnings))
    if plan.model.checkpoint.is_gguf:
        return _in_gguf(plan, new, numbers), files
    changes = plan.config_changes
    stated = {key: plan.model.setting(key) for key in (f"{role}_token_id" for role in numbers)}
    for key, value in _settings(stated, numbers, keeps_old_end=False).items():
        changes = updated(changes, plan.model.with_setting(key, value))
    if file := files.merged.get(GENERATION_CONFIG):
        fields = file.read_json()
        if fresh := _settings(fields, numbers, keeps_old_end=True):
            file = MemoryFile(file.label, json_bytes(fields | fresh))
            files = replace(files, merged={**files.merged, GENERATION_CONFIG: file})
    return replace(plan, config_changes=changes), files


def _with_bases_token_ids(files: SideFiles, plan: MergePlan) -> SideFiles:
    """Completes an adapter's generation config from the base's, so that generation still stops.

    One that transformers saved leaves out only defaults, and gets the base's token ids. One that
    was written by hand gets all that it lacks. Either keeps the base's end tokens beside its own.
    """
    if GENERATION_CONFIG not in files.from_adapters:
        return files
    file, old_file = files.merged[GENERATION_CONFIG], files.of_base.get(GENERATION_CONFIG)
    own, old = file.read_json(), old_file.read_json() if old_file else {}
    for key in (f"{role}_token_id" for role in (*_GGUF_ROLES, "decoder_start")):
        if old.get(key) is None and (number := plan.model.setting(key)) is not None:
            old[key] = number
    fields = dict(own)
    for key, value in old.items():
        is_wanted = key.endswith("_token_id") or "transformers_version" not in own
        if is_wanted and own.get(key) is None and not key.startswith("_"):
            fields[key] = value
    ends = _listed(fields.get("eos_token_id"))
    if lost := [number for number in _listed(old.get("eos_token_id")) if number not in ends]:
        fields["eos_token_id"] = ends + lost
    if fields == own:
        return files
    completed = MemoryFile(file.label, json_bytes(fields))
    return replace(files, merged={**files.merged, GENERATION_CONFIG: completed})


def _listed(token_ids: Any) -> list[Any]:
    return token_ids if isinstance(token_ids, list) else [token_ids] * (token_ids is not None)


def _missing_row_warnings(new: Tokenizer, old: Tokenizer, plan: MergePlan) -> Iterator[str]:
    """Names the tokens that training added to the tokenizer, but not to the token table."""
    size = plan.token_count
    if size is None or plan.model.checkpoint.is_gguf:  # whose vocabulary has a check of its own
        return
    special = {new.special_token(role) for role in _GGUF_ROLES}  # which have their own warning
    added = (text for text, number in new.added_tokens.items() if number >= size)
    if beyond := [text for text in added if text not in special and text not in old.added_tokens]:
        yield (
            f"the adapter's tokenizer has {some(beyond)}, for which the model's {size:,} token "
            "embeddings have no row, so text with them will fail; save the adapter with "
            "save_embedding_layers=True, or merge into the resized base"
        )


def _changed_tokens(
    new: Tokenizer, old: Tokenizer, plan: MergePlan
) -> tuple[dict[str, int], list[str]]:
    """Returns, by role, the numbers of the special tokens that are not those of the base."""
    numbers, warnings = {}, []
    size = plan.token_count
    for role in _GGUF_ROLES:
        if (text := new.special_token(role)) is None:
            continue
        number = new.token_id(text)
        if text == old.special_token(role) and number in (None, old.token_id(text)):
            continue
        if number is not None and (size is None or number < size):
            numbers[role] = number
        else:
            where = "the header" if plan.model.checkpoint.is_gguf else GENERATION_CONFIG
            cause = (
                "has no id in its files"
                if number is None
                else "has no row in the model's embeddings"
            )
            warnings.append(
                f"the adapter's tokenizer has the {role} token {text}, which {cause}; check "
                f"{role}_token_id in the result's {where} and {CONFIG}"
            )
    return numbers, warnings


def _settings(
    stated: Mapping[str, Any], numbers: Mapping[str, int], keeps_old_end: bool
) -> dict[str, object]:
    """Returns the entries that have to change. Generation may stop at any of several tokens."""
    changes: dict[str, object] = {}
    for role, number in numbers.items():
        old = stated.get(key := f"{role}_token_id")
        listed = _listed(old)
        if number not in listed:
            is_list = role == "eos" and listed and (keeps_old_end or isinstance(old, list))
            changes[key] = [number, *listed] if is_list else number
    return changes


def _in_gguf(plan: MergePlan, tokenizer: Tokenizer, numbers: Mapping[str, int]) -> MergePlan:
    """Puts the chat templates and special tokens into the header. Its vocabulary stays."""
    checkpoint = plan.model.checkpoint
    header: dict[str, GgufEntry] = dict(checkpoint.shards[0].header or {})
    fresh: dict[str, GgufEntry] = {}
    if templates := tokenizer.chat_templates:
        header = {k: e for k, e in header.items() if not k.startswith(f"{_GGUF_TEMPLATE}.")}
        for name, text in templates.items():
            key = _GGUF_TEMPLATE if name == DEFAULT_TEMPLATE else f"{_GGUF_TEMPLATE}.{name}"
            fresh[key] = gguf.entry(key, text)
    for role, number in numbers.items():
        key = f"tokenizer.ggml.{_GGUF_ROLES[role]}_token_id"
        fresh[key] = gguf.entry(key, number, gguf.UINT32)
    changes = {k: e.value for k, e in fresh.items() if checkpoint.gguf_field(k) != e.value}
    warnings = plan.warnings
    if _GGUF_TOKENS in header:
        tokens = dict(enumerate(gguf.strings(header[_GGUF_TOKENS])))
        added = tokenizer.added_tokens.items()
        # llama.cpp's converter writes SentencePiece's mark for a space as a space.
        if unknown := [t for t, n in added if tokens.get(n) not in (t, t.replace("▁", " "))]:
            warnings += (
                f"the adapter's tokenizer has {some(unknown)}, which the vocabulary in "
                f"{checkpoint.label} lacks; merge into the safetensors original, then convert "
                "that with llama.cpp",
            )
    shards = (replace(checkpoint.shards[0], header=header | fresh), *checkpoint.shards[1:])
    model = replace(plan.model, checkpoint=replace(checkpoint, shards=shards))
    return replace(plan, model=model, config_changes=changes, warnings=warnings)
