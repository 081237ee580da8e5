"""Fetches byte ranges of one file on the Hub, and checks that each answer is the one asked for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from threading import Lock
from typing import Any
from urllib.parse import urlsplit

from lorafold.deferred import huggingface_hub
from lorafold.errors import InputChangedError, InputError, LorafoldError, UnsupportedError
from lorafold.storage import hub_failures
from lorafold.storage.hub_failures import BadAnswerError, cause_of, may_pass, require_running

# Some servers ignore ranges for the small files that git itself holds, such as a tokenizer. Up to
# this size, the wanted part is cut out of the whole file.
WHOLE_FILE_BYTES = 2**26
_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-(\d{1,18})/(\d{1,18})")


@dataclass
class Traffic:
    """The running totals of what was asked of the Hub, to which any thread may add."""

    requests: int = 0
    retries: int = 0
    size_bytes: int = 0
    _lock: Lock = field(default_factory=Lock)

    def add(self, *, requests: int = 0, retries: int = 0, size_bytes: int = 0) -> None:
        """Adds to the totals."""
        with self._lock:
            self.requests += requests
            self.retries += retries
            self.size_bytes += size_bytes


@dataclass
class _Transfer:
    """A buffer that is being filled with a file's bytes from `start` on, over several tries."""

    buffer: memoryview
    start: int
    done_bytes: int = 0

    @property
    def missing(self) -> range:
        return range(self.start + self.done_bytes, self.start + len(self.buffer))

    def take(self, data: bytes, position: int) -> None:
        """Keeps what is missing of some bytes, which lie at that position in the file."""
        missing = self.missing
        part = memoryview(data)[missing.start - position : max(0, missing.stop - position)]
        self.buffer[self.done_bytes : self.done_bytes + len(part)] = part
        self.done_bytes += len(part)


