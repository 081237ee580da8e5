"""`resize` and `convert` bake a strength or an alpha in, and `resize` chooses modules."""

import json
from functools import partial

import pytest
import torch
from hypothesis import given, strategies
from safetensors.torch import save_file

import lorafold
from tests.support import models, native, plain, served, single_files, widths
from tests.support.models import lora

COMMANDS = {"resize": lorafold.resize, "convert": partial(lorafold.convert, to="peft")}
both_commands = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
TARGETS = ["q_proj", "down_proj"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return models.save_base(folder, "llama", num_hidden_layers=3, attention_bias=True)


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """It leaves out the last block, so that only the base shows each block's depth."""
    config = lora(TARGETS, layers_to_transform=[0, 1], init_lora_weights=False)
    return models.train(base, tmp_path_factory.mktemp("adapter"), config)


@pytest.mark.one_case_in(7)
@pytest.mark.one_case_in(7)
@both_commands
@pytest.mark.parametrize(
    ("suffix", "options", "gains"),
    [
        (":0.7", {}, (0.7, 0.7)),
        (":-2", {"strength": 0.5}, (-1, -1)),
        (":1..0", {}, (1, 0.5)),
        (":2", {"block_weights": "0,3,1"}, (0, 6)),
        (":alpha=10", {}, (2, 2)),
        (":0.5:alpha=5..25", {"pad": True}, (0.5, 1.5)),
        ("", {"alpha": 15, "rank": 3}, (3, 3)),
    ],
)
def test_strengths_are_baked_in(command, suffix, options, gains, base, trained, tmp_path):
    report = command(f"{trained.path}{suffix}", tmp_path / "out", **options)
    updates = {n: gains[int(n.split(".")[2])] * d for n, d in models.deltas(trained.path).items()}
    expected = models.logits_with(base, "CausalLM", updates)
    models.assert_logits(served.peft_logits(base, tmp_path / "out"), expected, trained.before)
    assert report.error < 1e-6


@pytest.mark.slow_except("kohya")
@pytest.mark.parametrize("spelling", single_files.SPELLINGS)
@given(strength=strategies.sampled_from([-1.5, 0.1, 0.7, 3]), rank=strategies.integers(1, 8))
def test_a_resized_file_is_the_truncated_multiple(spelling, strength, rank):
    tensors = single_files.adapter(spelling)
    report = lorafold.resize((tensors, strength), rank=rank)
    old = {n: strength * u for n, u in single_files.updates(tensors, spelling).items()}
    new = single_files.updates(report.tensors, spelling)
    best = {name: single_files.truncated(update, rank) for name, update in old.items()}
    assert single_files.error(new, best) < 1e-4
    assert report.error == pytest.approx(single_files.error(new, old), abs=1e-4)


@pytest.mark.parametrize(
    "command", [partial(lorafold.resize, rank=6), partial(lorafold.convert, to="kohya")]
)
def test_differences_and_lokr_take_the_strength_too(command):
    base = {"a.weight": plain.noise(6, 8), "n.weight": plain.noise(6), "a.bias": plain.noise(6)}
    adapter = {
        "a.lokr_w1": plain.noise(2, 2),
        "a.lokr_w2": plain.noise(3, 4, seed=1),
        "a.diff_b": plain.noise(6, seed=2),
        "n.diff": plain.noise(6, seed=3),
    }
    adapter = {f"lora_unet_{key}": tensor for key, tensor in adapter.items()}
    result = command((adapter, 0.7), base=base).tensors
    found, expected = (lorafold.merge(base, own).tensors for own in (result, (adapter, 0.7)))
    torch.testing.assert_close(found, expected)


@both_commands
def test_a_trained_bias_takes_the_strength(command, base, tmp_path):
    adapter = models.train(base, tmp_path / "adapter", lora(["q_proj"], lora_bias=True)).path
    command((adapter, 0.3), tmp_path / "out")
    found, expected = (lorafold.merge(base, a).tensors for a in (tmp_path / "out", (adapter, 0.3)))
    torch.testing.assert_close(found, expected)


def test_dora_takes_a_strength_only_as_plain_lora(base, tmp_path):
    adapter = models.train(base, tmp_path / "dora", lora(TARGETS, use_dora=True)).path
    for command in COMMANDS.values():
        with pytest.raises(lorafold.LorafoldError, match="--rank"):
            command((adapter, 0.5))
    lorafold.convert((adapter, 0.5), out := tmp_path / "out", to="peft", rank=16)
    found, expected = (lorafold.merge(base, own).tensors for own in (out, (adapter, 0.5)))
    torch.testing.assert_close(found, expected)


def test_an_adapter_without_an_alpha_takes_a_strength():
    base, pairs = native.rwkv()
    adapter = native.with_loralib_keys(pairs)
    report = lorafold.resize((adapter, "0.5..1", 12), base=base)
    expected = lorafold.merge(base, (adapter, "0.5..1", 12)).tensors
    torch.testing.assert_close(lorafold.merge(base, report.tensors, alpha=12).tensors, expected)
    assert any("with alpha 12" in text for text in report.warnings)


@pytest.mark.one_case_in(3)
@both_commands
@pytest.mark.parametrize("options", [{"use_dora": True}, {"init_lora_weights": "pissa"}])
def test_the_base_comes_from_the_config(command, options, base, tmp_path):
    trained = models.train(base, tmp_path / "adapter", lora(TARGETS, **options))
    command(trained.path, out := tmp_path / "out", rank=16)
    models.assert_logits(served.peft_logits(base, out), trained.after, trained.before)


@both_commands
def test_a_live_model_takes_a_strength(command, base, tmp_path):
    wrapped = models.attach(models.load(base, "CausalLM"), lora(TARGETS))
    wrapped.save_pretrained(tmp_path)
    found, expected = (command((own, 0.5)).tensors for own in (wrapped, tmp_path))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("choice", [{"only": "q_proj"}, {"skip": ["mlp", "nowhere"]}])
def test_skipped_modules_leave_the_file_and_the_config(choice, base, trained, tmp_path):
    report = lorafold.resize(trained.path, out := tmp_path / "out", **choice)
    whole = models.deltas(trained.path)
    kept = {name: update for name, update in whole.items() if "q_proj" in name}
    expected = models.logits_with(base, "CausalLM", kept)
    models.assert_logits(served.peft_logits(base, out), expected, trained.before)
    zeroed = dict.fromkeys(whole, 0) | kept
    assert report.error == pytest.approx(single_files.error(zeroed, whole), 1e-4)
    assert len(report.skipped) == 2
    assert any("nowhere" in text for text in report.warnings) == ("skip" in choice)


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize(
    ("options", "skip"),
    [
        ({"modules_to_save": ["lm_head", "norm"]}, "lm_head"),
        ({"bias": "all"}, r"0\.self_attn\.q_proj$"),
        ({"lora_bias": True}, r"0\.self_attn\.q_proj"),
        ({"lora_bias": True}, r"\.bias$"),
        ({"trainable_token_indices": [3]}, "embed_tokens"),
        ({"use_dora": True}, r"layers\.0"),
    ],
)
def test_the_rest_loads_in_peft_as_it_merges(options, skip, base, tmp_path):
    trained = models.train(base, tmp_path / "adapter", lora(["q_proj"], **options))
    lorafold.resize(trained.path, tmp_path / "out", skip=skip)
    lorafold.merge(base, trained.path, tmp_path / "merged", skip=skip)
    expected = models.logits(models.reload(tmp_path / "merged", "CausalLM"))
    models.assert_logits(served.peft_logits(base, tmp_path / "out"), expected, trained.after)


@pytest.mark.slow_except("down_proj")
@pytest.mark.parametrize("skip", ["down_proj", "gate_up_proj", "experts", r"layers\.0"])
def test_stacks_of_experts_can_be_skipped(skip, tmp_path):
    base = models.save_base(tmp_path / "base", "qwen3_moe")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    trained = models.train(base, tmp_path / "adapter", lora(["q_proj"], target_parameters=stacks))
    lorafold.resize(trained.path, tmp_path / "out", skip=skip)
    lorafold.merge(base, trained.path, tmp_path / "merged", skip=skip)
    expected = models.logits(models.reload(tmp_path / "merged", "CausalLM"))
    models.assert_logits(served.peft_logits(base, tmp_path / "out"), expected, trained.after)


def test_a_header_loses_the_config_of_a_skipped_component(tmp_path):
    layers = ["unet.a.to_q", "unet.a.to_k", "text_encoder.b.q_proj"]
    tensors = {
        f"{layer}.lora_{role}.weight": plain.noise(*shape)
        for layer in layers
        for role, shape in (("A", (2, 6)), ("B", (4, 2)))
    }
    fields = {"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "to_k", "q_proj"]}
    configs = {f"{part}.{k}": v for part in ("unet", "text_encoder") for k, v in fields.items()}
    save_file(
        tensors, path := tmp_path / "a.safetensors", {"lora_adapter_metadata": json.dumps(configs)}
    )
    report = lorafold.resize(path, only="to_q")
    header = json.loads(report.metadata["lora_adapter_metadata"])
    assert header["unet.target_modules"] == ["a.to_q"] and header["unet.lora_alpha"] == 6
    assert len(report.tensors) == 2 and not any(key.startswith("text") for key in header)


def test_a_selection_that_leaves_nothing_is_refused(trained):
    with pytest.raises(lorafold.LorafoldError, match="leave no module"):
        lorafold.resize(trained.path, only="nowhere")


@pytest.mark.slow_except("resize")
@both_commands
def test_the_evaluation_is_against_the_original_at_that_strength(command, tmp_path):
    widths.saved(widths.transformer("llama"), tmp_path / "base")
    adapter = models.train(tmp_path / "base", tmp_path / "adapter", lora(TARGETS)).path
    (text := tmp_path / "text.txt").write_text(" ".join(widths.words(100, 0)))
    run = partial(command, (adapter, 0.5), evaluate=text, window_tokens=16)
    exact, partial_ = run().evaluation, run(skip="q_proj").evaluation
    assert exact.results[0].kl < 1e-8 < partial_.results[0].kl < partial_.base.kl
