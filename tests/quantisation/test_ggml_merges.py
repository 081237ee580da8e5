"""Merges that keep GGUF's block types, read back by the gguf package and run by llama.cpp."""

import gguf
import pytest
import torch

import lorafold
from tests.support import gguf_models, plain, quantised, widths
from tests.support.ggml_blocks import ERRORS, K_QUANTS, TYPES, by_lorafold, decoded, random_blocks
from tests.support.gguf_converter import add_vocabulary
from tests.support.quantised import Type

DOWN, EXPERTS = "blk.0.ffn_down", "blk.0.ffn_down_exps"


def adapter_for(folder, modules, shape, size=1.0):
    """An adapter whose updates have about that deviation, and those updates."""
    pairs = {
        name: (up * size / plain.ALPHA * plain.RANK**0.5, down)
        for name, (up, down) in plain.factors(modules, shape).items()
    }
    zeros = {f"{name}.weight": torch.zeros(shape) for name in modules}
    return plain.save_peft(folder, pairs), [t.float() for t in plain.merged(zeros, pairs).values()]


@pytest.mark.parametrize("kind", TYPES)
def test_a_weight_stays_in_its_type_and_a_k_quant_only_if_asked(kind, tmp_path):
    blocks = by_lorafold(plain.noise(24, 512), kind, tmp_path)
    tensors = {"a.weight": blocks, "b.weight": blocks}
    base = quantised.write(tmp_path / "base.gguf", tensors, "flux", Type[kind])
    adapter, (update,) = adapter_for(tmp_path / "a", ["a"], (24, 512))
    target = decoded(blocks, kind) + update
    report = lorafold.merge(base, adapter, same := tmp_path / "same.gguf", quantize="same")
    values, stored = quantised.read(same)
    assert (values["a.weight"] - target).norm() < 1.15 * ERRORS[kind] * target.norm()
    assert stored["a.weight"][0] == Type[kind]
    assert stored["b.weight"] == quantised.read(base)[1]["b.weight"]
    assert not report.retyped
    lorafold.merge(base, adapter, default := tmp_path / "default.gguf")
    exact = lorafold.merge(base, adapter, dtype="float32").tensors["a.weight"]
    torch.testing.assert_close(exact, target)
    widened = Type.Q8_0, gguf.quantize(exact.numpy(), Type.Q8_0).tobytes()
    expected = widened if kind in K_QUANTS else stored["a.weight"]
    assert quantised.read(default)[1]["a.weight"] == expected


@pytest.mark.parametrize("kind", [*TYPES, "TQ1_0", "TQ2_0"])
def test_an_untrained_adapter_gives_the_same_file(kind, tmp_path):
    tensors = {"a.weight": random_blocks(kind, 16)}
    base = quantised.write(tmp_path / "base.gguf", tensors, "flux", Type[kind])
    adapter, _ = adapter_for(tmp_path / "a", ["a"], (16, 256), size=0)
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf", quantize="same")
    assert quantised.contents(out) == quantised.contents(base)


def test_a_type_with_no_quantiser_becomes_q8_0_even_if_asked_to_stay(tmp_path):
    tensors = {"a.weight": random_blocks("IQ3_S", 8)}
    base = quantised.write(tmp_path / "base.gguf", tensors, "flux", Type.IQ3_S)
    adapter, (update,) = adapter_for(tmp_path / "a", ["a"], (8, 256))
    report = lorafold.merge(base, adapter, tmp_path / "out.gguf", quantize="same")
    target = decoded(tensors["a.weight"], "IQ3_S") + update
    assert [(own.before, own.after) for own in report.retyped] == [("IQ3_S", "Q8_0")]
    assert (quantised.read(report.output)[0]["a.weight"] - target).norm() < 0.01 * target.norm()


def with_gains(path, stem, blocks, gains, architecture="qwen3"):
    tensors = {f"{stem}.weight": blocks, f"{stem}.scale": torch.tensor(gains)}
    tensors[f"{stem}.input_scale"] = torch.ones(len(gains))
    return quantised.write(path, tensors, architecture, Type.NVFP4)


def as_llama_cpp_reads(path, stem):
    values = quantised.read(path)[0]
    weight = values[f"{stem}.weight"]
    return weight * values.get(f"{stem}.scale", torch.ones(1)).view(-1, *[1] * (weight.ndim - 1))


@pytest.mark.one_case_in(8)
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize(("gain", "size"), [(1e-3, 0), (1e-3, 0.2), (1e-3, 30), (0.0, 1)])
def test_nvfp4_follows_its_scale_which_grows_if_it_must(gain, size, rounding, tmp_path):
    shape = 1100, 512  # more than one tile, of which the last has the largest update
    blocks = by_lorafold(plain.noise(11, 512) * 400, "NVFP4", tmp_path).repeat(100, 1)
    base = with_gains(tmp_path / "base.gguf", DOWN, blocks, [gain])
    up, down = plain.noise(shape[0], 1) * size / 100, plain.noise(1, shape[1])
    up[-50:] *= 100
    adapter = plain.save_peft(
        tmp_path / "a", {"model.layers.0.mlp.down_proj": (up, down)}, lora_alpha=1
    )
    target = as_llama_cpp_reads(base, DOWN) + up @ down
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf", rounding=rounding)
    misses = as_llama_cpp_reads(out, DOWN) - target
    for rows in (slice(-50), slice(-50, None)):
        assert misses[rows].norm() < (0.1 if rounding == "nearest" else 0.2) * target[rows].norm()
    values = quantised.read(out)[0]
    if rounding == "nearest":  # which may clip a value by half a step
        assert (values[f"{DOWN}.scale"] > gain).item() == (size >= 1)
    assert (quantised.contents(out) == quantised.contents(base)) == (size == 0)
    assert f"{DOWN}.input_scale" in values
    lorafold.merge(base, adapter, wide := tmp_path / "wide.gguf", dtype="float32")
    plain.assert_same(quantised.read(wide)[0], {f"{DOWN}.weight": target}, 1e-4)


