"""RWKV, lit-llama and litgpt against float64, and loralib against itself."""

import loralib
import pytest
import torch
import yaml
from torch import nn

import lorafold
from lorafold.errors import LorafoldError, MismatchError
from tests.support import native, plain
from tests.support.native import saved, with_loralib_keys
from tests.support.single_files import truncated


def test_rwkv_replaces_its_trained_tensors_and_asks_for_alpha():
    base, pairs = native.rwkv()
    trained = {"blocks.0.att.time_mix_k": plain.noise(1, 1, 10, seed=9)}
    adapter = with_loralib_keys(pairs) | trained
    merged = lorafold.merge(base, adapter, alpha=6).tensors
    plain.assert_same(merged, plain.merged(base | trained, pairs, 2))
    with pytest.raises(MismatchError, match=r"rwkv usually has 32.*--alpha"):
        lorafold.merge(base, adapter)
    with pytest.raises(LorafoldError, match="other than LoRA"):
        lorafold.merge(base, {"blocks.0.att.key.disha": torch.ones(2, 2)})


def test_rwkv_pissa_takes_its_initial_factors_out_and_is_never_taken_for_lora(tmp_path):
    (base, pairs), start = native.rwkv(), plain.factors(native.rwkv()[1], seed=1)
    first = {
        f"model.{k.replace('lora', 'init_lora')}": t for k, t in with_loralib_keys(start).items()
    }
    adapter = saved(tmp_path / "rwkv-0.pth", with_loralib_keys(pairs))
    initial = saved(tmp_path / "init_pissa.pth", first)
    expected = plain.merged(plain.merged(base, pairs, 1), start, -1)
    plain.assert_same(lorafold.merge(base, adapter, initial=initial).tensors, expected)
    with pytest.raises(LorafoldError, match="pass --initial"):
        lorafold.merge(base, adapter, alpha=3)
    with pytest.raises(LorafoldError, match="would be read as a PiSSA adapter"):
        lorafold.resize(adapter, tmp_path / "small.pth", rank=3, initial=initial)
    report = lorafold.resize(adapter, rank=6, initial=initial)
    assert "alpha 6" in report.warnings[0]
    plain.assert_same(lorafold.merge(base, report.tensors, alpha=6).tensors, expected)


def test_lit_llama_changes_q_and_v_and_resizes_each_on_its_own():
    name = "transformer.h.0.attn.c_attn"
    adapter, blocks = native.fused(name, [8] * 3, [1, 0, 1], 8, rank=3)
    base = {f"{name}.weight": torch.zeros(24, 8)}
    report = lorafold.merge(base, adapter, alpha=6)
    assert (report.adapters[0].dialect, report.modules[0].rank) == ("lit-llama", 3)
    plain.assert_same(report.tensors, {f"{name}.weight": 2 * torch.cat(blocks)})
    small = lorafold.merge(base, lorafold.resize(adapter, rank=1).tensors, alpha=6).tensors
    plain.assert_same(small, {f"{name}.weight": 2 * torch.cat([truncated(b, 1) for b in blocks])})


def litgpt(folder, module, mask):
    """Four query heads in two groups, each head of three rows."""
    name = f"transformer.h.0.attn.{module}"
    adapter, blocks = native.fused(name, [12, 6, 6], mask, 10)
    saved(folder / "base/lit_model.pth", {f"{name}.weight": torch.zeros(24, 10)})
    saved(folder / "base/pytorch_model.bin", {"the.original": torch.zeros(1)})
    saved(folder / "run/final/lit_model.pth.lora", {"model": adapter})
    settings = dict(zip(("lora_query", "lora_key", "lora_value"), map(bool, mask), strict=True))
    settings |= {"lora_r": 2, "lora_alpha": 5, "checkpoint_dir": "base"}
    (folder / "run/final/hyperparameters.yaml").write_text(yaml.safe_dump(settings))
    for place in ("base", "run/final"):
        (folder / place / "model_config.yaml").write_text(
            "n_head: 4\nn_query_groups: 2\nhead_size: 3"
        )
    return folder / "run/final", blocks


@pytest.mark.parametrize("module", ["qkv", "attn"])
@pytest.mark.parametrize("mask", [[1, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 1]])
def test_litgpt_puts_each_row_where_training_did(tmp_path, module, mask):
    adapter, blocks = litgpt(tmp_path, module, mask)
    expected = torch.cat(blocks)
    if module == "attn" and not all(mask):
        expected = torch.cat([block.view(2, -1, 10) for block in blocks], 1).view(24, 10)
    (merged,) = lorafold.merge(adapter).tensors.values()
    torch.testing.assert_close(merged.double(), 2.5 * expected, atol=1e-5, rtol=0)


def test_litgpt_takes_the_sizes_from_the_base_and_never_guesses_a_mask(tmp_path):
    adapter, blocks = litgpt(tmp_path, "qkv", [1, 1, 0])
    for file in adapter.glob("*.yaml"):
        file.unlink()
    with pytest.raises(MismatchError, match="--fused-parts"):
        lorafold.merge(tmp_path / "base", adapter, alpha=2)
    report = lorafold.merge(tmp_path / "base", adapter, alpha=2, fused_parts="1,1,0")
    torch.testing.assert_close(*report.tensors.values(), torch.cat(blocks).float())


