"""Runs a function in steps, so that a model's own forward pass can wait before each block.

Models differ in what they hand from block to block, and only their own code knows. So that code
runs unchanged, in a thread of its own, and only one of the two threads is ever at work.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

_CURRENT = threading.local()


class _AbandonedError(BaseException):
    """Unwinds a paused function whose result is no longer wanted."""


class PausableCall:
    """A call of a function that stops wherever the function calls `pause`."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._orders: SimpleQueue[bool] = SimpleQueue()  # whether to go on
        self._answers: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def resume(self) -> Any:
        """Goes on, and returns the value that the function next pauses with, or its result."""
        self._orders.put(True)
        value, error = self._answers.get()
        if error:
            raise error
        return value

    def close(self) -> None:
        """Ends the function at its next pause, if it has not returned."""
        self._orders.put(False)
        self._thread.join()

    def _run(self, function: Callable[[], object]) -> None:
        _CURRENT.queues = self._orders, self._answers
        try:
            if self._orders.get():
                self._answers.put((function(), None))
        except BaseException as error:
            self._answers.put((None, error))


def pause(value: object) -> None:
    """Hands a value to `resume`, and waits. Outside a `PausableCall` it does nothing."""
    if queues := getattr(_CURRENT, "queues", None):
        orders, answers = queues
        answers.put((value, None))
        if not orders.get():
            raise _AbandonedError
