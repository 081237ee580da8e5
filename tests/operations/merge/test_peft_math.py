"""Every PEFT option that changes the arithmetic of a merge."""

import math
import zipfile

import pytest
import torch
from peft import AdaLoraConfig, HRAConfig, VeraConfig

import lorafold
from tests.support import models
from tests.support.models import ALPHA, RANK, assert_logits, assert_merged, logits, lora, train

QV = ["q_proj", "v_proj"]
BIASED = {"attention_bias": True, "mlp_bias": True}
DORA = {"use_dora": True}

# Family, changes to its config, targets, adapter options.
CASES = {
    "plain": ("llama", {}, "all-linear", {}),
    "fractional alpha": ("llama", {}, QV, {"lora_alpha": 2.5}),
    "rank above the layer's size": ("llama", {}, QV, {"r": 20, "lora_alpha": 30}),
    "some layers": ("llama", {}, QV, {"layers_to_transform": [1]}),
    "rank pattern": ("llama", {}, QV, {"rank_pattern": {"v_proj": 6}}),
    "alpha pattern": ("llama", {}, QV, {"alpha_pattern": {r"layers\.1\..*": 11}}),
    "anchored pattern": ("llama", {}, QV, {"alpha_pattern": {r"^model\.layers\.0.*": 9}}),
    "pattern of a part of a word": ("llama", {}, QV, {"alpha_pattern": {"proj": 11}}),
    "first pattern wins": ("llama", {}, QV, {"alpha_pattern": {".*_proj": 9, "v_proj": 1}}),
    "rslora": ("llama", {}, QV, {"use_rslora": True}),
    "rslora with patterns": (
        "llama",
        {},
        QV,
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 7}},
    ),
    "embedding": ("llama", {}, ["embed_tokens"], {}),
    "square embedding": ("llama", {"hidden_size": models.VOCAB}, ["embed_tokens", "lm_head"], {}),
    "conv1d layers": ("gpt2", {}, ["c_attn", "c_fc", "c_proj"], {"fan_in_fan_out": True}),
    "1-d convolution": ("whisper", {}, ["conv1", "conv2"], {}),
    "2-d convolution": ("vit", {}, ["projection"], {}),
    "3-d convolution": ("qwen2_vl", {}, ["patch_embed.proj"], {}),
    "biases of targets": ("llama", BIASED, QV, {"bias": "lora_only"}),
    "all biases": ("llama", BIASED, QV, {"bias": "all"}),
    "lora bias": ("llama", BIASED, QV, {"lora_bias": True}),
    "lora bias on replaced biases": ("llama", BIASED, QV, {"lora_bias": True, "bias": "all"}),
    "dora": ("llama", {}, "all-linear", DORA),
    "dora with biases": ("llama", BIASED, QV, DORA),
    "dora with rslora": ("llama", {}, QV, DORA | {"use_rslora": True}),
    "dora on conv1d layers": ("gpt2", {}, ["c_attn", "c_proj"], DORA | {"fan_in_fan_out": True}),
    "dora on an embedding": ("llama", {}, ["embed_tokens"], DORA),
    "dora on a 1-d convolution": ("whisper", {}, ["conv1", "conv2"], DORA),
    "dora on a 2-d convolution": ("vit", {}, ["projection"], DORA),
    "pissa": ("llama", {}, "all-linear", {"init_lora_weights": "pissa"}),
    "pissa with a rank pattern": (
        "llama",
        {},
        QV,
        {"init_lora_weights": "pissa", "rank_pattern": {"v_proj": 5}},
    ),
    "pissa on conv1d layers": (
        "gpt2",
        {},
        ["c_attn", "c_proj"],
        {"init_lora_weights": "pissa", "fan_in_fan_out": True},
    ),
    "olora": ("llama", {}, "all-linear", {"init_lora_weights": "olora"}),
    "olora with rslora": ("llama", {}, QV, {"init_lora_weights": "olora", "use_rslora": True}),
    "gaussian": ("llama", {}, QV, {"init_lora_weights": "gaussian"}),
    "orthogonal": ("llama", {}, QV, {"init_lora_weights": "orthogonal", "r": 4}),
}


