"""Many adapters combined to a low rank."""

import pytest
import torch

import lorafold
from tests.support import plain, single_files

SHAPES = ((300, 260), (70, 90), (48, 8, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_adapters_lose_as_little_as_under_the_exact_svd_and_say_how_much(dtype, monkeypatch):
    adapters = [
        (single_files.adapter(shapes=SHAPES, alpha=3.0, dtype=dtype, seed=5 * n), 0.9 - n / 15)
        for n in range(20)
    ]
    parts = [(single_files.updates(adapter), strength) for adapter, strength in adapters]
    exact = {name: sum(own[name] * strength for own, strength in parts) for name in parts[0][0]}
    least = single_files.error({n: single_files.truncated(m, 4) for n, m in exact.items()}, exact)

    sides, svd = [], torch.linalg.svd
    monkeypatch.setattr(torch.linalg, "svd", lambda m: sides.append(len(m)) or svd(m))
    report = lorafold.combine(adapters, rank=4)
    assert max(sides) < 40  # of the 160 that the sum has
    error = single_files.error(single_files.updates(report.tensors), exact)
    assert report.error == pytest.approx(error, rel=1e-4) and error <= 1.001 * least
    plain.assert_same(lorafold.combine(adapters, rank=4, workers=1).tensors, report.tensors, 0)
