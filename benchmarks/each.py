"""Time `lorafold inspect --each` on 1,000 adapters, beside reading their headers with safetensors.

The adapters have the tensors of an SDXL LoRA, at ranks from 4 to 64, with kohya's tag counts in
their headers. Their files are sparse, so only the headers and the first values take room.
In `library` they share four sets of layers, as those of a few trainers do. `unlike` is the worst
case: 50 adapters, of which no two have the same set.
"""

import json
import math
import random
import struct
import subprocess
import sys
from pathlib import Path

from benchmarks import measure, models
from benchmarks.diffusion import sdxl_shapes
from benchmarks.measure import Contender
from benchmarks.merge import LORAFOLD

CASES = {"library": 1000, "unlike": 50}  # the number of adapters
# The words in the names of the layers that a trainer adapts.
TARGETS = (("attentions", "encoder.layers"), ("attentions",), (".attn",), ("attentions", "resnets"))
HEADERS = """
import pathlib, sys
from safetensors import safe_open
for path in pathlib.Path(sys.argv[1]).rglob("*.safetensors"):
    with safe_open(path, "numpy") as file:
        file.metadata(), [file.get_slice(key).get_shape() for key in file.keys()]
"""


def write_sparse(path: Path, shapes: dict[str, list[int]], pick: random.Random) -> None:
    """Write a header, the alphas and a few random values, and leave the rest as a hole."""
    tags = {f"tag {pick.randrange(10**5)}": pick.randrange(1, 99) for _ in range(300)}
    header: dict[str, object] = {"__metadata__": {"ss_tag_frequency": json.dumps({"1_a": tags})}}
    end = 0
    for name, shape in sorted(shapes.items(), key=lambda entry: bool(entry[1])):
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    alphas = struct.pack("<e", 1) * sum(not shape for shape in shapes.values())
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + alphas + pick.randbytes(256))
        file.truncate(8 + len(text) + end)


def write_library(folder: Path, count: int, share_layers: bool) -> None:
    weights = [
        (prefix, name.removesuffix(".weight"), shape)
        for prefix, part in sdxl_shapes(1).items()
        for name, shape in part.items()
        if len(shape) > 1
    ]
    pick = random.Random(0)
    for index in range(count):
        rank, words, shapes = pick.choice((4, 8, 16, 32, 64)), pick.choice(TARGETS), {}
        for prefix, name, (rows, *rest) in weights:
            if any(word in name for word in words) and (share_layers or pick.random() < 0.95):
                stem = prefix + name.replace(".", "_")
                shapes[f"{stem}.alpha"] = []
                shapes[f"{stem}.lora_down.weight"] = [rank, *rest]
                shapes[f"{stem}.lora_up.weight"] = [rows, rank, *[1] * (len(rest) - 1)]
        write_sparse(folder / f"group-{index % 10}" / f"{index}.safetensors", shapes, pick)


def check(command: measure.Command, count: int) -> None:
    """Require that every adapter is listed as SDXL, and none as a duplicate."""
    printed = subprocess.run([*command, "--json"], capture_output=True, check=True).stdout
    found = [(item["family"], item["duplicate_of"]) for item in json.loads(printed)["items"]]
    if found != [("SDXL", None)] * count:
        raise AssertionError(f"{len(found)} adapters were listed, as {set(found)}")


def main() -> None:
    options = measure.parse_options(__doc__, list(CASES))
    print(measure.machine(["lorafold", "safetensors"]), flush=True)
    for case in options.cases:
        count = max(2, round(CASES[case] * options.scale))
        folder = options.work / f"each-{case}-{count}"
        models.generated(folder, write_library, count, case == "library")
        listing = [*LORAFOLD, "inspect", folder, "--each"]
        check(listing, count)  # this also brings the headers into the page cache, and not the holes
        contenders = [
            Contender("safetensors", [sys.executable, "-c", HEADERS, folder], uses_torch=False),
            Contender("lorafold", listing, uses_torch=False),
        ]
        samples = measure.compare(contenders, options.repeats)
        measure.report(f"{case}: {count:,} adapters", contenders, samples, ["safetensors"])


if __name__ == "__main__":
    main()
