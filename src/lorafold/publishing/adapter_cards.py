"""Carries an adapter's own card to the adapter that is made from it, and mends what went stale."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from lorafold import limits
from lorafold.publishing.cards import TAG, recipe_section
from lorafold.publishing.front_matter import FRONT_MATTER, as_yaml, fields_of, with_fields
from lorafold.publishing.naming import cached_repo
from lorafold.publishing.paths import has_path, last_part
from lorafold.publishing.provenance import Provenance
from lorafold.publishing.stamps import IN_CARD
from lorafold.storage.files import File

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_BASE_TAG = "base_model:adapter:"  # PEFT names the base a second time, in a tag
_CAVEAT = "The text above was written for the adapter that this one was made from."
_LIBRARIES = ("peft", "diffusers", "mlx", "gguf")  # the dialects that the Hub knows by that name


def adapter_card(
    own: File | None, provenance: Provenance, *, new_dialect: str | None, has_header: bool
) -> bytes | None:
    """Returns the card for an adapter's folder, or None if its `own` card can stay as it is.

    All of the card's text is kept, and the recipe is added below it. A README without the Hub's
    front matter gets the recipe only if it has an earlier one, or if the weights have no header to
    hold it. `new_dialect` is given if the adapter was converted.
    """
    if own is None:
        fields = as_yaml({"base_model_relation": "adapter", "tags": [TAG]})
        return (
            None if has_header else f"---\n{fields}---\n\n{recipe_section(provenance)}\n".encode()
        )
    if (text := _whole_text(own)) is None:
        return None
    if has_header and not FRONT_MATTER.match(text) and not IN_CARD.search(text):
        return None
    newline = "\r\n" if "\r\n" in text else "\n"
    text = with_fields(_without_recipe(text, newline), _mended(fields_of(text), new_dialect))
    added = _added_text(provenance).replace("\n", newline)
    return (text + added).encode(errors="backslashreplace")


def without_local_names(card: File) -> bytes | None:
    """Returns a card whose front matter names no base, dataset or run by its path.

    It is None if the card never did.
    """
    text = _whole_text(card) or ""
    fields = fields_of(text)
    mended = with_fields(text, _mended(fields, None) | _without_local_run(fields))
    return None if mended == text else mended.encode(errors="backslashreplace")


def _whole_text(card: File) -> str | None:
    """Returns a card's text, or None if writing it again would lose something."""
    if card.size_bytes > limits.CONFIG_BYTES or card.is_lfs_pointer:
        return None
    data = card.read()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        return None


def _added_text(provenance: Provenance) -> str:
    heading, _, rest = recipe_section(provenance).partition("\n\n")
    return f"\n\n{heading}\n\n{_CAVEAT}\n\n{rest}\n"


def _without_recipe(text: str, newline: str) -> str:
    """Drops an earlier recipe. If the user has edited its section, the words of that stay."""
    for stored in IN_CARD.findall(text):
        earlier = Provenance.from_json(stored)
        for section in (_added_text(earlier), recipe_section(earlier)):
            text = text.replace(section.replace("\n", newline), "")
    return IN_CARD.sub("", text)


def _mended(fields: Mapping[str, Any], new_dialect: str | None) -> dict[str, object]:
    """Returns new values for the fields that name another library, or a base by its path.

    PEFT writes whatever path the base was loaded from, and the Hub refuses such a card.
    """
    changes: dict[str, object] = {}
    if new_dialect:
        changes["library_name"] = new_dialect if new_dialect in _LIBRARIES else None
    base, tags = fields.get("base_model"), fields.get("tags")
    if isinstance(base, str):
        changes["base_model"] = _hub_id(base)
    if isinstance(base, list):
        changes["base_model"] = list(filter(None, (_hub_id(str(name)) for name in base)))
    if isinstance(tags, list):
        changes["tags"] = [tag for tag in tags if not _is_local_base_tag(str(tag))]
    return {key: value for key, value in changes.items() if value != fields.get(key)}


def _without_local_run(fields: Mapping[str, Any]) -> dict[str, object]:
    """Returns new values for the fields in which trainers put their data's and output's paths."""
    changes: dict[str, object] = {}
    datasets, runs = fields.get("datasets"), fields.get("model-index")
    if isinstance(datasets, str) and has_path(datasets):
        changes["datasets"] = None
    if isinstance(datasets, list):
        changes["datasets"] = [name for name in datasets if not has_path(str(name))]
    if isinstance(runs, list):
        changes["model-index"] = list(map(_with_bare_name, runs))
    return {key: value for key, value in changes.items() if value != fields.get(key)}


def _with_bare_name(run: object) -> object:
    """Shortens the name in an entry of `model-index`, which the Hub does not take without one."""
    if isinstance(run, dict) and has_path(name := str(run.get("name"))):
        return run | {"name": last_part(name)}
    return run


def _hub_id(name: str) -> str | None:
    return name if _HUB_ID.fullmatch(name) else cached_repo(name)


def _is_local_base_tag(tag: str) -> bool:
    return tag.startswith(_BASE_TAG) and not _HUB_ID.fullmatch(tag.removeprefix(_BASE_TAG))
