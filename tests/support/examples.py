"""Tiny stand-ins for every file that an example names. A local path wins over the Hub."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

import lorafold
from tests.support import families, native, pipelines, plain, quantised, widths
from tests.support.stand_ins import save_all

SMOL = "HuggingFaceTB/SmolLM2-135M"


def save_stand_ins(root):
    for save in (language_models, diffusion_models, native_models, wan_models, save_all):
        save(root)


def save_hub_model_as_gguf(repo, path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(repo, dtype="float32")
    tokenizer = Path(hf_hub_download(repo, "tokenizer.json")).parent
    quantised.save_model(path, model, quantised.Type.Q8_0, vocabulary=tokenizer)


def language_models(root):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    model = widths.transformer("llama", num_hidden_layers=1, head_dim=64, **sizes)
    for name in (SMOL, "base", "my-llama"):
        widths.saved(model, root / name)
    quantised.save_model(root / "model-Q8_0.gguf", model, quantised.Type.Q8_0)
    shutil.copy(root / "base/model.safetensors", root / "weights.safetensors")
    shutil.copy(root / "base/config.json", root)
    for seed, name in enumerate(["my-adapter", "code", "maths"]):
        pairs = plain.factors(["model.layers.0.self_attn.k_proj"], (192, 576), 20, seed)
        plain.save_peft(root / name, pairs, base_model_name_or_path=SMOL, lora_alpha=1)
    for name in (f"{SMOL}-Instruct", "tuned"):
        lorafold.merge(root / "base", root / "code", root / name)
    for seed, name in enumerate(["sample.txt", "other.txt"]):
        (root / name).write_text(" ".join(widths.words(300, seed)))


def diffusion_models(root):
    flux, unet = pipelines.build("flux"), pipelines.build("unet")
    flux.save_pretrained(root / "flux-pipeline/transformer")
    (root / "flux-pipeline/model_index.json").write_text('{"transformer": []}')
    narrow = {name: t.to(torch.float8_e4m3fn) for name, t in flux.state_dict().items()}
    style, updates = pipelines.adapter(unet, "unet.")
    halves = {"w1": plain.noise(2, 2), "w2": plain.noise(8, 8)}
    stem = "lora_unet_double_blocks_0_img_attn_proj"
    files = {
        "flux-fp8": narrow,
        "style": pipelines.adapter(flux, "transformer.")[0],
        "noise": pipelines.adapter(flux, "transformer.", seed=1)[0],
        "lokr": {f"{stem}.lokr_{role}": half for role, half in halves.items()},
        "sdxl": unet.state_dict(),
        "sdxl-style": style,
        "mine": pipelines.plus(unet.state_dict(), updates),
    }
    for name, tensors in files.items():
        save_file(tensors, root / f"{name}.safetensors")
    for name in ("sdxl", "mine"):
        torch.save(files[name], root / f"{name}.ckpt")
    sizes = {"num_attention_heads": 16, "attention_head_dim": 72, "cross_attention_dim": 1152}
    widths.pixart(num_layers=1, **sizes).bfloat16().save_pretrained(root / "pixart-sigma")


def wan_models(root):
    for level, folder in (("high", "transformer"), ("low", "transformer_2")):
        (own := root / "wan22-pipeline" / folder).mkdir(parents=True)
        weight = plain.noise(8, 8)
        save_file({"blocks.0.attn1.to_q.weight": weight}, own / "model.safetensors")
        single = root / f"wan2.2_t2v_{level}_noise_14B.safetensors"
        save_file({"blocks.0.self_attn.q.weight": weight}, single)
        adapter = families.lora({"blocks.0.self_attn.q": (8, 8)}, "diffusion_model.")
        save_file(adapter, root / f"ink_{level}_noise.safetensors")
    index = '{"transformer": [], "transformer_2": []}'
    (root / "wan22-pipeline/model_index.json").write_text(index)


def native_models(root):
    base, pairs = native.rwkv()
    native.saved(root / "rwkv.pth", base)
    native.saved(root / "rwkv-lora.pth", native.with_loralib_keys(pairs))
    for name, base, adapter in (
        ("c_attn", "lit-llama.pth", "lit-llama-lora.pth"),
        ("qkv", "checkpoints/lit_model.pth", "out/finetune/lora/final/lit_model.pth.lora"),
    ):
        module = f"transformer.h.0.attn.{name}"
        native.saved(root / base, {f"{module}.weight": plain.noise(24, 8)})
        native.saved(root / adapter, native.fused(module, (8, 8, 8), (True, False, True), 8)[0])
    run = root / "out/finetune/lora/final"
    (run / "model_config.yaml").write_text("n_head: 2\nn_embd: 8")
    (run / "hyperparameters.yaml").write_text("lora_alpha: 4\ncheckpoint_dir: checkpoints")
    native.mmpretrain(root)
    (root / "epoch.pth").rename(root / "epoch_100.pth")
