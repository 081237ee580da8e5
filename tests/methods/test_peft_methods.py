"""PEFT's methods other than LoRA, against its forward pass with the adapter unmerged."""

import peft
import pytest
import torch
from peft import GloraConfig, IA3Config, LoHaConfig, LoKrConfig, OFTConfig

import lorafold
from lorafold.methods import registry
from tests.support import layers, models, plain, quantised

LAYER = {"target_modules": ["layer"]}
SIZES = {"r": 2, "alpha": 5, "init_weights": False}


@pytest.mark.one_case_in(7)
@pytest.mark.parametrize("feedforward", [[], ["layer"], "l.yer", "l.y"])
@pytest.mark.parametrize(
    "kind", ["linear", "no bias", "square", "oblong conv", "grouped", "conv3d"]
)
def test_ia3(tmp_path, kind, feedforward):
    config = IA3Config(**LAYER, feedforward_modules=feedforward)
    layers.assert_acts_as(kind, tmp_path, layers.train_in_peft(kind, config, tmp_path))


@pytest.mark.parametrize(
    ("kind", "a_b", "c", "d_e"),
    [
        ("linear", "lora", "lora", "constant"),
        ("linear", "vector", "vector", "vector"),
        ("linear", "constant", "none", "vector"),
        ("linear", "none", "lora", "none"),
        ("square", "lora", "none", "none"),
        ("no bias", "lora", "lora", "vector"),
    ],
)
def test_glora(tmp_path, kind, a_b, c, d_e):
    config = GloraConfig(**LAYER, r=3, config_A_B=a_b, config_C=c, config_D_E=d_e)
    layers.assert_acts_as(kind, tmp_path, layers.train_in_peft(kind, config, tmp_path))


PRODUCTS = {
    "loha": LoHaConfig(**LAYER, **SIZES, rank_dropout=0.5, module_dropout=0.5),
    "loha tucker": LoHaConfig(**LAYER, **SIZES, use_effective_conv2d=True),
    "loha patterns": LoHaConfig(
        **LAYER, **SIZES, rank_pattern={"layer": 3}, alpha_pattern={"l.*": 7}
    ),
    "lokr": LoKrConfig(**LAYER, **SIZES, rank_dropout=0.5, rank_dropout_scale=True),
    "lokr tucker": LoKrConfig(**LAYER, **SIZES, use_effective_conv2d=True, decompose_factor=2),
    "lokr both": LoKrConfig(**LAYER, **SIZES, decompose_both=True),
    "lokr whole": LoKrConfig(**LAYER, **SIZES, rank_pattern={"layer": 16}),
}


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize("kind", ["linear", "conv1d", *layers.swept("oblong conv", "grouped")])
@pytest.mark.parametrize("name", PRODUCTS)
def test_loha_and_lokr_merge_and_are_copied_exactly(tmp_path, name, kind):
    expected = layers.train_in_peft(kind, PRODUCTS[name], tmp_path)
    merged, base = (
        layers.assert_acts_as(kind, tmp_path, expected),
        layers.network(kind).state_dict(),
    )
    if (name, kind) == ("lokr whole", "conv1d"):  # PEFT's product is not that of the loaders
        with pytest.raises(lorafold.LorafoldError, match="--rank"):
            lorafold.convert(tmp_path, to="comfy", base=base)
        return
    for dialect in ("comfy", "kohya"):
        copied = lorafold.convert(tmp_path, to=dialect)
        assert copied.error == 0 and not any("lora_up" in key for key in copied.tensors)
        plain.assert_same(lorafold.merge(base, copied.tensors).tensors, merged)


def test_a_rank_that_the_config_contradicts_leaves_alpha_open(tmp_path):
    layers.train_in_peft("linear", PRODUCTS["loha"], tmp_path)
    models.edit_adapter_config(tmp_path, r=4)
    with pytest.raises(lorafold.LorafoldError, match=r"rank 4.*rank 2.*--alpha"):
        lorafold.merge(layers.network("linear").state_dict(), tmp_path)


def test_lokr_from_before_0_14_was_trained_without_its_alpha(tmp_path):
    expected = layers.train_in_peft("linear", LoKrConfig(**LAYER, **SIZES | {"alpha": 2}), tmp_path)
    models.edit_adapter_config(tmp_path, alpha=5, drop=["rank_dropout_scale", "peft_version"])
    layers.assert_acts_as("linear", tmp_path, expected)


