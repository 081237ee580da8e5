"""Each family at a tiny size: an adapter in either layout, and a base in either."""

from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import denoisers, families, pipelines, plain
from tests.support.families import FAMILIES

CLASSES = {title: family.model for title, family in FAMILIES.items()} | {
    "SD1.5 or SD2": "UNet2DConditionModel",
    "SD3": "SD3Transformer2DModel",
    "PixArt": "PixArtTransformer2DModel",
}
QUICK = ("FLUX.2", "Z-Image")
TITLES = [pytest.param(t, marks=() if t in QUICK else pytest.mark.sweep) for t in CLASSES]


def in_original_layout(title, state, base):
    """The tests of the tables compare this layout with diffusers' converters."""
    converted = lorafold.convert(families.as_differences(state), to="comfy", base=base)
    scales = FAMILIES[title].scales if title in FAMILIES else "$^"
    return families.as_checkpoint(converted.tensors, scales)


def assert_same_changes(actual, expected):
    """The parts of a fused weight that were not adapted come back as updates of zero."""
    changes = (families.updates(adapter, probed=True) for adapter in (actual, expected))
    moved = [{name: update for name, update in own.items() if update.any()} for own in changes]
    torch.testing.assert_close(*moved, atol=1e-4, rtol=1e-4)


@contextmanager
def may_ask_for_the_base(is_open):
    """Tiny attention layers are alike in several families."""
    try:
        yield
    except LorafoldError as error:
        assert is_open and "--base" in str(error)


@pytest.mark.slow_except("FLUX.2-attention")
@pytest.mark.parametrize("is_attention_only", [False, True], ids=["all", "attention"])
@pytest.mark.parametrize("title", TITLES)
def test_either_layout_merges_into_either_and_converts_back(title, is_attention_only, tmp_path):
    model = denoisers.build(CLASSES[title])
    model.save_pretrained(folder := tmp_path / "diffusers")
    state = families.movable(title, {n: t.detach() for n, t in model.named_parameters()})
    original = in_original_layout(title, state, folder)
    save_file({n: t.clone() for n, t in original.items()}, file := tmp_path / "base.safetensors")
    prefix = "unet." if "UNet" in CLASSES[title] else "transformer."
    source, updates = pipelines.adapter(
        model, prefix, chosen=lambda name: ".to_" in name or not is_attention_only
    )
    tuned = pipelines.plus(state, updates)
    expected = {folder: tuned, file: in_original_layout(title, tuned, folder)}

    for dialect in ("diffusers", "comfy", "kohya"):
        adapter = lorafold.convert(source, to=dialect, base=folder).tensors
        for base, wanted in expected.items():
            merged = lorafold.merge(base, adapter).tensors
            plain.assert_same({name: merged[name] for name in wanted}, wanted, 1e-4)
            back = lorafold.convert(adapter, to="diffusers", base=base).tensors
            assert_same_changes(back, source)
        with may_ask_for_the_base(is_attention_only):
            assert_same_changes(lorafold.convert(adapter, to="diffusers").tensors, source)
        with may_ask_for_the_base(is_attention_only):
            report = lorafold.convert(source, to=dialect)
            if not any(f"{title} has the same names" in warning for warning in report.warnings):
                assert_same_changes(report.tensors, adapter)
    assert lorafold.inspect(folder).family == lorafold.inspect(file).family == title
