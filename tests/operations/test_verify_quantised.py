"""A quantised result is judged against its own rounding error, and a dry run foresees that."""

import pytest
import torch

import lorafold
from lorafold.merging import estimating
from tests.support import plain, quantised, widths

LAYERS = [f"model.layers.0.{name}_proj" for name in ("self_attn.q", "self_attn.o")]
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "head_dim": 64}
TYPES = ["int4", "int8", "fp8", "Q4_0", "Q8_0", "Q4_K_M"]
each_type = pytest.mark.parametrize("kind", TYPES)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A base in 16 bits and in each type, and adapters of two sizes, in shares of the weights'."""
    root, model = tmp_path_factory.mktemp("verify"), widths.transformer("llama", **SIZES)
    model.save_pretrained(root / "base")
    quantised.save_model(root / "base.gguf", model)
    for kind in TYPES:
        lorafold.merge(original(root, kind), output=named(root, kind, kind), quantize=kind)
    size = model.model.layers[0].self_attn.o_proj.weight.std().item()
    for name, share, seed in (("large", 0.5, 0), ("small", 0.04, 0), ("other", 0.04, 7)):
        pairs = plain.factors(LAYERS, (256, 256), seed=seed)
        usual = plain.merged({f"{n}.weight": torch.zeros(256, 256) for n in LAYERS}, pairs)
        factor = share * size / next(iter(usual.values())).std().item()
        plain.save_peft(root / name, {n: (up * factor, down) for n, (up, down) in pairs.items()})
    return root


def named(folder, name, kind):
    return folder / (f"{name}.gguf" if kind.startswith("Q") else name)


def original(root, kind):
    return named(root, "base", kind)


def merged(root, folder, kind, adapter, is_fresh, **options):
    """Returns the result and its base, which is the 16-bit one if `is_fresh`."""
    base = original(root, kind) if is_fresh else named(root, kind, kind)
    output, quantize = named(folder, "out", kind), kind if is_fresh else "same"
    lorafold.merge(base, adapter, output, quantize=quantize, force=True, **options)
    return output, base


@pytest.mark.slow_except("small-same-int4", "large-from 16 bits-fp8", "small-same-Q8_0")
@each_type
@pytest.mark.parametrize("is_fresh", [False, True], ids=["same", "from 16 bits"])
@pytest.mark.parametrize("size", ["small", "large"])
def test_only_the_right_strength_is_faithful(root, tmp_path, kind, is_fresh, size):
    output, base = merged(root, tmp_path, kind, root / size, is_fresh)
    report = lorafold.verify(output, base, root / size)
    assert (report.verdict, report.applied) == ("merged", 1)
    assert not any("roughly" in warning for warning in report.warnings)
    for strength in (0.5, 2, -1):
        assert not lorafold.verify(output, base, (root / size, strength)).faithful
    assert lorafold.verify(named(root, kind, kind), base, root / size).verdict == "not merged"
    assert not lorafold.verify(output, base, root / "other").faithful


@pytest.mark.slow_except("int4")
@each_type
def test_a_double_merge_and_a_further_adapter_are_named(root, tmp_path, kind):
    output, base = merged(root, tmp_path, kind, (root / "large", 2), True)
    assert lorafold.verify(output, base, root / "large").verdict == "merged twice"
    output, base = merged(root, tmp_path, kind, [root / "small", (root / "other", 20)], True)
    assert lorafold.verify(output, base, root / "small").verdict == "altered"
    assert lorafold.verify(output, base, [root / "small", (root / "other", 20)]).faithful


@each_type
def test_stochastic_rounding_passes_with_a_warning(root, tmp_path, kind):
    output, base = merged(root, tmp_path, kind, root / "small", False, rounding="stochastic")
    report = lorafold.verify(output, base, root / "small")
    assert report.faithful and "only roughly" in report.warnings[0]


@each_type
def test_a_change_of_another_weight_is_found(root, tmp_path, kind):
    output, base = merged(root, tmp_path, kind, root / "large", False)
    report = lorafold.verify(output, base, root / "large", only="q_proj")
    assert report.verdict == "other tensors changed" and len(report.changed) == 1