@pytest.mark.parametrize("size", [0.3, 50])
def test_each_expert_of_an_nvfp4_stack_has_its_own_scale(size, tmp_path):
    blocks = by_lorafold(plain.noise(3 * 8, 64) * 300, "NVFP4", tmp_path).view(3, 8, -1)
    base = with_gains(tmp_path / "base.gguf", EXPERTS, blocks, [1e-3, 2e-3, 5e-3], "qwen3moe")
    modules = [f"model.layers.0.mlp.experts.{n}.down_proj" for n in (1, 2)]
    adapter, updates = adapter_for(tmp_path / "a", modules, (8, 64), size)
    target = as_llama_cpp_reads(base, EXPERTS) + torch.stack([torch.zeros(8, 64), *updates])
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf")
    misses = (as_llama_cpp_reads(out, EXPERTS) - target).norm(dim=(1, 2))
    assert (misses < 0.11 * target.norm(dim=(1, 2))).all()
    assert misses[0] == 0


@pytest.mark.parametrize(("architecture", "count"), [("qwen3moe", 2), ("gemma4", 3)])
def test_a_scale_that_fits_no_axis_or_holds_a_parameter_too_is_refused(
    architecture, count, tmp_path
):
    blocks = random_blocks("NVFP4", 6).view(3, 8, -1)
    base = with_gains(tmp_path / "base.gguf", EXPERTS, blocks, [0.5] * count, architecture)
    module = f"model.layers.0.{'mlp.' * (count == 2)}experts.1.down_proj"
    adapter, _ = adapter_for(tmp_path / "a", [module], (8, 64))
    with pytest.raises(lorafold.LorafoldError, match=rf"beside {EXPERTS}\.scale"):
        lorafold.merge(base, adapter, tmp_path / "out.gguf")


@pytest.mark.slow_except("Q8_0", "Q4_K")
@pytest.mark.reference
@pytest.mark.parametrize("kind", TYPES)
def test_llama_cpp_runs_a_merged_model_much_as_it_runs_the_exact_merge(kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    model = widths.transformer("llama", vocab_size=gguf_models.VOCABULARY, **sizes | heads)
    config, state = model.config, model.state_dict()
    tensors = quantised.in_gguf(state, config)
    for key, values in list(tensors.items()):
        if values.ndim == 2:
            gain = 1e-3 if kind == "NVFP4" and key.startswith("blk") else 1
            tensors[key] = by_lorafold(values / gain, kind, tmp_path)
            tensors |= {key.replace("weight", "scale"): torch.tensor([gain])} if gain < 1 else {}

    def describe(writer):
        add_vocabulary(writer, config.vocab_size)
        writer.add_block_count(1)
        writer.add_context_length(256)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(512)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    base = quantised.write(tmp_path / "base.gguf", tensors, "llama", Type[kind], describe)
    name = "model.layers.0.self_attn.o_proj"
    adapter, _ = adapter_for(tmp_path / "a", [name], (256, 256), 2 * state[f"{name}.weight"].std())
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf", quantize="same")
    lorafold.merge(base, adapter, wide := tmp_path / "wide.gguf", dtype="float32")
    (_, before), (_, after), (_, exact) = map(gguf_models.run, (base, out, wide))
    assert gguf_models.distance(after, exact) < (0.03 + 2 * ERRORS[kind]) * gguf_models.distance(
        before, exact
    )


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("kind", ["Q3_K", "IQ4_XS", "MXFP4", "NVFP4"])
def test_a_template_gives_its_type_and_the_merge_gets_new_scales(kind, rounding, tmp_path):
    values, gain = plain.noise(16, 256) / 50, 1e-4 if kind == "NVFP4" else 1
    base = quantised.write(tmp_path / "base.gguf", {f"{DOWN}.weight": values}, "qwen3")
    tensors = {f"{DOWN}.weight": by_lorafold(values / gain, kind, tmp_path)}
    tensors |= {f"{DOWN}.scale": torch.tensor([gain])} if gain < 1 else {}
    like = quantised.write(tmp_path / "like.gguf", tensors, "qwen3", Type[kind])
    adapter, (update,) = adapter_for(tmp_path / "a", ["model.layers.0.mlp.down_proj"], (16, 256))
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf", like=like, rounding=rounding)
    assert quantised.read(out)[1][f"{DOWN}.weight"][0] == Type[kind]
    limit = ERRORS[kind] * (1.15 if rounding == "nearest" else 2) * update.norm()
    assert (as_llama_cpp_reads(out, DOWN) - values - update).norm() < limit
