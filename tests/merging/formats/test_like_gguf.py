"""`--like` writes a transformers base and its adapters as the GGUF file that it is given."""

import json

import gguf
import pytest
import torch
from safetensors.torch import save_file

import lorafold
from tests.architectures.core.test_gguf_mappings import FUSED, convert  # noqa: F401
from tests.support import gguf_files, gguf_models, models, plain, quantised
from tests.support.quantised import Type


@pytest.fixture
def llama(tmp_path):
    """Saves a tied model with a Q8_0 copy and an adapter, and returns the model with it merged."""
    model = models.build("llama", hidden_size=32, intermediate_size=64, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "base")
    save_copy(tmp_path / "like.gguf", model)
    wrapped = models.attach(model, models.lora(["q_proj", "k_proj", "down_proj"]))
    wrapped.save_pretrained(tmp_path / "adapter")
    return wrapped.merge_and_unload()


def save_copy(path, model, kind=Type.Q8_0, change=None, **options):
    tensors = quantised.in_gguf(model.state_dict(), model.config)
    tensors.pop("output.weight", None)
    tensors["rope_freqs.weight"] = torch.arange(8.0)

    def describe(writer):
        writer.add_head_count(2)
        writer.add_head_count_kv(1)
        writer.add_name("the copy")
        writer.add_string("quantize.imatrix.file", "imatrix.dat")
        writer.add_token_list([f"w{number}" for number in range(models.VOCAB)])

    tensors = {key: tensor.detach().clone() for key, tensor in tensors.items()}
    if change:
        change(tensors)
    return quantised.write(path, tensors, "llama", kind, describe, **options)


def merge(folder, like="like.gguf", adapter="adapter", output="out.gguf", **options):
    adapters = [folder / adapter] if adapter else []
    return lorafold.merge(folder / "base", adapters, folder / output, like=folder / like, **options)


def original(folder):
    return models.load(folder / "base", "CausalLM")


def assert_close(path, expected):
    values = quantised.read(path)[0]
    assert values.keys() == expected.keys()
    for key, tensor in expected.items():
        limit = 0.005 * tensor.abs().max().item()
        torch.testing.assert_close(values[key], tensor, rtol=0, atol=limit)


def test_the_result_has_the_copys_header_and_types_and_the_merged_weights(llama, tmp_path):
    report = merge(tmp_path)
    expected = save_copy(tmp_path / "expected.gguf", llama, Type.F32)
    assert_close(report.output, quantised.read(expected)[0])
    ours, theirs = (quantised.read(tmp_path / name)[1] for name in ("out.gguf", "like.gguf"))
    assert {k: t for k, (t, _) in ours.items()} == {k: t for k, (t, _) in theirs.items()}
    fields = quantised.fields(tmp_path / "like.gguf")
    del fields["quantize.imatrix.file"]
    assert quantised.fields(report.output) == fields
    assert not (report.warnings or report.replaced or report.added)


@pytest.mark.slow_except("mixtral")
@pytest.mark.parametrize("name", ["mixtral", "qwen3_5_moe_text", "deepseek_v3", "gpt_oss"])
def test_rows_stacks_and_values_are_as_the_converter_makes_them(name, tmp_path):
    model = gguf_models.build(name)
    model.save_pretrained(tmp_path / "base")
    gguf_files.save(tmp_path / "like.gguf", model, name)
    model = gguf_models.adapt(model, tmp_path / "adapter")
    expected = gguf_files.tensors_of(model, gguf_files.HEADERS[name][0])
    plain.assert_same(quantised.read(merge(tmp_path).output)[0], expected)


@pytest.mark.sweep
@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in gguf_models.MODELS), *FUSED], ids=str
)
def test_it_commutes_with_llama_cpps_converter(name, options, convert, tmp_path):  # noqa: F811
    model = gguf_models.build(name)
    copy = convert(model, tmp_path / "base", **options)
    expected = convert(gguf_models.adapt(model, tmp_path / "adapter"), tmp_path / "new", **options)
    report = merge(tmp_path, copy)
    plain.assert_same(quantised.read(report.output)[0], quantised.read(expected)[0])


