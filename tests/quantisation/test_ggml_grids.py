"""The grids of GGUF's block types, against the gguf package and llama.cpp's own quantiser."""

import gguf
import pytest
import torch

from lorafold.quantisation.rounding import Rounding, TileOverflowError, round_tile
from tests.support import plain
from tests.support.ggml_blocks import (
    ERRORS,
    K_QUANTS,
    SIMPLE,
    TYPES,
    by_llama_cpp,
    by_lorafold,
    decoded,
    opened,
    packed,
    random_blocks,
)
from tests.support.quantised import Type

NEAREST, PLACE = Rounding(), ("a.weight", 0)
MODES = [NEAREST, Rounding("stochastic")]
SEARCHED = [kind for kind in TYPES if kind not in SIMPLE]
TWO_LEVEL = [*K_QUANTS, "IQ4_XS"]


def rms(values):
    return values.double().square().mean().sqrt().item()


def normal(kind, folder, rows=64):
    """A weight of normal values, its tile, and the values as they are stored."""
    weight, tile = opened(by_lorafold(plain.noise(rows, 256), kind, folder), kind, folder)
    return weight, tile, tile.grid.decode(tile.codes)


def stored(weight, tile):
    """The values that the gguf package reads from a packed tile, which must be the grid's own."""
    values = decoded(packed(weight, *tile), weight.kind.name).view(-1, weight.width)
    assert torch.equal(values, tile[0].decode(tile[1]))
    return values


@pytest.mark.parametrize("rows", [1, 33])
@pytest.mark.parametrize("kind", TYPES)
def test_any_bytes_decode_as_in_gguf_and_come_back_unchanged(kind, rows, tmp_path):
    weight, tile = opened(blocks := random_blocks(kind, rows), kind, tmp_path)
    assert torch.equal(weight.load(), decoded(blocks, kind))
    assert torch.equal(weight.decode(range(1)).flatten(), weight.load()[0, : weight.width])
    values = tile.grid.decode(tile.codes)
    for rounding in MODES:
        assert torch.equal(packed(weight, *round_tile(values, *tile, rounding, PLACE)), blocks)
    same = tile.grid.refitted(tile.grid.scales, tile.grid.offsets)
    assert torch.equal(packed(weight, same, tile.codes), blocks)


@pytest.mark.one_case_in(9)
@pytest.mark.parametrize("moved_rows", [3, 62])
@pytest.mark.parametrize("rounding", MODES, ids=lambda rounding: rounding.mode)
@pytest.mark.parametrize("kind", TYPES)
def test_rows_that_do_not_move_keep_their_bytes_beside_rows_that_do(
    kind, rounding, moved_rows, tmp_path
):
    weight, tile = opened(blocks := random_blocks(kind, 64), kind, tmp_path)
    target = decoded(blocks, kind)
    target[:moved_rows] = plain.noise(moved_rows, 256)
    rounded = round_tile(target.view(-1, weight.width), *tile, rounding, PLACE)
    assert torch.equal(packed(weight, *rounded)[moved_rows:], blocks[moved_rows:])
    misses = stored(weight, rounded).view(64, 256) - target
    assert rms(misses[:moved_rows]) < ERRORS[kind] * (1.15 if rounding is NEAREST else 2.6)


@pytest.mark.parametrize("size", [0.1, 1, 10])
@pytest.mark.parametrize("kind", SEARCHED)
def test_no_block_is_worse_than_on_its_old_scales_nor_the_whole_than_afresh(kind, size, tmp_path):
    weight, tile, old = normal(kind, tmp_path)
    target = old + size * ERRORS[kind] * plain.noise(*old.shape, seed=1)
    misses = stored(weight, round_tile(target, *tile, NEAREST, PLACE)) - target
    on_old = tile.grid.decode(tile.grid.nearest(target)) - target
    assert (misses.norm(dim=1) <= on_old.norm(dim=1) * 1.001).all()
    fresh = decoded(by_lorafold(target.view(-1, 256), kind, tmp_path), kind)
    assert rms(misses) < 1.02 * rms(fresh.view_as(target) - target)


