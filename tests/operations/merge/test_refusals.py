"""Inputs that would give wrong weights stop the merge, and leave no file behind."""

import pytest
import torch

import lorafold
from tests.support import plain

NAME = "layers.1.proj"


@pytest.fixture
def refused(tmp_path):
    def check(cause, tensors, pairs, config=None, **options):
        base = plain.save_model(tmp_path / "model", tensors, **config or {})
        adapter = plain.save_peft(tmp_path / "lora", pairs)
        before = plain.listing(tmp_path)
        with pytest.raises(lorafold.LorafoldError, match=cause):
            lorafold.merge(base, adapter, tmp_path / "new" / "out", **options)
        assert plain.listing(tmp_path) == before

    return check


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_factor_that_is_not_finite(job, refused, value):
    job.pairs[NAME][0][4, 1] = value
    refused(f"{NAME}.lora_B.weight holds NaN or infinite", job.tensors, job.pairs)


def test_a_sum_beyond_the_output_type(job, refused):
    tensors = plain.base_tensors(dtype=torch.float16)
    refused(r"overflows float16.*--dtype bfloat16", tensors, job.pairs, strength=1e5)


def test_an_untouched_tensor_beyond_the_output_type(job, refused):
    job.tensors["embed.weight"][0, 0] = 7e4
    refused(r"embed\.weight overflows float16", job.tensors, job.pairs, dtype="float16")


def test_a_base_of_another_family(job, refused):
    pairs = plain.factors(["blocks.0.qkv"])
    refused("nothing in .* fits", job.tensors, pairs, allow_unmatched=True)


def test_a_base_of_another_width(job, refused):
    refused("12x10, which does not fit .*12x11", plain.base_tensors(shape=(12, 11)), job.pairs)


def test_a_base_with_fewer_blocks(job, refused):
    refused(r"layers\.2\.proj.*--allow-unmatched", plain.base_tensors(2), job.pairs)


def test_a_selection_that_leaves_nothing(job, refused):
    refused("leave no module", job.tensors, job.pairs, only="mlp")


def test_a_packing_that_is_unknown(job, refused):
    refused("gptq", job.tensors, job.pairs, {"quantization_config": {"quant_method": "gptq"}})


def test_unmatched_and_skipped_modules_are_listed_when_allowed(job):
    tensors = plain.base_tensors(2)
    report = lorafold.merge(tensors, job.adapter, allow_unmatched=True, skip=r"\.0\.")
    assert (report.unmatched, report.skipped) == (("layers.2.proj",), ("layers.0.proj",))
    plain.assert_same(report.tensors, plain.merged(tensors, {NAME: job.pairs[NAME]}))


def test_a_base_other_than_the_trained_one_gets_a_warning(job, tmp_path):
    adapter = plain.save_peft(tmp_path / "lora", job.pairs, base_model_name_or_path="org/other")
    assert "trained on org/other" in lorafold.merge(job.base, adapter).warnings[0]
