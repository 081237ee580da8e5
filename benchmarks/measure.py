"""Time whole processes side by side and print the results as Markdown.

Before each timed run its inputs are read into the page cache and dirty pages are flushed. The
contenders take turns, so that a slow spell of the machine falls on all of them. Checking and
deleting an output are outside the timing.

On Linux a child's peak memory starts from its parent's. The measuring process must therefore stay
small: it never imports torch, and sends heavy work through `in_child`.
"""

import argparse
import multiprocessing
import os
import platform
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

Command = Sequence[str | Path]


class Sample(NamedTuple):
    """One run: its wall time, and its peak resident memory in bytes."""

    seconds: float
    peak: int


@dataclass(frozen=True)
class Contender:
    """A command to time. `check` raises if the output is wrong; `once` is for slow peers."""

    name: str
    command: Command
    inputs: Sequence[Path] = ()
    output: Path | None = None
    check: Callable[[], object] | None = None
    once: bool = False
    uses_torch: bool = True


def in_child(function: Callable[..., Any], *arguments: object) -> Any:
    """Call a module-level function in a fresh interpreter and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def released() -> list[str]:
    """Give the command that runs `lorafold` from the checkout that $RELEASED names.

    It is empty if the variable is unset, and a benchmark then leaves that contender out.
    """
    if not (checkout := os.environ.get("RELEASED")):
        return []
    source = Path(checkout).resolve() / "src"
    if not (source / "lorafold").is_dir():
        sys.exit(f"$RELEASED must name a checkout of lorafold, but {source}/lorafold is missing")
    return ["env", f"PYTHONPATH={source}", sys.executable, "-m", "lorafold"]


def run(command: Command) -> Sample:
    """Run a command offline to its end. If it fails, exit with what it printed."""
    words = [str(word) for word in command]
    # An installed package has its bytecode, so let an editable one keep that too.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(words, stdout=log, stderr=log, env=environment) as process:
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{shlex.join(words)}\nexited with {process.returncode}:\n{log.read()}")
    return Sample(seconds, usage.ru_maxrss * 1024)


def files(path: Path) -> list[Path]:
    """List the files in a folder, or the file itself."""
    return [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())


def size(path: Path) -> int:
    """Count the bytes in a file or folder."""
    return sum(file.stat().st_size for file in files(path))


def remove(path: Path | None) -> None:
    """Delete a file or folder if it is there."""
    if path and path.is_dir():
        shutil.rmtree(path)
    elif path:
        path.unlink(missing_ok=True)


def warm(paths: Iterable[Path]) -> None:
    """Read files and folders into the page cache."""
    buffer = bytearray(1 << 20)
    for path in paths:
        for file in files(path):
            with file.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass


def compare(contenders: Sequence[Contender], repeats: int) -> dict[str, list[Sample]]:
    """Run the contenders in turn, `repeats` times over, and return the samples by name."""
    samples: dict[str, list[Sample]] = {contender.name: [] for contender in contenders}
    for repeat in range(repeats):
        for contender in contenders:
            if contender.once and repeat:
                continue
            remove(contender.output)
            warm(contender.inputs)
            os.sync()
            try:
                sample = run(contender.command)
                if contender.check:
                    contender.check()
            finally:
                remove(contender.output)
            samples[contender.name].append(sample)
            print(f"  {contender.name}: {sample.seconds:.2f} s", file=sys.stderr)
    return samples


def median(samples: Iterable[Sample]) -> float:
    """Give the median wall time."""
    return statistics.median(sample.seconds for sample in samples)


@cache
def bare_torch() -> Sample:
    """Measure `import torch` alone, as the second of two runs so that its files are cached."""
    command = [sys.executable, "-c", "import torch"]
    run(command)
    return run(command)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table whose columns after the first are right-aligned."""
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def report(
    title: str,
    contenders: Sequence[Contender],
    samples: dict[str, list[Sample]],
    peers: Sequence[str],
) -> None:
    """Print one comparison: median times, their ratio to each peer's, and the highest peaks."""
    header = ["Command", "Runs", "Median, s", "Range, s", *(f"Time / {peer}" for peer in peers)]
    header += ["Peak, MB", "Above `import torch`, MB"]
    rows = []
    for contender in contenders:
        runs = samples[contender.name]
        times, peak = sorted(r.seconds for r in runs), max(r.peak for r in runs)
        spread = f"{times[0]:.2f}–{times[-1]:.2f}" if len(runs) > 1 else ""
        row = [contender.name, str(len(runs)), f"{median(runs):.2f}", spread]
        row += [f"{median(runs) / median(samples[peer]):.3g}×" for peer in peers]
        above = f"{(peak - bare_torch().peak) / 1e6:.0f}" if contender.uses_torch else ""
        rows.append([*row, f"{peak / 1e6:.0f}", above])
    print(f"\n### {title}\n\n{table(header, rows)}", flush=True)


def machine(packages: Sequence[str]) -> str:
    """Describe the hardware, the packages' versions and the cost of `import torch`."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = ", ".join(f"{name} {installed.get(name, 'not installed')}" for name in packages)
    return (
        f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores, "
        f"{memory / 1e9:.0f} GB of memory; Linux {platform.release()}, "
        f"Python {platform.python_version()}, {versions}. "
        f"A bare `import torch` takes {bare_torch().seconds:.2f} s "
        f"and {bare_torch().peak / 1e6:.0f} MB."
    )


def parse_options(description: str | None, cases: Sequence[str]) -> argparse.Namespace:
    """Read the options that all benchmarks share: `cases`, `work`, `repeats` and `scale`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(cases)} (default: all)")
    add("--work", type=Path, default="build/benchmarks", help="data folder (default: %(default)s)")
    add("--repeats", type=int, default=3, help="timed runs of a command (default: %(default)s)")
    add("--scale", type=float, default=1.0, help="multiplies sizes; 0.001 makes a smoke run")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in cases]:
        parser.error(f"unknown case {unknown[0]}; choose from {', '.join(cases)}")
    if options.repeats < 1 or not options.scale > 0:
        parser.error("--repeats and --scale must be positive")
    options.cases = options.cases or list(cases)
    options.work = options.work.resolve()
    return options
