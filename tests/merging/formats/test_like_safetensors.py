"""`--like` writes a base and its adapters in the format of a quantised safetensors copy."""

import os
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import LorafoldError, OutputError
from lorafold.merging.tasks import MergeTask
from tests.execution.test_resuming import contents, stop_at
from tests.merging.formats.test_transformers_types import relative, save_llama
from tests.quantisation import small_floats
from tests.quantisation.integers import FORMATS, LAYER
from tests.quantisation.test_stacks import mxfp4
from tests.support import gguf_models, models, pipelines, plain

TOKENS = torch.arange(3, 12)


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("form", FORMATS, ids=str)
def test_every_integer_format_takes_new_scales(form, tmp_path):
    """The copy's own values are the base, so that act-order's groups are shuffled in it too."""
    stored = form.tensors()
    copy = plain.save_model(tmp_path / "copy", stored, **form.config)
    tensors = {f"{LAYER}.weight": form.decode(stored)[0].float()}
    base, pairs = plain.save_model(tmp_path / "base", tensors), plain.factors([LAYER], form.shape)
    lorafold.merge(base, plain.save_peft(tmp_path / "adapter", pairs), tmp_path / "out", like=copy)
    result = models.read_tensors(tmp_path / "out")
    values, steps = form.decode(result)
    exact = plain.merged(tensors, pairs)[f"{LAYER}.weight"]
    assert relative(values, exact) < 5 * 2 ** -getattr(form, "bits", 4)
    assert ((values - exact).abs() <= 0.51 * steps).double().mean() > 0.85
    assert {k: (t.dtype, t.shape) for k, t in result.items()} == {
        k: (t.dtype, t.shape) for k, t in stored.items()
    }
    assert models.read_config(tmp_path / "out") == models.read_config(copy)


@pytest.mark.parametrize("name", small_floats.FORMATS)
def test_every_float_format_takes_new_scales(name, tmp_path):
    kind = small_floats.FORMATS[name]
    stored = small_floats.stored(kind, "ab", small_floats.SHAPE)
    copy = small_floats.saved(tmp_path / "copy", kind, stored)
    base = {key: t.float() for key, t in small_floats.exact(kind, stored, strength=0).items()}
    adapter = plain.save_peft(tmp_path / "adapter", small_floats.PAIRS)
    result = lorafold.merge(base, adapter, like=copy).tensors
    assert result.keys() == stored.keys()
    for key, expected in small_floats.exact(kind, stored).items():
        assert relative(kind.decode(small_floats.own(result, key[0]))[0], expected) < 0.17
    with pytest.raises(LorafoldError, match=r"b\.weight differs"):
        lorafold.merge(base | {"b.weight": base["b.weight"].flip(0)}, adapter, like=copy)


def test_gpt_oss_in_16_bits_gets_its_experts_in_mxfp4_again(tmp_path):
    model, tensors = gguf_models.build("gpt_oss"), {}
    model.save_pretrained(copy := tmp_path / "copy")
    for key, tensor in models.read_tensors(copy).items():
        parts = mxfp4(*tensor.shape[:0:-1])[0] if tensor.ndim == 3 else {"": tensor}
        tensors |= {key + ending: part for ending, part in parts.items()}
    models.write_tensors(copy, tensors)
    models.edit_config(copy, quantization_config={"quant_method": "mxfp4"})
    gguf_models.adapt(model, adapter := tmp_path / "adapter")
    lorafold.merge(copy, adapter, base := tmp_path / "base", strength=0, dtype="float32")
    lorafold.merge(base, adapter, tmp_path / "out", like=copy)
    assert models.read_tensors(tmp_path / "out").keys() == tensors.keys()
    found = lorafold.merge(tmp_path / "out", adapter, strength=0, dtype="float32").tensors
    for key, expected in lorafold.merge(base, adapter).tensors.items():
        assert relative(found[key], expected) < (0.17 if expected.ndim == 3 else 1e-6)


