"""GGUF bases and adapters, against the gguf package and against merging before converting."""

import gguf
import peft
import pytest
import torch

import lorafold
from lorafold.errors import LorafoldError
from tests.support import pipelines, plain, quantised, widths
from tests.support.quantised import Type

TARGETS = ["q_proj", "k_proj", "down_proj"]


def build(kind="llama", **settings):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
    return widths.transformer(kind, num_key_value_heads=2, **sizes | settings)


def adapted(folder, model, targets=TARGETS, **options):
    """The adapter's folder, and the state that PEFT merges it to."""
    options |= {"r": 4, "lora_alpha": 3, "rank_pattern": {"k_proj": 2}, "init_lora_weights": False}
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return folder, wrapped.merge_and_unload().state_dict()


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_merging_and_converting_commute(kind, use_dora, tmp_path):
    base = quantised.save_model(tmp_path / "base.gguf", build(kind), architecture=kind)
    adapter, state = adapted(tmp_path / "a", model := build(kind), use_dora=use_dora)
    lorafold.merge(base, adapter, out := tmp_path / "out.gguf")
    plain.assert_same(quantised.read(out)[0], quantised.in_gguf(state, model.config, kind))
    assert quantised.fields(out) == quantised.fields(base)


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.Q5_1, Type.F16, Type.BF16], ids=str)
def test_a_type_stays_and_other_tensors_keep_their_bytes(kind, tmp_path):
    base = quantised.save_model(tmp_path / "base.gguf", build(), kind)
    adapter, _ = adapted(tmp_path / "a", build())
    lorafold.merge(base, adapter, exact := tmp_path / "exact.gguf", dtype="float32")
    report = lorafold.merge(base, adapter, out := tmp_path / "out.gguf")
    again = quantised.write(tmp_path / "again.gguf", quantised.read(exact)[0], "llama", kind)
    for name, stored in quantised.read(out)[1].items():
        is_touched = name.split(".")[-2] in ("attn_q", "attn_k", "ffn_down")
        assert stored == quantised.read(again if is_touched else base)[1][name]
    assert quantised.fields(exact)["general.file_type"] == 0
    assert report.rounding.kept == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0], ids=str)
def test_a_tiny_update_is_lost_or_kept_on_average(kind, tmp_path):
    base = quantised.write(tmp_path / "b.gguf", {"a.weight": plain.noise(512, 512)}, "flux", kind)
    adapter = plain.save_peft(tmp_path / "a", plain.factors(["a"], (512, 512)))
    strength = {Type.Q8_0: 3e-4, Type.Q4_0: 5e-3}[kind]
    nearest, random = (
        lorafold.merge(base, (adapter, strength), rounding=mode)
        for mode in ("nearest", "stochastic")
    )
    assert nearest.rounding.kept < 0.3
    assert "--rounding stochastic" in nearest.warnings[-1]
    assert random.rounding.kept == pytest.approx(1, abs=0.1)


def test_by_default_a_k_quant_becomes_q8_0(tmp_path):
    blocks = torch.randint(256, (6, 144), dtype=torch.uint8, generator=torch.manual_seed(0))
    blocks[:, :4] = torch.tensor([0.01, 0.02]).half().view(torch.uint8)
    base = quantised.write(
        tmp_path / "b.gguf", {"a.weight": blocks, "b.weight": blocks}, "flux", Type.Q4_K
    )
    pairs = plain.factors(["a"], (6, 256))
    report = lorafold.merge(base, plain.save_peft(tmp_path / "a", pairs), tmp_path / "o.gguf")
    values, stored = quantised.read(report.output)
    assert [kind for kind, _ in stored.values()] == [Type.Q8_0, Type.Q4_K]
    plain.assert_same(values, plain.merged(quantised.read(base)[0], pairs), 0.06)
    assert report.retyped[0].size_change_bytes == 6 * (8 * 34 - 144)
    assert "Q8_0" in report.warnings[0]
    assert "768 B" in report.warnings[0]


