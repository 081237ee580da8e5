"""PEFT applies all of what `convert` and `combine` write for a transformers model."""

import peft
import pytest
import torch

import lorafold
from lorafold.adapters.files import AdapterHints
from lorafold.dialects.peft.memory_names import needs_renaming
from lorafold.dialects.peft.targets import saved_modules, target_fields
from lorafold.dialects.reading import open_adapter
from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from tests.support import loading, models
from tests.support.loading import assert_same_weights, in_peft, notable
from tests.support.models import lora


def trained(tmp_path, family, config, part=lambda model: model):
    """Returns the model with the adapter merged by PEFT, and the two folders."""
    wrapped = models.attach(part(loading.save_base(tmp_path / "base", family)), config)
    wrapped.save_pretrained(tmp_path / "adapter")
    return wrapped.merge_and_unload(), tmp_path / "base", tmp_path / "adapter"


def combine_and_check(model, base, adapter, /, **options):
    report = lorafold.combine([adapter], base.with_name("out"), **options)
    assert_same_weights(in_peft(model, base, report.output).merge_and_unload(), model)
    assert not notable(report)


def on_disk(tmp_path, family):
    """Returns a fine-tune of the layers, its base, and its adapter under the stored names."""
    model = loading.save_base(tmp_path / "base", family)
    loading.fine_tune(model, r"_proj(\.weight)?$|gate\.weight")
    model.save_pretrained(tmp_path / "tuned")
    output = tmp_path / "adapter.safetensors"
    lorafold.extract(tmp_path / "base", tmp_path / "tuned", output, rank=6, to="comfy")
    return model, tmp_path / "base", output


@pytest.mark.slow_except("nomic_bert")
@pytest.mark.parametrize("family", ["nomic_bert", "molmo2_text", "llava", "mixtral"])
def test_stored_names_become_those_in_memory(family, tmp_path):
    model, base, adapter = on_disk(tmp_path, family)
    report = lorafold.convert(adapter, tmp_path / "out", to="peft", base=base, rank=6)
    assert_same_weights(in_peft(model, base, report.output).merge_and_unload(), model)
    assert not notable(report)


@pytest.mark.parametrize(("family", "words"), [("nomic_bert", "Wqkv"), ("molmo2_text", "names")])
def test_stored_names_with_no_base_are_not_passed_off_as_checked(family, words, tmp_path):
    unknown, warning = notable(lorafold.convert(on_disk(tmp_path, family)[2], to="peft"))
    assert "does not know the model family" in unknown
    assert "no --base was given" in warning
    assert words in warning


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize("has_base", [False, True], ids=["no base", "base"])
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("nomic_bert", lora(["q_proj", "v_proj"])),
        ("gte", lora(["k_proj", "gate_proj"])),
        ("mixtral", lora(["q_proj"], target_parameters=["mlp.gate.weight"])),
    ],
)
def test_names_that_are_right_stay_right(family, config, has_base, tmp_path):
    model, base, adapter = trained(tmp_path, family, config)
    combine_and_check(model, base, adapter, base=base if has_base else None)


def test_dora_on_a_part_of_a_fused_weight_keeps_its_magnitudes(tmp_path):
    model, base, adapter = trained(tmp_path, "nomic_bert", lora(["v_proj"], use_dora=True))
    lorafold.convert(adapter, tmp_path / "out", to="peft", base=base, only="v_proj")
    assert_same_weights(in_peft(model, base, tmp_path / "out").merge_and_unload(), model)


def test_an_adapter_for_the_headless_class_gains_no_prefix(tmp_path):
    config = lora(["q_proj"], task_type="FEATURE_EXTRACTION")
    model, base, adapter = trained(tmp_path, "nomic_bert", config, lambda m: m.base_model)
    lorafold.combine([adapter], tmp_path / "out", base=base)
    body = models.load(base, "MaskedLM").base_model
    merged = peft.PeftModel.from_pretrained(body, tmp_path / "out").merge_and_unload()
    assert_same_weights(merged, model)


