"""Time `lorafold resize` on a full-size FLUX.1 adapter, beside a dense SVD of every module.

The dense SVD is timed on one module of each shape, in float32 on all cores, and multiplied by the
number of modules of that shape. The error that lorafold reports for those modules is checked
against the dense singular values. With $RELEASED, that checkout's `--max-size` is timed once too.
"""

import json
import math
import subprocess
import time
from collections import Counter
from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.merge import LORAFOLD
from benchmarks.models import Noise

CASES = {"rank64": 64, "rank256": 256}
NEW_RANK = 16
FILE = "flux.safetensors"


def flux_modules(scale: float) -> dict[str, tuple[int, int]]:
    """Give the rows and columns of the 304 modules that kohya adapts."""
    h = max(64, round(3072 * math.sqrt(scale)))
    stream = {"attn_proj": (h, h), "attn_qkv": (3 * h, h), "mod_lin": (6 * h, h)}
    stream |= {"mlp_0": (4 * h, h), "mlp_2": (h, 4 * h)}
    double = {f"{side}_{name}": shape for side in ("img", "txt") for name, shape in stream.items()}
    single = {"linear1": (7 * h, h), "linear2": (h, 5 * h), "modulation_lin": (3 * h, h)}
    return {
        f"lora_unet_{stack}_blocks_{block}_{name}": shape
        for stack, count, shapes in (("double", 19, double), ("single", 38, single))
        for block in range(count)
        for name, shape in shapes.items()
    }


def write_adapter(folder: Path, modules: dict[str, tuple[int, int]], rank: int) -> None:
    tensors = {}
    for name, (rows, columns) in modules.items():
        tensors[f"{name}.alpha"] = Noise((1,), mean=rank / 2)
        tensors[f"{name}.lora_down.weight"] = Noise((rank, columns))
        tensors[f"{name}.lora_up.weight"] = Noise((rows, rank))
    models.write_safetensors(folder / FILE, tensors, "float16")


def dense_svd(file: Path, name: str) -> tuple[float, float]:
    """Give the seconds that one module takes, and the least error at the new rank."""
    import torch
    from safetensors import safe_open

    with safe_open(file, "pt") as tensors:
        up, down = (tensors.get_tensor(f"{name}.lora_{f}.weight").float() for f in ("up", "down"))
    start = time.perf_counter()
    values = torch.linalg.svd(up @ down, full_matrices=False).S
    return time.perf_counter() - start, (values[NEW_RANK:].norm() / values.norm()).item()


def report_dense(file: Path, modules: dict[str, tuple[int, int]], seconds: float) -> None:
    command = [*LORAFOLD, "resize", file, f"--rank={NEW_RANK}", "--dry-run", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    errors = {module["name"]: module["error"] for module in report["modules"]}
    counts, total = Counter(modules.values()), 0.0
    for shape, name in {shape: name for name, shape in modules.items()}.items():
        taken, least = measure.in_child(dense_svd, file, name)
        if not math.isclose(errors[name], least, rel_tol=1e-3):
            raise AssertionError(f"{name} has the error {errors[name]}, not {least}")
        total += taken * counts[shape]
    print(
        f"\nA dense SVD of each module, from {len(counts)} of {len(modules)}: {total:.0f} s, "
        f"{total / seconds:.0f}× the whole process at --rank {NEW_RANK}."
    )


def main() -> None:
    options = measure.parse_options(__doc__, list(CASES))
    print(measure.machine(["lorafold", "torch"]), flush=True)
    modules, output = flux_modules(options.scale), options.work / "resized.safetensors"
    for case in options.cases:
        folder = options.work / f"flux-{case}-{options.scale:g}"
        file = models.generated(folder, write_adapter, modules, CASES[case]) / FILE
        resize = [*LORAFOLD, "resize", file, "-o", output]
        goals = [f"--rank={NEW_RANK}", f"--max-size={150 * math.sqrt(options.scale):.3f}MB"]
        contenders = [Contender(goal, [*resize, goal], [file], output) for goal in goals]
        if released := measure.released():
            command = [*released, "resize", file, "-o", output, goals[1]]
            contenders.append(Contender(f"released {goals[1]}", command, [file], output, once=True))
        contenders.append(Contender("inspect", [*LORAFOLD, "inspect", file], uses_torch=False))
        samples = measure.compare(contenders, options.repeats)
        measure.report(f"{case}: {measure.size(file) / 1e6:.0f} MB", contenders, samples, goals[:1])
        if case == "rank64":
            report_dense(file, modules, measure.median(samples[goals[0]]))


if __name__ == "__main__":
    main()
