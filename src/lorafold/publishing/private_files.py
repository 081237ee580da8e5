"""Takes a training run's state, and private values in configs and the card, out of a folder."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from lorafold import limits
from lorafold.adapters.companions import TRAINER_STATE
from lorafold.adapters.files import PEFT_CONFIG
from lorafold.errors import InputError
from lorafold.publishing.adapter_cards import without_local_names
from lorafold.publishing.credentials import has_credential
from lorafold.publishing.front_matter import card_text
from lorafold.publishing.paths import has_rooted_path, is_path_setting, without
from lorafold.publishing.stamps import CARD
from lorafold.storage.files import File, MemoryFile, json_bytes
from lorafold.wording import some

_LOGS = re.compile(r"trainer_(state|log)\.jsonl?$|events\.out\.tfevents\.|.*\.log$")
_HIDDEN = re.compile(r"(^|/)\.(?!git(attributes|ignore)$)[^/]*$")
_CONFIG = re.compile(r"(^|/)(\w*config|model_index)\.json$")
_TEXT = re.compile(r"\.(md|json|ya?ml|toml|txt|py|sh)$")
_VOCABULARY = re.compile(r"(^|/)(tokenizer|vocab|merges|added_tokens|chat_template)[^/]*$")
_BASE = "base_model_name_or_path"


def is_trainer_state(name: str) -> bool:
    """Tells whether a file belongs to a run's logs, optimiser or earlier checkpoints."""
    return bool(TRAINER_STATE.match(name) or _LOGS.match(name))


def is_private_file(name: str) -> bool:
    """Tells whether a file is a trainer's state, or is hidden as `.env` is, and not git's own."""
    return is_trainer_state(name) or bool(_HIDDEN.search(name))


def without_paths(files: Mapping[str, File]) -> dict[str, bytes]:
    """Returns the new contents of those configs and cards that have a path or a credential."""
    edited = {}
    for name, file in files.items():
        if _CONFIG.search(name):
            with suppress(InputError):  # a broken config is copied, and searched as plain text
                settings = file.read_json()
                if (cleaned := without(settings, _is_private_setting)) != settings:
                    edited[name] = json_bytes(cleaned)
        elif name.upper() == CARD.upper() and (card := without_local_names(file)):
            edited[name] = card
    return edited


def _is_private_setting(key: str, value: object) -> bool:
    return is_path_setting(key, value) or has_credential(value)


def path_warnings(files: Mapping[str, File], edited: Mapping[str, bytes]) -> Iterator[str]:
    """Names the text files that still have a path or a credential, and a base that was dropped."""
    current = {**files, **{name: MemoryFile(name, data) for name, data in edited.items()}}
    texts = (name for name in current if _TEXT.search(name) and not _VOCABULARY.search(name))
    small = [name for name in texts if current[name].size_bytes <= limits.CONFIG_BYTES]
    for what, is_in in (("a path", has_rooted_path), ("a credential", has_credential)):
        if found := [name for name in small if is_in(card_text(current[name]))]:
            yield f"there is still {what} in {some(found, 8)}; look at that before you publish"
    for name in (name for name in edited if name.endswith(PEFT_CONFIG)):
        if files[name].read_json().get(_BASE) and _BASE not in current[name].read_json():
            yield f"{name} named its base by a path; put the base's Hub name there, as {_BASE}"
