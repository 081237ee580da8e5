"""Applies `--strip`, `--remove` and `--set` to a file's header, in that order."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from lorafold import limits
from lorafold.adapters.patterns import Pattern
from lorafold.adapters.trigger_words import trigger_keys
from lorafold.errors import UsageError
from lorafold.publishing import gguf_values
from lorafold.publishing.headers import entries_of, with_legacy_hash
from lorafold.publishing.private_notes import TAG_COUNTS, is_needed, still_private, stripped
from lorafold.storage.shards import GgufEntry, Shard
from lorafold.wording import some

NewEntries: TypeAlias = "Mapping[str, object] | str | Iterable[str]"  # a text is `KEY=VALUE`
_OF_THE_LAYOUT = re.compile(r"general\.alignment$|split\.")
_TRANSFORMERS_FILE = re.compile(r"(^|/)model(-\d+-of-\d+)?\.safetensors$")
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class HeaderEdit:
    """The changes to a header that a user asked for."""

    new: Mapping[str, str]
    remove: Mapping[str, Pattern]  # by their texts
    strip: bool

    @staticmethod
    def parse(
        new: NewEntries | None, remove: str | Sequence[str] | None, strip: bool
    ) -> HeaderEdit:
        """Reads the arguments `set`, `remove` and `strip`."""
        given = remove if isinstance(remove, list | tuple) else [remove] * (remove is not None)
        texts = cast(list[str], given)  # `Pattern` refuses what is no text
        if "" in texts:
            raise UsageError("--remove has an empty pattern; to remove every entry, pass '.'")
        patterns = {str(text): Pattern(text, _named(text), UsageError) for text in texts}
        return HeaderEdit(new=dict(_pairs(new or {})), remove=patterns, strip=strip)

    def __bool__(self) -> bool:
        return bool(self.new or self.remove or self.strip)

    def applied_to(self, shard: Shard) -> Shard:
        """Returns a safetensors or GGUF shard with its new header."""
        old = entries_of(shard)
        kept = stripped(old, shard) if self.strip else old
        kept = {key: value for key, value in kept.items() if not self._removes(key)}
        texts = {k: v for k, v in kept.items() if isinstance(v, str) and v != old[k]}
        if shard.header is not None:
            return replace(shard, header=self._gguf_header(shard, kept, texts))
        metadata = {key: shard.metadata[key] for key in kept} | texts | dict(self.new)
        if metadata and not old and _TRANSFORMERS_FILE.search(shard.name):
            metadata = {"format": "pt"} | metadata  # transformers 4 wants it in any header
        size_bytes = len(json.dumps(metadata, ensure_ascii=False))
        limits.require_within(limits.HEADER_BYTES, size_bytes, shard.name, "bytes of header")
        return with_legacy_hash(replace(shard, metadata=metadata), shard)

    def _removes(self, key: str) -> bool:
        return any(pattern.found_in(key) for pattern in self.remove.values())

    def _gguf_header(
        self, shard: Shard, kept: Iterable[str], texts: Mapping[str, str]
    ) -> dict[str, GgufEntry]:
        old = shard.header or {}
        header = {key: old[key] for key in kept}
        is_later_part = "split.no" in old and old["split.no"].value != 0  # the first has it all
        for key, text in {**texts, **({} if is_later_part else self.new)}.items():
            header[key] = gguf_values.entry_from(key, text, old.get(key), is_needed(key, shard))
        for key in filter(_OF_THE_LAYOUT.match, [*old, *header]):
            if header.get(key) != old.get(key):
                raise UsageError(
                    f"{key} says where the tensors of {shard.name} lie, so it cannot be set or "
                    "removed; leave it out of --set and --remove"
                )
        return header

    def warnings(self, changes: Sequence[tuple[Shard, Shard]]) -> Iterator[str]:
        """Names idle patterns, and what matters among the changes from old shards to new ones."""
        headers = [(old, entries_of(old), entries_of(new)) for old, new in changes]
        for text, pattern in self.remove.items():
            if not any(pattern.found_in(key) for _, before, _ in headers for key in before):
                yield f"--remove {text} matches no key; `lorafold metadata FILE` lists the keys"
        touched = {
            key: None
            for old, before, after in headers
            for key in {**before, **after}
            if (key in self.new or self._removes(key)) and before.get(key) != after.get(key)
            if is_needed(key, old)
        }
        if touched:
            yield (
                f"loaders read {some(touched, 8)}, so the copy may load differently or not at all; "
                "--strip alone leaves such entries in place"
            )
        left = {key: None for *_, after in headers for key in still_private(after)}
        if self.strip and (keys := [key for key in left if key not in self.new]):
            yield (
                f"there may still be a path or a credential in {some(keys, 8)}, which loaders "
                "read; look at that before you publish, and change it with --set"
            )
        if self.strip and any(_lost_triggers(old, new) for old, new in changes):
            yield (
                f"{TAG_COUNTS} was the only record of any trigger words; to publish those, add "
                "--set modelspec.trigger_phrase=WORDS"
            )


def _named(pattern: object) -> str:
    return f"--remove {pattern!r:.80}"


def _lost_triggers(old: Shard, new: Shard) -> bool:
    return TAG_COUNTS in old.metadata and not trigger_keys(new.metadata)


def _pairs(new: NewEntries) -> Iterator[tuple[str, str]]:
    """Yields each key with its text. A value that is no text is spelled as JSON."""
    if not isinstance(new, Iterable):
        raise UsageError(f"set takes a dict or KEY=VALUE texts, not a {type(new).__name__}")
    given = [new] if isinstance(new, str) else new
    for key, value in new.items() if isinstance(new, Mapping) else map(_split, given):
        try:
            text = value if isinstance(value, str) else json.dumps(value)
        except (TypeError, ValueError):
            raise UsageError(
                f"the value for {key} is neither a string nor something that JSON can store"
            ) from None
        if not isinstance(key, str) or not key:
            raise UsageError(f"--set needs a key before its value, as in title={text[:40]}")
        if _UNDECODED.search(key + text):
            raise UsageError(f"--set {key} has bytes that are not UTF-8, which no header can hold")
        yield key, text


def _split(text: object) -> tuple[str, str]:
    if not isinstance(text, str) or "=" not in text:
        raise UsageError(f"--set takes KEY=VALUE, not {text!r}")
    key, _, value = text.partition("=")
    return key, value
