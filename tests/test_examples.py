"""Every example in the README, the docs and the help runs, and prints what the page shows.

`tests/support/transcripts.py` has the rules, and the command that renews a page's output.
"""

import os
import re
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
import typer
from safetensors.torch import save_file

import lorafold
from lorafold.architectures import registry
from lorafold.cli import app
from lorafold.dialects import reading
from lorafold.methods import registry as methods
from lorafold.quantisation import codecs
from tests.support import examples, plain, transcripts

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix().removeprefix("docs/"): path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}
STALE = "the output has changed; `python -m tests.support.transcripts PAGE` renews it"


def marks_for(code):
    """An example that trains, or starts Ray, is slow."""
    return [pytest.mark.slow] if re.search(r"--(heal|ray)\b", code) else []


def sections():
    for name, text in TEXTS.items():
        for heading, blocks in transcripts.sections(text):
            if name != "extending.md" and any("lorafold" in block.code for block in blocks):
                marks = marks_for("".join(block.code for block in blocks))
                yield pytest.param(blocks, id=f"{name}: {heading}", marks=marks)


def help_examples():
    group = typer.main.get_command(app)
    for command in (group, *group.commands.values()):
        yield from re.findall(r"^ +(lorafold .*)", command.help, re.MULTILINE)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    examples.save_stand_ins(root := tmp_path_factory.mktemp("stand-ins"))
    return root


@pytest.fixture
def among_stand_ins(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "here", copy_function=os.link))


@pytest.mark.parametrize("blocks", list(sections()))
def test_a_section_runs_from_top_to_bottom(blocks, among_stand_ins):
    for block in blocks:
        assert transcripts.run_block(block) == block.code, STALE


@pytest.mark.reference
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if transcripts.real_blocks(TEXTS[name])])
def test_a_page_shows_what_real_models_give(name, hub, request, tmp_path, monkeypatch):
    blocks = transcripts.real_blocks(TEXTS[name])
    if any(re.search("=(?!gguf:)", block.mark) for block in blocks):
        request.getfixturevalue("shared")
    transcripts.copy_real_inputs(blocks, tmp_path)
    monkeypatch.chdir(tmp_path)
    for block in blocks:
        assert transcripts.run_block(block) == block.code, STALE


@pytest.mark.parametrize(
    "line", [pytest.param(line, marks=marks_for(line)) for line in dict.fromkeys(help_examples())]
)
def test_an_example_in_the_help_runs(line, among_stand_ins):
    merging = [line.replace("verify", "merge -o")] if line.startswith("lorafold verify") else []
    for command in (*merging, line):
        status, printed = transcripts.run_command(command)
        assert status == 0, printed


@pytest.mark.parametrize(
    ("shown", "printed", "agree"),
    [
        ("error 32.1%", "error  32.2%", True),
        ("KL 1.02e-05", "KL 1.04e-05", True),
        ("took 3 s, at 80.5 MB/s", "took 1.5 min, at 2 GB/s", True),
        ("a\n...\nd", "a\nb\nc\nd", True),
        ("error 32.1%", "error 33.1%", False),
        ("strength 0.7", "strength 0.8", False),
        ("rank 16", "rank 17", False),
        ("SD1.5", "SD1.4", False),
        ("size 1.9 MB", "size 1.9 GB", False),
        ("merged", "merged\nwarning: it is not", False),
        ("a\n...\nd", "a\nb\nc", False),
    ],
)
def test_shown_output_may_differ_only_in_times_and_last_digits(shown, printed, agree):
    assert transcripts.matches(shown.splitlines(), printed.splitlines()) == agree


def test_renewed_output_keeps_its_gap():
    assert transcripts.with_gaps(["x", "...", "y"], list("abcd")) == ["a", "...", "d"]
    printed = ["done", "rank 4", "error 2%", "size 1 kB"]
    assert transcripts.with_gaps(["...", "error 1%", "..."], printed) == ["...", "error 2%", "..."]


def test_a_gap_cannot_hide_a_failure():
    block = transcripts.Block("console", "$ lorafold inspect ./no-such-file\n...\n", None, 0)
    with pytest.raises(AssertionError, match="exited with 1"):
        transcripts.run_block(block)


def example(words):
    """The block of extending.md that has those words, run as a module."""
    blocks = transcripts.blocks(TEXTS["extending.md"])
    (code,) = (block.code for block in blocks if words in block.code)
    sys.modules["extension"] = module = types.ModuleType("extension")  # dataclasses look it up
    exec(code, vars(module))
    return module


