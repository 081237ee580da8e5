"""What the first pass of a size target keeps for the second."""

import pytest
import torch

import lorafold
from lorafold.storage import spill
from tests.support import plain, single_files

GOALS = [{"max_size": 3500}, {"max_error": 0.2}, {"rule": "sv_fro=0.9"}]


@pytest.mark.parametrize("goal", GOALS)
def test_each_module_is_decomposed_once_and_gets_the_bytes_of_its_rank(goal, monkeypatch):
    monkeypatch.setattr(spill, "_HELD_BYTES", 0)
    adapter, calls, eigh = single_files.adapter(alpha=3.0), [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda gram: calls.append(gram) or eigh(gram))
    report = lorafold.resize(adapter, **goal)
    assert len(calls) == 2 * len(report.modules)  # a root for each of its two Gram matrices
    for module in report.modules:
        assert module.rank < 8
        expected = lorafold.resize(adapter, rank=module.rank)
        assert module in expected.modules
        for key in (key for key in adapter if key.startswith(module.name)):
            assert torch.equal(report.tensors[key], expected.tensors[key])


def test_a_result_in_memory_needs_no_temporary_folder(monkeypatch, tmp_path):
    adapter = single_files.adapter(alpha=3.0)
    expected = lorafold.resize(adapter, **GOALS[0]).tensors
    monkeypatch.setattr(spill, "_HELD_BYTES", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    plain.assert_same(lorafold.resize(adapter, **GOALS[0]).tensors, expected, 0)
