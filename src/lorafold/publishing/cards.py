"""Writes the model card of a merged or narrowed model, in place of its base's."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lorafold.adapters.companions import MODULES
from lorafold.publishing.front_matter import as_yaml, card_text, fields_of
from lorafold.publishing.provenance import Provenance, RecordedInput
from lorafold.publishing.stamps import CARD, card_comment
from lorafold.storage import pipelines
from lorafold.storage.arrangement import OutputLayout
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File
from lorafold.storage.hub import HubFolder

TAG = "lorafold"
_NAME_THE_BASE = "<!-- If the base is on the Hub, add `base_model: ORG/NAME` at the top. -->"
_LICENCE = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}  # a card's fields, with their keys in a GGUF header
# The Hub's tasks, by the ending of the name of a transformers class that can serve no other.
_TASKS = {
    "ForCausalLM": "text-generation",
    "ForMaskedLM": "fill-mask",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForAudioClassification": "audio-classification",
}
# A base's card names these for files that the output may not have.
_BY_FORMAT = ("gguf", "mlx", "peft", "sentence-transformers", "transformers.js")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What is known about a new model, from which its card is written."""

    provenance: Provenance
    inherited: Mapping[str, Any]  # the front matter of the base's card
    stored_like: Checkpoint  # whose format the output has
    config: Mapping[str, Any]  # of the output
    has_new_head: bool = False  # an adapter gave the model another class, and so another task
    adapter_cards: Sequence[Mapping[str, Any]] = ()  # the front matter of each adapter
    copy_of: str | None = None  # the Hub repository that a local base was downloaded from

    def added_to(self, layout: OutputLayout) -> OutputLayout:
        """Returns the files of an output folder, with this card instead of any that was copied."""
        copies = {
            name: file for name, file in layout.copies.items() if name.upper() != CARD.upper()
        }
        text = self._text({*copies, *layout.texts})
        return replace(layout, copies=copies, texts=layout.texts | {CARD: text.encode()})

    @property
    def _base(self) -> RecordedInput:
        return self.provenance.inputs[0]

    def _text(self, files: Collection[str]) -> str:
        adapters = self.provenance.inputs_as("adapter")
        only_quantised = not adapters and bool(
            "quantize" in self.provenance.options or self.provenance.inputs_as("like")
        )
        licence, parent = self._licence(files), self._base.repo or self.copy_of
        ancestor = parent or self._earlier_base()
        is_same_model = only_quantised and ancestor == parent
        fields = {
            "base_model": ancestor,
            # The Hub keeps "merge" for several whole models, and has no word for a narrowed one.
            "base_model_relation": "quantized" if is_same_model else "finetune",
            **licence,
            "library_name": self._library(files),
            "pipeline_tag": self._task(),
            "tags": [TAG],
        }
        paragraphs = [*self._description(adapters, only_quantised)]
        paragraphs += [] if ancestor else [_NAME_THE_BASE]
        paragraphs.append(recipe_section(self.provenance))
        paragraphs.append("\n\n".join(["## Licence", *self._terms(licence, adapters)]))
        return f"---\n{as_yaml(fields)}---\n\n" + "\n\n".join(paragraphs) + "\n"

    def _earlier_base(self) -> str | None:
        """Returns the Hub model that a local base descends from, if lorafold wrote its card."""
        named, tags = self.inherited.get("base_model"), self.inherited.get("tags")
        return named if isinstance(named, str) and isinstance(tags, list) and TAG in tags else None

    def _description(self, adapters: Sequence[RecordedInput], quantised: bool) -> Iterator[str]:
        base = _linked(self._base)
        if self.provenance.command == "shrink":
            yield "# Narrowed model"
            yield f"This is {base}, cut to a smaller width."
        elif quantised:
            yield "# Quantised model"
            yield f"This is {base} in a quantised format."
        else:
            yield "# Merged model"
            which = {0: "its own adapter", 1: "this adapter"}.get(len(adapters), "these adapters")
            yield f"This is {base} with {which} merged in."
        if adapters:
            yield "\n".join(f"- {_linked(one)}{self._strength(one)}" for one in adapters)

    def _strength(self, adapter: RecordedInput) -> str:
        """Returns the words for an adapter's strength, unless the recipe has more to say of it."""
        if {"strength", "block_weights"} & self.provenance.options.keys():
            return ""
        return f", at strength {str(adapter.strength).removesuffix('.0')}"

    def _terms(
        self, licence: Mapping[str, Any], adapters: Sequence[RecordedInput]
    ) -> Iterator[str]:
        if stated := _licence_name(licence):
            yield f"The base's licence is {stated}. Its own card may have further terms."
        else:
            yield "No licence was found for the base. Look up its terms before you share this."
        for adapter, card in zip(adapters, self.adapter_cards, strict=False):
            if own := _licence_name(_stated_licence(card)):
                yield f"The licence of {_linked(adapter)} is {own}."

    def _licence(self, files: Collection[str]) -> dict[str, Any]:
        """Returns the base's licence. A link to a file that stays behind leads to the Hub."""
        licence, base = _stated_licence(self.inherited), self._base
        link = licence.get("license_link")
        is_relative = isinstance(link, str) and "://" not in link
        if is_relative and base.repo and (name := str(link).removeprefix("./")) not in files:
            licence["license_link"] = f"{_url(base)}/blob/{base.commit}/{name}"
        return licence

    def _library(self, files: Collection[str]) -> str | None:
        if self.stored_like.is_gguf:
            return "gguf"
        if self.stored_like.metadata.get("format") == "mlx":
            return "mlx"
        if MODULES in files:
            return "sentence-transformers"
        if pipelines.INDEX in files or "_diffusers_version" in self.config:
            return "diffusers"
        stated = self.inherited.get("library_name")
        if isinstance(stated, str) and stated not in _BY_FORMAT:
            return stated
        return "transformers" if "model_type" in self.config else None

    def _task(self) -> str | None:
        stated = self.inherited.get("pipeline_tag")
        if isinstance(stated, str) and not self.has_new_head:
            return stated
        classes = self.config.get("architectures")
        name = str(classes[0]) if isinstance(classes, list) and classes else ""
        return next((task for ending, task in _TASKS.items() if name.endswith(ending)), None)


