"""Time `lorafold combine --rank 16` on 4 adapters and on 40, which should take at most 10× as long.

The adapters have rank 16 on eight blocks of a 7B Llama. They are independent, so their sum has a
flat spectrum, which is the hardest for an iterative SVD. One module of the result is checked in
float64: its error must be the reported one, and within 1% of the exact SVD's. A start-up time hides
growth, so the ratio is also given without that of `combine --dry-run` on one small adapter. With
$RELEASED, that checkout is timed once too.
"""

import json
import math
import subprocess
from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.merge import LORAFOLD
from benchmarks.models import Llama, Lora

COUNTS = (4, 40)
LORA = Lora(16)
CHECKED = "model.layers.0.self_attn.k_proj"
WEIGHTS = "adapter_model.safetensors"


def write_adapter(folder: Path, model: Llama, number: int) -> None:
    """Write an adapter whose values depend on its number, by way of the file's name."""
    models.write_adapter(folder, model, LORA)
    models.write_safetensors(folder / str(number), LORA.tensors(model), "bfloat16")
    (folder / str(number)).replace(folder / WEIGHTS)


def errors(adapters: list[Path], result: Path) -> tuple[float, float]:
    """Give the checked module's error in a result, and the least that its rank allows."""
    import torch
    from safetensors import safe_open

    def factors(folder: Path) -> tuple[torch.Tensor, torch.Tensor]:
        config = json.loads((folder / "adapter_config.json").read_text())
        with safe_open(folder / WEIGHTS, "pt") as tensors:
            keys = (f"{models.PEFT_PREFIX}{CHECKED}.lora_{letter}.weight" for letter in "BA")
            up, down = (tensors.get_tensor(key).double() for key in keys)
        return up * config["lora_alpha"] / config["r"], down

    ups, downs = zip(*map(factors, adapters), strict=True)
    exact = torch.cat(ups, 1) @ torch.cat(downs)
    lost, least = exact - torch.mm(*factors(result)), torch.linalg.svdvals(exact)[LORA.rank :]
    return (lost.norm() / exact.norm()).item(), (least.norm() / exact.norm()).item()


def report_error(adapters: list[Path], output: Path) -> None:
    command = [*LORAFOLD, "combine", *adapters, "-o", output, f"--rank={LORA.rank}", "--json"]
    try:
        report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        error, least = measure.in_child(errors, adapters, output)
    finally:
        measure.remove(output)
    (reported,) = (module["error"] for module in report["modules"] if module["name"] == CHECKED)
    if not math.isclose(error, reported, rel_tol=1e-3) or error > 1.01 * least:
        raise AssertionError(f"{CHECKED} has the error {error}: reported {reported}, least {least}")
    print(f"The error of {CHECKED} is {error:.5f}, {error / least - 1:.3%} above the exact SVD's.")


def main() -> None:
    options = measure.parse_options(__doc__, ["sum"])
    print(measure.machine(["lorafold", "torch"]), flush=True)
    model, work = Llama(4096, 11008, 8).scaled(options.scale), options.work
    adapters = [
        models.generated(work / f"{model.name}-part{number}", write_adapter, model, number)
        for number in range(max(COUNTS))
    ]
    output, small = work / "combined", models.adapter(work, Llama(64, 64, 1), LORA)
    contenders = [Contender("start-up", [*LORAFOLD, "combine", small, "--dry-run"])]
    for label, program in {"": LORAFOLD, "released, ": measure.released()}.items():
        for count in COUNTS if program else ():
            command = [*program, "combine", *adapters[:count], "-o", output, f"--rank={LORA.rank}"]
            name = f"{label}{count} adapters"
            contenders.append(Contender(name, command, adapters[:count], output, once=bool(label)))
    samples = measure.compare(contenders, options.repeats)
    measure.report("combine --rank 16", contenders, samples, [contenders[1].name])
    start, few, many = (measure.median(samples[each.name]) for each in contenders[:3])
    if few > start:
        print(f"\nWithout the start-up, {COUNTS[1]} take {(many - start) / (few - start):.1f}×.")
    report_error(adapters, output)


if __name__ == "__main__":
    main()