def test_the_example_method_changes_weight_and_bias(monkeypatch):
    monkeypatch.setattr(methods, "METHODS", (*methods.METHODS, example("class RowGain").METHOD))
    base = {"a.weight": plain.noise(4, 6), "a.bias": plain.noise(4, seed=1)}
    adapter = {"a.row_gain": (gains := plain.noise(4, seed=2))}
    half = (1 + gains.double()) / 2
    merged = lorafold.merge(base, (adapter, 0.5)).tensors
    plain.assert_same(
        merged, {"a.weight": half[:, None] * base["a.weight"], "a.bias": half * base["a.bias"]}
    )
    assert lorafold.verify(merged, base, (adapter, 0.5)).faithful
    lora = lorafold.convert(adapter, to="comfy", base=base, rank=4).tensors
    plain.assert_same(lorafold.merge(base, (lora, 0.5)).tensors, merged)


def test_the_example_codec_keeps_its_format(monkeypatch, tmp_path):
    monkeypatch.setattr(codecs, "CODECS", (example("class NibbleWeight"), *codecs.CODECS))
    nibbles = torch.randint(256, (6, 32), dtype=torch.uint8, generator=torch.manual_seed(0))
    stored = {"a.nibbles": nibbles, "a.steps": (1 + plain.noise(6, 2).abs()).half()}
    settings = {"quant_method": "nibbles"}
    base = plain.save_model(tmp_path / "base", stored, quantization_config=settings)
    adapter = plain.save_peft(tmp_path / "adapter", pairs := plain.factors(["a"], (6, 64)))

    def decode(tensors):
        codes = torch.stack([tensors["a.nibbles"] % 16, tensors["a.nibbles"] // 16], 2).flatten(1)
        steps = tensors["a.steps"].double().repeat_interleave(32, 1)
        return (codes.double() - 8) * steps, steps

    expected = plain.merged({"a.weight": decode(stored)[0]}, pairs)
    plain.assert_same(lorafold.merge(base, adapter, dtype="float32").tensors, expected)
    plain.assert_same(lorafold.merge(base, (adapter, 0)).tensors, stored, 0)
    values, steps = decode(lorafold.merge(base, adapter).tensors)
    assert ((values - expected["a.weight"]).abs() <= 0.501 * steps).all()


@pytest.fixture
def tiny_family(monkeypatch):
    tiny = example("ARCHITECTURE = ").ARCHITECTURE
    monkeypatch.setattr(registry, "ARCHITECTURES", (*registry.ARCHITECTURES, tiny))


def test_the_example_family_merges_and_converts_across_its_layouts(tiny_family):
    up, down, name = plain.noise(4, 3), plain.noise(3, 4), "transformer.tiny_blocks.0.mixer.to_k"
    adapter = {f"{name}.lora_B.weight": up, f"{name}.lora_A.weight": down}
    converted = lorafold.convert(adapter, to="comfy").tensors
    assert all(key.startswith("diffusion_model.stages.0.mix.qkv.") for key in converted)
    for source in (adapter, converted):
        base = {"stages.0.mix.qkv.weight": torch.zeros(12, 4)}
        (found,) = lorafold.merge(base, source).tensors.values()
        torch.testing.assert_close(found, torch.nn.functional.pad(up @ down, (0, 0, 4, 4)))


def test_the_example_family_is_narrowed(tiny_family):
    up, down = plain.noise(6, 4), plain.noise(4, 6)
    tensors = {"tiny_blocks.0.ff.up.weight": up, "tiny_blocks.0.ff.down.weight": down}
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 1}
    config = {"model_type": "tiny", "num_hidden_layers": 1, **sizes}
    narrowed = lorafold.shrink(tensors, config=config, mlp=5).tensors
    plain.assert_same(narrowed, dict(zip(tensors, (up[:5], down[:, :5]), strict=True)), 0)


def test_the_example_dialect_is_merged_and_resized(monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "DIALECTS", (example('"sides"'), *reading.DIALECTS))
    up, down = plain.noise(2, 3), plain.noise(3, 5)
    save_file({"a.left": up, "a.right": down}, path := tmp_path / "a.safetensors", {"alpha": "6"})
    for adapter in (path, lorafold.resize(path, tmp_path / "b.safetensors", rank=2).output):
        (found,) = lorafold.merge({"a.weight": torch.zeros(2, 5)}, adapter).tensors.values()
        torch.testing.assert_close(found, 2 * up @ down)


@pytest.mark.parametrize("name", ["architecture.md", "extending.md"])
def test_the_files_that_a_page_names_exist(name):
    named = set(re.findall(r"`(\w+/[\w/]+\.py)`", TEXTS[name]))
    missing = {Path(path).stem for path in named if not (ROOT / "src/lorafold" / path).is_file()}
    assert named and missing <= {"row_gain", "nibbles", "tiny", "sides"}  # the examples' own


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_a_page_and_a_heading(name):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", TEXTS[name]):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.is_file(), target
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
