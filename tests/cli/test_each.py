"""What the commands print with `--each`, and how they end."""

import json
import signal

import pytest
from rich.cells import cell_len

from lorafold.cli import progress
from lorafold.operations.each import writing
from tests.support.libraries import files, save_kohya

COMMANDS = ["inspect", "resize -o out --rank 2", "convert -o out --to kohya"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    for seed, name in enumerate("ac"):
        save_kohya(tmp_path / f"in/{name}.safetensors", seed)
    return tmp_path / "in"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_status_is_1_only_if_a_file_is_bad_which_is_then_named(command, cli, folder):
    assert cli(*command.split(), "in", "--each").status == 0
    (folder / "b.safetensors").write_bytes(b"")
    done = cli(*command.split(), "in", "--each")
    assert done.status == 1 and done.out.splitlines()[0].endswith(". 1 file failed.")
    assert done.err.startswith("error: in/b.safetensors") and "c.safetensors" in done.out
    done = cli(*command.split(), "in", "--each", "--json")
    assert done.status == 1 and json.loads(done.out)["items"][1]["status"] == "failed"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_table_fits_80_columns_and_shows_names_as_text(command, cli, folder):
    names = ["a_long_name_" * 5, "水墨画の画風" * 2, "[red]\x1b[2J"]
    words = {"modelspec.trigger_phrase": "\x1b]0;title\x07, " + "many words, " * 2 + "w" * 40}
    for name in names:
        save_kohya(folder / f"{name}.safetensors", metadata=words)
    printed = cli(*command.split(), "in", "--each").out
    assert max(map(cell_len, printed.splitlines())) <= 80 and "\x1b" not in printed
    assert all(name.replace("\x1b", r"\x1b") in printed for name in names)


def test_ctrl_c_stops_it_after_the_first_output_too(cli, folder, monkeypatch):
    monkeypatch.setattr(progress, "_signals", [])
    monkeypatch.setattr(progress, "_committing", type(progress._committing)())
    monkeypatch.setattr(writing, "details_of", lambda _: progress.interrupt(signal.SIGINT, None))
    done = cli("resize", "in", "--each", "-o", "out", "--rank", 2)
    assert (done.status, done.err) == (130, "error: interrupted; run it again to go on\n")
    assert files(folder.parent / "out") == {"a.safetensors"}


@pytest.mark.parametrize("option", ["--plot=a.png", "--spectrum", "--initial=in/a.safetensors"])
def test_an_option_for_one_adapter_is_wrong_usage(option, cli):
    done = cli("inspect", "in", "--each", option)
    assert done.status == 2 and "one adapter" in done.err
