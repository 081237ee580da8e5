"""An unpickler that imports nothing: each class or function in a file gets a harmless substitute.

Torch's restricted loader would cost the import of torch, and stops at the first foreign object.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar, NamedTuple

from lorafold import limits
from lorafold.errors import InputError
from lorafold.storage.dtypes import DTYPES, DType
from lorafold.storage.files import File

# Nothing is ever run, so these lists only decide between a refusal and a note.
_COMMAND_MODULES = frozenset(
    "os posix nt sys subprocess commands pty shutil socket runpy importlib ctypes code pdb "
    "marshal pickle _pickle webbrowser urllib requests io _io".split()
)
_COMMAND_BUILTINS = frozenset({"eval", "exec", "execfile", "compile", "open", "__import__"})
_BUILTINS = ("builtins", "__builtin__")
_VALUES_PER_CLASS = 200  # what a made-up class costs of the budget, for the memory that it takes
# A value of this size or more is taken for an array, and does not count as header: the NumPy arrays
# of a training log lie in the pickle, and may fill the file.
_ARRAY_BYTES = 2**17


class StorageRecord(NamedTuple):
    """A storage as a pickle refers to it. Its bytes lie elsewhere in the archive, under `key`."""

    key: str
    dtype: DType
    count_elements: int


@dataclass(frozen=True, kw_only=True)
class TensorRecord:
    """A tensor as a pickle describes it: a strided view of a storage."""

    storage: StorageRecord
    offset: int  # in elements, as the strides are
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    lazy_bits: tuple[str, ...]  # `neg` and `conj`, which torch applies to the stored values


class ForeignObject:
    """The substitute for an object of any unknown class, which ignores all that a pickle does."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object) -> ForeignObject:
        return self

    def _ignore(self, *args: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


def _tensor_record(view: Any, dtype: DType | None, bits: Any = None) -> TensorRecord:
    """Returns a tensor's record from the arguments of torch's `_rebuild_tensor` functions."""
    storage, offset, shape, strides = view
    lazy_bits = tuple(str(name) for name, is_set in (bits or {}).items() if is_set)
    dtype = dtype or storage.dtype
    return TensorRecord(
        storage=storage,
        offset=offset,
        shape=tuple(shape),
        strides=tuple(strides),
        dtype=dtype,
        lazy_bits=lazy_bits,
    )


def _substitutes() -> dict[str, Any]:
    """Returns what is called in place of each known class or function, by its full name.

    They are made anew for each file, since a pickle can set attributes on what it is given.
    """
    return {
        "collections.OrderedDict": OrderedDict,
        "collections.defaultdict": lambda *_: {},
        "builtins.set": set,
        "_codecs.encode": lambda text, _: text.encode("latin1"),
        "torch.Size": tuple,
        "torch._utils._rebuild_tensor": lambda *a: _tensor_record(a[:4], None),
        "torch._utils._rebuild_tensor_v2": lambda *a: _tensor_record(a[:4], None, *a[6:7]),
        "torch._utils._rebuild_tensor_v3": lambda *a: _tensor_record(a[:4], a[6], *a[7:8]),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
    }


_TYPES = {
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{dtype.storage_class}": dtype for dtype in DTYPES.values() if dtype.storage_class},
}


class _LimitedStream:
    """A pickle's stream, which ends at the size limit whatever length a value claims to have."""

    def __init__(self, stream: IO[bytes], file: File) -> None:
        self._stream, self._label, self.budget = stream, file.label, limits.Budget(file.label)
        self._left_bytes, self._left_array_bytes = limits.HEADER_BYTES, file.size_bytes

    def read(self, size_bytes: int) -> bytes:
        is_array = _ARRAY_BYTES <= size_bytes <= self._left_array_bytes
        self._left_array_bytes -= size_bytes * is_array
        self._left_bytes -= size_bytes * (not is_array)
        if self._left_bytes < 0:
            raise limits.exceeded(limits.HEADER_BYTES, self._label, "bytes of header")
        data = self._stream.read(size_bytes)
        self.budget.earn(len(data) // 4 if is_array else len(data))
        return data

    def readline(self) -> bytes:
        line = self._stream.readline(self._left_bytes)
        self._left_bytes -= len(line)
        return line


def _metered(opcode: bytes) -> Callable[[Any], None]:
    """Returns the handler of an opcode, extended to charge the value it makes to the budget."""
    step = pickle._Unpickler.dispatch[opcode[0]]

    def run(unpickler: Any) -> None:
        step(unpickler)
        value = unpickler.stack[-1]
        if isinstance(value, dict | list | set):  # these may hold themselves, but are never hashed
            unpickler.budget.spend(len(value))
        unpickler.budget.spend_on(value, lambda v: None if isinstance(v, dict | list | set) else v)

    return run


# The opcodes that repeat a value, or that make one which hashing would have to walk through.
_METERED_OPCODES = "GET BINGET LONG_BINGET DUP REDUCE NEWOBJ TUPLE TUPLE1 TUPLE2 TUPLE3 FROZENSET"


class Unpickler(pickle._Unpickler):
    """An unpickler that runs no code, and gives `TensorRecord`s in place of tensors.

    It builds on pickle's Python implementation, since a few bytes can make the one in C fill the
    memory or the stack. After `load`, `storages` holds every storage that the pickle named.
    """

    dispatch: ClassVar = {
        **pickle._Unpickler.dispatch,
        **{
            getattr(pickle, name)[0]: _metered(getattr(pickle, name))
            for name in _METERED_OPCODES.split()
        },
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
    }

    def __init__(self, stream: IO[bytes], file: File) -> None:
        super().__init__(limited := _LimitedStream(stream, file), encoding="utf-8")
        self.label, self.budget = file.label, limited.budget
        self.storages: dict[str, StorageRecord] = {}
        self._substitutes = _substitutes()

    def find_class(self, module: str, name: str) -> Any:
        """Returns the substitute for a class or function, and refuses one that runs commands."""
        module = "builtins" if module in _BUILTINS else module
        path = f"{module}.{name}"
        if module.partition(".")[0] in _COMMAND_MODULES or (
            module == "builtins" and name in _COMMAND_BUILTINS
        ):
            raise InputError(
                f"{self.label} tries to run code ({path}) when it is loaded. Nothing was run; "
                "do not trust this file"
            )
        if path in _TYPES:
            return replace(_TYPES[path])
        if path not in self._substitutes:
            self.budget.spend(_VALUES_PER_CLASS)
            self._substitutes[path] = type(path, (ForeignObject,), {})
        return self._substitutes[path]

    def persistent_load(self, identifier: Any) -> object:
        """Returns the record of a storage that the pickle refers to, and remembers it."""
        match identifier:
            case ("storage", DType(name), str(key), _, int(count), *rest) if not any(rest):
                return self.storages.setdefault(key, StorageRecord(key, DTYPES[name], count))
        return ForeignObject()
