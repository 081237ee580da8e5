"""The commands that messages give for installing an optional library."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest

import lorafold
from lorafold import deferred
from lorafold.deferred import EXTRAS, install_command


def test_the_packages_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    declared = project["project"]["optional-dependencies"]
    assert {name: declared[name] for name in EXTRAS} == {n: list(p) for n, p in EXTRAS.items()}


@pytest.mark.parametrize(
    ("installer", "start"),
    [
        ("pip", ["my tools/python", "-m", "pip", "install"]),
        ("uv", ["uv", "pip", "install", "--python", "my tools/python"]),
        ("pipx", ["pipx", "inject", "lorafold"]),
    ],
)
def test_the_command_installs_into_the_running_environment(installer, start, tmp_path, monkeypatch):
    (prefix := tmp_path / "lorafold").mkdir()
    if installer == "pipx":
        (prefix / "pipx_metadata.json").write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "prefix", str(prefix))
        patch.setattr(sys, "executable", "my tools/python")
        patch.setattr(deferred, "find_spec", lambda name: installer == "pip")
        command = install_command("calibrate")
    assert shlex.split(command) == [*start, "psutil", "transformers>=5"]
    assert '"transformers>=5"' in command  # or a shell would write a file called =5


def test_no_message_asks_a_package_index_for_lorafold():
    sources = Path(lorafold.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "'lorafold[" in path.read_text("utf-8")] == []