@pytest.fixture
def base(tmp_path):
    return models.save_base(tmp_path / "base", "llama")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.one_case_in(2)
@pytest.mark.parametrize(("family", "changes", "targets", "options"), CASES.values(), ids=CASES)
def test_merged_model_behaves_as_base_plus_adapter(
    tmp_path, out, family, changes, targets, options
):
    base = models.save_base(tmp_path / "base", family, **changes)
    adapter = train(base, tmp_path / "adapter", lora(targets, **options))
    report = lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    assert not report.unmatched
    assert models.changed_tensors(base, out)


def test_sharded_base_keeps_its_shards_and_untouched_tensors(tmp_path, out):
    base, index = tmp_path / "base", "model.safetensors.index.json"
    models.build("llama").save_pretrained(base, max_shard_size="5KB")
    adapter = train(base, tmp_path / "adapter", lora(QV))
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    shards = models.read_config(base, index)["weight_map"]
    assert len(set(shards.values())) > 2
    assert models.read_config(out, index)["weight_map"] == shards
    assert models.changed_tensors(base, out) == models.deltas(adapter.path).keys()


def test_report_gives_each_modules_own_rank_alpha_and_scale(tmp_path, base, out):
    config = lora(QV, use_rslora=True, rank_pattern={"q_proj": 4}, alpha_pattern={"v_proj": 7})
    adapter = train(base, tmp_path / "adapter", config)
    report = lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    assert len(report.modules) == 4
    for module in report.modules:
        rank, alpha = (4, ALPHA) if "q_proj" in module.name else (RANK, 7)
        assert (module.rank, module.alpha) == (rank, alpha)
        assert module.scale == pytest.approx(alpha / math.sqrt(rank))


@pytest.mark.parametrize(
    ("family", "targets", "flag"),
    [("gpt2", ["attn.c_proj"], True), ("gpt2", ["attn.c_proj"], False), ("llama", QV[:1], True)],
)
def test_architecture_not_the_saved_flag_orients_square_weights(
    tmp_path, out, family, targets, flag
):
    base = models.save_base(tmp_path / "base", family)
    adapter = train(base, tmp_path / "adapter", lora(targets, fan_in_fan_out=family == "gpt2"))
    models.edit_adapter_config(adapter.path, fan_in_fan_out=flag)
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("strength", [0.4, -1.0, 1.5])
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_strength_scales_the_whole_change_of_a_weight(tmp_path, base, out, dora, strength):
    adapter = train(base, tmp_path / "adapter", lora(QV, use_dora=dora))
    weights, saved = models.read_tensors(base), models.read_tensors(adapter.path)
    changes = models.deltas(adapter.path)
    for name in changes if dora else ():
        magnitude = saved[models.PREFIX + name.replace(".weight", ".lora_magnitude_vector")]
        direction = torch.nn.functional.normalize(weights[name] + changes[name], dim=1)
        changes[name] = magnitude[:, None] * direction - weights[name]
    assert_logits(models.logits_with(base, "CausalLM", changes), adapter.after, adapter.before)

    lorafold.merge(base, adapter.path, out, strength=strength)
    expected = models.logits_with(base, "CausalLM", {k: strength * v for k, v in changes.items()})
    assert_logits(logits(models.reload(out, "CausalLM")), expected, adapter.before)


def test_strength_scales_a_lora_bias(tmp_path, out):
    base = models.save_base(tmp_path / "base", "llama", **BIASED)
    adapter = train(base, tmp_path / "adapter", lora(QV, lora_bias=True))
    halved = train(base, tmp_path / "halved", lora(QV, lora_bias=True, lora_alpha=ALPHA / 2))
    lorafold.merge(base, adapter.path, out, strength=0.5)
    assert_merged(out, halved)


