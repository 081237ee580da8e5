"""Adapters name modules as they were in memory; the output names tensors as the base does."""

import pytest

import lorafold
from lorafold.models.loading import recorded
from tests.support import loading, models
from tests.support.models import PREFIX, assert_merged, lora, rename_tensors, train

VIT_IN_MEMORY = ["q_proj", "k_proj", "v_proj", "o_proj", "fc1", "fc2"]
VIT_TO_DISK = [
    ("vit.layers.", "vit.encoder.layer."),
    ("q_proj", "attention.query"),
    ("k_proj", "attention.key"),
    ("v_proj", "attention.value"),
    ("o_proj", "output.dense"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
]
HEADLESS = [("gpt2", ["c_attn", "c_proj"]), ("bert", ["query", "value"]), ("llama", ["v_proj"])]


def merge_and_check(base, adapter):
    """Returns the names that changed, having checked that none came or went."""
    out = base.with_name("out")
    report = lorafold.merge(base, adapter.path, out)
    assert_merged(out, adapter)
    assert not report.unmatched
    return models.changed_tensors(base, out)


def save_base(tmp_path, family, original=True):
    """A base under its published names or, if not `original`, its in-memory ones."""
    models.build(family).save_pretrained(tmp_path / "base", save_original_format=original)
    return tmp_path / "base"


@pytest.mark.parametrize(("family", "targets"), HEADLESS)
def test_adapter_trained_with_a_head_merges_into_a_headless_base(tmp_path, family, targets):
    base = models.save_base(tmp_path / "base", family, "")
    model = models.load(base, models.FAMILIES[family][0])
    body = model.base_model
    before = models.logits(body)
    config = lora(targets, fan_in_fan_out=family == "gpt2")
    models.attach(model, config).save_pretrained(tmp_path / "adapter")
    merge_and_check(base, models.Trained(tmp_path / "adapter", "", before, models.logits(body)))


@pytest.mark.parametrize(("family", "targets"), HEADLESS)
def test_adapter_trained_headless_merges_into_a_base_with_a_head(tmp_path, family, targets):
    base, task = save_base(tmp_path, family), models.FAMILIES[family][0]
    model = models.load(base, task)
    before = models.logits(model)
    config = lora(targets, fan_in_fan_out=family == "gpt2")
    models.attach(model.base_model, config).save_pretrained(tmp_path / "adapter")
    merge_and_check(base, models.Trained(tmp_path / "adapter", task, before, models.logits(model)))


@pytest.mark.parametrize(("family", "target"), [("gpt2", "c_attn"), ("bert", "value")])
def test_new_head_on_a_headless_base_loads(tmp_path, family, target):
    base = models.save_base(tmp_path / "base", family, "")
    config = lora([target], task_type="SEQ_CLS", fan_in_fan_out=family == "gpt2")
    adapter = train(base, tmp_path / "adapter", config, "SequenceClassification", num_labels=3)
    lorafold.merge(base, adapter.path, tmp_path / "out")
    assert_merged(tmp_path / "out", adapter)
    assert models.read_tensors(base).keys() < models.read_tensors(tmp_path / "out").keys()


@pytest.mark.parametrize("old_adapter", [False, True], ids=["new adapter", "old adapter"])
@pytest.mark.parametrize("old_base", [False, True], ids=["new base", "old base"])
def test_vit_merges_in_either_spelling(tmp_path, old_base, old_adapter):
    base = save_base(tmp_path, "vit", old_base)
    assert any("attention.query" in name for name in models.read_tensors(base)) == old_base
    adapter = train(base, tmp_path / "adapter", lora(VIT_IN_MEMORY))
    if old_adapter:
        rename_tensors(adapter.path, *VIT_TO_DISK)
        models.edit_adapter_config(adapter.path, target_modules=["query", "key", "value", "dense"])
    assert len(merge_and_check(base, adapter)) == 12


def test_patterns_and_biases_follow_the_adapters_spelling(tmp_path):
    base = save_base(tmp_path, "vit")
    config = lora(VIT_IN_MEMORY, alpha_pattern={"v_proj": 11, "fc2": 2}, bias="all")
    merge_and_check(base, train(base, tmp_path / "adapter", config))


@pytest.mark.slow_except("dinov2")
@pytest.mark.parametrize("family", ["dinov2", "llava", "qwen2_vl", "gpt_neox", "nomic_bert"])
def test_every_linear_layer_of_a_renamed_family_is_found(tmp_path, family):
    base = save_base(tmp_path, family)
    merge_and_check(base, train(base, tmp_path / "adapter", lora("all-linear")))


@pytest.mark.slow_except("vision_tower-new base")
@pytest.mark.parametrize("original", [False, True], ids=["new base", "old base"])
@pytest.mark.parametrize("tower", ["vision_tower", "language_model"])
def test_llava_towers_with_the_same_tails_are_told_apart(tmp_path, tower, original):
    base = save_base(tmp_path, "llava", original)
    adapter = train(base, tmp_path / "adapter", lora(rf".*{tower}.*\.(q|v)_proj"))
    changed = merge_and_check(base, adapter)
    assert len(changed) == 4
    assert all(tower in name for name in changed)


@pytest.mark.parametrize("old_adapter", [False, True], ids=["new adapter", "old adapter"])
def test_llava_as_published_with_a_vision_model_level(tmp_path, old_adapter):
    base = save_base(tmp_path, "llava")
    adapter = train(base, tmp_path / "adapter", lora(["q_proj", "v_proj"]))
    if not any("vision_model" in name for name in models.read_tensors(base)):
        rename_tensors(base, ("vision_tower.", "vision_tower.vision_model."))
    if old_adapter:
        rename_tensors(
            adapter.path,
            (f"{PREFIX}model.vision_tower.", f"{PREFIX}vision_tower.vision_model."),
            (f"{PREFIX}model.language_model.", f"{PREFIX}language_model.model."),
        )
    assert len(merge_and_check(base, adapter)) == 8


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("whole", [False, True], ids=["adapted", "saved whole"])
@pytest.mark.parametrize(
    ("family", "on_disk"),
    [("gpt_neox", "embed_out.weight"), ("llava", "language_model.lm_head.weight")],
)
def test_renamed_head_is_written_under_its_name_on_disk(tmp_path, family, on_disk, whole):
    base = save_base(tmp_path, family)
    config = lora(["dense", "o_proj"], modules_to_save=["lm_head"]) if whole else lora(["lm_head"])
    assert on_disk in merge_and_check(base, train(base, tmp_path / "adapter", config))


@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_nomic_bert_projections_land_in_their_rows_of_one_weight(tmp_path, dora):
    base = save_base(tmp_path, "nomic_bert")
    adapter = train(base, tmp_path / "adapter", lora(["q_proj", "v_proj"], use_dora=dora))
    changed = merge_and_check(base, adapter)
    old, new = models.read_tensors(base), models.read_tensors(tmp_path / "out")
    assert len(changed) == 2
    for name in changed:
        assert name.endswith("attn.Wqkv.weight")
        assert (old[name] != new[name]).view(3, -1).any(dim=1).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("options", "suffixes"),
    [({"modules_to_save": ["LayerNorm"]}, {"gamma", "beta"}), ({"bias": "all"}, {"beta"})],
    ids=["norms", "biases"],
)
def test_old_bert_norms_are_replaced_as_gamma_and_beta(tmp_path, options, suffixes):
    base = models.save_base(tmp_path / "base", "bert", "")
    adapter = train(base, tmp_path / "adapter", lora(["value"], **options), "")
    if not any(name.endswith("gamma") for name in models.read_tensors(base)):
        rename_tensors(base, ("Norm.weight", "Norm.gamma"), ("Norm.bias", "Norm.beta"))
    changed = merge_and_check(base, adapter)
    assert {name.rpartition(".")[2] for name in changed if "LayerNorm" in name} == suffixes


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("family", ["gte", "molmo2_text"])
def test_names_that_no_table_has_follow_transformers_even_without_it(
    tmp_path, family, dora, monkeypatch
):
    model = loading.save_base(tmp_path / "base", family)
    wrapped = models.attach(model, lora("all-linear", use_dora=dora))
    wrapped.save_pretrained(tmp_path / "adapter")
    with monkeypatch.context() as patch:
        loading.hide_transformers(patch)
        lorafold.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    merged = type(model).from_pretrained(tmp_path / "out")
    loading.assert_same_weights(merged, wrapped.merge_and_unload())


def test_a_model_newer_than_the_record_is_asked_of_the_installed_transformers(
    tmp_path, monkeypatch
):
    model = loading.save_base(tmp_path / "base", "gte")
    wrapped = models.attach(model, lora("all-linear"))
    wrapped.save_pretrained(tmp_path / "adapter")
    monkeypatch.delitem(recorded.record()["rules"], "gte")
    lorafold.merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
    merged = type(model).from_pretrained(tmp_path / "out")
    loading.assert_same_weights(merged, wrapped.merge_and_unload())
    loading.hide_transformers(monkeypatch)
    with pytest.raises(lorafold.LorafoldError, match=r"no place in|nothing in"):
        lorafold.merge(tmp_path / "base", tmp_path / "adapter")
