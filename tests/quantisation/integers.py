"""One layer in each integer format, packed with Python's integers and decoded in float64."""

from dataclasses import dataclass

import torch

LAYER = "layers.0.proj"


def words(codes, bits):
    """Each row as a stream of bits in int32, with its first code lowest."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = (sum(code << bits * n for n, code in enumerate(row)) for row in codes.tolist())
    data = b"".join(row.to_bytes(size, "little") for row in rows)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(codes), -1).clone()


def codes_in(packed, bits, count):
    rows = (row.contiguous().view(torch.int32).numpy().tobytes() for row in packed)
    numbers = [int.from_bytes(row, "little") for row in rows]
    return torch.tensor([[row >> bits * n & 2**bits - 1 for n in range(count)] for row in numbers])


def drawn(low, high, *shape, seed=0):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def drawn_scales(*shape):
    return (drawn(50, 100, *shape, seed=1) / 1000).half()


def drawn_groups(width, size, is_shuffled):
    order = torch.randperm(width, generator=torch.Generator().manual_seed(2))
    return ((order if is_shuffled else torch.arange(width)) // size).int()


@dataclass(frozen=True)
class CompressedTensors:
    bits: int = 4
    strategy: str = "group"
    is_symmetric: bool = True
    is_packed: bool = True
    has_act_order: bool = False
    shape: tuple = (44, 80)

    @property
    def group(self):
        weights = {"num_bits": self.bits, "symmetric": self.is_symmetric, "type": "int"}
        sizes = {"group": {"group_size": 16}, "block": {"block_structure": [8, 32]}}
        return weights | {"strategy": self.strategy} | sizes.get(self.strategy, {})

    @property
    def config(self):
        groups = {"group_0": {"targets": ["Linear"], "weights": self.group}}
        return {
            "quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}
        }

    @property
    def _block(self):
        blocks = {"group": (1, 16), "channel": (1, self.shape[1]), "block": (8, 32)}
        return blocks.get(self.strategy, self.shape)

    @property
    def _packs_zeros(self):
        return self.is_packed and self._block[0] == 1

    def tensors(self, layer=LAYER):
        half = 2 ** (self.bits - 1)
        blocks = [-(-n // size) for n, size in zip(self.shape, self._block, strict=True)]
        blocks = [1] if self.strategy == "tensor" else blocks
        codes, zeros = drawn(-half, half, *self.shape), drawn(-half, half, *blocks, seed=3)
        parts = {"weight_scale": drawn_scales(*blocks), "input_scale": torch.ones(1)}
        if self.is_packed:
            parts["weight_packed"] = words(codes + half, self.bits)
            parts["weight_shape"] = torch.tensor(self.shape)
        else:
            parts["weight"] = codes.char()
        if not self.is_symmetric:
            zeros = words(zeros.T + half, self.bits).T if self._packs_zeros else zeros.char()
            parts["weight_zero_point"] = zeros
        if self.has_act_order:
            parts["weight_g_idx"] = drawn_groups(self.shape[1], 16, True)
        return {f"{layer}.{role}": part.contiguous() for role, part in parts.items()}

    def decode(self, tensors, layer=LAYER):
        """The values, and the step at each."""
        (height, width), half = self.shape, 2 ** (self.bits - 1)
        scales = torch.atleast_2d(tensors[f"{layer}.weight_scale"]).double()
        zeros = tensors.get(f"{layer}.weight_zero_point", scales * 0)
        if not self.is_symmetric and self._packs_zeros:
            zeros = codes_in(zeros.T, self.bits, height).T - half
        codes = tensors.get(f"{layer}.weight")
        if self.is_packed:
            codes = codes_in(tensors[f"{layer}.weight_packed"], self.bits, width) - half
        groups = tensors.get(f"{layer}.weight_g_idx", torch.arange(width) // self._block[1])
        at = (torch.arange(height) // self._block[0])[:, None], groups.long()
        return (codes.double() - zeros.view_as(scales)[at]) * scales[at], scales[at].abs()


FORMATS = [
    *(CompressedTensors(bits, is_symmetric=bits % 2 == 1) for bits in range(2, 9)),
    CompressedTensors(),
    CompressedTensors(has_act_order=True, is_symmetric=False),
    CompressedTensors(4, "channel", shape=(44, 75)),
    CompressedTensors(4, "tensor", is_symmetric=False),
    CompressedTensors(8, "channel", is_packed=False),
    CompressedTensors(8, "block", is_packed=False),
    CompressedTensors(4, is_packed=False, is_symmetric=False),
]
