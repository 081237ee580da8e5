"""Measure `lorafold shrink`.

pixart: `slice` on a generated PixArt-Sigma-XL, beside a script that loads everything, slices and
saves. Both are timed until their output is on the disk.

hidden, mlp: perplexity and CPU time on SmolLM2-135M, beside the leading slice and Minitron's
selection by activations. Every result is reloaded by transformers and scored in float32 on the
first 16 windows of 256 tokens of WikiText-2's test text. These need the Hub, and the texts
wikitext2-valid.txt and wikitext2-test.txt in the folder that $WIKITEXT names.

heal-hidden, heal-mlp, heal-blocks: the same two cuts with --heal auto, and the second once more by
block. They are also scored on as many windows of Python's argparse.py, which nothing is fitted to.

depth: the memory of `rotate` on a generated Llama of 32 blocks, beside one of 4. It takes
SmolLM2's tokenizer, and 8 windows of the validation text.
"""

import argparse
import json
import os
import resource
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.merge import LORAFOLD

WEIGHTS = "diffusion_pytorch_model.safetensors"
SCRIPT = """
import os, sys, torch
from safetensors.torch import load_file, save_file

sizes = {1152: 1024, 4 * 1152: 4 * 1024, 6 * 1152: 6 * 1024}
weights = load_file(sys.argv[1])
for name, tensor in weights.items():
    kept = tuple(slice(sizes.get(length)) for length in tensor.shape)
    weights[name] = tensor[kept].half().contiguous()
save_file(weights, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""
MODEL = "HuggingFaceTB/SmolLM2-135M"
SIZES = {"hidden": 513, "mlp": 1152}
HEALED = {f"heal-{name}": [f"--{name}", size, "--heal-by", "model"] for name, size in SIZES.items()}
HEALED["heal-blocks"] = ["--mlp", SIZES["mlp"], "--heal-by", "block"]
WINDOW, CALIBRATED, EVALUATED = 256, 32, 16


def write_pixart(folder: Path, layers: int) -> None:
    import torch
    from diffusers import PixArtTransformer2DModel

    with torch.device("meta"):
        model = PixArtTransformer2DModel(
            num_layers=layers, caption_channels=4096, use_additional_conditions=False
        )
    model.save_config(folder)
    tensors = {name: models.Noise(tuple(t.shape)) for name, t in model.state_dict().items()}
    models.write_safetensors(folder / WEIGHTS, tensors, "float32")


def pixart(work: Path, scale: float, repeats: int) -> None:
    layers = max(1, round(28 * scale))
    source = models.generated(work / f"pixart-{layers}", write_pixart, layers)
    folder, file = work / "shrink-output", work / "shrink-output.safetensors"
    ours = [*LORAFOLD, "shrink", source, "-o", folder, "--hidden", "1024", "--dtype", "float16"]
    contenders = [
        Contender("lorafold", ours, [source], folder),
        Contender("script", [sys.executable, "-c", SCRIPT, source / WEIGHTS, file], [source], file),
    ]
    title = f"PixArt-Sigma-XL, {measure.size(source) / 1e9:.2g} GB"
    measure.report(title, contenders, measure.compare(contenders, repeats), ["script"])


def windows(source: Path, text: Path, count: int):
    import torch
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(source)(text.read_text())["input_ids"]
    return torch.tensor(tokens[: count * WINDOW]).view(count, WINDOW)


def load(folder: Path):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32").requires_grad_(False)


def score(folder: Path, source: Path, text: Path) -> float:
    model, batches = load(folder), windows(source, text, EVALUATED).split(2)
    return (sum(model(b, labels=b).loss for b in batches) / len(batches)).exp().item()


def prepare(texts: Path, opening: Path) -> Path:
    """Downloads the model, and writes the first 32 windows of the validation text."""
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    first = windows(source, texts / "wikitext2-valid.txt", CALIBRATED).flatten()
    opening.write_text(AutoTokenizer.from_pretrained(source).decode(first))
    return source


def write_peer(source: Path, output: Path, case: str, opening: Path | None) -> None:
    """The leading channels or units, or with a text those that Minitron's score picks."""
    import torch

    model, scores = load(source), {}

    def add(key: str, values: torch.Tensor) -> None:
        scores[key] = scores.get(key, 0) + values.abs().mean(1).square().sum(0)

    for name, module in model.named_modules():
        if case == "hidden" and name.endswith("norm"):
            module.register_forward_hook(lambda _, x, y, name=name: add(name, y))
        elif case == "mlp" and name.endswith("down_proj"):
            module.register_forward_hook(lambda _, x, y, name=name: add(name, x[0]))
    for batch in windows(source, opening, CALIBRATED).split(4) if opening else ():
        model.model(batch)

    def kept(layer: str) -> torch.Tensor:
        own = [s.sqrt() for name, s in scores.items() if case == "hidden" or name.startswith(layer)]
        return sum(own).topk(SIZES[case]).indices if own else torch.arange(SIZES[case])

    for name, parameter in model.named_parameters():
        if case == "hidden" or ".mlp." in name:
            is_writer = "o_proj" in name or "down_proj" in name
            axis = 0 if is_writer == (case == "hidden") else -1
            parameter.data = parameter.index_select(axis, kept(name.partition("mlp")[0]))
    setattr(model.config, "hidden_size" if case == "hidden" else "intermediate_size", SIZES[case])
    model.save_pretrained(output)


