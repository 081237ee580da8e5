"""Tells why a request to the Hub failed, and tries again where the failure may pass."""

from __future__ import annotations

import re
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

from lorafold.deferred import huggingface_hub
from lorafold.storage.files import NO_ROOM

_Result = TypeVar("_Result")

WAITS_SECONDS = (0.1, 0.4, 1.0, 2.0, 4.0, 8.0, 15.0)  # after each failure in a row
_LONGEST_WAIT_SECONDS = 310  # that a server may ask for; the Hub counts requests over 5 minutes
# A worker thread's signal that its run has ended, so that it need not finish its request.
STOP: ContextVar[Event | None] = ContextVar("stop", default=None)


class BadAnswerError(Exception):
    """A server's answer was not the one asked for, though another try may bring that."""


def retried(attempt: Callable[[], _Result], on_retry: Callable[[], None] = lambda: None) -> _Result:
    """Returns what `attempt` returns, and calls it again after each failure that may pass.

    The Hub client's own backoff is not used, since it covers no failure within a response's body,
    and closes the session that other threads are reading from.
    """
    for wait_seconds in WAITS_SECONDS:
        try:
            return attempt()
        except Exception as error:
            if not may_pass(error):
                raise
            wait_seconds = max(wait_seconds, _asked_wait_seconds(error))
        (stop.wait if (stop := STOP.get()) else time.sleep)(wait_seconds)
        require_running()
        on_retry()
    return attempt()


def require_running() -> None:
    """Ends the work of a thread whose run was interrupted, or has failed elsewhere."""
    if (stop := STOP.get()) and stop.is_set():
        raise CancelledError


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status with which a request failed, or None if it had no answer."""
    return getattr(getattr(error, "response", None), "status_code", None)


def may_pass(error: BaseException) -> bool:
    """Says whether a failure is the network's or a busy server's, and not a refusal."""
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    # The client's HTTP library differs between its releases, so the class is known by its name.
    is_network = any(kind.__name__ == "RequestError" for kind in type(error).__mro__)
    return is_network or isinstance(error, BadAnswerError)


def _asked_wait_seconds(error: BaseException) -> float:
    """Returns how long a server asks to be left alone, in `Retry-After` or `RateLimit`."""
    headers = getattr(getattr(error, "response", None), "headers", {})
    asked = re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", "")) or re.search(
        r"\br=0; *t=(\d{1,9})", headers.get("RateLimit", "")
    )
    return min(int(asked[1]), _LONGEST_WAIT_SECONDS) if asked else 0


def cause_of(error: BaseException) -> str:
    """Returns why a request to the Hub failed, with the remedy if one is known."""
    status = status_of(error)
    if isinstance(error, huggingface_hub.errors.GatedRepoError):
        return (
            "it is gated; accept its terms on its page on the Hub, then run `hf auth login` or set "
            "HF_TOKEN"
        )
    if isinstance(error, huggingface_hub.errors.RevisionNotFoundError):
        return "it has no such revision; check the branch, tag or commit after the @"
    if isinstance(error, huggingface_hub.errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set; unset it to allow downloads"
    if status in (401, 403, 404):
        return (
            "it is missing or private; check the name, and for a private repository run `hf auth "
            "login` or set HF_TOKEN"
        )
    if getattr(error, "errno", None) in NO_ROOM:
        return "the disk of the download cache is full; make room, or set HF_HOME to another disk"
    if status:
        return f"it answers with HTTP status {status}"
    return str(error).strip().partition("\n")[0] or type(error).__name__
