"""MiniMax H3's fused QKV rows, which are stacked in some files and interleaved in others."""

import pytest
import torch
from diffusers.loaders.lora_conversion_utils import (
    _convert_non_diffusers_minimax_h3_lora_to_diffusers as as_diffusers,
)
from diffusers.loaders.single_file_utils import (
    convert_minimax_h3_transformer_checkpoint_to_diffusers as split,
)
from safetensors.torch import save_file

import lorafold
from lorafold.errors import LorafoldError
from tests.support import families, plain
from tests.support.families import lora, updates

HEADS = {"num_attention_heads": 2, "attention_head_dim": 128}
SHAPES = {"blocks.0.attn.qkv_proj": (768, 12), "blocks.0.attn.out_proj": (12, 256)}
BASE = families.weights({f"{name}.weight": shape for name, shape in SHAPES.items()})
DIFFSYNTH = lora(SHAPES, "", "lora_A.default", "lora_B.default", alpha=None)
STACKED = lora(SHAPES, "diffusion_model.")
ADAPTERS = {"DiffSynth": DIFFSYNTH, "stacked": STACKED, "split": as_diffusers(dict(STACKED))}


def read_by_diffusers(adapter):
    is_split = next(iter(adapter)).startswith("transformer.")
    return adapter if is_split else as_diffusers(dict(adapter))


def expected(adapter, order):
    base, added = split(dict(BASE), HEADS, order), updates(read_by_diffusers(adapter))
    return {name: tensor + added[f"transformer.{name[:-7]}"] for name, tensor in base.items()}


@pytest.mark.parametrize("order", ["stacked", "interleaved"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_every_row_reaches_its_head(kind, order):
    report = lorafold.merge(BASE, ADAPTERS[kind], qkv_order=order)
    plain.assert_same(split(dict(report.tensors), HEADS, order), expected(ADAPTERS[kind], order))
    assert not any("--qkv-order" in warning for warning in report.warnings)


def test_interleaved_rows_are_cut_for_diffusers_layout():
    merged = lorafold.merge(split(dict(BASE), HEADS), DIFFSYNTH).tensors
    plain.assert_same(merged, expected(DIFFSYNTH, "stacked"))


def test_only_a_single_file_is_taken_to_be_stacked(tmp_path):
    save_file(BASE, tmp_path / "h3.safetensors")
    report = lorafold.merge(tmp_path / "h3.safetensors", DIFFSYNTH)
    plain.assert_same(split(dict(report.tensors), HEADS), expected(DIFFSYNTH, "stacked"))
    assert any("taken to be stacked" in warning for warning in report.warnings)
    for base in (BASE, plain.save_model(tmp_path / "shards", BASE)):
        with pytest.raises(LorafoldError, match="--qkv-order interleaved"):
            lorafold.merge(base, STACKED)


@pytest.mark.parametrize("base", [None, BASE], ids=["alone", "with a base"])
@pytest.mark.parametrize(
    "write",
    [
        lambda **options: lorafold.convert(DIFFSYNTH, to="comfy", **options),
        lambda **options: lorafold.convert(DIFFSYNTH, to="kohya", **options),
        lambda **options: lorafold.convert(DIFFSYNTH, to="diffusers", **options),
        lambda **options: lorafold.combine([DIFFSYNTH], **options),
        lambda **options: lorafold.resize(DIFFSYNTH, rank=2, dtype="float64", **options),
    ],
    ids=["comfy", "kohya", "diffusers", "combine", "resize"],
)
def test_an_output_is_read_in_the_order_that_it_has(write, base):
    written = write(base=base, qkv_order="interleaved").tensors
    families.assert_same_updates(read_by_diffusers(written), read_by_diffusers(DIFFSYNTH))


def test_adapters_of_both_orders_are_combined_row_by_row():
    combined = updates(read_by_diffusers(lorafold.combine([DIFFSYNTH, STACKED]).tensors))
    first, second = (updates(read_by_diffusers(adapter)) for adapter in (DIFFSYNTH, STACKED))
    plain.assert_same(combined, {name: first[name] + second[name] for name in first})


def test_an_order_that_changes_nothing_is_reported():
    wan = lora({"blocks.0.self_attn.q": (8, 8)}, "diffusion_model.")
    reports = [
        lorafold.merge({"blocks.0.self_attn.q.weight": torch.ones(8, 8)}, wan, qkv_order="stacked"),
        lorafold.merge(split(dict(BASE), HEADS), STACKED, qkv_order="interleaved"),
        lorafold.convert(STACKED, to="kohya", qkv_order="interleaved"),
        lorafold.resize(STACKED, rank=1, qkv_order="interleaved"),
    ]
    assert all("--qkv-order has no effect" in " ".join(report.warnings) for report in reports)


def test_another_model_with_that_name_is_not_reordered():
    base = families.weights({"blocks.0.attn.qkv_proj.weight": (768, 256), "head.weight": (4, 256)})
    source = lora({"blocks.0.attn.qkv_proj": (768, 256)}, "", "lora_A.default", "lora_B.default")
    added = {f"{name}.weight": update for name, update in updates(source).items()}
    merged = lorafold.merge(base, source).tensors
    plain.assert_same(merged, {name: tensor + added.get(name, 0) for name, tensor in base.items()})


def test_fused_rows_are_not_extracted_from_shards(tmp_path):
    tuned = {name: 2 * tensor for name, tensor in BASE.items()}
    with pytest.raises(LorafoldError, match="stacked or interleaved"):
        lorafold.extract(BASE, plain.save_model(tmp_path / "shards", tuned), rank=2, to="comfy")
