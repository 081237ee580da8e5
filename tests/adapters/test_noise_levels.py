"""Each half of a Wan 2.2 adapter goes to its own transformer, or lorafold says that it may not."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import families
from tests.support.families import lora, updates

WEIGHTS = "diffusion_pytorch_model.safetensors"
KEY = "blocks.0.attn1.to_q.weight"
ORIGINAL = {"blocks.0.self_attn.q": (8, 8)}
HIGH = lora(ORIGINAL, "diffusion_model.", alpha=1.0)
LOW = lora(ORIGINAL, "diffusion_model.", alpha=5.0)


def update(adapter):
    return next(iter(updates(adapter).values())).float()


@pytest.fixture
def saved(tmp_path):
    def save(name, tensors, metadata=None):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path = tmp_path / (name if name.endswith(WEIGHTS) else f"{name}.safetensors")
        save_file(tensors, path, metadata)
        return path

    return save


@pytest.fixture
def pipeline(saved, tmp_path):
    for folder in ("transformer", "transformer_2"):
        saved(f"base/{folder}/{WEIGHTS}", {KEY: torch.zeros(8, 8)})
    (tmp_path / "base/model_index.json").write_text('{"transformer": [], "transformer_2": []}')
    return tmp_path / "base"


@pytest.fixture
def pair(saved):
    return [saved("style_high_noise", HIGH), saved("style_low_noise", LOW)]


@pytest.fixture
def single_files(saved):
    zeros = {"blocks.0.self_attn.q.weight": torch.zeros(8, 8)}
    return [saved(f"wan2.2_t2v_{level}_noise_14B_fp16", zeros) for level in ("high", "low")]


def changed(report):
    return [name.partition(".")[0] for name, tensor in report.tensors.items() if tensor.any()]


def test_a_pair_goes_into_a_pipeline_in_one_merge_which_verifies(pipeline, pair, tmp_path):
    adapters = [(pair[1], 0.5), pair[0]]
    lorafold.merge(pipeline, adapters, tmp_path / "out")
    for folder, expected in {"transformer": update(HIGH), "transformer_2": update(LOW) / 2}.items():
        torch.testing.assert_close(load_file(tmp_path / "out" / folder / WEIGHTS)[KEY], expected)
    assert lorafold.verify(tmp_path / "out", pipeline, adapters).faithful


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("Seko-V1/low_noise_model", None),
        ("low_noise/adapter", None),
        ("transformer_2/pytorch_lora_weights", None),
        ("Wan2.2-Lightning_I2V-A14B-4steps-lora_LOW_fp16", None),
        ("wan22_LOW_watercolour", None),
        ("inkLowNoise", None),
        ("ink-lownoise-e20", None),
        ("ink_low", None),
        ("ink_low_rank64_v2", None),
        ("high_contrast_low_noise", None),
        ("ink", {"modelspec.timestep_range": "0,875"}),
        ("ink", {"ss_output_name": "ink_low_noise"}),
        ("ink_low_noise", {"ss_output_name": "ink_high_noise"}),
    ],
)
def test_a_name_or_a_header_shows_a_low_noise_file(pipeline, single_files, saved, name, metadata):
    adapter = saved(name, LOW, metadata)
    assert changed(lorafold.merge(pipeline, adapter)) == ["transformer_2"]
    for base in (single_files[0], pipeline / "transformer"):
        assert any("is the high-noise model" in w for w in lorafold.merge(base, adapter).warnings)
    for base in (single_files[1], pipeline / "transformer_2"):
        assert not lorafold.merge(base, adapter).warnings


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("ink", None),
        ("low_poly", None),
        ("lora_low_rank", None),
        ("slow_noise", None),
        ("yellow", None),
        ("ink_high_low_noise", None),
        ("ink", {"modelspec.timestep_range": "0,1000"}),
        ("ink", {"ss_sd_model_name": "wan2.2_t2v_low_noise_14B_fp16.safetensors"}),
    ],
)
def test_any_other_file_goes_to_the_first_transformer_with_a_warning(
    pipeline, saved, name, metadata
):
    report = lorafold.merge(pipeline, saved(name, LOW, metadata))
    assert changed(report) == ["transformer"]
    assert any("put low_noise in its name" in warning for warning in report.warnings)


@pytest.mark.parametrize("prefix", ["lora_unet_", "diffusion_model.", ""])
def test_any_prefix_is_sent_to_the_second_transformer(pipeline, saved, prefix):
    adapter = saved("low_noise", lora(ORIGINAL, prefix))
    assert changed(lorafold.merge(pipeline, adapter)) == ["transformer_2"]


def test_a_weak_sign_is_enough_for_a_warning_against_the_other_base(single_files, saved):
    adapter = saved("ink", LOW, {"ss_sd_model_name": "wan2.2_t2v_low_noise_14B_fp16.safetensors"})
    (warning,) = lorafold.merge(single_files[0], adapter).warnings
    assert "may be for Wan 2.2's low-noise model" in warning


def test_a_base_that_shows_nothing_gets_a_warning(pair):
    base = {"blocks.0.self_attn.q.weight": torch.zeros(8, 8)}
    assert any("is right only if" in w for w in lorafold.merge(base, pair[1]).warnings)
    converted = lorafold.convert(pair[1], to="kohya", base=base)
    assert any("is right only if" in warning for warning in converted.warnings)


def test_the_name_means_nothing_for_a_model_that_has_no_pair(saved):
    for layer, width in {"double_blocks.0.img_attn.proj": 8, "blocks.0.self_attn.q": 1536}.items():
        adapter = saved("low_noise", lora({layer: (width, width)}, "diffusion_model."))
        assert not lorafold.merge({f"{layer}.weight": torch.zeros(width, width)}, adapter).warnings


@pytest.mark.parametrize("has_base", [False, True])
def test_a_pair_becomes_one_diffusers_adapter_and_comes_back(pair, pipeline, has_base):
    both = lorafold.combine(pair, to="diffusers", base=pipeline if has_base else None).tensors
    module = KEY.removesuffix(".weight")
    expected = {f"transformer.{module}": update(HIGH), f"transformer_2.{module}": update(LOW)}
    torch.testing.assert_close({n: u.float() for n, u in updates(both).items()}, expected)
    for only, half in {"^denoiser$": HIGH, "^transformer_2$": LOW}.items():
        families.assert_same_updates(lorafold.convert(both, to="comfy", only=only).tensors, half)


def test_a_pair_is_never_added_up_without_a_word(pair, saved):
    with pytest.raises(LorafoldError, match="two transformers"):
        lorafold.combine(pair)
    doubtful = lorafold.combine([saved("high_ink", HIGH), saved("low_ink", LOW)])
    assert any("added up all the same" in warning for warning in doubtful.warnings)


def test_adapters_for_one_transformer_are_added_up(pair, saved):
    report = lorafold.combine([pair[1], saved("other_low_noise", HIGH), HIGH])
    torch.testing.assert_close(update(report.tensors), update(LOW) + 2 * update(HIGH))
    assert all(key.startswith("diffusion_model.") for key in report.tensors)


def test_a_single_files_name_shows_which_half_of_a_diffusers_adapter_it_takes(pair, single_files):
    both = lorafold.combine(pair, to="diffusers").tensors
    second = families.chosen(both, "^transformer_2")
    with pytest.raises(LorafoldError, match="is the other transformer"):
        lorafold.merge(single_files[0], second)
    assert not lorafold.merge(single_files[1], second).warnings
    wrong = lorafold.merge(single_files[1], both, only="^denoiser$")
    assert any("for the other model" in warning for warning in wrong.warnings)


def test_a_pair_that_shows_its_levels_leaves_no_doubt(pipeline, pair):
    (warning,) = lorafold.merge(pipeline, list(pair)).warnings
    assert "so it goes to transformer_2" in warning


@pytest.mark.parametrize("name", ["inkLOWNOISE", f"low_noise/epoch10/{WEIGHTS}"])
@pytest.mark.parametrize("output", ["small", "small_low_noise"])
def test_an_output_that_hides_its_low_noise_level_is_warned_about(saved, tmp_path, name, output):
    report = lorafold.resize(saved(name, LOW), tmp_path / f"{output}.safetensors", rank=1)
    is_warned = any("put low_noise in its name" in warning for warning in report.warnings)
    assert is_warned == (output == "small")
