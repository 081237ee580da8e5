"""Diag-OFT, GLoRA and IA³ in single files, against LyCORIS's forward pass or float64 arithmetic."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import lorafold
from lorafold.methods import transforms
from tests.support import layers, pipelines, plain, quantised

STEM = "lora_unet_layer"
TRAINED = {
    "oft": ("DiagOFTModule", {}),
    "oft constrained": ("DiagOFTModule", {"constraint": 0.01}),
    "oft loosely constrained": ("DiagOFTModule", {"constraint": 1.0}),
    "oft rescaled": ("DiagOFTModule", {"rescaled": True}),
    "oft on outputs": ("DiagOFTModule", {"rescaled": True, "bypass_mode": True}),
    "glora": ("GLoRAModule", {"alpha": 3}),
    "ia3": ("IA3Module", {}),
    "ia3 on inputs": ("IA3Module", {"train_on_input": True}),
    "ia3 on outputs": ("IA3Module", {"bypass_mode": True}),
}


@pytest.mark.parametrize("kind", ["square", "oblong conv", *layers.swept("linear", "conv1d")])
@pytest.mark.parametrize("name", TRAINED)
def test_it_acts_as_in_lycoris(tmp_path, name, kind):
    modules = pytest.importorskip("lycoris.modules")
    (method, options), model = TRAINED[name], layers.network(kind)
    module = getattr(modules, method)(STEM, model.layer, lora_dim=4, **options).eval()
    layers.move(module)
    module.apply_to()
    tensors = {f"{STEM}.{key}": tensor.detach() for key, tensor in module.state_dict().items()}
    notes = {"ss_network_args": json.dumps({key: str(value) for key, value in options.items()})}
    save_file(tensors, file := tmp_path / "adapter.safetensors", notes)
    layers.assert_acts_as(kind, file, layers.outputs(model, kind))


def rotation(blocks, alpha=0.0):
    skew = (blocks - blocks.mT).double()
    if alpha:
        skew *= min(1, alpha * blocks.shape[0] * blocks.shape[1] / skew.norm())
    return torch.block_diag(*layers.cayley(skew))


def module(stem=STEM, **tensors):
    return {f"{stem}.{key.replace('__', '.')}": torch.as_tensor(t) for key, t in tensors.items()}


@settings(max_examples=12)
@given(
    parts=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5)), min_size=1, max_size=4),
    strength=st.sampled_from([1.0, 0.4, -1.5]),
    alpha=st.sampled_from([0.03125, 8.0]),
    run=st.integers(1, 60),
)
def test_kohyas_parts_each_have_their_blocks_and_their_constraint(parts, strength, alpha, run):
    blocks = [plain.noise(count, size, size, seed=n) for n, (count, size) in enumerate(parts)]
    whole = torch.block_diag(*(rotation(part, alpha) for part in blocks))
    base = {"layer.weight": plain.noise(len(whole), 7), "layer.bias": plain.noise(len(whole))}
    tensors = {f"oft_blocks__{number}": part for number, part in enumerate(blocks)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transforms, "_RUN_ELEMENTS", run)
        merged = lorafold.merge(base, (module("oft_unet_layer", alpha=alpha, **tensors), strength))
    weight = base["layer.weight"].double()
    plain.assert_same(
        merged.tensors, base | {"layer.weight": weight.lerp(whole.T @ weight, strength)}
    )


def test_lycoris_2_0_stores_the_rotation_itself():
    base, blocks = layers.network("linear").state_dict(), plain.noise(9, 4, 4)
    rotated = torch.block_diag(*blocks).T.double() @ base["layer.weight"].double()
    merged = lorafold.merge(base, module(oft_diag=blocks)).tensors
    plain.assert_same(merged, base | {"layer.weight": rotated})


def glora(outs, ins, rank, order="a1 a2 b1 b2"):
    shapes = [(ins, rank), (rank, ins), (outs, rank), (rank, ins)]
    factors = [plain.noise(*shape, seed=seed) / 4 for seed, shape in enumerate(shapes)]
    left, right, up, down = (factor.double() for factor in factors)
    tensors = {f"{key}__weight": factor for key, factor in zip(order.split(), factors, strict=True)}
    return tensors, lambda weight: weight.double() @ left @ right + up @ down


@pytest.mark.parametrize("order", ["a1 a2 b1 b2", "a2 a1 b2 b1"])
@pytest.mark.parametrize(("outs", "rank"), [(36, 3), (36, 24), (24, 3)])
def test_both_forms_of_glora_take_alpha_and_the_old_one_warns(order, outs, rank):
    base, (tensors, change) = {"layer.weight": plain.noise(outs, 24)}, glora(outs, 24, rank, order)
    adapter, weight = module(alpha=5.0, **tensors), base["layer.weight"]
    for options, scale in (({}, 5 / rank), ({"alpha": 2, "strength": -0.5}, -1 / rank)):
        report = lorafold.merge(base, adapter, **options)
        plain.assert_same(report.tensors, base | {"layer.weight": weight + scale * change(weight)})
        assert any("old form" in text for text in report.warnings) == order.startswith("a2")


def each_method(outs, ins):
    """Each method's tensors, with its W′ in float64."""
    blocks, (factors, change) = plain.noise(outs // 6, 6, 6) / 4, glora(outs, ins, 3)
    rows, columns = plain.noise(outs), plain.noise(ins)
    yield {"oft_blocks": blocks}, lambda weight: rotation(blocks).T @ weight
    yield factors, lambda weight: weight + change(weight)
    yield {"weight": rows, "on_input": 0}, lambda weight: weight * (1 + rows[:, None])
    yield {"weight": columns, "on_input": 1}, lambda weight: weight * (1 + columns)


def test_a_fused_module_spans_the_three_weights_that_diffusers_has():
    base = pipelines.build("flux").state_dict()
    names = [f"transformer_blocks.0.attn.to_{part}.weight" for part in "qkv"]
    fused = torch.cat([base[name] for name in names]).double()
    for tensors, formula in each_method(*fused.shape):
        adapter = module("lora_unet_double_blocks_0_img_attn_qkv", **tensors)
        expected = base | dict(zip(names, formula(fused).chunk(3), strict=True))
        plain.assert_same(lorafold.merge(base, adapter).tensors, expected)
        lora = lorafold.convert(adapter, to="diffusers", base=base, rank=fused.shape[1]).tensors
        plain.assert_same(lorafold.merge(base, lora).tensors, expected, 1e-4)


def test_a_module_of_diffusers_changes_only_its_rows_of_a_fused_weight():
    name, fused = "double_blocks.0.img_attn.qkv.weight", plain.noise(36, 12)
    for tensors, formula in each_method(12, 12):
        q, k, v = fused.double().chunk(3)
        adapter = module("lycoris_transformer_blocks_0_attn_to_k", **tensors)
        merged = lorafold.merge({name: fused}, adapter).tensors
        plain.assert_same(merged, {name: torch.cat([q, formula(k), v])})


def test_a_weight_of_several_tiles_stays_quantised(tmp_path):
    name, kind = "ffn_up.weight", quantised.Type.Q8_0
    base = quantised.write(tmp_path / "base.gguf", {name: plain.noise(1200, 512)}, "toy", kind)
    weight = quantised.read(base)[0][name].double()
    for number, (tensors, formula) in enumerate(each_method(1200, 512)):
        adapter, out = module("ffn_up", **tensors), tmp_path / f"{number}.gguf"
        lorafold.merge(base, adapter, out)
        (values, stored), expected = quantised.read(out), formula(weight)
        assert stored[name][0] == kind
        assert (values[name] - expected).norm() < 0.02 * expected.norm()


def test_the_header_of_the_plain_lora_names_no_other_method(tmp_path):
    notes = {"ss_network_args": '{"algo": "diag-oft"}', "ss_network_module": "networks.oft"}
    save_file(module(oft_blocks=plain.noise(9, 4, 4)), file := tmp_path / "a.safetensors", notes)
    lora = lorafold.convert(file, to="kohya", base=layers.network("linear").state_dict(), rank=2)
    assert "oft" not in str(lora.metadata)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"oft_blocks": (2, 9, 4, 4)}, "is BOFT"),
        ({"oft_blocks": (9, 4, 3)}, "square blocks"),
        ({"oft_blocks": (8, 4, 4)}, "does not fit"),
        ({"oft_blocks": (9, 4, 4), "rescale": (35, 1)}, "each of 36 rows"),
        ({"oft_blocks": (9, 4, 4), "oft_diag": (9, 4, 4)}, "two forms"),
        ({"oft_blocks": (9, 4, 4), "dora_scale": (36, 1)}, "DoRA"),
        ({"oft_blocks__1": (9, 4, 4)}, "incomplete"),
        ({"on_input": ()}, "incomplete"),
        ({"on_input": (), "weight": (36,)}, "0 or 1"),
        ({f"{key}__weight": (24, 24) for key in ("a1", "a2", "b1", "b2")}, "old form or its new"),
        ({f"{key}__weight": (24, 2) for key in ("a1", "a2", "b1", "b2")}, "cannot be multiplied"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_refused(shapes, words):
    adapter = module(**{key: plain.noise(*shape) for key, shape in shapes.items()})
    with pytest.raises(lorafold.LorafoldError, match=words):
        lorafold.merge(layers.network("linear").state_dict(), adapter)
