"""Every command, on one set of inputs that are all in one folder."""

import json

import torch

import lorafold
from lorafold.storage.hub import HubAccess
from lorafold.storage.opening import open_checkpoint
from tests.support import native, plain, widths


def save_inputs(folder):
    model = widths.transformer("llama")
    model.save_pretrained(folder / "base", max_shard_size="60kB")
    widths.tokenizer().save_pretrained(folder / "base")
    pairs = plain.factors([f"model.layers.{n}.self_attn.k_proj" for n in (0, 1)], (24, 48))
    plain.save_peft(folder / "adapter", pairs, alpha_pattern={"1.self_attn.k_proj": 2})
    lorafold.merge(folder / "base", folder / "adapter", folder / "tuned.safetensors")
    lines = (json.dumps({"text": " ".join(widths.words(90, n)), "id": n}) for n in range(4))
    (folder / "text.jsonl").write_text("\n".join(lines) + "\n")
    (folder / "text.txt").write_text("\n".join(widths.words(200)))

    native.mmpretrain(folder)
    (folder / "config.py").write_text(native.MMPRETRAIN_CONFIG)
    name = "transformer.h.0.attn.qkv"
    native.saved(folder / "lit.pth", {f"{name}.weight": plain.noise(16, 8)})
    factors, _ = native.fused(name, (8, 4, 4), (True, False, True), 8)
    native.saved(folder / "litgpt/lit_model.pth.lora", factors)
    (folder / "litgpt/model_config.yaml").write_text("n_embd: 8\nn_head: 4\nn_query_groups: 2\n")
    (folder / "litgpt/hyperparameters.yaml").write_text("lora_alpha: 3\nlora_r: 2\n")
    return folder


def run_all(inputs, out, spell=str, **options):
    """The tensors of each output. `spell` gives the name that a file has, and is to have."""

    def at(name):
        return str(inputs / spell(name))

    def to(name):
        return {"output": str(out / spell(name))}

    base, adapter, tuned = at("base"), at("adapter"), at("tuned.safetensors")
    texts = {"calibrate": [at("text.jsonl"), at("text.txt")], "windows": 4}
    assert lorafold.verify(tuned, base, adapter).faithful
    assert lorafold.inspect(adapter, base=base).fit.fits
    reports = [
        lorafold.merge(base, f"{adapter}:0.5", **to("merged"), **options),
        lorafold.merge(base, adapter, **to("merged.pth"), resume=True, **options),
        lorafold.merge(
            at("vit.pth"), at("epoch.pth"), **to("v.pth"), config=at("config.py"), **options
        ),
        lorafold.merge(at("lit.pth"), at("litgpt"), **to("lit.safetensors"), **options),
        lorafold.resize(adapter, **to("small"), rank=2, **options),
        lorafold.extract(base, tuned, **to("extracted"), rank=3, resume=True, **options),
        lorafold.combine([adapter, (adapter, -0.3)], **to("both"), **options),
        lorafold.convert(adapter, **to("adapter.gguf"), to="gguf", base=base, **options),
        lorafold.shrink(base, **to("narrow"), hidden=42, **texts, **options),
    ]
    return [_values(report.output) for report in reports]


def _values(output):
    checkpoint = open_checkpoint(output, HubAccess())
    return {name: tensor.load().clone() for name, tensor in checkpoint.tensors.items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
