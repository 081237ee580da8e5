"""PEFT's OFT in each of its forms, against PEFT's forward pass or float64 arithmetic."""

import math

import pytest
import torch
from peft import OFTConfig

import lorafold
from tests.support import layers, models, plain

KEY = f"{plain.PREFIX}layer"
OPTIONS = {
    "series": {},
    "exact": {"use_cayley_neumann": False},
    "by count": {"r": 3, "oft_block_size": 0},
    "one block": {"r": 1, "oft_block_size": 0},
    "adjusted size": {"oft_block_size": 5},
    "shared": {"block_share": True},
    "constrained": {"coft": True, "eps": 0.6},
    "shared and constrained": {"coft": True, "eps": 0.1, "block_share": True},
    "dropout": {"module_dropout": 0.5},
    **{f"{terms} terms": {"num_cayley_neumann_terms": terms} for terms in (2, 3, 4, 7)},
}


def config(**options):
    return OFTConfig(**{"target_modules": ["layer"], "oft_block_size": 4} | options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("linear", name) for name in OPTIONS]
    + [
        (kind, name)
        for kind in ("oblong conv", "pointwise", "embedding")
        for name in ("series", "exact", "shared")
    ],
)
def test_v2_acts_as_in_peft(tmp_path, kind, options):
    expected = layers.train_in_peft(kind, config(**OPTIONS[options]), tmp_path)
    layers.assert_acts_as(kind, tmp_path, expected)


def test_the_series_of_releases_that_record_no_version_ends_in_a_full_term(tmp_path):
    layers.train_in_peft("linear", config(), tmp_path)
    models.edit_adapter_config(tmp_path, drop=["peft_version"])
    (triangles,) = models.read_tensors(tmp_path).values()
    upper = torch.zeros(6, 4, 4, dtype=torch.float64)
    upper[torch.ones_like(upper).triu(1).bool()] = triangles.double().flatten()
    blocks = torch.eye(4) + 2 * sum((upper - upper.mT).matrix_power(n) for n in range(1, 5))
    base = layers.network("linear").state_dict()
    rotated = base["layer.weight"].double() @ torch.block_diag(*blocks).T
    plain.assert_same(
        lorafold.merge(base, tmp_path).tensors, base | {"layer.weight": rotated}, 1e-6
    )


def test_a_kernel_that_an_older_release_folded_is_refused(tmp_path):
    layers.train_in_peft("conv", config(), tmp_path)
    models.edit_adapter_config(tmp_path, peft_version="0.21.3")
    with pytest.raises(lorafold.LorafoldError, match="summed overlapping patches"):
        lorafold.merge(layers.network("conv").state_dict(), tmp_path)


def v1_rotation(stored, count, limit):
    stored = stored.double()
    if limit:
        norms = stored.norm(dim=(1, 2), keepdim=True)
        stored = stored * (limit / math.sqrt(len(stored)) / norms).clamp(max=1)
    return torch.block_diag(*layers.cayley((stored.mT - stored) / 2).expand(count, -1, -1))


each_v1 = pytest.mark.parametrize(
    ("is_shared", "eps"), [(False, 0), (True, 0), (False, 0.01), (True, 0.01)]
)


@each_v1
@pytest.mark.parametrize("count", [4, 5])  # five blocks of 8 reach beyond 36 rows
def test_up_to_0_13_it_rotates_outputs_but_not_the_bias(count, is_shared, eps):
    size, base = math.ceil(36 / count), layers.network("linear").state_dict()
    stored = plain.noise(1 if is_shared else count, size, size)
    fields = {"peft_type": "OFT", "r": count, "block_share": is_shared, "coft": eps > 0, "eps": eps}
    rotation = v1_rotation(stored, count, eps * size**2)[:36, :36]
    merged = lorafold.merge(base, {f"{KEY}.oft_r": stored}, config=fields).tensors
    plain.assert_same(merged, base | {"layer.weight": rotation.T @ base["layer.weight"].double()})


@each_v1
def test_in_0_14_and_0_15_it_rotates_inputs_and_scales_outputs(is_shared, eps):
    base, gains = layers.network("linear").state_dict(), plain.noise(36, 1, seed=1)
    stored = plain.noise(1 if is_shared else 4, 6, 6)
    fields = {"peft_type": "OFT", "r": 0, "oft_block_size": 6, "block_share": is_shared}
    fields |= {"coft": eps > 0, "eps": eps}
    rotated = gains * base["layer.weight"].double() @ v1_rotation(stored, 4, eps * 9**2).T
    merged = lorafold.merge(base, {f"{KEY}.oft_r": stored, f"{KEY}.oft_s": gains}, config=fields)
    plain.assert_same(merged.tensors, base | {"layer.weight": rotated})


@pytest.mark.parametrize(
    ("shapes", "fields", "words"),
    [
        ({"oft_R.weight": (6, 5)}, {}, "upper triangle"),
        ({"oft_R.weight": (36,)}, {}, "ZeRO-3"),
        ({"oft_R.weight": (5, 6)}, {}, "does not fit"),
        ({"oft_R.weight": (1, 6)}, {}, "does not fit"),
        ({"oft_R.weight": (1, 10)}, {"block_share": True}, "does not fit"),
        ({"oft_R.weight": (6, 6)}, {"coft": True, "eps": "small"}, "eps should be a number"),
        ({"oft_R.weight": (6, 6)}, {"num_cayley_neumann_terms": 10**9}, "terms is above"),
        ({"oft_R.weight": (6, 6)}, {"use_new_series": True}, "use_new_series"),
        ({"oft_R.weight": (6, 6), "oft_r": (6, 4, 4)}, {}, "two forms"),
        ({"oft_r": (4, 6, 6)}, {"oft_block_size": 6}, "incomplete"),
        ({"oft_r": (4, 6, 6)}, {}, "does not fit"),
    ],
)
def test_what_does_not_define_a_rotation_of_the_layer_is_refused(shapes, fields, words):
    adapter = {f"{KEY}.{ending}": plain.noise(*shape) for ending, shape in shapes.items()}
    with pytest.raises(lorafold.LorafoldError, match=words):
        base = layers.network("linear").state_dict()
        lorafold.merge(base, adapter, config={"peft_type": "OFT"} | fields)


def test_without_a_config_it_is_refused_by_name():
    base = layers.network("linear").state_dict()
    for key, words in ((KEY, "OFT"), ("lora_unet_layer", "is OFT.*--config.*OneTrainer")):
        with pytest.raises(lorafold.LorafoldError, match=words):
            lorafold.merge(base, {f"{key}.oft_R.weight": plain.noise(6, 6)})
