"""ComfyUI's own loader takes every key that lorafold writes for a family, and gets its weights."""

import re

import pytest
import torch

import lorafold
from lorafold.errors import UnsupportedError
from tests.support import comfyui
from tests.support.plain import noise

pytestmark = comfyui.needs_checkout

QUICK = ("FLUX.1", "Wan")
# ComfyUI reads these families under diffusers' names too, with tables of its own.
WITH_TABLES = ("SD3", "PixArt-Alpha", "FLUX.1", "AuraFlow", "HiDream", "Qwen-Image")
# No trainer adapts these, so diffusers or kohya's dialect has no name for them.
UNUSUAL = (
    r"embed_tokens|_embedding\.weight$(?<!patch_embedding\.weight)|shared\.w|attention_bias|visual"
)
WITHOUT_KOHYA_NAME = r"text_encoders\.(llama|umt5xxl|pile_t5xl)\."


def families(names=comfyui.FAMILIES):
    cases = [pytest.param(n, marks=() if n in QUICK else pytest.mark.sweep) for n in names]
    return pytest.mark.parametrize("pipeline", cases, indirect=True)


@pytest.fixture(scope="module")
def pipeline(request):
    return comfyui.pipeline(request.param)


def saved_weights(pipeline):
    """The weights that ComfyUI's own checkpoint has, but for a scalar that it never uses."""
    saved = pipeline.loaded(pipeline.checkpoint())
    return {
        name: weight for name, weight in pipeline.weights().items() if name in saved and weight.ndim
    }


def layers(pipeline, without=UNUSUAL):
    """The weights of the linear layers and convolutions."""
    return {
        name: weight
        for name, weight in saved_weights(pipeline).items()
        if name.endswith(".weight") and weight.ndim > 1 and not re.search(without, name)
    }


def adapted(weights):
    """An adapter in ComfyUI's dialect that changes all these weights, and their new values."""
    adapter, expected = {}, {}
    for seed, (name, weight) in enumerate(weights.items()):
        stem = re.sub(r"\.(weight|bias)$", "", name)
        if name.endswith(".weight") and weight.ndim > 1:
            down = noise(2, *weight.shape[1:], seed=2 * seed)
            up = noise(len(weight), 2, *[1] * (weight.ndim - 2), seed=2 * seed + 1)
            adapter |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
            adapter[f"{stem}.alpha"] = torch.tensor(3.0)
            update = 1.5 * up.flatten(1).double() @ down.flatten(1).double()
        else:
            update = noise(*weight.shape, seed=2 * seed)
            adapter[stem + (".diff_b" if name.endswith(".bias") else ".diff")] = update
        expected[name] = (weight + update.view(weight.shape)).float()
    return adapter, expected


def differing(actual, expected):
    return [
        n for n, t in expected.items() if not torch.allclose(actual[n], t, atol=1e-4, rtol=1e-4)
    ]


def assert_applied_in_full(pipeline, adapter, expected):
    patched, logged = pipeline.patched(adapter)
    assert not logged
    assert not differing(patched, pipeline.weights() | expected)


@families()
def test_a_merged_checkpoint_is_detected_and_has_the_weights_that_comfyui_patches(pipeline):
    adapter, expected = adapted(saved_weights(pipeline))
    merged = lorafold.merge(pipeline.checkpoint(), adapter).tensors
    assert not differing(pipeline.loaded(merged), expected)
    assert_applied_in_full(pipeline, adapter, expected)


@families()
@pytest.mark.parametrize("has_base", [False, True])
def test_every_parameter_keeps_its_name_in_comfyuis_dialect(pipeline, has_base):
    adapter, expected = adapted(saved_weights(pipeline))
    report = lorafold.convert(adapter, to="comfy", base=pipeline.checkpoint() if has_base else None)
    assert_applied_in_full(pipeline, report.tensors, expected)
    assert not [warning for warning in report.warnings if "RMS norms" not in warning]


