"""Time lorafold beside mergekit and sd-mecha on the same work, and check that the results agree.

merge: a LoRA into a Llama of 4 GB, beside mergekit-yaml with a passthrough of BASE+ADAPTER.
extract: rank 32 from a Llama that differs from its base at rank 64, beside mergekit-extract-lora.
sdxl: a kohya LoRA into an SDXL single file of 6.9 GB, beside sd-mecha.

The peers run in this interpreter, on its torch and transformers, from a folder of their own that
$PEERS names. Install them there with only what the development environment lacks:

    export PEERS=~/lorafold-peers
    python -m pip install --no-deps --target "$PEERS" mergekit==0.1.5 sd-mecha==1.1.8 \\
        immutables sentencepiece fuzzywuzzy Levenshtein rapidfuzz

Each peer runs once, with its default settings. lorafold is timed until its output is on the disk,
and the peers are not, which favours them. All cases together need about 25 GB of disk.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import measure, models
from benchmarks.measure import Command, Contender
from benchmarks.merge import LORAFOLD
from benchmarks.models import PEFT_PREFIX, Llama, Lora, Noise

MERGED = Llama(hidden=4096, mlp=14336, layers=8)
EXTRACTED = Llama(hidden=2048, mlp=5632, layers=3)
RANK, SAMPLED_ROWS = 32, 16
BASE, ADAPTER = "model.safetensors", "adapter.safetensors"
MOST_DISTANCE = 0.05  # of the update's size; rounding to bfloat16 alone is over 0.01
MOST_ERROR_RATIO = 1.02  # between the errors of the two extractions, of which ours is randomised
SD_MECHA = """
import sys, sd_mecha

base, adapter = map(sd_mecha.model, sys.argv[1:3])
recipe = base + sd_mecha.convert(adapter, base)
sd_mecha.merge(recipe, fallback_model=base, output=sys.argv[3])
"""


def peers_folder() -> Path:
    """Give the folder that the peers are installed in."""
    folder = Path(os.environ.get("PEERS", "")).expanduser().resolve()
    if not all((folder / package).is_dir() for package in ("mergekit", "sd_mecha")):
        sys.exit("$PEERS must name a folder with mergekit and sd-mecha; --help says how to make it")
    return folder


def peer(*arguments: str | Path) -> Command:
    """Give the command that runs Python with the peers on its path."""
    return ["env", f"PYTHONPATH={peers_folder()}", sys.executable, *arguments]


def slices(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each tensor of the safetensors files at a path, unread, after its name."""
    from safetensors import safe_open

    for file in measure.files(path):
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as tensors:
                yield from ((name, tensors.get_slice(name)) for name in tensors.offset_keys())


