"""Lays out a torch archive: a pickle that names storages, in an uncompressed ZIP64 file."""

from __future__ import annotations

import io
import pickle
import struct
import zlib
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lorafold.deferred import torch
from lorafold.storage.archives.envelopes import wrap
from lorafold.storage.shards import Contents, FilePlan, StorageView
from lorafold.storage.tensors import TensorSpec, dense_strides

_ALIGNMENT = 64  # of each storage, as torch.save has it, so that mapped tensors are aligned
_ZIP64 = 45  # the ZIP version
_SEE_EXTRA = 0xFFFFFFFF  # in place of a size or offset that the ZIP64 field gives
_EARLIEST_DATE = 0x21  # 1 January 1980, so that equal contents give equal files


@dataclass(frozen=True)
class _PickledStorage:
    """A storage without values, which is pickled as a reference to the file `data/<key>`."""

    key: str
    spec: TensorSpec


@dataclass(frozen=True)
class _PickledTensor:
    """A tensor without values, which is pickled as the call that rebuilds it from a storage."""

    storage: _PickledStorage
    spec: TensorSpec
    view: StorageView


class _Pickler(pickle.Pickler):
    """A pickler that writes `_PickledTensor` and `_PickledStorage` as torch writes real ones."""

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, _PickledStorage):
            return None
        if kind := value.spec.dtype.storage_class:
            return ("storage", getattr(torch, kind), value.key, "cpu", value.spec.count)
        return ("storage", torch.UntypedStorage, value.key, "cpu", value.spec.size_bytes)

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, _PickledTensor):
            return NotImplemented
        shape, dtype = value.spec.shape, value.spec.dtype
        strides = value.view.strides or dense_strides(shape)
        hooks: dict[str, object] = OrderedDict()
        arguments = (value.storage, value.view.offset, shape, strides, False, hooks)
        if dtype.storage_class:
            return torch._utils._rebuild_tensor_v2, arguments
        return torch._utils._rebuild_tensor_v3, (*arguments, dtype.native)


@dataclass(frozen=True)
class _ZipMember:
    """One uncompressed file in a ZIP64 archive, with the offset of its local header."""

    name: bytes
    size_bytes: int
    header_offset: int

    def _common_fields(self, crc: int, extra: bytes) -> bytes:
        sizes = (_SEE_EXTRA, _SEE_EXTRA, len(self.name), len(extra))
        return struct.pack("<5H3L2H", _ZIP64, 0, 0, 0, _EARLIEST_DATE, crc, *sizes)

    def local_header(self, crc: int) -> bytes:
        """Returns the header before the member's data, padded so that the data is aligned."""
        extra = struct.pack("<2H2Q", 1, 16, self.size_bytes, self.size_bytes)
        padding = -(self.header_offset + 30 + len(self.name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        return b"PK\x03\x04" + self._common_fields(crc, extra) + self.name + extra

    def directory_entry(self, crc: int) -> bytes:
        extra = struct.pack("<2H3Q", 1, 24, self.size_bytes, self.size_bytes, self.header_offset)
        fields = self._common_fields(crc, extra) + struct.pack("<3H2L", 0, 0, 0, 0, _SEE_EXTRA)
        return b"PK\x01\x02" + struct.pack("<H", _ZIP64) + fields + self.name + extra

    @property
    def data_offset(self) -> int:
        return self.header_offset + len(self.local_header(0))


def plan(contents: Contents) -> FilePlan:
    """Returns the layout of a torch archive with these contents."""
    owners = {name: spec for name, spec in contents.tensors.items() if name not in contents.views}
    owners.update(contents.storages)
    storages = {
        name: _PickledStorage(str(i), spec) for i, (name, spec) in enumerate(owners.items())
    }
    views = {name: contents.views.get(name, StorageView(name)) for name in contents.tensors}
    tensors = {
        n: _PickledTensor(storages[v.storage], contents.tensors[n], v) for n, v in views.items()
    }
    pickled = io.BytesIO()
    _Pickler(pickled, protocol=2).dump(wrap(tensors, contents.envelope))

    texts = {"data.pkl": pickled.getvalue(), "byteorder": b"little", "version": b"3\n"}
    paths = {name: f"data/{storage.key}" for name, storage in storages.items()}
    sizes = {path: len(text) for path, text in texts.items()}
    sizes |= {path: owners[name].size_bytes for name, path in paths.items()}
    members, end = {}, 0
    for path, size_bytes in sizes.items():
        members[path] = _ZipMember(f"archive/{path}".encode(), size_bytes, end)
        end = members[path].data_offset + size_bytes

    def frame(checksums: Mapping[str, int]) -> list[tuple[int, bytes]]:
        crcs = {path: zlib.crc32(text) for path, text in texts.items()}
        crcs |= {path: checksums.get(name, 0) for name, path in paths.items()}
        entries = [member.directory_entry(crcs[path]) for path, member in members.items()]
        return [
            *(
                (member.header_offset, member.local_header(crcs[path]) + texts.get(path, b""))
                for path, member in members.items()
            ),
            (end, _directory(entries, end)),
        ]

    offsets = {name: members[path].data_offset for name, path in paths.items()}
    return FilePlan(end + len(frame({})[-1][1]), offsets, frame, checksummed=True)


def _directory(entries: list[bytes], offset: int) -> bytes:
    """Returns the central directory that starts at `offset`, with the records that end the file."""
    listing, count = b"".join(entries), len(entries)
    extent = (count, count, len(listing), offset)
    return (
        listing
        + struct.pack("<4sQ2H2L4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, *extent)
        + struct.pack("<4sLQL", b"PK\x06\x07", 0, offset + len(listing), 1)
        + struct.pack("<4s4H2LH", b"PK\x05\x06", 0, 0, 0xFFFF, 0xFFFF, _SEE_EXTRA, _SEE_EXTRA, 0)
    )