def in_mlx(name, folder):
    """Quantises a model with mlx-lm, merges like that, and runs the result and the exact merge."""
    mx, utils = pytest.importorskip("mlx.core"), pytest.importorskip("mlx_lm.utils")
    model = gguf_models.build(name)
    gguf_models.save_as_published(model, folder / "base")
    try:
        network, config = utils.quantize_model(*utils.load_model(folder / "base"), 32, 8)
    except (ValueError, TypeError, KeyError, AttributeError, SystemExit) as error:
        pytest.skip(f"mlx-lm does not load this tiny model: {error}")
    utils.save_model(folder / "copy", network)
    utils.save_config(config, folder / "copy/config.json")
    gguf_models.adapt(model, folder / "adapter")
    lorafold.merge(folder / "base", folder / "adapter", folder / "out", like=folder / "copy")
    lorafold.merge(folder / "base", folder / "adapter", folder / "exact")
    found, expected, before = (
        torch.tensor(utils.load_model(folder / own)[0](mx.array([TOKENS.tolist()])).tolist())
        for own in ("out", "exact", "base")
    )
    assert relative(found, expected) < 0.3 * relative(before, expected)


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "qwen3_next", "gpt2"])
def test_mlx_lm_runs_the_result(name, tmp_path):
    in_mlx(name, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("name", gguf_models.MODELS)
def test_mlx_lm_runs_every_model_or_it_is_refused(name, tmp_path):
    if name in ("glm4_moe_lite", "deepseek_v3", "lfm2_moe"):  # it cuts or renames their layers
        with pytest.raises(LorafoldError, match="under any name that lorafold knows"):
            in_mlx(name, tmp_path)
    else:
        in_mlx(name, tmp_path)


@pytest.mark.slow_except("int8-llama")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [{"load_in_8bit": True}, {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}],
    ids=["int8", "4-bit"],
)
def test_transformers_runs_a_result_like_bitsandbytes(name, settings, tmp_path):
    pytest.importorskip("bitsandbytes")
    model = gguf_models.build(name)
    model.save_pretrained(tmp_path / "base")
    config = transformers.BitsAndBytesConfig(**settings)

    def load(own, **options):
        return type(model).from_pretrained(tmp_path / own, device_map="cpu", **options)

    load("base", quantization_config=config).save_pretrained(tmp_path / "copy")
    tuned = gguf_models.adapt(load("base"), tmp_path / "adapter")
    tuned.save_pretrained(tmp_path / "exact")
    lorafold.merge(
        tmp_path / "base", tmp_path / "adapter", tmp_path / "out", like=tmp_path / "copy"
    )
    found, usual, exact = (
        gguf_models.logits_of(own, TOKENS)
        for own in (load("out"), load("exact", quantization_config=config), tuned)
    )
    assert relative(found, exact) < 1.5 * relative(usual, exact)
    if name == "llama":
        by_default = lorafold.merge(tmp_path / "copy", tmp_path / "adapter", dry_run=True)
        assert any("--quantize same keeps the format" in text for text in by_default.warnings)


@pytest.fixture
def job(tmp_path):
    save_llama(tmp_path / "base", 128, 256)
    lorafold.merge(tmp_path / "base", output=tmp_path / "copy", quantize="int4")
    pairs = plain.factors(["model.layers.0.mlp.up_proj"], (256, 128))
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    return {"base": tmp_path / "base", "adapters": adapter, "like": tmp_path / "copy"}


def test_it_gives_the_bytes_of_quantize_and_the_copys_files(job, tmp_path):
    (tmp_path / "copy/tokenizer.json").write_text("{}")
    lorafold.merge(**job, output=tmp_path / "like")
    lorafold.merge(**job | {"like": None}, output=tmp_path / "direct", quantize="int4")
    like, direct = (tmp_path / name for name in ("like", "direct"))
    torch.testing.assert_close(*map(models.read_tensors, (like, direct)), atol=0, rtol=0)
    with_recipes = dict.fromkeys(["README.md", "model.safetensors"])
    expected = contents(direct) | {"tokenizer.json": b"{}"}
    assert contents(like) | with_recipes == expected | with_recipes
    with pytest.raises(LorafoldError, match="the output must be a folder"):
        lorafold.merge(**job, output=tmp_path / "out.safetensors")
    with pytest.raises(OutputError, match="is, or contains, the input"):
        lorafold.merge(**job, output=tmp_path / "copy", force=True)


