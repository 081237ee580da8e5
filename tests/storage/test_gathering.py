"""Many tensors are read at once, and a tensor that is read in slices is read only once."""

import gc
import random

import pytest
import torch

from lorafold.errors import InputError
from lorafold.linalg.precision import Precision
from lorafold.methods.matrices import LazyMatrix
from lorafold.storage import gathering
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import MemoryFile
from lorafold.storage.tensors import FileTensor


def stored(file, start, *shape, dtype="uint8"):
    return FileTensor(DTYPES[dtype], shape, f"at {start}", "a", file=file, offset_bytes=start)


@pytest.mark.parametrize("seed", range(5))
def test_tensors_of_any_size_order_and_overlap_are_gathered(seed):
    chance = random.Random(seed)
    files = [MemoryFile("a", chance.randbytes(2**20)) for _ in range(2)]
    sizes = [int(2 ** chance.uniform(0, 19)) for _ in range(60)]
    tensors = [stored(chance.choice(files), chance.randint(0, 2**20 - n), n) for n in sizes]
    gathering.gather(tensors, memoryview(buffer := bytearray(sum(sizes))))
    assert buffer == b"".join(t.file.read()[t.offset_bytes :][: t.count] for t in tensors)


@pytest.mark.parametrize("size", [10, 2**17])
def test_a_file_that_ends_early_is_refused_with_the_tensors_name(size):
    file = MemoryFile("a", bytes(size + 3))
    with pytest.raises(InputError, match="ends inside at 4"):
        gathering.gather([stored(file, 0, 4), stored(file, 4, size)], memoryview(bytearray(2**18)))


def test_interleaved_experts_share_one_read_that_ends_with_the_tensor(monkeypatch):
    values = torch.arange(120.0).view(5, 24)
    file = MemoryFile("a", values.numpy().tobytes())
    opened, original = [], file.open
    monkeypatch.setattr(file, "open", lambda: opened.append(1) or original())
    whole = LazyMatrix.of(stored(file, 0, 5, 24, dtype="float32"))
    for expert in range(8):
        part = whole.cut(range(1, 4), range(expert, 24, 8)).load(Precision())
        assert torch.equal(part, values[1:4, expert::8])
    assert len(opened) == 1
    del whole
    gc.collect()
    assert not gathering._kept
