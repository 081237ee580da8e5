"""GPTQ and AWQ, against the layers of GPTQModel and AutoAWQ."""

import importlib
import importlib.util
import json
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers

import lorafold
from lorafold.errors import LorafoldError
from tests.quantisation import integers
from tests.quantisation.integers import LAYER, Awq, Gptq
from tests.support import models, plain, widths

SHAPE, GROUP, WEIGHT = (96, 128), 32, f"{LAYER}.weight"


@pytest.fixture(autouse=True, scope="module")
def without_leftovers():
    """PEFT would take the packages that `imported` has begun for whole ones."""
    yield
    for name in [n for n in sys.modules if n.partition(".")[0] in ("awq", "gptqmodel")]:
        del sys.modules[name]


def imported(name, *skipped):
    """One module of a package, without the `__init__`s that need a GPU or an older transformers."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        spec = importlib.util.find_spec(package) or pytest.skip(f"{package} is not installed")
        for inner in ("", *skipped):
            module = ModuleType(f"{package}.{inner}".rstrip("."))
            module.__path__ = [f"{spec.submodule_search_locations[0]}/{inner}"]
            module.DEBUG_ON = False
            sys.modules[module.__name__] = module
    return pytest.importorskip(name)


def rounded_layer(bits, groups, lowest_zero=0):
    """A linear layer that lies on a grid, with that grid's scales and zero points."""
    scales = integers.drawn_scales(SHAPE[0], SHAPE[1] // GROUP)
    zeros = integers.drawn(lowest_zero, 2**bits, *scales.shape, seed=3)
    layer = torch.nn.Linear(*SHAPE[::-1], bias=False)
    layer.weight.data = (integers.drawn(0, 2**bits, *SHAPE) - zeros[:, groups]) * scales[
        :, groups
    ].float()
    return layer, scales, zeros


def check_merges(folder, parts, settings, decode):
    """Checks both kinds of merge against a library's decoder of one layer's parts."""
    tensors = {f"{LAYER}.{role}": part.contiguous() for role, part in parts.items()}
    base = plain.save_model(folder / "base", tensors, quantization_config=settings)
    pairs = plain.factors([LAYER], SHAPE)
    adapter = plain.save_peft(folder / "adapter", pairs, lora_alpha=0.3)
    target = plain.merged({WEIGHT: decode(parts)}, pairs, 0.1)[WEIGHT]
    assert (
        widths.distance(lorafold.merge(base, adapter, dtype="float32").tensors[WEIGHT], target)
        < 1e-6
    )
    plain.assert_same(lorafold.merge(base, (adapter, 0)).tensors, tensors, 0)
    result = {k.rpartition(".")[2]: t for k, t in lorafold.merge(base, adapter).tensors.items()}
    assert (decode(result) - target).abs().max() <= 0.501 * result["scales"].max()


@pytest.mark.parametrize("layout", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptqmodel_reads_the_result(bits, layout, tmp_path):
    kind = imported("gptqmodel.nn_modules.qlinear.torch", "models").TorchLinear
    versions = imported("gptqmodel.utils.model")
    options = {"bits": bits, "group_size": GROUP, "sym": False, "desc_act": True}
    sizes = {"in_features": SHAPE[1], "out_features": SHAPE[0], "bias": False}

    def decode(parts):
        layer = kind(**options, **sizes, pack_dtype=torch.int32, register_buffers=True)
        layer.load_state_dict(parts)
        if layout == "gptq":
            versions.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
        layer.scales = layer.scales.float()
        return layer.dequantize_weight().T

    groups = integers.drawn_groups(SHAPE[1], GROUP, True)
    linear, scales, zeros = rounded_layer(bits, groups.long())
    layer = kind(**options, **sizes, pack_dtype=torch.int32, register_buffers=True)
    layer.pack_original(linear, scales.float(), zeros.float(), groups)
    if layout == "gptq":
        config = SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        versions.convert_gptq_v2_to_v1_format_module(layer, config)
    torch.testing.assert_close(decode(layer.state_dict()), linear.weight.data)
    settings = transformers.GPTQConfig(
        **options, format=layout, meta={"quantizer": ["gptqmodel:5"]}
    )
    check_merges(tmp_path, layer.state_dict(), json.loads(settings.to_json_string()), decode)


@pytest.mark.parametrize("layout", ["gemm", "gemv"])
def test_autoawq_s_layers_are_read_and_written(layout, tmp_path):
    kind = getattr(imported(f"awq.modules.linear.{layout}"), f"WQLinear_{layout.upper()}")
    linear, scales, zeros = rounded_layer(4, torch.arange(SHAPE[1]) // GROUP)
    scales, zeros = (t.T.contiguous() if layout == "gemm" else t for t in (scales, zeros))
    parts = kind.from_linear(linear, 4, GROUP, scales=scales, zeros=zeros.float()).state_dict()

    def decode(parts):
        if layout == "gemv":  # whose only decoder needs a GPU
            return (
                Awq(layout, SHAPE).decode({f"{LAYER}.{k}": t for k, t in parts.items()})[0].float()
            )
        unpack = imported("awq.utils.packing_utils").dequantize_gemm
        return unpack(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, GROUP).T

    torch.testing.assert_close(decode(parts), linear.weight.data)
    settings = transformers.AwqConfig(bits=4, group_size=GROUP, version=layout)
    check_merges(tmp_path, parts, json.loads(settings.to_json_string()), decode)


def job(folder, form, tensors=None, **changes):
    settings = form.config["quantization_config"] | changes
    tensors = form.tensors() | (tensors or {})
    base = plain.save_model(folder / "base", tensors, quantization_config=settings)
    return base, plain.save_peft(folder / "adapter", plain.factors([LAYER], form.shape))


@pytest.mark.parametrize(
    ("form", "name", "settings"),
    [
        (Gptq(), "quantize_config.json", {"bits": 4, "group_size": 32, "sym": False}),
        (Awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_the_method_s_own_file_may_be_the_only_config(form, name, settings, tmp_path):
    base, adapter = job(tmp_path, form)
    expected = lorafold.merge(base, adapter).tensors
    (base / "config.json").write_text('{"model_type": "toy"}')
    with pytest.raises(LorafoldError, match="GPTQ or AWQ"):
        lorafold.merge(base, adapter)
    (base / name).write_text(json.dumps(settings))
    lorafold.merge(base, adapter, tmp_path / "out")
    plain.assert_same(models.read_tensors(tmp_path / "out"), expected, 0)
    assert (tmp_path / "out" / name).exists()
    lorafold.merge(base, adapter, tmp_path / "floats", dtype="float16")
    assert not (tmp_path / "floats" / name).exists()


def test_two_configs_that_differ_on_the_zero_points_are_refused(tmp_path):
    base, adapter = job(tmp_path, Gptq())
    (base / "quantize_config.json").write_text('{"checkpoint_format": "gptq_v2"}')
    with pytest.raises(LorafoldError, match="names the format gptq_v2"):
        lorafold.merge(base, adapter)


def test_a_layer_may_have_its_own_bits_and_groups(tmp_path):
    wide, dynamic = (
        Gptq(8, group_size=16),
        {r"+:.*\.1\.": {"bits": 8, "group_size": 16}, "-:head": {}},
    )
    tensors = wide.tensors("layers.1.proj")
    base, adapter = job(tmp_path, Gptq(), tensors, dynamic=dynamic)
    report = lorafold.merge(base, adapter, dtype="float32")
    assert report.quantisation == "GPTQ int4, GPTQ int8"
    expected = wide.decode(tensors, "layers.1.proj")[0].float()
    torch.testing.assert_close(report.tensors["layers.1.proj.weight"], expected)


@pytest.mark.parametrize(
    ("form", "tensors", "changes", "words"),
    [
        (Gptq(), {}, {"checkpoint_format": "marlin"}, "marlin"),
        (Gptq(), {}, {"checkpoint_format": "bitblas"}, "bitblas"),
        (Gptq(), {}, {"is_marlin_format": True}, "marlin"),
        (Awq(), {}, {"version": "gemv_fast"}, "gemv_fast"),
        (Awq(), {}, {"backend": "llm-awq"}, "llm-awq"),
        (Gptq(5), {}, {}, "5 bits"),
        (Gptq(), {}, {"bits": 8}, "do not fit"),
        (Gptq(), {}, {"group_size": None}, "do not fit"),
        (Awq(), {}, {"group_size": 64}, "do not fit"),
        (Awq(), {}, {"version": "gemv"}, "do not fit"),
        (Gptq(), {f"{LAYER}.g_idx": torch.arange(96).int()}, {}, "32 columns into each group"),
        (Awq(), {f"{LAYER}.pre_quant_scale": torch.ones(96)}, {}, "pre_quant_scale"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(form, tensors, changes, words, tmp_path):
    base, adapter = job(tmp_path, form, tensors, **changes)
    with pytest.raises(LorafoldError) as caught:
        lorafold.merge(base, adapter)
    assert words in str(caught.value).replace(str(tmp_path), "")
