"""An unpickler that imports nothing: each name in the file gets a stand-in of ours.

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
_VALUES_PER_CLASS = 200  # in memory
_ARRAY_BYTES = 2**17  # a training log's NumPy arrays lie in the pickle, and may fill the file


class Storage(NamedTuple):
    key: str
    dtype: DType
    count_elements: int


@dataclass(frozen=True)
class TensorRecord:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    lazy_bits: tuple[str, ...]  # `neg` and `conj`, which torch applies to the stored values


class Foreign:
    """Takes the place of any object, and accepts whatever a pickle does to one."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object) -> Foreign:
        return self

    def _ignore(self, *args: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


def _tensor(place: Any, dtype: DType | None, bits: Any = None) -> TensorRecord:
    storage, offset, shape, strides = place
    lazy_bits = tuple(str(name) for name, is_set in (bits or {}).items() if is_set)
    dtype = dtype or storage.dtype
    return TensorRecord(storage, offset, tuple(shape), tuple(strides), dtype, lazy_bits)


def _stand_ins() -> dict[str, Any]:
    """Made anew for each file, since a pickle can set attributes on what it is given."""
    return {
        "collections.OrderedDict": OrderedDict,
        "collections.defaultdict": lambda *_: {},
        "builtins.set": set,
        "_codecs.encode": lambda text, _: text.encode("latin1"),
        "torch.Size": tuple,
        "torch._utils._rebuild_tensor": lambda *a: _tensor(a[:4], None),
        "torch._utils._rebuild_tensor_v2": lambda *a: _tensor(a[:4], None, *a[6:7]),
        "torch._utils._rebuild_tensor_v3": lambda *a: _tensor(a[:4], a[6], *a[7:8]),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
    }


_TYPES = {
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{dtype.storage_class}": dtype for dtype in DTYPES.values() if dtype.storage_class},
}


class _Header:
    """A stream that ends a pickle at the limit, whatever length it claims for a value."""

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
    step = pickle._Unpickler.dispatch[opcode[0]]

    def run(unpickler: Any) -> None:
        step(unpickler)
        value = unpickler.stack[-1]
        if isinstance(value, dict | list | set):  # which may hold itself, but is never hashed
            unpickler.budget.spend(len(value))
        unpickler.budget.spend_on(value, lambda v: None if isinstance(v, dict | list | set) else v)

    return run


# Those that repeat a value, or make one that hashing would walk.
_METERED = "GET BINGET LONG_BINGET DUP REDUCE NEWOBJ TUPLE TUPLE1 TUPLE2 TUPLE3 FROZENSET"


class Unpickler(pickle._Unpickler):
    """The one in Python, since a few bytes can make that in C fill the memory or the stack."""

    dispatch: ClassVar = {
        **pickle._Unpickler.dispatch,
        **{getattr(pickle, name)[0]: _metered(getattr(pickle, name)) for name in _METERED.split()},
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]],
    }

    def __init__(self, stream: IO[bytes], file: File) -> None:
        super().__init__(header := _Header(stream, file), encoding="utf-8")
        self.label, self.budget = file.label, header.budget
        self.storages: dict[str, Storage] = {}
        self._stand_ins = _stand_ins()

    def find_class(self, module: str, name: str) -> Any:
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
        if path not in self._stand_ins:
            self.budget.spend(_VALUES_PER_CLASS)
            self._stand_ins[path] = type(path, (Foreign,), {})
        return self._stand_ins[path]

    def persistent_load(self, identifier: Any) -> object:
        match identifier:
            case ("storage", DType(name), str(key), _, int(count), *rest) if not any(rest):
                return self.storages.setdefault(key, Storage(key, DTYPES[name], count))
        return Foreign()
