"""What holds for every command: its help, its options, its output and its completion."""

import inspect
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import lorafold
from lorafold.cli import app, compat
from lorafold.dialects.writing import OUTPUT_DIALECTS
from tests.support import plain

COMMANDS = [name for name in lorafold.__all__ if name.islower()]
NEED_NO_OUTPUT = ("inspect", "verify", "compare", "metadata")
LONG = "a_rather_long_name_for_a_module." * 2


@pytest.mark.parametrize(
    "command", ["", *COMMANDS, "compat", *(f"compat {s}" for s in compat.SCRIPTS)]
)
def test_help_has_an_example_and_fits_80_columns(command, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    done = cli(*command.split(), "--help")
    assert done.status == 0 and f"lorafold {command}" in done.out.partition("Example")[2]
    assert max(map(len, done.out.splitlines())) <= 80


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_the_options_of_its_function(command):
    options = {entry.name for entry in typer.main.get_command(app).commands[command].params}
    options = {name.removeprefix("no_") for name in options} - {"json", "quiet", "plot"}
    assert options == inspect.signature(getattr(lorafold, command)).parameters.keys() - {"progress"}


def test_an_argument_has_one_default_on_all_commands():
    defaults = {}
    for command in COMMANDS:
        for name, entry in inspect.signature(getattr(lorafold, command)).parameters.items():
            if entry.default is not entry.empty and name != "method":
                assert defaults.setdefault(name, entry.default) == entry.default, name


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
def test_a_report_fits_80_columns_with_no_name_cut(line, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    tensors, pairs = {f"{LONG}proj.weight": plain.noise(12, 10)}, plain.factors([f"{LONG}proj"])
    plain.save_model(tmp_path / "base", tensors)
    plain.save_model(tmp_path / "tuned", plain.merged(tensors, pairs))
    plain.save_peft(tmp_path / "a", pairs)
    printed = cli(*line.split()).out
    assert max(map(len, printed.splitlines())) <= 80 and "\x1b" not in printed
    assert f"{LONG}proj".replace(".", "_") in printed.replace(".", "_")


@pytest.mark.parametrize("command", [c for c in COMMANDS if c not in NEED_NO_OUTPUT])
def test_a_missing_output_is_one_message(command, cli):
    done = cli(
        command, *["a", "b"][: 1 + (command == "extract")], *["--to=peft"] * (command == "convert")
    )
    assert (done.status, done.err) == (2, "error: name the output with -o, or pass --dry-run\n")


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_wrapped_errors_in_colour_unless_asked(no_colour, tmp_path):
    ours, theirs = pty.openpty()
    settings = {"NO_COLOR": no_colour, "TERM": "xterm", "COLUMNS": "60"}
    (tmp_path / "a.pth").write_text("not a model")
    command = [sys.executable, "-m", "lorafold", "inspect", "a.pth"]
    subprocess.run(command, stderr=theirs, cwd=tmp_path, env=os.environ | settings, check=False)
    printed = os.read(ours, 4096).decode()
    os.close(ours), os.close(theirs)
    assert ("31m" in printed) != bool(no_colour) and len(printed.splitlines()) > 1


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", "resize"),
        ("merge --dry", "--dry-run"),
        ("convert a --to co", "comfy"),
        ("merge ./", ""),
    ],
)
def test_bash_completes_commands_options_and_values(typed, offered):
    """Where nothing is offered, bash falls back on paths."""
    if not shutil.which("bash"):
        pytest.skip("bash is absent")
    script = f"""
        source <(lorafold --show-completion)
        COMP_WORDS=(lorafold {typed}); COMP_CWORD={len(typed.split())}
        _lorafold_completion lorafold; echo "${{COMPREPLY[@]}}"
    """
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-c", script], env=os.environ | path, text=True)
    assert printed.strip() == offered


def test_a_new_dialect_needs_no_line_in_the_command_line(cli, monkeypatch):
    monkeypatch.setitem(OUTPUT_DIALECTS, "toy", OUTPUT_DIALECTS["peft"])
    assert "mlx or toy." in " ".join(cli("convert", "--help").out.split())
    assert cli("convert", "a").err.endswith("mlx, toy\n")


def test_only_the_help_that_lists_the_dialects_imports_them():
    command = [sys.executable, "-X", "importtime", "-m", "lorafold"]
    merge, convert = (
        subprocess.run(
            [*command, name, "--help"], capture_output=True, text=True, check=True
        ).stderr
        for name in ("merge", "convert")
    )
    assert "lorafold.dialects" not in merge and "lorafold.dialects" in convert
    assert " torch\n" not in convert
