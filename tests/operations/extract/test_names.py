"""PEFT applies all of an extraction, whatever transformers does to the weights on loading."""

import subprocess
import sys

import pytest
import torch

import lorafold
from lorafold.deferred import install_command
from tests.support import loading, models
from tests.support.loading import assert_same_weights, fine_tune, in_peft, notable


def saved_pair(tmp_path, family, original=True, **changes):
    model = fine_tune(loading.save_base(tmp_path / "base", family, **changes))
    model.save_pretrained(tmp_path / "tuned", save_original_format=original)
    return model, tmp_path / "base", tmp_path / "tuned"


def extract_and_check(model, base, tuned, **options):
    adapter, merged = base.with_name("adapter"), base.with_name("merged")
    report = lorafold.extract(base, tuned, adapter, **options or {"rank": 3})
    wrapped = in_peft(model, base, adapter)
    torch.testing.assert_close(models.logits(wrapped), models.logits(model), rtol=0, atol=2e-4)
    assert_same_weights(wrapped.merge_and_unload(), model)
    lorafold.merge(base, adapter, merged)
    assert_same_weights(type(model).from_pretrained(merged), model)
    assert lorafold.verify(merged, base, adapter).faithful
    assert report.total_error < 1e-4
    return report


@pytest.mark.slow_except("vit", "qwen2_moe")
@pytest.mark.parametrize(
    "family",
    "vit llava qwen2_vl gpt_neox nomic_bert gte molmo2_text mixtral qwen2_moe granitemoe gpt_oss "
    "llama4_text mamba whisper".split(),
)
def test_peft_and_merge_both_arrive_at_the_fine_tune(family, tmp_path):
    assert not notable(extract_and_check(*saved_pair(tmp_path, family)))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "llama4_text"])
def test_square_experts_keep_their_orientation(family, tmp_path):
    extract_and_check(*saved_pair(tmp_path, family, intermediate_size=models.HIDDEN))


@pytest.mark.slow_except("qwen3_moe")
@pytest.mark.parametrize("family", ["qwen3_moe", "gte"])
def test_the_fine_tune_may_be_saved_in_another_layout_than_the_base(family, tmp_path):
    report = extract_and_check(*saved_pair(tmp_path, family, original=False), max_error=1e-4)
    assert {module.rank for module in report.modules} == {2}


def test_a_checkpoint_without_its_prefix_gets_the_one_of_its_class(tmp_path):
    model, base, tuned = saved_pair(tmp_path, "gpt2")
    for folder in (base, tuned):
        models.rename_tensors(folder, ("transformer.", ""))
    extract_and_check(model, base, tuned)


def test_a_fine_tune_of_the_head_alone_is_an_adapter_without_factors(tmp_path):
    model = loading.save_base(tmp_path / "base", "vit")
    fine_tune(model.classifier)
    model.save_pretrained(tmp_path / "tuned")
    assert not extract_and_check(model, tmp_path / "base", tmp_path / "tuned").modules
    with pytest.raises(lorafold.LorafoldError, match=r"above --max-size.*stores whole"):
        lorafold.extract(tmp_path / "base", tmp_path / "tuned", max_size=100)


def test_a_head_that_only_the_fine_tune_ties_is_extracted(tmp_path):
    model = fine_tune(loading.save_base(tmp_path / "base", "llama"))
    model.lm_head.weight, model.config.tie_word_embeddings = model.model.embed_tokens.weight, True
    model.save_pretrained(tmp_path / "tuned")
    assert not notable(extract_and_check(model, tmp_path / "base", tmp_path / "tuned"))


def test_layers_of_the_base_that_transformers_does_not_load_are_no_obstacle(tmp_path):
    model, base, tuned = saved_pair(tmp_path, "qwen3_moe")
    extra = {"mtp.layers.0.mlp.up_proj.weight": torch.ones(3, 4)}
    models.write_tensors(base, models.read_tensors(base) | extra)
    assert not notable(extract_and_check(model, base, tuned))


@pytest.mark.parametrize("pattern", ["w2$", "down_proj$"], ids=["on disk", "in memory"])
def test_only_takes_either_name(pattern, tmp_path):
    _, base, tuned = saved_pair(tmp_path, "mixtral")
    names = [m.name for m in lorafold.extract(base, tuned, rank=2, only=pattern).modules]
    assert names == [f"model.layers.{i}.mlp.experts.down_proj" for i in range(2)]


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize(
    "options",
    [{"max_size": "14kB"}, {"max_error": 1e-3}, {"max_error": 1e-3, "pad": True}],
    ids=str,
)
def test_stacks_of_unequal_ranks_load(options, tmp_path):
    model = fine_tune(loading.save_base(tmp_path / "base", "qwen3_moe"), "experts")
    fine_tune(model, r"1\.mlp\.experts\.down_proj").save_pretrained(tmp_path / "tuned")
    report = extract_and_check(model, tmp_path / "base", tmp_path / "tuned", **options)
    assert (len({module.rank for module in report.modules}) == 1) == ("pad" in options)


def test_a_model_that_also_has_its_own_code_is_told_which_class_to_load(tmp_path):
    _, base, tuned = saved_pair(tmp_path, "nomic_bert")
    models.edit_config(tuned, auto_map={"AutoModel": "modeling.Model"})
    assert "without trust_remote_code" in lorafold.extract(base, tuned, rank=2).warnings[-1]


def test_factors_that_peft_itself_loses_are_named(tmp_path):
    _, base, tuned = saved_pair(tmp_path, "laguna")
    (warning,) = notable(lorafold.extract(base, tuned, rank=3))
    assert "PEFT renames the factors of model.layers.1.mlp.shared_experts" in warning


@pytest.mark.parametrize(
    ("family", "words"), [("mixtral", "renames model.layers.0"), ("gte", "could not be checked")]
)
def test_without_transformers_it_warns_and_merge_applies_all(family, words, tmp_path, monkeypatch):
    model, base, tuned = saved_pair(tmp_path, family)
    with monkeypatch.context() as patch:
        loading.hide_transformers(patch)
        (warning,) = notable(lorafold.extract(base, tuned, tmp_path / "adapter", rank=8))
        lorafold.merge(base, tmp_path / "adapter", tmp_path / "merged")
    assert words in warning
    assert install_command("calibrate") in warning
    assert_same_weights(type(model).from_pretrained(tmp_path / "merged"), model)


@pytest.mark.slow
def test_common_models_do_not_import_transformers(tmp_path):
    saved_pair(tmp_path, "llama")
    experts = models.save_base(tmp_path / "moe", "qwen3_moe")
    config = models.lora(["q_proj"], target_parameters=["experts.gate_up_proj"])
    models.train(experts, tmp_path / "moe_adapter", config)
    script = """if True:
        import sys, lorafold
        lorafold.inspect("moe_adapter", base="moe")
        assert "torch" not in sys.modules
        assert not lorafold.extract("base", "tuned", "a", rank=2).warnings
        assert not lorafold.combine(["a"], "b", base="base").warnings
        lorafold.merge("base", "a")
        lorafold.merge("moe", "moe_adapter")
        assert "transformers" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
