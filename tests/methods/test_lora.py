"""LoRA's factors are read wherever a trainer can really have saved them."""

import pytest

import lorafold
from tests.support import plain


def test_peft_may_adapt_a_layer_with_no_rows(tmp_path):
    base = plain.base_tensors() | {"head.weight": plain.noise(0, plain.IN)}
    pairs = plain.factors(plain.projections()) | plain.factors(["head"], (0, plain.IN))
    merged = lorafold.merge(base, plain.save_peft(tmp_path / "adapter", pairs)).tensors
    plain.assert_same(merged, plain.merged(base, pairs))


def test_empty_factors_in_a_single_file_are_taken_for_ungathered_shards():
    adapter = {"a.lora_up.weight": plain.noise(4, 0), "a.lora_down.weight": plain.noise(0, 3)}
    with pytest.raises(lorafold.LorafoldError, match="without gathering"):
        lorafold.merge({"a.weight": plain.noise(4, 3)}, adapter)
