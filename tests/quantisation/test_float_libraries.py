"""Small floats that each format's own library writes, and reads again after a merge."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import lorafold
from tests.quantisation.small_floats import E4M3, as_bytes, integers, marker
from tests.support import plain
from tests.support.models import read_tensors

TOKENS = torch.arange(40).view(2, 20)
SIZES = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 50, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def distance(actual, expected):
    return ((actual.double() - expected).norm() / expected.double().norm()).item()


def assert_round_trip(tensors, decode, error, tmp_path, tolerance=1e-5, **config):
    """Checks both kinds of output for a layer `a`, by the library's decoder."""
    base, old = plain.save_model(tmp_path / "base", tensors, **config), decode(tensors)
    pairs = plain.factors(["a"], old.shape)
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    target = plain.merged({"a.weight": old}, pairs)
    plain.assert_same(lorafold.merge(base, adapter, dtype="float32").tensors, target, tolerance)
    assert distance(decode(lorafold.merge(base, adapter).tensors), target["a.weight"]) < error
    pairs = {"a": (0 * pairs["a"][0], pairs["a"][1])}
    same = lorafold.merge(base, plain.save_peft(tmp_path / "untrained", pairs)).tensors
    assert as_bytes(same) == as_bytes(tensors)


@pytest.mark.parametrize("shape", [(256, 128), (200, 80)])
@pytest.mark.parametrize(
    ("layout", "fields", "options", "error"),
    [
        ("TensorCoreNVFP4Layout", {"format": "nvfp4"}, {}, 0.11),
        ("TensorCoreMXFP8Layout", {"format": "mxfp8"}, {}, 0.03),
        ("TensorWiseINT8Layout", {"format": "int8_tensorwise"}, {}, 0.03),
        ("TensorWiseINT8Layout", {"format": "int8_tensorwise"}, {"per_channel": True}, 0.01),
        (
            "TensorWiseINT8Layout",
            {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16},
            {"per_channel": True, "convrot": True, "convrot_groupsize": 16},
            0.01,
        ),
    ],
)
def test_comfy_kitchen_reads_the_result(layout, fields, options, error, shape, tmp_path):
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    weight = kitchen.QuantizedTensor.from_float(plain.noise(*shape), layout, **options)
    tensors = weight.state_dict("a.weight") | {"a.comfy_quant": marker(**fields)}

    def decode(state):
        for key, tensor in (own := weight.clone()).state_dict("a.weight").items():
            tensor.copy_(state[key])
        return own.dequantize()

    assert_round_trip(tensors, decode, error, tmp_path)


@pytest.mark.slow
def test_modelopt_reads_the_result(tmp_path):
    library = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    weight, scales, scale = library.quantize(plain.noise(200, 80), 16)
    tensors = {"a.weight": weight._quantized_data, "a.weight_scale": scales}

    def decode(state):
        return library(torch.Size((200, 80)), torch.float32, state["a.weight"]).dequantize(
            scale=state["a.weight_scale"],
            double_scale=state["a.weight_scale_2"],
            block_sizes={-1: 16},
        )

    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    tensors["a.weight_scale_2"] = scale
    assert_round_trip(tensors, decode, 0.11, tmp_path, quantization_config=settings)


