"""Finds adapters whose tensors have the same bytes, and reads as little as that takes."""

from __future__ import annotations

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain

from lorafold.errors import InputError
from lorafold.operations.each.headers import ParsedTable, digest
from lorafold.storage.checkpoints import Checkpoint
from lorafold.storage.files import File
from lorafold.storage.tensors import FileTensor

_SAMPLES, _SAMPLE_BYTES = 6, 256
_FIRST_BATCH_BYTES, _READ_BYTES = 2**18, 2**20
_Pieces = Sequence[tuple[int, int, int]]  # a tensor's number, and an offset and a length in it


@dataclass(frozen=True)
class TensorPlaces:
    """Where the bytes of an adapter's tensors lie, in the order of the tensors' names."""

    signature: bytes  # is equal for the same names, types and shapes
    numbers: array[int]  # for each tensor, the number of its file, its start and its end

    @staticmethod
    def of_table(table: ParsedTable) -> TensorPlaces:
        """Returns the places in one safetensors file, counted from the end of its header."""
        numbers = array("q", chain.from_iterable((0, *span) for span in table.spans))
        return TensorPlaces(digest(table.specs), numbers)

    def size_bytes(self, tensor: int) -> int:
        """Returns the length of the tensor that has that number."""
        return self.numbers[3 * tensor + 2] - self.numbers[3 * tensor + 1]


@dataclass(frozen=True)
class StoredValues:
    """The files of one adapter, with the places of its tensors in them."""

    files: Sequence[File]
    places: TensorPlaces
    offset_bytes: int = 0  # from which the places are counted

    @staticmethod
    def of(checkpoints: Iterable[Checkpoint]) -> StoredValues:
        """Returns those of an adapter that was read in any container."""
        files: dict[File, int] = {}
        specs, numbers = list[object](), array("q")
        for name, tensor in (item for one in checkpoints for item in sorted(one.tensors.items())):
            assert isinstance(tensor, FileTensor)
            spec, length = [name, tensor.dtype.code, tensor.shape], tensor.size_bytes
            if tensor.strides is not None and length:  # its values lie apart, within this length
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.strides, strict=True))
                spec, length = [*spec, tensor.strides], (last + 1) * tensor.dtype.size_bytes
            specs.append(spec)
            start = tensor.offset_bytes
            numbers.extend((files.setdefault(tensor.file, len(files)), start, start + length))
        return StoredValues(list(files), TensorPlaces(digest(specs), numbers))

    def identity(self) -> Hashable:
        """Returns a value that is equal for links to the same files."""
        with suppress(OSError):
            found = [file.path.stat() for file in self.files if file.path]
            if len(found) == len(self.files) and all(status.st_ino for status in found):
                return tuple((status.st_dev, status.st_ino) for status in found)
        return id(self)

    def hash_of(self, pieces: _Pieces) -> bytes:
        """Reads those pieces of its tensors, and returns one hash of them all."""
        hashed = hashlib.sha256()
        with ExitStack() as stack:
            streams = [stack.enter_context(file.open()) for file in self.files]
            for tensor, offset, length in pieces:
                file, start = self.places.numbers[3 * tensor : 3 * tensor + 2]
                streams[file].seek(self.offset_bytes + start + offset)
                hashed.update(streams[file].read(length))
        return hashed.digest()


def find_duplicates(
    adapters: Mapping[str, tuple[StoredValues, Hashable]], progress: Callable[[int, int], None]
) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the first adapter that each duplicate equals, and why some could not be read.

    `adapters` has each one's values and the settings of its scale, by name. Those with equal
    headers are told apart by a few samples, and only those that still agree are read through.
    `progress` is given how many of those with equal headers are settled, and how many there are.
    """
    firsts: dict[Hashable, str] = {}  # links need no reading
    original = {
        name: firsts.setdefault((values.identity(), scale), name)
        for name, (values, scale) in adapters.items()
    }
    values = {name: adapters[name][0] for name in firsts.values()}
    groups = _split(values, lambda name: (values[name].places.signature, adapters[name][1]))
    problems: dict[str, str] = {}
    equals: dict[str, str] = {}
    done, total = 0, sum(map(len, groups))

    def hash_of(name: str, pieces: _Pieces) -> Hashable:
        progress(done, total)
        try:
            return values[name].hash_of(pieces)
        except InputError as error:
            problems[name] = str(error)
            return name

    for group in groups:
        alike = [group]
        for pieces in _rounds(values[group[0]].places):
            hashes = {name: hash_of(name, pieces) for part in alike for name in part}
            alike = [new for part in alike for new in _split(part, hashes.__getitem__)]
            if not alike:
                break
        equals |= {name: part[0] for part in alike for name in part}
        done += len(group)
        progress(done, total)
    original = {name: equals.get(first, first) for name, first in original.items()}
    return {name: first for name, first in original.items() if first != name}, problems


def _split(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """Returns the groups of two or more names that have an equal key."""
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _rounds(places: TensorPlaces) -> Iterator[_Pieces]:
    """Yields a few samples, and then all the bytes, in batches that double in size."""
    sizes = [places.size_bytes(tensor) for tensor in range(len(places.numbers) // 3)]
    stored = sorted(range(len(sizes)), key=lambda tensor: places.numbers[3 * tensor + 1])
    large = [tensor for tensor in stored if sizes[tensor] > 8] or stored  # alphas tell nothing
    # Neighbours are a `down` and an `up`, of which one may have been frozen in training.
    spread = large[:: -(-len(large) // (_SAMPLES - 2))] + large[1:2]
    samples = [(tensor, 0) for tensor in (stored[0], *spread)]
    samples.append((stored[-1], max(0, sizes[stored[-1]] - _SAMPLE_BYTES)))
    yield [(tensor, offset, min(_SAMPLE_BYTES, sizes[tensor])) for tensor, offset in samples]

    batch, batch_bytes, limit_bytes = [], 0, _FIRST_BATCH_BYTES
    for tensor in stored:
        for offset in range(0, sizes[tensor], _READ_BYTES):
            batch.append((tensor, offset, min(_READ_BYTES, sizes[tensor] - offset)))
            batch_bytes += batch[-1][2]
            if batch_bytes >= limit_bytes:
                yield batch
                batch, batch_bytes, limit_bytes = [], 0, 2 * limit_bytes
    yield batch
