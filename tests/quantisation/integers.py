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


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    layout: str = "gptq"
    is_symmetric: bool = False
    has_act_order: bool = False
    group_size: int = 32
    shape: tuple = (96, 96)

    @property
    def config(self):
        own = {"bits": self.bits, "group_size": self.group_size, "sym": self.is_symmetric}
        own |= {"quant_method": "gptq", "checkpoint_format": self.layout}
        return {"quantization_config": own}

    def tensors(self, layer=LAYER):
        (height, width), top, less = self.shape, 2**self.bits, int(self.layout == "gptq")
        size = self.group_size if self.group_size > 0 else width
        zeros = drawn(less, top, -(-width // size), height, seed=3)
        zeros = zeros * 0 + top // 2 if self.is_symmetric else zeros
        parts = {
            "qweight": words(drawn(0, top, height, width), self.bits).T,
            "scales": drawn_scales(*zeros.shape),
            "qzeros": words(zeros - less, self.bits),
            "g_idx": drawn_groups(width, size, self.has_act_order),
        }
        return {f"{layer}.{role}": part.contiguous() for role, part in parts.items()}

    def decode(self, tensors, layer=LAYER):
        """As vLLM's kernels do: one does not wrap a zero point, and one does not read it."""
        (height, width), groups = self.shape, tensors[f"{layer}.g_idx"].long()
        zeros = codes_in(tensors[f"{layer}.qzeros"], self.bits, height) + (self.layout == "gptq")
        assert not self.is_symmetric or (zeros == 2 ** (self.bits - 1)).all()
        assert zeros.max() < 2**self.bits
        codes = codes_in(tensors[f"{layer}.qweight"].T, self.bits, width)
        scales = tensors[f"{layer}.scales"].double()[groups].T
        return (codes - zeros[groups].T) * scales, scales


@dataclass(frozen=True)
class Awq:
    layout: str = "gemm"
    shape: tuple = (48, 96)

    @property
    def config(self):
        own = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": self.layout}
        return {"quantization_config": own}

    @property
    def _order(self):
        return torch.arange(self.shape[0]).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()

    def tensors(self, layer=LAYER):
        codes, blocks = drawn(0, 16, *self.shape), (self.shape[0], self.shape[1] // 32)
        scales, zeros = drawn_scales(*blocks), drawn(0, 16, *blocks, seed=3)
        if self.layout == "gemm":
            codes, scales, zeros = codes[self._order].T, scales.T, zeros[self._order].T
        else:
            scales, zeros = (
                torch.nn.functional.pad(t, (0, 32 - blocks[1])) for t in (scales, zeros)
            )
        parts = {"qweight": words(codes, 4), "scales": scales, "qzeros": words(zeros, 4)}
        return {f"{layer}.{role}": part.contiguous() for role, part in parts.items()}

    def decode(self, tensors, layer=LAYER):
        packed = (tensors[f"{layer}.{role}"] for role in ("qweight", "qzeros"))
        codes, zeros = (codes_in(part, 4, 8 * part.shape[1]) for part in packed)
        scales, groups = tensors[f"{layer}.scales"].double(), torch.arange(self.shape[1]) // 32
        if self.layout == "gemm":
            places = self._order.argsort()
            codes, scales, zeros = codes.T[places], scales.T, zeros.T[places]
        return (codes - zeros[:, groups]) * scales[:, groups], scales[:, groups]


@dataclass(frozen=True)
class Mlx:
    bits: int = 4
    shape: tuple = (44, 96)

    @property
    def config(self):
        own = {"group_size": 32, "bits": self.bits}
        return {"quantization": own, "quantization_config": own}

    def tensors(self, layer=LAYER):
        scales = drawn_scales(self.shape[0], self.shape[1] // 32)
        scales *= 2 * drawn(0, 2, *scales.shape) - 1  # MLX gives about half of them a minus
        codes = words(drawn(0, 2**self.bits, *self.shape), self.bits).view(torch.uint32)
        parts = {"weight": codes, "scales": scales, "biases": scales * -(0.45 * 2**self.bits)}
        return {f"{layer}.{role}": part for role, part in parts.items()}

    def decode(self, tensors, layer=LAYER):
        numbers = (tensors[f"{layer}.{role}"].double() for role in ("scales", "biases"))
        scales, biases = (part.repeat_interleave(32, 1) for part in numbers)
        codes = codes_in(tensors[f"{layer}.weight"], self.bits, self.shape[1])
        return codes * scales + biases, scales.abs()


FORMATS = [
    *(Gptq(bits, has_act_order=bits < 4) for bits in (2, 3, 4, 8)),
    Gptq(layout="gptq_v2", has_act_order=True, shape=(44, 80)),
    Gptq(is_symmetric=True, has_act_order=True),
    Gptq(8, "gptq_v2", is_symmetric=True, group_size=-1),
    Awq(),
    Awq("gemv"),
    *(Mlx(bits) for bits in (2, 3, 4, 5, 6, 8)),
    *(CompressedTensors(bits, is_symmetric=bits % 2 == 1) for bits in range(2, 9)),
    CompressedTensors(),
    CompressedTensors(has_act_order=True, is_symmetric=False),
    CompressedTensors(4, "channel", shape=(44, 75)),
    CompressedTensors(4, "tensor", is_symmetric=False),
    CompressedTensors(8, "channel", is_packed=False),
    CompressedTensors(8, "block", is_packed=False),
    CompressedTensors(4, is_packed=False, is_symmetric=False),
]