def test_split_files_stay_split_or_become_one_and_a_tied_head_comes_apart(tmp_path):
    model = build(tie_word_embeddings=True)
    quantised.save_model(tmp_path / "m.gguf", model, split_max_tensors=8)
    parts, table = sorted(tmp_path.glob("m-*.gguf")), model.lm_head.weight.detach().clone()
    pairs = plain.factors(["lm_head"], table.shape)
    adapter = plain.save_peft(tmp_path / "a", pairs)
    expected = quantised.read(*parts)[0]
    expected["output.weight"] = plain.merged({"lm_head.weight": table}, pairs)["lm_head.weight"]
    lorafold.merge(parts[1], adapter, tmp_path / "out")
    plain.assert_same(
        quantised.read(*(tmp_path / "out" / part.name for part in parts))[0], expected
    )
    assert quantised.fields(tmp_path / "out" / parts[0].name)["split.tensors.count"] == len(
        expected
    )
    lorafold.merge(tmp_path / "out", (adapter, 0), tmp_path / "one.gguf")
    plain.assert_same(quantised.read(tmp_path / "one.gguf")[0], expected)
    assert "split.count" not in quantised.fields(tmp_path / "one.gguf")
    parts[2].unlink()
    with pytest.raises(LorafoldError, match="lacks its other parts"):
        lorafold.inspect(parts[0])


def test_a_diffusion_model_with_reshaped_tensors_takes_any_dialect(tmp_path):
    name = "double_blocks.0.img_attn.qkv.weight"
    base = quantised.write(
        tmp_path / "b.gguf",
        {name: plain.noise(3, 256)},
        "flux",
        Type.Q8_0,
        lambda writer: writer.add_array(f"comfy.gguf.orig_shape.{name}", [48, 16]),
    )
    source, updates = pipelines.adapter(
        pipelines.build("flux"),
        "transformer.",
        chosen=lambda n: n == "transformer_blocks.0.attn.to_k",
    )
    expected = quantised.read(base)[0][name].view(48, 16)
    expected[16:32] += next(iter(updates.values()))
    plain.assert_same(lorafold.merge(base, source, dtype="float32").tensors, {name: expected})
    lorafold.merge(base, source, tmp_path / "o.gguf")
    plain.assert_same(quantised.read(tmp_path / "o.gguf")[0], {name: expected.view(3, 256)}, 0.02)
    with pytest.raises(LorafoldError, match="pass --dtype"):
        lorafold.merge(base, source, tmp_path / "o.safetensors")


def test_an_adapter_in_gguf_has_the_same_update_everywhere(tmp_path):
    build().save_pretrained(folder := tmp_path / "base")
    base = quantised.save_model(tmp_path / "base.gguf", model := build())
    adapter, state = adapted(tmp_path / "a", build(), [*TARGETS, "embed_tokens"], use_rslora=True)
    lorafold.convert(adapter, ours := tmp_path / "a.gguf", to="gguf", base=base)
    factors, alpha = quantised.read(ours)[0], quantised.fields(ours)["adapter.lora.alpha"]
    expected = quantised.in_gguf(state, model.config)
    for name, weight in quantised.read(base)[0].items():
        if f"{name}.lora_a" in factors:
            a, b = factors[f"{name}.lora_a"], factors[f"{name}.lora_b"]
            weight += alpha / b.shape[1] * (a @ b.T if "embd" in name else b @ a)
        torch.testing.assert_close(weight, expected[name])

    lorafold.merge(base, ours, tmp_path / "out.gguf")
    plain.assert_same(quantised.read(tmp_path / "out.gguf")[0], expected)
    lorafold.resize(ours, tmp_path / "padded.gguf", pad=True)
    lorafold.convert(tmp_path / "padded.gguf", tmp_path / "back", to="peft", base=folder)
    for source in (ours, tmp_path / "back"):
        plain.assert_same(lorafold.merge(folder, source).tensors, state)
    with pytest.raises(LorafoldError, match="--base"):
        lorafold.convert(ours, to="peft")


def test_what_cannot_be_right_is_refused(tmp_path):
    adapter, _ = adapted(tmp_path / "a", build())
    unknown = quantised.write(
        tmp_path / "u.gguf", {"blk.0.attn_q.weight": plain.noise(32, 64)}, "grok"
    )
    with pytest.raises(LorafoldError, match="is a grok"):
        lorafold.merge(unknown, adapter)
    base = quantised.save_model(tmp_path / "base.gguf", build())
    with pytest.raises(LorafoldError, match=r"must be \.gguf"):
        lorafold.merge(base, adapter, tmp_path / "o.safetensors")
    data = base.read_bytes()
    for length in (10, 300, len(data) - 100):
        base.write_bytes(data[:length])
        with pytest.raises(LorafoldError, match="damaged"):
            lorafold.merge(base, adapter)