def test_dora_and_a_saved_projection_follow_the_order_of_the_rows(llama, tmp_path):
    config = models.lora(["q_proj"], use_dora=True, modules_to_save=["k_proj", "norm"])
    wrapped = models.attach(original(tmp_path), config)
    wrapped.save_pretrained(tmp_path / "dora")
    expected = save_copy(tmp_path / "expected.gguf", wrapped.merge_and_unload(), Type.F32)
    assert_close(merge(tmp_path, adapter="dora").output, quantised.read(expected)[0])


def test_a_split_copy_and_a_gguf_base_serve_too(llama, tmp_path):
    save_copy(tmp_path / "part.gguf", original(tmp_path), split_max_tensors=9)
    expected = quantised.read(merge(tmp_path).output)[1]
    merge(tmp_path, "part-00002-of-00003.gguf", output="parts")
    assert quantised.read(*sorted((tmp_path / "parts").glob("*.gguf")))[1] == expected
    base = save_copy(tmp_path / "f32.gguf", original(tmp_path), Type.F32)
    output = tmp_path / "from-gguf.gguf"
    lorafold.merge(base, tmp_path / "adapter", output, like=tmp_path / "like.gguf")
    assert quantised.read(output)[1] == expected


@pytest.mark.parametrize("rows", [models.VOCAB - 3, models.VOCAB + 8])
def test_the_token_table_is_cut_or_padded_as_the_copys_is(rows, llama, tmp_path):
    def resize(tensors):
        table = tensors["token_embd.weight"]
        tensors["token_embd.weight"] = torch.cat([table, torch.zeros(8, 32)])[:rows]

    save_copy(tmp_path / "resized.gguf", original(tmp_path), change=resize)
    expected = save_copy(tmp_path / "expected.gguf", llama, Type.F32, resize)
    assert_close(merge(tmp_path, "resized.gguf").output, quantised.read(expected)[0])


def test_an_adapter_that_unties_the_head_gives_the_file_one(llama, tmp_path):
    pairs = plain.factors(["lm_head"], (models.VOCAB, 32))
    plain.save_peft(tmp_path / "head", pairs)
    table = llama.lm_head.weight.detach()
    head = plain.merged({"lm_head.weight": table}, pairs)["lm_head.weight"].float()
    expected = quantised.read(save_copy(tmp_path / "f32.gguf", original(tmp_path), Type.F32))[0]
    assert_close(merge(tmp_path, adapter="head").output, expected | {"output.weight": head})


def test_a_tied_base_fills_the_head_of_a_copy_that_has_one(llama, tmp_path):
    def add_head(tensors):
        tensors["output.weight"] = tensors["token_embd.weight"]

    save_copy(tmp_path / "headed.gguf", original(tmp_path), change=add_head)
    expected = save_copy(tmp_path / "expected.gguf", llama, Type.F32, add_head)
    assert_close(merge(tmp_path, "headed.gguf").output, quantised.read(expected)[0])


def test_the_adapters_chat_template_and_end_token_reach_the_header(llama, tmp_path):
    settings = {"chat_template": "{{ tuned }}", "eos_token": "w7"}
    settings["added_tokens_decoder"] = {"7": {"content": "w7"}}
    (tmp_path / "adapter/tokenizer_config.json").write_text(json.dumps(settings))
    fields = quantised.fields(merge(tmp_path).output)
    assert fields["tokenizer.chat_template"] == "{{ tuned }}"
    assert fields["tokenizer.ggml.eos_token_id"] == 7


def test_a_tower_is_left_out_unless_the_adapter_changes_it(llama, tmp_path):
    tower = {"vision_tower.layers.0.fc.weight": plain.noise(6, 32)}
    models.write_tensors(tmp_path / "base", models.read_tensors(tmp_path / "base") | tower)
    assert "no place for 1 tensor of the base (vision_tower" in merge(tmp_path).warnings[0]
    plain.save_peft(tmp_path / "sight", plain.factors(["vision_tower.layers.0.fc"], (6, 32)))
    with pytest.raises(lorafold.LorafoldError, match=r"changes vision_tower.*--skip"):
        merge(tmp_path, adapter="sight", force=True)


def nudge(key, share):
    return lambda tensors: tensors[key].add_(share * plain.noise(*tensors[key].shape))


def drop_block(tensors):
    for key in [key for key in tensors if key.startswith("blk.1.")]:
        del tensors[key]