def wikitext() -> Path:
    return Path(os.environ.get("WIKITEXT") or sys.exit("set WIKITEXT to the folder of the texts"))


def depth(work: Path, scale: float) -> None:
    work.mkdir(parents=True, exist_ok=True)
    opening, output = work / "opening.txt", work / "shrink-output"
    tokenizer = measure.in_child(prepare, wikitext(), opening)
    contenders = []
    for layers in (4, 32):
        shape = replace(models.Llama(2048, 5632, layers).scaled(scale), vocabulary=49_152)
        source = models.base(work, shape)
        hidden = shape.hidden * 3 // 4 // models.HEADS * models.HEADS
        command = [*LORAFOLD, "shrink", source, "-o", output, "--hidden", hidden]
        command += ["--calibrate", opening, "--windows", "8", "--tokenizer", tokenizer]
        name = f"{shape.layers} blocks, {measure.size(source) / 1e9:.2g} GB"
        contenders.append(Contender(name, command, [source], output))
    measure.report("rotate", contenders, measure.compare(contenders, 1), [contenders[0].name])


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def healed(case: str, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    texts, output = wikitext(), work / case
    source = measure.in_child(prepare, texts, work / "opening.txt")
    command = [*LORAFOLD, "shrink", source, "-o", output, *HEALED[case], "--heal", "auto"]
    before = children_seconds()
    run = measure.run([*command, "--calibrate", texts / "wikitext2-valid.txt", "--force"])
    costs = [f"{children_seconds() - before:.0f}", f"{run.seconds:.0f}", f"{run.peak / 1e6:.0f}"]
    scores = []
    for text in (texts / "wikitext2-test.txt", Path(argparse.__file__)):
        old, new = (measure.in_child(score, folder, source, text) for folder in (source, output))
        scores.append(f"{new:.2f} ({new / old:.3f}×)")
    header = ["Options", "Prose", "Code", "CPU, s", "Wall, s", "Peak, MB"]
    rows = [[" ".join(map(str, HEALED[case])), *scores, *costs]]
    print(f"\n### SmolLM2-135M, --heal auto\n\n{measure.table(header, rows)}", flush=True)


def quality(case: str, work: Path) -> None:
    texts, prose = wikitext(), wikitext() / "wikitext2-test.txt"
    work.mkdir(parents=True, exist_ok=True)
    opening, output = work / "opening.txt", work / "shrink-output"
    source = measure.in_child(prepare, texts, opening)
    rows = [["original", f"{measure.in_child(score, source, source, prose):.2f}", "", ""]]

    def add(name: str, *costs: str) -> None:
        rows.append([name, f"{measure.in_child(score, output, source, prose):,.2f}", *costs])
        assert json.loads((output / "config.json").read_text())["tie_word_embeddings"]
        measure.remove(output)
        print(rows[-1], file=sys.stderr)

    for name, text in (("leading slice", None), ("Minitron", opening)):
        measure.in_child(write_peer, source, output, case, text)
        add(name, "", "")
    for name, options in {
        "slice": [],
        "activation": ["--calibrate", opening, "--method", "activation"],
        "rotate": ["--calibrate", opening],
        "rotate, spread windows": ["--calibrate", texts / "wikitext2-valid.txt"],
    }.items():
        before = children_seconds()
        run = measure.run(
            [*LORAFOLD, "shrink", source, "-o", output, f"--{case}", SIZES[case], *options]
        )
        seconds = children_seconds() - before
        add(name, f"{seconds:.0f}", f"{run.peak / 1e6:.0f}")
    header = ["Method", "Perplexity", "CPU, s", "Peak, MB"]
    print(
        f"\n### SmolLM2-135M, --{case} {SIZES[case]}\n\n{measure.table(header, rows)}", flush=True
    )


def main() -> None:
    options = measure.parse_options(__doc__, ["pixart", *SIZES, *HEALED, "depth"])
    print(measure.machine(["lorafold", "torch", "transformers"]), flush=True)
    for case in options.cases:
        if case in SIZES:
            quality(case, options.work)
        elif case in HEALED:
            healed(case, options.work)
        elif case == "depth":
            depth(options.work, options.scale)
        else:
            pixart(options.work, options.scale, options.repeats)


if __name__ == "__main__":
    main()
