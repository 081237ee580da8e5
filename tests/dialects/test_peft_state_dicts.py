"""Whatever form a PEFT adapter comes in, the folder that is written of it loads in PEFT."""

import peft
import pytest
import torch
from safetensors.torch import save_file

import lorafold
from tests.support import models, plain

WRITERS = {
    "resize": lambda *a, **o: lorafold.resize(*a, rank=models.RANK + 1, **o),
    "convert": lambda *a, **o: lorafold.convert(*a, to="peft", **o),
    "combine": lambda adapter, *a, **o: lorafold.combine([adapter], *a, **o),
}
WRAPPINGS = {
    "compiled": lambda key: f"_orig_mod.{key}",
    "parallel": lambda key: f"module.{key}",
    "compiled inside": lambda key: key.replace(".model.", ".model._orig_mod.", 1),
    "parallel inside": lambda key: key.replace(".model.", ".model.module.", 1),
    "checkpointed": lambda key: key.replace(".0.", ".0._checkpoint_wrapped_module."),
    "sharded": lambda key: key.replace(".1.", ".1._fsdp_wrapped_module."),
}


@pytest.fixture
def trained(tmp_path):
    """A PEFT model with a module that is trained whole, and one module of another alpha."""
    base = models.save_base(tmp_path / "base", "llama")
    whole, alphas = ["model.norm"], {"layers.0.self_attn.q_proj": 1}
    config = models.lora(["q_proj", "down_proj"], modules_to_save=whole, alpha_pattern=alphas)
    return models.attach(models.load(base, "CausalLM"), config)


def assert_loads_as(folder, trained):
    base = models.load(folder.parent / "base", "CausalLM")
    before = models.logits(base)
    loaded = peft.PeftModel.from_pretrained(base, folder)
    models.assert_logits(models.logits(loaded), models.logits(trained), before)


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("source", ["saved", "whole", "file"])
def test_a_state_dict_becomes_the_folder_that_peft_would_save(trained, tmp_path, writer, source):
    saved = peft.get_peft_model_state_dict(trained)
    save_file(saved, tmp_path / "step-500.safetensors")
    sources = {
        "saved": saved,
        "whole": trained.state_dict(),
        "file": tmp_path / "step-500.safetensors",
    }
    config = trained.peft_config["default"].to_dict()
    report = WRITERS[writer](sources[source], tmp_path / "out", config=config)
    assert models.read_tensors(tmp_path / "out").keys() == saved.keys()
    assert any("whole model" in warning for warning in report.warnings) == (source == "whole")
    assert_loads_as(tmp_path / "out", trained)


@pytest.mark.parametrize("writer", WRITERS)
def test_with_the_base_a_tensor_that_was_trained_by_hand_is_kept(trained, tmp_path, writer):
    name = "base_model.model.model.layers.1.input_layernorm.weight"
    trained.get_parameter(name).data *= 1.5
    options = {"config": trained.peft_config["default"].to_dict(), "base": tmp_path / "base"}
    WRITERS[writer](trained.state_dict(), tmp_path / "out", **options)
    expected = {name, *peft.get_peft_model_state_dict(trained)}
    assert models.read_tensors(tmp_path / "out").keys() == expected
    assert_loads_as(tmp_path / "out", trained)


def test_an_adapter_of_another_name_than_default_keeps_its_whole_modules(trained, tmp_path):
    state = {k.replace(".default.", ".poems."): v for k, v in trained.state_dict().items()}
    config = trained.peft_config["default"].to_dict()
    result = lorafold.merge(tmp_path / "base", state, config=config).tensors
    torch.testing.assert_close(result, dict(trained.merge_and_unload().state_dict()))


@pytest.mark.one_case_in(10)
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_the_wrappers_of_training_leave_the_keys_and_the_config(
    trained, tmp_path, writer, wrapping
):
    def as_module(name):
        wrapped = WRAPPINGS[wrapping](f"base_model.model.{name}")
        return wrapped.partition("base_model.model.")[2]

    state = {WRAPPINGS[wrapping](k): v for k, v in peft.get_peft_model_state_dict(trained).items()}
    config = trained.peft_config["default"].to_dict() | {
        "target_modules": list(map(as_module, trained.targeted_module_names)),
        "alpha_pattern": {as_module("model.layers.0.self_attn.q_proj"): 1},
    }
    WRITERS[writer](state, tmp_path / "out", config=config)
    assert_loads_as(tmp_path / "out", trained)


def test_a_state_dict_with_its_adapter_merged_is_not_merged_again(trained, tmp_path):
    base, config = tmp_path / "base", trained.peft_config["default"].to_dict()
    lorafold.merge(base, trained.state_dict(), tmp_path / "once", config=config)
    before, once = (models.logits(models.load(f, "CausalLM")) for f in (base, tmp_path / "once"))
    models.assert_logits(once, models.logits(trained), before)
    trained.merge_adapter()
    with pytest.raises(lorafold.LorafoldError, match="merged twice"):
        lorafold.merge(base, trained.state_dict(), config=config)


def test_an_adapted_head_keeps_its_own_weight_beside_its_factors(tmp_path):
    head = {"classifier.base_layer.weight": plain.noise(plain.OUT, plain.IN)}
    adapter = plain.save_peft(tmp_path / "adapter", plain.factors(["classifier"]), head)
    kept = lorafold.resize(adapter, rank=2).tensors[f"{plain.PREFIX}classifier.base_layer.weight"]
    assert torch.equal(kept, *head.values())
