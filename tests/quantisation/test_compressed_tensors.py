"""The integers of compressed-tensors, against its own library and transformers."""

import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from tests.quantisation.integers import LAYER, CompressedTensors
from tests.support import models, plain, widths


def save_with_the_library(folder, source, weights, form):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(source, config)
    for layer in (m for m in source.modules() if hasattr(m, "weight_scale")):
        blocks = layer.weight.data.view(*layer.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(
            blocks.amin(-1), blocks.amax(-1), layer.quantization_scheme.weights
        )
        layer.weight_scale.data.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zeros)
    compressor = library.ModelCompressor.from_pretrained_model(source, quantization_format=form)
    compressor.compress_model(source)
    source.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize(
    ("weights", "form"),
    [
        ({"num_bits": 4, "group_size": 16}, "pack-quantized"),
        ({"num_bits": 4, "group_size": 16, "symmetric": False}, "pack-quantized"),
        ({"num_bits": 3, "strategy": "channel", "symmetric": False}, "pack-quantized"),
        ({"num_bits": 8, "strategy": "tensor"}, "pack-quantized"),
        ({"num_bits": 8, "strategy": "channel"}, "int-quantized"),
    ],
    ids=str,
)
def test_transformers_runs_the_result(weights, form, tmp_path):
    base = save_with_the_library(tmp_path / "base", widths.transformer("llama"), weights, form)

    def loaded(folder):
        model = type(widths.transformer("llama")).from_pretrained(folder)
        logits = widths.outputs(model)  # which makes it decode its weights
        return logits, {n: p.data for n, p in model.named_parameters() if n.endswith(".weight")}

    pairs = plain.factors(["model.layers.1.mlp.up_proj"], (80, 48))
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    old_logits, old_weights = loaded(base)
    exact = lorafold.merge(base, adapter, dtype="float32").tensors
    plain.assert_same(exact, plain.merged(old_weights, pairs))

    report = lorafold.merge(base, adapter, tmp_path / "out")
    assert report.quantisation == f"compressed-tensors int{weights['num_bits']}"
    logits, new_weights = loaded(tmp_path / "out")
    for name, expected in exact.items():
        assert widths.distance(new_weights[name], expected) < 2.2 / 2 ** weights["num_bits"] + 0.01
    assert not torch.equal(logits, old_logits)


def two_groups(first_targets):
    """Two layers whose stored shapes do not show their bits."""
    forms = [CompressedTensors(bits, is_packed=False) for bits in (4, 8)]
    config = forms[1].config
    group = {"targets": first_targets, "weights": forms[0].group}
    config["quantization_config"]["config_groups"]["group_1"] = group
    return forms[0].tensors() | forms[1].tensors("layers.1.proj"), config


@pytest.mark.parametrize("targets", [[LAYER], [r"re:.*\.0\."]])
def test_a_layer_takes_the_group_that_targets_it_most_closely(targets, tmp_path):
    tensors, config = two_groups(targets)
    base = plain.save_model(tmp_path / "base", tensors, **config)
    adapter = plain.save_peft(tmp_path / "adapter", plain.factors(plain.projections(2), (44, 80)))
    merged = lorafold.merge(base, adapter).tensors
    assert merged[f"{LAYER}.weight"].max() == 7
    assert merged["layers.1.proj.weight"].max() == 127


def refusal(folder, tensors, config):
    base = plain.save_model(folder / "base", tensors, **config)
    adapter = plain.save_peft(folder / "adapter", plain.factors([LAYER], (44, 80)))
    with pytest.raises(LorafoldError) as caught:
        lorafold.merge(base, adapter, folder / "out")
    assert not (folder / "out").exists()
    return str(caught.value)


@pytest.mark.parametrize(
    ("targets", "words"), [(["Linear"], "fit several"), (["re:("], "not a usable regular")]
)
def test_groups_that_leave_the_bits_open_are_refused(targets, words, tmp_path):
    assert words in refusal(tmp_path, *two_groups(targets))


@pytest.mark.parametrize(
    ("role", "tensor", "words"),
    [
        ("weight_scale", torch.ones(44, 4), "fit none"),
        ("weight_shape", torch.tensor([44, 96]), "fit none"),
        ("weight_shape", torch.ones(2), "not a shape"),
        ("weight_g_idx", torch.arange(80).int() % 2, "16 columns into each group"),
        ("weight_zero_point", torch.ones(44, 5).char(), "symmetric"),
        ("weight_chan_scale", torch.ones(44, 1), "weight_chan_scale"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(role, tensor, words, tmp_path):
    form = CompressedTensors()
    assert words in refusal(tmp_path, form.tensors() | {f"{LAYER}.{role}": tensor}, form.config)


def test_zero_points_of_zero_beside_a_symmetric_weight_stay_zero(tmp_path):
    form, key = CompressedTensors(), f"{LAYER}.weight_zero_point"
    tensors = form.tensors() | {key: torch.zeros(44, 5).char()}
    base = plain.save_model(tmp_path / "base", tensors, **form.config)
    adapter = plain.save_peft(tmp_path / "adapter", plain.factors([LAYER], form.shape))
    lorafold.merge(base, adapter, tmp_path / "out")
    assert not models.read_tensors(tmp_path / "out")[key].any()


@pytest.mark.parametrize(
    "more",
    [
        {"transform_config": {"config_groups": {"v": {}}}},
        {"sparsity_config": {"sparsity_structure": "2:4"}},
    ],
)
def test_rotations_and_sparsity_are_refused(more, tmp_path):
    form = CompressedTensors()
    config = {"quantization_config": form.config["quantization_config"] | more}
    assert "compressed-tensors" in refusal(tmp_path, form.tensors(), config)