@pytest.mark.parametrize("pruned", [False, True], ids=["whole", "pruned"])
def test_adalora_is_scaled_by_its_initial_rank(tmp_path, base, out, pruned):
    model = models.load(base, "CausalLM")
    before = logits(model)
    config = AdaLoraConfig(target_modules=QV, init_r=4, target_r=2, lora_alpha=40, total_step=9)
    wrapped = models.attach(model, config)
    if pruned:
        masks = [[True, False, True, False], [False] * 4, [True] * 4, [False, False, False, True]]
        values = {name: p for name, p in model.named_parameters() if "lora_E" in name}
        wrapped.peft_config["default"].rank_pattern = dict(zip(values, masks, strict=True))
        for value, mask in zip(values.values(), masks, strict=True):
            value.data *= torch.tensor(mask)[:, None]
    adapter = models.Trained(tmp_path / "adapter", "CausalLM", before, logits(wrapped))
    wrapped.save_pretrained(adapter.path)
    ranks = {len(t) for name, t in models.read_tensors(adapter.path).items() if "lora_E" in name}
    assert ranks == ({0, 1, 2, 4} if pruned else {4})
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_pickled_adapter_merges_whatever_device_saved_it(tmp_path, base, out, monkeypatch, device):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: device)
        adapter = train(base, tmp_path / "adapter", lora(QV), save={"safe_serialization": False})
    with zipfile.ZipFile(adapter.path / "adapter_model.bin") as archive:
        assert device.encode() in archive.read("adapter_model/data.pkl")
    lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)


@pytest.mark.parametrize("overall", [1.0, 0.5])
def test_several_adapters_add_up_without_cross_terms(tmp_path, base, out, overall):
    first = train(base, tmp_path / "first", lora(QV))
    second = train(base, tmp_path / "second", lora(["v_proj", "up_proj"], r=2), seed=4)
    lorafold.merge(base, [first.path, (second.path, -0.7)], out, strength=overall)
    total = models.deltas(first.path, overall * ALPHA / RANK)
    for name, delta in models.deltas(second.path, overall * -0.7 * ALPHA / 2).items():
        total[name] = total.get(name, 0) + delta
    expected = models.logits_with(base, "CausalLM", total)
    assert_logits(logits(models.reload(out, "CausalLM")), expected, first.before)


def test_dora_acts_on_the_result_of_the_adapters_before_it(tmp_path, base, out):
    first = train(base, tmp_path / "first", lora(QV))
    model = models.load(base, "CausalLM")
    for name, delta in models.deltas(first.path).items():
        model.get_parameter(name).data += delta.float()
    second = train(base, tmp_path / "second", lora(QV, **DORA), model=model, seed=4)
    lorafold.merge(base, [first.path, second.path], out)
    assert_merged(out, second)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"init_lora_weights": "corda"}, "corda"),
        ({"init_lora_weights": "lora_ga"}, "lora.ga"),
        ({"alora_invocation_tokens": [3, 7]}, "alora"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer.replication"),
    ],
)
def test_variant_that_the_files_cannot_settle_is_refused(tmp_path, base, out, changes, name):
    adapter = train(base, tmp_path / "adapter", lora(QV))
    models.edit_adapter_config(adapter.path, **changes)
    with pytest.raises(lorafold.LorafoldError, match=f"(?i){name}"):
        lorafold.merge(base, adapter.path, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("config", "name"),
    [(HRAConfig(target_modules=QV), "hra"), (VeraConfig(target_modules=QV, r=2), "vera")],
    ids=["hra", "vera"],
)
def test_other_peft_method_is_refused(tmp_path, base, out, config, name):
    adapter = train(base, tmp_path / "adapter", config)
    with pytest.raises(lorafold.LorafoldError, match=f"(?i){name}"):
        lorafold.merge(base, adapter.path, out)
    assert not out.exists()
