"""Measure calibrated merges of SmolLM2-135M, by their KL, CPU time and memory.

int4, q4_0, q4_k: the KL from a quantised base with an adapter beside it, to the same with it
merged, under plain rounding and calibrated. The adapter is a rank-32 extraction of the Instruct
model. SmolLM2 is 576 wide, so only its down_proj can be a K-quant, and q4_k adapts only that.
With -weak after its name, a case takes the adapter in $WEAK_ADAPTER instead.

imatrix: the KL from the 16-bit model to its Q4_K_M, made by llama-quantize with and without an
importance matrix, and by lorafold from the same text. mlx: the int4 case on an MLX base.

Every case also runs the calibrated result in llama.cpp, transformers or mlx-lm, and prints the
perplexity there. The KL is of transformers' model in float32, with weights that are decoded without
lorafold, on 8 windows of 256 tokens of WikiText-2's test text and of Python's argparse.py.
Calibration has its defaults, on WikiText-2's validation text. $WIKITEXT is as for
benchmarks.shrink. Outputs and their costs are kept in the work folder; delete them to run again.

block: the time and memory for one generated block of an 8B model's shape, in int4.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from benchmarks import measure, models, shrink, smollm_formats
from benchmarks.merge import LORAFOLD

WINDOWS = 8
FORMATS = ("int4", "q4_0", "q4_k")
CASES = [*FORMATS, "imatrix", "mlx", *(f"{name}-weak" for name in FORMATS), "block"]


def text(part: str) -> Path:
    return shrink.wikitext() / f"wikitext2-{part}.txt"


def merged(output: Path, *arguments: object) -> str:
    """Run a merge unless an earlier run left its output, and describe what it cost."""
    record = output.with_name(f"{output.name}.cost")
    if not (output.exists() and record.exists()):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        sample = measure.run([*LORAFOLD, "merge", *arguments, "-o", output, "--force"])
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        record.write_text(f"{seconds:.0f} CPU-seconds, {sample.peak / 1e6:.0f} MB")
    return record.read_text()


def prepare(work: Path) -> tuple[Path, Path]:
    """Download the model, and return its folder and that of the strong adapter."""
    import lorafold
    from benchmarks import extract

    source, tuned = extract.folders()
    if not (adapter := work / "instruct-r32").exists():
        lorafold.extract(source, tuned, adapter, rank=32, only="_proj")
    return source, adapter


def updates(adapter: Path, only: str) -> dict:
    """Return what a plain LoRA adds to each weight whose name has `only` in it."""
    from safetensors.torch import load_file

    config = json.loads((adapter / "adapter_config.json").read_text())
    factors, found = load_file(adapter / "adapter_model.safetensors"), {}
    for key in (key for key in factors if ".lora_A." in key and only in key):
        name = key.removeprefix("base_model.model.").replace(".lora_A.", ".")
        product = factors[key.replace("_A.", "_B.")].float() @ factors[key].float()
        found[name] = product * config["lora_alpha"] / config["r"]
    return found


def divergences(source: Path, base: Path, adapter: Path | None, only: str, results: list):
    """Return each result's KL on either text, and the exact model's perplexity on the first.

    A result of None stands for the nearest codes under an int4 base's old scales.
    """
    import torch

    model, changes = shrink.load(source), updates(adapter, only) if adapter else {}
    texts = [
        shrink.windows(source, own, WINDOWS) for own in (text("test"), Path(argparse.__file__))
    ]

    def predictions(path: Path | None, added: dict):
        weights = smollm_formats.decoded(path) if path else smollm_formats.nearest(base, changes)
        weights |= {name: weights[name] + update for name, update in added.items()}
        missing = model.load_state_dict(weights, strict=False).missing_keys
        assert missing == ["lm_head.weight"], missing
        for window in torch.cat(texts).split(1):
            yield model(window).logits[0, :-1].log_softmax(-1)

    exact, found = list(predictions(base, changes)), []
    for result in results:
        pairs = zip(exact, predictions(result, {}), strict=True)
        each = torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs])
        found.append(each.view(len(texts), -1).mean(1).tolist())
    losses = map(torch.nn.functional.nll_loss, exact, texts[0][:, 1:])
    return found, torch.stack(list(losses)).mean().exp().item()


def perplexity_in_python(source: Path, result: Path) -> str:
    """Run a folder in the library whose format it has."""
    import torch

    windows = shrink.windows(source, text("test"), WINDOWS)
    if "quantization" in json.loads((result / "config.json").read_text()):
        import mlx.core as mx
        import mlx_lm
        import numpy

        # Its CPU build takes minutes for each window.
        model, windows, name = mlx_lm.load(str(result))[0], windows[:1], "mlx-lm, first window"
        logits = [torch.tensor(numpy.array(model(mx.array(windows.numpy())).astype(mx.float32)))]
    else:
        model, name = shrink.load(result), "transformers"
        logits = [model(window).logits for window in windows.split(1)]
    pairs = zip(logits, windows, strict=True)
    losses = [torch.nn.functional.cross_entropy(own[0, :-1], ids[1:]) for own, ids in pairs]
    return f"{torch.stack(losses).mean().exp():.2f} in {name}"


def perplexity(source: Path, result: Path) -> str:
    if result.is_dir():
        return measure.in_child(perplexity_in_python, source, result)
    command = ["llama-perplexity", "-m", result, "-f", text("test"), "-c", shrink.WINDOW]
    command += ["-b", shrink.WINDOW, "--chunks", WINDOWS, "-t", 1]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    found = re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)
    return f"{float(found[1]):.2f} in llama.cpp, which scores each window's second half"


def show(case: str, source: Path, results: dict[str, Path], scores, cost: str) -> None:
    found, exact = scores
    rows = [
        [name, *(f"{kl:.3g} ({kl / first:.2f}×)" for kl, first in zip(own, found[0], strict=True))]
        for name, own in zip(results, found, strict=True)
    ]
    print(f"\n### {case}\n\n{measure.table(['KL', 'WikiText-2', 'Python'], rows)}")
    print(f"\nCalibration took {cost}. The exact model's perplexity is {exact:.2f}.", flush=True)
    print(f"The result's is {perplexity(source, [*results.values()][-1])}.", flush=True)


def against_plain(case: str, work: Path, source: Path, adapter: Path) -> None:
    name, _, weak = case.partition("-")
    if weak:
        adapter = Path(os.environ.get("WEAK_ADAPTER") or sys.exit("set WEAK_ADAPTER to a LoRA"))
    base, only = measure.in_child(smollm_formats.base, work, source, name), "_proj"
    if name == "q4_k":
        only = "down_proj"
        if weak and not measure.in_child(has_updates, adapter, only):
            print(f"\n### {case}\n\n{adapter.name} changes no K-quant.", flush=True)
            return
    results = {kind: work / f"{case}-{kind}{base.suffix}" for kind in ("plain", "calibrated")}
    arguments = base, adapter, "--only", only, "--quantize", "same"
    merged(results["plain"], *arguments)
    cost = merged(results["calibrated"], *arguments, "--calibrate", text("valid"))
    results = ({"nearest, on the old scales": None} if name == "int4" else {}) | results
    scores = measure.in_child(divergences, source, base, adapter, only, list(results.values()))
    show(case, source, results, scores, cost)


def has_updates(adapter: Path, only: str) -> bool:
    return bool(updates(adapter, only))


def against_imatrix(work: Path, source: Path) -> None:
    base, matrix = measure.in_child(smollm_formats.base, work, source, "f16"), work / "imatrix.gguf"
    results = {
        "llama-quantize, with an importance matrix": work / "imatrix-theirs.gguf",
        "llama-quantize": work / "imatrix-none.gguf",
        "lorafold, calibrated": work / "imatrix-ours.gguf",
    }
    theirs, without, ours = results.values()
    if not without.exists():
        sizes = ["-c", shrink.WINDOW, "-b", shrink.WINDOW, "--chunks", 32, "-t", 1, "--no-ppl"]
        measure.run(["llama-imatrix", "-m", base, "-f", text("valid"), "-o", matrix, *sizes])
        measure.run(["llama-quantize", "--imatrix", matrix, base, theirs, "Q4_K_M", 1])
        measure.run(["llama-quantize", base, without, "Q4_K_M", 1])
    cost = merged(ours, base, "--quantize", "Q4_K_M", "--calibrate", text("valid"))
    scores = measure.in_child(divergences, source, base, None, "", list(results.values()))
    show("imatrix", source, results, scores, cost)


def one_block(work: Path, source: Path, scale: float) -> None:
    shape = replace(models.Llama(4096, 14336, 1).scaled(scale), vocabulary=49_152)
    base, adapter = work / f"{shape.name}-int4", models.adapter(work, shape, models.Lora())
    merged(base, models.base(work, shape), "--quantize", "int4")
    texts = "--calibrate", text("valid"), "--tokenizer", source
    cost = merged(work / f"{shape.name}-calibrated", base, adapter, *texts)
    print(f"\n### block\n\nA block of {shape.hidden} by {shape.mlp} took {cost}.", flush=True)


def main() -> None:
    options = measure.parse_options(__doc__, CASES)
    work = options.work / "calibrated"
    work.mkdir(parents=True, exist_ok=True)
    print(measure.machine(["lorafold", "torch", "transformers"]), flush=True)
    source, adapter = measure.in_child(prepare, work)
    for case in options.cases:
        if case == "imatrix":
            against_imatrix(work, source)
        elif case == "block":
            one_block(work, source, options.scale)
        else:
            against_plain(case, work, source, adapter)


if __name__ == "__main__":
    main()
