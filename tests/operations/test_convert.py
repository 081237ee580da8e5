"""Converted adapters in the real libraries, and through any chain of dialects."""

import diffusers
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import models, native, pipelines, plain
from tests.support.widths import randomised

DIALECTS = ("peft", "diffusers", "kohya", "comfy")


def fused(model):
    """The weights of a diffusers model, with the adapter that it has loaded."""
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.merge()
    state = model.state_dict()
    return {name.replace(".base_layer", ""): t for name, t in state.items() if "lora_" not in name}


@pytest.mark.slow_except("flux")
@pytest.mark.parametrize("family", pipelines.MODELS)
def test_diffusers_and_peft_apply_the_same_update(family, tmp_path):
    base = pipelines.build(family).state_dict()
    prefix = "unet" if family == "unet" else "transformer"
    source, updates = pipelines.adapter(pipelines.build(family), f"{prefix}.")
    comfy = lorafold.convert(source, to="comfy", base=base).tensors
    lorafold.convert(comfy, tmp_path / "a.safetensors", to="diffusers", base=base)
    lorafold.convert(comfy, tmp_path / "peft", to="peft", base=base)
    expected = pipelines.plus(base, updates)

    in_peft = peft.PeftModel.from_pretrained(pipelines.build(family), tmp_path / "peft")
    plain.assert_same(in_peft.merge_and_unload().state_dict(), expected)
    if family != "pixart":  # which diffusers gives no loader
        model = pipelines.build(family)
        model.load_lora_adapter(tmp_path, weight_name="a.safetensors", prefix=prefix)
        plain.assert_same(fused(model), expected)


@pytest.mark.slow_except("sd3")
@pytest.mark.parametrize("family", ["sd3", "wan", "unet"])
def test_original_names_are_those_that_diffusers_reads(family):
    """A replacement of every tensor, in ComfyUI's dialect, is the model in its original layout."""
    model = pipelines.build(family)
    state = model.state_dict()
    keys = {name: name.removesuffix(".weight").replace(".bias", ".diff_b") for name in state}
    diffs = {f"unet.{k}{'' if 'diff_b' in k else '.diff'}": state[n] for n, k in keys.items()}
    original = {}
    for key, tensor in lorafold.convert(diffs, to="comfy", base=state).tensors.items():
        name = key.removeprefix("diffusion_model.").replace(".diff_b", ".bias")
        is_bare = name.endswith(("modulation.diff", "pos_embed.diff"))
        original[name.replace(".diff", "" if is_bare else ".weight")] = tensor
    plain.assert_same(pipelines.from_original(family, original, model), state)

    source, updates = pipelines.adapter(model, "transformer.")
    merged = lorafold.merge(original, source).tensors
    plain.assert_same(
        pipelines.from_original(family, merged, model), pipelines.plus(state, updates)
    )


@pytest.mark.slow
@settings(max_examples=15)
@given(
    st.sampled_from(["flux", "wan", "unet"]),
    st.lists(st.sampled_from(DIALECTS), min_size=2, max_size=4),
    st.integers(0, 6),
)
def test_any_chain_of_dialects_keeps_the_update(tmp_path_factory, family, chain, seed):
    model, folder = pipelines.build(family), tmp_path_factory.mktemp("chain")
    state = model.state_dict()
    source, updates = pipelines.adapter(
        model, "transformer.", chosen=lambda name: sum(name.encode()) % 7 != seed, seed=seed
    )
    for step, to in enumerate(chain):
        report = lorafold.convert(
            source, folder / str(step), to=to, base=state if family == "unet" else None
        )
        source = report.output
        assert report.error < 1e-6
    plain.assert_same(lorafold.merge(state, source).tensors, pipelines.plus(state, updates))


def test_a_fused_pair_comes_back_bit_for_bit():
    stem = "lora_unet_single_blocks_0_linear1"
    factors = {"lora_down.weight": plain.noise(4, 16), "lora_up.weight": plain.noise(112, 4)}
    source = {f"{stem}.{role}": tensor.bfloat16() for role, tensor in factors.items()}
    source[f"{stem}.alpha"] = torch.tensor(4.0)
    split = lorafold.convert(source, to="diffusers").tensors
    assert len(split) == 8
    torch.testing.assert_close(lorafold.convert(split, to="kohya").tensors, source, rtol=0, atol=0)


