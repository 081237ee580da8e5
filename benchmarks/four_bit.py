"""Measure uncalibrated merges that keep a 4-bit base in its format.

speed: a 4 GB base in Q4_K_M and in int4, with rank 16 on all seven projections, beside the usual
route, which is lorafold's merge into the same model as a float16 GGUF file and then
`llama-quantize Q4_K_M`. The update is about half a step, so nearly every block gets new scales; at
a tenth of the strength, nearly none does. It needs about 40 GB of disk.

errors: each GGUF type's RMS error, as a ratio to that of `llama-quantize --pure` on the same
weights. These are Gaussian, heavy-tailed, and the projections of three of SmolLM2-135M's layers.
"""

import json
import math
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.merge import LORAFOLD
from benchmarks.models import HEADS, KEY_VALUE_HEADS, Llama, Lora

MODEL = Llama(hidden=4096, mlp=14336, layers=29)
POOL_SHAPE = (2**12, 2**10)
GROUP = 128
TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "Q4_0", "Q8_0")
# The output of either route is on the disk when the clock stops.
USUAL = """
mkdir "$3" && "$0" -m lorafold merge "$1" "$2" -o "$3/f16.gguf" &&
llama-quantize "$3/f16.gguf" "$3/q.gguf" Q4_K_M "$4" && sync "$3/q.gguf"
"""


