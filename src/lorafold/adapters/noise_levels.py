"""Tells the two halves of a Wan 2.2 adapter apart, and sends each to its own transformer.

Wan 2.2 has one transformer for high noise and one for low noise. They have the same layers, so
their adapters have the same keys, and only a file's name or header shows which one it is for.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import NamedTuple

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.families import detect_layout
from lorafold.adapters.metadata import RECIPE
from lorafold.architectures import wan
from lorafold.architectures.core.components import (
    DENOISER,
    NO_COMPONENT,
    module_path_of,
    prefix_of,
)
from lorafold.architectures.core.detection import DetectedLayout
from lorafold.call_log import call_log
from lorafold.models.model import Model
from lorafold.storage.checkpoints import Checkpoint

HIGH, LOW = "high", "low"
LOW_FOLDER = "transformer_2"  # of a pipeline, whose `transformer` is the high-noise model

_WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")
_SPELLED_OUT = re.compile(
    r"(?:(?<![A-Za-z])(?i:high|low)|High|Low|(?<=[a-z])(?:HIGH|LOW))(?=[ _.-]?(?i:noise))"
)
# Words after which `high` or `low` still stands alone, as it does not in `low_poly` or `low_rank`.
_TECHNICAL = re.compile(r"[a-z]*\d+|[btvi]|lora|model|wan|comfy|epochs?|steps?|scaled|final")
_FOLDER = re.compile(r"(high|low)[ _-]?noise([ _-]?(model|lora)s?)?", re.IGNORECASE)
_CHECKPOINT_FOLDER = re.compile(r"(epoch|step|checkpoint)[_-]?\d+")
_TITLES = ("ss_output_name", "modelspec.title", "name")
_TIMESTEPS = re.compile(r"(\d{1,4}),(\d{1,4})")
_HANDOVER = range(850, 901)  # the published models change over at timestep 875 or 900 of 1000
_LONGEST_NOTE = 300  # a longer entry of a header is a dataset's tags or a config, and not a name


class NoiseLevel(NamedTuple):
    """Which of the two transformers a file is for, and what shows that."""

    level: str
    evidence: str  # such as "its name"
    is_sure: bool = True  # if not, it is reason for a warning, but decides nothing


def noise_level_of(checkpoint: Checkpoint) -> NoiseLevel | None:
    """Returns what a file's name shows, or else its header, so that renaming it settles a doubt."""
    signs = list(_signs(checkpoint))
    return next((sign for sign in signs if sign.is_sure), signs[0] if signs else None)


def _signs(checkpoint: Checkpoint) -> Iterator[NoiseLevel]:
    path = PurePosixPath(checkpoint.label.replace("\\", "/"))
    yield from _in_name(path.name if checkpoint.is_folder else path.stem, "its name")
    above = path.parent.parent if _CHECKPOINT_FOLDER.fullmatch(path.parent.name) else path.parent
    for folder in (path.name, above.name):
        if folder == LOW_FOLDER:
            yield NoiseLevel(LOW, "its folder")
        elif found := _FOLDER.fullmatch(folder):
            yield NoiseLevel(found[1].lower(), "its folder")

    header = checkpoint.metadata
    if found := _TIMESTEPS.fullmatch(header.get("modelspec.timestep_range", "")):
        first, last = map(int, found.groups())
        if (first in _HANDOVER) != (last in _HANDOVER):
            yield NoiseLevel(HIGH if first in _HANDOVER else LOW, "its header's timestep range")
    for key, value in header.items():
        if key in _TITLES:
            yield from _in_name(value[:_LONGEST_NOTE], f"{key} in its header")
        elif key != RECIPE and len(value) <= _LONGEST_NOTE and _SPELLED_OUT.search(value):
            # A trainer that adapts both models at once names only one of them as its base.
            for sign in _in_name(value, f"{key} in its header"):
                yield sign._replace(is_sure=False)


def _in_name(name: str, evidence: str) -> Iterator[NoiseLevel]:
    """Yields the level that a name shows, unless it has both or neither."""
    written = _WORD.findall(name)
    words = [word.lower() for word in written]
    alone = {word for word in words if word in (HIGH, LOW)}
    spelled = {word.lower() for word in _SPELLED_OUT.findall(name)}
    if re.search(r"(high|low)[\W_]*(and[\W_]*)?(?!\1)(high|low)", name.lower()):
        return
    if len(spelled) == 1:
        yield NoiseLevel(spelled.pop(), evidence)
    elif not spelled and len(alone) == 1:
        place = words.index(level := alone.pop())
        is_stressed = written[place].isupper() and not name.isupper()
        is_last = all(map(_TECHNICAL.fullmatch, words[place + 1 :]))
        yield NoiseLevel(level, evidence, is_stressed or is_last)


