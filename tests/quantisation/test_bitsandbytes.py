"""The bases of QLoRA, as transformers saves them, against bitsandbytes' own decoder."""

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers

import lorafold
from lorafold.merging import recipes
from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from tests.support import models, plain, widths


def decode(weight):
    if hasattr(weight, "quant_state"):
        return bnb.dequantize_4bit(weight.data, weight.quant_state)
    return (
        bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
        if hasattr(weight, "SCB")
        else weight.data
    )


each_format = pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
        {"load_in_8bit": True},
    ],
    ids=str,
)


def saved(tmp_path, settings):
    source = widths.transformer("llama", intermediate_size=448, hidden_size=192, head_dim=32)
    source.save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(**settings)
    model = type(source).from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "base")
    return source, model, tmp_path / "base"


@pytest.mark.one_case_in(3)
@each_format
def test_it_decodes_as_the_library_does_and_gives_a_16_bit_model(settings, tmp_path):
    source, model, base = saved(tmp_path, settings)
    pairs = plain.factors(["model.layers.1.mlp.up_proj"], (448, 192))
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    expected = plain.merged(
        {name: decode(weight) for name, weight in model.named_parameters()}, pairs
    )
    plain.assert_same(lorafold.merge(base, adapter, dtype="float32").tensors, expected, 1e-6)

    assert "bitsandbytes" in lorafold.merge(base, adapter, tmp_path / "out").quantisation
    assert models.read_tensors(tmp_path / "out")["model.layers.0.mlp.up_proj.weight"].itemsize == 2
    plain.assert_same(widths.loaded(source, tmp_path / "out").state_dict(), expected, 1e-2)
    assert lorafold.inspect(base).parameters == sum(p.numel() for p in source.parameters())


@pytest.mark.one_case_in(4)
@each_format
def test_quantize_same_gives_a_model_that_transformers_runs(settings, tmp_path, monkeypatch):
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 2**14)
    monkeypatch.setattr(recipes, "TASK_BYTES", 2**17)
    source, model, base = saved(tmp_path, settings)
    pairs = plain.factors(["model.layers.1.mlp.up_proj"], (448, 192))
    adapter = plain.save_peft(tmp_path / "adapter", pairs, lora_alpha=0.3)
    expected = plain.merged({n: decode(w) for n, w in model.named_parameters()}, pairs, 0.1)

    lorafold.merge(base, (adapter, 0), tmp_path / "same", quantize="same")
    assert bytes_in(tmp_path / "same") == bytes_in(base)

    lorafold.merge(base, adapter, out := tmp_path / "out", quantize="same")
    before, after = bytes_in(base), bytes_in(out)
    assert {n: len(b) for n, b in after.items()} == {n: len(b) for n, b in before.items()}
    assert all("layers.1.mlp.up_proj" in n for n in before if before[n] != after[n])
    merged = type(source).from_pretrained(out, device_map="cpu")
    decoded = {name: decode(weight) for name, weight in merged.named_parameters()}
    name, is_int8 = "model.layers.1.mlp.up_proj.weight", "load_in_8bit" in settings
    own = bnb.dequantize_4bit(
        *bnb.quantize_4bit(
            expected[name].float(), quant_type=settings.get("bnb_4bit_quant_type", "nf4")
        )
    )
    limit = 0.01 if is_int8 else 1.1 * widths.distance(own, expected[name])
    assert widths.distance(decoded[name], expected[name]) < limit
    source.load_state_dict(decoded)
    assert widths.distance(widths.outputs(merged), widths.outputs(source.eval())) < 0.05


def bytes_in(folder):
    tensors = models.read_tensors(folder)
    return {name: t.flatten().view(torch.uint8).numpy().tobytes() for name, t in tensors.items()}


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("shape", [(600, 128), (672, 40), (33, 35)])
def test_blocks_may_run_across_rows_and_get_new_scales(shape, is_nested, tmp_path, monkeypatch):
    monkeypatch.setitem(recipes._TILE_ELEMENTS, "cpu", 2**10)
    codes, state = bnb.quantize_4bit(
        plain.noise(*shape), compress_statistics=is_nested, quant_type="nf4"
    )
    tensors = {f"a.weight.{key}": part for key, part in state.as_dict(packed=True).items()}
    base = plain.save_model(tmp_path / "base", tensors | {"a.weight": codes})
    pairs = plain.factors(["a"], shape)
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    lorafold.merge(base, (adapter, 0), tmp_path / "same", quantize="same")
    assert bytes_in(tmp_path / "same") == bytes_in(base)

    result = lorafold.merge(base, adapter, quantize="same").tensors
    new_codes = result.pop("a.weight")
    values = bnb.dequantize_4bit(new_codes, bnb.QuantState.from_dict(result, "cpu"))
    target = plain.merged({"a.weight": bnb.dequantize_4bit(codes, state)}, pairs)["a.weight"]
    assert widths.distance(values, target) < 0.1

    weight = open_model(base, HubAccess()).weights["a.weight"].in_own_format()
    small = plain.noise(*shape, seed=1).view(-1, weight.width) * 0.8
    grid = weight.read(range(len(small))).grid.afresh(small, None)
    assert widths.distance(grid.decode(grid.nearest(small)), small) < 0.1
