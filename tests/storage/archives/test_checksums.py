"""A torch archive is used only if it holds the values that `torch.load` should give."""

import pytest
import torch
from safetensors.torch import load_file

import lorafold
from lorafold.errors import InputError, UnsupportedError
from tests.support import plain


def damaged(tensors, name, path):
    torch.save(tensors, path)
    data = bytearray(path.read_bytes())
    data[data.index(tensors[name].numpy().tobytes()) + 5] ^= 1
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("name", ["embed.weight", "layers.1.proj.weight"])
def test_one_wrong_bit_in_a_base_is_refused(job, tmp_path, name):
    base = damaged(job.tensors, name, tmp_path / "base.pth")
    with pytest.raises(InputError, match=f"damaged: {name} fails"):
        lorafold.merge(base, job.adapter, job.out)
    with pytest.raises(InputError, match="damaged"):
        lorafold.extract(base, job.expected, rank=3)
    assert lorafold.inspect(base).kind == "model"


def test_one_wrong_bit_in_an_adapter_is_refused(job):
    factors = load_file(file := job.adapter / "adapter_model.safetensors")
    damaged(factors, next(iter(factors)), file.with_suffix(".bin"))
    file.unlink()
    with pytest.raises(InputError, match="damaged"):
        lorafold.resize(job.adapter, rank=1)


def test_an_archive_that_was_saved_without_checksums_is_read(job, tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(job.tensors, tmp_path / "base.pth")
    finally:
        torch.serialization.set_crc32_options(True)
    plain.assert_same(lorafold.merge(tmp_path / "base.pth", job.adapter).tensors, job.expected)


def test_lazy_negation_and_conjugation_count_in_memory_and_are_refused_in_a_file(job, tmp_path):
    waves = torch.complex(plain.noise(4), plain.noise(4, seed=1))
    views = {n: torch._neg_view(-t) for n, t in job.tensors.items() if n.endswith("weight")}
    result = lorafold.merge(job.tensors | views | {"waves": waves.conj()}, job.adapter).tensors
    plain.assert_same(result, job.expected | {"waves": torch.complex(waves.real, -waves.imag)})
    for bit, tensors in {"neg": views, "conj": {"waves": waves.conj()}}.items():
        torch.save(job.tensors | tensors, tmp_path / "base.pth")
        with pytest.raises(UnsupportedError, match=rf"\({bit}\)"):
            lorafold.merge(tmp_path / "base.pth", job.adapter)
