"""`resize` and `convert` with `each=True`."""

import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

import lorafold
from lorafold.errors import InputError, OutputError, UsageError
from lorafold.operations.each import finished
from tests.support import plain, single_files
from tests.support.libraries import files, save_kohya, statuses, versions

NAMES = ("a.safetensors", "llm/peft", "sub/b.safetensors")


@pytest.fixture
def source(tmp_path):
    save_kohya(tmp_path / "in/a.safetensors")
    save_kohya(tmp_path / "in/sub/b.safetensors", seed=5)
    plain.save_peft(tmp_path / "in/llm/peft", plain.factors(plain.projections()))
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def resized(source, out, **options):
    return lorafold.resize(source, out, each=True, **{"rank": 2} | options)


def test_the_output_mirrors_the_tree_with_each_best_approximation(source, out):
    report = resized(source, out)
    assert statuses(report) == dict.fromkeys(NAMES, "done") and report.failed == 0
    assert files(out) - {"llm/peft/README.md"} == files(source)
    for name in ("a.safetensors", "sub/b.safetensors"):
        before = single_files.updates(load_file(source / name))
        expected = {stem: single_files.truncated(update, 2) for stem, update in before.items()}
        plain.assert_same(single_files.updates(load_file(out / name)), expected, 1e-4)


@pytest.mark.parametrize("named", [lambda path: f"{path}:0.5", lambda path: (path, 0.5)])
def test_a_strength_on_the_folder_goes_into_every_adapter(source, out, named):
    resized(named(source), out, rank=8)
    before = single_files.updates(load_file(source / "sub/b.safetensors"))
    after = single_files.updates(load_file(out / "sub/b.safetensors"))
    plain.assert_same(after, {stem: update / 2 for stem, update in before.items()}, 1e-4)
    assert resized(named(source), out, rank=8).failed == 0
    assert resized(source, out, rank=8).failed == 3


def test_a_bad_file_is_named_and_the_rest_go_on(source, out):
    (source / "0.safetensors").write_text("<html>Log in to download</html>")
    (source / "0.png").write_bytes(b"its preview")
    save_file(plain.base_tensors(), source / "model.safetensors")
    report = resized(source, out)
    others = {"0.safetensors": "failed", "model.safetensors": "ignored"}
    assert statuses(report) == dict.fromkeys(NAMES, "done") | others
    assert report.failed == 1 and "0.safetensors" in report.items[0].problem
    assert {path.name for path in out.iterdir()} == {"a.safetensors", "llm", "sub"}


def test_a_second_run_computes_only_what_is_missing(source, out, monkeypatch):
    resized(source, out)
    (out / "a.safetensors").unlink()
    before = versions(out)
    monkeypatch.delattr(finished, "_is_made_again")
    report = resized(source, out, workers=1)
    assert list(statuses(report).values()) == ["done", "skipped", "skipped"]
    assert before.items() < versions(out).items()
    assert [item.ranks for item in report.items] == [(2,)] * 3


def test_an_output_of_other_options_is_named_and_kept_until_force(source, out):
    resized(source, out)
    before, report = versions(out), resized(source, out, rank=1)
    assert report.failed == 3 and versions(out) == before
    assert all("--rank 2" in item.problem and "--force" in item.problem for item in report.items)
    assert [item.ranks for item in resized(source, out, rank=1, force=True).items] == [(1,)] * 3


def retrain(source, out):
    save_kohya(source / "a.safetensors", seed=9)
    os.utime(source / "a.safetensors", (0, 0))
    return "a.safetensors"


def edit_one_value(source, out):
    tensors = {key: t.clone() for key, t in load_file(source / "a.safetensors").items()}
    tensors["lora_unet_blocks_0_attn_q.lora_up.weight"][0, 0] += 1
    save_file(tensors, source / "a.safetensors")
    os.utime(source / "a.safetensors", (time.time() + 1,) * 2)
    return "a.safetensors"


def cut_the_output(source, out):
    os.truncate(out / "a.safetensors", (out / "a.safetensors").stat().st_size - 4)
    return "a.safetensors"


def replace_the_output(source, out):
    shutil.copy(source / "a.safetensors", out / "a.safetensors")
    return "a.safetensors"


def lose_the_config(source, out):
    (out / "llm/peft/adapter_config.json").unlink()
    return "llm/peft"


@pytest.mark.parametrize(
    "change", [retrain, edit_one_value, cut_the_output, replace_the_output, lose_the_config]
)
def test_a_stale_output_does_not_pass_as_finished(source, out, change):
    resized(source, out)
    name, before = change(source, out), versions(out)
    assert statuses(resized(source, out)) == dict.fromkeys(NAMES, "skipped") | {name: "failed"}
    assert versions(out) == before


def test_a_source_that_was_only_touched_is_still_finished(source, out):
    resized(source, out)
    for name in files(source):
        os.utime(source / name, (time.time() + 1,) * 2)
    assert statuses(resized(source, out)) == dict.fromkeys(NAMES, "skipped")


def test_an_archive_which_has_no_recipe_is_checked_too(tmp_path, out):
    save_kohya(tmp_path / "in/a.pt")
    runs = [statuses(resized(tmp_path / "in", out, rank=rank))["a.pt"] for rank in (2, 2, 3)]
    assert runs == ["done", "skipped", "failed"]


