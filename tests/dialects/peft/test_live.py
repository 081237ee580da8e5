"""A PEFT model or config in memory gives what its saved form gives."""

import copy
import json

import peft
import pytest
import torch
import transformers

import lorafold
from lorafold import LorafoldError

IDS = torch.arange(1, 9)[None]
SIZES = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def lora(**settings):
    usual = {"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]}
    return peft.LoraConfig(**usual | settings, init_lora_weights=False)


def built(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def loaded(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)


@pytest.fixture
def base(tmp_path):
    built(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    (tmp_path / "base/tokenizer_config.json").write_text("{}")
    return tmp_path / "base"


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def assert_answers_alike(path, model):
    with torch.no_grad():
        torch.testing.assert_close(loaded(path)(IDS).logits, model(IDS).logits, atol=2e-5, rtol=0)


CONFIGS = {
    "plain": lora,
    "dora": lambda: lora(use_dora=True),
    "rslora": lambda: lora(use_rslora=True, rank_pattern={"v_proj": 2}),
    "saved head": lambda: lora(modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    "ia3": lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("how", ["as an adapter", "alone", "with no name"])
def test_a_peft_model_merges_to_what_it_computes(base, tmp_path, config, how):
    inner = built(tie_word_embeddings=True) if how == "with no name" else loaded(base)
    model = trained(peft.get_peft_model(inner, CONFIGS[config]()))
    before = copy.deepcopy(model.state_dict())
    inputs = (base, model) if how == "as an adapter" else (model,)
    report = lorafold.merge(*inputs, output=tmp_path / "out")
    assert report.warnings == ()
    assert_answers_alike(tmp_path / "out", model)
    assert (tmp_path / "out/tokenizer_config.json").exists() == (how != "with no name")
    assert not (tmp_path / "out/adapter_config.json").exists()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_alone_it_keeps_what_changed_in_its_base_since_loading(base, tmp_path):
    earlier = trained(peft.get_peft_model(loaded(base), lora())).merge_and_unload()
    earlier.resize_token_embeddings(44)
    model = trained(peft.get_peft_model(earlier, lora(r=2)))
    lorafold.merge(model, output=tmp_path / "out")
    assert_answers_alike(tmp_path / "out", model)


def test_alone_it_keeps_the_names_that_its_base_has_on_the_disk(tmp_path):
    built("mixtral", num_local_experts=3).save_pretrained(tmp_path / "base")
    model = trained(peft.get_peft_model(loaded(tmp_path / "base"), lora()))
    lorafold.merge(model, output=tmp_path / "out")
    assert_answers_alike(tmp_path / "out", model)


@pytest.mark.one_case_in(4)
@pytest.mark.parametrize("active", [["default"], ["other"], ["default", "other"]])
@pytest.mark.parametrize("alone", [False, True])
def test_only_the_active_adapters_count(base, tmp_path, active, alone):
    model = peft.get_peft_model(loaded(base), lora())
    model.add_adapter("other", lora(r=2, lora_alpha=7, target_modules=["v_proj", "up_proj"]))
    model.base_model.set_adapter(active)
    lorafold.merge(*([model] if alone else [base, model]), output=tmp_path / "out")
    assert_answers_alike(tmp_path / "out", model)
    if len(active) > 1:
        with pytest.raises(LorafoldError, match="2 active adapters"):
            lorafold.resize(model, rank=1)


def test_a_scale_that_was_changed_in_memory_counts(base, tmp_path):
    model = peft.get_peft_model(loaded(base), lora(alpha_pattern={"q_proj": 2}))
    model.base_model.model.model.layers[1].self_attn.q_proj.set_scale("default", 0.3)
    lorafold.merge(base, model, tmp_path / "out")
    assert_answers_alike(tmp_path / "out", model)


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, torch.compile, lambda model: model])
def test_an_injected_adapter_is_read_under_any_wrapper(base, tmp_path, wrap):
    model = loaded(base)
    model.add_adapter(lora())
    lorafold.merge(base, [(wrap(model), 1.0)], tmp_path / "out")
    assert_answers_alike(tmp_path / "out", model)


def test_every_command_takes_it_as_its_saved_folder(base, tmp_path):
    model = trained(peft.get_peft_model(loaded(base), lora()))
    model.save_pretrained(saved := tmp_path / "saved")
    for command in (
        lambda adapter: lorafold.resize(adapter, rank=2),
        lambda adapter: lorafold.convert(adapter, to="kohya"),
        lambda adapter: lorafold.combine([adapter, (adapter, 0.5)]),
    ):
        ours, theirs = command(model), command(saved)
        torch.testing.assert_close(dict(ours.tensors), dict(theirs.tensors), atol=0, rtol=0)
        assert len(ours.warnings) == len(theirs.warnings)
    assert lorafold.inspect(model).modules == lorafold.inspect(saved).modules
    assert lorafold.verify(lorafold.merge(base, saved).tensors, base, model)
    lorafold.resize(model, tmp_path / "same", rank=3)
    lorafold.merge(base, model, tmp_path / "out")
    assert_answers_alike(
        tmp_path / "out", peft.PeftModel.from_pretrained(loaded(base), tmp_path / "same")
    )


def test_weights_that_hold_the_update_already_are_refused(base):
    model = peft.get_peft_model(loaded(base), lora())
    model.merge_adapter()
    with pytest.raises(LorafoldError, match="unmerge_adapter"):
        lorafold.merge(model)
    with pytest.raises(LorafoldError, match="pass it alone"):
        lorafold.merge(model, model)


def test_each_state_dict_takes_its_own_config(base, tmp_path):
    model = peft.get_peft_model(loaded(base), lora())
    model.add_adapter("other", lora(r=2, lora_alpha=7))
    model.base_model.set_adapter(names := ["default", "other"])
    states = [peft.get_peft_model_state_dict(model, adapter_name=name) for name in names]
    first, second = model.peft_config.values()
    (as_file := tmp_path / "second.json").write_text(json.dumps(second.to_dict(), default=list))
    for index, configs in enumerate([[first, second], (first.to_dict(), as_file)]):
        assert not lorafold.merge(base, states, tmp_path / f"out{index}", config=configs).warnings
        assert_answers_alike(tmp_path / f"out{index}", model)
    with pytest.raises(LorafoldError, match="1 config for 2 adapters"):
        lorafold.merge(base, states, config=[first])
    with pytest.raises(LorafoldError, match="not a int"):
        lorafold.merge(base, states, config=3)


def test_a_models_dict_of_configs_is_refused_with_the_entry_to_pass(job):
    with pytest.raises(lorafold.LorafoldError, match=r"peft_config\['default'\]"):
        lorafold.resize(job.adapter, rank=1, config={"default": peft.LoraConfig()})


def test_adapters_that_are_switched_off_are_not_merged_unawares(base):
    model = peft.get_peft_model(loaded(base), lora())
    with model.disable_adapter(), pytest.raises(LorafoldError, match="switched off"):
        lorafold.merge(base, model)
    assert lorafold.merge(base, model).modules
