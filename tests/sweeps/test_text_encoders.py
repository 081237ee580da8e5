"""Adapters of a denoiser and its text encoders, in each pipeline loader that takes both."""

import json

import pytest
import transformers
from diffusers import loaders

import lorafold
from tests.support import denoisers, plain
from tests.support import diffusers_loras as loras
from tests.support.widths import randomised

PLAIN, PROJECTED = "CLIPTextModel", "CLIPTextModelWithProjection"
XL = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
    "projection_class_embeddings_input_dim": 12,
    "transformer_layers_per_block": 2,
}
PIPELINES = {
    "StableDiffusion": ("unet", "UNet2DConditionModel", {}, [PLAIN]),
    "StableDiffusionXL": ("unet", "UNet2DConditionModel", XL, [PLAIN, PROJECTED]),
    "SD3": ("transformer", "SD3Transformer2DModel", {}, [PROJECTED, PROJECTED]),
    "Flux": ("transformer", "FluxTransformer2DModel", {}, [PLAIN]),
}

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore::UserWarning")]


def clip(name, width):
    sizes = {"hidden_size": width, "intermediate_size": 20, "projection_dim": 6, "vocab_size": 9}
    config = transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return randomised(getattr(transformers, name)(config), seed=width)


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_every_component_gets_its_weights_after_any_dialect(pipeline, use_dora, tmp_path):
    component, denoiser, settings, encoders = PIPELINES[pipeline]
    models = {component: denoisers.build(denoiser, **settings)}
    for index, (folder, name) in enumerate(
        zip(["text_encoder", "text_encoder_2"], encoders, strict=False)
    ):
        models[folder] = clip(name, 8 + 4 * index)
    tuned = {
        name: loras.trained(model, list(denoisers.layers(model)), use_dora=use_dora)
        for name, model in models.items()
    }
    adapter = loras.save(tmp_path / "adapter", **tuned)
    expected = {name: loras.fused(model) for name, model in tuned.items()}
    for name, model in models.items():
        model.save_pretrained(tmp_path / "base" / name)
    (tmp_path / "base" / "model_index.json").write_text(json.dumps(dict.fromkeys(models, ())))

    for dialect in ("diffusers", "comfy", "kohya"):
        there, back = (tmp_path / f"{dialect}-{step}.safetensors" for step in (1, 2))
        lorafold.convert(adapter, there, to=dialect)
        lorafold.convert(there, back, to="diffusers")
        loaded = loras.load(back, getattr(loaders, f"{pipeline}LoraLoaderMixin"), **models)
        lorafold.merge(tmp_path / "base", there, merged := tmp_path / dialect)
        for name, model in loaded.items():
            plain.assert_same(loras.fused(model), expected[name])
            reloaded = type(models[name]).from_pretrained(merged / name)
            plain.assert_same(reloaded.state_dict(), expected[name])
