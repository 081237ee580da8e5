"""transformers loads what `--quantize fp8`, `int4` and `int8` write into a folder."""

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

import lorafold
from tests.quantisation.small_floats import as_bytes
from tests.support import gguf_models, models, plain

ERRORS = {"fp8": 0.035, "int4": 0.14, "int8": 0.01}  # relative, on normal values
TOKENS = torch.arange(3, 12)
# Those whose checkpoints stack the experts, or that have no plain linear layers.
REFUSED = {"gpt2", "gpt_oss", "llama4_text", "gemma4_text:experts", "qwen3_vl_moe"}
REFUSED |= {"granitemoe", "granitemoeshared", "granitemoehybrid"}


def relative(found, expected):
    return gguf_models.distance(found.double(), expected.double())


def load(model, folder):
    loaded, notes = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), notes
    return loaded.eval()


def assert_runs_as_decoded(name, kind, folder):
    """The loader gives the logits of the decoded result, which is close to the exact merge."""
    if kind != "fp8":
        pytest.importorskip("compressed_tensors")
    model = gguf_models.build(name)
    model.save_pretrained(folder / "base")
    model = gguf_models.adapt(model, folder / "adapter")
    report = lorafold.merge(folder / "base", folder / "adapter", folder / "out", quantize=kind)
    exact = lorafold.merge(folder / "base", folder / "adapter").tensors
    lorafold.merge(
        folder / "out", folder / "adapter", folder / "plain", strength=0, dtype="float32"
    )
    decoded = models.read_tensors(folder / "plain")
    errors = [relative(decoded[key], tensor) for key, tensor in exact.items() if tensor.any()]
    assert ERRORS[kind] / 3 < max(errors) < ERRORS[kind]
    found, expected = (
        gguf_models.logits_of(load(model, path), TOKENS)
        for path in (report.output, folder / "plain")
    )
    assert relative(found, expected) < 1e-4
    if kind == "fp8":
        assert_fits_the_gpu_layers(model, folder / "out")


def assert_fits_the_gpu_layers(model, folder):
    """On a GPU transformers replaces layers by the config, and those must be the fp8 ones."""
    config = transformers.AutoConfig.from_pretrained(folder)
    settings = transformers.FineGrainedFP8Config.from_dict(vars(config).pop("quantization_config"))
    with torch.device("meta"):
        network = type(model)(config)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(settings, pre_quantized=True)
    quantizer._process_model_before_weight_loading(network)
    layers = (m for m in network.modules() if isinstance(m, FP8Linear | FP8Experts))
    in_memory = sum(p.numel() for m in layers for p in m.parameters() if p.itemsize == 1)
    assert in_memory == sum(
        t.numel() for t in models.read_tensors(folder).values() if t.itemsize == 1
    )


@pytest.mark.slow_except("llama-fp8")
@pytest.mark.parametrize("kind", ERRORS)
@pytest.mark.parametrize("name", ["llama", "mixtral", "llava"])
def test_transformers_runs_the_result(name, kind, tmp_path):
    assert_runs_as_decoded(name, kind, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["fp8", "int4"])
@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_every_language_model_runs_or_is_refused(name, kind, tmp_path):
    if (name, kind) == ("hunyuan_v1_moe", "fp8"):
        pytest.skip("transformers cannot build its fp8 experts from sizes that are lists")
    if name in REFUSED or name.partition(":")[0] == "falcon" or (name, kind) == ("mamba2", "fp8"):
        with pytest.raises(lorafold.LorafoldError, match=r"stacks|cannot be"):
            assert_runs_as_decoded(name, kind, tmp_path)
    else:
        assert_runs_as_decoded(name, kind, tmp_path)


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize("kind", ["fp8", "int8"])
@pytest.mark.parametrize("family", ["bert", "bart", "t5"])
def test_other_kinds_of_model_load_or_are_refused(family, kind, tmp_path):
    if kind != "fp8":
        pytest.importorskip("compressed_tensors")
    model = models.build(family, **{"d_kv": 8, "d_ff": 32} if family == "t5" else {})
    model.save_pretrained(tmp_path / "base")
    if (family, kind) == ("t5", "int8"):
        with pytest.raises(lorafold.LorafoldError, match="layers that transformers can load"):
            lorafold.merge(tmp_path / "base", quantize=kind)
        return
    lorafold.merge(tmp_path / "base", output=tmp_path / "out", quantize=kind)
    assert 0 < relative(models.logits(load(model, tmp_path / "out")), models.logits(model)) < 0.1
    if kind == "fp8":
        assert_fits_the_gpu_layers(model, tmp_path / "out")


