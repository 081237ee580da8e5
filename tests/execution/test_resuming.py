"""Interrupted and killed runs go on to the same bytes."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import time

import pytest
from safetensors import SafetensorError, safe_open

import lorafold
from lorafold.errors import OutputError
from lorafold.execution import journal


def contents(path):
    return (
        {file.name: file.read_bytes() for file in path.iterdir()}
        if path.is_dir()
        else path.read_bytes()
    )


def stop_at(share, stage=None):
    def progress(now, done, total):
        if done >= share * total and stage in (None, now):
            raise KeyboardInterrupt

    return progress


def first_progress(command, **options):
    seen = {}
    report = command(
        **options, progress=lambda stage, done, total: seen.setdefault(stage, done / (total or 1))
    )
    return report, seen


@pytest.mark.slow_except("out")
@pytest.mark.parametrize("name", ["out", "out.pth"])
def test_a_resumed_merge_has_the_same_bytes_and_report(sharded, name, tmp_path):
    whole = lorafold.merge(**sharded, output=tmp_path / name, workers=1)
    expected, out = contents(tmp_path / name), tmp_path / "again" / name
    with pytest.raises(KeyboardInterrupt):
        lorafold.merge(**sharded, output=out, resume=True, progress=stop_at(0.5))
    assert not out.exists()
    report, seen = first_progress(lorafold.merge, **sharded, output=out, resume=True, workers=2)
    assert 0.5 <= seen["Merging"] < 1
    assert (contents(out), report.rounding) == (expected, whole.rounding)
    assert list(out.parent.iterdir()) == [out]


def test_a_resumed_extraction_has_the_same_bytes(sharded, tmp_path):
    options = {"base": sharded["base"], "max_size": "200kB"}
    options["tuned"] = lorafold.merge(**sharded, output=tmp_path / "tuned").output
    lorafold.extract(**options, output=tmp_path / "whole")
    options |= {"output": tmp_path / "out", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        lorafold.extract(**options, progress=stop_at(0.5, "Reducing"))
    _, seen = first_progress(lorafold.extract, **options)
    assert seen["Analysing"] == 1 > seen["Reducing"] >= 0.5
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_other_options_or_inputs_are_never_mixed_in(sharded, tmp_path):
    options = sharded | {"output": tmp_path / "out", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        lorafold.merge(**options, progress=stop_at(0.5))
    for other in ({"strength": 0.5}, {"seed": 1}, {"dtype": "float16"}):
        with pytest.raises(OutputError, match="other options"):
            lorafold.merge(**options, **other)
    os.utime(sharded["adapters"] / "adapter_model.safetensors")
    with pytest.raises(OutputError, match=r"adapter_model\.safetensors changed since"):
        lorafold.merge(**options)
    lorafold.merge(**options | {"resume": False})
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("package", ["lorafold", "torch", "the first release"])
def test_a_run_that_another_release_began_is_refused_as_that(sharded, tmp_path, package):
    options = sharded | {"output": tmp_path / "out", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        lorafold.merge(**options, progress=stop_at(0.5))
    (file,) = tmp_path.glob(".out.lorafold/journal/*.jsonl")
    first, rest = file.read_text().split("\n", 1)
    head = json.loads(first)
    head["inputs"].popitem()  # releases differ in which files they list
    if package in head["releases"]:
        head["releases"][package] = "0.0.1"
    else:
        head, package = {"version": 1, "plan": head["plan"], "inputs": head["inputs"]}, "lorafold"
    file.write_text(text := f"{json.dumps(head)}\n{rest}")
    inputs = contents(sharded["base"]), contents(sharded["adapters"])
    with pytest.raises(OutputError, match=f"another release of {package} began it; .* or delete"):
        lorafold.merge(**options)
    assert file.read_text() == text
    assert (contents(sharded["base"]), contents(sharded["adapters"])) == inputs


def test_a_torn_line_is_cut_off(sharded, tmp_path):
    lorafold.merge(**sharded, output=tmp_path / "whole")
    options = sharded | {"output": tmp_path / "out", "resume": True}
    for share in (0.3, 0.6):
        with pytest.raises(KeyboardInterrupt):
            lorafold.merge(**options, progress=stop_at(share))
        (file,) = tmp_path.glob(".out.lorafold/journal/*.jsonl")
        file.write_bytes(file.read_bytes()[:-9])
    lorafold.merge(**options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def slow_merge(options, started):
    journal._FLUSH_SECONDS = 0.005
    started.set()
    lorafold.merge(**options, progress=lambda *_: time.sleep(0.002))


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it forks and kills")
def test_fifty_kills_each_resume_to_the_same_output(sharded, tmp_path):
    lorafold.merge(**sharded, output=tmp_path / "whole")
    expected, chance, context = (
        contents(tmp_path / "whole"),
        random.Random(0),
        multiprocessing.get_context("forkserver"),
    )
    context.set_forkserver_preload(["torch", "lorafold.operations.merge.api", "filelock", __name__])
    kills, longest = 0, 0.3
    while kills < 50:
        options = sharded | {
            "output": (out := tmp_path / f"{chance.random()}" / "out"),
            "resume": True,
        }
        process = context.Process(target=slow_merge, args=(options, started := context.Event()))
        process.start()
        assert started.wait(60)
        time.sleep(delay := chance.uniform(0, longest))
        os.kill(process.pid, signal.SIGKILL) if process.is_alive() else None
        process.join()
        longest = delay * 1.5 if out.exists() else longest * 1.03
        if not out.exists():
            kills += 1
            for file in out.parent.rglob("*.safetensors"):
                try:  # a file that opens is whole
                    safe_open(file, "pt")
                    assert file.read_bytes() == expected[file.name]
                except SafetensorError:
                    pass
            lorafold.merge(**options)
        assert contents(out) == expected


def test_two_adapters_that_change_places_are_another_plan(sharded, tmp_path):
    first = sharded["adapters"]
    second = shutil.copytree(first, tmp_path / "second")
    options = {"base": sharded["base"], "output": tmp_path / "out", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        lorafold.merge(adapters=[first, (second, 0.5)], **options, progress=stop_at(0.5))
    with pytest.raises(OutputError, match="cannot resume"):
        lorafold.merge(adapters=[second, (first, 0.5)], **options)


def test_leftovers_outlive_a_mistyped_run_and_may_be_disturbed(sharded, tmp_path):
    lorafold.merge(**sharded, output=tmp_path / "whole")
    options = sharded | {"output": tmp_path / "out", "force": True}
    disturbances = {  # the work lies beside a new output, and inside one that exists
        tmp_path / ".out.lorafold/new": lambda: (staged / ".DS_Store").touch(),
        tmp_path / "out/.lorafold/new": lambda: shutil.rmtree(staged),
    }
    for staged, disturb in disturbances.items():
        with pytest.raises(KeyboardInterrupt):
            lorafold.merge(**options, resume=True, progress=stop_at(0.5))
        with pytest.raises(lorafold.LorafoldError, match="--ray is"):
            lorafold.merge(**options, ray="")
        assert staged.exists()
        disturb()
        lorafold.merge(**options, resume=True)
        assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_an_extraction_gets_over_a_refusal_and_damaged_records(sharded, tmp_path):
    models = sharded["base"], lorafold.merge(**sharded, output=tmp_path / "tuned").output
    lorafold.extract(*models, tmp_path / "whole", rank=2)
    with pytest.raises(OutputError, match="even at rank 1"):
        lorafold.extract(*models, tmp_path / "out", max_size=10, resume=True)
    with pytest.raises(KeyboardInterrupt):
        lorafold.extract(
            *models, tmp_path / "out", rank=2, resume=True, progress=stop_at(0.5, "Reducing")
        )
    for length, file in enumerate(tmp_path.glob(".out.lorafold/journal/*.pt")):
        file.write_bytes(file.read_bytes()[: 100 * length])
    lorafold.extract(*models, tmp_path / "out", rank=2, resume=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