@pytest.mark.slow
def test_a_pipeline_loads_text_encoders_and_dora(tmp_path):
    config = transformers.CLIPTextConfig(
        hidden_size=12,
        intermediate_size=20,
        num_attention_heads=2,
        num_hidden_layers=1,
        vocab_size=9,
    )
    encoder, unet = randomised(transformers.CLIPTextModel(config)), pipelines.build("unet")
    base = {f"unet.{n}": t.clone() for n, t in unet.state_dict().items()}
    base |= {f"text_encoder.{n}": t.clone() for n, t in encoder.state_dict().items()}
    source = pipelines.adapter(unet, "unet.")[0]
    for name, layer in pipelines.layers(unet).items():
        source[f"unet.{name}.dora_scale"] = 1 + layer.weight.flatten(1)[:, :1].detach().abs()
    source |= pipelines.adapter(encoder, "text_encoder.")[0]
    for name, layer in pipelines.layers(encoder).items():
        source[f"text_encoder.{name}.dora_scale"] = 1 + layer.weight[:, :1].detach().abs()
    kohya = lorafold.convert(source, to="kohya").tensors
    assert "lora_te_text_model_encoder_layers_0_mlp_fc1.alpha" in kohya
    lorafold.convert(kohya, tmp_path / "a.safetensors", to="diffusers")
    pipeline = diffusers.StableDiffusionPipeline(
        None, encoder, None, unet, diffusers.DDIMScheduler(), None, None, None, False
    )
    pipeline.load_lora_weights(tmp_path / "a.safetensors")
    actual = {f"unet.{name}": tensor for name, tensor in fused(unet).items()}
    actual |= {f"text_encoder.{name}": tensor for name, tensor in fused(encoder).items()}
    plain.assert_same(actual, lorafold.merge(base, source).tensors)
    with pytest.raises(LorafoldError, match=r"several models.*--only text_encoder"):
        lorafold.convert(kohya, to="peft")
    lorafold.convert(kohya, tmp_path / "peft", to="peft", only="text_encoder")
    wrapped = peft.PeftModel.from_pretrained(randomised(type(encoder)(config)), tmp_path / "peft")
    plain.assert_same(wrapped.merge_and_unload().state_dict(), fused(encoder))


@pytest.mark.parametrize("kind", ["loha", "lokr", "dora"])
def test_a_wide_update_becomes_its_best_plain_lora(kind):
    name, noise = "diffusion_model.blocks.0.q", plain.noise
    own = {
        "loha": {
            f"hada_w{n}_{p}": noise(*s, seed=n)
            for n in (1, 2)
            for p, s in {"a": (12, 3), "b": (3, 10)}.items()
        },
        "lokr": {"lokr_w1": noise(3, 2), "lokr_w2": noise(4, 5, seed=1)},
        "dora": {
            "lora_up.weight": noise(12, 3),
            "lora_down.weight": noise(3, 10),
            "dora_scale": 3 + noise(1, 10),
        },
    }[kind] | {"alpha": torch.tensor(1.5)}
    source, base = (
        {f"{name}.{k}": t for k, t in own.items()},
        {"blocks.0.q.weight": noise(12, 10, seed=5)},
    )

    def effect(adapter):
        return (
            lorafold.merge(base, adapter).tensors["blocks.0.q.weight"] - base["blocks.0.q.weight"]
        ).double()

    with pytest.raises(LorafoldError, match="--rank or --max-error"):
        lorafold.convert(source, to="diffusers")
    report = lorafold.convert(source, to="diffusers", rank=4, base=base)
    values = torch.linalg.svdvals(effect(source))
    assert report.error == pytest.approx(float(values[4:].norm() / values.norm()), rel=1e-4)
    assert (effect(report.tensors) - effect(source)).norm() == pytest.approx(
        float(values[4:].norm()), rel=1e-4
    )
    within = lorafold.convert(source, to="kohya", max_error=report.error * 1.001, base=base)
    assert within.modules[0].rank == 4


def test_the_base_is_asked_for_only_where_names_need_it():
    pair = {"lora_down.weight": plain.noise(2, 6), "lora_up.weight": plain.noise(8, 2)}
    source = {f"lora_unet_net_0_to_q.{role}": tensor for role, tensor in pair.items()}
    with pytest.raises(
        LorafoldError, match=r"where the dots belong in the name net_0_to_q.*--base"
    ):
        lorafold.convert(source, to="comfy")
    report = lorafold.convert(source, to="comfy", base={"net.0.to_q.weight": plain.noise(8, 6)})
    assert report.modules[0].name == "diffusion_model.net.0.to_q"
    shared = {f"transformer.transformer_blocks.0.attn.to_q.{r}": t for r, t in pair.items()}
    assert lorafold.convert(shared, to="peft").error < 1e-6
    with pytest.raises(LorafoldError, match=r"FLUX or SD3 or Qwen-Image.*--base"):
        lorafold.convert(shared, to="kohya")


