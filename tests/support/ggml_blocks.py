"""Stored blocks of GGUF's types: random ones, lorafold's own, and those of llama.cpp's library."""

import ctypes
import os
import shutil
from functools import cache
from pathlib import Path

import gguf
import pytest
import torch

from lorafold.models.opening import open_model
from lorafold.storage.hub import HubAccess
from tests.support import quantised
from tests.support.quantised import Type

SIMPLE = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]
K_QUANTS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
TYPES = [*SIMPLE, *K_QUANTS, "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4"]
# The RMS error that each type leaves in normal values of deviation 1, to about a tenth.
ERRORS = {"Q8_0": 0.0054, "Q4_0": 0.086, "Q4_1": 0.078, "Q5_0": 0.043, "Q5_1": 0.038}
ERRORS |= {"Q2_K": 0.27, "Q3_K": 0.145, "Q4_K": 0.071, "Q5_K": 0.036, "Q6_K": 0.017}
ERRORS |= {"IQ4_NL": 0.074, "IQ4_XS": 0.075, "MXFP4": 0.112, "NVFP4": 0.085}


def decoded(blocks, kind):
    """The values that the gguf package reads, as (rows, weights)."""
    return torch.from_numpy(gguf.dequantize(blocks.numpy(), Type[kind]).copy())


def random_blocks(kind, rows, seed=0):
    """Rows of 256 weights with any bytes that decode to moderate values, zero scales among them."""
    elements, size_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
    count, generator = rows * 256 // elements, torch.manual_seed(seed)
    blocks = torch.randint(256, (20 * count, size_bytes), dtype=torch.uint8, generator=generator)
    with gguf.quants.np.errstate(all="ignore"):
        peaks = decoded(blocks, kind).abs().amax(1)
    return blocks[(peaks > 1e-6) & (peaks < 1e5)][:count].view(rows, -1)


def opened(blocks, kind, folder):
    """The weight that has those blocks, as `--quantize same` takes it, and all of it as a tile."""
    path = folder / f"{len(list(folder.iterdir()))}.gguf"
    quantised.write(path, {"a.weight": blocks}, "flux", Type[kind])
    weight = open_model(path, HubAccess()).weights["a.weight"].in_own_format()
    return weight, weight.read(range(weight.count // weight.width))


def packed(weight, grid, codes):
    """The stored rows of a whole weight."""
    return weight.pack(range(len(codes)), grid, codes)[0].values.view(weight.shape[0], -1)


def by_lorafold(values, kind, folder):
    """Quantises a matrix on a template that is all zeros."""
    shape = gguf.quant_shape_to_byte_shape(values.shape, Type[kind])
    weight, tile = opened(torch.zeros(shape, dtype=torch.uint8), kind, folder)
    grid = tile.grid.afresh(target := values.view(-1, weight.width), None)
    return packed(weight, grid, grid.nearest(target))


def by_llama_cpp(values, kind, importances=None):
    """Quantises a matrix as llama-quantize does, perhaps with an importance for each column."""
    blocks = torch.zeros(gguf.quant_shape_to_byte_shape(values.shape, Type[kind])).byte()
    pointers = [t if t is None else t.data_ptr() for t in (values, blocks, importances)]
    _quantiser()(Type[kind], *pointers[:2], 0, *values.shape, pointers[2])
    return blocks


@cache
def _quantiser():
    program = shutil.which("llama-quantize")
    found = program and list(Path(program).resolve().parents[1].glob("*/libggml-base.so"))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp is not installed")
    function, pointer = ctypes.CDLL(found[0]).ggml_quantize_chunk, ctypes.c_void_p
    function.argtypes = [ctypes.c_int, pointer, pointer, *[ctypes.c_int64] * 3, pointer]
    return function
