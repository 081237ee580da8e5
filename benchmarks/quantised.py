"""Measure merges into quantised bases.

fp8, q8: the 8 GB and 4 GB bases, with rank 16 on all seven projections, beside `cp` and `sync`; the
GGUF one also beside llama-export-lora, if that is installed. Both also run beside the checkout that
$RELEASED names, if it is set. fp8 is e4m3 with a scale for each tensor; fp8-e5m2, fp8-unscaled,
fp8-rows and fp8-blocks are its other kinds, of 8 GB each.

rounding: the KL from a quantised SmolLM2-135M with an adapter beside it, to the same with it
merged, on 4 windows of WikiText-2's test text. The adapters are a rank-32 extraction of the
Instruct model, at two strengths, and those in $ADAPTERS. $WIKITEXT is as for benchmarks.shrink.
"""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks import measure, models, shrink
from benchmarks.measure import Contender
from benchmarks.merge import LARGE, LORAFOLD
from benchmarks.models import HEADS, KEY_VALUE_HEADS, Llama, Lora

OTHER_FP8 = ("fp8-e5m2", "fp8-unscaled", "fp8-rows", "fp8-blocks")


def write_fp8(folder: Path, model: Llama, case: str) -> None:
    """A block to a file. A scale for each tensor, or none, is as ComfyUI has it."""
    import json

    import torch
    from safetensors.torch import save_file

    dtype = torch.float8_e5m2 if case == "fp8-e5m2" else torch.float8_e4m3fn
    spread = models.STD if case == "fp8-unscaled" else 100
    count = max(rows * columns for rows, columns in model.projections(0).values())
    pool, homes = (torch.randn(count) * spread).clamp(-448, 448).to(dtype), {}
    for layer in range(model.layers):
        tensors, file = {}, f"model-{layer + 1:05}-of-{model.layers:05}.safetensors"
        for name, shape in model.projections(layer).items():
            tensors[f"{name}.weight"] = pool[: shape[0] * shape[1]].view(shape).clone()
            key, scales_shape = {
                "fp8-rows": ("weight_scale", (shape[0], 1)),
                "fp8-blocks": ("weight_scale_inv", [-(-side // 128) for side in shape]),
            }.get(case, ("scale_weight", ()))
            if case != "fp8-unscaled":
                tensors[f"{name}.{key}"] = torch.full(scales_shape, models.STD / spread)
        save_file(tensors, folder / file)
        homes |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def write_q8(folder: Path, model: Llama) -> None:
    import gguf
    import numpy as np

    kind, names = (
        gguf.GGMLQuantizationType.Q8_0,
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.layers),
    )
    pool = gguf.quantize(
        np.random.default_rng(0).normal(0, models.STD, (2**12, 2**10)).astype("f"), kind
    )
    writer, cache = gguf.GGUFWriter(folder / "model.gguf", "llama"), {}
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_VALUE_HEADS)
    for name, (shape, _) in model.tensors().items():
        key = names.get_name(name, (".weight",))
        if len(shape) == 1:
            writer.add_tensor(key, np.ones(shape, "f"))
        else:
            if shape not in cache:
                cache[shape] = np.resize(pool, (shape[0], shape[1] // 32 * 34))
            writer.add_tensor(key, cache[shape], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()


def speed(case: str, work: Path, scale: float, repeats: int) -> None:
    model = LARGE.scaled(scale)
    model = model if case == "q8" else replace(model, layers=round(model.layers * 2.16))
    writing = (write_q8, model) if case == "q8" else (write_fp8, model, case)
    base = models.generated(work / f"{model.name}-{case}", *writing)
    adapter, output = models.adapter(work, model, Lora()), work / "merge-output"
    copy = ["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync "$1"/*', base, output]
    merge = ["merge", base, adapter, "-o", output]
    contenders = [
        Contender("cp + sync", copy, [base], output, uses_torch=False),
        Contender("lorafold", [*LORAFOLD, *merge], [base], output),
    ]
    if released := measure.released():
        contenders.append(Contender("released", [*released, *merge], [base], output))
    if case == "q8" and (program := shutil.which("llama-export-lora")):
        file, converted = base / "model.gguf", work / "adapter.gguf"
        measure.run(
            [*LORAFOLD, "convert", adapter, "--to=gguf", "--base", file, "-o", converted, "--force"]
        )
        exported = work / "exported.gguf"
        command = [program, "-m", file, "--lora", converted, "-o", exported, "-t", "2"]
        contenders.append(
            Contender("export-lora", command, [base], exported, once=True, uses_torch=False)
        )
    title = f"{case}, {measure.size(base) / 1e9:.2g} GB"
    peers = ["cp + sync", *["released"] * bool(released)]
    measure.report(title, contenders, measure.compare(contenders, repeats), peers)


def rounding(work: Path) -> None:
    import gguf
    import torch

    import lorafold
    from benchmarks import extract

    base, tuned = extract.folders()
    model, text = shrink.load(base), Path(os.environ["WIKITEXT"]) / "wikitext2-test.txt"
    tokens = shrink.windows(base, text, 4)
    layers = {n: t.clone() for n, t in model.state_dict().items() if "_proj" in n}
    extracted = lorafold.extract(
        base, tuned, work / "layers", rank=32, only="_proj", force=True
    ).output
    adapters = [(extracted, 1.0), (extracted, 0.1)]
    adapters += [
        (path, 1.0) for path in filter(None, os.environ.get("ADAPTERS", "").split(os.pathsep))
    ]

    def quantised(kind: str):
        if kind == "fp8":
            scales = {n: t.abs().max() / 448 for n, t in layers.items()}
            codes = {n: (t / scales[n]).to(torch.float8_e4m3fn) for n, t in layers.items()}
            return codes | {n.replace("weight", "scale_weight"): s for n, s in scales.items()}
        writer, own = (
            gguf.GGUFWriter(path := work / "layers.gguf", "plain"),
            gguf.GGMLQuantizationType[kind],
        )
        for name, tensor in layers.items():
            writer.add_tensor(name, gguf.quantize(tensor.numpy(), own), raw_dtype=own)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def scores(source, adapter):
        model.load_state_dict(
            lorafold.merge(source, adapter, dtype="float32").tensors, strict=False
        )
        return model(tokens).logits.log_softmax(-1)

    rows = []
    for kind in ("fp8", "Q8_0", "Q4_0"):
        source = quantised(kind)
        for adapter in adapters:
            exact, row = scores(source, adapter), [kind, f"{Path(adapter[0]).name} × {adapter[1]}"]
            for mode in ("nearest", "stochastic"):
                output = None if kind == "fp8" else work / "merged.gguf"
                report = lorafold.merge(source, adapter, output, rounding=mode, force=True)
                other = scores(report.output or report.tensors, (adapter[0], 0))
                row += [
                    f"{(exact.exp() * (exact - other)).sum(-1).mean():.2g}",
                    f"{report.rounding.kept:.0%}",
                ]
            rows.append(row)
    header = ["Base", "Adapter", "KL, nearest", "Kept", "KL, stochastic", "Kept"]
    print(f"\n### Rounding\n\n{measure.table(header, rows)}", flush=True)


def main() -> None:
    options = measure.parse_options(__doc__, ["fp8", "q8", "rounding", *OTHER_FP8])
    print(measure.machine(["lorafold", "torch", "gguf"]), flush=True)
    for case in options.cases:
        if case == "rounding":
            measure.in_child(rounding, options.work)
        else:
            speed(case, options.work, options.scale, options.repeats)


if __name__ == "__main__":
    main()