def for_base(adapter: Adapter, own: DetectedLayout, model: Model) -> Adapter:
    """Sends a low-noise adapter to a pipeline's second transformer, and warns of any doubt.

    `own` is the adapter's layout. An adapter of another family is returned as it is.
    """
    if not _is_open(own):
        return adapter
    if any(name.startswith(f"{LOW_FOLDER}.") for name in model.weights):
        return _placed(adapter)
    ours, theirs = noise_level_of(adapter.checkpoint), level_of_base(model)
    if ours and theirs and ours.level != theirs.level:
        _warn(
            f"{_described(adapter, ours)}, but {model.label} is the {theirs.level}-noise model, "
            f"judging by {theirs.evidence}; unless you mean to use it there, give the other model "
            "as the base"
        )
    elif ours and ours.is_sure and not theirs:
        _warn(f"{_described(adapter, ours)}; the result is right only if {model.label} is that one")
    return adapter


def level_of_base(model: Model) -> NoiseLevel | None:
    """Returns which of the two a lone transformer is, if its files surely show that."""
    if (sign := noise_level_of(model.checkpoint)) and sign.is_sure:
        return sign
    folders = (path if path.is_dir() else path.parent for path in model.checkpoint.paths)
    if any(f.name == "transformer" and f.with_name(LOW_FOLDER).is_dir() for f in folders):
        return NoiseLevel(HIGH, "its folder")
    return None


def kept_apart(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Gives low-noise adapters the keys of the second transformer, if others are for the first.

    Adapters that are all for one transformer stay as they are, and so add up.
    """
    layouts = [detect_layout(adapter) for adapter in adapters]
    signs = {
        adapter: sign
        for adapter, own in zip(adapters, layouts, strict=True)
        if _is_open(own) and (sign := noise_level_of(adapter.checkpoint))
    }
    levels = {sign.level for sign in signs.values() if sign.is_sure}
    if len(levels) == 2 or any(map(_names_second, layouts)):
        return [_placed(a) if _is_open(o) else a for a, o in zip(adapters, layouts, strict=True)]
    if len({sign.level for sign in signs.values()}) == 2:
        described = "; ".join(_described(adapter, sign) for adapter, sign in signs.items())
        _warn(
            f"{described}. They are added up all the same; to keep them apart, put high_noise and "
            "low_noise in their names"
        )
    return list(adapters)


def is_half(adapter: Adapter) -> bool:
    """Says whether an adapter's keys would suit either of Wan 2.2's transformers."""
    return _is_open(detect_layout(adapter))


def lost_level_warnings(sources: Sequence[Adapter], result: Adapter, label: str) -> Iterator[str]:
    """Warns if low-noise adapters become a file, called `label`, that does not show that."""
    signs = (noise_level_of(source.checkpoint) for source in sources)
    if sources and all(sign and sign.is_sure and sign.level == LOW for sign in signs):
        shown = noise_level_of(replace(result.checkpoint, label=label))
        if not (shown and shown.is_sure and shown.level == LOW) and is_half(result):
            yield (
                f"{label} is for Wan 2.2's low-noise model, but does not show it as its source "
                "did; put low_noise in its name"
            )


def _is_open(own: DetectedLayout) -> bool:
    """Says whether an adapter could be for either transformer, as far as its keys show."""
    tables = (
        evidence.name_table for evidence in own.verdict.likely if wan.may_be_pair(evidence.width)
    )
    return wan.NAME_TABLE in tables and not _names_second(own)


def _names_second(own: DetectedLayout) -> bool:
    return any(path.component == LOW_FOLDER for path in own.module_paths.values())


def _placed(adapter: Adapter) -> Adapter:
    """Returns the adapter under the keys of its own transformer, where there are two."""
    sign = noise_level_of(adapter.checkpoint)
    if not sign or not sign.is_sure:
        _warn(
            f"{adapter.label} does not show which of Wan 2.2's transformers it is for, so it goes "
            "to the high-noise one; for the other, put low_noise in its name"
        )
        return adapter
    signs = _signs(adapter.checkpoint)
    if other := next((s for s in signs if s.is_sure and s.level != sign.level), None):
        _warn(f"{_described(adapter, sign)}, and goes there, though {other.evidence} disagrees")
    if sign.level == HIGH:
        return adapter
    _warn(f"{_described(adapter, sign)}, so it goes to {LOW_FOLDER}")

    def moved(parameter: str) -> str:
        if module_path_of(parameter).component not in (DENOISER, NO_COMPONENT):
            return parameter
        return f"{LOW_FOLDER}.{parameter.removeprefix(prefix_of(parameter))}"

    return replace(
        adapter,
        modules=tuple(replace(m, parameter=moved(m.parameter)) for m in adapter.modules),
        replacements=tuple(replace(r, parameter=moved(r.parameter)) for r in adapter.replacements),
    )


def _described(adapter: Adapter, sign: NoiseLevel) -> str:
    verb = "is" if sign.is_sure else "may be"
    return (
        f"{adapter.label} {verb} for Wan 2.2's {sign.level}-noise model, judging by {sign.evidence}"
    )


def _warn(warning: str) -> None:
    call_log().warnings.append(warning)
