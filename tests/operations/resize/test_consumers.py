"""Resized adapters load in PEFT and diffusers, and apply the predicted update there."""

import json
import warnings

import diffusers
import pytest
import torch
from peft import AdaLoraConfig, LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import get_peft_model_state_dict

import lorafold
from lorafold.errors import UsageError
from tests.support import models, plain
from tests.support.single_files import error, truncated

TARGETS = ["q_proj", "v_proj", "down_proj"]
PATTERNS = {"rank_pattern": {"v_proj": 4}, "alpha_pattern": {r"0\.mlp\.down_proj": 1.5}}
CONFIGS = {
    "plain": ("llama", TARGETS, {}),
    "patterns": ("llama", TARGETS, PATTERNS),
    "rslora": ("llama", TARGETS, PATTERNS | {"use_rslora": True}),
    "embedding": ("llama", ["embed_tokens", "lm_head", "q_proj"], {}),
    "conv1d": ("gpt2", ["c_attn", "c_proj"], {"fan_in_fan_out": True}),
    "convolution": ("vit", ["projection", "q_proj"], {"modules_to_save": ["classifier"]}),
}


def in_peft(base, folder, task="CausalLM"):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|did not match any)")
        return PeftModel.from_pretrained(models.load(base, task), folder)


def applied(model):
    """Each layer's update, as PEFT computes it."""
    layers = ((n, layer) for n, layer in model.named_modules() if isinstance(layer, LoraLayer))
    return {n: m.get_delta_weight(*m.scaling).detach().double().flatten(1) for n, m in layers}


def assert_predicted(new, old, report):
    ranks = {module.name: module.rank for module in report.modules}
    rank_of = {n: ranks.get(n) or ranks[n.removeprefix(models.PREFIX)] for n in old}
    plain.assert_same(new, {name: truncated(old[name], rank_of[name]) for name in old})
    assert error(new, old) == pytest.approx(report.error, rel=1e-3)


@pytest.fixture
def trained(tmp_path):
    def train(config, family="llama", **changes):
        base = models.save_base(tmp_path / "base", family, **changes)
        return base, models.train(base, tmp_path / "lora", config), tmp_path / "out"

    return train


@pytest.mark.slow_except("plain-goal0")
@pytest.mark.parametrize("goal", [{"rank": 2}, {"rule": "sv_fro=0.85"}])
@pytest.mark.parametrize("case", CONFIGS)
def test_peft_applies_the_truncated_update(trained, case, goal):
    family, targets, options = CONFIGS[case]
    base, old, out = trained(models.lora(targets, r=6, **options), family)
    report = lorafold.resize(old.path, out, **goal)
    before, after = (applied(in_peft(base, folder, old.task)) for folder in (old.path, out))
    assert_predicted(after, before, report)
    mixed = len({module.rank for module in report.modules}) > 1
    assert mixed == any("--pad" in warning for warning in report.warnings)


def test_padding_gives_one_rank_and_scale_and_the_same_model(trained):
    patterns = {"rank_pattern": {"value": 2}, "alpha_pattern": {"query": 9}, "use_rslora": True}
    config = models.lora(["query", "value", "key"], lora_bias=True, **patterns)
    base, old, out = trained(config, "bert")
    lorafold.resize(old.path, out, pad=True)
    written = models.read_config(out, "adapter_config.json")
    assert not any(written[key] for key in patterns)
    models.assert_logits(models.logits(in_peft(base, out, old.task)), old.after, old.before)


def test_experts_are_reduced_one_by_one(trained):
    parameters = ["experts.gate_up_proj", "experts.down_proj"]
    base, old, out = trained(models.lora([], r=4, target_parameters=parameters), "qwen3_moe")
    lorafold.resize(old.path, out, rank=2)
    weights = models.read_tensors(base)
    before, after = (lorafold.merge(base, folder).tensors for folder in (old.path, out))
    for name in (name for name in weights if ".experts." in name and "down" in name):
        expected = truncated(before[name] - weights[name], 2).float()
        torch.testing.assert_close(after[name] - weights[name], expected, atol=1e-5, rtol=0)
    lorafold.merge(base, out, out / "merged")
    merged = models.logits(models.reload(out / "merged", old.task))
    models.assert_logits(models.logits(in_peft(base, out)), merged, old.before)


@pytest.mark.parametrize(
    "config",
    [
        models.lora(TARGETS, init_lora_weights="pissa"),
        models.lora(TARGETS, init_lora_weights="olora"),
        AdaLoraConfig(target_modules=TARGETS, init_r=4, target_r=2, lora_alpha=50, total_step=9),
    ],
)
def test_other_starts_and_adalora_become_plain_lora(trained, config):
    base, old, out = trained(config)
    lorafold.resize(old.path, out, rank=6, base=base)
    written = models.read_config(out, "adapter_config.json")
    assert (written["peft_type"], written["init_lora_weights"]) == ("LORA", True)
    models.assert_logits(models.logits(in_peft(base, out)), old.after, old.before)


def test_dora_has_the_reported_error_in_peft(trained):
    base, old, out = trained(models.lora(TARGETS, r=6, use_dora=True))
    report, weights = lorafold.resize(old.path, out, rank=2, base=base), models.read_tensors(base)

    def effect(folder):
        merged = in_peft(base, folder).merge_and_unload().state_dict()
        return {name: merged[name].double() - weights[name] for name in weights}

    assert error(effect(out), effect(old.path)) == pytest.approx(report.error, rel=1e-3)


def test_an_alpha_that_the_file_lacks_stays_the_same(job):
    state = models.read_tensors(job.adapter)
    report = lorafold.resize(state, rank=2)
    merged = lorafold.merge(job.tensors, report.tensors, alpha=plain.ALPHA).tensors
    name = "layers.1.proj.weight"
    expected = truncated(job.expected[name] - job.tensors[name], 2)
    torch.testing.assert_close(merged[name] - job.tensors[name], expected.float())
    assert "same alpha" in report.warnings[0]


def test_a_config_cannot_be_left_behind(job):
    with pytest.raises(UsageError, match="must be a folder"):
        lorafold.resize(job.adapter, job.out / "small.safetensors", rank=1)
    assert lorafold.resize(job.adapter, rank=1).config["r"] == 1


def flux():
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    sizes |= {"in_channels": 12, "joint_attention_dim": 10, "pooled_projection_dim": 6}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=2, **sizes)


@pytest.mark.parametrize("with_header", [True, False])
def test_diffusers_applies_the_truncated_update_at_mixed_ranks(tmp_path, with_header):
    model = flux()
    config = LoraConfig(
        target_modules=["to_q", "proj_out"],
        r=6,
        lora_alpha=2,
        use_rslora=True,
        alpha_pattern={"to_q": 9},
        init_lora_weights=False,
    )
    model.add_adapter(config)
    state = get_peft_model_state_dict(model)
    state["proj_out.lora_B.weight"][:, 1:] = 0  # a tail of other names, at a rank of its own
    header = json.loads(json.dumps(config.to_dict(), default=list)) if with_header else None
    diffusers.FluxPipeline.save_lora_weights(
        tmp_path / "old", state, transformer_lora_adapter_metadata=header
    )
    report = lorafold.resize(tmp_path / "old", tmp_path / "new", rule="sv_fro=0.9")

    def loaded(folder):
        model = flux()
        model.load_lora_adapter(folder, weight_name="pytorch_lora_weights.safetensors")
        return {f"transformer.{name}": update for name, update in applied(model).items()}

    assert len({module.rank for module in report.modules}) > 1
    assert_predicted(loaded(tmp_path / "new"), loaded(tmp_path / "old"), report)