def test_bundled_embeddings_are_reported_and_carried(tmp_path, cli):
    model, key = pipelines.build("flux"), "bundle_emb.style.emb_params"
    source = pipelines.adapter(model, "transformer.")[0] | {key: plain.noise(2, 12)}
    save_file(source, path := tmp_path / "a.safetensors", {"modelspec.title": "A"})
    merged = lorafold.merge(model.state_dict(), path)
    assert merged.left_out == (key,)
    assert key in merged.warnings[0]
    assert key in lorafold.resize(path, rank=1).tensors
    assert key in cli("convert", path, "--to=kohya", "-o", tmp_path / "k.safetensors").out
    assert safe_open(tmp_path / "k.safetensors", "pt").metadata()["modelspec.title"] == "A"
    lorafold.convert(path, tmp_path / "d", to="diffusers")
    assert torch.equal(load_file(tmp_path / "d" / "bundle_emb.safetensors")[key], source[key])


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("llama", ["q_proj", "embed_tokens"], {"use_rslora": True, "rank_pattern": {"q_proj": 2}}),
        ("llama", ["q_proj"], {"init_lora_weights": "pissa"}),
        ("gpt2", ["c_attn", "c_proj"], {}),
    ],
)
def test_a_language_model_adapter_survives_kohya(family, targets, options, tmp_path):
    base = models.save_base(tmp_path / "base", family)
    adapter = models.train(base, tmp_path / "adapter", models.lora(targets, **options))
    lorafold.convert(adapter.path, tmp_path / "k.safetensors", to="kohya", base=base)
    lorafold.convert(tmp_path / "k.safetensors", tmp_path / "back", to="peft", base=base)
    states = [
        peft.PeftModel.from_pretrained(
            transformers.AutoModelForCausalLM.from_pretrained(base), path
        )
        .merge_and_unload()
        .state_dict()
        for path in (tmp_path / "back", adapter.path)
    ]
    plain.assert_same(*states)


def test_peft_loads_a_native_adapter_with_its_trained_tensors(tmp_path):
    def build():
        layers = {"qkv": torch.nn.Linear(8, 24), "norm": torch.nn.LayerNorm(8)}
        return randomised(torch.nn.ModuleDict(layers))

    adapter, blocks = native.fused("qkv", [8] * 3, [1, 0, 1], 8, rank=3)
    trained = {"qkv.bias": plain.noise(24), "norm.weight": plain.noise(8)}
    lorafold.convert(adapter | trained, tmp_path / "p", to="peft", alpha=6, fused_parts="1,0,1")
    merged = peft.PeftModel.from_pretrained(build(), tmp_path / "p").merge_and_unload()
    expected = pipelines.plus(build().state_dict() | trained, {"qkv.weight": 2 * torch.cat(blocks)})
    plain.assert_same(merged.state_dict(), expected)
    with pytest.raises(LorafoldError, match="--alpha"):
        lorafold.convert(adapter, to="peft", fused_parts="1,0,1")


@pytest.mark.parametrize("to", ["kohya", "comfy"])
def test_two_transformers_never_share_a_prefix(to):
    model = pipelines.build("wan")
    first, _ = pipelines.adapter(model, "transformer.", chosen=lambda name: "blocks.0" in name)
    second, _ = pipelines.adapter(model, "transformer_2.", chosen=lambda name: "blocks.1" in name)
    with pytest.raises(lorafold.LorafoldError, match="two transformers"):
        lorafold.convert(first | second, to=to)
    parts = [lorafold.convert(first | second, to=to, only=n) for n in ("denoiser", "transformer_2")]
    assert [len(part.tensors) for part in parts] == [len(first), len(second)]
    assert ["low-noise" in "".join(part.warnings) for part in parts] == [False, True]


def test_a_peft_folder_that_stays_one_is_checked_and_names_what_it_drops(job):
    (job.adapter / "optimizer.pt").touch()
    assert lorafold.convert(job.adapter, job.out, to="peft", base=job.base).left_out == (
        "optimizer.pt",
    )
    with pytest.raises(lorafold.LorafoldError, match="nothing in"):
        lorafold.convert(job.adapter, to="peft", base={"other.weight": torch.ones(2, 2)})


@pytest.mark.parametrize("selection", [{"skip": "nothing"}, {"only": "."}])
def test_a_selection_that_takes_every_module_changes_no_file(job, tmp_path, selection):
    (job.adapter / "README.md").write_text("my card")
    lorafold.convert(job.adapter, tmp_path / "usual", to="peft")
    report = lorafold.convert(job.adapter, job.out, to="peft", **selection)
    ours, usual = plain.listing(job.out), plain.listing(tmp_path / "usual")
    (weights,) = (name for name in usual if ours[name] != usual[name])  # its recipe differs
    plain.assert_same(load_file(job.out / weights), load_file(tmp_path / "usual" / weights), 0)
    assert ours.keys() == usual.keys()
    assert (job.out / "README.md").read_text() == "my card"
    assert any("no effect" in warning for warning in report.warnings) == ("skip" in selection)
