"""Tells what each file of a library is, at about the cost of reading its header.

Reading an adapter in full takes many times as long as parsing its header. So that is done once for
each layout of tensors, and other files with that layout and the same settings share the result.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from lorafold.adapters.adapter import Adapter
from lorafold.adapters.companions import BASE_WEIGHTS
from lorafold.adapters.files import PEFT_CONFIG, AdapterHints
from lorafold.adapters.metadata import DIFFUSERS_CONFIGS
from lorafold.dialects.reading import open_adapter
from lorafold.dialects.single_file.header import ALPHA
from lorafold.dialects.single_file.keys import PREFIXES
from lorafold.errors import InputError
from lorafold.models.declarations import HEADER_KEYS
from lorafold.models.model import CONFIG
from lorafold.operations.each.duplicates import StoredValues, TensorPlaces
from lorafold.operations.each.finding import Candidate, Library
from lorafold.operations.each.headers import SplitHeader
from lorafold.storage.containers import SAFETENSORS, container_for
from lorafold.storage.files import File, parse_json_object
from lorafold.storage.hub import HubAccess

# The other dialects take facts from files beside the weights, which the cache knows nothing of.
_SELF_CONTAINED = {"mlx", *(prefix.dialect for prefix in PREFIXES)}
_OF_THE_SCALE = re.compile(r"alpha|rslora|lora_parameters|scale")


@dataclass(frozen=True, kw_only=True)
class AdapterTraits:
    """What follows from an adapter's layout and settings, whatever its values are."""

    dialect: str
    ranks: tuple[int, ...]
    family: str | None = None
    base: str | None = None  # that its config names
    unsupported_reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class SurveyedAdapter:
    """One adapter's traits, with what is its own: its size, its metadata and its values."""

    traits: AdapterTraits
    size_bytes: int
    metadata: Mapping[str, str]
    values: StoredValues
    scale: str  # the settings outside its tensors that decide how strong it is

    def without_metadata(self) -> SurveyedAdapter:
        """Returns it without the one part that is too large to keep for a whole library."""
        return replace(self, metadata={})


@dataclass(frozen=True)
class Surveyor:
    """Describes the adapters of a library, and remembers the layouts that it has seen."""

    library: Library
    hints: AdapterHints
    family_of: Callable[[Adapter], str | None] = lambda _: None
    _by_table: dict[Hashable, tuple[AdapterTraits, TensorPlaces]] = field(default_factory=dict)
    _by_outline: dict[Hashable, AdapterTraits] = field(default_factory=dict)

    def survey(self, candidate: Candidate) -> SurveyedAdapter:
        """Describes one adapter. Raises `NotAnAdapterError` if it is none, or `LorafoldError`."""
        file = self._only_file(candidate)
        if not file or not (header := SplitHeader.of(file)):
            return self._read(candidate)
        settings = self._settings(candidate.home, header.metadata)
        has_config = CONFIG in self.library.files[candidate.home]
        notes = tuple(map(header.metadata.get, (*HEADER_KEYS, ALPHA)))
        context = json.dumps(settings), notes, candidate.is_folder and has_config
        if not (known := self._by_table.get(key := (header.key, context))):
            if not (table := header.parsed()):
                return self._read(candidate)
            # A config states the ranks, so only a file without one may have any.
            outline = table.outline, context, table.ranks if settings else ()
            if traits := self._by_outline.get(outline):
                traits = replace(traits, ranks=table.ranks)
            else:
                traits = (found := self._read(candidate)).traits
                if traits.dialect not in _SELF_CONTAINED or traits.unsupported_reason:
                    return found
                if traits.ranks == table.ranks:
                    self._by_outline[outline] = traits
            known = self._by_table[key] = traits, TensorPlaces.of_table(table)
        return SurveyedAdapter(
            traits=known[0],
            size_bytes=header.data.stop,
            metadata=header.metadata,
            values=StoredValues([file], known[1], header.data.start),
            scale=_scale_of(settings, header.metadata),
        )

    def _only_file(self, candidate: Candidate) -> File | None:
        """Returns the file that has all of an adapter's tensors, if that is safetensors."""
        name = candidate.weights if candidate.is_folder else candidate.path.name
        has_more = any(other in self.library.files[candidate.home] for other in BASE_WEIGHTS)
        if not name or has_more or container_for(name) is not SAFETENSORS:
            return None
        return self.library.file(candidate.home / name)

    def _read(self, candidate: Candidate) -> SurveyedAdapter:
        source = self.library.source(candidate.path)
        adapter = open_adapter(source, HubAccess(download=False), self.hints)
        traits = AdapterTraits(
            dialect=adapter.dialect,
            ranks=ranks_of(adapter),
            family=self.family_of(adapter),
            base=adapter.training.base,
            unsupported_reason=adapter.unsupported_reason,
        )
        metadata = adapter.checkpoint.metadata
        scale = _scale_of(self._settings(candidate.home, metadata), metadata)
        if adapter.dialect not in _SELF_CONTAINED:
            scale += str([module.scale.value for module in adapter.modules])
        return SurveyedAdapter(
            traits=traits,
            size_bytes=adapter.checkpoint.size_bytes,
            metadata=metadata,
            values=StoredValues.of(adapter.checkpoints),
            scale=scale,
        )

    def _settings(self, home: PurePosixPath, metadata: Mapping[str, str]) -> dict[str, object]:
        """Returns the configs in an adapter's header and beside it, as one mapping."""
        settings: dict[str, object] = {}
        if text := metadata.get(DIFFUSERS_CONFIGS):
            settings[DIFFUSERS_CONFIGS] = text
            with suppress(InputError):  # the reader will say what is wrong with it
                settings = parse_json_object(text, "")
        if PEFT_CONFIG in self.library.files[home]:
            settings[PEFT_CONFIG] = str(home)
            with suppress(InputError):
                settings |= self.library.file(home / PEFT_CONFIG).read_json() | {PEFT_CONFIG: ""}
        for name, value in settings.items():
            if name.endswith("target_modules") and isinstance(value, list):
                settings[name] = sorted(map(str, value))  # PEFT saves this set in any order
        return dict(sorted(settings.items()))


def ranks_of(adapter: Adapter) -> tuple[int, ...]:
    """Returns each rank that a module has, in rising order."""
    return tuple(sorted({module.rank for module in adapter.modules if module.rank}))


def _scale_of(settings: Mapping[str, object], metadata: Mapping[str, str]) -> str:
    stated = {name: value for name, value in settings.items() if _OF_THE_SCALE.search(name)}
    return json.dumps([{name: v for name, v in stated.items() if v}, metadata.get(ALPHA)])