def own_card(checkpoint: Checkpoint) -> File | None:
    """Returns the card of a folder, or of a Hub repository. Any README may lie beside a file."""
    location = checkpoint.location
    if not location or not (checkpoint.is_folder or _is_on_hub(checkpoint)):
        return None
    spellings = (name for name in location.folder.names if name.upper() == CARD.upper())
    return location.folder.find(next(spellings, CARD))


def _is_on_hub(checkpoint: Checkpoint) -> bool:
    location = checkpoint.location
    return location is not None and isinstance(location.folder, HubFolder)


def stated_fields(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the front matter of a model's card, or else the licence in its GGUF header."""
    fields = fields_of(card_text(own_card(checkpoint)))
    if "license" in fields:
        return fields
    return fields | {field: checkpoint.gguf_field(key) for field, key in _LICENCE.items()}


def recipe_section(provenance: Provenance) -> str:
    """Returns the part of a card that gives the recipe, for people and for lorafold."""
    command = _printable(provenance.command_line())
    return f"## Recipe\n\n```sh\n{command} -o OUT\n```\n\n{card_comment(provenance)}"


def _stated_licence(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those licence fields that hold a text, or a list of texts."""
    return {
        key: value
        for key in _LICENCE
        if isinstance(value := fields.get(key), str)
        or (isinstance(value, list) and all(isinstance(item, str) for item in value))
    }


def _licence_name(licence: Mapping[str, Any]) -> str:
    name = licence.get("license_name") or licence.get("license") or []
    return ", ".join(map(_code, [name] if isinstance(name, str) else name))


def _url(source: RecordedInput) -> str:
    return f"https://huggingface.co/{source.repo}"


def _linked(source: RecordedInput) -> str:
    if source.repo:
        return f"[{_code('/'.join(filter(None, [source.repo, source.name])))}]({_url(source)})"
    return _code(source.name) if source.name else "a state dict"


def _code(text: str) -> str:
    """Returns a name as a span of code, so that nothing in it is read as Markdown or HTML."""
    ticks = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    space = " " if len(ticks) > 1 else ""
    return f"{ticks}{space}{_printable(text)}{space}{ticks}"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
