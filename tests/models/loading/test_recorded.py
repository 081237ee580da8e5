"""The record of the conversion mapping agrees with the installed transformers."""

import pytest
import transformers
from packaging.version import Version
from transformers import conversion_mapping
from transformers import core_model_loading as loading

from lorafold.models.loading import recorded
from lorafold.models.loading.conversions import renamed_keys
from tests.support import conversions

RECORD = recorded.record()
REMEDY = "write the record again, as tests/support/conversions.py says"
is_as_new = pytest.mark.skipif(
    Version(transformers.__version__) < Version(RECORD["transformers_version"]),
    reason="the installed transformers is older than the record",
)


def parted(ours, theirs):
    return sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key))


@is_as_new
def test_the_recorded_rules_are_those_of_transformers():
    assert not parted(RECORD["rules"], conversions.rules()), REMEDY


@is_as_new
@pytest.mark.sweep
def test_the_recorded_classes_are_those_of_transformers(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    derived = conversions.derive()
    assert not parted(RECORD["classes"], derived["classes"]), REMEDY
    assert not parted(RECORD["auto"], derived["auto"]), REMEDY


@is_as_new
@pytest.mark.parametrize(
    ("key", "names"),
    [
        ("dory", ["model.layers.2.mixer.q_proj.weight", "model.layers.3.mixer.up_proj.weight"]),
        ("dory", ["model.layers.4.attn_alpha", "model.layers.5.mlp_alpha"]),
        ("kimi_k25", [f"vision_tower.encoder.blocks.0.norm{n}.weight" for n in (0, 1)]),
        ("kimi_k25", [f"vision_tower.encoder.blocks.0.norm{n}.weight" for n in (1, 2)]),
        ("legacy", ["a.LayerNorm.gamma", "a.LayerNorm.gamma_2", "conv.weight_g", "c.weight_gate"]),
        ("CLIPTextModel", ["text_model.encoder.layers.0.mlp.fc1.weight", "encoder.layers.0.a"]),
    ],
)
def test_the_rarer_kinds_of_renaming_act_as_in_transformers(key, names):
    theirs = conversion_mapping.get_checkpoint_conversion_mapping(key)
    theirs = [rule for rule in theirs if isinstance(rule, loading.WeightRenaming)]
    expected = [loading.apply_renamings(name, theirs) for name in names]
    ours = [recorded._conversion(rule, ("",), {}) for rule in recorded._rules(key)]
    assert expected != names
    assert renamed_keys(names, [rule for rule in ours if not rule.operations]) == expected
