"""Adapters on mixtures of experts, whichever way the base and the adapter lay them out."""

import pytest
import torch

import lorafold
from tests.support import models
from tests.support.models import ALPHA, HIDDEN, PREFIX, RANK, assert_merged, lora, train

FAMILIES = ["qwen2_moe", "qwen3_moe", "mixtral", "granitemoe", "gpt_oss"]
GATE_UP, DOWN = "experts.gate_up_proj", "experts.down_proj"

# Family: its block on disk, and its gate, up and down projections there.
PER_EXPERT = {
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
}


def moe_base(tmp_path, family, fused=False, **changes):
    """A base as transformers saves it or, if `fused`, under its in-memory names."""
    model = models.build(family, **changes)
    model.save_pretrained(tmp_path / "base", save_original_format=not fused)
    return tmp_path / "base"


def merge_and_check(base, adapter):
    out = base.with_name("out")
    report = lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    assert not report.unmatched
    return models.changed_tensors(base, out)


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize(
    "parameters", [[GATE_UP, DOWN], [DOWN, GATE_UP], [GATE_UP], [DOWN]], ids="+".join
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_expert_gets_its_slice_of_a_stacked_adapter(tmp_path, family, parameters):
    base = moe_base(tmp_path, family)
    adapter = train(base, tmp_path / "adapter", lora([], target_parameters=parameters))
    merge_and_check(base, adapter)


@pytest.mark.parametrize("fused", [False, True], ids=["per expert", "fused"])
@pytest.mark.parametrize("family", PER_EXPERT)
def test_experts_and_attention_merge_in_either_layout(tmp_path, family, fused):
    base = moe_base(tmp_path, family, fused)
    assert any(".experts.0." in name for name in models.read_tensors(base)) != fused
    adapter = train(base, tmp_path / "adapter", lora(["v_proj"], target_parameters=[GATE_UP, DOWN]))
    expected = {name for name in models.read_tensors(base) if "experts" in name or "v_proj" in name}
    assert merge_and_check(base, adapter) == expected


@pytest.mark.parametrize("inner", [HIDDEN // 2, HIDDEN], ids=["square gate_up", "square down"])
@pytest.mark.parametrize(
    ("family", "fused"),
    [("mixtral", False), ("mixtral", True), ("granitemoe", False), ("gpt_oss", False)],
)
def test_square_experts_are_oriented_by_the_architecture(tmp_path, family, fused, inner):
    base = moe_base(tmp_path, family, fused, intermediate_size=inner)
    adapter = train(base, tmp_path / "adapter", lora([], target_parameters=[GATE_UP, DOWN]))
    merge_and_check(base, adapter)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"gate_up_proj": 2}},
        {"alpha_pattern": {"experts.down_proj": 11}},
    ],
    ids=["rslora", "rank pattern", "alpha pattern"],
)
def test_scale_follows_the_rank_and_alpha_of_one_expert(tmp_path, options):
    base = moe_base(tmp_path, "qwen3_moe")
    config = lora([], target_parameters=[GATE_UP, DOWN], **options)
    merge_and_check(base, train(base, tmp_path / "adapter", config))


def test_experts_targeted_by_their_old_module_names(tmp_path):
    base = moe_base(tmp_path, "qwen3_moe")
    adapter = train(base, tmp_path / "adapter", lora(["gate_proj", "up_proj", "down_proj"]))
    merge_and_check(base, adapter)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_router_is_adapted_as_a_bare_parameter(tmp_path, family):
    base = moe_base(tmp_path, family)
    router = "mlp.router.weight" if family == "gpt_oss" else "mlp.gate.weight"
    adapter = train(base, tmp_path / "adapter", lora([], target_parameters=[router]))
    assert len(merge_and_check(base, adapter)) == 2


@pytest.mark.parametrize("inner", [24, HIDDEN], ids=["oblong", "square"])
def test_stacked_adapter_from_before_peft_swapped_the_axes(tmp_path, inner):
    """Up to 0.18, PEFT took axis 1 as the input, so its factors give each update transposed."""
    base = moe_base(tmp_path, "mixtral", intermediate_size=inner)
    adapter = train(base, tmp_path / "adapter", lora([], target_parameters=[DOWN]))
    tensors = models.read_tensors(adapter.path)
    for name in [name for name in tensors if "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        down, up = tensors[name].view(-1, RANK, inner), tensors[other].view(HIDDEN, RANK, -1)
        tensors[name] = up.permute(2, 1, 0).flatten(0, 1)
        tensors[other] = down.permute(2, 1, 0).flatten(1)
    models.write_tensors(adapter.path, tensors)
    models.edit_adapter_config(adapter.path, peft_version="0.18.1")
    merge_and_check(base, adapter)


@pytest.mark.slow_except("qwen3_moe-per expert")
@pytest.mark.parametrize("fused", [False, True], ids=["per expert", "fused"])
@pytest.mark.parametrize("family", PER_EXPERT)
def test_adapter_with_one_pair_per_expert(tmp_path, family, fused):
    """The form that transformers 4 gave, where each expert was three linear layers."""
    base = moe_base(tmp_path, family, fused)
    block, *projections = PER_EXPERT[family]
    adapter = train(base, tmp_path / "adapter", lora(["v_proj"]))
    model, factors, updates = models.load(base, "CausalLM"), {}, {}
    for layer in (f"model.layers.{i}" for i in range(2)):
        gate_up, down = (
            updates.setdefault(name, torch.zeros_like(model.get_parameter(name)).double())
            for name in (f"{layer}.mlp.{GATE_UP}", f"{layer}.mlp.{DOWN}")
        )
        for expert in (0, 1, 3):
            parts = (*gate_up[expert].chunk(2), down[expert])
            for projection, part in zip(projections, parts, strict=True):
                a, b = 0.2 * torch.randn(RANK, part.shape[1]), 0.2 * torch.randn(len(part), RANK)
                module = f"{PREFIX}{layer}.{block}.experts.{expert}.{projection}"
                factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
                part += ALPHA / RANK * b.double() @ a.double()
    models.write_tensors(adapter.path, factors)
    models.edit_adapter_config(adapter.path, target_modules=projections, peft_version="0.18.0")
    expected = models.logits_with(base, "CausalLM", updates)
    merge_and_check(base, models.Trained(adapter.path, "CausalLM", adapter.before, expected))


def test_stacks_that_were_trained_whole_replace_each_stored_expert(tmp_path):
    base = moe_base(tmp_path, "mixtral")
    adapter = train(base, tmp_path / "adapter", lora(["v_proj"], modules_to_save=["experts"]))
    assert len(merge_and_check(base, adapter)) == 2 * (1 + 4 * 3)
