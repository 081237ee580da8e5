"""What was trained and saved beside an adapter is applied, carried, or named in a warning."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from tests.support import models, plain, widths

TRAINED = "layers.1.norm.weight"


@pytest.mark.parametrize("name", ["non_lora_trainables.bin", "non_lora_state_dict.bin"])
@pytest.mark.parametrize("step", ["none", "file", "resize", "convert", "combine"])
def test_whole_tensors_in_a_second_file_reach_the_merged_model(job, tmp_path, name, step):
    trained, between = plain.noise(plain.OUT, seed=7), tmp_path / "between"
    torch.save({plain.PREFIX + TRAINED: trained}, job.adapter / name)
    steps = {
        "resize": lambda: lorafold.resize(job.adapter, between, rank=plain.RANK, pad=True),
        "convert": lambda: lorafold.convert(job.adapter, between, to="peft"),
        "combine": lambda: lorafold.combine([job.adapter], between),
    }
    adapter = job.adapter / "adapter_model.safetensors" if step == "file" else job.adapter
    report = lorafold.merge(job.base, steps[step]().output if step in steps else adapter)
    plain.assert_same(report.tensors, job.expected | {TRAINED: trained})
    assert not report.warnings


def test_an_empty_second_file_and_a_trainers_state_need_no_word(job):
    torch.save({}, job.adapter / "non_lora_trainables.bin")
    state = (
        "optimizer.pt scheduler.pt rng_state_0.pth scaler.pt training_args.bin adapter_model.bin"
    )
    for name in (*state.split(), "checkpoint-5/adapter_model.bin", "global_step5/a_states.pt"):
        (job.adapter / name).parent.mkdir(exist_ok=True)
        (job.adapter / name).write_text("state")
    assert not lorafold.merge(job.base, job.adapter, job.out).warnings


@pytest.mark.parametrize("name", ["projector.pt", "pytorch_model.bin", "heads/reward.safetensors"])
def test_any_other_weights_are_named_by_every_command(job, name):
    (job.adapter / name).parent.mkdir(exist_ok=True)
    (job.adapter / name).write_text("weights")
    reports = [
        lorafold.merge(job.base, job.adapter, job.out),
        lorafold.inspect(job.adapter),
        lorafold.resize(job.adapter, rank=1),
        lorafold.convert(job.adapter, to="comfy"),
        lorafold.combine([job.adapter]),
    ]
    assert all(any(name in warning for warning in report.warnings) for report in reports)


@pytest.mark.parametrize("output", ["out", "out.safetensors", None])
@pytest.mark.parametrize("command", ["merge", "combine", "convert"])
def test_a_value_head_is_carried_into_a_folder_and_else_named(job, tmp_path, command, output):
    head = {"v_head.summary.weight": plain.noise(1, plain.IN)}
    save_file(head, job.adapter / "value_head.safetensors")
    options = {"merge": {"base": job.base}}.get(
        command, {"to": "peft" if output == "out" else "comfy"}
    )
    options |= {"adapter" if command == "convert" else "adapters": job.adapter}
    report = getattr(lorafold, command)(output=output and tmp_path / output, **options)
    assert any("value_head" in warning for warning in report.warnings) == (output != "out")
    if output == "out":
        plain.assert_same(load_file(job.out / "value_head.safetensors"), head, 0)


def test_a_sentence_transformer_embeds_as_it_was_trained(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers import models as steps

    tokenizer = widths.tokenizer()
    tokenizer.pad_token = "w0"
    encoder = widths.transformer("bert", models.auto_class(""))
    for part in (encoder, tokenizer):
        part.save_pretrained(tmp_path / "bert")
    modules = [steps.Transformer(str(tmp_path / "bert")), steps.Pooling(48), steps.Dense(48, 7)]
    library.SentenceTransformer(modules=modules, device="cpu").save(str(tmp_path / "base"))

    tuned = library.SentenceTransformer(str(tmp_path / "base"), device="cpu")
    tuned.add_adapter(models.lora(["query", "value"], init_lora_weights=False))
    tuned[2].linear.weight.data += plain.noise(7, 48) / 10
    tuned.prompts, tuned.default_prompt_name = {"query": "w5 w6 "}, "query"
    tuned.max_seq_length, tuned.similarity_fn_name = 9, "dot"
    tuned.save(str(tmp_path / "adapter"))

    report = lorafold.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    merged = library.SentenceTransformer(str(tmp_path / "out"), device="cpu")
    texts = [" ".join(widths.words(count, count)) for count in (3, 20)]
    torch.testing.assert_close(merged.encode(texts), tuned.encode(texts), rtol=0, atol=1e-5)
    assert (merged.max_seq_length, merged.similarity_fn_name) == (9, "dot")
    assert not [warning for warning in report.warnings if "trained on" not in warning]


def test_a_module_that_the_adapter_no_longer_lists_is_dropped(job):
    for folder, paths in (
        (job.base, ["", "1_Pooling", "2_Dense"]),
        (job.adapter, ["", "1_Pooling"]),
    ):
        (folder / "modules.json").write_text(json.dumps([{"path": path} for path in paths]))
        for path in paths[1:]:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps({"of": folder.name}))
    lorafold.merge(job.base, job.adapter, job.out)
    assert models.read_config(job.out / "1_Pooling") == {"of": "adapter"}
    assert not (job.out / "2_Dense").exists()


def test_further_weights_of_the_base_are_carried_or_named(job):
    copies = ["pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx", "optimizer.pt"]
    for name in (*copies, "value_head.bin", "sparse_linear.pt", "adapter_model.safetensors"):
        (job.base / name).parent.mkdir(exist_ok=True)
        (job.base / name).write_text("weights")
    (warning,) = lorafold.merge(job.base, job.adapter, job.out).warnings
    assert "also holds adapter_model.safetensors, sparse_linear.pt, which" in warning
    assert (job.out / "value_head.bin").exists()


@pytest.mark.parametrize("name", ["model_head.pkl", "head.npy", "adapter_model.head.safetensors"])
def test_weights_in_any_form_beside_the_adapter_are_named(job, name):
    for file in (name, "adapter_model.bin", "random_states_0.pkl"):
        (job.adapter / file).write_text("weights")
    (warning,) = lorafold.merge(job.base, job.adapter, job.out).warnings
    assert f"also holds {name}, which" in warning


def test_a_file_beside_the_adapter_is_an_input_too(job):
    torch.save(
        {plain.PREFIX + TRAINED: plain.noise(plain.OUT)},
        file := job.adapter / "non_lora_trainables.bin",
    )
    with pytest.raises(lorafold.LorafoldError, match="is, or contains, the input"):
        lorafold.merge(job.base, job.adapter, file, force=True)


def test_a_setting_that_the_trainer_changed_is_named(job):
    models.edit_config(job.base, rope_theta=1e4, use_cache=True)
    (job.adapter / "config.json").write_text(json.dumps({"rope_theta": 1e6, "use_cache": False}))
    (warning,) = lorafold.merge(job.base, job.adapter, job.out).warnings
    assert "config in rope_theta, and" in warning
