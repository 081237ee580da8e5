"""Toy formats, each with a codec and with a decoder in float64 that shares no code with it."""

import torch

from lorafold.quantisation.base import Found, PackableWeight
from lorafold.quantisation.grid import QuantisedTile
from lorafold.quantisation.levels import IntegerLevels, TableLevels
from lorafold.quantisation.scaled_grid import ScaledGrid
from lorafold.quantisation.slices import Slice, read_slice
from tests.support import plain

GROUP = 16
TABLE = (0.0, 0.5, 1.0, 2.0, 4.0, -0.0, -0.5, -1.0, -2.0, -4.0)


def integers(high, *shape, seed):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


def positive(*shape, seed):
    return (1 + plain.noise(*shape, seed=seed).abs()) / 8


class Toy(PackableWeight):
    """The codec is the class itself. `endings` are those of its keys, which are all telltales."""

    endings = ()

    @classmethod
    def find(cls, checkpoint, settings):
        tensors, weights = checkpoint.tensors, []
        for key in (key for key in tensors if key.endswith(f".{cls.endings[0]}")):
            layer = key.rpartition(".")[0]
            keys = [f"{layer}.{ending}" for ending in cls.endings]
            if all(own in tensors for own in keys):
                parts = {own: tensors[own] for own in keys}
                shape = cls.shape_of(*(part.shape for part in parts.values()))
                weights.append(cls(name=f"{layer}.weight", shape=shape, scheme="toy", parts=parts))
        companions = [key for key in tensors if key.endswith(".input_scale")]
        return Found(weights, companions, settings.get("quant_method", "toy") == "toy")


class OwnKey(Toy):
    """Two 4-bit codes in a byte, with a scale and an offset for each group."""

    endings = ("weight_packed", "weight_scale", "biases")

    @staticmethod
    def shape_of(codes, *_):
        return codes[0], 2 * codes[1]

    def read(self, rows):
        pairs, scales, offsets = (read_slice(part, rows) for part in self.parts.values())
        grid = ScaledGrid(levels=IntegerLevels(0, 15), scales=scales, offsets=offsets)
        return QuantisedTile(grid, torch.stack([pairs & 15, pairs >> 4], 2).flatten(1))

    def pack(self, rows, grid, codes):
        pairs = codes[:, ::2] | codes[:, 1::2] << 4
        return [Slice(values, rows.start) for values in (pairs, grid.scales, grid.offsets)]

    @staticmethod
    def make(out, inputs, seed):
        scales = positive(out, inputs // GROUP, seed=seed).bfloat16()
        scales[0, 0] = 0  # under which every code stands for the same value
        return integers(256, out, inputs // 2, seed=seed).byte(), scales, -7 * scales

    @staticmethod
    def exact(pairs, scales, offsets):
        steps, offsets = (t.double().repeat_interleave(GROUP, 1) for t in (scales, offsets))
        return torch.stack([pairs % 16, pairs // 16], 2).flatten(1) * steps + offsets, steps


class Transposed(Toy):
    """Like AWQ: rows are inputs, two outputs share a byte, and groups have zero points."""

    endings = ("qweight", "scales", "qzeros", "g_idx")
    tile_rows = 2

    @staticmethod
    def shape_of(codes, *_):
        return 2 * codes[1], codes[0]

    def read(self, rows):
        pairs, scales, zeros, _ = self.parts.values()
        pairs = read_slice(pairs, range(rows.start // 2, rows.stop // 2), axis=1)
        scales, zeros = (read_slice(part, rows, axis=1).T for part in (scales, zeros))
        grid = ScaledGrid(levels=IntegerLevels(0, 15), scales=scales, zero_points=zeros)
        return QuantisedTile(grid, torch.stack([pairs & 15, pairs >> 4], 2).flatten(1).T)

    def pack(self, rows, grid, codes):
        pairs = Slice((codes[::2] | codes[1::2] << 4).T, rows.start // 2, axis=1)
        scales, zeros = (Slice(t.T, rows.start, axis=1) for t in (grid.scales, grid.zero_points))
        return [pairs, scales, zeros, None]

    @staticmethod
    def make(out, inputs, seed):
        return (
            integers(256, inputs, out // 2, seed=seed).byte(),
            positive(inputs // GROUP, out, seed=seed).half(),
            integers(16, inputs // GROUP, out, seed=seed).int(),
            torch.arange(inputs) // GROUP,
        )

    @staticmethod
    def exact(pairs, scales, zeros, groups):
        codes, steps = torch.stack([pairs % 16, pairs // 16], 2).flatten(1), scales.double()[groups]
        return ((codes - zeros[groups]) * steps).T, steps.T


class OneScale(Toy):
    """Indices into a table that has two zeros, under one scale for the whole tensor."""

    endings = ("W_q", "weight_global_scale")
    has_tensor_scale = True

    @staticmethod
    def shape_of(codes, _):
        return codes

    def read(self, rows):
        codes, scale = self.parts.values()
        grid = ScaledGrid(levels=TableLevels(TABLE), scales=scale.load().view(1, 1))
        return QuantisedTile(grid, read_slice(codes, rows))

    def pack(self, rows, grid, codes):
        return [Slice(codes, rows.start), Slice(grid.scales, 0, axis=None)]

    @staticmethod
    def make(out, inputs, seed):
        return integers(len(TABLE), out, inputs, seed=seed).byte(), torch.tensor(0.3)

    @staticmethod
    def exact(codes, scale):
        return torch.tensor(TABLE).double()[codes.long()] * scale, 2 * scale.double()


def stored(toy, layers, shape):
    """Returns the stored tensors of those layers, with random codes."""
    return {
        f"{layer}.{ending}": tensor
        for seed, layer in enumerate(layers)
        for ending, tensor in zip(toy.endings, toy.make(*shape, seed), strict=True)
    }


def exact(toy, tensors, layer):
    """Returns a layer's values, and the widest step of the grid at each of them."""
    return toy.exact(*(tensors[f"{layer}.{ending}"] for ending in toy.endings))
