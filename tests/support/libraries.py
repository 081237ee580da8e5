"""Folders of many small adapters."""

import torch
from safetensors.torch import save_file

from tests.support import single_files

SHAPES = single_files.SHAPES[:2]


def save_kohya(path, seed=0, rank=8, alpha=3.0, metadata=None):
    """Returns the tensors that it saved."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = single_files.adapter(shapes=SHAPES, rank=rank, alpha=alpha, seed=seed)
    if path.suffix == ".safetensors":
        save_file(tensors, path, metadata)
    else:
        torch.save(tensors, path)
    return tensors


def statuses(report):
    return {item.name: item.status for item in report.items}


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def versions(folder):
    """What changes for a file if it is written again, even with the same bytes."""
    found = {name: (folder / name).stat() for name in files(folder)}
    return {name: (status.st_ino, status.st_ctime_ns) for name, status in found.items()}