@families()
@pytest.mark.parametrize(("to", "has_base"), [("comfy", False), ("comfy", True), ("kohya", False)])
def test_layers_under_diffusers_names_are_applied_in_full(pipeline, to, has_base):
    without = UNUSUAL
    if to == "kohya":  # a language model, which a checkout of 2025 skips, is warned about below
        without += rf"|{WITHOUT_KOHYA_NAME}|transformer\.model\.|clip_h.*text_projection"
    adapter, expected = adapted(layers(pipeline, without))
    source = lorafold.convert(adapter, to="diffusers").tensors
    report = lorafold.convert(source, to=to, base=pipeline.checkpoint() if has_base else None)
    assert_applied_in_full(pipeline, report.tensors, expected)
    assert not [warning for warning in report.warnings if "will skip" in warning]


@families(WITH_TABLES)
def test_comfyuis_own_table_agrees_on_diffusers_names(pipeline):
    adapter, expected = adapted(layers(pipeline, "^text_encoders"))
    source = lorafold.convert(adapter, to="diffusers").tensors
    assert_applied_in_full(pipeline, source, expected)


@families()
def test_an_extraction_from_comfyuis_checkpoints_is_applied(pipeline):
    weights = layers(pipeline) | {n: w for n, w in saved_weights(pipeline).items() if w.ndim == 1}
    adapter, expected = adapted({n: w for n, w in weights.items() if not n.endswith(".scale")})
    base = pipeline.checkpoint()
    report = lorafold.extract(base, lorafold.merge(base, adapter).tensors, to="comfy", rank=6)
    assert_applied_in_full(pipeline, report.tensors, expected)


@families()
def test_whatever_comfyui_skips_under_kohyas_names_is_warned_about(pipeline):
    weights = saved_weights(pipeline)
    if nameless := {n: w for n, w in layers(pipeline).items() if re.match(WITHOUT_KOHYA_NAME, n)}:
        denoiser = layers(pipeline, "^text_encoders")
        with pytest.raises(UnsupportedError, match="use --to comfy"):
            lorafold.convert(adapted(denoiser | nameless)[0], to="kohya")
    weights = {n: w for n, w in weights.items() if not re.match(WITHOUT_KOHYA_NAME, n)}
    adapter, expected = adapted(weights)
    patched, _ = pipeline.patched(lorafold.convert(adapter, to="kohya").tensors)
    skipped = differing(patched, expected)
    assert not differing(patched, {name: weights[name] for name in skipped})

    anchor = layers(pipeline, "^text_encoders")  # which shows the family
    for name in {re.sub(r"\d+|bias$|weight$", "", name): name for name in skipped}.values():
        source, _ = adapted(anchor | {name: weights[name]})
        warnings = lorafold.convert(source, to="kohya", dry_run=True).warnings
        assert any(re.search("ComfyUI.* (will skip|skip )", w) for w in warnings), name


@families(["HunyuanVideo"])
@pytest.mark.parametrize("to", ["comfy", "kohya"])
def test_tencents_spelling_of_the_embedders_becomes_comfyuis(pipeline, to):
    adapter, expected = adapted(layers(pipeline, "^text_encoders"))
    for comfyuis, tencents in {
        r"(time_in|guidance_in|t_embedder)\.in_layer": r"\1.mlp.0",
        r"(time_in|guidance_in|t_embedder)\.out_layer": r"\1.mlp.2",
        r"c_embedder\.in_layer": "c_embedder.linear_1",
        r"c_embedder\.out_layer": "c_embedder.linear_2",
        r"_attn\.(qkv|proj)": r"_attn_\1",
    }.items():
        adapter = {re.sub(comfyuis, tencents, key): tensor for key, tensor in adapter.items()}
    assert pipeline.patched(adapter)[1]
    assert_applied_in_full(pipeline, lorafold.convert(adapter, to=to).tensors, expected)


@families(["AuraFlow"])
def test_auraflows_own_file_takes_an_adapter(pipeline):
    """Its makers put the denoiser under `model.`, which ComfyUI reads too."""
    base = {
        n.replace("model.diffusion_model.", "model."): t for n, t in pipeline.checkpoint().items()
    }
    adapter, expected = adapted(saved_weights(pipeline))
    assert not differing(pipeline.loaded(lorafold.merge(base, adapter).tensors), expected)
