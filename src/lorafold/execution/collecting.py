"""Keeps Python's garbage collector from walking through a plan again and again as it grows."""

from __future__ import annotations

import gc
from contextlib import AbstractContextManager

from lorafold.linalg.isolation import SharedOverride


def _set_collecting(is_on: bool) -> None:
    if not is_on:
        gc.disable()
        return
    if not gc.get_freeze_count():  # or else the caller has frozen objects, which must stay so
        gc.freeze()
        gc.unfreeze()  # into the oldest generation, without a look at any of them
    gc.enable()


_PAUSE = SharedOverride(gc.isenabled, _set_collecting, False)


def paused_collection() -> AbstractContextManager[None]:
    """Suspends the collection of cycles for a block that makes many objects and keeps them."""
    return _PAUSE.applied()