def save_llama(folder, width, inner):
    shapes = {"self_attn.q_proj": (width, width), "mlp.up_proj": (inner, width)}
    shapes |= {"mlp.down_proj": (width, inner), "input_layernorm": (width,)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"model.embed_tokens": (32, width), "lm_head": (32, width)}
    tensors = {
        f"{name}.weight": plain.noise(*shape, seed=seed, dtype=torch.bfloat16)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    plain.save_model(folder, tensors, model_type="llama", tie_word_embeddings=False)
    return tensors


@pytest.mark.parametrize(
    ("width", "inner", "size"), [(128, 256, 128), (576, 1536, 64), (96, 32, 32)]
)
def test_int4_has_the_largest_groups_that_divide_the_layers(width, inner, size, tmp_path):
    tensors = save_llama(tmp_path / "base", width, inner)
    report = lorafold.merge(tmp_path / "base", output=tmp_path / "out", quantize="INT4")
    settings = models.read_config(tmp_path / "out")["quantization_config"]
    assert settings["config_groups"]["group_0"]["weights"]["group_size"] == size
    assert settings["ignore"] == ["lm_head"] and not report.warnings
    stored, name = models.read_tensors(tmp_path / "out"), "model.layers.0.mlp.down_proj.weight"
    codes = (stored[f"{name}_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    values = codes * stored[f"{name}_scale"].double().repeat_interleave(size, 1)
    assert relative(values, tensors[name]) < ERRORS["int4"]
    assert stored[f"{name}_shape"].tolist() == [width, inner]
    for key in ("lm_head.weight", "model.embed_tokens.weight"):
        assert torch.equal(stored[key], tensors[key])


def test_a_layer_that_no_group_divides_is_named_and_stays(tmp_path):
    tensors = save_llama(tmp_path / "base", 128, 20)
    report = lorafold.merge(tmp_path / "base", output=tmp_path / "out", quantize="int4")
    name = "model.layers.0.mlp.down_proj"
    assert name in report.warnings[0]
    assert name in models.read_config(tmp_path / "out")["quantization_config"]["ignore"]
    stored = models.read_tensors(tmp_path / "out")
    assert torch.equal(stored[f"{name}.weight"], tensors[f"{name}.weight"])


def test_a_quantised_base_loses_its_old_scales_and_settings(tmp_path):
    save_llama(tmp_path / "base", 128, 256)
    lorafold.merge(tmp_path / "base", output=tmp_path / "fp8", quantize="fp8")
    (tmp_path / "fp8/hf_quant_config.json").write_text("{}")
    report = lorafold.merge(tmp_path / "fp8", output=tmp_path / "again", quantize="int8")
    lorafold.merge(tmp_path / "base", output=tmp_path / "once", quantize="int8")
    assert "quantised already (scaled fp8)" in report.warnings[0]
    again, once = tmp_path / "again", tmp_path / "once"
    assert models.read_config(again) == models.read_config(once)
    assert models.read_tensors(again).keys() == models.read_tensors(once).keys()
    assert not (again / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "--quantize is one of same, fp8, int4, int8, Q8_0"),
        ({"quantize": "int4", "dtype": "float16"}, "--quantize and --dtype each choose"),
        ({"quantize": "same", "like": "x"}, "--quantize and --like each choose"),
        ({"like": "x", "dtype": "float16"}, "--like and --dtype each choose"),
        ({"like": "q8_0"}, "q8_0 is the name of a type.*--quantize Q8_0"),
        ({"quantize": "Q4_K_M"}, "needs a GGUF base.*pass --like"),
        ({"quantize": "int4", "output": "out.safetensors"}, "the output must be a folder"),
        ({"quantize": "same"}, "give a base and then at least one adapter"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_llama(tmp_path / "base", 32, 32)
    with pytest.raises(lorafold.LorafoldError, match=message):
        lorafold.merge("base", **{"output": "out"} | options)


def test_a_gguf_output_from_safetensors_points_to_like(tmp_path):
    save_llama(tmp_path / "base", 32, 32)
    plain.save_peft(tmp_path / "adapter", plain.factors(["model.layers.0.mlp.up_proj"], (32, 32)))
    with pytest.raises(lorafold.LorafoldError, match=r"no GGUF file.*merge --like"):
        lorafold.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out.gguf")


def test_same_says_when_there_is_nothing_to_keep(tmp_path):
    save_llama(tmp_path / "base", 32, 32)
    plain.save_peft(tmp_path / "adapter", plain.factors(["model.layers.0.mlp.up_proj"], (32, 32)))
    report = lorafold.merge(tmp_path / "base", tmp_path / "adapter", quantize="same")
    assert any("--quantize same has no effect" in warning for warning in report.warnings)


@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_shards_archives_and_a_named_base_give_the_same_tensors(kind, tmp_path):
    tensors = save_llama(base := tmp_path / "base", 32, 64)
    pairs = plain.factors(["model.layers.0.mlp.up_proj"], (64, 32))
    adapter = plain.save_peft(tmp_path / "adapter", pairs, base_model_name_or_path=str(base))
    expected = as_bytes(lorafold.merge(adapter, quantize=kind).tensors)
    report = lorafold.merge(base, adapter, tmp_path / "shards", quantize=kind, max_shard_size="4kB")
    index = models.read_config(tmp_path / "shards", "model.safetensors.index.json")["weight_map"]
    assert index.keys() == expected.keys() and len(set(index.values())) > 1
    assert as_bytes(models.read_tensors(tmp_path / "shards")) == expected
    assert list(report.config_changes) == ["quantization_config"]
    (base / "model.safetensors").unlink()
    torch.save(tensors, base / "pytorch_model.bin")
    lorafold.merge(base, adapter, tmp_path / "archive", quantize=kind)
    assert as_bytes(torch.load(tmp_path / "archive/pytorch_model.bin")) == expected