@pytest.mark.slow_except("Q8_0")
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_a_merge_that_was_saved_in_16_bits_and_then_converted_is_faithful(root, tmp_path, kind):
    model, strength = widths.transformer("llama", **SIZES).bfloat16(), 0.05
    model.save_pretrained(base := tmp_path / "base")

    def verified(times, **options):
        tensors = lorafold.merge(base, (root / "small", times * strength), **options).tensors
        model.float().load_state_dict(tensors)
        file = quantised.save_model(tmp_path / "out.gguf", model, quantised.Type[kind])
        return lorafold.verify(file, base, (root / "small", strength))

    report = verified(1)
    assert report.faithful and 0.7 < report.kept < 0.97
    assert verified(0).verdict == "not merged"
    assert not verified(2).faithful
    if kind in ("F32", "F16", "Q8_0"):  # as much of the update, but without that rounding
        assert not verified(0.84, dtype="float32").faithful


def test_a_trained_head_may_have_had_the_type_of_the_base_on_its_way_to_gguf(tmp_path):
    model = widths.transformer("llama", **SIZES).bfloat16()
    model.save_pretrained(base := tmp_path / "base")
    head = {"lm_head.weight": plain.noise(widths.VOCABULARY, 256)}
    adapter = plain.save_peft(
        tmp_path / "adapter", plain.factors(LAYERS, (256, 256)), head, modules_to_save=["lm_head"]
    )
    model.load_state_dict(lorafold.merge(base, adapter).tensors)
    file = quantised.save_model(tmp_path / "out.gguf", model.float(), quantised.Type.F16)
    assert lorafold.verify(file, base, adapter).faithful


def test_a_gguf_file_is_checked_against_a_transformers_base(root, tmp_path):
    base, adapter, output = root / "base", root / "small", tmp_path / "out.gguf"
    lorafold.merge(base, adapter, output, like=root / "Q4_K_M.gguf")
    assert lorafold.verify(output, base, adapter).faithful
    assert lorafold.verify(root / "Q4_K_M.gguf", base, adapter).verdict == "not merged"
    lorafold.merge(root / "base.gguf", adapter, output, force=True)
    assert lorafold.verify(output, base, adapter).faithful


@pytest.mark.one_case_in(4)
@each_type
@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_dry_run_estimates_what_survives(root, tmp_path, monkeypatch, kind, is_sampled):
    if is_sampled:
        monkeypatch.setattr(estimating, "_RUNS", 12)
        monkeypatch.setattr(estimating, "_RUN_ELEMENTS", 4096)
    job = named(root, kind, kind), root / "small", named(tmp_path, "out", kind)
    estimate = lorafold.merge(*job, quantize="same", dry_run=True).rounding
    assert not list(tmp_path.iterdir())
    actual = lorafold.merge(*job, quantize="same").rounding
    assert estimate.kept == pytest.approx(actual.kept, abs=0.05 if is_sampled else 1e-6)
    assert estimate.error == pytest.approx(actual.error, rel=0.1)
    assert (estimate.sampled < actual.sampled) == (is_sampled and kind != "fp8")


@pytest.mark.parametrize("kind", ["int4", "Q4_K_M"])
def test_a_wrong_strength_is_estimated_where_rounding_lost_most_of_the_update(root, tmp_path, kind):
    output, base = merged(root, tmp_path, kind, (root / "small", 0.5), False)
    report = lorafold.verify(output, base, root / "small")
    wrong = [module.strength for module in report.modules if module.status == "another scale"]
    assert not report.faithful and wrong
    assert wrong == pytest.approx([0.5] * len(wrong), rel=0.45)


def test_a_further_small_adapter_is_named_as_a_possible_cause(root, tmp_path):
    output, base = merged(root, tmp_path, "int4", [root / "small", root / "other"], True)
    report = lorafold.verify(output, base, root / "small")
    assert not report.faithful or "further adapter" in report.warnings[0]


def test_a_single_file_needs_the_config_of_its_quantised_base(root, tmp_path):
    job = root / "int4", root / "small"
    report = lorafold.merge(*job, output := tmp_path / "out.safetensors")
    assert any("loads only with the config.json" in warning for warning in report.warnings)
    with pytest.raises(lorafold.LorafoldError, match=r"give its folder, with the config\.json"):
        lorafold.verify(output, *job)


@pytest.mark.parametrize(("rounding", "is_faithful"), [("stochastic", True), ("nearest", False)])
def test_one_layer_may_be_far_off_only_if_no_layer_is_nearest(
    root, tmp_path, rounding, is_faithful
):
    """A calibrated model has such layers, where some of the inputs are huge."""
    output, base = merged(
        root, tmp_path, "int8", root / "other", True, rounding=rounding, only="q_p"
    )
    assert lorafold.verify(output, base, (root / "other", 0)).faithful == is_faithful
