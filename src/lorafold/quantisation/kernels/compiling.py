"""Compiles the kernels with the optional llvmlite, once the work has proved large enough.

They give the same bytes as the portable code, so it does not matter at which tile they take over.
"""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import suppress
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING, Any

from lorafold.deferred import torch
from lorafold.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SWITCH = "LORAFOLD_COMPILED"
# The portable code loses about as much time on this many as compiling takes. A weight counts twice,
# as it is decoded and as it is encoded.
_WORTHWHILE_ELEMENTS = 2**26
_NEEDED_FEATURES = ("avx2", "f16c")


class MachineCode:
    """The functions of some LLVM assembly, compiled for this processor."""

    def __init__(self, assembly: str) -> None:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
        features = llvm.get_host_cpu_features()
        if not all(map(features.get, _NEEDED_FEATURES)):
            raise RuntimeError("this processor lacks AVX2 or F16C")
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2, jit=True
        )
        module = llvm.parse_assembly(assembly, llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()  # the assembly is in vectors already
        passes.add_always_inliner_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        names = [own.name for own in module.functions if not own.is_declaration]
        self._engine = llvm.create_mcjit_compiler(module, machine)  # which owns the code
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(ctypes.c_int32)
        self._functions = {n: signature(self._engine.get_function_address(n)) for n in names}

    def run(self, name: str, counts: tuple[int, ...], *arrays: tuple[NDArray[Any], int]) -> bool:
        """Calls a function without Python's lock, and returns whether it succeeded.

        Each array comes with the number of bytes that the function takes it to have. Machine code
        checks nothing, so one of another size, or with gaps, raises `ValueError`.
        """
        if min(counts) < 1 or not all(a.flags.c_contiguous and a.nbytes == n for a, n in arrays):
            raise ValueError(f"the arrays for the kernel {name} do not fit its counts, {counts}")
        addresses = (ctypes.c_void_p(array.ctypes.data) for array, _ in arrays)
        return bool(self._functions[name](*map(ctypes.c_int64, counts), *addresses))


class LazyCode:
    """A file of assembly in this package, with the constants that are to be put into it."""

    def __init__(self, file: str, **constants: float) -> None:
        self._file, self._constants = file, constants
        self._lock, self._elements = threading.Lock(), 0
        self._is_tried = False
        self._code: MachineCode | None = None

    def for_tile(self, elements: int) -> MachineCode | None:
        """Returns the machine code if a tile of that size should go through it, or else None.

        One thread compiles it, and the others meanwhile go on without it.
        """
        if (switch := os.environ.get(_SWITCH)) == "0":
            return None
        if switch == "1":
            return self._required()
        self._elements += elements
        if self._elements > _WORTHWHILE_ELEMENTS and self._is_first_to_try():
            with suppress(Exception):  # llvmlite is absent, or does not suit this system
                self._code = self._compile()
        return self._code

    def _is_first_to_try(self) -> bool:
        with self._lock:
            was_tried, self._is_tried = self._is_tried, True
        return not was_tried

    def _required(self) -> MachineCode:
        with self._lock:
            try:
                self._code = self._code or self._compile()
            except Exception as error:
                raise UsageError(
                    f"{_SWITCH}=1, but the kernels cannot be compiled ({error}); "
                    "run `pip install 'lorafold[fast]'`, or unset it"
                ) from None
            return self._code

    def _compile(self) -> MachineCode:
        text = files(__package__).joinpath(self._file).read_text("utf-8")
        return MachineCode(Template(text).substitute(self._constants))


def is_plain(tile: torch.Tensor) -> bool:
    """Returns whether a tile is as the kernels take it: dense float32 on the CPU, and not empty."""
    return tile.is_cpu and tile.dtype == torch.float32 and tile.is_contiguous() and tile.numel() > 0
