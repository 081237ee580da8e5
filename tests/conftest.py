"""Fixtures that tests of all layers share."""

import fnmatch
import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# torch reads this when it is imported, so nothing above may import it.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
gc.set_threshold(200_000)  # as the command line does, since the libraries hold a million objects


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as slow the cases of a test that `slow_except` or `one_case_in` leaves out."""
    cases = yield
    if isinstance(cases, list) and len(cases) > 1:
        for case in cases_left_out(cases):
            case.add_marker("slow")
    return cases


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Skips a test that stops because torch 2.6 lacks the type of MXFP4's and MXFP8's scales."""
    try:
        return (yield)
    except Exception as error:
        import torch

        if "float8_e8m0fnu" in str(error) and not hasattr(torch, "float8_e8m0fnu"):
            pytest.skip("MXFP4 and MXFP8 need torch 2.7")
        raise


def cases_left_out(cases):
    if marker := cases[0].get_closest_marker("slow_except"):
        ids = [case.callspec.id for case in cases]
        found = [fnmatch.filter(ids, pattern) for pattern in marker.args]
        assert all(found), f"{cases[0].originalname} lacks a case of {marker.args}"
        return [case for case in cases if not any(case.callspec.id in quick for quick in found)]
    if marker := cases[0].get_closest_marker("one_case_in"):
        unmarked = (case for case in cases if not case.get_closest_marker("sweep"))
        return [case for number, case in enumerate(unmarked) if number % marker.args[0]]
    return []


@pytest.fixture(scope="session", autouse=True)
def quick_meta_models():
    """Draws no noise for a parameter without values, which is most of the time to build a model."""
    from torch.nn import init

    def unless_meta(tensor, *arguments, really=init._no_grad_normal_):
        return tensor if tensor.is_meta else really(tensor, *arguments)

    with mock.patch.object(init, "_no_grad_normal_", unless_meta):
        yield


@pytest.fixture(autouse=True)
def flushing():
    """Spares a test the wait for the disk. The tests of `execution` keep the real call."""
    with mock.patch("os.fsync", os.fstat):
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("the reference folder ../shared is absent")
    return folder


@pytest.fixture(scope="session")
def hub():
    """Skips when the Hub cannot be reached, except in CI, where that must not pass unseen."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url("openai-community/gpt2", "config.json"), timeout=20)
    except Exception as error:  # Its type depends on the Hub client's HTTP library.
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"the Hub cannot be reached: {error}")


@pytest.fixture
def job(tmp_path):
    """A small base and PEFT adapter on disk, and the right result of merging them."""
    from tests.support import plain

    tensors, pairs = plain.base_tensors(), plain.factors(plain.projections())
    return SimpleNamespace(
        tensors=tensors,
        pairs=pairs,
        base=plain.save_model(tmp_path / "base", tensors),
        adapter=plain.save_peft(tmp_path / "adapter", pairs),
        out=tmp_path / "out",
        expected=plain.merged(tensors, pairs),
    )


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command line in this process, and gives its status and what it printed."""

    import lorafold.cli

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lorafold", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            lorafold.cli.run()
        printed = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=printed.out, err=printed.err)

    return run


@pytest.fixture(scope="session")
def clean_run(tmp_path_factory):
    """A folder of inputs for every command, and the tensors that the commands make of them."""
    from tests.support import commands

    inputs = commands.save_inputs(tmp_path_factory.mktemp("inputs"))
    return inputs, commands.run_all(inputs, tmp_path_factory.mktemp("outputs"))