def test_an_adapter_for_another_architecture_is_refused(tmp_path):
    build().save_pretrained(tmp_path / "llama")
    build("qwen2").save_pretrained(tmp_path / "qwen2")
    packed = quantised.save_model(tmp_path / "qwen2.gguf", build("qwen2"), architecture="qwen2")
    adapter, _ = adapted(tmp_path / "a", build())
    lorafold.convert(adapter, tmp_path / "a.gguf", to="gguf", base=tmp_path / "llama")
    for base in (tmp_path / "qwen2", packed):
        with pytest.raises(LorafoldError, match=r"is for a llama, but .* is a qwen2"):
            lorafold.merge(base, tmp_path / "a.gguf")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q4_0, Type.Q4_K], ids=str)
def test_a_damaged_block_is_refused_by_name_and_nothing_else_is_said(kind, tmp_path):
    elements, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    infinities = torch.full((4, 256 // elements * size_bytes // 2), torch.inf).half()
    stored = {"a.weight": infinities.view(torch.uint8)}
    base = quantised.write(tmp_path / "b.gguf", stored, "flux", kind)
    with pytest.raises(LorafoldError, match=r"a\.weight holds NaN or infinite"):
        lorafold.merge(base, plain.save_peft(tmp_path / "a", plain.factors(["a"], (4, 256))))


def test_a_projection_without_rows_fits_no_adapter(tmp_path):
    empty = {"blk.0.attn_k.weight": torch.zeros(0, 32)}
    base = quantised.write(
        tmp_path / "b.gguf", empty, "llama", Type.F32, lambda w: w.add_head_count(2)
    )
    pairs = plain.factors(["model.layers.0.self_attn.k_proj"], (16, 32))
    with pytest.raises(LorafoldError, match="k_proj"):
        lorafold.merge(base, plain.save_peft(tmp_path / "a", pairs))


@pytest.mark.parametrize("kind", [quantised.Type.F16, quantised.Type.Q8_0])
def test_a_layer_with_a_scale_of_its_own_is_copied_but_never_changed(kind, tmp_path):
    weights = {f"blk.0.ffn_{part}.weight": plain.noise(8, 32) for part in ("up", "down")}
    weights["blk.0.ffn_down.scale"] = torch.tensor([0.01])
    base = quantised.write(tmp_path / "base.gguf", weights, "qwen3", kind)
    up, down = (
        plain.save_peft(
            tmp_path / part, plain.factors([f"model.layers.0.mlp.{part}_proj"], (8, 32))
        )
        for part in ("up", "down")
    )
    with pytest.raises(lorafold.LorafoldError, match=r"beside blk\.0\.ffn_down\.scale"):
        lorafold.merge(base, down)
    lorafold.merge(base, up, tmp_path / "out.gguf")
    old, new = quantised.read(base)[1], quantised.read(tmp_path / "out.gguf")[1]
    assert [name for name in old if old[name] != new[name]] == ["blk.0.ffn_up.weight"]


def test_a_gguf_adapter_goes_only_with_its_own_architecture(tmp_path):
    def adapter(architecture):
        def describe(writer):
            writer.add_type("adapter")
            writer.add_string("adapter.type", "lora")

        stem = "blk.0.ffn_up.weight"
        factors = {f"{stem}.lora_a": plain.noise(2, 32), f"{stem}.lora_b": plain.noise(8, 2)}
        return quantised.write(
            tmp_path / f"{architecture}.gguf", factors, architecture, describe=describe
        )

    weights = {"model.layers.0.mlp.up_proj.weight": plain.noise(8, 32)}
    for model_type in ("qwen2", "opt"):
        base = plain.save_model(tmp_path / model_type, weights, model_type=model_type)
        with pytest.raises(
            lorafold.LorafoldError, match=f"is for a qwen3, but .* is a {model_type}"
        ):
            lorafold.merge(base, adapter("qwen3"))
    with pytest.raises(lorafold.LorafoldError, match="different models"):
        lorafold.combine([adapter("qwen3"), adapter("gemma2")], to="peft")