@pytest.mark.parametrize("changed", ["copy", "base"])
def test_resuming_gives_the_same_bytes_and_notices_a_changed_model(changed, job, tmp_path):
    job |= {"rounding": "stochastic"}
    lorafold.merge(**job, output=tmp_path / "whole", workers=1)
    for name in ("resumed", "stale"):
        with pytest.raises(KeyboardInterrupt):
            lorafold.merge(**job, output=tmp_path / name, resume=True, progress=stop_at(0.3))
    lorafold.merge(**job, output=tmp_path / "resumed", resume=True)
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")
    os.utime(tmp_path / changed / "model.safetensors")
    with pytest.raises(OutputError, match="changed since"):
        lorafold.merge(**job, output=tmp_path / "stale", resume=True)


def test_tasks_can_be_sent_to_other_processes(job, tmp_path, monkeypatch):
    options = [job, job | {"like": None, "quantize": "fp8"}]
    expected, run = [lorafold.merge(**own).tensors for own in options], MergeTask.run
    monkeypatch.setattr(MergeTask, "run", lambda t, sink: run(pickle.loads(pickle.dumps(t)), sink))
    for own, tensors in zip(options, expected, strict=True):
        for key, tensor in lorafold.merge(**own).tensors.items():
            assert torch.equal(tensor.float(), tensors[key].float())


def copy_of(folder, change):
    tensors = models.read_tensors(folder / "base")
    change(tensors)
    plain.save_model(folder / "other", tensors, **models.read_config(folder / "base"))
    lorafold.merge(folder / "other", output=folder / "copy", quantize="int4", force=True)


def rescale(tensors):
    """Does what AWQ does to the inputs of the MLP and of its last layer."""
    inputs, hidden = (plain.noise(n, seed=9).mul(0.5).exp().bfloat16() for n in (128, 256))
    block = {k.split(".")[-2]: t for k, t in tensors.items()}
    block["input_layernorm"].div_(inputs)
    block["up_proj"].mul_(inputs).div_(hidden[:, None])
    block["down_proj"].mul_(hidden)


def test_a_rescaled_copy_gives_only_its_format_with_a_warning(job, tmp_path):
    expected = lorafold.merge(**job).tensors
    copy_of(tmp_path, rescale)
    report = lorafold.merge(**job)
    assert "were rescaled before rounding" in report.warnings[0]
    plain.assert_same(report.tensors, expected, tolerance=0)
    stored = models.read_tensors(tmp_path / "copy")
    stored["model.layers.0.mlp.up_proj.input_scale"] = torch.ones(1)
    models.write_tensors(tmp_path / "copy", stored)
    with pytest.raises(LorafoldError, match="input_scale is right only for those"):
        lorafold.merge(**job)


@pytest.mark.parametrize("is_rescaled", [False, True])
@pytest.mark.parametrize(
    ("key", "share"),
    [("model.embed_tokens.weight", 0.01), ("model.layers.0.mlp.up_proj.weight", 1)],
)
def test_a_tuned_sibling_is_refused(key, share, is_rescaled, job, tmp_path):
    def tune(tensors):
        tensors[key] += share * plain.noise(*tensors[key].shape, seed=77)
        if is_rescaled:
            rescale(tensors)

    copy_of(tmp_path, tune)
    with pytest.raises(LorafoldError, match=f"is not a copy of .*{key} differs"):
        lorafold.merge(**job)


def test_a_copy_with_only_another_norm_is_refused(job, tmp_path):
    copy_of(tmp_path, lambda tensors: tensors["model.layers.0.input_layernorm.weight"].mul_(1.02))
    with pytest.raises(LorafoldError, match=r"input_layernorm\.weight differs"):
        lorafold.merge(**job)


