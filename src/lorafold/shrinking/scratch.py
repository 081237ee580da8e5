"""Keeps computed tensors on the disk, so that memory need hold only one block's."""

from __future__ import annotations

from pathlib import Path

from lorafold.deferred import torch
from lorafold.storage.dtypes import FLOAT32
from lorafold.storage.files import LocalFile
from lorafold.storage.tensors import FileTensor, LazyTensor, bytes_of


class ScratchTensors(dict[str, LazyTensor]):
    """Tensors in float32, each in a file of a temporary folder, by name."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        folder.mkdir()

    def save(self, key: str, values: torch.Tensor) -> None:
        """Writes a tensor, in place of any earlier one of that name."""
        path = self._folder / f"{key}.bin"
        path.write_bytes(bytes_of(values.detach().to("cpu", torch.float32).contiguous().view(-1)))
        file = LocalFile(path, is_watched=False)
        self[key] = FileTensor(
            FLOAT32, tuple(values.shape), key, str(path), file=file, offset_bytes=0
        )
