"""Time `lorafold merge` on one 8 GB `.pth` file, beside the same merge on safetensors and beside
the usual script: load everything, merge, `torch.save`.

lorafold is timed until its output is on the disk. The script is not flushed, which favours it.
"""

import sys
import zipfile
from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.merge import LARGE, LORAFOLD
from benchmarks.models import Lora

SCRIPT = """
import sys, torch
from safetensors.torch import load_file

base, adapter, output = sys.argv[1:]
weights = torch.load(base, weights_only=True)
factors = load_file(f"{adapter}/adapter_model.safetensors")
for key in [key for key in factors if ".lora_A" in key]:
    name = key.removeprefix("base_model.model.").replace(".lora_A", "")
    update = factors[key.replace("lora_A", "lora_B")] @ factors[key]
    weights[name] = update.mul_(2).add_(weights[name]).to(weights[name].dtype)
torch.save(weights, output)
"""
FILE = "model.pth"


def write_archive(folder: Path, base: Path) -> None:
    import torch
    from safetensors.torch import load_file

    shards = sorted(base.glob("*.safetensors"))
    torch.save({key: t for shard in shards for key, t in load_file(shard).items()}, folder / FILE)


def check_archive(path: Path) -> None:
    if damaged := zipfile.ZipFile(path).testzip():
        raise AssertionError(f"{damaged} in {path} has a wrong checksum")


def main() -> None:
    options = measure.parse_options(__doc__, ["8gb"])
    print(measure.machine(["lorafold", "torch"]), flush=True)
    work, model = options.work, LARGE.scaled(options.scale)
    base, adapter = models.base(work, model), models.adapter(work, model, Lora())
    archive = models.generated(work / f"{model.name}-archive", write_archive, base) / FILE
    folder, file = work / "merge-output", work / "merge-output.pth"
    merge = [*LORAFOLD, "merge", "--quiet"]
    script = [sys.executable, "-c", SCRIPT, archive, adapter, file]
    contenders = [
        Contender("safetensors", [*merge, base, adapter, "-o", folder], [base], folder),
        Contender(
            ".pth",
            [*merge, archive, adapter, "-o", file],
            [archive],
            file,
            lambda: check_archive(file),
        ),
        Contender("script", script, [archive], file, once=True),
    ]
    samples = measure.compare(contenders, options.repeats)
    title = f"{measure.size(archive) / 1e9:.2g} GB"
    measure.report(title, contenders, samples, ["safetensors", "script"])


if __name__ == "__main__":
    main()
