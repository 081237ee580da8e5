"""Every example in the README, the docs and the help runs, and every link leads somewhere."""

import os
import re
import shlex
import shutil
import types
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import save_file

import lorafold
from lorafold.architectures.core import detection, width_lookup
from lorafold.cli import app
from lorafold.dialects import reading
from tests.support import examples, plain

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
OTHER_PROGRAMS = ("pip", "make", ".ci/run", "python", "llama-completion")
_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def sections():
    for name, path in PAGES.items():
        for text in re.split(r"^(?=## )", path.read_text(), flags=re.MULTILINE):
            if name != "extending.md" and "lorafold" in str(blocks := _BLOCK.findall(text)):
                yield pytest.param(blocks, id=f"{name}: {text.splitlines()[0].strip('# ')}")


def help_examples():
    group = typer.main.get_command(app)
    for command in (group, *group.commands.values()):
        yield from re.findall(r"^ +(lorafold .*)", command.help, re.MULTILINE)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    root = tmp_path_factory.mktemp("stand-ins")
    for save in (examples.language_models, examples.diffusion_models, examples.native_models):
        save(root)
    return root


@pytest.fixture
def shell(stand_ins, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "here", copy_function=os.link))

    def run(line):
        program, *arguments = shlex.split(line, comments=True)
        if program not in OTHER_PROGRAMS:
            done = cli(*arguments)
            assert (program, done.status) == ("lorafold", 0), f"{line}\n{done.err}"

    return run


@pytest.mark.parametrize("blocks", list(sections()))
def test_a_section_runs_from_top_to_bottom(blocks, shell):
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        for line in filter(None, code.splitlines()) if language == "sh" else ():
            shell(line)


@pytest.mark.parametrize("line", dict.fromkeys(help_examples()))
def test_an_example_in_the_help_runs(line, shell):
    if line.startswith("lorafold verify"):
        shell(line.replace("verify", "merge -o"))
    shell(line)


@pytest.fixture
def extensions(monkeypatch):
    modules = []
    for _, code in _BLOCK.findall(PAGES["extending.md"].read_text()):
        modules.append(types.ModuleType("extension"))
        exec(code, vars(modules[-1]))
    dialect, layout, table = modules
    monkeypatch.setattr(reading, "DIALECTS", (dialect, *reading.DIALECTS))
    monkeypatch.setattr(detection, "FAMILIES", (*detection.FAMILIES, layout))
    monkeypatch.setattr(width_lookup, "WIDTH_TABLES", (table.Mine,))


def test_the_example_dialect_merges_through_the_example_layout(extensions, tmp_path):
    up, down, name = plain.noise(2, 3), plain.noise(3, 5), "tiny_blocks.0.mixer.to_k"
    path = tmp_path / "a.safetensors"
    save_file({f"{name}.left": up, f"{name}.right": down}, path, {"alpha": "6"})
    small = lorafold.resize(path, tmp_path / "b.safetensors", rank=2).output
    for adapter in (path, small):
        (found,) = lorafold.merge(
            {"stages.0.mix.qkv.weight": torch.zeros(8, 5)}, adapter
        ).tensors.values()
        torch.testing.assert_close(found, torch.nn.functional.pad(2 * up @ down, (0, 0, 4, 2)))


def test_the_example_architecture_is_narrowed(extensions):
    tensors = {"blocks.0.up.weight": plain.noise(6, 4), "blocks.0.down.weight": plain.noise(4, 6)}
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 1}
    config = {"model_type": "mine", "num_hidden_layers": 1, **sizes}
    up, down = lorafold.shrink(tensors, config=config, mlp=5).tensors.values()
    assert torch.equal(up, plain.noise(6, 4)[:5]) and torch.equal(down, plain.noise(4, 6)[:, :5])


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_a_page_and_a_heading(name):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.is_file(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
