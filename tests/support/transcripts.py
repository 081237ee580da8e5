"""Runs the code blocks of the manual, and checks or writes the output that they show.

    python -m tests.support.transcripts PAGE... [--no-real]

writes the real output into the `console` blocks of those pages. In such a block, each `$ command`
is followed by its stdout and then its stderr, as on a terminal of 80 columns. A line `...` stands
for any lines, and stays where it is. To show only the first two lines of a new command, write two
lines of any text and then `...`. A command that fails must show its `error:` line, or end with the
comment `# exits with 1`. A command whose program is not installed is passed over.

Each `##` section runs from top to bottom in its own copy of the tiny stand-in files, unless a block
has one of these comments on the line above it:

    <!-- real -->
    <!-- real: tutor=real/smollm2-tutor other.txt=text/wikitext2-test.txt -->

All the marked blocks of a page run in order in one folder, on real models from the Hub. The folder
starts with `examples/`, and with a copy of each NAME=PATH from the reference folder `../shared`.
NAME=gguf:REPO is instead a Q8_0 file of that Llama from the Hub.
"""

import argparse
import contextlib
import difflib
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lorafold.cli
from tests.support import examples

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
GAP = "..."
# In a `sh` block these are not run, since they install, serve, or need more than the stand-ins.
OTHER_PROGRAMS = "pip pipx uv make .ci/run python llama-completion llama-quantize ollama".split()
_BLOCK = re.compile(r"^(?:<!-- (real\b[^\n]*?) -->\n+)?```(\w*)\n(.*?)^```", re.M | re.S)
_VARYING = re.compile(
    rf"\b\d[\d.,]* (?:ms|s|min|[kMG]?B/s)\b|{re.escape(tempfile.gettempdir())}[/\\]\S*"
)
_FIGURE = re.compile(r"((?<![\w.])\d+\.\d+(?:e[-+]\d+)?(?![\w.]\w))")


class Block(NamedTuple):
    language: str
    code: str
    mark: str | None
    start: int  # of the code in its page


def blocks(text):
    found = (Block(m[2], m[3], m[1], m.start(3)) for m in _BLOCK.finditer(text))
    return [block for block in found if block.language in ("sh", "console", "python")]


def real_blocks(text):
    return [block for block in blocks(text) if block.mark]


def sections(text):
    """Yields each section's heading, and its blocks that run on the stand-ins."""
    unmarked = [block for block in blocks(text) if not block.mark]
    for section in re.finditer(r"(.*)(?:\n(?!## ).*)*", text):
        if own := [block for block in unmarked if section.start() < block.start < section.end()]:
            yield section[0].strip("#\n ").partition("\n")[0], own


