"""`convert --for vllm` writes what vLLM's loader reads rightly, or names what it cannot."""

import json

import pytest
import torch
from peft import IA3Config, LoHaConfig

import lorafold
from tests.support import models, pipelines, served
from tests.support.models import lora

TARGETS = ["q_proj", "down_proj"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_base(tmp_path_factory.mktemp("base"), "llama", attention_bias=True)


def for_vllm(adapter, out, **options):
    return lorafold.convert(adapter, out, to="peft", for_="vllm", **options)


SERVABLE = {
    "plain": lora(TARGETS),
    "patterns": lora(TARGETS, rank_pattern={"q_proj": 5}, alpha_pattern={"down_proj": 11}),
    "rslora": lora(TARGETS, use_rslora=True, rank_pattern={"q_proj": 2}),
    "dora": lora(TARGETS, use_dora=True),
    "pissa": lora(TARGETS, init_lora_weights="pissa"),
    "loha": LoHaConfig(target_modules=TARGETS, r=2, alpha=9),
    "ia3": IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"]),
    "adapted tables": lora(["q_proj", "embed_tokens", "lm_head"]),
    "saved tables": lora(TARGETS, modules_to_save=["embed_tokens", "lm_head"]),
    "tokens": lora(TARGETS, trainable_token_indices=[3, 7]),
}


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize("case", SERVABLE)
def test_the_result_answers_the_same_under_vllms_rules_and_in_peft(case, base, tmp_path):
    trained = models.train(base, tmp_path / "adapter", SERVABLE[case])
    report = for_vllm(trained.path, out := tmp_path / "out", tables="reduce")
    by_rules = models.logits_with(base, "CausalLM", served.vllm_updates(out))
    models.assert_logits(by_rules, trained.after, trained.before)
    models.assert_logits(served.peft_logits(base, out), trained.after, trained.before)
    assert report.serving.arguments == ("--enable-lora", "--max-lora-rank", "16")
    assert report.serving.is_supported and report.error < 1e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": "all"}, r"saved whole, .*bias.*--skip"),
        ({"lora_bias": True}, r"trained biases .*--skip"),
        ({"modules_to_save": ["norm"]}, r"saved whole, .*norm.*merge"),
        (
            {"modules_to_save": ["lm_head"]},
            r"saved embeddings or heads lm_head.weight .*--tables reduce",
        ),
        (
            {"modules_to_save": ["lm_head", "norm"]},
            r"saved embeddings or heads .*; nor .*saved whole",
        ),
        ({"r": 513}, r"rank of 513.*--rank 512"),
    ],
)
def test_what_cannot_be_served_is_named_with_a_remedy(options, message, base, tmp_path):
    trained = models.train(base, tmp_path / "adapter", lora(["q_proj"], **options))
    with pytest.raises(lorafold.LorafoldError, match=message):
        for_vllm(trained.path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"bias": "all"}, {"lora_bias": True}])
def test_skipping_the_biases_is_a_remedy_whose_cost_is_reported(options, base, tmp_path):
    trained = models.train(base, tmp_path / "adapter", lora(["q_proj"], **options))
    report = for_vllm(trained.path, tmp_path / "out", skip=r"\.bias$")
    expected = models.deltas(trained.path)
    torch.testing.assert_close(served.vllm_updates(tmp_path / "out"), expected)
    assert report.error > 0.01


def test_whole_tensors_that_were_not_trained_are_dropped(base, tmp_path):
    trained = models.train(base, tmp_path / "adapter", lora(TARGETS, modules_to_save=["norm"]))
    frozen = {models.PREFIX + n: t for n, t in models.read_tensors(base).items() if "norm" in n}
    models.write_tensors(trained.path, models.read_tensors(trained.path) | frozen)
    report = for_vllm(trained.path, tmp_path / "out")
    torch.testing.assert_close(served.vllm_updates(tmp_path / "out"), models.deltas(trained.path))
    assert {table.outcome for table in report.tables} == {"dropped"}


def test_added_tokens_call_for_a_merge(base, tmp_path):
    model = models.load(base, "CausalLM")
    model.resize_token_embeddings(models.VOCAB + 2, mean_resizing=False)
    trained = models.train(base, tmp_path / "adapter", lora(TARGETS), model=model)
    with pytest.raises(lorafold.LorafoldError, match=r"added tokens in .*embed_tokens.*merge"):
        for_vllm(trained.path, tmp_path / "out", tables="reduce")


def test_a_classifiers_head_stays_whole(base, tmp_path):
    task, config = "SequenceClassification", lora(TARGETS, task_type="SEQ_CLS")
    trained = models.train(base, tmp_path / "adapter", config, task)
    report = for_vllm(trained.path, out := tmp_path / "out")
    assert served.vllm_updates(out) and report.serving.arguments[-1] == "2"
    models.assert_logits(served.peft_logits(base, out, task), trained.after, trained.before)


def test_tables_are_refused_on_a_class_that_vllm_gives_none(tmp_path):
    base = models.save_base(tmp_path / "base", "qwen2_moe")
    trained = models.train(base, tmp_path / "adapter", lora(["q_proj", "lm_head"]))
    with pytest.raises(lorafold.LorafoldError, match="lm_head on Qwen2MoeForCausalLM"):
        for_vllm(trained.path, tmp_path / "out")


@pytest.mark.slow_except("qwen3_moe-True")
@pytest.mark.parametrize(("family", "is_mixed"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_experts_are_served_in_pairs(family, is_mixed, tmp_path, cli):
    base = models.save_base(tmp_path / "base", family)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    trained = models.train(base, tmp_path / "both", lora(["q_proj"], target_parameters=stacks))
    done = cli("convert", trained.path, "-o", out := tmp_path / "out", "--for", "vllm")
    assert ('"is_3d_lora_weight": true' in done.out) == is_mixed
    models.assert_logits(served.peft_logits(base, out), trained.after, trained.before)
    lone = models.train(base, tmp_path / "one", lora(["q_proj"], target_parameters=stacks[1:]))
    with pytest.raises(lorafold.LorafoldError, match="both gate_up_proj and down_proj"):
        for_vllm(lone.path, tmp_path / "refused")


def test_a_class_without_lora_gets_no_command(tmp_path, cli):
    base = models.save_base(tmp_path / "base", "gpt2")
    trained = models.train(base, tmp_path / "adapter", lora(["c_attn"], fan_in_fan_out=True))
    done = cli("convert", trained.path, "-o", tmp_path / "out", "--for", "vllm")
    assert "no LoRA for GPT2LMHeadModel" in done.out and "vllm serve" not in done.out
    assert "merge the adapter" in done.err


def test_the_rank_limit_is_one_that_vllm_accepts(base, tmp_path, cli):
    trained = models.train(base, tmp_path / "adapter", lora(TARGETS, r=20))
    done = cli("convert", trained.path, "--dry-run", "--for", "vllm", "--json")
    assert json.loads(done.out)["serving"]["max_lora_rank"] == 32


def test_a_diffusion_adapter_is_refused():
    tensors = pipelines.adapter(pipelines.build("flux"), "transformer.")[0]
    with pytest.raises(lorafold.LorafoldError, match="diffusion model"):
        for_vllm(tensors, None)


@pytest.mark.parametrize(
    "options", [{"for_": "tgi"}, {"to": "gguf"}, {"rank": 600}, {"tables": "keep"}, {"tables": "x"}]
)
def test_options_that_contradict_vllm_are_wrong_usage(options, job):
    with pytest.raises(ValueError, match="--"):
        lorafold.convert(job.adapter, **{"to": "peft", "for_": "vllm"} | options)
