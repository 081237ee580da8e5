"""`--quantize` gives each tensor of a GGUF base the type that llama-quantize gives it."""

import shutil
import subprocess

import gguf
import pytest
import torch

import lorafold
from tests.support import gguf_files, gguf_models, models, plain, quantised
from tests.support.quantised import Type

TYPES = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
DENSE = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down"
SPARSE = "attn_q attn_k attn_v attn_output ffn_gate_inp ffn_up_exps ffn_down_exps"
# The architecture, its blocks, the tensors in each, the length of their rows, and its experts.
OUTLINES = {
    "llama": ("llama", 11, DENSE, 256, 0),
    "short rows": ("llama", 9, DENSE, 96, 0),
    "70B": ("llama", 80, "attn_v ffn_down", 256, 0),
    "mixtral": ("llama", 9, SPARSE, 256, 8),
    "shared expert": ("qwen2moe", 10, f"{SPARSE} ffn_down_shexp ffn_gate_inp_shexp", 256, 4),
    "falcon": ("falcon", 17, "attn_qkv attn_output ffn_up ffn_down", 256, 0),
    "gpt2": ("gpt2", 8, "attn_qkv attn_output ffn_up ffn_down", 256, 0),
    "unmapped": ("internlm2", 8, f"{DENSE} ssm_conv1d time_mix_w1", 256, 0),
}


def outline(path, name, is_tied=False):
    """A file with a model's header and keys, whose tensors have only a few rows."""
    architecture, blocks, stems, width, experts = OUTLINES[name]
    shapes = {"token_embd.weight": (8, width), "output_norm.weight": (width,)}
    shapes |= {} if is_tied else {"output.weight": (8, width)}
    shapes |= {"position_embd.weight": (8, width)} if name == "gpt2" else {}
    for block in range(blocks):
        for stem in stems.split():
            rows = (experts, 4) if "exps" in stem else (1,) if "inp_shexp" in stem else (24,)
            shapes[f"blk.{block}.{stem}.weight"] = (*rows, width)

    def describe(writer):
        writer.add_block_count(blocks)
        writer.add_context_length(64)
        writer.add_embedding_length(256)
        writer.add_feed_forward_length(256)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_layer_norm_eps(1e-5)
        writer.add_expert_count(experts)
        writer.add_expert_used_count(min(experts, 2))
        writer.add_vocab_size(8)

    tensors = {key: plain.noise(*shape, seed=n) for n, (key, shape) in enumerate(shapes.items())}
    return quantised.write(path, tensors, architecture, Type.F32, describe)


def types_of(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.slow_except("short rows")
@pytest.mark.reference
@pytest.mark.parametrize("name", OUTLINES)
def test_the_mix_is_that_of_llama_quantize(name, tmp_path):
    if not shutil.which("llama-quantize"):
        pytest.skip("llama.cpp is not installed")
    base = outline(tmp_path / "base.gguf", name, is_tied=name in ("llama", "short rows", "gpt2"))
    for kind in TYPES:
        theirs, ours = tmp_path / f"{kind}.gguf", tmp_path / f"our-{kind}.gguf"
        subprocess.run(["llama-quantize", base, theirs, kind, "1"], check=True, capture_output=True)
        lorafold.merge(base, output=ours, quantize=kind)
        assert types_of(ours) == types_of(theirs), kind
        assert quantised.fields(ours) == quantised.fields(theirs)


def test_a_mixed_type_gives_more_bits_to_some_layers_and_falls_back_for_short_rows(tmp_path):
    for name, usual, more in (("llama", "Q4_K", "Q6_K"), ("short rows", "Q5_0", "Q8_0")):
        base, output = outline(tmp_path / f"{name}.gguf", name), tmp_path / f"{name}-4.gguf"
        report = lorafold.merge(base, output=output, quantize="q4_k_m")
        types = types_of(output)
        assert [types[f"blk.{n}.attn_v.weight"] for n in range(4)] == [more, usual, usual, more]
        assert (types["blk.0.attn_q.weight"], types["token_embd.weight"]) == (usual, usual)
        assert (types["output.weight"], types["output_norm.weight"]) == (more, "F32")
        fields = quantised.fields(output)
        assert (fields["general.file_type"], fields["general.quantization_version"]) == (15, 2)
        assert not report.warnings
        assert report.output_quantisation == f"GGUF {usual}, GGUF {more}"


@pytest.mark.parametrize("name", ["gpt_neox", "mixtral"])
def test_the_merge_is_rounded_once(name, tmp_path):
    model = gguf_models.build(name)
    base = gguf_files.save(tmp_path / "base.gguf", model, name)
    model = gguf_models.adapt(model, tmp_path / "adapter")
    exact = gguf_files.tensors_of(model, gguf_files.HEADERS[name][0])
    report = lorafold.merge(base, tmp_path / "adapter", tmp_path / "out.gguf", quantize="Q8_0")
    values, stored = quantised.read(report.output)
    assert stored["blk.1.attn_output.weight"][0] == Type.Q8_0
    for key, expected in exact.items():
        step = expected.abs().max() / 127 * (stored[key][0] == Type.Q8_0)
        torch.testing.assert_close(values[key], expected, rtol=0, atol=0.56 * step + 1e-6)
    assert report.rounding.kept == pytest.approx(1, abs=0.02) and not report.warnings


def test_a_quantised_base_is_rounded_again_only_where_its_type_changes(tmp_path):
    first = tmp_path / "first.gguf"
    lorafold.merge(outline(tmp_path / "base.gguf", "short rows"), output=first, quantize="Q8_0")
    report = lorafold.merge(first, output=tmp_path / "second.gguf", quantize="Q4_0")
    before, after = quantised.read(first)[1], quantised.read(report.output)[1]
    assert after["blk.0.attn_q.weight"][0] == Type.Q4_0
    assert any("quantised already (GGUF Q8_0)" in warning for warning in report.warnings)
    assert after["output.weight"] == before["output.weight"]


def test_rows_that_no_block_divides_become_float16(tmp_path):
    tensors = {"blk.0.attn_q.weight": plain.noise(8, 40), "blk.0.ffn_up.weight": plain.noise(8, 32)}
    base = quantised.write(tmp_path / "base.gguf", tensors, "internlm2")
    report = lorafold.merge(base, output=tmp_path / "out.gguf", quantize="Q5_K_M")
    assert list(types_of(report.output).values()) == ["F16", "Q5_1"]


def test_a_diffusion_model_has_no_mix(tmp_path):
    tensors = {"double_blocks.0.img_attn.proj.weight": plain.noise(8, 32)}
    base = quantised.write(tmp_path / "flux.gguf", tensors, "flux")
    with pytest.raises(lorafold.LorafoldError, match=r"is a flux.*--like"):
        lorafold.merge(base, output=tmp_path / "out.gguf", quantize="Q4_0")


def test_the_report_of_the_default_names_quantize_same(tmp_path):
    config = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    model = quantised.save_model(tmp_path / "f32.gguf", models.build("llama", **config))
    base = lorafold.merge(model, output=tmp_path / "base.gguf", quantize="Q6_K").output
    pairs = plain.factors(["model.layers.0.mlp.up_proj"], (256, 256))
    adapter = plain.save_peft(tmp_path / "adapter", pairs)
    (warning,) = lorafold.merge(base, adapter).warnings
    assert "in Q6_K became Q8_0" in warning and "--quantize same keeps" in warning
    assert not lorafold.merge(base, adapter, quantize="same").warnings
