"""A stand-in for the Hub and its CDN on the loopback address, which fails when it is told to."""

import hashlib
import json
import re
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub

from lorafold import deferred
from lorafold.storage import hub_failures, streaming

TOKEN = "hf_standin"
SMALL_BLOCKS = (2**8, 2**10, 2**12)
_API = re.compile(r"/api/models/(\w+/\w+)(?:/revision/([^/?]+))?")
_FILE = re.compile(r"/(\w+/\w+)/resolve/([^/]+)/([^?]+)(?:\?signature=(\d+))?")
_GIT_ENDINGS = (".json", ".md", ".txt")  # the Hub serves these itself, and redirects for the rest


@dataclass
class Exchange:
    """A request, with the answer that it will get unless a fault changes that."""

    server: str  # "api", "hub" or "cdn"
    name: str = ""
    commit: str = ""
    token: str | None = None
    span: range | None = None
    whole: bytes = b""  # the file
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    sent_bytes: int | None = None  # if set, the connection closes after so many bytes of the body
    is_silent: bool = False  # the connection closes without any answer

    def refuse(self, status, **headers):
        self.status, self.body = status, b""
        self.headers = {name.replace("_", "-"): value for name, value in headers.items()}

    def send_range(self, span):
        self.status, self.body = 206, self.whole[span.start : span.stop]
        last = span.start + len(self.body) - 1
        self.headers["Content-Range"] = f"bytes {span.start}-{last}/{len(self.whole)}"
        if not self.body:
            self.refuse(416, Content_Range=f"bytes */{len(self.whole)}")

    def ignore_range(self):
        self.status, self.body = 200, self.whole
        self.headers.pop("Content-Range", None)


class StandInHub:
    """Repositories whose commits are folders. `fault` is given every exchange before it is sent."""

    def __init__(self, cache):
        self.cache, self.heads, self.commits, self.log = cache, {}, {}, []
        self.fault = lambda exchange: None
        self.signature = 1  # raising it makes all earlier redirects expire
        self.gated = False
        self.urls = {}
        self._lock = threading.Lock()

    def push(self, repo, folder):
        commit = hashlib.sha1(f"{repo} {len(self.commits)}".encode()).hexdigest()
        files = (path for path in folder.rglob("*") if path.is_file())
        self.commits[commit] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}
        self.heads[repo] = commit
        return commit

    @property
    def cached(self):
        return sorted(path.name for path in self.cache.glob("*/snapshots/*/**/*.*"))

    @property
    def ranges(self):
        """The exchanges in which the CDN sent a part of a file."""
        return [own for own in self.log if own.server == "cdn" and own.status == 206]

    def answer(self, server, path, headers):
        exchange = Exchange(server, token=headers["Authorization"])
        with self._lock:
            if found := _API.match(path):
                self._list(exchange, *found.groups())
            elif found := _FILE.match(path):
                self._serve(exchange, *found.groups(), headers["Range"])
            else:
                exchange.refuse(404)
            self.fault(exchange)
            self.log.append(exchange)
        return exchange

    def _commit(self, repo, revision):
        return self.heads.get(repo) if revision in (None, "main") else revision

    def _list(self, exchange, repo, revision):
        exchange.server, commit = "api", self._commit(repo, revision)
        if commit not in self.commits:
            return exchange.refuse(
                404, X_Error_Code="RevisionNotFound" if commit else "RepoNotFound"
            )
        files = [{"rfilename": name} for name in self.commits[commit]]
        exchange.body = json.dumps({"id": repo, "sha": commit, "siblings": files}).encode()
        return None

    def _serve(self, exchange, repo, revision, name, signature, wanted):
        commit = exchange.commit = self._commit(repo, revision)
        exchange.name = unquote(name)
        data = exchange.whole = exchange.body = self.commits[commit][exchange.name]
        etag = exchange.headers["ETag"] = (
            f'"{hashlib.sha1(f"{commit}{name}".encode()).hexdigest()}"'
        )
        if wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            exchange.span = range(first, last + 1)
            exchange.send_range(exchange.span)
        if exchange.server == "cdn":
            if int(signature) != self.signature:
                exchange.refuse(403)
            return
        if self.gated and exchange.token != f"Bearer {TOKEN}":
            exchange.refuse(401, X_Error_Code="GatedRepo")
            return
        if not name.endswith(_GIT_ENDINGS):
            url = f"{self.urls['cdn']}/{repo}/resolve/{commit}/{name}?signature={self.signature}"
            exchange.refuse(302, Location=url, X_Linked_Etag=etag, X_Linked_Size=len(data))
        exchange.headers["X-Repo-Commit"] = commit


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, answer, *arguments):
        self.answer = answer
        with suppress(ConnectionError):  # a client may hang up on an answer that it does not want
            super().__init__(*arguments)

    def do_GET(self):
        exchange = self.answer(self.path, self.headers)
        self.close_connection = exchange.is_silent or exchange.sent_bytes is not None
        if exchange.is_silent:
            return
        self.send_response(exchange.status)
        for name, value in ({"Content-Length": len(exchange.body)} | exchange.headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(exchange.body[: exchange.sent_bytes])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache):
    """Yields a stand-in whose two servers listen until the block ends."""
    hub = StandInHub(cache)
    with ExitStack() as stack:
        for name in ("hub", "cdn"):
            handler = partial(_Handler, partial(hub.answer, name))
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
            server.socket.listen(64)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            hub.urls[name] = f"http://127.0.0.1:{server.server_port}"
        yield hub


@contextmanager
def in_place_of_the_hub(tmp_path, monkeypatch):
    """Points this process's Hub client at a stand-in, with tiny blocks and no waits."""
    with serving(tmp_path / "cache") as hub:
        constants, url = huggingface_hub.constants, hub.urls["hub"]
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        api = huggingface_hub.HfApi(url)
        for name in ("model_info", "hf_hub_download"):
            monkeypatch.setattr(deferred.huggingface_hub, name, getattr(api, name))
        monkeypatch.setattr(streaming, "BLOCK_BYTES", SMALL_BLOCKS)
        monkeypatch.setattr(hub_failures, "WAITS_SECONDS", (0,) * 3)
        yield hub