def copy_real_inputs(marked, folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name, path in dict(re.findall(r"(\S+)=(\S+)", " ".join(b.mark for b in marked))).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.startswith("gguf:"):
            examples.save_hub_model_as_gguf(path.removeprefix("gguf:"), folder / name)
        else:
            copy = shutil.copytree if (SHARED / path).is_dir() else shutil.copyfile
            copy(SHARED / path, folder / name)


def run_command(line):
    """Returns a command's status and the lines that it prints, or None if it is not installed."""
    words = shlex.split(line, comments=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with mock.patch.dict(os.environ, COLUMNS="80", PATH=path):
        if words[0] == "lorafold" and not {"|", ">", "&&"} & set(words):
            status, out, err = _run_in_process(words)
        elif shutil.which(words[0]):
            done = subprocess.run(line, shell=True, capture_output=True, encoding="utf-8", input="")
            status, out, err = done.returncode, done.stdout, done.stderr
        else:
            return None
    notices = (
        textwrap.fill(n, 80, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
        if re.match(r"(error|warning|assumed): ", n)
        else n
        for n in err.splitlines()
    )
    text = "\n".join([*out.splitlines(), *notices]).replace(f"{Path.cwd()}{os.sep}", "")
    return status, [printed.rstrip() for printed in text.rstrip().splitlines()]


def _run_in_process(words):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            with mock.patch.object(sys, "argv", words):
                lorafold.cli.run()
        except SystemExit as ended:
            status = ended.code
    return status, out.getvalue(), err.getvalue()


def same_line(shown, printed):
    """Tells whether two lines differ only in times, temporary paths and the last digits."""
    ours, theirs = (
        _FIGURE.split(" ".join(_VARYING.sub("*", line).split())) for line in (shown, printed)
    )
    return ours[::2] == theirs[::2] and all(map(_same_figure, ours[1::2], theirs[1::2]))


def _same_figure(shown, printed):
    digits, _, exponent = shown.partition("e")
    last_place = 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    significant = len(digits.replace(".", "").lstrip("0"))
    slack = last_place * {0: 0, 1: 0, 2: 1}.get(significant, 3)
    return (
        abs(float(shown) - float(printed)) <= 1.01 * slack + 1e-6
    )  # below that, it is rounding noise


def matches(shown, printed):
    if not shown:
        return not printed
    if shown[0] == GAP:
        return any(matches(shown[1:], printed[start:]) for start in range(len(printed) + 1))
    return bool(printed) and same_line(shown[0], printed[0]) and matches(shown[1:], printed[1:])


def with_gaps(shown, printed):
    """Returns the printed lines, less those in the places where `shown` has a gap."""
    lines = []
    for _, i, j, k, m in difflib.SequenceMatcher(None, shown, printed, False).get_opcodes():
        old, new = shown[i:j], printed[k:m]
        lines += _in_place_of(old, new) if GAP in old else new
    return lines


def _in_place_of(old, new):
    """Keeps as many new lines as `old` has. A run between gaps goes where its first line fits."""
    gaps = [n for n, line in enumerate(old) if line == GAP]
    head, *middle, tail = (old[a + 1 : b] for a, b in pairwise([-1, *gaps, len(old)]))
    lines, start, end = new[: len(head)], len(head), len(new) - len(tail)
    if start >= end:
        return new
    for run in filter(None, middle):
        fit = {n: difflib.SequenceMatcher(None, run[0], new[n]).ratio() for n in range(start, end)}
        at = max(fit, key=fit.get, default=end)
        lines += [GAP] * (at > start) + new[at : (start := min(at + len(run), end))]
    return lines + [GAP] * (end > start) + new[end:]


def run_block(block):
    """Runs a block in the current folder, and returns its code with any stale output renewed."""
    if block.language == "console":
        return "".join(map(_renewed, re.split(r"^(?=\$ )", block.code, flags=re.M)[1:]))
    if block.language == "python":
        exec(block.code, {})
        return block.code
    for line in re.findall(r"^[^#\n].*", block.code.replace("\\\n", ""), re.M):
        if (program := line.split()[0]) not in OTHER_PROGRAMS:
            assert program == "lorafold", line
            status, printed = run_command(line)
            assert status == 0, "\n".join([line, *printed])
    return block.code


def _renewed(entry):
    command, output, spacing = re.fullmatch(r"\$ ((?:.*\\\n)*.*\n)((?s:.*?))(\n*)", entry).groups()
    if not (done := run_command(command.replace("\\\n", ""))):
        return entry
    (status, printed), shown = done, output.splitlines()
    is_current = matches(shown, printed)
    lines = shown if is_current else with_gaps(shown, printed)
    may_fail = any(line.startswith(("error: ", "Error: ")) for line in lines)
    stated = re.search(r"# exits with (\d+)", command)
    is_right = status == int(stated[1]) if stated else bool(status) == may_fail
    assert is_right, "\n".join([f"{command.strip()} exited with {status}", *printed])
    if is_current:
        return entry
    return f"$ {command}" + "".join(f"{line}\n" for line in lines) + spacing[bool(shown) :]


def write_output(page, stand_ins, with_real):
    text, renewed = page.read_text("utf-8"), {}
    groups = [group for _, group in sections(text)] + [real_blocks(text)] * with_real
    for group in (g for g in groups if any(block.language == "console" for block in g)):
        with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
            if group[0].mark:
                copy_real_inputs(group, Path(name))
            else:
                if not any(stand_ins.iterdir()):
                    examples.save_stand_ins(stand_ins)
                shutil.copytree(stand_ins, name, copy_function=os.link, dirs_exist_ok=True)
            renewed |= {block: run_block(block) for block in group}
    for block in sorted(renewed, key=lambda block: -block.start):
        text = text[: block.start] + renewed[block] + text[block.start + len(block.code) :]
    page.write_text(text, "utf-8")


def main():
    parser = argparse.ArgumentParser(description="Write the real output into console blocks.")
    parser.add_argument("pages", metavar="PAGE", nargs="+", type=Path)
    parser.add_argument("--no-real", action="store_true", help="leave the marked blocks alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as stand_ins:
        for page in arguments.pages:
            write_output(page, Path(stand_ins), not arguments.no_real)


if __name__ == "__main__":
    main()
