"""Measure `--calibrate` of resize and extract, by its KL against that of the plain SVD.

size, rank: SmolLM2-135M-Instruct, extracted at rank 32, cut to the bytes of rank 8, or to rank 8.
adapters: those in $ADAPTERS (folders, separated as in PATH), reduced to a quarter of their rank.
extract: the same extraction made at rank 8, against the fine-tune itself.

Each is calibrated with the default options on WikiText-2's validation text, and scored on its test
text, and some on Python code. $WIKITEXT is as for benchmarks.shrink. --scale acts on --windows.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lorafold
from benchmarks import measure
from benchmarks.extract import RANK, folders
from lorafold.calibration.settings import CalibrationOptions
from lorafold.calibration.variants import Variant
from lorafold.models.opening import open_model
from lorafold.operations.evaluating import Evaluator, whole_model, with_adapters
from lorafold.operations.inputs import open_one_adapter, parse_hints
from lorafold.storage.hub import HubAccess

CODE = Path(argparse.__file__)


def wikitext(part: str) -> Path:
    return Path(os.environ["WIKITEXT"]) / f"wikitext2-{part}.txt"


def adapted(base: Path | str, adapter: Path | str) -> Variant:
    opened = open_one_adapter(adapter, HubAccess(), parse_hints(None, None, None, None))
    return with_adapters(Path(adapter).name, open_model(base, HubAccess()), [opened])


def compare(
    name: str,
    write: Callable[..., lorafold.ResizeReport | lorafold.ExtractReport],
    base: Path | str,
    reference: Variant,
    texts: list[Path],
    options: argparse.Namespace,
) -> None:
    """Calls `write` with and without calibration, and scores both results as they are stored."""
    plain = write(options.work / f"{name}-plain", force=True)
    start, windows = time.process_time(), max(1, round(32 * options.scale))
    fitted = write(options.work / name, force=True, calibrate=wikitext("valid"), windows=windows)
    seconds, done = time.process_time() - start, fitted.calibration
    print(
        f"\n### {name}\n\n{fitted.size_bytes:,} bytes against {plain.size_bytes:,}, in "
        f"{seconds:.0f} CPU-seconds. On held-back text the KL is {done.svd_loss:.3g} by the plain "
        f"SVD, {done.weighted_loss:.3g} weighted, and {done.loss:.3g} after {done.steps} steps.\n",
        flush=True,
    )
    print(measure.table(["Scored on", "KL", "Plain SVD", "Ratio"], []), flush=True)
    results = [adapted(base, report.output) for report in (fitted, plain)]
    for text in texts:
        settings = CalibrationOptions.for_evaluation(text, None, 256, "cpu")
        ours, theirs = (
            s.kl for s in Evaluator(settings, reference, None, None).run(results).results
        )
        print(f"| {text.name} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f}× |", flush=True)


def resized_extraction(name: str, options: argparse.Namespace) -> None:
    base, tuned = folders()
    source = options.work / f"{name}-source"
    lorafold.extract(base, tuned, source, rank=RANK, force=True)
    sizes, texts = {"rank": RANK // 4}, [wikitext("test")]
    if name == "size":
        sizes = {"max_size": lorafold.resize(source, dry_run=True, **sizes).size_bytes}
        texts.append(CODE)
    write = partial(lorafold.resize, source, base=base, **sizes)
    compare(name, write, base, adapted(base, source), texts, options)


def adapters(name: str, options: argparse.Namespace) -> None:
    for path in filter(None, os.environ.get("ADAPTERS", "").split(os.pathsep)):
        report = lorafold.inspect(path)
        base, rank = report.trained_on, max(module.rank or 0 for module in report.modules) // 4
        write, texts = partial(lorafold.resize, path, rank=rank), [wikitext("test"), CODE]
        compare(Path(path).name, write, base, adapted(base, path), texts, options)


def extraction(name: str, options: argparse.Namespace) -> None:
    base, tuned = folders()
    write = partial(lorafold.extract, base, tuned, rank=RANK // 4)
    reference = whole_model("fine-tune", open_model(tuned, HubAccess()))
    compare(name, write, base, reference, [wikitext("test")], options)


def main() -> None:
    cases = dict.fromkeys(("size", "rank"), resized_extraction)
    cases |= {"adapters": adapters, "extract": extraction}
    options = measure.parse_options(__doc__, list(cases))
    options.work.mkdir(parents=True, exist_ok=True)
    for case in options.cases:
        cases[case](case, options)


if __name__ == "__main__":
    main()
