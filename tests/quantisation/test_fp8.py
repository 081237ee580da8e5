"""8-bit float bases, against float64."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import LorafoldError
from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from tests.quantisation.small_floats import E8M0
from tests.support import plain
from tests.support.models import read_config, read_tensors

HEIGHT, WIDTH = 200, 192
# The scale's name and shape, and the rows and columns under each of its values.
SCHEMES = {
    "comfy": ("scale_weight", (), (HEIGHT, WIDTH)),
    "newer comfy": ("weight_scale", (1,), (HEIGHT, WIDTH)),
    "rows": ("scale_weight", (HEIGHT, 1), (1, WIDTH)),
    "musubi": ("scale_weight", (HEIGHT, 3, 1), (1, 64)),
    "transformers": ("weight_scale_inv", (2, 2), (128, 128)),
    "declared blocks": ("weight_scale_inv", (4, 3), (64, 64)),
}


def spread(scale, block):
    grid = scale.double().reshape(-(-HEIGHT // block[0]), -1)
    return grid.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:HEIGHT, :WIDTH]


@pytest.fixture(params=SCHEMES)
def case(request, tmp_path):
    ending, shape, block = SCHEMES[request.param]
    tensors = {
        "scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn),
        "norm.weight": plain.noise(5),
    }
    for seed, layer in enumerate("ab"):
        codes = (plain.noise(HEIGHT, WIDTH, seed=seed) * 150).clamp(-448, 448)
        scale = (1 + plain.noise(HEIGHT * 3).abs()[: torch.Size(shape).numel()].view(shape)) / 300
        own = {
            "weight": codes.to(torch.float8_e4m3fn),
            ending: scale,
            "input_scale": torch.ones(()),
        }
        tensors |= {f"{layer}.{name}": tensor for name, tensor in own.items()}
    settings = {"quant_method": "fp8"} | ({"weight_block_size": block} if "inv" in ending else {})
    base = plain.save_model(tmp_path / "base", tensors, quantization_config=settings)
    pairs = plain.factors(["a"], (HEIGHT, WIDTH))

    def decode(state):
        return {
            f"{n}.weight": state[f"{n}.weight"].double() * spread(state[f"{n}.{ending}"], block)
            for n in "ab"
        }

    return base, plain.save_peft(tmp_path / "adapter", pairs), pairs, decode


def test_a_type_decodes_everything_and_drops_what_went_with_it(case, tmp_path):
    base, adapter, pairs, decode = case
    lorafold.merge(base, adapter, tmp_path / "out", dtype="float32")
    expected = plain.merged(decode(read_tensors(base)), pairs) | {"norm.weight": plain.noise(5)}
    plain.assert_same(read_tensors(tmp_path / "out"), {n: t.float() for n, t in expected.items()})
    assert "quantization_config" not in read_config(tmp_path / "out")


@pytest.mark.parametrize("strength", [0.02, 30])
def test_the_scheme_stays_and_its_scales_fit_the_new_values(case, strength, tmp_path):
    base, adapter, pairs, decode = case
    report = lorafold.merge(base, (adapter, strength), tmp_path / "out")
    before, after = read_tensors(base), read_tensors(tmp_path / "out")
    assert {n: (t.dtype, t.shape) for n, t in after.items()} == {
        n: (t.dtype, t.shape) for n, t in before.items()
    }
    assert torch.equal(decode(after)["b.weight"], decode(before)["b.weight"])
    assert read_config(tmp_path / "out") == read_config(base)
    old, new = decode(before)["a.weight"], decode(after)["a.weight"]
    exact = plain.merged({"a.weight": old}, pairs, strength * plain.ALPHA / plain.RANK)["a.weight"]
    assert ((new - exact).abs() <= exact.abs() / 16 + exact.abs().max() * 1e-5).all()
    kept = ((new - old) * (exact - old)).sum() / (exact - old).square().sum()
    assert report.rounding.kept == pytest.approx(kept.item(), abs=1e-3)


def test_a_lost_update_is_reported_and_random_rounding_keeps_it(case):
    base, adapter, _, _ = case
    nearest = lorafold.merge(base, (adapter, 1e-3))
    assert nearest.rounding.kept < 0.5
    assert "--dtype float16" in nearest.warnings[-1]
    assert "--rounding stochastic" in nearest.warnings[-1]
    assert lorafold.merge(
        base, (adapter, 1e-3), rounding="stochastic"
    ).rounding.kept == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_plain_cast_stays_one_and_never_overflows(kind, job):
    base = {name: t.to(kind) for name, t in job.tensors.items() if t.is_floating_point()}
    expected = plain.merged({name: tensor.float() for name, tensor in base.items()}, job.pairs)
    for name, tensor in lorafold.merge(base, job.adapter).tensors.items():
        assert torch.equal(tensor.float(), expected[name].to(kind).float())
    with pytest.raises(LorafoldError, match="overflows float8"):
        lorafold.merge(base, (job.adapter, 1e6))


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"weight_scale": torch.ones(()), "weight_scale_2": torch.ones(())}, "NVFP4"),
        ({"weight_scale": torch.ones(8, 1, dtype=torch.uint8)}, "MXFP8"),
        ({"weight_scale": torch.ones(3, 5)}, "does not tile"),
        ({"scale": torch.ones(1, 1)}, r"beside x\.scale, in a quantisation scheme"),
        ({"weight_scales": torch.ones(8)}, r"beside x\.weight_scales"),
        ({"alpha": torch.ones(8)}, r"beside x\.alpha"),
        (
            {"weight_scale": torch.ones(()), "weight.shift": torch.ones(8)},
            r"beside x\.weight\.shift",
        ),
        *([({"weight_scale": torch.ones(8, 1).to(E8M0)}, "MXFP8")] if E8M0 else []),
        ({"comfy_quant": marker(format="mxfp8")}, "marked as mxfp8"),
        ({"comfy_quant": marker(format="float8_e4m3fn", convrot=True)}, "with convrot"),
        ({"qweight": torch.ones(2, dtype=torch.int32)}, "GPTQ or AWQ"),
    ],
)
def test_other_packings_are_refused_by_name(extra, words, job):
    own = {"weight": torch.ones(8, 32).to(torch.float8_e4m3fn), **extra}
    base = job.tensors | {f"x.{name}": tensor for name, tensor in own.items()}
    on_the_codes = {"x.lora_A.weight": plain.noise(2, 32), "x.lora_B.weight": plain.noise(8, 2)}
    with pytest.raises(LorafoldError, match=words):
        lorafold.merge(base, on_the_codes, dry_run=True)
    with pytest.raises(LorafoldError, match=words):
        lorafold.merge(base, job.adapter, dtype="float32")


def test_codes_of_an_unknown_scheme_are_copied_if_no_adapter_touches_them(job):
    own = {"x.weight": plain.noise(8, 32).to(torch.float8_e4m3fn), "x.shift": plain.noise(8)}
    result = lorafold.merge(job.tensors | own, job.adapter).tensors
    plain.assert_same(
        {n: t.float() for n, t in result.items() if n in own},
        {n: t.float() for n, t in own.items()},
        0,
    )
    plain.assert_same({n: t for n, t in result.items() if n not in own}, job.expected)


def test_a_format_that_only_the_header_declares_is_believed(tmp_path):
    codes = {"model.diffusion_model.x.weight": torch.ones(8, 32).to(torch.float8_e4m3fn)}
    header = {"_quantization_metadata": json.dumps({"layers": {"x": {"format": "mxfp8"}}})}
    save_file(codes, tmp_path / "base.safetensors", header)
    adapter = {"x.lora_A.weight": plain.noise(2, 32), "x.lora_B.weight": plain.noise(8, 2)}
    with pytest.raises(LorafoldError, match="marked as mxfp8"):
        lorafold.merge(tmp_path / "base.safetensors", adapter)


@pytest.mark.parametrize("ending", ["weight_scale", "scale", "scale_inv"])
def test_stacked_experts_under_one_scale_keep_its_name_as_it_grows(ending, tmp_path):
    stack, scale = "layers.0.mlp.experts.down_proj", torch.tensor(1e-3)
    codes = (64 * plain.noise(2, plain.OUT, plain.IN)).to(torch.float8_e4m3fn)
    base = {stack: codes, f"{stack}_{ending}": scale, f"{stack}_input_scale": torch.tensor(2.0)}
    pairs = plain.factors([f"layers.0.mlp.experts.{expert}.down_proj" for expert in (0, 1)])
    result = lorafold.merge(base, plain.save_peft(tmp_path / "adapter", pairs)).tensors
    updates = torch.stack([up.double() @ down.double() for up, down in pairs.values()])
    expected = codes.double() * scale + plain.ALPHA / plain.RANK * updates
    assert result.keys() == base.keys() and result[f"{stack}_{ending}"] > scale
    found = result[stack].double() * result[f"{stack}_{ending}"]
    assert (found - expected).norm() < 0.04 * expected.norm()


@pytest.mark.reference
def test_comfy_s_own_result_decoded_and_kept(shared):
    folder = shared / "golden" / "flux-fp8scaled-kohya-lora"
    files = folder / "base.safetensors", (folder / "adapter.safetensors", 0.8)
    expected, kept = load_file(folder / "expected.safetensors"), lorafold.merge(*files).tensors
    plain.assert_same(lorafold.merge(*files, dtype="float32").tensors, expected)
    assert kept.keys() == load_file(files[0]).keys()
    for name, values in expected.items():
        scale = (
            kept.get(name.replace(".weight", ".scale_weight"), 1) if name.endswith("weight") else 1
        )
        assert (
            (kept[name].float() * scale - values).abs() <= values.abs() / 16 + scale / 512
        ).all()


def test_new_scales_make_each_block_s_peak_the_largest_code(case, request):
    ending, _, block = SCHEMES[request.node.callspec.params["case"]]
    zeros = {name: torch.zeros_like(tensor) for name, tensor in read_tensors(case[0]).items()}
    template = plain.save_model(case[0].parent / "zeros", zeros, **read_config(case[0]))
    weight, target = (
        open_model(template, HubAccess()).weights["a.weight"],
        plain.noise(HEIGHT, WIDTH),
    )
    peak = target.abs().max().item() if weight.has_tensor_scale else None
    grid = weight.read(range(weight.count // weight.width)).grid
    scales = grid.afresh(target.view(-1, weight.width), peak).scales
    peaks = [
        part.abs().max() for rows in target.split(block[0]) for part in rows.split(block[1], 1)
    ]
    assert scales.dtype == zeros[f"a.{ending}"].dtype
    assert torch.equal(scales.flatten(), torch.stack(peaks) / 448)