def test_a_quoted_litgpt_flag_is_not_taken_for_true(tmp_path):
    settings = litgpt(tmp_path, "qkv", [1, 0, 1])[0] / "hyperparameters.yaml"
    settings.write_text(
        yaml.safe_dump(yaml.safe_load(settings.read_text()) | {"lora_key": "false"})
    )
    with pytest.raises(lorafold.LorafoldError, match="lora_key should be true or false"):
        lorafold.merge(settings.parent)


def test_a_resized_litgpt_adapter_has_its_rank_in_its_settings(tmp_path):
    adapter, blocks = litgpt(tmp_path, "qkv", [1, 0, 1])
    lorafold.resize(adapter, tmp_path / "small", rank=1)
    assert yaml.safe_load((tmp_path / "small/hyperparameters.yaml").read_text())["lora_r"] == 1
    expected = 2.5 * torch.cat([truncated(block, 1) for block in blocks]).float()
    torch.testing.assert_close(*lorafold.merge(tmp_path / "small").tensors.values(), expected)


MASK = {"enable_lora": [True, False, True]}
# A layer, its sizes and settings, and the facts that its files leave out.
LAYERS = {
    "linear": ("Linear", (6, 9), {}, {}),
    "transposed": ("Linear", (6, 9), {"fan_in_fan_out": True}, {}),
    "square": ("Linear", (6, 6), {"fan_in_fan_out": True}, {"fan_in_fan_out": True}),
    "embedding": ("Embedding", (11, 6), {}, {}),
    "merged": ("MergedLinear", (5, 12), MASK, {"fused_parts": [1, 0, 1]}),
    "merged, transposed": (
        "MergedLinear",
        (5, 12),
        MASK | {"fan_in_fan_out": True},
        {"fused_parts": "1,0,1"},
    ),
    "one part": ("MergedLinear", (5, 12), {"enable_lora": [False, True]}, {"fused_parts": "0,1"}),
    "all parts": ("MergedLinear", (5, 12), {"enable_lora": [True] * 3}, {}),
    "convolution": ("Conv2d", (4, 6, 3), {}, {}),
    "grouped": ("Conv2d", (4, 6, 3), {"groups": 2}, {}),
}


def trained(case, rank=2):
    kind, sizes, settings, facts = LAYERS[case]
    model = nn.ModuleDict({"x": getattr(loralib, kind)(*sizes, r=rank, lora_alpha=5, **settings)})
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = plain.noise(*parameter.shape, seed=seed)
    return model, facts


def weights(model):
    return {key: t.clone() for key, t in model.state_dict().items() if "lora_" not in key}


@pytest.mark.parametrize("case", LAYERS)
def test_loralib_layers_merge_as_in_loralib(case):
    model, facts = trained(case)
    report = lorafold.merge(weights(model), loralib.lora_state_dict(model), alpha=5, **facts)
    plain.assert_same(report.tensors, weights(model.eval()))


@pytest.mark.parametrize("case", ["merged", "convolution"])
def test_a_resized_adapter_loads_in_loralib_with_the_reported_error(case):
    (model, facts), (small, _) = trained(case), trained(case, rank=1)
    base = weights(model)
    report = lorafold.resize(loralib.lora_state_dict(model), rank=1, base=base, **facts)
    small.load_state_dict(base | report.tensors)
    (name,) = (key for key in base if key.endswith("weight"))
    old, new = (weights(m.eval())[name] - base[name] for m in (model, small))
    assert ((new - old).norm() / old.norm()).item() == pytest.approx(report.error, rel=1e-3)


@pytest.mark.parametrize(("case", "option"), [("square", "--fan-in"), ("merged", "--fused-parts")])
def test_what_loralib_leaves_open_is_asked_for(case, option):
    model, _ = trained(case)
    with pytest.raises(MismatchError, match=option):
        lorafold.merge(weights(model), loralib.lora_state_dict(model), alpha=5)


def test_a_full_state_dict_is_not_merged_twice():
    model, _ = trained("linear")
    base = weights(model)
    plain.assert_same(
        lorafold.merge(base, model.state_dict(), alpha=5).tensors, weights(model.eval())
    )
    with pytest.raises(MismatchError, match="may have merged them already"):
        lorafold.merge(base, model.state_dict(), alpha=5)


def test_both_names_of_a_convolution_get_the_update():
    weight, pairs = plain.noise(4, 6, 1, 1), plain.factors(["x"], (4, 6))
    base = {"x.weight": weight, "x.conv.weight": weight}
    report = lorafold.merge(base, with_loralib_keys(pairs), alpha=3)
    expected = plain.merged(base, pairs, 1)["x.weight"]
    plain.assert_same(report.tensors, dict.fromkeys(base, expected))


def test_a_convolution_is_resized_only_with_its_base():
    adapter = {"x.lora_A": plain.noise(9, 12), "x.lora_B": plain.noise(15, 9)}
    base = {"x.weight": plain.noise(5, 4, 3, 3)}
    with pytest.raises(LorafoldError, match=r"shapes of a convolution.*--base"):
        lorafold.resize(adapter, rank=2)
    assert lorafold.resize(adapter, rank=2, base=base).tensors["x.lora_A"].shape == (6, 12)
    broken = {"x.lora_A": adapter["x.lora_A"][:2], "x.lora_B": adapter["x.lora_B"][:, :2]}
    with pytest.raises(MismatchError, match="multiple of the kernel size, 3"):
        lorafold.merge(base, broken, alpha=1)
