"""Time merges into a generated full-size SDXL single file, and the planning of a FLUX merge.

The shapes are those of diffusers' and transformers' own models, built without weights. lorafold is
timed until its output is on the disk, and so is `cp`.
"""

import math
import subprocess
import sys
from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.merge import LORAFOLD
from benchmarks.models import Noise

BASE, ADAPTER, RANK = "model.safetensors", "adapter.safetensors", 32
KINDS = ("locon", "lokr", "loha", "dora")
PLAN = """
import sys, time, lorafold
lorafold.merge
start = time.perf_counter()
report = lorafold.merge(*sys.argv[1:], dry_run=True)
print(f"Planning {len(report.modules)} modules: {time.perf_counter() - start:.2f} s")
"""


def sdxl_shapes(scale: float) -> dict[str, dict[str, tuple[int, ...]]]:
    """By the prefix that kohya gives each component, under diffusers' names."""
    import torch
    from diffusers import UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel

    def depth(count: int) -> int:
        return max(1, round(count * scale))

    def clip(width: int, layers: int) -> CLIPTextModel:
        sizes = {"intermediate_size": 4 * width, "num_attention_heads": width // 64}
        return CLIPTextModel(
            CLIPTextConfig(hidden_size=width, num_hidden_layers=depth(layers), **sizes)
        )

    with torch.device("meta"):
        unet = UNet2DConditionModel(
            block_out_channels=(320, 640, 1280),
            down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2),
            up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"),
            transformer_layers_per_block=(1, depth(2), depth(10)),
            attention_head_dim=(5, 10, 20),
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
        parts = {"lora_unet_": unet, "lora_te1_": clip(768, 12), "lora_te2_": clip(1280, 32)}
    return {
        prefix: {name: tuple(t.shape) for name, t in part.state_dict().items()}
        for prefix, part in parts.items()
    }


def original(name_table, shapes: dict[str, tuple[int, ...]], prefix: str) -> dict[str, Noise]:
    tensors = {}
    for name, shape in shapes.items():
        module, _, ending = name.rpartition(".")
        mapping, part = name_table.from_diffusers(name_table.resolve(module).parts[0])
        rows = shape[0] // mapping.shares[part] * sum(mapping.shares)
        key = f"{mapping.original}.{ending}".replace("in_proj.", "in_proj_")
        tensors[prefix + key] = Noise((rows, *shape[1:]))
    return tensors


def write_sdxl(folder: Path, scale: float) -> None:
    from lorafold.architectures.core import text_encoders
    from lorafold.architectures.core.detection import DetectedLayout

    unet, first, second = sdxl_shapes(scale).values()
    tensors = original(DetectedLayout(unet, True).name_table, unet, "model.diffusion_model.")
    tensors |= {f"conditioner.embedders.0.transformer.{n}": Noise(s) for n, s in first.items()}
    tensors |= original(text_encoders.NAME_TABLE, second, "conditioner.embedders.1.model.")
    tensors["first_stage_model.weight"] = Noise((round(83_653_863 * scale),))  # as large as the VAE
    models.write_safetensors(folder / BASE, tensors, "float16")


def factors(kind: str, outs: int, ins: int, kernel: tuple[int, ...]) -> dict[str, Noise]:
    ones, width = [1] * len(kernel), ins * math.prod(kernel)
    if kind == "lokr":
        return {"lokr_w1": Noise((8, 8)), "lokr_w2": Noise((outs // 8, ins // 8, *kernel))}
    if kind == "loha":
        shapes = {"a": (outs, RANK), "b": (RANK, width)}
        return {f"hada_w{n}_{p}": Noise(shape) for n in "12" for p, shape in shapes.items()}
    pair = {
        "lora_down.weight": Noise((RANK, ins, *kernel)),
        "lora_up.weight": Noise((outs, RANK, *ones)),
    }
    if kind == "dora":
        pair["dora_scale"] = Noise((outs, 1, *ones), models.STD * math.sqrt(width))
    return pair


def write_adapter(
    folder: Path, components: dict[str, dict[str, tuple[int, ...]]], kind: str
) -> None:
    """On every linear and convolutional layer in a block."""
    tensors = {}
    for prefix, shapes in components.items():
        for name, shape in shapes.items():
            if len(shape) > 1 and ("block" in name or ".layers." in name):
                stem = prefix + name.removesuffix(".weight").replace(".", "_")
                own = factors(kind, *shape[:2], shape[2:]) | {"alpha": Noise((), RANK / 2)}
                tensors |= {f"{stem}.{role}": tensor for role, tensor in own.items()}
    models.write_safetensors(folder / ADAPTER, tensors, "float16")


def write_flux(folder: Path) -> None:
    """A diffusers-named adapter, and a base in the original layout whose values are a hole."""
    import torch
    from diffusers import FluxTransformer2DModel

    from lorafold.architectures import flux
    from lorafold.storage import safetensors
    from lorafold.storage.dtypes import DTYPES
    from lorafold.storage.shards import Contents
    from lorafold.storage.tensors import TensorSpec

    with torch.device("meta"):
        state = FluxTransformer2DModel(guidance_embeds=True).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    write_adapter(folder, {"lora_transformer_": shapes}, "locon")
    tensors = original(flux.NAME_TABLE, shapes, "")
    plan = safetensors.plan(
        Contents({n: TensorSpec(DTYPES["bfloat16"], t.shape) for n, t in tensors.items()})
    )
    with (folder / BASE).open("wb") as file:
        file.write(next(iter(plan.frame({})))[1])
        file.truncate(plan.size_bytes)


def sdxl(work: Path, kinds: list[str], scale: float, repeats: int) -> None:
    base = models.generated(work / f"sdxl-{scale}", write_sdxl, scale) / BASE
    shapes, output = measure.in_child(sdxl_shapes, scale), work / "merge-output.safetensors"
    copy = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"', base, output]
    contenders = [Contender("cp + sync", copy, [base], output, uses_torch=False)]
    for kind in kinds:
        adapter = models.generated(work / f"sdxl-{scale}-{kind}", write_adapter, shapes, kind)
        command = [*LORAFOLD, "merge", "--quiet", base, adapter / ADAPTER, "-o", output]
        contenders.append(Contender(kind, command, [base, adapter], output))
    samples = measure.compare(contenders, repeats)
    measure.report(f"SDXL, {measure.size(base) / 1e9:.2g} GB", contenders, samples, ["cp + sync"])


def main() -> None:
    options = measure.parse_options(__doc__, [*KINDS, "planning"])
    print(measure.machine(["lorafold", "torch"]), flush=True)
    if kinds := [case for case in options.cases if case in KINDS]:
        sdxl(options.work, kinds, options.scale, options.repeats)
    if "planning" in options.cases:
        folder = models.generated(options.work / "flux-planning", write_flux)
        for _ in range(options.repeats):
            subprocess.run(
                [sys.executable, "-c", PLAN, folder / BASE, folder / ADAPTER], check=True
            )


if __name__ == "__main__":
    main()