@pytest.mark.parametrize(
    "config", [PRODUCTS["lokr whole"], GloraConfig(**LAYER), OFTConfig(**LAYER, oft_block_size=4)]
)
def test_the_keys_of_an_injected_adapter_lack_pefts_prefix_and_have_its_name(config):
    model = peft.inject_adapter_in_model(config, layers.network("linear")).eval()
    layers.move(model)
    tensors = {key: t for key, t in model.state_dict().items() if "base_layer" not in key}
    layers.assert_acts_as(
        "linear", tensors, layers.outputs(model, "linear"), config=config.to_dict()
    )


QKV = ["q_proj", "k_proj", "v_proj", "down_proj"]
IN_MODELS = {
    "oft": ("llama", OFTConfig(target_modules=QKV, oft_block_size=4)),
    "oft biases": ("llama", OFTConfig(target_modules=QKV, oft_block_size=4, bias="oft_only")),
    "ia3": ("llama", IA3Config(target_modules=QKV, feedforward_modules=["down_proj"])),
    "glora": ("llama", GloraConfig(target_modules=QKV, r=2)),
    "loha": ("llama", LoHaConfig(target_modules=QKV, **SIZES)),
    "lokr": ("llama", LoKrConfig(target_modules=QKV, **SIZES)),
    "oft tied": ("llama", OFTConfig(target_modules=["embed_tokens", "lm_head"], oft_block_size=4)),
    "ia3 conv1d": (
        "gpt2",
        IA3Config(
            target_modules=["c_attn", "attn.c_proj", "mlp.c_proj"],
            feedforward_modules=["mlp.c_proj"],
        ),
    ),
    "ia3 conv1d inputs": (
        "gpt2",
        IA3Config(target_modules=["c_proj"], feedforward_modules=["c_proj"]),
    ),
    "glora renamed": ("vit", GloraConfig(target_modules="all-linear", r=2)),
}


def trained_model(tmp_path, name):
    family, config = IN_MODELS[name]
    changes = {"attention_bias": True, "tie_word_embeddings": "tied" in name}
    base = models.save_base(tmp_path / "base", family, **(changes if family == "llama" else {}))
    return base, models.train(base, tmp_path / "adapter", config)


@pytest.mark.parametrize("name", IN_MODELS)
def test_a_model_with_the_merge_or_with_the_plain_lora_has_pefts_logits(tmp_path, name):
    base, adapter = trained_model(tmp_path, name)
    lorafold.merge(base, adapter.path, tmp_path / "out")
    models.assert_merged(tmp_path / "out", adapter)
    assert lorafold.verify(tmp_path / "out", base, adapter.path).faithful
    report = lorafold.inspect(adapter.path, base=base, spectrum=True)
    assert report.fit.fits and {module.kind for module in report.modules} == {name.split()[0]}
    lora = lorafold.convert(adapter.path, tmp_path / "lora", to="peft", base=base, rank=24)
    loaded = peft.PeftModel.from_pretrained(models.load(base, adapter.task), lora.output)
    models.assert_logits(models.logits(loaded), adapter.after, adapter.before)


@pytest.mark.parametrize("name", ["glora", *layers.swept("oft", "ia3", "lokr")])
def test_a_gguf_base_gets_it_in_its_own_order_of_rows(tmp_path, name):
    base, adapter = trained_model(tmp_path, name)
    lorafold.merge(base, (adapter.path, 0.7), tmp_path / "out")
    merged = models.load(tmp_path / "out", adapter.task)
    file = quantised.save_model(tmp_path / "base.gguf", models.load(base, adapter.task))
    lorafold.merge(file, (adapter.path, 0.7), tmp_path / "out.gguf")
    expected = quantised.in_gguf(merged.state_dict(), merged.config)
    plain.assert_same(quantised.read(tmp_path / "out.gguf")[0], expected)


