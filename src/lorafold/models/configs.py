"""Compares the configs of two models."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# Settings that change no output, or that a merge sets by itself.
_NO_MATTER = re.compile(
    r"^_|dtype|version|token_id|cache|drop|label|vocab_size|tie_word|architectures|quantization"
)


def changed_settings(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Lists the settings that differ, of those that both configs have.

    Releases of transformers differ in what they write, and where.
    """

    def flat(config: Mapping[str, Any]) -> dict[str, Any]:
        rope = config.get("rope_parameters") or config.get("rope_scaling")
        rope = rope if isinstance(rope, dict) else {}
        own = {
            key: value
            for key, value in config.items()
            if not key.startswith("rope_") or key == "rope_theta"
        }
        return own | rope | {"rope_type": rope.get("rope_type") or rope.get("type") or "default"}

    old, new, changed = flat(old), flat(new), []
    for key in [key for key in new if key in old and not _NO_MATTER.search(key)]:
        if isinstance(old[key], dict) and isinstance(new[key], dict):
            changed += changed_settings(old[key], new[key])
        elif old[key] != new[key]:
            changed.append(key)
    return changed
