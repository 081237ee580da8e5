"""Resizing adapters that are one file, against the dense SVD in float64."""

import hashlib
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

import lorafold
from tests.support import plain
from tests.support.single_files import SPELLINGS, adapter, error, pair, truncated, updates

FIRST = "lora_unet_blocks_0_attn_q"


def assert_truncated(new, old, rank, spelling="kohya"):
    expected = {name: truncated(matrix, rank) for name, matrix in updates(old, spelling).items()}
    plain.assert_same(updates(new, spelling), expected, 1e-4)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_keeps_its_keys_and_gets_the_truncated_update(tmp_path, spelling):
    save_file(old := adapter(spelling), tmp_path / "in.safetensors")
    report = lorafold.resize(tmp_path / "in.safetensors", tmp_path / "out.safetensors", rank=3)
    new = load_file(tmp_path / "out.safetensors")
    assert {k: t.ndim for k, t in new.items()} == {k: t.ndim for k, t in old.items()}
    assert_truncated(new, old, 3, spelling)
    assert report.size_bytes == (tmp_path / "out.safetensors").stat().st_size


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=3),
    st.integers(1, 10),
    st.integers(1, 10),
    st.floats(0.25, 64),
)
def test_the_error_is_the_float64_optimum(shapes, rank, kept, alpha):
    old = adapter(shapes=shapes, rank=rank, alpha=alpha)
    report, before = lorafold.resize(old, rank=kept), updates(old)
    best = error({name: truncated(matrix, kept) for name, matrix in before.items()}, before)
    assert error(updates(report.tensors), before) == pytest.approx(best, rel=1e-3, abs=1e-6)
    assert report.error == pytest.approx(best, rel=1e-3, abs=1e-6)
    assert [module.rank for module in report.modules] == [min(rank, kept, *s) for s in shapes]


@pytest.mark.parametrize(
    "alpha", [torch.tensor(1), torch.tensor(257.0, dtype=torch.bfloat16), -3.0]
)
def test_an_alpha_keeps_its_type_and_the_update_its_size(alpha):
    old = adapter(rank=7, alpha=alpha)
    new = lorafold.resize(old, rank=3).tensors
    assert new[f"{FIRST}.alpha"].dtype == old[f"{FIRST}.alpha"].dtype
    assert_truncated(new, old, 3)


def test_the_reported_error_includes_the_rounding_of_the_factors():
    old = adapter(shapes=[(40, 6)], alpha=3.0, dtype=torch.bfloat16)
    report = lorafold.resize(old, rank=7)
    assert report.tensors[f"{FIRST}.lora_up.weight"].dtype == torch.bfloat16
    assert report.error == pytest.approx(error(updates(report.tensors), updates(old)), rel=1e-3)
    assert 1e-4 < report.error < 1e-2


@pytest.mark.parametrize("size", [2e-4, 2e3])
def test_float16_neither_overflows_nor_underflows(size):
    up, down = pair((50, 60), 8, 0, decay=0.9)
    old = {f"{FIRST}.lora_up.weight": up * size, f"{FIRST}.lora_down.weight": down * size}
    old = {key: tensor.half() for key, tensor in old.items()}
    best = {FIRST: truncated(updates(old)[FIRST], 4)}
    assert error(updates(lorafold.resize(old, rank=4).tensors), best) < 2e-3


def test_a_tucker_core_is_folded_into_down_unless_the_module_stays():
    old = adapter(shapes=[(16, 10, 1, 1)], rank=6, alpha=2.0)
    old[f"{FIRST}.lora_mid.weight"] = plain.noise(6, 6, 3, 2)
    new = lorafold.resize(old, rank=2).tensors
    assert new[f"{FIRST}.lora_down.weight"].shape == (2, 10, 3, 2) and len(new) == 3
    assert_truncated(new, old, 2)
    plain.assert_same(lorafold.resize(old, rank=6).tensors, old, 0)