def test_previews_go_with_their_own_adapter_and_edited_copies_stay(source, out):
    save_file(plain.base_tensors(), source / "a.full.safetensors")
    going = ["a.png", "a.preview.JPG", "a.txt", "a.civitai.info", "llm/peft.png", "llm/peft/1.png"]
    for name in [*going, "a.sha256", "ab.png", "a.full.png"]:
        (source / name).write_text(name)
    resized(source, out)
    assert {n for n in files(out) if (out / n).read_bytes() == n.encode()} == set(going)
    (out / "a.png").unlink()
    (out / "a.txt").write_text("my own words")
    (warning,) = resized(source, out).warnings
    assert "a.txt was not copied" in warning and (out / "a.txt").read_text() == "my own words"
    assert (out / "a.png").read_text() == "a.png"


def test_clashing_names_get_outputs_and_previews_of_their_own(tmp_path, out):
    for seed, name in enumerate(["a.pt", "a.safetensors"]):
        save_kohya(tmp_path / "in" / name, seed)
    plain.save_peft(tmp_path / "in/a", plain.factors(["a"]))
    (tmp_path / "in/a.png").write_text("preview")
    report = lorafold.convert(tmp_path / "in", out, to="kohya", each=True)
    stems = {"a": "a_folder", "a.pt": "a_pt", "a.safetensors": "a"}
    assert files(out) == {stem + end for stem in stems.values() for end in (".png", ".safetensors")}
    for item in report.items:
        alone = lorafold.convert(item.source, to="kohya").tensors
        plain.assert_same(load_file(out / f"{stems[item.name]}.safetensors"), alone, 0)


def test_a_file_becomes_a_peft_folder_that_is_no_folder_of_others(tmp_path, out):
    folder = plain.save_peft(tmp_path / "in/a/b", plain.factors(["x"]))
    lorafold.convert(folder, tmp_path / "in/a.safetensors", to="kohya")
    base = {"x.weight": torch.zeros(plain.OUT, plain.IN)}
    report = lorafold.convert(tmp_path / "in", out, to="peft", base=base, each=True)
    assert [item.output for item in report.items] == [str(out / "a/b"), str(out / "a_safetensors")]
    for item in report.items:
        merged = lorafold.merge(base, item.output).tensors
        plain.assert_same(merged, plain.merged(base, plain.factors(["x"])))


def test_a_run_folder_is_an_adapter_with_its_checkpoints_inside(tmp_path, out):
    for seed, name in enumerate(["run", "run/checkpoint-5"]):
        plain.save_peft(tmp_path / name, plain.factors(["a"], seed=seed))
    assert statuses(resized(tmp_path / "run", out)) == {".": "done", "checkpoint-5": "done"}
    assert set(statuses(resized(tmp_path / "run", out)).values()) == {"skipped"}
    assert resized(tmp_path / "run", out, rank=1, force=True).failed == 0
    assert [lorafold.inspect(p).modules[0].rank for p in (out, out / "checkpoint-5")] == [1, 1]
    assert not list(out.rglob(".*"))


def test_an_output_inside_the_source_is_not_taken_for_input(source):
    resized(source, source / "small")
    assert statuses(resized(source, source / "small")) == dict.fromkeys(NAMES, "skipped")


@pytest.mark.parametrize("output", [".", "..", "sub", "llm/peft"])
def test_an_output_that_holds_inputs_is_refused_even_with_force(source, output):
    before = versions(source.parent)
    with pytest.raises(OutputError, match="choose another output"):
        resized(source, source / output, force=True)
    assert versions(source.parent) == before


def test_no_link_leads_an_output_onto_an_input(source, out):
    save_kohya(out / "a.safetensors", seed=7)
    (source / "linked.safetensors").symlink_to(out / "a.safetensors")
    (out / "sub").symlink_to(source / "sub")
    before = plain.listing(source)
    assert resized(source, out, force=True).failed == 2 and plain.listing(source) == before


@pytest.mark.parametrize("has_output", [True, False])
def test_a_dry_run_reports_errors_and_writes_nothing(source, out, has_output):
    (source / "a.png").write_text("preview")
    report = resized(source, out if has_output else None, dry_run=True)
    assert all(0 < item.error < 1 for item in report.items) and not out.exists()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rank": None}, UsageError),
        ({"dtype": "f"}, UsageError),
        ({"skip": "("}, UsageError),
        ({"base": "/no/base"}, InputError),
    ],
)
def test_a_wrong_option_is_one_error_and_not_one_for_each_adapter(source, out, options, error):
    with pytest.raises(error):
        resized(source, out, **options)


def test_convert_refuses_a_broken_pattern_once(source, out):
    with pytest.raises(UsageError, match="--only"):
        lorafold.convert(source, out, each=True, to="comfy", only="(")


@pytest.mark.parametrize("output", [None, "small.safetensors"])
def test_the_output_must_be_a_folder(source, output):
    with pytest.raises(UsageError, match="folder"):
        resized(source, output and source.parent / output)


def test_progress_is_one_stage_that_counts_adapters(source, out):
    calls = []
    resized(source, out, progress=lambda *call: calls.append(call))
    assert list(dict.fromkeys(calls)) == [("Resizing", done, 3) for done in range(4)]


def test_an_error_from_the_callback_ends_the_call(source, out):
    calls = []

    def cancel_within_the_second(stage, done, total):
        calls.append(done)
        if calls.count(1) == 2:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        resized(source, out, progress=cancel_within_the_second)
    assert files(out) == {"a.safetensors"}
