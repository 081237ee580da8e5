"""Finds the names under which a language model uses one token embedding, as a tied head does.

A tied checkpoint usually stores the embedding once, so most of these names are absent from it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from lorafold.architectures.core.architecture import LayerKind
from lorafold.architectures.core.layer_kinds import (
    is_kind,
    is_token_embedding,
    may_be_embedding,
)
from lorafold.architectures.registry import model_type_named
from lorafold.models.model import Model
from lorafold.storage.tensors import LazyTensor, same_values

_USUAL_HEAD = "lm_head"
_WITH_USUAL_HEAD = re.compile(r"^$|ForCausalLM$|LMHeadModel$|ForConditionalGeneration$|MTModel$")
_WITH_ANY_HEAD = re.compile(_WITH_USUAL_HEAD.pattern + r"|ForMaskedLM$|ForPreTraining$")
_SHARED_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


@dataclass(frozen=True, kw_only=True)
class Tie:
    """A token embedding, and the names under which a loader may use that same tensor."""

    embedding: LazyTensor  # the stored token embedding
    names: tuple[str, ...]  # its own name, and then those that may be tied to it
    flagged: bool  # whether tie_word_embeddings has to be false for them to load apart
    splittable: bool  # false when some of the names are unknown
    biases: dict[str, str] = field(default_factory=dict)  # tied too: absent name to stored name

    def members(self, model: Model) -> list[str]:
        """Returns the names that really are tied, which are all but those stored with other values.

        It reads and compares the values of each name that is stored.
        """
        return [
            n
            for n in self.names
            if same_values(model.weights.get(n, self.embedding), self.embedding)
        ]


def has_language_head(architecture: str) -> bool:
    """Says whether a class of transformers predicts tokens. An unknown class, "", may do so."""
    return bool(_WITH_ANY_HEAD.search(architecture))


def is_causal(model: Model) -> bool:
    """Says whether a model's config calls it a causal language model."""
    return model.architecture.endswith("ForCausalLM")


def head_name(model: Model) -> str:
    """Returns the name of the weight that predicts tokens, whether or not the model stores it."""
    head = model_type_named(model.model_type).head or _USUAL_HEAD
    towered = any(name.startswith("language_model.model.") for name in model.weights)
    return f"{'language_model.' if towered else ''}{head}.weight"


def find_tie(model: Model, architecture: str) -> Tie | None:
    """Returns the model's tied token embedding, if it has one, without reading any values.

    `architecture` is the class that the result will be loaded as.
    """
    if not model.config:
        return _by_storage(model)
    head, model_type = head_name(model), model_type_named(model.model_type)
    # transformers ties a multimodal model's tables if any level of its config says so.
    flags = [config.get("tie_word_embeddings") for config in model.language_configs]
    declared = True if any(flags) else model.setting("tie_word_embeddings")
    table = _token_embedding(model)
    if table is None:
        only_head = declared and head in model.weights
        return (
            Tie(embedding=model.weights[head], names=(head,), flagged=True, splittable=False)
            if only_head
            else None
        )

    if declared is None and head not in model.weights:  # it may be stored under another name
        others = (name for name, weight in model.weights.items() if weight.shape == table.shape)
        declared = False if any(map(_may_be_head, others)) else None
    names = [table.name]
    if model_type.encoder_and_decoder_share_embedding:
        prefix = re.sub(r"(shared|(en|de)coder\.embed_tokens)\.weight$", "", table.name)
        names += [prefix + name for name in _SHARED_EMBEDDINGS]
    splittable, biases = True, {}
    if declared is not False and has_language_head(architecture):
        splittable = (
            head in model.weights
            or model_type.head is not None
            or bool(_WITH_USUAL_HEAD.search(architecture))
        )
        names.append(head)
        copy = head.removesuffix("weight") + "bias"
        original = head.replace("decoder.weight", "bias")
        if original != head and original in model.weights and copy not in model.weights:
            biases[copy] = original
    if len(set(names)) == 1:
        return None
    flagged = not model_type.tie_flag_means_scaling
    return Tie(
        embedding=table,
        names=tuple(dict.fromkeys(names)),
        flagged=flagged,
        splittable=splittable,
        biases=biases,
    )


def _may_be_head(parameter: str) -> bool:
    module, _, ending = parameter.rpartition(".")
    return ending == "weight" and is_kind(module, LayerKind.PERHAPS_LANGUAGE_HEAD)


def _by_storage(model: Model) -> Tie | None:
    """Finds a tie as a state dict or a torch archive shows it: one tensor under several names."""
    if not (table := _token_embedding(model)):
        return None
    names = [name for name, weight in model.weights.items() if weight.identity == table.identity]
    ordered = tuple(dict.fromkeys([table.name, *names]))
    return (
        Tie(embedding=table, names=ordered, flagged=False, splittable=True)
        if len(ordered) > 1
        else None
    )


def _token_embedding(model: Model) -> LazyTensor | None:
    tables = [
        w for name, w in model.weights.items() if len(w.shape) == 2 and is_token_embedding(name)
    ]
    vocabulary = model.setting("vocab_size")
    if not tables:  # it may have a name that no family lists, but not one that a head would have
        per_token = (w for w in model.weights.values() if w.shape[:-1] == (vocabulary,))
        tables = [w for w in per_token if may_be_embedding(w.name.rpartition(".")[0])]
    return max(
        tables,
        key=lambda w: (w.shape[0] == vocabulary, "shared" in w.name, "decoder" in w.name, w.count),
        default=None,
    )
