"""A GGUF language model behaves as transformers' model does, in every command."""

import peft
import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from tests.support import gguf_files, gguf_models, plain, quantised

QUERY = "layers.0.self_attn.q_proj"


def saved(folder, name, kind=quantised.Type.F32):
    model = gguf_models.build(name)
    return model, gguf_files.save(folder / "base.gguf", model, name, kind)


@pytest.mark.parametrize(
    "name", ["qwen3_5_moe_text", "qwen3_next", "deepseek_v3", "gpt_oss", "gpt2"]
)
def test_its_weights_read_as_transformers_parameters(name, tmp_path):
    model, base = saved(tmp_path, name)
    weights = open_model(base, HubAccess()).weights
    plain.assert_same({key: weight.load() for key, weight in weights.items()}, model.state_dict())
    for weight in weights.values():
        middle = range(weight.count // 3, weight.count - 1)
        found = torch.cat([chunk.clone() for chunk in weight.chunks(middle, 999)])
        assert found.equal(weight.load().flatten()[middle.start : -1])


@pytest.mark.parametrize(
    ("name", "targets", "whole"),
    [
        ("qwen3_5_moe_text", ["in_proj_qkv", "out_proj"], ["input_layernorm", "conv1d"]),
        ("deepseek_v3", ["kv_b_proj"], ["gate"]),
        ("gemma2", ["q_proj"], ["post_feedforward_layernorm"]),
    ],
)
def test_dora_and_whole_modules_follow_the_orders_and_values(name, targets, whole, tmp_path):
    model, base = saved(tmp_path, name)
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=targets, modules_to_save=whole, use_dora=True
    )
    wrapped = peft.get_peft_model(model, config)
    for parameter in filter(lambda p: p.requires_grad, wrapped.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)
    wrapped.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf")
    expected = gguf_files.tensors_of(wrapped.merge_and_unload(), gguf_files.HEADERS[name][0])
    plain.assert_same(quantised.read(out)[0], expected)
    assert lorafold.verify(out, base, adapter).faithful


def test_one_expert_changes_only_its_own_blocks_of_a_quantised_stack(tmp_path):
    _, base = saved(tmp_path, "mixtral", quantised.Type.Q8_0)
    pairs = plain.factors(["model.layers.1.block_sparse_moe.experts.2.w3"], (96, 64))
    adapter, key = plain.save_peft(tmp_path / "a", pairs), "blk.1.ffn_up_exps.weight"
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf")
    (old, old_bytes), (new, new_bytes) = quantised.read(base), quantised.read(out)
    assert [name for name in old if old_bytes[name] != new_bytes[name]] == [key]
    assert lorafold.inspect(out).quantisation == "GGUF Q8_0"
    assert new[key][:2].equal(old[key][:2])
    (name,) = before = {"model.layers.1.block_sparse_moe.experts.2.w3.weight": old[key][2]}
    plain.assert_same({name: new[key][2]}, plain.merged(before, pairs), 0.05)

    lorafold.convert(adapter, converted := tmp_path / "a.gguf", to="gguf", base=base)
    lorafold.resize(
        converted, resized := tmp_path / "resized.gguf", pad=True, dtype="float32", base=base
    )
    assert set(quantised.read(resized)[0]) == {f"{key}.lora_a", f"{key}.lora_b"}
    lorafold.convert(resized, tmp_path / "back", to="peft", base=base)
    for source in (resized, tmp_path / "back"):
        found, expected = (lorafold.merge(base, a, dtype="float32") for a in (source, adapter))
        plain.assert_same(found.tensors, expected.tensors)
    with pytest.raises(LorafoldError, match="--base"):
        lorafold.convert(converted, to="peft")


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_a_towers_modules_are_named_until_the_user_skips_them(prefix, tmp_path):
    _, base = saved(tmp_path, "gemma2")
    pairs = plain.factors([f"{prefix}.{QUERY}", f"vision_tower.encoder.{QUERY}"], (64, 64))
    adapter = plain.save_peft(tmp_path / "a", pairs)
    with pytest.raises(LorafoldError, match="vision_tower"):
        lorafold.merge(base, adapter)
    with pytest.raises(LorafoldError, match="vision_tower"):
        lorafold.convert(adapter, to="gguf", base=base)
    report = lorafold.convert(adapter, to="gguf", base=base, skip="vision_tower")
    assert set(report.tensors) == {"blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"}


def test_an_adapter_that_llama_cpp_would_ignore_is_not_written(tmp_path):
    _, base = saved(tmp_path, "deepseek_v3")
    pairs = plain.factors(["model.layers.0.self_attn.q_a_proj"], (24, 64))
    with pytest.raises(LorafoldError, match=r"q_a_proj.*applies no adapter; merge"):
        lorafold.convert(plain.save_peft(tmp_path / "a", pairs), to="gguf", base=base)


def test_the_converters_adapter_of_kv_b_proj_is_read_with_its_shared_factor(tmp_path):
    _, base = saved(tmp_path, "deepseek_v3")
    down, keys, values = plain.noise(1, 2, 32), plain.noise(4, 16, 2), plain.noise(4, 12, 2)
    factors = {"k_b.weight.lora_a": keys.mT, "k_b.weight.lora_b": down.mT}
    factors |= {"v_b.weight.lora_a": down, "v_b.weight.lora_b": values}

    def describe(writer):
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")

    tensors = {f"blk.0.attn_{key}": factor.contiguous() for key, factor in factors.items()}
    adapter = quantised.write(tmp_path / "a.gguf", tensors, "deepseek2", describe=describe)
    expected = quantised.read(base)[0]
    expected["blk.0.attn_k_b.weight"] += (keys @ down).mT
    expected["blk.0.attn_v_b.weight"] += values @ down
    plain.assert_same(lorafold.merge(base, adapter).tensors, expected)


def test_a_parameter_of_which_the_file_lacks_a_part_fits_nothing(tmp_path):
    half = {"blk.0.ffn_gate_exps.weight": plain.noise(2, 8, 32)}
    base = quantised.write(tmp_path / "base.gguf", half, "qwen3moe")
    pairs = plain.factors(["model.layers.0.mlp.experts.0.up_proj"], (8, 32))
    with pytest.raises(LorafoldError, match=r"nothing in .* fits"):
        lorafold.merge(base, plain.save_peft(tmp_path / "a", pairs))


def test_a_file_in_a_rotated_basis_is_refused(tmp_path):
    base = quantised.write(
        tmp_path / "base.gguf",
        {"blk.0.attn_q.weight": plain.noise(8, 32)},
        "qwen3",
        describe=lambda writer: writer.add_uint32("prism.hadamard.version", 1),
    )
    adapter = plain.save_peft(tmp_path / "a", plain.factors([f"model.{QUERY}"], (8, 32)))
    with pytest.raises(LorafoldError, match=r"whether llama\.cpp rearranged"):
        lorafold.merge(base, adapter)
