"""What every grid promises, on seeded values, and the room that it leaves for better rounding."""

import gguf
import pytest
import torch

from lorafold.models.opening import open_model
from lorafold.quantisation.levels import Float8Levels, IntegerLevels, TableLevels
from lorafold.quantisation.rounding import (
    FloatGrid,
    NotFiniteError,
    Rounding,
    TileOverflowError,
    round_tile,
)
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.hub import HubAccess
from tests.quantisation import toys
from tests.quantisation.small_floats import E8M0
from tests.support import plain, quantised

ROWS, WIDTH = 6, 64
NEAREST, PLACE = Rounding(), ("a.weight", 0)
GGUF_TYPES = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
SCALES = toys.positive(ROWS, 4, seed=0).half()
MADE = {
    "symmetric": {"levels": IntegerLevels(-8, 7), "scales": SCALES},
    "negative scales": {"levels": IntegerLevels(-8, 7), "scales": -SCALES},
    "wide": {"levels": IntegerLevels(-130, 130), "scales": SCALES.float() / 16},
    "offsets": {"levels": IntegerLevels(0, 15), "scales": SCALES, "offsets": -7 * SCALES},
    "zero points": {
        "levels": IntegerLevels(0, 3),
        "scales": SCALES,
        "zero_points": toys.integers(4, ROWS, 4, seed=0),
    },
    "table": {"levels": TableLevels(toys.TABLE), "scales": SCALES},
    "fp8 levels": {"levels": Float8Levels(DTYPES["float8_e4m3fn"]), "scales": SCALES / 100},
    "short blocks": {"levels": IntegerLevels(-8, 7), "scales": SCALES[:2, :3], "block": (4, 24)},
}
if E8M0:
    MADE["powers of two"] = {"levels": IntegerLevels(-8, 7), "scales": SCALES.to(E8M0)}
FP8_SCALES = {"fp8 tensor": (), "fp8 rows": (ROWS, 1), "fp8 blocks": (2, 2)}