def test_other_tensors_are_carried_and_stale_metadata_is_renewed(tmp_path):
    extra = {"norm.diff": plain.noise(5), f"{FIRST}.diff_b": plain.noise(24)}
    extra["bundle_emb.word.clip_l"] = plain.noise(600, 512)
    notes = {"ss_network_dim": "8", "ss_network_alpha": "4.0", "ss_network_args": '{"conv_dim": 8}'}
    stale = {"sshs_model_hash": "old", "sshs_legacy_hash": "old", "modelspec.title": "mine"}
    save_file(adapter(alpha=4.0) | extra, tmp_path / "in.safetensors", notes | stale)
    out = tmp_path / "out.safetensors"
    report = lorafold.resize(tmp_path / "in.safetensors", out, rank=4, conv_rank=2)
    new, data = load_file(out), out.read_bytes()
    assert set(report.carried) == extra.keys()
    assert report.carried_bytes == sum(tensor.nbytes for tensor in extra.values())
    assert all(torch.equal(new[key], tensor) for key, tensor in extra.items())
    with safe_open(out, "pt") as file:
        metadata = file.metadata()
    assert (metadata["ss_network_dim"], metadata["ss_network_alpha"]) == ("4", "2.0")
    assert json.loads(metadata["ss_network_args"]) == {"conv_dim": "2"}
    assert metadata["modelspec.title"] == "mine"
    values = data[8 + int.from_bytes(data[:8], "little") :]
    assert metadata["sshs_model_hash"] == hashlib.sha256(values).hexdigest()
    kohyas = save(new, {key: metadata[key] for key in notes})
    assert metadata["sshs_legacy_hash"] == hashlib.sha256(kohyas[2**20 :][: 2**16]).hexdigest()[:8]


def test_a_torch_archive_stays_one(tmp_path):
    torch.save(old := adapter(alpha=2.0), tmp_path / "in.pt")
    lorafold.resize(tmp_path / "in.pt", tmp_path / "out.pt", rank=2)
    new = torch.load(tmp_path / "out.pt", weights_only=True)
    assert list(new) == list(old)
    assert_truncated(new, old, 2)


def test_a_module_of_zeros_stays_zero_and_is_named():
    old = adapter()
    old[f"{FIRST}.lora_up.weight"].zero_()
    report = lorafold.resize(old, rank=2)
    assert FIRST in report.warnings[0] and report.modules[0].error == 0
    assert_truncated(report.tensors, old, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({f"{FIRST}.lora_up.weight": torch.full((24, 8), torch.nan)}, "lora_up.weight holds NaN"),
        ({f"{FIRST}.alpha": torch.tensor(torch.inf)}, "alpha is inf"),
        ({f"{FIRST}.lora_up.weight": torch.ones(24, 7)}, "cannot be multiplied"),
        ({"lone.lora_down.weight": torch.ones(2, 3)}, "incomplete"),
        ({f"{FIRST}.dora_scale": torch.ones(24, 1)}, "DoRA.*--base"),
        ({"other.oft_blocks": torch.ones(2, 3, 3)}, "is oft.*lorafold convert"),
        ({f"{FIRST}.lora_mystery": torch.ones(8)}, "lora_mystery"),
    ],
)
def test_what_cannot_be_resized_rightly_is_refused(tmp_path, change, cause):
    with pytest.raises(lorafold.LorafoldError, match=cause):
        lorafold.resize(adapter() | change, tmp_path / "out.safetensors", rank=8)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("shape", [(6, 1, 1, 1), (1, 6, 1, 1)])
def test_dora_is_measured_on_its_whole_effect_along_its_own_axis(shape):
    base, axes = plain.noise(6, 6, 2, 2), [a for a, n in enumerate(shape) if n == 1]
    old = adapter("comfy", [base.shape], rank=4, alpha=1.0)
    stem = "diffusion_model.blocks.0.q"
    old[f"{stem}.dora_scale"] = 4 + plain.noise(*shape)

    def effect(tensors):
        weight = base + updates(tensors, "comfy")[stem].view_as(base)
        norms = torch.linalg.vector_norm(weight, dim=axes, keepdim=True)
        return {stem: tensors[f"{stem}.dora_scale"] * weight / norms - base}

    report = lorafold.resize(old, rank=1, base={"blocks.0.q.weight": base})
    assert report.error == pytest.approx(error(effect(report.tensors), effect(old)), rel=1e-4)
    stale = report.tensors | {f"{stem}.dora_scale": old[f"{stem}.dora_scale"]}
    assert report.error < error(effect(stale), effect(old))
    merged = lorafold.merge({"blocks.0.q.weight": base}, old).tensors["blocks.0.q.weight"]
    plain.assert_same({stem: merged - base}, effect(old))


@pytest.mark.parametrize("limit", [0.1, 0.2, 0.3, 0.5])
def test_dora_gets_the_least_rank_within_an_error(limit):
    weight = plain.noise(24, 20)
    old = adapter("comfy", [weight.shape], rank=12, alpha=12.0)
    old["diffusion_model.blocks.0.q.dora_scale"] = 4 + plain.noise(24, 1)
    base = {"blocks.0.q.weight": weight}
    least = next(r for r in range(1, 13) if lorafold.resize(old, rank=r, base=base).error <= limit)
    assert lorafold.resize(old, max_error=limit, base=base).modules[0].rank == least
