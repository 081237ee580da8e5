"""Measure each command's memory on a deep model, beside a shallow one of the same width.

A small tensor that outlives large ones can keep their memory from reuse, which shows only here.
The `large` adapter has rank 64, so that a result held in memory would show too.
Calibration needs a tokenizer and a text, so it is measured by `benchmarks.shrink`.
"""

from pathlib import Path

from benchmarks import measure, models
from benchmarks.measure import Contender
from benchmarks.merge import LORAFOLD
from benchmarks.models import Llama, Lora

DEPTHS = (3, 60)
CASES = {
    "merge": "merge {base} {adapter} -o {output}",
    "verify": "verify {merged} {base} {adapter}",
    "shrink": "shrink {base} -o {output} --mlp {mlp}",
    "inspect": "inspect {adapter} --base {base} --spectrum",
    "extract": "extract {base} {merged} -o {output} --rank 16",
    "extract-budget": "extract {base} {merged} -o {output} --max-size {layers}MB",
    "resize": "resize {adapter} -o {output} --rank 8",
    "resize-budget": "resize {large} -o {output} --max-size {half}",
    "resize-error": "resize {large} -o {output} --max-error 0.3",
    "convert": "convert {large} -o {output} --to kohya",
    "sum": "combine {large} {adapter} {other} -o {output}",
    "dare": "combine {adapter} {other} -o {output} --method dare --density 0.3 --rank 16",
    "ties": "combine {adapter} {other} -o {output} --method ties --density 0.3 --rank 16",
}


def contender(case: str, model: Llama, work: Path) -> Contender:
    base, merged = models.base(work, model), work / f"{model.name}-merged"
    ranks = {"adapter": 16, "other": 8, "large": 64}
    paths = {name: models.adapter(work, model, Lora(rank)) for name, rank in ranks.items()}
    if not merged.exists():
        measure.run([*LORAFOLD, "merge", base, paths["adapter"], "-o", merged])
    output = work / "depth-output"
    paths |= {"base": base, "merged": merged, "output": output}
    half = measure.size(paths["large"]) // 2
    sizes = {"mlp": model.mlp // 2, "layers": model.layers, "half": half}
    command = [*LORAFOLD, *(word.format(**paths, **sizes) for word in CASES[case].split())]
    name = f"{model.layers} blocks, {measure.size(base) / 1e9:.2g} GB"
    return Contender(name, command, [base, merged], output)


def main() -> None:
    options = measure.parse_options(__doc__, list(CASES))
    print(measure.machine(["lorafold", "torch"]), flush=True)
    shapes = [Llama(1280, 3520, layers, 49_152).scaled(options.scale) for layers in DEPTHS]
    for case in options.cases:
        pair = [contender(case, shape, options.work) for shape in shapes]
        measure.report(case, pair, measure.compare(pair, options.repeats), [pair[0].name])


if __name__ == "__main__":
    main()
