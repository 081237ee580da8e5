"""The quick ways through a tile give the very bytes of the general one, and of torch's casts."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from lorafold.quantisation.fp8_grid import Fp8Grid
from lorafold.quantisation.ggml import simple_types
from lorafold.quantisation.ggml.block_grid import BlocksAsRead
from lorafold.quantisation.ggml.q8 import Q8_0
from lorafold.quantisation.levels import Float8Levels, IntegerLevels
from lorafold.quantisation.rounding import NotFiniteError, Rounding, TileOverflowError, round_tile
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.scratch import scratch_like
from lorafold.storage.dtypes import DTYPES
from tests.quantisation.small_floats import E8M0

KINDS = ["float8_e4m3fn", "float8_e5m2"]
EVERY_KIND = [*KINDS, "float8_e4m3fnuz", "float8_e5m2fnuz"]
LAYOUTS = {"Q8_0": Q8_0, **simple_types.LAYOUTS}
HEIGHT, WIDTH = 12, 160
# The shape of the scales, the block, and the height of each matrix of a ragged stack.
SCALINGS = {
    "unscaled": ((1, 1), None, 0),
    "tensor": ((1, 1), None, 0),
    "rows": ((12, 1), (1, WIDTH), 0),
    "blocks": ((3, 5), (4, 32), 0),
    "short blocks": ((2, 2), (8, 128), 0),
    "ragged stack": ((4, 2), (4, 128), 6),
}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def fp8_grid(kind, scales, **fields):
    fields = {"is_scaled": True} | fields
    return Fp8Grid(levels=Float8Levels(DTYPES[kind]), scales=scales, **fields)


def every_code(kind):
    return torch.arange(256).to(torch.uint8).view(getattr(torch, kind))


def finite_codes(kind):
    codes = every_code(kind)
    return codes.view(torch.uint8)[codes.float().isfinite()].view(codes.dtype)


def decoded_in_place(grid, codes):
    grid.decode_into(codes, out := torch.empty(codes.numel()))
    return out.view(codes.shape)


def same_bytes(first, second):
    ours, theirs = (t.reshape(-1).clone().view(torch.uint8) for t in (first, second))
    return first.dtype == second.dtype and torch.equal(ours, theirs)


def outcome(target, grid, old_codes):
    """Gives the new scales and codes, and whether the grid is the old one; or else the error."""
    try:
        new, codes = round_tile(target, grid, old_codes, Rounding(), ("a.weight", 0))
    except (NotFiniteError, TileOverflowError) as error:
        return repr(error)
    parts = [part for part in (new.scales, new.offsets, codes) if part is not None]
    return [p.contiguous().view(-1).view(torch.uint8).tolist() for p in parts], new is grid


def check_against_general_path(target, grid, old_codes):
    before, quick = target.clone(), outcome(target, grid, old_codes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(grid), "shortcut", lambda *_: None)
        patch.setattr(type(grid), "rounds_back_to", lambda *_: False)
        assert quick == outcome(target, grid, old_codes)
    assert same_bytes(target, before)
    return quick


def around(values, reach=3):
    """Gives the float32 numbers within a few of each non-negative value, with both signs."""
    bits = values.float().view(torch.int32)[:, None] + torch.arange(-reach, reach + 1).int()
    sizes = bits.clamp_min(0).view(torch.float32).flatten()
    return torch.cat([sizes, -sizes])


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("scale", [1.0, 3e-4, -0.7, 2e-30, 9e29, 1e-40, 0.0, 1e36])
def test_every_fp8_code_decodes_as_torch_casts_it(kind, scale):
    grid, finite = fp8_grid(kind, torch.tensor([[scale]])), finite_codes(kind)[:, None]
    assert same_bytes(decoded_in_place(grid, finite), finite.float() * grid.scales)
    for code in every_code(kind).view(torch.uint8)[~every_code(kind).float().isfinite()]:
        codes = code.repeat(40, 1).view(finite.dtype)
        expected = codes.float() * grid.scales
        torch.testing.assert_close(decoded_in_place(grid, codes), expected, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scale", [1.0, 2.0**-9, 3e-4, -0.7])
def test_every_fp8_boundary_rounds_to_nearest_with_ties_to_even(kind, scale):
    grid = fp8_grid(kind, torch.tensor([[scale]]))
    levels = finite_codes(kind).double().abs().unique()
    marks = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, levels[-1:] * 1.03])
    target = around(marks * abs(scale))[:, None]
    new, codes = grid.shortcut(target, None)
    positions = target / grid.scales
    distances = (positions.double().abs() - levels).abs()
    is_nearest = distances == distances.amin(1, keepdim=True)
    sizes = (is_nearest * (2 - torch.arange(len(levels)) % 2)).argmax(1, keepdim=True)
    assert new is grid
    assert torch.equal(codes.view(torch.uint8).long(), sizes + 128 * positions.signbit())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_scaled", [True, False])
def test_values_at_the_end_of_an_fp8_range_saturate_or_double_the_scale(kind, is_scaled):
    grid = fp8_grid(kind, torch.tensor([[0.37 if is_scaled else 1.0]]), is_scaled=is_scaled)
    ends = grid.scales[0] * grid.levels.reach[1] * torch.tensor([1, 1 - 2**-20, 2, 4])
    old = torch.zeros(1, 1).to(getattr(torch, kind))
    results = {str(check_against_general_path(v.view(1, 1), grid, old)) for v in around(ends)}
    assert len(results) > 2


@pytest.mark.one_case_in(5)
@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, *([E8M0] if E8M0 else [])])
def test_fp8_tiles_get_the_bytes_of_the_general_path(kind, scaling, scale_type):
    (shape, block, ragged), is_scaled = SCALINGS[scaling], scaling != "unscaled"
    scales = (torch.rand(shape) + 0.1).to(scale_type) if is_scaled else torch.ones(1, 1)
    grid = fp8_grid(kind, scales, block=block, ragged_height=ragged, is_scaled=is_scaled)
    choices = finite_codes(kind)
    codes = choices.view(torch.uint8)[torch.randint(len(choices), (HEIGHT, WIDTH))]
    values = grid.decode(codes := codes.view(choices.dtype))
    assert same_bytes(decoded_in_place(grid, codes), values)
    is_moved, noise = torch.rand(HEIGHT, WIDTH) < 0.5, torch.randn(HEIGHT, WIDTH)
    assert (grid.shortcut(values, codes) is not None) == (kind in KINDS)
    for share in (0.0, 0.005, 0.1, 5.0):
        target = values + values * noise * is_moved * share + 0.0  # which makes -0 into 0
        check_against_general_path(target, grid, codes)
        check_against_general_path(target * is_moved, grid, None)
    for unfit in (torch.nan, -torch.inf, 3e38):
        check_against_general_path(values.index_fill(1, torch.tensor(77), unfit), grid, codes)


@pytest.mark.parametrize("scale", [0.0, 1e-35, 1e35, -0.01])
def test_an_fp8_block_under_an_odd_scale_is_rounded_as_by_the_general_path(scale):
    grid = fp8_grid(KINDS[0], torch.tensor([[0.01], [scale]]), block=(1, 254))
    codes = finite_codes(KINDS[0]).view(torch.uint8).repeat(2, 1).view(torch.float8_e4m3fn)
    for update in (0.0, 1e-3):
        check_against_general_path(grid.decode(codes) + update, grid, codes)


def as_read(name, values):
    stored = torch.from_numpy(gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[name]))
    grid, codes = LAYOUTS[name].unpacked(stored)
    return replace(grid, as_read=BlocksAsRead(grid, codes)), codes


def test_q8_blocks_decode_under_every_finite_scale():
    halves = np.arange(2**16).astype(np.uint16)
    blocks = np.random.default_rng(0).integers(256, size=(2**16, 34), dtype=np.uint8)
    blocks.view(np.uint16)[:, 0], is_finite = halves, np.isfinite(halves.view(np.float16))
    values = decoded_in_place(*Q8_0.unpacked(torch.from_numpy(blocks)))
    expected = gguf.dequantize(blocks[is_finite], gguf.GGMLQuantizationType.Q8_0)
    assert same_bytes(values[is_finite], torch.from_numpy(expected))
    assert not values[~is_finite].isfinite().any()


def test_q8_scales_round_to_float16_at_every_boundary():
    halves = torch.arange(0x7C00).short().view(torch.float16).double()
    target = torch.zeros(len(peaks := around((halves[1:] + halves[:-1]) * 63.5, 1)), 32)
    target[:, 5], target[:, 6] = peaks, peaks / 254
    grid, codes = Q8_0.encoded(target)
    general = Q8_0.holding(target)
    assert same_bytes(grid.scales, (peaks.abs() / 127).half())
    assert same_bytes(Q8_0.packed(grid, codes), Q8_0.packed(general, general.nearest(target)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_simple_gguf_tiles_get_the_bytes_of_the_general_path_and_of_gguf(name):
    grid, codes = as_read(name, torch.randn(300, 32))
    values = grid.decode(codes)
    assert same_bytes(decoded_in_place(grid, codes), values)
    moved = values + 0.1 * torch.randn(300, 32)
    expected = torch.from_numpy(gguf.quantize(moved.numpy(), gguf.GGMLQuantizationType[name]))
    assert same_bytes(LAYOUTS[name].packed(*grid.shortcut(moved, codes)), expected)
    ties = torch.arange(32.0).sub(15.5).index_fill(0, torch.tensor(0), -127)
    for row in (ties, values[7], 0.0, 1e-42, 1e-38, 1e-6, 8.4e6, 1e38, torch.nan, torch.inf):
        moved[7] = row
        check_against_general_path(moved, grid, codes)
    moved[7] = values[7].index_fill(0, torch.tensor(31), 0.123)
    check_against_general_path(moved, grid, codes)


@pytest.mark.parametrize("scale", [0.013, -7.0, 0.0, 1e-44])
@pytest.mark.parametrize("low", [-128, -127])
def test_integers_that_have_not_moved_keep_their_codes(scale, low):
    grid = ScaledGrid(levels=IntegerLevels(low, 127), scales=torch.tensor([[scale]]))
    codes = torch.arange(-128, 128).to(torch.int8)[None]
    assert same_bytes(decoded_in_place(grid, codes), grid.decode(codes))
    assert grid.rounds_back_to(codes) == (low == -128 and abs(scale) > 1e-30)
    check_against_general_path(grid.decode(codes), grid, codes)


def test_a_subclass_that_decodes_in_its_own_way_is_not_bypassed():
    class Squared(ScaledGrid):
        def decode(self, codes):
            return super().decode(codes).square()

    grid = Squared(levels=IntegerLevels(-8, 7), scales=torch.tensor([[0.5]]))
    codes = torch.tensor([[-4, 4, 6]], dtype=torch.int8)
    assert decoded_in_place(grid, codes).tolist() == [[4, 4, 9]]
    assert not grid.rounds_back_to(codes)


def test_scratch_is_reused_and_can_be_written_outside_inference_mode():
    with torch.inference_mode():
        first = scratch_like(torch.empty(3, 50), torch.int64)
    second = scratch_like(torch.empty(7, 2), torch.int64).fill_(1)
    assert second.shape == (7, 2) and second.data_ptr() == first.data_ptr()
