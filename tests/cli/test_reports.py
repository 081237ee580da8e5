"""What holds for the report of every command: the verdict comes first, in 80 columns."""

import re
import shutil

import pytest

from lorafold.cli.terminal import labelled
from tests.support import plain, widths

LONG = "a_rather_long_name_for_a_module." * 2
READING = {
    "inspect a --base base": "a is an adapter in peft format",
    "inspect base": "base is a whole model",
    "inspect many --each": "Found 1 adapter",
    "verify tuned base a": "tuned is a faithful merge.",
    "verify base base a": "base is not a faithful merge.\nIt holds none of the update.",
    "compare a a:2": "The 2 updates point the same way",
    "metadata a": "a has ",
}
WRITING = {
    "merge base a": ("Merged 1 module into the base.", "Would merge"),
    "resize a --rank 1": ("Resized 1 module, with an error of", "Would resize"),
    "resize many --each --rank 1": ("Resized 1 adapter.", "Would resize"),
    "extract base tuned --rank 1": ("Extracted an adapter of 1 module", "Would extract"),
    "combine a a:2": ("Combined 2 adapters into one of 1 module, with no", "Would combine"),
    "convert a --to kohya": ("Converted 1 module to kohya format, with no", "Would convert"),
    "metadata a --set k=v": ("Copied a with new metadata.", "Would copy"),
    "shrink llama --mlp 8": ("Shrank the model to", "Would shrink"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    tensors, pairs = {f"{LONG}proj.weight": plain.noise(12, 10)}, plain.factors([f"{LONG}proj"])
    plain.save_model(root / "base", tensors)
    plain.save_model(root / "tuned", plain.merged(tensors, pairs))
    plain.save_peft(root / "a", pairs)
    plain.save_peft(root / "many/a", pairs)
    widths.saved(widths.transformer("llama"), root / "llama")
    return root


@pytest.fixture
def report(inputs, tmp_path, cli, monkeypatch):
    """Gives what a command line prints, once that has passed the checks that all reports must."""
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "here"))
    monkeypatch.setenv("COLUMNS", "80")

    def printed_by(line):
        text = cli(*line.split()).out
        assert re.match(r"\S.*\.\n", text), "the first line is a whole sentence"
        assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
        assert not re.search(r"dialect|(?<!\.)recipe|carried|placement|side file|None", text)
        return text

    return printed_by


@pytest.mark.parametrize("line", READING)
def test_what_was_found_comes_first(line, report):
    assert report(line).startswith(READING[line])


@pytest.mark.parametrize("line", WRITING)
def test_what_was_done_comes_first_and_then_where_the_result_is(line, report):
    done, planned = WRITING[line]
    first, second, *_ = report(f"{line} -o out --dry-run").splitlines()
    assert first.startswith(planned)
    assert re.fullmatch(r"The result would be in out \(.*B\)\. Nothing was written\.", second)
    first, second, *_ = report(f"{line} -o out").splitlines()
    assert first.startswith(done) and re.fullmatch(r"The result is in out \(.*B\)\.", second)


@pytest.mark.parametrize(
    "line",
    [
        "inspect a --spectrum",
        "merge base a --dry-run",
        "verify base base a",
        "resize a --rank 1 --dry-run",
        "extract base tuned --rank 1 --dry-run",
        "combine a a:2 --rank 1 --dry-run",
        "convert a --to kohya --rank 1 --dry-run",
    ],
)
def test_no_name_is_cut(line, report):
    assert f"{LONG}proj".replace(".", "_") in report(line).replace(".", "_")


@pytest.mark.parametrize(
    ("steps", "length"), [("auto", "for as long as that helps"), ("50", "for up to 50 steps")]
)
def test_a_dry_run_says_that_it_would_heal(steps, length, report):
    text = report(f"shrink llama --mlp 8 --heal {steps} --dry-run")
    assert text.splitlines()[0].endswith(", and heal it.") and length in " ".join(text.split())


def test_a_name_that_does_not_fit_beside_its_label_goes_below_it(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = list(labelled([("not replaced", f"{LONG}weight"), ("rank", "8"), ("skipped", "")]))
    assert lines == ["  not replaced", f"    {LONG}weight", "  rank          8"]
