"""Each name gets the kinds that its layer has in real models, and no others."""

import pytest
import torch

import lorafold
from lorafold.architectures import registry
from lorafold.architectures.core.architecture import Architecture, LayerKind
from lorafold.architectures.core.layer_kinds import (
    is_bare_parameter,
    is_embedding,
    is_token_embedding,
    may_be_embedding,
)
from lorafold.matching.replacements import may_resize
from tests.support import plain

TOKENS = """
    model.embed_tokens transformer.wte shared gpt_neox.embed_in tok_embeddings
    bert.embeddings.word_embeddings transformer.word_embedding backbone.embeddings embedding
    transformer.tokens_embed transformer.w
"""
# No head is tied to these, though some hold token vectors.
OTHER_EMBEDDINGS = """
    emb text_encoder.text_model.embeddings.token_embedding cond_stage_model.model.token_embedding
    lora_te_model_embed_tokens transformer.wpe decoder.embed_positions
    bert.embeddings.token_type_embeddings encoder.block.0.SelfAttention.relative_attention_bias
"""
NAMED_ALIKE = "patch_embedding time_embedding x_embedder embed_out resnets.0.time_emb_proj"
LINEAR = "lm_head embeddings.projection time_embed.0 mlp.shared_expert feed_forward.w attn.w"


def kinds(module):
    return (
        is_token_embedding(f"{module}.weight"),
        is_embedding(module, (7, 4)),
        may_be_embedding(module),
    )


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (TOKENS, (True, True, True)),
        (OTHER_EMBEDDINGS, (False, True, True)),
        (NAMED_ALIKE, (False, False, True)),
        (LINEAR, (False, False, False)),
    ],
    ids=["tokens", "other embeddings", "named alike", "linear"],
)
def test_each_kind_of_embedding_implies_the_next(modules, expected):
    assert {name: kinds(name) for name in modules.split()} == dict.fromkeys(
        modules.split(), expected
    )


def test_only_a_weight_of_two_axes_is_an_embedding():
    assert not is_embedding("embeddings", (7, 4, 3, 3))
    assert not is_token_embedding("embeddings.bias") and not is_token_embedding("embeddings")


def test_bare_parameters():
    bare = "blocks.0.modulation blocks.0.scale_shift_table_a2v pos_embed x_pad_token"
    assert all(map(is_bare_parameter, bare.split()))
    assert not any(map(is_bare_parameter, ["layers.0.adaln_modulation", "pos_embed.proj"]))


def test_only_layers_with_a_row_for_each_token_or_label_may_grow():
    growing = "emb.weight wte.weight lm_head.bias cls.predictions.bias decoder.weight score.weight"
    fixed = "wpe.weight token_embedding.weight time_emb.weight blocks.0.attn.proj_out.weight"
    assert all(map(may_resize, growing.split()))
    assert not any(map(may_resize, fixed.split()))


def test_a_family_adds_its_own_names(monkeypatch):
    assert kinds("model.lexicon") == (False, False, False)
    family = Architecture(layer_kinds={LayerKind.TOKEN_EMBEDDING: r"(^|\.)lexicon$"})
    monkeypatch.setattr(registry, "ARCHITECTURES", (*registry.ARCHITECTURES, family))
    assert kinds("model.lexicon") == (True, True, True)


@pytest.mark.parametrize("module", ["embeddings", "transformer.tokens_embed", "transformer.w"])
def test_extract_gives_no_linear_pair_to_a_token_embedding(module):
    base = {f"{module}.weight": plain.noise(12, 8), "layers.0.proj.weight": plain.noise(8, 8)}
    change = plain.noise(12, 1, seed=1) @ plain.noise(1, 8, seed=2)
    tuned = {name: weight + change[: len(weight)] for name, weight in base.items()}
    adapter = lorafold.extract(base, tuned, rank=2).tensors
    assert [key for key in adapter if module in key] == [f"base_model.model.{module}.weight"]
    assert torch.equal(adapter[f"base_model.model.{module}.weight"], tuned[f"{module}.weight"])
