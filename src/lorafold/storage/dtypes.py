"""The element types of tensors, with the name that each file format gives them."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from lorafold.deferred import torch
from lorafold.errors import UnsupportedError


@dataclass(frozen=True)
class DType:
    """The element type of a tensor, in a form that can be used without importing torch."""

    name: str  # as torch spells it
    code: str  # as safetensors spells it
    _: KW_ONLY
    size_bytes: int
    storage_class: str = ""  # as torch archives spell it; newer types have no class
    struct_format: str = ""  # as the `struct` module spells it, if it has the type

    @property
    def is_float(self) -> bool:
        """Whether it is a floating-point type of any width, fp8 included."""
        return "float" in self.name

    @property
    def holds_weights(self) -> bool:
        """Whether its values are plain weights, rather than counts or quantisation codes."""
        return self.is_float and self.size_bytes > 1

    @property
    def native(self) -> torch.dtype:
        """The torch type in which its values are read."""
        dtype: torch.dtype | None = getattr(torch, self.name, None)
        if dtype is None:  # torch 2.6 lacks the type of MXFP4's and MXFP8's scales
            raise UnsupportedError(
                f"the model holds values of the type {self.name}, which torch {torch.__version__} "
                "cannot read; install torch 2.7 or later"
            )
        return dtype


@dataclass(frozen=True, kw_only=True)
class GgmlType(DType):
    """One of GGUF's quantised types, which store weights in blocks of a fixed size.

    A tensor of such a type is read as bytes, and its last axis counts bytes rather than weights.
    """

    number: int  # by which a GGUF header names the type
    elements: int  # the weights in one block
    block_bytes: int

    @property
    def native(self) -> torch.dtype:
        return torch.uint8


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", "F64", size_bytes=8, storage_class="DoubleStorage", struct_format="d"),
        DType("float32", "F32", size_bytes=4, storage_class="FloatStorage", struct_format="f"),
        DType("float16", "F16", size_bytes=2, storage_class="HalfStorage", struct_format="e"),
        DType("bfloat16", "BF16", size_bytes=2, storage_class="BFloat16Storage"),
        DType("float8_e4m3fn", "F8_E4M3", size_bytes=1),
        DType("float8_e5m2", "F8_E5M2", size_bytes=1),
        DType("float8_e4m3fnuz", "F8_E4M3FNUZ", size_bytes=1),
        DType("float8_e5m2fnuz", "F8_E5M2FNUZ", size_bytes=1),
        DType("float8_e8m0fnu", "F8_E8M0", size_bytes=1),
        DType("complex64", "C64", size_bytes=8, storage_class="ComplexFloatStorage"),
        DType("int64", "I64", size_bytes=8, storage_class="LongStorage", struct_format="q"),
        DType("int32", "I32", size_bytes=4, storage_class="IntStorage", struct_format="i"),
        DType("int16", "I16", size_bytes=2, storage_class="ShortStorage", struct_format="h"),
        DType("int8", "I8", size_bytes=1, storage_class="CharStorage", struct_format="b"),
        DType("uint64", "U64", size_bytes=8, struct_format="Q"),
        DType("uint32", "U32", size_bytes=4, struct_format="I"),
        DType("uint16", "U16", size_bytes=2, struct_format="H"),
        DType("uint8", "U8", size_bytes=1, storage_class="ByteStorage", struct_format="B"),
        DType("bool", "BOOL", size_bytes=1, storage_class="BoolStorage", struct_format="?"),
    )
}
FLOAT32 = DTYPES["float32"]