def sampled(path: Path) -> dict[str, tuple]:
    """Give the type, the shape and rows spread over every tensor, by name."""
    samples = {}
    for name, tensor in slices(path):
        shape = tensor.get_shape()
        rows = tensor[:: max(1, shape[0] // SAMPLED_ROWS)] if shape else tensor[...]
        samples[name] = tensor.get_dtype(), shape, rows.clone()
    return samples


def keep_rows(output: Path, kept: Path) -> None:
    """Save enough of a merged model to compare it once it has been deleted."""
    import torch

    torch.save(sampled(output), kept)


def compare_merges(base: Path, changes: int, ours: Path, theirs: Path) -> str:
    """Raise unless both changed that many tensors, and alike. Say how close they are."""
    import torch

    before, first, second = sampled(base), torch.load(ours), torch.load(theirs)
    if odd := (before.keys() ^ first.keys()) | (before.keys() ^ second.keys()):
        raise AssertionError(f"an output lacks or adds {sorted(odd)[:3]}")
    distances = []
    for name, (*form, old) in before.items():
        (*our_form, our_rows), (*their_form, their_rows) = first[name], second[name]
        update = (our_rows.double() - old.double()).norm().item()
        distance = (our_rows.double() - their_rows.double()).norm().item()
        if not (form == our_form == their_form and distance <= MOST_DISTANCE * update):
            raise AssertionError(
                f"{name}: {our_form} and {their_form} are {distance:.3g} apart, in an update "
                f"of {update:.3g}"
            )
        distances += [distance / update] if update else []
    if len(distances) != changes:
        raise AssertionError(f"{len(distances)} tensors changed, and {changes} should have")
    return (
        f"Both change the same {changes} of {len(before):,} tensors. On rows spread over each, "
        f"they differ by at most {max(distances):.2%} of the update."
    )


def keep_errors(base: Path, tuned: Path, output: Path, kept: Path) -> None:
    """Save the rank of each extracted module, and its error as a share of the difference."""
    config = json.loads((output / "adapter_config.json").read_text())
    old, new, factors = (dict(slices(path)) for path in (base, tuned, output))
    errors = {}
    for name in factors:
        module = name.removeprefix(PEFT_PREFIX).rpartition(".lora_")[0] or name
        if module not in errors:
            up, down = (factors[f"{PEFT_PREFIX}{module}.lora_{s}.weight"][...] for s in "BA")
            difference = new[f"{module}.weight"][...].float() - old[f"{module}.weight"][...]
            update = config["lora_alpha"] / config["r"] * up.float() @ down.float()
            errors[module] = len(down), ((difference - update).norm() / difference.norm()).item()
    kept.write_text(json.dumps(errors))


def compare_extractions(ours: Path, theirs: Path) -> str:
    """Raise unless both have the same modules and ranks, and errors alike. Give the errors."""
    first, second = (json.loads(path.read_text()) for path in (ours, theirs))
    if {n: rank for n, (rank, _) in first.items()} != {n: rank for n, (rank, _) in second.items()}:
        raise AssertionError("the two adapters have different modules or ranks")
    ratios = [first[name][1] / second[name][1] for name in first]
    if not all(1 / MOST_ERROR_RATIO <= ratio <= MOST_ERROR_RATIO for ratio in ratios):
        raise AssertionError(f"the errors' ratio is from {min(ratios):.4f} to {max(ratios):.4f}")
    return (
        f"Both give {len(first)} modules of the same rank. lorafold's error is from "
        f"{min(ratios):.4f} to {max(ratios):.4f} times the peer's."
    )


def race(
    title: str,
    commands: dict[str, Command],
    inputs: list[Path],
    output: Path,
    repeats: int,
    *,
    keep: Callable[[Path], None],
    compare: Callable[[Path, Path], str],
) -> None:
    """Time the two commands, lorafold's first, and print how they and their results compare.

    After each run, `keep` saves what `compare` needs of the output in the file that it is given.
    """
    kept = {name: output.with_name(f"peers-{name}.kept") for name in commands}
    contenders = [
        Contender(
            name,
            command,
            inputs,
            output,
            partial(measure.in_child, keep, kept[name]),
            once=name != "lorafold",
        )
        for name, command in commands.items()
    ]
    try:
        samples, (_, other) = measure.compare(contenders, repeats), commands
        measure.report(title, contenders, samples, [other])
        ours, theirs = (max(run.peak for run in samples[name]) for name in commands)
        print(f"\nlorafold's peak memory is {ours / theirs:.3g}× that of {other}.", flush=True)
        print(measure.in_child(compare, *kept.values()), flush=True)
    finally:
        for path in kept.values():
            measure.remove(path)


def merge(work: Path, scale: float, repeats: int) -> None:
    model, output = MERGED.scaled(scale), work / "peers-output"
    base, adapter = models.base(work, model), models.adapter(work, model, Lora())
    recipe = {"merge_method": "passthrough", "models": [{"model": f"{base}+{adapter}"}]}
    (config := work / "peers-mergekit.yaml").write_text(json.dumps(recipe))
    # mergekit first saves the merge into this cache, and would reuse it. It goes with the output.
    options = ["--lora-merge-cache", output / "cache", "--no-copy-tokenizer", "--quiet"]
    commands = {
        "lorafold": [*LORAFOLD, "merge", base, adapter, "-o", output / "model", "--quiet"],
        "mergekit": peer("-m", "mergekit.scripts.run_yaml", config, output / "model", *options),
    }
    race(
        f"merge: {measure.size(base) / 1e9:.2g} GB of {model.dtype}, rank {Lora().rank}",
        commands,
        [base, adapter],
        output,
        repeats,
        keep=partial(keep_rows, output / "model"),
        compare=partial(compare_merges, base, model.layers * len(model.projections(0))),
    )


def write_tuned(folder: Path, base: Path, adapter: Path) -> None:
    import lorafold

    lorafold.merge(base, adapter, output=folder / "model")


def extract(work: Path, scale: float, repeats: int) -> None:
    model, lora, output = EXTRACTED.scaled(scale), Lora(rank=2 * RANK), work / "peers-output"
    base, adapter = models.base(work, model), models.adapter(work, model, lora)
    tuned = models.generated(work / f"{adapter.name}-merged", write_tuned, base, adapter) / "model"
    # Left to itself, mergekit would also copy the embedding, the head and the norms.
    options = ["--max-rank", str(RANK), "-e", "embed_tokens|lm_head", "--skip-undecomposable"]
    paths = ["--base-model", base, "--model", tuned, "--out-path", output]
    commands = {
        "lorafold": [*LORAFOLD, "extract", base, tuned, "-o", output, f"--rank={RANK}", "--quiet"],
        "mergekit": peer("-m", "mergekit.scripts.extract_lora", *paths, *options),
    }
    race(
        f"extract: {measure.size(base) / 1e9:.2g} GB, {model.hidden} wide, at rank {RANK}",
        commands,
        [base, tuned],
        output,
        repeats,
        keep=partial(keep_errors, base, tuned, output),
        compare=compare_extractions,
    )


def sdxl_shapes(layout: str, scale: float) -> dict[str, tuple[int, ...]]:
    """Read the shapes of a layout from sd-mecha's list, since it merges only what it has listed.

    Below a scale of 1, the later transformer blocks are left out.
    """
    import yaml

    def is_kept(name: str) -> bool:
        found = re.search(r"(transformer_blocks|resblocks|encoder\.layers)\.(\d+)\.", name)
        depth = 10 if "transformer_blocks" in name else 32
        return not found or int(found[2]) < scale * depth

    file = peers_folder() / "sd_mecha/extensions/builtin/model_configs" / f"{layout}.yaml"
    components = yaml.load(file.read_text(), yaml.CSafeLoader)["components"].values()
    return {
        name: tuple(facts["shape"])
        for component in components
        for name, facts in component.items()
        if "float" in facts["dtype"] and is_kept(name)
    }


def write_sdxl(folder: Path, scale: float) -> None:
    """Write a base, and a LoRA on all linear layers of its transformers, text encoders included."""
    base = {name: Noise(shape) for name, shape in sdxl_shapes("sdxl-sgm", scale).items()}
    models.write_safetensors(folder / BASE, base, "float16")
    factors = {}
    for name, shape in sdxl_shapes("sdxl-kohya", scale).items():
        if len(shape) == 2 and re.search(r"transformer_blocks|encoder\.layers|proj_(in|out)", name):
            stem = "lora_" + name.removesuffix(".weight").replace(".", "_")
            factors[f"{stem}.lora_down.weight"] = Noise((RANK, shape[1]))
            factors[f"{stem}.lora_up.weight"] = Noise((shape[0], RANK))
            factors[f"{stem}.alpha"] = Noise((), RANK / 2)
    models.write_safetensors(folder / ADAPTER, factors, "float16")


def compare_sdxl_merges(folder: Path, ours: Path, theirs: Path) -> str:
    """Each module changes one tensor, but the second text encoder's Q, K and V share theirs."""
    modules = [name for name, _ in slices(folder / ADAPTER) if name.endswith(".alpha")]
    changes = sum(not re.match(r"lora_te2_.*_[kv]_proj", name) for name in modules)
    return compare_merges(folder / BASE, changes, ours, theirs)


def sdxl(work: Path, scale: float, repeats: int) -> None:
    folder = models.generated(work / f"peers-sdxl-{scale}", write_sdxl, scale)
    base, adapter, output = folder / BASE, folder / ADAPTER, work / "peers-output.safetensors"
    commands = {
        "lorafold": [*LORAFOLD, "merge", base, adapter, "-o", output, "--quiet"],
        "sd-mecha": peer("-c", SD_MECHA, base, adapter, output),
    }
    race(
        f"sdxl: {measure.size(base) / 1e9:.2g} GB of float16, rank {RANK}",
        commands,
        [folder],
        output,
        repeats,
        keep=partial(keep_rows, output),
        compare=partial(compare_sdxl_merges, folder),
    )


CASES = {"merge": merge, "extract": extract, "sdxl": sdxl}


def main() -> None:
    options = measure.parse_options(__doc__, list(CASES))
    installed = metadata.distributions(path=[str(peers_folder())])
    versions = [f"{p.name} {p.version}" for p in installed if p.name in ("mergekit", "sd-mecha")]
    print(measure.machine(["lorafold", "torch", "transformers", "peft"]))
    print(f"The peers are {' and '.join(sorted(versions))}.", flush=True)
    for case in options.cases:
        CASES[case](options.work, options.scale, options.repeats)


if __name__ == "__main__":
    main()
