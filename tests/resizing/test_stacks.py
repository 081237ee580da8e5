"""A stack of dense updates is reduced expert by expert."""

import pytest
import torch

import lorafold
from lorafold.adapters.stacked import StackedExperts
from tests.support import loading


def test_each_expert_gets_its_best_pair_and_the_error_counts_them_all(tmp_path, monkeypatch):
    model = loading.save_base(tmp_path / "base", "mixtral")
    stack = model.model.layers[0].mlp.experts.down_proj
    change = torch.randn_like(stack)
    change[1] = 0
    stack.data += change
    model.save_pretrained(tmp_path / "tuned")
    monkeypatch.setattr(StackedExperts, "factors", None)  # which would hold all experts at once
    report = lorafold.extract(tmp_path / "base", tmp_path / "tuned", tmp_path / "adapter", rank=3)
    merged = loading.in_peft(model, tmp_path / "base", tmp_path / "adapter").merge_and_unload()
    lost = (merged.model.layers[0].mlp.experts.down_proj - stack).norm().item()
    assert lost == pytest.approx(torch.linalg.svdvals(change)[:, 3:].norm().item(), rel=1e-4)
    assert report.error == pytest.approx(lost / change.norm().item(), rel=1e-4)
