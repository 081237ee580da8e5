"""What `resize` and `inspect` print and draw."""

import json

import pytest

import lorafold


def test_a_dry_run_lists_every_error_and_writes_nothing(job, cli):
    done = cli("resize", job.adapter, "-o", job.out, "--rank", "1", "--dry-run")
    report = lorafold.resize(job.adapter, rank=1)
    assert all(f"{module.error:.1%}" in done.out for module in report.modules)
    assert "Would resize 3 modules" in done.out and not job.out.exists()


def test_json_leaves_out_the_result_itself(job, cli):
    printed = json.loads(cli("resize", job.adapter, "-o", job.out, "--rank", "2", "--json").out)
    assert [module["rank"] for module in printed["modules"]] == [2, 2, 2]
    assert printed.keys().isdisjoint({"tensors", "config", "metadata"})


def test_inspect_groups_targets_by_role(job, cli):
    lines = [line.split() for line in cli("inspect", job.adapter).out.splitlines()]
    assert lines[-2:] == [["layers.*"], ["proj", "3", "12x10", "3", "1.667"]]


@pytest.mark.parametrize("command", [["inspect"], ["resize", "--rank", "2", "--dry-run"]])
def test_plots_are_drawn_in_the_format_named(job, cli, tmp_path, command):
    for name, start in (("new/a.png", b"\x89PNG"), ("b.SVG", b"<?xml")):
        assert cli(*command, job.adapter, "--plot", tmp_path / name).status == 0
        assert (tmp_path / name).read_bytes().startswith(start)
    assert cli(*command, job.adapter, "--plot", tmp_path / "c.txt").status == 2
