"""The names under which a language model uses one table of token vectors.

A tied checkpoint usually stores the table once, so most of these names are absent from it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from lorafold.architectures.core.layer_kinds import (
    is_token_embedding,
    may_be_embedding,
)
from lorafold.models.model import Model
from lorafold.storage.tensors import LazyTensor, same_values

_USUAL_HEAD = "lm_head"
_RENAMED_HEAD = re.compile(r"(^|\.)(output|head|unembed|embed_out|ff_out)\.weight$")
_HEADS = {
    "proj_out": "whisper moonshine",
    "embed_out": "gpt_neox gpt_neox_japanese",
    "output_projection": "biogpt trocr",
    "cls.predictions.decoder": "bert big_bird ernie megatron-bert nomic_bert deberta deberta-v2 "
    "fnet roformer layoutlm",
    "lm_loss": "xlnet",
    "pred_layer.proj": "xlm flaubert",
    "head": "rwkv",
    "output": "git",
    "lm_head.decoder": "roberta xlm-roberta xlm-roberta-xl camembert mpnet longformer esm",
    "predictions.decoder": "albert",
    "vocab_projector": "distilbert",
    "generator_lm_head": "electra convbert",
    "decoder": "modernbert modernbert-decoder",
}
_HEAD_BY_TYPE = {kind: head for head, kinds in _HEADS.items() for kind in kinds.split()}
_WITH_USUAL_HEAD = re.compile(r"^$|ForCausalLM$|LMHeadModel$|ForConditionalGeneration$|MTModel$")
_WITH_ANY_HEAD = re.compile(_WITH_USUAL_HEAD.pattern + r"|ForMaskedLM$|ForPreTraining$")
# Here a false tie_word_embeddings means "do not scale the decoder's output". These models load
# stored tables that differ as separate, whatever the flag says.
_FLAG_MEANS_SCALING = frozenset({"t5", "mt5", "umt5", "longt5", "switch_transformers", "pop2piano"})
_ONE_TABLE_FOR_BOTH_STACKS = _FLAG_MEANS_SCALING | frozenset(
    "bart mbart marian pegasus pegasus_x m2m_100 nllb-moe blenderbot blenderbot-small led mvp "
    "plbart bigbird_pegasus".split()
)
_STACK_TABLES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


@dataclass(frozen=True)
class Tie:
    table: LazyTensor
    names: tuple[str, ...]  # that may be tied to it, its own first
    flagged: bool  # whether tie_word_embeddings has to be false for them to load apart
    splittable: bool  # false when some of the names are unknown
    biases: dict[str, str] = field(default_factory=dict)  # absent copy to original, tied likewise

    def members(self, model: Model) -> list[str]:
        """Reads values: a name that is stored with other values than the table is not tied."""
        return [n for n in self.names if same_values(model.weights.get(n, self.table), self.table)]


def has_language_head(architecture: str) -> bool:
    return bool(_WITH_ANY_HEAD.search(architecture))


def head_name(model: Model) -> str:
    head = _HEAD_BY_TYPE.get(model.model_type, _USUAL_HEAD)
    towered = any(name.startswith("language_model.model.") for name in model.weights)
    return f"{'language_model.' if towered else ''}{head}.weight"


def find_tie(model: Model, architecture: str) -> Tie | None:
    """From headers alone. `architecture` is the class that the result will be loaded as."""
    if not model.config:
        return _by_storage(model)
    head = head_name(model)
    # transformers ties a multimodal model's tables if any level of its config says so.
    flags = [config.get("tie_word_embeddings") for config in model.language_configs]
    declared = True if any(flags) else model.setting("tie_word_embeddings")
    table = _table(model)
    if table is None:
        only_head = declared and head in model.weights
        return Tie(model.weights[head], (head,), True, splittable=False) if only_head else None

    if declared is None and head not in model.weights:  # it may be stored under another name
        others = (name for name, weight in model.weights.items() if weight.shape == table.shape)
        declared = False if any(map(_RENAMED_HEAD.search, others)) else None
    names = [table.name]
    if model.model_type in _ONE_TABLE_FOR_BOTH_STACKS:
        prefix = re.sub(r"(shared|(en|de)coder\.embed_tokens)\.weight$", "", table.name)
        names += [prefix + name for name in _STACK_TABLES]
    splittable, biases = True, {}
    if declared is not False and has_language_head(architecture):
        splittable = (
            head in model.weights
            or model.model_type in _HEAD_BY_TYPE
            or bool(_WITH_USUAL_HEAD.search(architecture))
        )
        names.append(head)
        copy = head.removesuffix("weight") + "bias"
        original = head.replace("decoder.weight", "bias")
        if original != head and original in model.weights and copy not in model.weights:
            biases[copy] = original
    if len(set(names)) == 1:
        return None
    flagged = model.model_type not in _FLAG_MEANS_SCALING
    return Tie(table, tuple(dict.fromkeys(names)), flagged, splittable, biases)


def _by_storage(model: Model) -> Tie | None:
    """A state dict or a torch archive shows a tie as one tensor under several names."""
    if not (table := _table(model)):
        return None
    names = [name for name, weight in model.weights.items() if weight.identity == table.identity]
    ordered = tuple(dict.fromkeys([table.name, *names]))
    return Tie(table, ordered, flagged=False, splittable=True) if len(ordered) > 1 else None


def _table(model: Model) -> LazyTensor | None:
    tables = [
        w for name, w in model.weights.items() if len(w.shape) == 2 and is_token_embedding(name)
    ]
    vocabulary = model.setting("vocab_size")
    if not tables:  # an unlisted name; a head's would say so
        per_token = (w for w in model.weights.values() if w.shape[:-1] == (vocabulary,))
        tables = [w for w in per_token if may_be_embedding(w.name.rpartition(".")[0])]
    return max(
        tables,
        key=lambda w: (w.shape[0] == vocabulary, "shared" in w.name, "decoder" in w.name, w.count),
        default=None,
    )
