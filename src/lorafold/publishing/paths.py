"""Finds the paths of someone's machine in a text or in parsed JSON, and takes them out."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from lorafold.publishing.naming import cached_repo, is_repo

_WEB = re.compile(r"\b(https?|hf)://\S+|\bdata:[\w/+.-]+;base64,\S+")
_ROOTED = re.compile(
    r"""(?<![^\s"'`=(\[,;:])
    ( /[\w.~-][^/\s]*/[\w.~-]       # /home/ada
    | (~|\.\.?)/[\w.] | \.\.?\\\w   # ~/data, ./data, ..\data
    | [A-Za-z]:[\\/][^\s/]          # C:\Users
    | \\\\\w[\w.-]+\\               # \\server\share
    | (file|s3|gs|az|s?ftp|ssh)://
    )""",
    re.VERBOSE,
)
_ONE_ROOTED = re.compile(r"/[\w.-]+/?")
_RELATIVE = re.compile(r"[\w.-]+([/\\][\w. -]+)+[/\\]?")
_FILE_ENDING = re.compile(r"\.(safetensors|ckpt|pth?|bin|gguf|jsonl?|toml|ya?ml|txt|csv|dat|zip)$")
_NAMES_A_PLACE = re.compile(r"(path|file|dir|directory|folder|weights)s?$", re.IGNORECASE)


def has_rooted_path(text: str) -> bool:
    """Tells whether a text has a path that is absolute, or starts at `~` or `.`, anywhere in it."""
    return bool(_ROOTED.search(_WEB.sub("", text)))


def has_path(text: str) -> bool:
    """Tells whether a text has such a path, or is itself a relative one.

    Two plain words around a slash are no path, since `org/name` and `flux-1-dev/lora` look so.
    """
    if has_rooted_path(text) or _ONE_ROOTED.fullmatch(text):
        return True
    if not _RELATIVE.fullmatch(text) or not re.search(r"[^\W\d]", text):  # a date is none
        return False
    is_deep = text.count("/") > 1 and " " not in text
    return is_deep or "\\" in text or bool(_FILE_ENDING.search(text))


def last_part(path: str) -> str:
    """Returns the name of the file or folder at the end of a POSIX or Windows path."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def is_path_setting(key: str, value: object) -> bool:
    """Tells whether a config's field is named for a place, and holds a path.

    Its other fields may only look like paths, as a token or a regular expression can.
    """
    if not isinstance(value, str) or not _NAMES_A_PLACE.search(key):
        return False
    return has_path(value) or (key.endswith("name_or_path") and "/" in value and not is_repo(value))


def without(value: Any, is_private: Callable[[str, Any], bool]) -> Any:
    """Returns parsed JSON without its private fields and items, at any depth.

    A model that was named by its place in a Hub cache is named by its repository instead.
    """
    if isinstance(value, list):
        return [without(item, is_private) for item in value if not is_private("", item)]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if not is_private(key, item):
            kept[key] = without(item, is_private)
        elif key.endswith("name_or_path") and (repo := cached_repo(str(item))):
            kept[key] = repo
    return kept
