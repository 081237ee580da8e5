"""The free memory, which decides whether a whole model is trained."""

import pytest

from lorafold.calibration import training


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_limit_bounds_the_free_memory(name, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_CONTROL_GROUPS", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("max\n")
    assert training.free_bytes("cpu") > 0
    (tmp_path / name).write_text("1000\n")
    assert training.free_bytes("cpu") == 0
