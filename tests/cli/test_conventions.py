"""What holds for every command: its options, its colours, its imports and its completion."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import lorafold
from lorafold.cli import app
from lorafold.dialects.writing import OUTPUT_DIALECTS

COMMANDS = [name for name in lorafold.__all__ if name.islower()]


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


@pytest.mark.parametrize("no_colour", ["", pytest.param("1", marks=pytest.mark.slow)])
def test_a_terminal_gets_wrapped_errors_in_colour_unless_asked(no_colour, tmp_path):
    ours, theirs = pytest.importorskip("pty").openpty()
    settings = {"NO_COLOR": no_colour, "TERM": "xterm", "COLUMNS": "60"}
    (tmp_path / "a.pth").write_text("not a model")
    command = [sys.executable, "-m", "lorafold", "inspect", "a.pth"]
    subprocess.run(command, stderr=theirs, cwd=tmp_path, env=os.environ | settings, check=False)
    printed = os.read(ours, 4096).decode()
    os.close(ours), os.close(theirs)
    assert ("31m" in printed) != bool(no_colour) and len(printed.splitlines()) > 1


@pytest.mark.slow_except("*comfy")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", "resize"),
        ("merge --dry", "--dry-run"),
        ("convert a --to co", "comfy"),
        ("merge ./", ""),
        ("compat ko", "kohya-resize"),
    ],
)
def test_bash_completes_commands_options_and_values(typed, offered):
    """Where nothing is offered, bash falls back on paths."""
    if os.name != "posix" or not shutil.which("bash"):
        pytest.skip("it needs bash on a POSIX system")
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