def save_compressed(folder, weights):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).bfloat16()
    group = ["Linear"] if isinstance(weights, str) else {"targets": ["Linear"], "weights": weights}
    groups = {weights if isinstance(weights, str) else "group_0": group}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (m for m in model.modules() if hasattr(m, "weight_scale")):
        scheme, sizes, scale = layer.quantization_scheme.weights, layer.weight.data.abs(), None
        down, across = [*layer.weight_scale.shape, 1][:2]
        block = scheme.block_structure or (len(sizes) // down, sizes.shape[1] // across)
        peaks = torch.nn.functional.max_pool2d(sizes[None], block, ceil_mode=True)[0]
        if hasattr(layer, "weight_global_scale"):
            scale = generate_gparam(torch.tensor(-0.1), torch.tensor(0.1))
            layer.weight_global_scale.data.copy_(scale)
        scales, _ = calculate_qparams(-peaks, peaks, scheme, global_scale=scale)
        layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.slow_except("NVFP4A16")
@pytest.mark.parametrize(
    "weights",
    [
        "NVFP4A16",
        "MXFP4A16",
        "MXFP8A16",
        {"type": "float", "strategy": "tensor"},
        {"type": "float", "strategy": "channel"},
        {"type": "float", "strategy": "group", "group_size": 16},
        {"type": "float", "strategy": "block", "block_structure": [48, 32]},
    ],
    ids=str,
)
def test_transformers_runs_the_result_with_compressed_tensors(weights, tmp_path):
    base = save_compressed(tmp_path / "base", weights)

    def loaded(folder):
        model = transformers.LlamaForCausalLM.from_pretrained(folder)
        assert model(TOKENS).logits.isfinite().all()  # which makes it decode its weights
        return {n: p.data for n, p in model.named_parameters() if n.endswith(".weight")}

    pairs = plain.factors(["model.layers.0.mlp.down_proj"], (96, 160))
    adapter = plain.save_peft(tmp_path / "adapter", pairs), 0.01
    target = plain.merged(loaded(base), pairs, 0.01 * plain.ALPHA / plain.RANK)
    decoded = lorafold.merge(base, adapter, dtype="float32").tensors
    plain.assert_same(decoded, target, 1e-3)  # the library decodes in bfloat16
    lorafold.merge(base, adapter, tmp_path / "out")
    for name, weight in loaded(tmp_path / "out").items():
        assert distance(weight, target[name]) < (0.13 if "FP4" in weights else 0.03)


@pytest.mark.parametrize("hidden", [96, 160])  # which makes down_proj square
def test_transformers_runs_gpt_oss_with_peft_s_adapter_on_its_experts(hidden, tmp_path):
    torch.manual_seed(0)
    sizes = SIZES | {"hidden_size": hidden, "num_local_experts": 3, "num_experts_per_tok": 2}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes))
    model.save_pretrained(base := tmp_path / "base")
    tensors, names = read_tensors(base), ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    for name in (f"model.layers.0.{name}" for name in names):
        experts, ins, outs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = integers(0, 256, experts, outs, ins // 32, 16)
        scales = tensors[f"{name}_scales"] = integers(120, 123, experts, outs, ins // 32)
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (base / "config.json").write_text(json.dumps(config))
    options = {"r": 3, "lora_alpha": 5, "init_lora_weights": False, "target_modules": ["q_proj"]}
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_parameters=names, **options))
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    expected = tuned.merge_and_unload().state_dict()

    plain.assert_same(lorafold.merge(base, adapter, dtype="float32").tensors, expected)
    lorafold.merge(base, adapter, out := tmp_path / "out")
    settings = transformers.Mxfp4Config(dequantize=True)
    merged = type(model).from_pretrained(out, quantization_config=settings, dtype=torch.bfloat16)
    assert merged(TOKENS).logits.isfinite().all()
    for name, weight in merged.state_dict().items():
        assert (weight - expected[name]).norm() <= 0.13 * expected[name].norm()


def test_transformers_decodes_stacked_fp8_experts_alike(tmp_path):
    torch.manual_seed(0)
    sizes = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    tensors, parent = dict(model.state_dict()), "model.layers.0.mlp.experts"
    for name in (f"{parent}.gate_up_proj", f"{parent}.down_proj"):
        experts, outs, ins = tensors[name].shape
        tensors[name] = (100 * plain.noise(experts, outs, ins)).clamp(-448, 448).to(E4M3)
        tensors[f"{name}_scale_inv"] = (1 + plain.noise(experts, outs // 32, ins // 32).abs()) / 200
    settings = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    config = model.config.to_dict() | {"quantization_config": settings}
    base = plain.save_model(tmp_path / "base", tensors, **config)

    def loaded(folder):
        """On a CPU, from_pretrained drops the scales of a stack, so this calls its decoder."""
        state, name = read_tensors(folder), f"{parent}.down_proj"
        parts = state[name], state[f"{name}_scale_inv"]
        return Fp8Dequantize(None)._dequantize_one(*parts).double()

    pairs = plain.factors([f"{parent}.1.down_proj"], (96, 64))
    adapter, target = plain.save_peft(tmp_path / "adapter", pairs), loaded(base)
    target[1] = plain.merged({f"{parent}.1.down_proj.weight": target[1]}, pairs).popitem()[1]
    decoded = lorafold.merge(base, adapter, dtype="float32").tensors[f"{parent}.down_proj"]
    assert distance(decoded, target) < 1e-6
    lorafold.merge(base, adapter, tmp_path / "out")
    assert distance(loaded(tmp_path / "out"), target) < 0.03
