"""The checkpoint of a whole PEFT model merges alone, and serves as an adapter too."""

import json

import peft
import pytest
import torch
from safetensors.torch import save_file, save_model

import lorafold
from tests.support import models
from tests.support.models import ALPHA, lora
from tests.support.trainers import sampled

CONFIGS = {
    "plain": ("llama", {}, lora(["q_proj", "down_proj"], modules_to_save=["model.norm"])),
    "dora": ("llama", {}, lora(["v_proj"], use_dora=True)),
    "pissa": ("llama", {}, lora(["v_proj"], init_lora_weights="pissa")),
    "tokens": ("llama", {}, lora(["v_proj"], trainable_token_indices=[3, 7])),
    "conv1d": ("gpt2", {}, lora(["c_attn", "c_proj"], fan_in_fan_out=True)),
    "experts": ("mixtral", {}, lora(["v_proj"], target_parameters=["gate_up_proj", "down_proj"])),
    "tied": ("llama", {"tie_word_embeddings": True}, lora(["v_proj", "lm_head"])),
    "tied head": (
        "llama",
        {"tie_word_embeddings": True},
        lora(["v_proj"], modules_to_save=["lm_head"]),
    ),
    "tied table": (
        "llama",
        {"tie_word_embeddings": True},
        lora(["v_proj"], modules_to_save=["embed_tokens"]),
    ),
}


def train(folder, name="plain"):
    """Returns the wrapped model and its logits after and before, and saves only its configs."""
    family, changes, config = CONFIGS[name]
    model = models.build(family, **changes)
    model.save_pretrained(folder.with_name("base"))
    before, wrapped = models.logits(model), models.attach(model, config)
    model.config.save_pretrained(folder)
    wrapped.peft_config["default"].save_pretrained(folder)
    return wrapped, (models.logits(wrapped), before)


def assert_plain_model(folder, expected):
    models.assert_logits(models.logits(models.reload(folder, "CausalLM")), *expected)
    assert not (folder / "adapter_config.json").exists()


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize(
    ("name", "container"), sampled(CONFIGS, ["model.safetensors", "pytorch_model.bin"], 2)
)
def test_a_trainers_folder_merges_alone(tmp_path, name, container):
    wrapped, expected = train(whole := tmp_path / "whole", name)
    if container.endswith(".bin"):
        torch.save(wrapped.state_dict(), whole / container)
    else:
        save_model(wrapped, whole / container)
    torch.save({"step": torch.zeros(1)}, whole / "optimizer.pt")
    lorafold.merge(whole, output=tmp_path / "out")
    assert_plain_model(tmp_path / "out", expected)
    is_tied = models.read_config(tmp_path / "out")["tie_word_embeddings"]
    assert is_tied == (name == "conv1d")
    assert lorafold.verify(tmp_path / "out", whole).faithful


def test_shards_keep_their_files_and_get_a_new_index(tmp_path):
    wrapped, expected = train(whole := tmp_path / "whole")
    state = wrapped.state_dict()
    files = {key: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, key in enumerate(state)}
    for file in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == file}, whole / file)
    (whole / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    lorafold.merge(whole, output=tmp_path / "out")
    assert_plain_model(tmp_path / "out", expected)
    assert (
        models.read_tensors(tmp_path / "out").keys()
        == models.read_tensors(tmp_path / "base").keys()
    )


@pytest.mark.parametrize("file", ["pytorch_model_fsdp.bin", "adapter_model.bin"])
def test_the_weights_get_a_name_that_transformers_looks_for(tmp_path, file):
    wrapped, expected = train(whole := tmp_path / "whole")
    torch.save(wrapped.state_dict(), whole / file)
    report = lorafold.merge(whole, output=tmp_path / "out")
    assert_plain_model(tmp_path / "out", expected)
    assert not report.warnings


@pytest.mark.slow_except("lightning")
@pytest.mark.parametrize(
    "wrapping",
    [
        lambda key: f"model.{key}",
        lambda key: f"_forward_module.net.{key}".replace(".0.", ".0._fsdp_wrapped_module."),
        lambda key: key.removeprefix(models.PREFIX),
    ],
    ids=["lightning", "fsdp", "injected"],
)
def test_one_file_needs_its_alpha_and_comes_out_with_plain_names(tmp_path, wrapping):
    wrapped, _ = train(tmp_path / "whole")
    state = {wrapping(key): tensor for key, tensor in wrapped.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, file := tmp_path / "last.ckpt")
    with pytest.raises(lorafold.LorafoldError, match="--alpha"):
        lorafold.merge(file)
    config = tmp_path / "whole" / "adapter_config.json"
    lorafold.convert(file, tmp_path / "adapter", to="peft", config=config)
    lorafold.merge(file, output=tmp_path / "out.ckpt", alpha=ALPHA)
    expected = dict(wrapped.merge_and_unload().state_dict())
    for merged in (
        torch.load(tmp_path / "out.ckpt")["state_dict"],
        lorafold.merge(file, config=config).tensors,
        lorafold.merge(file, file, alpha=ALPHA).tensors,
        lorafold.merge(tmp_path / "base", file, alpha=ALPHA).tensors,
        lorafold.merge(tmp_path / "base", tmp_path / "adapter").tensors,
    ):
        torch.testing.assert_close(dict(merged), expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.OFTConfig(r=0, oft_block_size=4, target_modules=["v_proj"]),
        peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoHaConfig(r=2, alpha=3, target_modules=["v_proj"]),
        peft.LoKrConfig(r=2, alpha=3, target_modules=["v_proj"]),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_a_checkpoint_of_another_method_merges_alone(tmp_path, monkeypatch, config):
    monkeypatch.setitem(CONFIGS, "other", ("llama", {}, config))
    wrapped, expected = train(whole := tmp_path / "whole", "other")
    save_model(wrapped, whole / "model.safetensors")
    lorafold.merge(whole, output=tmp_path / "out")
    assert_plain_model(tmp_path / "out", expected)


@pytest.mark.parametrize("make", [peft.LoraConfig, peft.LoHaConfig, peft.LoKrConfig])
@pytest.mark.parametrize("other_layer", ["q_proj", "v_proj"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_state_dict_with_a_second_adapter_is_refused(make, other_layer, is_whole):
    base = models.build("llama").state_dict()
    wrapped = models.attach(models.build("llama"), make(r=2, target_modules=["q_proj"]))
    wrapped.add_adapter("other", make(r=2, target_modules=[other_layer]))
    state = wrapped.state_dict()
    state = {k: t for k, t in state.items() if is_whole or "default" in k or "other" in k}
    with pytest.raises(lorafold.LorafoldError, match=r"several adapters \(default, other\)"):
        lorafold.merge(base, state, alpha=5)


@pytest.mark.parametrize("make", [peft.IA3Config, peft.LoHaConfig, peft.GloraConfig])
@pytest.mark.parametrize("save", [peft.PeftModel.state_dict, peft.get_peft_model_state_dict])
def test_another_method_without_its_config_asks_for_that(make, save):
    options = {"feedforward_modules": []} if make is peft.IA3Config else {}
    wrapped = models.attach(models.build("llama"), make(target_modules=["q_proj"], **options))
    with pytest.raises(lorafold.LorafoldError, match=r"adapter_config\.json.*--config"):
        lorafold.merge(models.build("llama").state_dict(), save(wrapped), alpha=5)
