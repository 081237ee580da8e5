"""Element types, under the names that each container gives them."""

from __future__ import annotations

from dataclasses import dataclass

from lorafold.deferred import torch


@dataclass(frozen=True)
class DType:
    name: str  # as torch spells it
    code: str  # as safetensors spells it
    size_bytes: int
    storage_class: str = ""  # as torch archives spell it; newer types have no class
    struct_format: str = ""

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    @property
    def holds_weights(self) -> bool:
        """Whether values are weights as they stand, rather than counts or quantisation codes."""
        return self.is_float and self.size_bytes > 1

    @property
    def native(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.name)
        return dtype


@dataclass(frozen=True, kw_only=True)
class GgmlType(DType):
    """One of GGUF's quantised types. A tensor of it is counted in bytes."""

    number: int
    elements: int  # in a block
    block_bytes: int

    @property
    def native(self) -> torch.dtype:
        return torch.uint8


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", "F64", 8, "DoubleStorage", "d"),
        DType("float32", "F32", 4, "FloatStorage", "f"),
        DType("float16", "F16", 2, "HalfStorage", "e"),
        DType("bfloat16", "BF16", 2, "BFloat16Storage"),
        DType("float8_e4m3fn", "F8_E4M3", 1),
        DType("float8_e5m2", "F8_E5M2", 1),
        DType("float8_e4m3fnuz", "F8_E4M3FNUZ", 1),
        DType("float8_e5m2fnuz", "F8_E5M2FNUZ", 1),
        DType("float8_e8m0fnu", "F8_E8M0", 1),
        DType("complex64", "C64", 8, "ComplexFloatStorage"),
        DType("int64", "I64", 8, "LongStorage", "q"),
        DType("int32", "I32", 4, "IntStorage", "i"),
        DType("int16", "I16", 2, "ShortStorage", "h"),
        DType("int8", "I8", 1, "CharStorage", "b"),
        DType("uint64", "U64", 8, "", "Q"),
        DType("uint32", "U32", 4, "", "I"),
        DType("uint16", "U16", 2, "", "H"),
        DType("uint8", "U8", 1, "ByteStorage", "B"),
        DType("bool", "BOOL", 1, "BoolStorage", "?"),
    )
}
FLOAT32 = DTYPES["float32"]
