"""The bases of QLoRA, as transformers saves them, against bitsandbytes' own decoder."""

import bitsandbytes.functional as bnb
import pytest
import transformers

import lorafold
from tests.support import models, plain, widths


def decode(weight):
    if hasattr(weight, "quant_state"):
        return bnb.dequantize_4bit(weight.data, weight.quant_state)
    return (
        bnb.int8_vectorwise_dequant(weight.data, weight.SCB)
        if hasattr(weight, "SCB")
        else weight.data
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"},
        {"load_in_8bit": True},
    ],
    ids=str,
)
def test_it_decodes_as_the_library_does_and_gives_a_16_bit_model(settings, tmp_path):
    source = widths.transformer("llama", intermediate_size=448, hidden_size=192, head_dim=32)
    source.save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(**settings)
    model = type(source).from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(base := tmp_path / "base")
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
