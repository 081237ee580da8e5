"""A method that is only listed merges, verifies and converts, whatever its formula."""

import json
from dataclasses import dataclass

import peft
import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.methods import registry
from lorafold.methods.adalora import AdaLora
from lorafold.methods.matrices import LazyMatrix
from lorafold.methods.method import AdapterMethod
from lorafold.methods.transforms import WeightFunction
from lorafold.methods.updates import FullRankUpdate
from tests.support import models, plain


@dataclass(frozen=True)
class Mixing(WeightFunction):
    """Mixes the rows, as OFT does, and so needs all of them."""

    kind = "mixing"
    mixer: LazyMatrix

    @property
    def shape(self):
        return self.mixer.shape[0], None

    def apply(self, weight, rows, precision):
        return self.mixer.load(precision) @ weight


@dataclass(frozen=True)
class Sine(FullRankUpdate):
    kind = "sine"
    angles: LazyMatrix

    @property
    def shape(self):
        return self.angles.shape

    def to_dense(self, precision):
        return self.angles.load(precision).sin()


def method(kind, role):
    def read(tensors, settings):
        return kind(LazyMatrix.of(tensors[role]))

    return AdapterMethod(name=kind.kind, read=read, endings={role: rf"\.{role}"})


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    added = (method(Mixing, "mixer"), method(Sine, "angles"))
    monkeypatch.setattr(registry, "METHODS", (*registry.METHODS, *added))


@pytest.mark.parametrize(
    ("family", "outputs", "inputs"), [("bart", "v_proj", "fc2"), ("gpt2", "c_attn", "c_fc")]
)
def test_ia3_from_peft_is_merged_with_its_biases(tmp_path, family, outputs, inputs):
    base = models.save_base(tmp_path / "base", family)
    config = peft.IA3Config(
        target_modules=[outputs, inputs], feedforward_modules=[inputs], init_ia3_weights=False
    )
    before = models.logits(model := models.load(base, task := models.FAMILIES[family][0]))
    trained = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for name, parameter in trained.named_parameters():
            if "ia3_l" in name:
                parameter.copy_(1 + plain.noise(*parameter.shape) / 2)
    trained.save_pretrained(adapter := tmp_path / "adapter")
    report = lorafold.merge(base, adapter, tmp_path / "out")
    models.assert_logits(
        models.logits(models.reload(tmp_path / "out", task)), models.logits(trained), before
    )
    assert {module.kind for module in report.modules} == {"ia3"}
    assert any(module.name.endswith(".bias") for module in report.modules)
    assert lorafold.verify(tmp_path / "out", base, adapter).faithful
    assert not lorafold.verify(base, base, adapter).faithful


NAME, OUT, IN = "layers.1.proj", plain.OUT, plain.IN
FORMULAS = {
    "ia3_l": (plain.noise(OUT, 1), lambda tensor, weight: tensor * weight),
    "mixer": (plain.noise(OUT, OUT), lambda tensor, weight: tensor @ weight),
    "angles": (plain.noise(OUT, IN, seed=9), lambda tensor, weight: weight + tensor.sin()),
}
each_method = pytest.mark.parametrize("role", FORMULAS)


def applied(role, base, strength=1.0):
    (tensor, formula), weight = FORMULAS[role], base[f"{NAME}.weight"].double()
    return base | {f"{NAME}.weight": weight.lerp(formula(tensor.double(), weight), strength)}


@each_method
def test_a_strength_scales_the_change_of_the_weight_that_earlier_adapters_left(role, tmp_path):
    base, pairs = plain.base_tensors(), plain.factors([NAME])
    first = plain.save_peft(tmp_path / "first", pairs)
    merged = lorafold.merge(base, [first, ({f"{NAME}.{role}": FORMULAS[role][0]}, 0.3)]).tensors
    plain.assert_same(merged, applied(role, plain.merged(base, pairs), 0.3))


@each_method
def test_it_becomes_plain_lora_only_with_a_rank(role):
    base, adapter = plain.base_tensors(), {f"{NAME}.{role}": FORMULAS[role][0]}
    with pytest.raises(lorafold.LorafoldError, match="pass --rank"):
        lorafold.convert(adapter, to="comfy", base=base)
    lora = lorafold.convert(adapter, to="comfy", base=base, rank=IN)
    plain.assert_same(lorafold.merge(base, lora.tensors).tensors, applied(role, base), 1e-4)


