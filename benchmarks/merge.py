"""Time `lorafold merge` beside a flushed copy of the base and beside PEFT.

The copy and lorafold are timed until their output is on the disk. PEFT is timed as people run it,
with no flush, which favours it. Every output of lorafold is spot-checked against float64.
With $RELEASED set to a checkout of lorafold, that runs too, once. The bare products are a process
that only multiplies factors of the same shapes, in float32 on all cores, and reads and writes
nothing. All cases together need about 40 GB of disk.
The tables go to stdout and progress to stderr.
"""

import json
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.models import EMBEDDING, PEFT_PREFIX, Llama, Lora

LORAFOLD = (sys.executable, "-m", "lorafold")
# Naming the files keeps other programs' dirty pages out of the copy's time.
COPY = 'cp -r --reflink=never "$0" "$1" && sync "$1"/* "$1"'
PEFT = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM

base, adapter, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base, dtype="auto")
PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
"""
PRODUCTS = """
import json, os, sys
import torch

rank, layers, shapes = json.loads(sys.argv[1])
torch.set_num_threads(len(os.sched_getaffinity(0)))
result = torch.empty(max(rows * columns for rows, columns in shapes))
for rows, columns in shapes:
    up, down = torch.randn(rows, rank), torch.randn(rank, columns)
    for _ in range(layers):
        torch.mm(up, down, out=result[: rows * columns].view(rows, columns))
"""
CHECKED_ROWS = 256


@dataclass(frozen=True)
class Job:
    """One base and adapter, and the optional contenders to run on them."""

    model: Llama
    lora: Lora
    peft: bool = False
    dry_run: bool = False
    products: bool = False


LARGE = Llama(hidden=4096, mlp=14336, layers=17)
CASES = {
    "8gb": [Job(LARGE, Lora(), peft=True)],
    "0.8gb": [Job(Llama(hidden=2048, mlp=5632, layers=6), Lora(), peft=True)],
    "embedding": [Job(replace(LARGE, layers=1, vocabulary=262_144), Lora(embedding=True))],
    "rank64": [Job(LARGE, Lora(rank=64))],
    "rank256": [Job(LARGE, Lora(rank=256), products=True)],
    "dora": [Job(LARGE, Lora(dora=True))],
    "float16": [Job(replace(LARGE, dtype="float16"), Lora())],
    "30gb": [Job(replace(LARGE, layers=68), Lora())],
    "moe": [Job(Llama(hidden=1024, mlp=384, layers=16, experts=64), Lora())],
    "many": [
        Job(Llama(hidden=64, mlp=64, layers=layers, vocabulary=256), Lora(rank=4), dry_run=True)
        for layers in (333, 3333)  # 3,000 and 30,000 tensors
    ],
}


def spot_check(base: Path, adapter: Path, output: Path, model: Llama, lora: Lora) -> None:
    """Raise unless rows spread over one merged weight are the float64 result, rounded once.

    The weight is the embedding table if it is adapted, and otherwise the last projection.
    """
    import torch
    from safetensors import safe_open

    module = EMBEDDING if lora.embedding else list(model.projections(model.layers - 1))[-1]
    name = f"{module}.weight"
    rows = torch.linspace(0, model.tensors()[name].shape[0] - 1, CHECKED_ROWS).long()

    def weight(folder: Path) -> torch.Tensor:
        index, file = folder / "model.safetensors.index.json", "model.safetensors"
        if index.exists():
            file = json.loads(index.read_text())["weight_map"][name]
        with safe_open(folder / file, "pt") as tensors:
            return tensors.get_tensor(name)[rows]

    def factor(suffix: str) -> torch.Tensor:
        with safe_open(adapter / "adapter_model.safetensors", "pt") as tensors:
            return tensors.get_tensor(f"{PEFT_PREFIX}{module}.{suffix}").double()

    if lora.embedding:
        up, down = factor("lora_embedding_A").T, factor("lora_embedding_B").T
    else:
        up, down = factor("lora_B.weight"), factor("lora_A.weight")
    exact = weight(base).double() + lora.alpha / lora.rank * up[rows] @ down
    if lora.dora:
        exact *= (factor("lora_magnitude_vector")[rows] / exact.norm(dim=1))[:, None]

    merged, dtype = weight(output), getattr(torch, model.dtype)
    half_step = torch.finfo(dtype).eps / 2  # atol below allows for float32 accumulation
    if merged.dtype != dtype or not torch.allclose(merged.double(), exact, half_step, atol=1e-6):
        error = (merged - exact).abs().max()
        raise AssertionError(f"{name} is wrong: {merged.dtype}, off by up to {error:.3g}")


def time_job(case: str, job: Job, work: Path, scale: float, repeats: int) -> None:
    """Generate a job's inputs, time its contenders and print their table."""
    model, lora = job.model.scaled(scale), job.lora
    base, adapter = models.base(work, model), models.adapter(work, model, lora)
    inputs, output = [base, adapter], work / "merge-output"
    arguments = ["merge", base, adapter, "-o", output, "--quiet"]
    merge = [*LORAFOLD, *arguments]
    check = partial(measure.in_child, spot_check, base, adapter, output, model, lora)

    copy = ["sh", "-c", COPY, base, output]
    peers = [Contender("cp + sync", copy, [base], output, uses_torch=False)]
    if job.peft:
        peft = [sys.executable, "-c", PEFT, base, adapter, output]
        peers.append(Contender("PEFT", peft, inputs, output, once=True))
    if job.products:
        sizes = json.dumps([lora.rank, model.layers, list(model.projections(0).values())])
        peers.append(Contender("bare products", [sys.executable, "-c", PRODUCTS, sizes]))
    if released := measure.released():
        peers.append(Contender("released", [*released, *arguments], inputs, output, once=True))
    contenders = [*peers, Contender("lorafold", merge, inputs, output, check)]
    if job.dry_run:
        contenders.append(Contender("lorafold --dry-run", [*merge, "--dry-run"], inputs, output))

    title = (
        f"{case}: {measure.size(base) / 1e9:.2g} GB of {model.dtype} in "
        f"{len(model.tensors()):,} tensors, {measure.size(adapter) / 1e6:,.1f} MB of "
        f"{'DoRA' if lora.dora else 'LoRA'} at rank {lora.rank}"
    )
    samples = measure.compare(contenders, repeats)
    measure.report(title, contenders, samples, [peer.name for peer in peers])


def time_help(repeats: int) -> None:
    """Time `--help` beside an interpreter that does nothing, after one untimed run."""
    contenders = [
        Contender("python -c pass", [sys.executable, "-c", "pass"], uses_torch=False),
        Contender("lorafold --help", [*LORAFOLD, "--help"], uses_torch=False),
    ]
    measure.run(contenders[1].command)
    measure.report("help", contenders, measure.compare(contenders, repeats), [contenders[0].name])


def main() -> None:
    options = measure.parse_options(__doc__, [*CASES, "help"])
    print(measure.machine(["lorafold", "torch", "transformers", "peft"]), flush=True)
    for case in options.cases:
        if case == "help":
            time_help(options.repeats)
        else:
            for job in CASES[case]:
                time_job(case, job, options.work, options.scale, options.repeats)


if __name__ == "__main__":
    main()
