"""Several adapters as one."""

import peft
import peft.utils.merge_utils
import pytest
import torch
import transformers

import lorafold
from lorafold.errors import MismatchError
from tests.support import models, pipelines, plain, single_files, widths


@pytest.fixture
def trained(tmp_path):
    base = models.save_base(tmp_path / "base", "llama")
    configs = [
        models.lora(["q_proj", "embed_tokens"]),
        models.lora(["q_proj", "up_proj"], r=2, use_rslora=True),
        models.lora(["q_proj"], r=5),
    ]
    return base, [
        models.train(base, tmp_path / str(i), c, seed=i).path for i, c in enumerate(configs)
    ]


def in_peft(base, paths):
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(base), paths[0], "0"
    )
    for index, path in enumerate(paths[1:], 1):
        model.load_adapter(path, str(index))
    model.base_model.set_adapter([str(index) for index in range(len(paths))])
    return model.eval()


def test_a_sum_gives_the_logits_of_its_parts_together(trained, tmp_path, cli):
    base, paths = trained
    assert "with no error." in cli("combine", *paths, "-o", tmp_path / "out").out
    logits = [models.logits(in_peft(base, each)) for each in ([tmp_path / "out"], paths)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow_except("weights0")
@pytest.mark.parametrize("weights", [(0.7, 1.2, 0.4), (0.7, -0.5, 1.0)])
def test_ties_is_that_of_peft(trained, weights, tmp_path):
    base, paths = trained
    model = in_peft(base, paths)
    model.add_weighted_adapter(["0", "1", "2"], weights, "theirs", "ties_svd", density=0.4)
    lorafold.combine(
        list(zip(paths, weights, strict=True)), tmp_path / "o", method="ties", density=0.4
    )
    model.load_adapter(tmp_path / "o", "ours")
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    assert widths.distance(layer.get_delta_weight("ours"), layer.get_delta_weight("theirs")) < 2e-3


def test_dare_keeps_a_seeded_share_of_the_elements_scaled_up():
    base = {"a.weight": torch.zeros(30, 40)}
    adapter = {
        "unet.a.lora_A.weight": plain.noise(2, 40),
        "unet.a.lora_B.weight": plain.noise(30, 2),
    }

    def update(**options):
        combined = lorafold.combine(
            [(adapter, 0.5)], method="dare", density=0.25, rank=30, **options
        )
        return lorafold.merge(base, combined.tensors).tensors["a.weight"]

    ratios = update() / lorafold.merge(base, adapter).tensors["a.weight"]
    assert ((ratios.abs() < 0.01) | ((ratios - 2).abs() < 0.01)).all()
    assert (ratios > 1).float().mean() == pytest.approx(0.25, abs=0.04)
    assert torch.equal(update(), update(workers=1))
    assert not torch.equal(update(), update(seed=1))


@pytest.mark.parametrize("with_base", [False, True])
def test_dialects_curves_and_negative_strengths_act_as_in_a_merge(with_base):
    model = pipelines.build("flux")
    base, first = model.state_dict(), pipelines.adapter(model, "transformer.")[0]
    second = pipelines.adapter(model, "transformer.", (4,), lambda name: "to_k" not in name, 1)[0]
    adapters = [(lorafold.convert(second, to="kohya").tensors, -0.6), (first, 0.8)]
    report = lorafold.combine(adapters, strength="1..0.3", base=base if with_base else None)
    assert report.to == "kohya"
    expected = lorafold.merge(base, adapters, strength="1..0.3").tensors
    plain.assert_same(lorafold.merge(base, report.tensors).tensors, expected)


def test_replacements_must_agree(job, tmp_path):
    def replacing(name, value):
        return plain.save_peft(tmp_path / name, job.pairs, {"norm.weight": torch.full((5,), value)})

    both = lorafold.combine([replacing("a", 1.0), replacing("b", 1.0)])
    assert both.tensors["base_model.model.norm.weight"].tolist() == [1] * 5
    with pytest.raises(MismatchError, match=r"replace norm\.weight, with different values"):
        lorafold.combine([tmp_path / "a", replacing("c", 2.0)])


def test_a_curve_over_names_that_show_no_blocks_asks_for_the_base():
    pair = {"lora_down.weight": plain.noise(2, 6), "lora_up.weight": plain.noise(8, 2)}
    adapter = {f"lora_unet_layers_{n}_q.{role}": t for n in range(3) for role, t in pair.items()}
    with pytest.raises(lorafold.LorafoldError, match=r"do not show its blocks.*--base"):
        lorafold.combine([adapter], strength="1..0")
    base = {f"layers.{n}.q.weight": torch.zeros(8, 6) for n in range(3)}
    combined = lorafold.combine([adapter], strength="1..0", base=base).tensors
    expected = lorafold.merge(base, adapter, strength="1..0").tensors
    plain.assert_same(lorafold.merge(base, combined).tensors, expected)


@pytest.mark.parametrize("other", ["unet", "wan", "language"])
def test_adapters_for_different_models_are_refused(other, job):
    flux, _ = pipelines.adapter(pipelines.build("flux"), "transformer.")
    if other != "language":
        job.adapter, _ = pipelines.adapter(pipelines.build(other), "diffusion_model.")
    with pytest.raises(lorafold.LorafoldError, match="is for FLUX, and"):
        lorafold.combine([flux, job.adapter])


def test_dare_has_the_mean_and_the_spread_of_peft():
    pairs = [single_files.adapter(shapes=[(200, 150)], alpha=4.0, seed=seed) for seed in (0, 5)]
    updates = [next(iter(single_files.updates(pair).values())) for pair in pairs]
    report = lorafold.combine(
        [(pairs[0], 0.7), (pairs[1], -1)], method="dare", density=0.3, rank=150
    )
    (ours,) = single_files.updates(report.tensors).values()
    torch.manual_seed(0)
    theirs = peft.utils.merge_utils.dare_linear(updates, torch.tensor([0.7, -1]), 0.3)
    exact = 0.7 * updates[0] - updates[1]
    for measure in (lambda m: (m * exact).sum(), lambda m: (m - exact).norm()):
        assert measure(ours).item() == pytest.approx(measure(theirs).item(), rel=0.06)


def test_a_unet_that_cannot_be_sdxl_is_not_combined_with_one():
    def pair(name, width):
        roles = {"lora_up": torch.ones(width, 2), "lora_down": torch.ones(2, width)}
        return {f"lora_unet_{name}.{role}.weight": factor for role, factor in roles.items()}

    older = pair("down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q", 320)
    newer = pair("input_blocks_4_1_transformer_blocks_1_attn1_to_q", 640)
    with pytest.raises(lorafold.LorafoldError, match=r"SD1\.5 or SD2, and .* SDXL"):
        lorafold.combine([older, newer])


def test_an_adapter_less_itself_is_zero_and_has_no_error():
    adapter = single_files.adapter(shapes=[(40 + n, 30) for n in range(20)], alpha=3.0)
    report = lorafold.combine([adapter, (adapter, -1)])
    assert report.error == 0 and not any(module.norm for module in report.modules)


def test_adapters_with_no_blocks_in_common_get_a_warning(job, tmp_path):
    for name, count in (("layers.1.other", 0), ("blocks.0.att.key", 1)):
        other = plain.save_peft(tmp_path / name, plain.factors([name]))
        warnings = lorafold.combine([job.adapter, other]).warnings
        assert sum("share no stack" in warning for warning in warnings) == count


@pytest.mark.parametrize("method", ["ties", "dare"])
def test_a_rank_for_convolutions_leaves_the_default_for_other_layers(job, tmp_path, method):
    other = plain.save_peft(tmp_path / "other", job.pairs)
    usual, report = (
        lorafold.combine([job.adapter, (other, 0.5)], method=method, **options)
        for options in ({}, {"conv_rank": 1})
    )
    highest = max(module.rank for module in lorafold.inspect(job.adapter).modules)
    assert {module.rank for module in report.modules} == {highest}
    plain.assert_same(report.tensors, usual.tensors)


@pytest.mark.slow_except("True-1")
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("has_head", [True, False])
def test_adapters_of_a_model_with_and_without_its_head_get_one_set_of_names(
    order, has_head, tmp_path
):
    whole = models.save_base(tmp_path / "whole", "llama")
    transformers.AutoModel.from_pretrained(whole).save_pretrained(bare := tmp_path / "bare")
    classes = (transformers.AutoModelForCausalLM, transformers.AutoModel)[::order]
    expected = {}
    for index, (auto, own) in enumerate(zip(classes, ("v_proj", "up_proj"), strict=True)):
        config = peft.LoraConfig(target_modules=["q_proj", own], init_lora_weights=False)
        model = peft.get_peft_model(auto.from_pretrained(whole), config)
        model.save_pretrained(tmp_path / str(index))
        for name, delta in deltas(model).items():
            expected[name] = expected.get(name, 0) + delta
    inputs, out = [tmp_path / "0", tmp_path / "1"], tmp_path / "out"
    lorafold.combine(inputs, out, base=whole if has_head else bare)
    loaded = peft.PeftModel.from_pretrained(classes[0].from_pretrained(whole), out)
    plain.assert_same(deltas(loaded), expected, 1e-5)


def deltas(model):
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "lora_A")}
    return {n.partition("layers.")[2]: m.get_delta_weight("default") for n, m in layers.items()}