def test_a_function_of_the_weight_is_not_rewritten_without_the_base(tmp_path):
    adapter = {f"{NAME}.mixer": FORMULAS["mixer"][0]}
    with pytest.raises(lorafold.LorafoldError, match="depends on the base"):
        lorafold.convert(adapter, to="comfy", rank=2)
    with pytest.raises(lorafold.LorafoldError, match="lorafold convert"):
        lorafold.resize(adapter, rank=2, base=plain.base_tensors())


def test_a_peft_folder_of_another_method_is_reduced_and_not_copied(tmp_path):
    (folder := tmp_path / "ia3").mkdir()
    save_file(
        {f"{plain.PREFIX}{NAME}.ia3_l": FORMULAS["ia3_l"][0]}, folder / "adapter_model.safetensors"
    )
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    base = plain.base_tensors()
    report = lorafold.convert(folder, tmp_path / "lora", to="peft", base=base, rank=IN)
    assert models.read_config(tmp_path / "lora", "adapter_config.json")["peft_type"] == "LORA"
    plain.assert_same(lorafold.merge(base, report.output).tensors, applied("ia3_l", base), 1e-4)


def test_a_size_that_the_method_knows_has_to_fit():
    with pytest.raises(lorafold.LorafoldError, match="does not fit"):
        lorafold.merge(plain.base_tensors(), {f"{NAME}.ia3_l": plain.noise(OUT + 1, 1)})


def read_gated(tensors, settings):
    return AdaLora.of(tensors["up"], tensors["down"], tensors["bias"])


@pytest.fixture
def gated(monkeypatch):
    """A variant with LoRA's own keys and roles, and a gate under a role that others use too."""
    endings = {"up": r"\.lora_B\.weight", "down": r"\.lora_A\.weight", "bias": r"\.gate"}
    method = AdapterMethod(
        name="Gated LoRA",
        read=read_gated,
        endings=endings,
        peft_type="GATED",
        peft_endings=endings,
        peft_alpha="gate_alpha",
    )
    monkeypatch.setattr(registry, "METHODS", (*registry.METHODS, method))
    (up, down), gate = plain.factors([NAME])[NAME], plain.noise(plain.RANK, 1)
    return {NAME: (up, down)}, {f"{NAME}.gate": gate}, {NAME: (up, gate * down)}


def test_a_method_may_share_roles_and_endings_with_lora(gated):
    (pairs, gates, meant), base = gated, plain.base_tensors()
    (up, down), alpha = pairs[NAME], {f"{NAME}.alpha": torch.tensor(plain.ALPHA)}
    lora = {f"{NAME}.lora_B.weight": up, f"{NAME}.lora_A.weight": down} | alpha
    plain.assert_same(lorafold.merge(base, lora).tensors, plain.merged(base, pairs))
    resized = lorafold.resize(lora | gates, rank=plain.RANK).tensors
    assert resized.keys().isdisjoint(gates)
    for adapter in (lora | gates, resized):
        plain.assert_same(lorafold.merge(base, adapter).tensors, plain.merged(base, meant), 1e-4)


def test_in_a_peft_folder_a_method_has_its_own_alpha_and_none_of_loras(gated, tmp_path):
    (pairs, gates, meant), base = gated, plain.base_tensors()
    own = plain.save_peft(tmp_path / "own", pairs, gates, peft_type="GATED", gate_alpha=12)
    plain.assert_same(lorafold.merge(base, own).tensors, plain.merged(base, meant, 12 / plain.RANK))
    with pytest.raises(lorafold.LorafoldError, match=r"has no gate_alpha.*--alpha"):
        lorafold.merge(base, plain.save_peft(tmp_path / "open", pairs, gates, peft_type="GATED"))
    with pytest.raises(lorafold.LorafoldError, match="config is not Gated LoRA's"):
        lorafold.merge(base, plain.save_peft(tmp_path / "lora", pairs, gates))
    lora = plain.save_peft(tmp_path / "plain", pairs)
    plain.assert_same(lorafold.merge(base, lora).tensors, plain.merged(base, pairs))
