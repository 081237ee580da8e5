"""What `lorafold compare` prints and draws."""

import json

import pytest

from tests.support import plain


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize(
    ("line", "verdict"),
    [
        ("adapter adapter:-0.5", "The 2 updates point in opposite directions (cosine -1.0000)."),
        ("adapter adapter:2 adapter:3", "The 3 updates point the same way (cosine 1.0000)."),
        (
            "adapter adapter:2 adapter:-1",
            "The 3 updates differ in how alike they are (cosines from -1.0000 to 1.0000).",
        ),
        ("adapter adapter", "The 2 updates are identical."),
        ("adapter:0 adapter", "Of the 2 inputs, only one has an update."),
        ("adapter:0 adapter:0 --base base --plot a.svg", "The 2 updates are zero."),
        ("base base", "The 2 models are identical."),
    ],
)
def test_the_verdict_comes_first(line, verdict, job, cli):
    done = cli("compare", *line.split())
    assert (done.status, done.out.splitlines()[0]) == (0, verdict)


def test_the_distance_of_two_inputs_follows_the_verdict(job, cli):
    lines = cli("compare", "adapter", "adapter:-0.5").out.splitlines()
    assert lines[1] == "They differ by 150.0% of the first one's norm."


def test_updates_that_agree_do_not_hide_heads_that_differ(job, cli, tmp_path):
    for seed in (1, 2):
        head = {"score.weight": plain.noise(2, 10, seed=seed)}
        plain.save_peft(tmp_path / f"a{seed}", job.pairs, head, modules_to_save=["score"])
    assert "but their saved tensors are not" in cli("compare", "a1", "a2").out


@pytest.mark.parametrize("count", [2, 4, 8, pytest.param(12, marks=pytest.mark.slow)])
def test_a_run_fits_80_columns_and_is_drawn(count, cli, tmp_path):
    run = "a \x1b[31m$run^$"
    for step in range(count):
        pairs = plain.factors(plain.projections(45), seed=step)
        plain.save_peft(tmp_path / run / f"checkpoint-{step}", pairs)
    done = cli("compare", run, *["--plot", "a.svg"] * (count in (2, 12)))
    assert done.status == 0 and "\x1b" not in done.out
    assert max(map(len, done.out.splitlines())) <= 80
    assert "The 20 of 45 blocks that differ most" in done.out
    assert count not in (2, 12) or "checkpoint-0" in (tmp_path / "a.svg").read_text()


def test_json_has_the_matrices(job, cli):
    report = json.loads(cli("compare", "adapter", "adapter:2", "adapter:0", "--json").out)
    assert report["overall"]["distance"][1] == pytest.approx([0.5, 0, 1])
    assert report["blocks"][0]["cosine"][0] == pytest.approx([1, 1, None])
    assert [own["name"] for own in report["inputs"]] == ["adapter", "adapter:2", "adapter:0"]


def test_a_folder_that_is_no_run_says_what_a_run_looks_like(job, cli, tmp_path):
    for name in ("ink", "oil"):
        plain.save_peft(tmp_path / "styles" / name, job.pairs)
    done = cli("compare", "styles")
    assert done.status == 2 and "checkpoint-500" in done.err and "name each input" in done.err


def test_letters_that_the_font_lacks_get_one_plain_warning(job, cli, tmp_path):
    plain.save_peft(tmp_path / "水墨", job.pairs)
    done = cli("compare", "adapter", "水墨", "--plot", "a.png")
    assert done.status == 0 and (tmp_path / "a.png").exists()
    assert done.err.count("warning:") == 1 and "font lacks" in done.err
