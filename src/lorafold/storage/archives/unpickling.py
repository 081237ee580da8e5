"""An unpickler that imports nothing: each name in the file gets a stand-in of ours.

Torch's restricted loader would cost the import of torch, and stops at the first foreign object.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

from lorafold.errors import InputError
from lorafold.storage.dtypes import DTYPES, DType

# Nothing is ever run, so these lists only decide between a refusal and a note.
_COMMAND_MODULES = frozenset(
    "os posix nt sys subprocess commands pty shutil socket runpy importlib ctypes code pdb "
    "marshal pickle _pickle webbrowser urllib requests io _io".split()
)
_COMMAND_BUILTINS = frozenset({"eval", "exec", "execfile", "compile", "open", "__import__"})
_BUILTINS = ("builtins", "__builtin__")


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


class Foreign:
    """Takes the place of any object, and accepts whatever a pickle does to one."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __call__(self, *args: object) -> Foreign:
        return self

    def _ignore(self, *args: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


def _tensor(
    storage: Storage, offset: int, shape: Any, strides: Any, dtype: DType | None = None
) -> TensorRecord:
    return TensorRecord(storage, offset, tuple(shape), tuple(strides), dtype or storage.dtype)


def _stand_ins() -> dict[str, Any]:
    """Made anew for each file, since a pickle can set attributes on what it is given."""
    return {
        "collections.OrderedDict": OrderedDict,
        "collections.defaultdict": lambda *_: {},
        "builtins.set": set,
        "_codecs.encode": lambda text, _: text.encode("latin1"),
        "torch.Size": tuple,
        "torch._utils._rebuild_tensor": lambda *a: _tensor(*a[:4]),
        "torch._utils._rebuild_tensor_v2": lambda *a: _tensor(*a[:4]),
        "torch._utils._rebuild_tensor_v3": lambda *a: _tensor(a[0], a[1], a[2], a[3], a[6]),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, __: rebuild(*args),
    }


_TYPES = {
    "torch.storage.UntypedStorage": DTYPES["uint8"],
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{dtype.storage_class}": dtype for dtype in DTYPES.values() if dtype.storage_class},
}


class Unpickler(pickle.Unpickler):
    def __init__(self, stream: IO[bytes], label: str) -> None:
        super().__init__(stream, encoding="utf-8")
        self.label = label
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
        return self._stand_ins.get(path) or type(path, (Foreign,), {})

    def persistent_load(self, identifier: Any) -> object:
        match identifier:
            case ("storage", DType(name), str(key), _, int(count), *rest) if not any(rest):
                return self.storages.setdefault(key, Storage(key, DTYPES[name], count))
        return Foreign()