def test_the_names_of_an_earlier_release_are_brought_up_to_date(tmp_path):
    config = lora(["dense"], modules_to_save=["lm_head"])
    model, base, adapter = trained(tmp_path, "gpt_neox", config)

    def is_outdated():
        return needs_renaming(
            open_adapter(adapter, HubAccess(), AdapterHints()), open_model(base, HubAccess())
        )

    assert not is_outdated()
    models.rename_tensors(adapter, ("lm_head", "embed_out"))
    models.edit_adapter_config(adapter, modules_to_save=["embed_out"])
    assert is_outdated()
    combine_and_check(model, base, adapter, base=base)
    assert models.read_config(tmp_path / "out", "adapter_config.json")["modules_to_save"] == [
        "lm_head"
    ]


def test_an_adapter_for_a_model_s_own_code_keeps_its_names(tmp_path):
    _, base, adapter = trained(tmp_path, "nomic_bert", lora(["o_proj"]))
    models.edit_config(base, auto_map={"AutoModel": "modeling.Model"})
    stored = next(name for name in models.read_tensors(base) if "0.attn.out_proj" in name)
    models.rename_tensors(
        adapter, ("nomic_bert.", stored.partition("layers")[0]), ("self_attn.o_", "attn.out_")
    )
    assert lorafold.combine([adapter], base=base).tensors.keys() == set(
        models.read_tensors(adapter)
    )


def test_pairs_of_some_experts_are_stacked_without_loss(tmp_path):
    model, base, adapter = trained(tmp_path, "mixtral", lora(["v_proj"]))
    factors, stack = models.read_tensors(adapter), model.model.layers[1].mlp.experts.gate_up_proj
    for expert, projection, rows in ((0, "w1", slice(24)), (2, "w3", slice(24, None))):
        down, up = torch.randn(models.RANK, models.HIDDEN), torch.randn(24, models.RANK)
        module = f"{models.PREFIX}model.layers.1.block_sparse_moe.experts.{expert}.{projection}"
        factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        stack.data[expert, rows] += models.ALPHA / models.RANK * up @ down
    models.write_tensors(adapter, factors)
    models.edit_adapter_config(adapter, target_modules=["v_proj", "w1", "w3"])
    combine_and_check(model, base, adapter, base=base)


def test_a_saved_module_that_is_partly_skipped_still_loads(tmp_path):
    config = lora(["value"], modules_to_save=["LayerNorm"])
    model, base, adapter = trained(tmp_path, "bert", config)
    lorafold.convert(adapter, tmp_path / "out", to="peft", skip=r"embeddings\.")
    model.bert.embeddings.LayerNorm = models.load(base, "MaskedLM").bert.embeddings.LayerNorm
    assert_same_weights(in_peft(model, base, tmp_path / "out").merge_and_unload(), model)


def test_target_modules_select_no_module_that_only_ends_alike():
    modules = ["proj", "blocks.0.proj", "blocks.1.proj", "tower.blocks.0.proj"]
    config = peft.LoraConfig(**target_fields(modules[:2], False, modules))
    matches = (peft.tuners.tuners_utils.check_target_module_exists(config, m) for m in modules)
    assert [bool(match) for match in matches] == [True, True, False, False]


@pytest.mark.parametrize(
    ("adapted", "others", "expected"),
    [([], [], ["norm"]), ([], ["tower.norm.weight"], []), (["tower.norm.proj"], [], [])],
)
def test_a_module_is_not_saved_whole_if_its_name_would_select_others(adapted, others, expected):
    assert saved_modules(["norm"], ["norm.weight"], adapted, ["norm.weight", *others]) == expected


def test_stacked_experts_combine_over_a_base_that_stores_them_one_by_one(tmp_path):
    config = lora(["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model, base, adapter = trained(tmp_path, "mixtral", config)
    combine_and_check(model, base, adapter, base=base)
