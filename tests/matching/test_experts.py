"""Each layout of experts in an adapter goes into each layout of a base, and into PEFT."""

import pytest
import torch

import lorafold
from lorafold import LorafoldError
from tests.support import models
from tests.support.models import HIDDEN, PREFIX, RANK
from tests.support.trainers import (
    Trainer,
    assert_converts,
    assert_loads_in_peft,
    assert_merges,
    sampled,
    save_base,
)

# Name: the model type, whether it is saved stacked, and changes that make a stack square.
BASES = {
    "one by one": ("qwen3_moe", False, {}),
    "stacked": ("qwen3_moe", True, {"moe_intermediate_size": HIDDEN}),
    "mixtral": ("mixtral", False, {"intermediate_size": HIDDEN}),
    "granite": ("granitemoe", False, {"intermediate_size": HIDDEN}),
    "alternating": ("gpt_oss", False, {"intermediate_size": HIDDEN}),
    "transposed": ("llama4_text", False, {"intermediate_size": HIDDEN}),
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def start(tmp_path, layout):
    family, stacked, changes = BASES[layout]
    return tmp_path / "base", Trainer(save_base(tmp_path / "base", family, stacked, **changes))


def stacks(model):
    """Yields each layer's path, and views of its experts' projections as (experts, out, in)."""
    kind = model.config.model_type
    for path, experts in model.named_modules():
        if path.endswith(".experts"):
            fused, down = experts.gate_up_proj, experts.down_proj
            if kind in ("gpt_oss", "llama4_text"):
                fused, down = fused.mT, down.mT
            gate, up = (fused[:, ::2], fused[:, 1::2]) if kind == "gpt_oss" else fused.chunk(2, 1)
            yield path, {"gate_up_proj": fused, "gate_proj": gate, "up_proj": up, "down_proj": down}


def as_tinker(trainer, shares=True):
    for path, views in stacks(trainer.model):
        for name, layer in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
            trainer.adapt(f"{path}.{name}", views[layer], "AB"[name == "w2"] * shares)
    attention = "attn" if trainer.model.config.model_type == "gpt_oss" else "self_attn"
    weight = trainer.model.model.layers[1].self_attn.v_proj.weight
    trainer.adapt(f"model.layers.1.{attention}.v_proj", weight)
    trainer.adapt("model.unembed_tokens", trainer.model.lm_head.weight)


def as_megatron(trainer):
    for path, views in stacks(trainer.model):
        for layer in ("gate_up_proj", "down_proj"):
            trainer.adapt(f"{path}.{layer}", views[layer])


def one_by_one(trainer):
    for path, views in stacks(trainer.model):
        for expert, layer in ((0, "gate_proj"), (0, "up_proj"), (2, "up_proj"), (1, "down_proj")):
            trainer.adapt(f"{path}.{expert}.{layer}", views[layer][expert])


def as_unsloth(trainer):
    for path, views in stacks(trainer.model):
        for layer in ("gate_up_proj", "down_proj"):
            for expert, weight in enumerate(views[layer]):
                trainer.adapt(f"{path}.{layer}s.{expert}", weight)


@pytest.mark.slow_except("one by one-as_tinker")
@pytest.mark.parametrize(
    ("layout", "train"), sampled(BASES, [as_tinker, as_megatron, one_by_one], 3)
)
def test_an_adapter_merges_and_converts_over_any_base(tmp_path, layout, train):
    base, trainer = start(tmp_path, layout)
    train(trainer)
    adapter = trainer.save(tmp_path / "adapter")
    assert_merges(base, adapter, trainer.model)
    assert_converts(base, adapter, trainer.model)


@pytest.mark.slow_except("stacked-as_tinker")
@pytest.mark.parametrize(
    ("layout", "train"),
    [
        ("stacked", as_tinker),
        ("alternating", as_tinker),
        ("stacked", as_megatron),
        ("alternating", as_megatron),
        ("alternating", as_unsloth),
    ],
)
def test_names_and_shapes_alone_can_settle_a_conversion(tmp_path, layout, train):
    base, trainer = start(tmp_path, layout)
    train(trainer)
    assert_converts(base, trainer.save(tmp_path / "adapter"), trainer.model, with_base=False)


@pytest.mark.slow_except("stacked-False")
@pytest.mark.parametrize(
    ("layout", "with_base"),
    sampled(["stacked", "granite", "alternating", "transposed"], [False, True], 2),
)
def test_pefts_own_stacks_combine_with_or_without_a_base(tmp_path, layout, with_base):
    base, trainer = start(tmp_path, layout)
    wrapped = models.attach(trainer.model, models.lora(["v_proj"], target_parameters=STACKS))
    wrapped.save_pretrained(tmp_path / "adapter")
    assert_converts(base, tmp_path / "adapter", wrapped.merge_and_unload(), with_base)


def test_stacks_from_before_peft_swapped_the_axes_combine_without_a_base(tmp_path):
    base, trainer = start(tmp_path, "stacked")
    for path, views in stacks(trainer.model):
        for stem, layer in ((f"{path}.base_layer", "gate_up_proj"), (path, "down_proj")):
            trainer.adapt(stem, views[layer].mT)
            down, up = (f"{PREFIX}{stem}.lora_{letter}.weight" for letter in "AB")
            trainer.tensors[down] = trainer.tensors[down].flatten(0, 1)
            trainer.tensors[up] = trainer.tensors[up].permute(1, 2, 0).flatten(1).contiguous()
    adapter = trainer.save(tmp_path / "adapter")
    models.edit_adapter_config(adapter, target_parameters=STACKS, peft_version="0.18.1")
    lorafold.combine([adapter], tmp_path / "out")
    assert_loads_in_peft(base, tmp_path / "out", trainer.model)


@pytest.mark.parametrize("with_base", [False, True])
def test_adapters_of_different_layouts_combine_into_one_stack(tmp_path, with_base):
    base, trainer = start(tmp_path, "stacked")
    adapters = []
    for train in (one_by_one, as_tinker, as_megatron):
        train(trainer)
        adapters.append(trainer.save(tmp_path / train.__name__))
        trainer.tensors = {}
    options = {"base": base if with_base else None}
    lorafold.combine(adapters, tmp_path / "sum", **options)
    assert_loads_in_peft(base, tmp_path / "sum", trainer.model)
    lorafold.combine(adapters, tmp_path / "dare", method="dare", density=1, rank=16, **options)
    assert_loads_in_peft(base, tmp_path / "dare", trainer.model)


def test_unsloths_lists_and_router_go_into_gpt_oss(tmp_path):
    base, trainer = start(tmp_path, "alternating")
    as_unsloth(trainer)
    router = trainer.model.model.layers[0].mlp.router
    trainer.adapt("model.layers.0.mlp.router.linear", router.weight)
    adapter = trainer.save(tmp_path / "adapter")
    assert_merges(base, adapter, trainer.model)
    assert_converts(base, adapter, trainer.model)


def test_tinkers_name_for_attention_is_found_without_its_other_names(tmp_path):
    base, trainer = start(tmp_path, "alternating")
    weight = trainer.model.model.layers[0].self_attn.q_proj.weight
    trainer.adapt("model.layers.0.attn.q_proj", weight)
    adapter = trainer.save(tmp_path / "adapter")
    assert_merges(base, adapter, trainer.model)
    assert_converts(base, adapter, trainer.model)


@pytest.mark.parametrize("train", [as_tinker, as_megatron, as_unsloth, one_by_one])
@pytest.mark.parametrize(
    "names",
    [
        {"gate_up_proj": "gate_up_projs.{}", "down_proj": "down_projs.{}"},
        {name: "{}." + name for name in ("gate_proj", "up_proj", "down_proj")},
    ],
    ids=["lists", "three layers"],
)
def test_gpt_oss_may_be_stored_as_linear_layers(tmp_path, names, train):
    def as_stored(model):
        return {n: t for n, t in model.state_dict().items() if ".experts." not in n} | {
            f"{path}.{name.format(expert)}.weight": weight.detach()
            for path, views in stacks(model)
            for layer, name in names.items()
            for expert, weight in enumerate(views[layer])
        }

    base, trainer = start(tmp_path, "alternating")
    models.write_tensors(base, as_stored(trainer.model))
    train(trainer)
    merged = lorafold.merge(base, trainer.save(tmp_path / "adapter")).tensors
    torch.testing.assert_close(dict(merged), as_stored(trainer.model))


@pytest.mark.parametrize("shares", [False, True])
def test_resize_keeps_the_layout_and_finds_the_best_factors_in_it(tmp_path, shares):
    base, trainer = start(tmp_path, "stacked")
    as_tinker(trainer, shares)
    report = lorafold.resize(trainer.save(tmp_path / "adapter"), tmp_path / "small", rank=2)
    old, new = (models.deltas(tmp_path / name) for name in ("adapter", "small"))
    least = 0.0
    for name, update in old.items():
        if shares and update.ndim == 3:
            update = (update.mT if ".w2." in name else update).flatten(0, 1)
        least += torch.linalg.svdvals(update)[..., 2:].square().sum().item()
    lost = sum((old[name] - new[name]).square().sum().item() for name in old)
    assert lost == pytest.approx(least, rel=1e-4)
    whole = sum(update.square().sum().item() for update in old.values())
    assert report.error == pytest.approx((lost / whole) ** 0.5, rel=1e-4)
    for key, factor in models.read_tensors(tmp_path / "small").items():
        assert factor.shape == tuple(2 if n == RANK else n for n in trainer.tensors[key].shape)
    assert lorafold.inspect(tmp_path / "small", base=base, spectrum=True).fit.fits


def test_nemotron_has_no_gate_and_fuses_two_projections_of_mamba(tmp_path):
    mamba, experts = "layers.0.mixer", "layers.1.mixer.experts"
    weights = {f"backbone.{mamba}.in_proj.weight": torch.randn(17, 8)}
    ups, downs = torch.randn(2, 5, 8), torch.randn(2, 8, 5)
    for expert in range(2):
        weights[f"backbone.{experts}.{expert}.up_proj.weight"] = ups[expert]
        weights[f"backbone.{experts}.{expert}.down_proj.weight"] = downs[expert]
    base = tmp_path / "base"
    base.mkdir()
    (base / "model.safetensors").touch()
    (base / "config.json").write_text('{"model_type": "nemotron_h"}')
    models.write_tensors(base, weights)
    trainer, fused = Trainer(None), weights[f"backbone.{mamba}.in_proj.weight"]
    trainer.adapt(f"model.{mamba}.gate_proj", fused[:6])
    trainer.adapt(f"model.{mamba}.x_proj", fused[6:12])
    trainer.adapt(f"model.{experts}.w1", ups, "A")
    trainer.adapt(f"model.{experts}.w2", downs, "B")
    trainer.tensors |= {f"{PREFIX}model.{experts}.w3.lora_{x}.weight": torch.empty(0) for x in "AB"}
    merged = lorafold.merge(base, trainer.save(tmp_path / "adapter")).tensors
    torch.testing.assert_close(dict(merged), weights)


def test_a_square_stack_is_refused_until_its_orientation_is_given(tmp_path):
    name, trainer = "model.layers.0.mlp.experts.down_proj", Trainer(None)
    base = {name: torch.randn(2, 8, 8)}
    trainer.adapt(name, update := torch.zeros(2, 8, 8))
    adapter = trainer.save(tmp_path / "adapter")
    with pytest.raises(LorafoldError, match="--fan-in-fan-out"):
        lorafold.merge(base, adapter)
    merged = lorafold.merge(base, adapter, fan_in_fan_out=True).tensors
    torch.testing.assert_close(merged[name], base[name] + update.mT)


def test_the_order_of_gate_and_up_is_not_guessed(tmp_path):
    base, trainer = start(tmp_path, "alternating")
    for path, views in stacks(trainer.model):
        trainer.adapt(f"{path}.w1", views["gate_proj"])
    adapter = trainer.save(tmp_path / "adapter")
    with pytest.raises(LorafoldError, match="or alternate"):
        lorafold.merge(models.read_tensors(base), adapter)
    with pytest.raises(LorafoldError, match=r"which rows .* --base"):
        lorafold.convert(adapter, to="peft")


@pytest.mark.parametrize(
    ("counts", "message"), [((3, 4), "cannot be multiplied"), ((1, 3), "trained on 3 experts")]
)
def test_another_number_of_experts_is_refused(tmp_path, counts, message):
    base, trainer = start(tmp_path, "one by one")
    stem = f"{PREFIX}model.layers.0.mlp.experts.w1.lora_"
    trainer.tensors[f"{stem}A.weight"] = torch.randn(counts[0], RANK, HIDDEN)
    trainer.tensors[f"{stem}B.weight"] = torch.randn(counts[1], 12, RANK)
    with pytest.raises(LorafoldError, match=message):
        lorafold.merge(base, trainer.save(tmp_path / "adapter"))


def test_a_dialect_without_stacks_refuses_them(tmp_path):
    _, trainer = start(tmp_path, "stacked")
    as_megatron(trainer)
    with pytest.raises(LorafoldError, match="cannot hold the stacked experts"):
        lorafold.convert(trainer.save(tmp_path / "adapter"), to="comfy")
