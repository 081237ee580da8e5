"""A sweep in a notebook passes NumPy's numbers, which mean the same as Python's."""

import json

import numpy
import pytest

import lorafold
from tests.support.commands import assert_same

CALLS = {
    "merge": lambda at, n: lorafold.merge(
        at / "base", (at / "adapter", n(2)), dtype="bfloat16", rounding="stochastic", seed=n(3)
    ),
    "resize": lambda at, n: lorafold.resize(at / "adapter", rank=n(2), conv_rank=n(1)),
    "extract": lambda at, n: lorafold.extract(
        at / "base", at / "tuned.safetensors", rank=n(2), seed=n(3), workers=n(2)
    ),
    "combine": lambda at, n: lorafold.combine(
        [at / "adapter"] * 2, method="dare", density=0.5, rank=n(2), seed=n(3)
    ),
    "shrink": lambda at, n: lorafold.shrink(
        at / "base", hidden=n(42), calibrate=at / "text.txt", windows=n(2), window_tokens=n(16)
    ),
}


@pytest.mark.slow_except("combine")
@pytest.mark.parametrize("command", CALLS)
def test_numpys_integers_give_the_same_result_and_report(command, clean_run):
    expected, found = (CALLS[command](clean_run[0], kind) for kind in (int, numpy.int64))
    assert_same(found.tensors, expected.tensors)
    assert json.dumps(found.as_dict()) == json.dumps(expected.as_dict())


@pytest.mark.parametrize("rank", [0, -1, 2.5, True, "2", numpy.float32(2)])
def test_what_is_no_count_is_refused(rank, clean_run):
    with pytest.raises(lorafold.LorafoldError, match="--rank is a whole number from 1 up"):
        lorafold.resize(clean_run[0] / "adapter", rank=rank)
