"""What `lorafold merge` prints, and how it exits."""

import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import lorafold
from tests.support import plain


def test_the_report_gives_the_scale_and_its_source(job, cli):
    done = cli("merge", job.base, f"{job.adapter}:-0.5", "-o", job.out)
    assert (done.status, done.err) == (0, "")
    assert "Merged 3 modules" in done.out and "of the update survived" in done.out
    assert "1.667 (alpha 5, rank 3), from adapter_config.json" in done.out
    expected = plain.merged(job.tensors, job.pairs, -0.5 * 5 / 3)
    plain.assert_same(load_file(job.out / "model.safetensors"), expected)


def test_json_is_the_report_of_the_library(job, cli):
    printed = json.loads(cli("merge", job.base, job.adapter, "-o", job.out, "--json").out)
    assert printed == lorafold.merge(job.base, job.adapter, job.out, force=True).as_dict()
    assert printed["version"] == 1


def test_a_dry_run_lists_each_alpha_and_scale(job, cli):
    lines = cli("merge", job.base, job.adapter, "--dry-run", "--alpha", "3..9").out.splitlines()
    header, _, second, *_ = lines[lines.index("") + 1 :]
    assert header.split() == ["module", "depth", "rank", "alpha", "scale", "strength"]
    assert second.split() == ["layers.1.proj", "0.5", "3", "6", "2", "1"]


def test_a_refusal_is_one_line_and_status_1(job, cli):
    done = cli("merge", job.base, job.adapter, "-o", job.base)
    assert (done.status, done.out) == (1, "")
    assert done.err.startswith("error: ") and done.err.count("\n") == 1


@pytest.mark.parametrize(
    "options",
    [[], ["--dtype", "int4"], ["--strength", "1..x"], ["--only", "("], ["--rounding", "up"]],
)
def test_wrong_usage_is_status_2(job, cli, options):
    output = ["-o", job.out] if options else []
    assert cli("merge", job.base, job.adapter, *output, *options).status == 2
    assert not job.out.exists()


def test_an_interrupt_is_status_130(job, cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", interrupt)
    done = cli("merge", job.base, job.adapter, "-o", job.out)
    assert done.status == 130 and "nothing was written" in done.err
    assert not job.out.exists()


def test_names_are_shown_as_text(job, cli, tmp_path):
    adapter = plain.save_peft(tmp_path / "odd", plain.factors(["[red]x\x1b[2J"]))
    assert r"[red]x\x1b[2J" in cli("merge", job.base, adapter, "-o", job.out).err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "lorafold", "merge", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Examples:" in done.stdout and " torch" not in done.stderr


def test_an_interrupt_that_a_library_swallowed_still_stops_the_merge(job, cli, monkeypatch):
    monkeypatch.setattr("lorafold.cli.progress._signals", [2])
    assert cli("merge", job.base, job.adapter, "-o", job.out).status == 130
    assert not job.out.exists()


def test_selections_add_up_and_other_repeats_get_a_warning(job, cli):
    options = "--skip layers.0 --skip=layers.1 --alpha 1 --alpha 2 --dry-run --json".split()
    done = cli("merge", job.base, job.adapter, *options)
    assert [module["name"] for module in json.loads(done.out)["modules"]] == ["layers.2.proj"]
    assert done.err == "warning: --alpha is repeated, and only the last one counts\n"


def test_a_curve_is_shown_in_its_direction(job, cli):
    assert (
        "1 at 0, 0.5 at 1"
        in cli("merge", job.base, job.adapter, "--dry-run", "--strength", "1..0.5").out
    )


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("base adapter 0.5 -o out", "ADAPTER:0.5"),
        ("adapter base -o out", "the base comes first"),
        ("base adapter -o out.safetensor", "writes no .safetensor file"),
    ],
)
def test_a_slip_gets_a_hint(job, cli, monkeypatch, line, hint):
    monkeypatch.chdir(job.base.parent)
    assert hint in cli("merge", *line.split()).err
