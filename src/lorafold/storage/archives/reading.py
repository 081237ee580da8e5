"""Finds the tensors of a torch archive, zipped or in the old flat format, and reads no values."""

from __future__ import annotations

import struct
import zipfile
from io import BufferedReader
from typing import IO

from lorafold import limits
from lorafold.errors import InputError, LorafoldError, UnsupportedError
from lorafold.storage.archives.envelopes import unwrap
from lorafold.storage.archives.unpickling import TensorRecord, Unpickler
from lorafold.storage.dtypes import DTYPES
from lorafold.storage.files import File
from lorafold.storage.shards import Shard
from lorafold.storage.tensors import FileTensor, dense_strides

_ZIP = b"PK\x03\x04"
_FLAT_MAGIC = 0x1950A86A20F9469CFC6C
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of the name and of the extra field
# The pickled object, the bytes of each storage, and the CRC-32 that some of those should have.
_ArchiveContents = tuple[object, dict[str, range], dict[range, int]]


def recognises(head: bytes) -> bool:
    """Returns whether a file with these first bytes is a ZIP file or a pickle, as torch writes."""
    return head.startswith((_ZIP, b"\x80"))


def read(file: File, name: str) -> Shard:
    """Reads where each tensor of a torch archive lies, and the plain values around them."""
    try:
        with file.open() as stream:
            zipped = stream.read(len(_ZIP)) == _ZIP
            stream.seek(0)
            root, storages, checksums = (_read_zipped if zipped else _read_flat)(stream, file)
        records, envelope, left_out = unwrap(root, file.label)
        limits.require_within(limits.TENSORS, len(records), file.label, "tensors")
        tensors = {key: _tensor(file, key, record, storages) for key, record in records.items()}
    except LorafoldError:
        raise
    except Exception as error:  # a damaged pickle can raise any type at all
        raise InputError(
            f"{file.label} is truncated or damaged, or was not written by torch.save "
            f"({error or type(error).__name__}); download or save it again"
        ) from error
    return Shard(
        name, dict(tensors), file=file, envelope=envelope, left_out=left_out, checksums=checksums
    )


def _read_zipped(stream: BufferedReader, file: File) -> _ArchiveContents:
    """Reads the ZIP format, which holds `data.pkl` and one uncompressed file for each storage."""
    archive = zipfile.ZipFile(stream)
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "byteorder" in members and _open_member(archive, members["byteorder"]).read(8) != b"little":
        raise UnsupportedError(f"{file.label} is big-endian; load it with torch and save it again")
    with _open_member(archive, members["data.pkl"]) as pickled:
        unpickler = Unpickler(pickled, file)
        root = unpickler.load()
    storages, checksums = {}, {}
    for key in unpickler.storages:
        info = members[f"data/{key}"]
        if info.compress_type != zipfile.ZIP_STORED:
            raise UnsupportedError(
                f"{file.label} was compressed after saving; load it with torch and save it again"
            )
        stream.seek(info.header_offset)
        lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        storages[key] = range(start, start + info.file_size)
        if info.CRC:  # torch can be told to compute none
            checksums[storages[key]] = info.CRC
    return root, storages, checksums


def _open_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    """Opens a file of the archive, which zipfile checks against its CRC-32 if it has one."""
    if not info.CRC:
        del info.CRC
    return archive.open(info)


def _read_flat(stream: BufferedReader, file: File) -> _ArchiveContents:
    """Reads the format from before torch 1.6, which has no checksums.

    It consists of five pickles (magic, version, platform, contents, storage keys), and then the
    storages.
    """
    magic, _, _ = (Unpickler(stream, file).load() for _ in range(3))
    if magic != _FLAT_MAGIC:
        raise ValueError("wrong magic number")
    unpickler = Unpickler(stream, file)
    root = unpickler.load()
    keys = Unpickler(stream, file).load()
    storages, end = {}, stream.tell()
    for key in keys:
        storage = unpickler.storages[key]
        start = end + 8  # past its element count
        end = start + storage.count_elements * storage.dtype.size_bytes
        storages[key] = range(start, end)
    return root, storages, {}


def _tensor(file: File, name: str, record: TensorRecord, storages: dict[str, range]) -> FileTensor:
    """Returns the tensor that a record describes, after checking that it lies in its storage."""
    if record.lazy_bits:
        raise UnsupportedError(
            f"{file.label}: {name} is a view that torch changes as it loads it "
            f"({', '.join(record.lazy_bits)}); save it again after .resolve_neg().resolve_conj()"
        )
    storage, dtype = storages[record.storage.key], DTYPES[record.dtype.name]
    shape, strides = record.shape, record.strides
    if not all(type(n) is int and 0 <= n < 2**48 for n in (record.offset, *shape, *strides)):
        raise ValueError(f"the shape of {name} is malformed")
    limits.require_tensor(name, shape, len(storage) // dtype.size_bytes, file.label)
    axes = list(zip(shape, strides, dense_strides(shape), strict=True))
    extent = 1 + sum((length - 1) * stride for length, stride, _ in axes) if all(shape) else 0
    start = storage.start + record.offset * dtype.size_bytes
    if start + extent * dtype.size_bytes > min(storage.stop, file.size_bytes):
        raise ValueError(f"{name} reaches past its data")
    dense = not extent or all(length == 1 or stride == usual for length, stride, usual in axes)
    return FileTensor(
        dtype,
        shape,
        name,
        file.label,
        file=file,
        offset_bytes=start,
        strides=None if dense else strides,
        storage=storage,
    )