class RemoteFile:
    """A file at one commit of a Hub repository, which several threads may read at once.

    Requests go through the Hub client's session, with its token, endpoint and proxies.
    """

    def __init__(self, repo: str, commit: str, name: str, traffic: Traffic) -> None:
        self.label = f"{repo}/{name}"
        self.size_bytes: int | None = None  # the first answer tells it
        self._commit, self._traffic = commit, traffic
        self._url = huggingface_hub.hf_hub_url(repo, name, revision=commit)
        # The Hub redirects to a signed address on its CDN. Going straight there saves a round trip,
        # and does not count against the Hub's limit on requests.
        self._signed_url: str | None = None
        self._reuse_works: bool | None = None  # it does not where a signature covers the range
        self._etags: dict[str, str] = {}  # by server

    def fill(self, buffer: memoryview, start: int) -> None:
        """Fills a buffer with the bytes from `start` on, or as many as the file has.

        After a broken connection it goes on from the last byte that arrived.
        """
        transfer = _Transfer(buffer, start)
        try:
            while self._missing(transfer):
                hub_failures.retried(
                    lambda: self._advance(transfer), lambda: self._traffic.add(retries=1)
                )
        except LorafoldError:
            raise
        except Exception as error:
            message = f"cannot stream {self.label} from the Hub: {cause_of(error)}"
            if may_pass(error):
                message = (
                    f"{message.rstrip('.')}, on {len(hub_failures.WAITS_SECONDS) + 1} tries in a "
                    "row; run it again later (a run with --resume keeps its work)"
                )
            raise InputError(message) from error

    def _missing(self, transfer: _Transfer) -> range:
        missing = transfer.missing
        if self.size_bytes is None:
            return missing
        return range(missing.start, min(missing.stop, self.size_bytes))

    def _advance(self, transfer: _Transfer) -> None:
        """Makes one request. If it fails after bringing some bytes, that counts as progress."""
        done_bytes, signed_url = transfer.done_bytes, self._signed_url
        try:
            self._request(transfer, signed_url)
        except Exception as error:
            if signed_url:
                self._signed_url = None
            if signed_url and hub_failures.status_of(error) and not may_pass(error):
                self._reuse_works = bool(self._reuse_works)  # it has expired: ask the Hub again
            elif transfer.done_bytes > done_bytes and may_pass(error):
                self._traffic.add(retries=1)
            else:
                raise

    def _request(self, transfer: _Transfer, signed_url: str | None) -> None:
        missing = self._missing(transfer)
        headers = huggingface_hub.utils.build_hf_headers(  # type: ignore[attr-defined]
            token=False if signed_url else None,  # the token is for the Hub alone
            headers={
                "Range": f"bytes={missing.start}-{missing.stop - 1}",
                "Accept-Encoding": "identity",
            },
        )
        self._traffic.add(requests=1)
        with huggingface_hub.get_session().stream(
            "GET",
            signed_url or self._url,
            headers=headers,
            follow_redirects=True,
            timeout=huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            if response.status_code == 416 and not missing.start and not self.size_bytes:
                self.size_bytes = 0  # only an empty file has no first byte
                return
            server = urlsplit(str(response.url)).netloc
            is_elsewhere = server != urlsplit(self._url).netloc
            self._require_success(response, is_redirected=is_elsewhere and not signed_url)
            self._require_same_version(response, server)
            if signed_url:
                self._reuse_works = True
            elif is_elsewhere and self._reuse_works is not False:
                self._signed_url = str(response.url)
            (self._read_part if response.status_code == 206 else self._read_whole)(
                response, transfer
            )

    def _require_success(self, response: Any, is_redirected: bool) -> None:
        if response.status_code in (200, 206):
            return
        # The Hub has just granted access, so a CDN that refuses has a stale signature.
        is_stale = is_redirected and response.status_code in (400, 401, 403, 410)
        if not is_stale or "X-Error-Code" in response.headers:
            huggingface_hub.utils.hf_raise_for_status(response)  # type: ignore[attr-defined]
        raise BadAnswerError(f"its server answers with HTTP status {response.status_code}")

    def _require_same_version(self, response: Any, server: str) -> None:
        """Refuses an answer from another commit, as a mirror that holds only a branch may give."""
        commits = {step.headers.get("X-Repo-Commit") for step in (*response.history, response)}
        etag = response.headers.get("ETag", "").removeprefix("W/")
        if commits - {None, self._commit} or (
            etag and self._etags.setdefault(server, etag) != etag
        ):
            raise InputChangedError(
                f"the server of {self.label} did not keep to commit {self._commit[:7]}, so the "
                "result could mix two versions; run it again, or leave out --stream"
            )

    def _read_part(self, response: Any, transfer: _Transfer) -> None:
        found = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if not found or response.headers.get("Content-Encoding", "identity") != "identity":
            raise BadAnswerError("its server does not say which bytes it sent")
        first, last, size_bytes = map(int, found.groups())
        stated = response.headers.get("Content-Length", "")
        is_too_long = stated.isdecimal() and int(stated) > last + 1 - first
        if is_too_long or not first <= transfer.missing.start <= last < size_bytes:
            raise BadAnswerError("its server sent other bytes than those asked for")
        self._note_size(size_bytes)
        position = first
        for data in self._body(response):
            transfer.take(data, position)
            position += len(data)
            if position > transfer.missing.stop:
                break  # the server sends more than was asked for
        if position <= last and self._missing(transfer):
            raise BadAnswerError("its answer ends early")

    def _read_whole(self, response: Any, transfer: _Transfer) -> None:
        """Takes the wanted bytes from an answer that ignores the range."""
        stated = response.headers.get("Content-Length", "")
        self._require_small(int(stated) if stated.isdecimal() else 0)
        done_bytes, position = transfer.done_bytes, 0
        try:
            for data in self._body(response):
                transfer.take(data, position)
                self._require_small(position := position + len(data))
            self._note_size(position)
        except Exception:  # only its length shows that this is the file, and not an error page
            transfer.done_bytes = done_bytes
            raise

    def _body(self, response: Any) -> Iterator[bytes]:
        for data in response.iter_bytes():
            require_running()
            self._traffic.add(size_bytes=len(data))
            yield data

    def _note_size(self, size_bytes: int) -> None:
        if self.size_bytes not in (None, size_bytes):
            raise BadAnswerError(f"it has {size_bytes:,} bytes now, and had {self.size_bytes:,}")
        self.size_bytes = size_bytes

    def _require_small(self, size_bytes: int) -> None:
        if size_bytes > WHOLE_FILE_BYTES:
            raise UnsupportedError(
                f"{self.label} cannot be streamed, since its server ignores requests for byte "
                "ranges; leave out --stream to download it"
            )
