"""Measure `lorafold extract`.

smollm: SmolLM2-135M-Instruct against its base at rank 32, beside a dense SVD of every difference.
wide: the same on two generated differences that are 4096 wide.
"""

import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from benchmarks import measure
from benchmarks.merge import LORAFOLD
from benchmarks.shrink import MODEL
from lorafold.linalg import dense

RANK = 32


def decompositions(title: str, differences) -> None:
    seconds, squares, whole = [0.0, 0.0], [0.0, 0.0], 0.0
    for difference in differences:
        start = time.perf_counter()
        pair = dense.randomised_svd(difference, RANK, torch.Generator().manual_seed(0))
        middle = time.perf_counter()
        values = torch.linalg.svd(difference, full_matrices=False).S
        seconds = [seconds[0] + middle - start, seconds[1] + time.perf_counter() - middle]
        squares[0] += dense.squared_norm(difference - pair.up @ pair.down)
        squares[1] += values[RANK:].double().square().sum().item()
        whole += dense.squared_norm(difference)
    rows = [
        [name, f"{own:.2f}", f"{seconds[1] / own:.1f}×", f"{(lost / whole) ** 0.5:.5f}"]
        for name, own, lost in zip(("lorafold", "dense SVD"), seconds, squares, strict=True)
    ]
    header = ["Decomposition", "Seconds", "Faster by", "Relative error"]
    print(f"\n### {title}\n\n{measure.table(header, rows)}", flush=True)


def folders() -> list[Path]:
    files = ["*.json", "*.txt", "model.safetensors"]
    return [
        Path(snapshot_download(name, allow_patterns=files)) for name in (MODEL, f"{MODEL}-Instruct")
    ]


def smollm(work: Path) -> None:
    base, tuned = folders()
    command = [
        *LORAFOLD,
        "extract",
        base,
        tuned,
        "-o",
        work / "extracted",
        "--rank",
        RANK,
        "--force",
    ]
    print(f"\nThe whole command: {measure.run(command).seconds:.1f} s")
    old, new = (load_file(folder / "model.safetensors") for folder in (base, tuned))
    decompositions("SmolLM2-135M", (new[n].float() - old[n].float() for n in old if "_proj" in n))


def wide(work: Path) -> None:
    """Singular values that fall as slowly as those of a full fine-tune."""
    torch.manual_seed(0)
    falling = torch.arange(1, 4097) ** -0.35
    decompositions("4096 wide", (torch.randn(rows, 4096) * falling for rows in (4096, 11008)))


def main() -> None:
    cases = {"smollm": smollm, "wide": wide}
    options = measure.parse_options(__doc__, list(cases))
    print(measure.machine(["lorafold", "torch", "transformers"]), flush=True)
    for case in options.cases:
        cases[case](options.work)


if __name__ == "__main__":
    main()
