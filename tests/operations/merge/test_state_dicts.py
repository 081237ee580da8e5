"""Bases, adapters and configs in memory."""

import pytest
from peft.utils import get_peft_model_state_dict

import lorafold
from tests.support import models


@pytest.fixture
def tied(tmp_path):
    return models.save_base(tmp_path / "base", "llama", tie_word_embeddings=True)


def test_an_adapter_and_its_config_need_no_files():
    model, config = models.build("llama"), models.lora(["q_proj"], use_rslora=True)
    before, wrapped = models.logits(model), models.attach(models.build("llama"), config)
    state = get_peft_model_state_dict(wrapped)
    model.load_state_dict(
        lorafold.merge(model.state_dict(), state, config=config.to_dict()).tensors
    )
    models.assert_logits(models.logits(model), models.logits(wrapped), before)


def test_trained_tokens_reach_every_name_of_a_shared_table(tied, tmp_path):
    config = models.lora(["q_proj"], trainable_token_indices=[3, 7])
    adapter, model = models.train(tied, tmp_path / "lora", config), models.load(tied, "CausalLM")
    model.load_state_dict(lorafold.merge(model.state_dict(), adapter.path).tensors)
    models.assert_logits(models.logits(model), adapter.after, adapter.before)


def test_a_shared_table_that_comes_apart_gets_a_warning(tied, tmp_path):
    adapter = models.train(tied, tmp_path / "lora", models.lora(["lm_head"]))
    for base in (tied, models.load(tied, "CausalLM").state_dict()):
        assert "tie_word_embeddings" in lorafold.merge(base, adapter.path).warnings[0]