def opened(source):
    """Returns the one weight of a model, and all of it as a tile."""
    weight = open_model(source, HubAccess()).weights["a.weight"]
    return weight, weight.read(range(weight.count // weight.width))


def in_gguf(kind, values, folder):
    return quantised.write(folder / "a.gguf", {"a.weight": values}, "flux", quantised.Type[kind])


@pytest.fixture(params=[*MADE, *GGUF_TYPES, *FP8_SCALES])
def tile(request, tmp_path):
    values = plain.noise(ROWS, WIDTH)
    if request.param in MADE:
        return round_tile(values, ScaledGrid(**MADE[request.param]), None, NEAREST, PLACE)
    if request.param in GGUF_TYPES:
        return opened(in_gguf(request.param, values, tmp_path))[1]
    scales = toys.positive(*FP8_SCALES[request.param], seed=0) / 10
    return opened({"a.weight": (50 * values).to(torch.float8_e4m3fn), "a.weight_scale": scales})[1]


def moved(tile, size, seed):
    old = tile.grid.decode(tile.codes)
    return old + size * plain.noise(*old.shape, seed=seed)


def every_value(grid, like):
    """Returns all that each element could be, as (levels, rows, width)."""
    match grid.levels:
        case IntegerLevels(low=low, high=high):
            codes = torch.arange(low, high + 1)
        case TableLevels(table=table):
            codes = torch.arange(len(table))
        case Float8Levels(dtype=dtype):
            codes = torch.arange(256, dtype=torch.uint8).view(dtype.native)
    return torch.stack([grid.decode(c.expand(like.shape)) for c in codes if c.float().isfinite()])


@pytest.mark.one_case_in(6)
@pytest.mark.parametrize(("seed", "size"), list(enumerate([0.01, 0.1, 1, 10, 100])))
def test_the_fitted_grid_holds_the_target_and_the_nearest_value_is_chosen(tile, size, seed):
    target = moved(tile, size, seed)
    grid, codes = round_tile(kept := target.clone(), *tile, NEAREST, PLACE)
    assert torch.equal(kept, target)
    assert grid.scales.dtype == tile.grid.scales.dtype
    options, error = every_value(grid, codes), (grid.decode(codes) - target).abs()
    slack = 1e-3 * options.abs().amax(0)  # GGUF's codes are chosen before its scales are rounded
    assert (error <= (options - target).abs().amin(0) + slack).all()
    widest = options.sort(0).values.diff(dim=0).amax(0)
    assert (error <= widest * (1 if grid.name in ("Q4_0", "Q5_0") else 0.5) + slack).all()


def test_values_on_the_grid_stay(tile):
    old = tile.grid.decode(tile.codes)
    grid, codes = round_tile(old, *tile, NEAREST, PLACE)
    assert torch.equal(grid.decode(codes), old)


@pytest.mark.one_case_in(4)
def test_stochastic_rounding_is_unbiased_and_follows_its_seed_and_place(tile):
    target = 0.83 * moved(tile, 0.01, seed=1)

    def draw(seed, place=PLACE):
        grid, codes = round_tile(target, *tile, Rounding("stochastic", seed), place)
        return grid.decode(codes)

    draws = torch.stack([draw(seed) for seed in range(100)])
    # GGUF's Q4 and Q5 types never go beyond a block's extremes, which biases those a little.
    limit = 0.3 if tile.grid.name in GGUF_TYPES[1:] else 0.15
    assert (draws.mean(0) - target).abs().mean() < limit * (draws - target).abs().mean()
    assert torch.equal(draw(0), draws[0])
    assert not torch.equal(draw(0, ("a.weight", 64)), draws[0])


def test_values_are_linear_in_the_scales_and_offsets(tile):
    grid, codes = tile
    values = grid.spread(grid.scales.float(), codes.shape) * grid.unscaled(codes)
    if grid.offsets is not None:
        values += grid.spread(grid.offsets.float(), codes.shape)
    assert torch.equal(values, grid.decode(codes))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_refused(tile, value):
    target = moved(tile, 0, seed=0)
    target[-1, -1] = value
    with pytest.raises(NotFiniteError):
        round_tile(target, *tile, NEAREST, PLACE)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"])
@pytest.mark.parametrize("part", [slice(None), slice(255), slice(1, 255), slice(0, None, 2)])
def test_fp8_codes_decode_as_torch_casts_them(name, part):
    codes = torch.arange(256, dtype=torch.uint8).view(DTYPES[name].native)[part]
    values = Float8Levels(DTYPES[name]).decode(codes)
    torch.testing.assert_close(values, codes.float(), rtol=0, atol=0, equal_nan=True)


def test_only_the_block_that_no_longer_fits_gets_a_new_scale():
    old = ScaledGrid(**MADE["offsets"])
    target = torch.zeros(ROWS, WIDTH)
    assert old.fitted_to(target) is old
    target[2, 17] = -50
    assert (old.fitted_to(target).scales != old.scales).nonzero().tolist() == [[2, 1]]


def refitted(grid, codes, target, inputs):
    """Returns the grid whose scales and offsets minimise the error in a layer's outputs."""
    units = torch.eye(grid.scales.numel()).view(-1, *grid.scales.shape)
    spread = [grid.spread(unit, codes.shape) for unit in units]
    terms = [ones * grid.unscaled(codes) for ones in spread] + spread * (grid.offsets is not None)
    design = torch.stack([(term.view(ROWS, WIDTH) @ inputs.T).flatten() for term in terms], 1)
    outputs = (target.view(ROWS, WIDTH) @ inputs.T).flatten()
    best = torch.linalg.lstsq(design.double(), outputs.double()).solution
    return grid.refitted(*best.view(-1, *grid.scales.shape))


def correlated_inputs():
    return plain.noise(200, 3, seed=5) @ plain.noise(3, WIDTH, seed=6) + plain.noise(200, WIDTH) / 5


def output_error(values, target, inputs):
    """Returns tr((Q - T) H (Q - T)ᵀ), where H is the inputs' Gram matrix."""
    error = (values - target).view(ROWS, WIDTH)
    return (error @ (inputs.T @ inputs) * error).sum()


def test_scales_that_are_refitted_under_input_statistics_lower_the_error(tile):
    target, inputs = moved(tile, 0.05, seed=2), correlated_inputs()
    grid, codes = round_tile(target, *tile, NEAREST, PLACE)
    better = refitted(grid, codes, target, inputs)
    before, after = (output_error(g.decode(codes), target, inputs) for g in (grid, better))
    assert better.scales.dtype == grid.scales.dtype
    # Scales that can only be powers of two are too coarse to gain anything.
    assert after < before or (grid.scales.itemsize == 1 and after == before)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1"])
def test_a_refitted_grid_takes_new_codes_and_is_packed_as_it_is(kind, tmp_path):
    weight, tile = opened(in_gguf(kind, plain.noise(ROWS, WIDTH), tmp_path))
    target, inputs = moved(tile, 0.05, seed=2), correlated_inputs()
    near = round_tile(target, *tile, NEAREST, PLACE)
    grid = refitted(*near, target, inputs)
    assert torch.equal(grid.nearest(grid.decode(near.codes)), near.codes)
    (blocks,) = weight.pack(range(len(target)), grid, near.codes)
    stored = torch.from_numpy(gguf.dequantize(blocks.values.numpy(), quantised.Type[kind]))
    assert torch.equal(stored, grid.decode(near.codes))
    plain_error = output_error(near.grid.decode(near.codes), target, inputs)
    assert output_error(stored, target, inputs) < 0.7 * plain_error


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [*GGUF_TYPES, "TQ1_0", "TQ2_0"])
def test_gguf_s_types_are_read_and_written_as_its_own_package_does(kind, seed, tmp_path):
    path = in_gguf(kind, plain.noise(8, 256, seed=seed), tmp_path)
    weight, tile = opened(path)
    assert torch.equal(weight.load(), quantised.read(path)[0]["a.weight"])
    target = moved(tile, 10.0**-seed, seed + 1)
    target[0], target[1] = 0, 0.25
    (blocks,) = weight.pack(range(len(target)), *round_tile(target, *tile, NEAREST, PLACE))
    expected = gguf.quantize(target.numpy(), quantised.Type[kind])
    assert blocks.values.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_a_gguf_scale_beyond_float16_is_an_overflow(kind, tmp_path):
    _, tile = opened(in_gguf(kind, plain.noise(ROWS, WIDTH), tmp_path))
    with pytest.raises(TileOverflowError, match=f"overflows {kind}; use --dtype float32"):
        round_tile(moved(tile, 1e8, seed=0), *tile, NEAREST, PLACE)


def test_an_fp8_scale_may_start_at_zero_and_may_not_overflow_its_type():
    codes = torch.zeros(ROWS, WIDTH, dtype=torch.float8_e4m3fn)
    _, tile = opened({"a.weight": codes, "a.weight_scale": torch.zeros((), dtype=torch.float16)})
    grid, codes = round_tile(target := moved(tile, 1, seed=0), *tile, NEAREST, PLACE)
    torch.testing.assert_close(grid.decode(codes), target, rtol=1 / 16, atol=1e-3)
    with pytest.raises(TileOverflowError, match="overflows float8_e4m3fn; use --dtype bfloat16"):
        round_tile(1e9 * target, grid, codes, NEAREST, PLACE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float_grid_is_a_cast_to_nearest_and_goes_to_a_neighbour_at_random(dtype):
    target, grid = plain.noise(4000), FloatGrid(torch.empty(4096, dtype=dtype), True)
    near = target.to(dtype)
    assert torch.equal(round_tile(target, grid, near, NEAREST, PLACE).codes, near)
    random = round_tile(target, grid, near, Rounding("stochastic"), PLACE).codes
    other = torch.nextafter(near, torch.where(target > near, torch.inf, -torch.inf).to(dtype))
    assert ((random == near) | (random == other)).all()
    assert (random == other).float().mean() == pytest.approx(0.25, abs=0.03)
