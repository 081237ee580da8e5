"""Keeps the caller's torch settings out of our results, and our settings away from the caller."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

from lorafold.deferred import torch

_Value = TypeVar("_Value")
_THREAD_COUNT_LOCK = threading.Lock()


class SharedOverride(Generic[_Value]):
    """A process-wide setting that is held at one value while any of several calls runs.

    `get` returns the setting, `put` changes it, and `value` is what it is held at.
    """

    def __init__(self, get: Callable[[], _Value], put: Callable[[_Value], object], value: _Value):
        self._get, self._put, self._value = get, put, value
        self._lock, self._users, self._original = threading.Lock(), 0, value

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Holds the setting at its value for a `with` block, which may overlap with others.

        The first block to enter sets the value, and the last to leave restores the original.
        """
        with self._lock:
            if not self._users:
                self._original = self._get()
                self._put(self._value)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._put(self._original)


def _matmul_precision() -> str | tuple[str, str]:
    """Returns torch's precision for float32 products, or that of CUDA and of the CPU."""
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to answer once the backends were set separately
        backends: Any = torch.backends
        return backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision


def _set_matmul_precision(precision: str | tuple[str, str]) -> None:
    if isinstance(precision, tuple):
        backends: Any = torch.backends
        backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision = precision
    elif precision != _matmul_precision():
        torch.set_float32_matmul_precision(precision)


# Training scripts often let float32 products be computed in TF32 or bfloat16.
_FULL_PRECISION = SharedOverride[str | tuple[str, str]](
    _matmul_precision, _set_matmul_precision, "highest"
)


@contextmanager
def default_torch_settings() -> Iterator[None]:
    """Suspends the caller's default device, autocast and reduced precision for the block.

    The default type is process-wide and is left alone, so our code names the type of every tensor.
    """
    with ExitStack() as stack:
        if "torch" in sys.modules:  # or else nothing can have been set
            stack.enter_context(_FULL_PRECISION.applied())
            if torch.get_default_device().type != "cpu":
                stack.enter_context(torch.device("cpu"))
            for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def use_one_torch_thread() -> None:
    """Makes torch compute on the calling thread alone. That thread must be new, and ours.

    This makes sums independent of the number of cores. `set_num_threads` also sets the count that
    every later thread of the process starts with, so another new thread sets that back at once.
    """
    with _THREAD_COUNT_LOCK:
        threads_before = torch.get_num_threads()
        torch.set_num_threads(1)
        restorer = threading.Thread(target=torch.set_num_threads, args=(threads_before,))
        restorer.start()
        restorer.join()