@pytest.mark.parametrize("name", ["oft", *layers.swept("ia3", "glora", "loha")])
def test_a_whole_state_dict_merges_unless_it_is_merged_already(tmp_path, name):
    base, config = models.save_base(tmp_path / "base", "llama"), IN_MODELS[name][1]
    trained = models.attach(models.load(base, "CausalLM"), config)
    fields = config.to_dict()
    lorafold.merge(base, trained.state_dict(), tmp_path / "out", config=fields)
    actual = models.logits(models.reload(tmp_path / "out", "CausalLM"))
    torch.testing.assert_close(actual, models.logits(trained), rtol=0, atol=1e-4)
    trained.merge_adapter()
    with pytest.raises(lorafold.LorafoldError, match="merged twice"):
        lorafold.merge(base, trained.state_dict(), config=fields)


def test_adapters_apply_in_order_each_to_the_weight_and_bias_that_the_last_left(tmp_path):
    configs = [
        OFTConfig(**LAYER, oft_block_size=4),
        GloraConfig(**LAYER, r=2),
        IA3Config(**LAYER, feedforward_modules=[]),
        GloraConfig(**LAYER, config_C="vector"),
    ]
    adapters = [(tmp_path / str(n), strength) for n, strength in enumerate((0.5, -1, 2, 0.3))]
    expected = base = layers.network("linear").state_dict()
    for config, (folder, strength) in zip(configs, adapters, strict=True):
        layers.train_in_peft("linear", config, folder)
        full = lorafold.merge(expected, folder).tensors
        expected = {name: old.lerp(full[name], strength) for name, old in expected.items()}
    plain.assert_same(lorafold.merge(base, adapters).tensors, expected)
    reordered = {name: base[name] for name in reversed(base)}
    plain.assert_same(lorafold.merge(reordered, adapters).tensors, expected)


@pytest.mark.parametrize("name", ["oft", "lokr", *layers.swept("ia3", "glora", "loha")])
def test_a_lower_rank_reports_its_error_and_resize_names_the_command(tmp_path, name):
    base = models.save_base(tmp_path / "base", "llama")
    adapter = models.train(base, tmp_path / "adapter", IN_MODELS[name][1])
    old = models.read_tensors(base)

    def change(source):
        new = lorafold.merge(base, source).tensors
        return torch.cat([(new[k] - old[k]).flatten() for k in old if k.endswith("proj.weight")])

    exact = change(adapter.path)
    lora = lorafold.convert(adapter.path, to="comfy", base=base, rank=2)
    some = lorafold.convert(adapter.path, to="comfy", base=base, rank=24, skip="down_proj")
    for report in (lora, some):
        error = (change(report.tensors) - exact).norm() / exact.norm()
        assert report.error == pytest.approx(error.item(), rel=0.01)
    halves = [(adapter.path, 0.25), (adapter.path, 0.75)]
    combined = lorafold.combine(halves, to="comfy", base=base, rank=24)
    torch.testing.assert_close(change(combined.tensors), exact, rtol=0, atol=1e-5)
    with pytest.raises(lorafold.LorafoldError, match="lorafold convert"):
        lorafold.resize(adapter.path, rank=2, base=base)


def test_every_other_peft_type_is_refused_by_name():
    base, adapter = plain.base_tensors(), {f"{plain.PREFIX}layers.0.proj.other": plain.noise(3)}
    others = [
        kind.value for kind in peft.PeftType if not registry.method_with_peft_type(kind.value)
    ]
    assert {"BOFT", "VERA", "PROMPT_TUNING"} <= set(others)
    for name in others:
        with pytest.raises(lorafold.LorafoldError, match=f"{name} is not a method that lorafold"):
            lorafold.merge(base, adapter, config={"peft_type": name})


def test_the_biases_that_a_method_changes_can_be_skipped_alone(tmp_path):
    model = models.build("llama", attention_bias=True)
    base = {name: torch.randn_like(tensor) for name, tensor in model.state_dict().items()}
    config = IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    models.attach(model, config).save_pretrained(tmp_path)
    whole, report = (lorafold.merge(base, tmp_path, skip=skip) for skip in (None, "bias"))
    biases = [name for name in base if name.endswith("v_proj.bias")]
    assert len(report.skipped) == len(biases) > 0
    assert not any(torch.equal(whole.tensors[name], base[name]) for name in biases)
    plain.assert_same(report.tensors, whole.tensors | {name: base[name] for name in biases})
