"""Finds an adapter's trigger words, in its header or in the notes that lie beside it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from lorafold import limits
from lorafold.adapters.trigger_words import trigger_keys
from lorafold.errors import InputError
from lorafold.storage.files import File

TAG_COUNTS = "ss_tag_frequency"  # kohya's count of each caption's tags, for each folder of images
_TAGS_SHOWN = 3
_IN_NOTES = ("activation text", "trainedWords", "trigger_words")  # the web UI's, and Civitai's
_IN_CARD = re.compile(r"^instance_prompt:[ \t]*['\"]?(.*?)['\"]?[ \t\r]*$", re.MULTILINE)
_NOTHING = ("", "None", "null")  # as trainers write an option that was not given


def trigger_words(
    metadata: Mapping[str, str], notes: Iterable[File]
) -> tuple[tuple[str, ...], str | None]:
    """Returns the words, and the header's key or the file that has them.

    Words that someone stated come first. Failing those, the commonest tags of the training set
    stand in for them.
    """
    found = ((tuple(dict.fromkeys(words)), place) for words, place in _sources(metadata, notes))
    return next((entry for entry in found if entry[0]), ((), None))


def _sources(metadata: Mapping[str, str], notes: Iterable[File]) -> Iterator[tuple[list[str], str]]:
    for key in sorted(trigger_keys(metadata)):
        if key != TAG_COUNTS:
            yield _words(_parsed(metadata[key])), key
    for file in notes:
        with suppress(InputError):  # a damaged note is no fault of the adapter
            yield _in_note(file), file.label
    if TAG_COUNTS in metadata:
        yield _commonest_tags(_parsed(metadata[TAG_COUNTS])), TAG_COUNTS


def _in_note(file: File) -> list[str]:
    text = file.read_text(limits.CONFIG_BYTES)
    if file.label.lower().endswith(".md"):
        return _words(_IN_CARD.findall(text)[:1])
    fields = _parsed(text)
    return _words([fields.get(key) for key in _IN_NOTES]) if isinstance(fields, dict) else []


def _parsed(text: str) -> object:
    """Returns a text's JSON list or object, or else the text."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), list | dict):
            return value
    return text


def _words(value: object) -> list[str]:
    """Returns the phrases of a text with commas, or of a list of such texts."""
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    phrases = map(str.strip, value.split(",")) if isinstance(value, str) else ()
    return [phrase for phrase in phrases if phrase not in _NOTHING]


def _commonest_tags(folders: object) -> list[str]:
    counts: dict[str, int] = {}
    for tags in folders.values() if isinstance(folders, dict) else ():
        for tag, count in tags.items() if isinstance(tags, dict) else ():
            if isinstance(count, int) and (name := tag.strip()):
                counts[name] = counts.get(name, 0) + count
    return [tag for tag, _ in Counter(counts).most_common(_TAGS_SHOWN)]