def add_block(tensors):
    tensors |= {k.replace("blk.1.", "blk.2."): t for k, t in tensors.items() if "blk.1." in k}


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (nudge("blk.1.ffn_norm.weight", 1e-3), "blk.1.ffn_norm.weight differs"),
        (nudge("blk.1.attn_k.weight", 0.01), "blk.1.attn_k.weight differs"),
        (drop_block, "nothing for the base's model.layers.1"),
        (add_block, "the base has nothing for its model.layers.2"),
        (lambda t: t.update({"blk.0.ffn_up.weight": torch.ones(4, 32)}), "4x32, which does not"),
        (lambda t: t.update({"output.weight": plain.noise(40, 32)}), "output.weight differs"),
    ],
)
def test_another_model_is_refused(change, message, llama, tmp_path):
    save_copy(tmp_path / "other.gguf", original(tmp_path), change=change)
    for dry_run in (False, True):
        with pytest.raises(lorafold.LorafoldError, match=f"is not a copy of .*{message}"):
            merge(tmp_path, "other.gguf", dry_run=dry_run)
    assert not (tmp_path / "out.gguf").exists()


def test_a_change_below_one_step_is_refused_in_one_tensor_and_named_in_all(llama, tmp_path):
    def everywhere(tensors):
        for seed, tensor in enumerate(t for t in tensors.values() if t.ndim > 1):
            tensor += 0.015 * plain.noise(*tensor.shape, seed=seed)

    save_copy(tmp_path / "all.gguf", original(tmp_path), Type.Q4_0, everywhere)
    assert "calibrated or lightly tuned" in merge(tmp_path, "all.gguf").warnings[0]
    save_copy(
        tmp_path / "one.gguf", original(tmp_path), Type.Q4_0, nudge("blk.0.attn_v.weight", 0.02)
    )
    with pytest.raises(lorafold.LorafoldError, match=r"attn_v\.weight differs"):
        merge(tmp_path, "one.gguf", force=True)


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("kind", [Type.Q4_0, Type.Q5_1, Type.F16, Type.BF16])
def test_a_copy_that_went_through_16_bits_is_the_base(kind, llama, tmp_path):
    save_copy(tmp_path / "narrow.gguf", original(tmp_path).to(torch.bfloat16).float(), kind)
    tensors = gguf.GGUFReader(merge(tmp_path, "narrow.gguf", adapter=None).output).tensors
    assert {tensor.tensor_type for tensor in tensors} == {kind, Type.F32}


def test_the_output_may_not_replace_the_copy(llama, tmp_path):
    before = (tmp_path / "like.gguf").read_bytes()
    with pytest.raises(lorafold.LorafoldError, match="is, or contains, the input"):
        merge(tmp_path, output="like.gguf", force=True)
    assert (tmp_path / "like.gguf").read_bytes() == before


def test_an_architecture_without_a_mapping_is_refused(llama, tmp_path):
    quantised.write(tmp_path / "odd.gguf", {"blk.0.attn_q.weight": torch.ones(2, 32)}, "internlm2")
    with pytest.raises(lorafold.LorafoldError, match=r"internlm2 model, .* whether llama.cpp"):
        merge(tmp_path, "odd.gguf")


def test_an_adapter_that_resizes_the_vocabulary_is_refused(llama, tmp_path):
    file = tmp_path / "adapter/adapter_model.safetensors"
    table = {f"{models.PREFIX}model.embed_tokens.weight": plain.noise(models.VOCAB + 2, 32)}
    save_file(models.load_file(file) | table, file)
    with pytest.raises(lorafold.LorafoldError, match=r"the adapter resizes model.embed_tokens"):
        merge(tmp_path)


def test_a_diffusion_model_needs_no_mapping(tmp_path):
    layer = "double_blocks.0.img_attn.proj"
    tensors = {f"{layer}.weight": plain.noise(24, 32), f"{layer}.bias": plain.noise(24)}
    copy = quantised.write(tmp_path / "flux.gguf", tensors, "flux", Type.Q8_0)
    change = plain.noise(24, 32, seed=5)
    base = {f"model.diffusion_model.{key}": tensor for key, tensor in tensors.items()}
    adapter = {f"diffusion_model.{layer}.diff": change}
    report = lorafold.merge(base, adapter, tmp_path / "out.gguf", like=copy)
    assert_close(report.output, tensors | {f"{layer}.weight": tensors[f"{layer}.weight"] + change})