@pytest.mark.parametrize("kind", TWO_LEVEL)
def test_a_sub_block_that_leaves_its_range_changes_little_else(kind, tmp_path):
    _, tile, target = normal(kind, tmp_path)
    row, scales = 5, tile.grid.scales
    column = scales[row].abs().argmin() * (size := 256 // scales.shape[1])
    target[row, column : column + size] *= 1.5
    grid = tile.grid.fitted_to(target)
    assert (grid.scales != scales).any(1).nonzero().tolist() == [[row]]
    misses = grid.decode(grid.nearest(target)) - target
    assert misses.norm() < 2 * ERRORS[kind] * size**0.5  # as if only that sub-block were rounded


@pytest.mark.parametrize("kind", TYPES)
def test_stochastic_rounding_is_unbiased_at_the_ends_of_a_range_too(kind, tmp_path):
    weight, tile, old = normal(kind, tmp_path, rows=512)
    update = old.sign() * ERRORS[kind] / 3  # outwards, where clipping would lose it
    change = stored(weight, round_tile(old + update, *tile, MODES[1], PLACE)) - old
    blocks = tile.grid.to_blocks(old.abs())
    is_end = (blocks == blocks.amax(3, keepdim=True)).view_as(old)
    for part in (is_end, ~is_end):
        kept = (change * update)[part].sum() / update[part].square().sum()
        assert kept == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("kind", TYPES)
def test_a_refit_is_stored_exactly_and_comes_close_to_what_was_asked(kind, tmp_path):
    weight, (grid, codes), old = normal(kind, tmp_path)
    gains = 1.3 + plain.noise(len(codes), 1) / 10
    offsets = None if grid.offsets is None else grid.offsets * gains
    values = stored(weight, (grid.refitted(grid.scales * gains, offsets), codes))
    assert rms(values - old * gains) < {"MXFP4": 0.35, "NVFP4": 0.05}.get(kind, 0.003)
    wanted = grid.scales * (1 + plain.noise(*grid.scales.shape) / 500)
    distances = [(own.scales - wanted).norm(dim=1) for own in (grid.refitted(wanted), grid)]
    assert (distances[0] <= distances[1] * 1.0001).all()


@pytest.mark.parametrize("kind", TYPES)
def test_odd_blocks_are_quantised_as_well_as_their_size_allows(kind, tmp_path):
    values = plain.noise(8, 256)
    values[0], values[1], values[2], values[3, 40:] = 0, 0.75, -0.75, 0
    values[4], values[5], values[6, 7] = values[4].abs() + 1, -values[5].abs() - 1, 500
    misses = decoded(by_lorafold(values, kind, tmp_path), kind) - values
    assert not misses[0].any()
    limits = torch.tensor([1.3] * 6 + [2.5, 1.3]) * ERRORS[kind]  # an outlier costs its neighbours
    assert (misses.norm(dim=1) <= limits * values.norm(dim=1)).all()


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("rounding", MODES, ids=lambda rounding: rounding.mode)
@pytest.mark.parametrize("size", [1e11, 1e25])
@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "MXFP4"])
def test_a_scale_that_cannot_be_stored_is_an_overflow(kind, size, rounding, tmp_path):
    _, tile, target = normal(kind, tmp_path, rows=4)
    target[1, 3] = size
    with pytest.raises(TileOverflowError, match=f"overflows {kind}"):
        round_tile(target, *tile, rounding, PLACE)


@pytest.mark.parametrize("kind", SIMPLE)
def test_new_scales_of_a_simple_type_give_the_gguf_package_s_bytes(kind, tmp_path):
    values = plain.noise(64, 256)
    values[0], values[1, :2], values[2, :2] = 0, torch.tensor([9, -9]), torch.tensor([-9, 9])
    expected = gguf.quantize(values.numpy(), Type[kind])
    assert by_lorafold(values, kind, tmp_path).numpy().tobytes() == expected.tobytes()


@pytest.mark.one_case_in(3)
@pytest.mark.parametrize("kind", SEARCHED)
def test_new_scales_leave_no_more_error_than_llama_cpp_s(kind, tmp_path):
    light = plain.noise(256, 256) / 50
    heavy = light / plain.noise(3, 256, 256, seed=1).square().mean(0).sqrt()
    for values in (light, heavy, light + 0.02, light.sign() * light.abs().sqrt()):
        ours, theirs = by_lorafold(values, kind, tmp_path), by_llama_cpp(values, kind)
        assert rms(decoded(ours, kind) - values) < 1.02 * rms(decoded(theirs, kind) - values)


@pytest.mark.parametrize("kind", TYPES)
def test_blocks_that_an_importance_matrix_clipped_keep_their_bytes(kind, tmp_path):
    values = plain.noise(32, 256)
    values[0], values[1, :48] = 0, 0
    blocks = by_llama_cpp(values, kind, (3 * plain.noise(256)).exp())
    weight, tile = opened(blocks, kind, tmp_path)
    rounded = round_tile(tile.grid.decode(tile.codes), *tile, NEAREST, PLACE)
    assert torch.equal(packed(weight, *rounded), blocks)
