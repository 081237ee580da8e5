"""States the facts about 8-bit floats that their quick and their compiled steps share."""

from typing import NamedTuple

SURE_SHARE = 1 - 2**-20  # of a block's reach, below which no quotient can round up to overflow


class Fp8Bits(NamedTuple):
    """The way in which the codes of an 8-bit float lie in a float16, which processors cast in bulk.

    A code of e5m2 is the upper byte of a float16. A code of e4m3 is a float16 without the top bit
    of its exponent, and stands for 256 times as much. Both hold for subnormal numbers too.
    """

    shift: int  # the number of low bits of the float16 that a code lacks
    gain: float
    top_code: int  # the code of the largest finite number


FP8_BITS = {"float8_e4m3fn": Fp8Bits(7, 256.0, 0x7E), "float8_e5m2": Fp8Bits(8, 1.0, 0x7B)}