def test_an_untied_head_is_added_in_floats(tmp_path):
    model = models.build("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    lorafold.merge(tmp_path / "base", output=tmp_path / "copy", quantize="int8")
    pairs = plain.factors(["lm_head"], (models.VOCAB, models.HIDDEN))
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    expected = plain.merged({"lm_head.weight": model.lm_head.weight.detach()}, pairs)
    for name, options in {"a": {"like": tmp_path / "copy"}, "b": {"quantize": "int8"}}.items():
        lorafold.merge(tmp_path / "base", adapter, tmp_path / name, **options)
        head = models.read_tensors(tmp_path / name)["lm_head.weight"]
        assert relative(head, expected["lm_head.weight"]) < 1e-6
        assert models.read_config(tmp_path / name)["tie_word_embeddings"] is False


def flux_as_a_single_file(state):
    """The makers' layout, with fused projections and the last layer's halves swapped."""
    names = {
        "x_embedder": "img_in",
        "context_embedder": "txt_in",
        "proj_out": "final_layer.linear",
    }
    for ours, theirs in (("timestep", "time"), ("text", "vector")):
        for number, layer in ((1, "in_layer"), (2, "out_layer")):
            names[f"time_text_embed.{ours}_embedder.linear_{number}"] = f"{theirs}_in.{layer}"
    groups = {new: [old] for old, new in names.items()}
    old, new = "transformer_blocks.0.", "double_blocks.0."
    for side, qkv, out, suffix, norm in (
        ("img", "attn.to_{}", "to_out.0", "", "norm_"),
        ("txt", "attn.add_{}_proj", "to_add_out", "_context", "norm_added_"),
    ):
        groups |= {
            f"{new}{side}_attn.qkv": [old + qkv.format(part) for part in "qkv"],
            f"{new}{side}_attn.proj": [f"{old}attn.{out}"],
            f"{new}{side}_mod.lin": [f"{old}norm1{suffix}.linear"],
            f"{new}{side}_mlp.0": [f"{old}ff{suffix}.net.0.proj"],
            f"{new}{side}_mlp.2": [f"{old}ff{suffix}.net.2"],
            f"{new}{side}_attn.norm.query_norm": [f"{old}attn.{norm}q"],
            f"{new}{side}_attn.norm.key_norm": [f"{old}attn.{norm}k"],
        }
    for old, new in ((f"single_transformer_blocks.{n}.", f"single_blocks.{n}.") for n in (0, 1)):
        groups |= {
            f"{new}linear1": [*(f"{old}attn.to_{part}" for part in "qkv"), f"{old}proj_mlp"],
            f"{new}linear2": [f"{old}proj_out"],
            f"{new}modulation.lin": [f"{old}norm.linear"],
            f"{new}norm.query_norm": [f"{old}attn.norm_q"],
            f"{new}norm.key_norm": [f"{old}attn.norm_k"],
        }
    tensors = {}
    for ending in ("weight", "bias"):
        halves = state[f"norm_out.linear.{ending}"].chunk(2)
        tensors[f"final_layer.adaLN_modulation.1.{ending}"] = torch.cat(halves[::-1])
        for new, parts in groups.items():
            if f"{parts[0]}.{ending}" in state:
                key = f"{new}.{'scale' if new.endswith('_norm') else ending}"
                tensors[key] = torch.cat([state[f"{part}.{ending}"] for part in parts])
    return tensors


def test_a_diffusers_base_takes_the_layout_of_a_single_file_for_comfyui(tmp_path):
    model = pipelines.build("flux")
    model.save_pretrained(tmp_path / "base")
    adapter, updates = pipelines.adapter(model, "transformer.")
    copy, exact = tmp_path / "copy.safetensors", tmp_path / "exact.safetensors"
    lorafold.merge(flux_as_a_single_file(model.state_dict()), output=copy, quantize="fp8")
    save_file(flux_as_a_single_file(pipelines.plus(model.state_dict(), updates)), exact)
    report = lorafold.merge(tmp_path / "base", adapter, like=copy)
    assert report.tensors.keys() == load_file(copy).keys() and not report.warnings
    for key, expected in load_file(exact).items():
        scale = report.tensors.get(key.removesuffix(".weight") + ".scale_weight")
        limit = 1e-6 if scale is None else 0.04
        assert relative(report.tensors[key].float() * (scale or 1), expected) < limit