def in_whole_blocks(model: Llama) -> Llama:
    """Round the widths up to multiples of 256, without which llama.cpp uses no K-quant."""
    return replace(model, hidden=-(-model.hidden // 256) * 256, mlp=-(-model.mlp // 256) * 256)


def write_gguf(path: Path, model: Llama, tensors: dict) -> None:
    """Write arrays and their types, by key, under a header that llama-quantize accepts."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(model.layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.mlp)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_VALUE_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, (array, kind) in tensors.items():
        writer.add_tensor(key, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def by_llama_quantize(weights: dict, kind: str, folder: Path) -> dict:
    """Return the stored blocks that llama-quantize makes of each float32 matrix."""
    import gguf

    source, result = folder / "exact.gguf", folder / "quantised.gguf"
    keys = {f"blk.{layer}.ffn_up.weight": name for layer, name in enumerate(weights)}
    tensors = {key: (weights[name], None) for key, name in keys.items()}
    write_gguf(source, replace(MODEL, layers=len(keys)), tensors)
    measure.run(["llama-quantize", "--pure", source, result, kind])
    stored = gguf.GGUFReader(result).tensors
    assert {tensor.tensor_type.name for tensor in stored} == {kind}
    blocks = {keys[tensor.name]: tensor.data.copy() for tensor in stored}
    source.unlink()
    result.unlink()
    return blocks


def q4_k_m_type(key: str, layers: int) -> str:
    """Give a matrix its type in Q4_K_M, which has six bits for the head and for some layers."""
    if "attn_v" in key or "ffn_down" in key:
        layer, eighth = int(key.split(".")[1]), layers // 8
        is_wide = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
        return "Q6_K" if is_wide else "Q4_K"
    return "Q6_K" if key == "output.weight" else "Q4_K"


def write_gguf_base(folder: Path, model: Llama, is_quantised: bool) -> None:
    """Repeat one pool of normal values, in float16 or as llama-quantize stores it."""
    import gguf
    import numpy as np

    values = np.random.default_rng(0).normal(0, models.STD, POOL_SHAPE).astype("f")
    pools = {"F16": values.astype("e")}
    for kind in ("Q4_K", "Q6_K") if is_quantised else ():
        pools |= by_llama_quantize({kind: values}, kind, folder)
    names, arrays, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.layers), {}, {}
    for name, (shape, _) in model.tensors().items():
        key = names.get_name(name, (".weight",))
        if len(shape) == 1:
            tensors[key] = np.ones(shape, "f"), None
            continue
        kind = q4_k_m_type(key, model.layers) if is_quantised else "F16"
        if (kind, shape) not in arrays:
            length = shape[1] * pools[kind].shape[1] // POOL_SHAPE[1]
            arrays[kind, shape] = np.resize(pools[kind], (shape[0], length))
        tensors[key] = arrays[kind, shape], gguf.GGMLQuantizationType[kind]
    write_gguf(folder / "model.gguf", model, tensors)


def write_int4_base(folder: Path, model: Llama) -> None:
    """Write compressed-tensors' packed, symmetric int4, with a layer to a file."""
    import torch
    from safetensors.torch import save_file

    groups = torch.randn(POOL_SHAPE, generator=torch.manual_seed(0)).view(-1, GROUP) * models.STD
    scales = (groups.abs().amax(1, keepdim=True) / 7.5).bfloat16()
    nibbles = ((groups / scales).round().clamp(-8, 7) + 8).to(torch.uint8).flatten()
    words = (nibbles[0::2] | nibbles[1::2] << 4).view(torch.int32)

    def repeated(pool, *shape):
        count = math.prod(shape)
        return pool.flatten().repeat(-(-count // pool.numel()))[:count].view(shape)

    homes, others = {}, model.tensors()

    def save(tensors):
        file = f"model-{len(set(homes.values())) + 1:05}-of-{model.layers + 1:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        homes.update(dict.fromkeys(tensors, file))

    for layer in range(model.layers):
        tensors = {}
        for name, (rows, columns) in model.projections(layer).items():
            del others[f"{name}.weight"]
            tensors[f"{name}.weight_packed"] = repeated(words, rows, columns // 8)
            tensors[f"{name}.weight_scale"] = repeated(scales, rows, columns // GROUP)
            tensors[f"{name}.weight_shape"] = torch.tensor([rows, columns])
        save(tensors)
    save(
        {name: repeated(groups.bfloat16(), *shape) + mean for name, (shape, mean) in others.items()}
    )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    group = {"targets": ["Linear"], "weights": weights | {"group_size": GROUP}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    settings |= {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": model.dtype}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def speed(work: Path, scale: float, repeats: int) -> None:
    model = in_whole_blocks(MODEL.scaled(scale))
    wide = models.generated(work / f"{model.name}-f16", write_gguf_base, model, False)
    bases = {
        "Q4_K_M": models.generated(work / f"{model.name}-q4_k_m", write_gguf_base, model, True),
        "int4": models.generated(work / f"{model.name}-int4", write_int4_base, model),
    }
    adapter, output = models.adapter(work, model, Lora()), work / "merge-output"
    threads = str(len(os.sched_getaffinity(0)))
    usual = ["sh", "-c", USUAL, sys.executable, wide / "model.gguf", adapter, output, threads]
    contenders = [Contender("usual route", usual, [wide], output, once=True)]
    for kind, strength in (("Q4_K_M", 1), ("Q4_K_M", 0.1), ("int4", 1)):
        base, options = bases[kind], ["--quantize=same", "-o", output]
        command = [*LORAFOLD, "merge", base, f"{adapter}:{strength}", *options]
        contenders.append(Contender(f"{kind} at strength {strength}", command, [base], output))
    title = ", ".join(f"{kind} {measure.size(base) / 1e9:.2g} GB" for kind, base in bases.items())
    measure.report(title, contenders, measure.compare(contenders, repeats), ["usual route"])


def errors(work: Path, scale: float) -> None:
    import gguf
    import numpy as np
    import torch
    from safetensors.torch import load_file

    from benchmarks import extract
    from lorafold.models.opening import open_model
    from lorafold.storage.hub import HubAccess

    random, shape = np.random.default_rng(0), (max(64, round(2**14 * min(scale, 1))), 256)
    state = load_file(Path(extract.folders()[0]) / "model.safetensors")
    layers = [t for n, t in state.items() if "_proj" in n and n.split(".")[2] in ("0", "15", "29")]
    weights = {
        "Gaussian": random.normal(0, models.STD, shape).astype("f"),
        "Student's t, 3": (random.standard_t(3, shape) * models.STD).astype("f"),
        "SmolLM2": torch.cat([t.float().view(-1, 256)[: shape[0]] for t in layers]).numpy(),
    }
    work.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in TYPES:
        kind, row = gguf.GGMLQuantizationType[name], [name]
        for label, theirs in by_llama_quantize(weights, name, work).items():
            key, path = "template.weight", work / "template.gguf"
            write_gguf(path, MODEL, {key: (np.zeros_like(theirs), kind)})
            weight = open_model(path, HubAccess()).weights[key].in_own_format()
            target = torch.from_numpy(weights[label]).view(-1, weight.width)
            grid = weight.read(blocks := range(len(target))).grid.afresh(target, None)
            ours = weight.pack(blocks, grid, grid.nearest(target))[0].values.numpy()
            mine, other = (
                np.linalg.norm(gguf.dequantize(stored, kind).ravel() - weights[label].ravel())
                for stored in (ours, theirs)
            )
            row.append(f"{mine / other:.3f}")
            path.unlink()
        rows.append(row)
    print(
        f"\n### Error / llama-quantize's\n\n{measure.table(['Type', *weights], rows)}", flush=True
    )


def main() -> None:
    options = measure.parse_options(__doc__, ["speed", "errors"])
    if not shutil.which("llama-quantize"):
        sys.exit("llama-quantize is not on the PATH; install llama.cpp")
    print(measure.machine(["lorafold", "torch", "gguf"]), flush=True)
    for case in options.cases:
        if case == "errors":
            measure.in_child(errors, options.work, options.scale)
        else:
            speed(options.work, options.scale, options.repeats)


if __name__ == "__main__":
    main()
