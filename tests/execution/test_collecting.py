"""A merge leaves the garbage collector as it found it."""

import gc

import pytest

import lorafold
from lorafold.errors import LorafoldError


@pytest.mark.parametrize("is_on", [True, False])
def test_the_collector_is_as_before_after_a_merge_and_after_a_refusal(job, is_on):
    gc.freeze()
    gc.enable() if is_on else gc.disable()
    try:
        lorafold.merge(job.base, job.adapter)
        with pytest.raises(LorafoldError):
            lorafold.merge(job.base, job.base)
        assert gc.isenabled() == is_on and gc.get_freeze_count()
    finally:
        gc.enable()
        gc.unfreeze()
