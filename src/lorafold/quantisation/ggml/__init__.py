"""The codec for GGUF's block types.

`weights` finds a file's weights, and each kind of type has a module that unpacks and packs its
blocks. A type that has no such module goes through the gguf package.
"""

from lorafold.quantisation.ggml.weights import GgmlWeight, find, logical

__all__ = ["GgmlWeight", "find", "logical"]
