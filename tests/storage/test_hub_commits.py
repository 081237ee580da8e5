"""A Hub repository is read at one commit, and never from the cache without a word."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

import lorafold
from lorafold import deferred
from tests.support import plain

OLD, NEW = "1" * 40, "2" * 40


@pytest.fixture
def local_hub(job, tmp_path, monkeypatch):
    """Serves org/lora on loopback. Its second commit has other factors and another alpha."""
    newer = plain.save_peft(
        tmp_path / "new", plain.factors(plain.projections(), seed=1), lora_alpha=9
    )
    commits = {OLD: job.adapter, NEW: newer}
    hub = SimpleNamespace(head=OLD, status=200, after_each_request=lambda: None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            commit = next((sha for sha in commits if sha in self.path), hub.head)
            if "/api/" in self.path:
                files = [{"rfilename": path.name} for path in commits[commit].iterdir()]
                body = json.dumps({"id": "org/lora", "sha": commit, "siblings": files}).encode()
            else:
                body = (commits[commit] / self.path.rpartition("/")[2]).read_bytes()
            hub.after_each_request()
            self.send_response(hub.status)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        for name in ("model_info", "hf_hub_download"):
            monkeypatch.setattr(deferred.huggingface_hub, name, getattr(api, name))
        yield hub
        server.shutdown()


def test_a_push_during_the_run_changes_nothing(job, local_hub):
    local_hub.after_each_request = lambda: setattr(local_hub, "head", NEW)
    report = lorafold.merge(job.base, [("org/lora", 0.25), ("hf://org/lora", 0.75)])
    plain.assert_same(report.tensors, job.expected)
    assert report.as_dict()["hub_commits"] == {"org/lora": OLD} and not report.warnings


@pytest.mark.parametrize("status", [404, 429, 503])
def test_the_cache_stands_in_for_the_hub_with_a_warning(job, local_hub, status, cli):
    assert "org/lora at 1111111" in cli("merge", job.base, "org/lora", "-o", job.out).out
    local_hub.head, local_hub.status = NEW, status
    report = lorafold.merge(job.base, "org/lora")
    plain.assert_same(report.tensors, job.expected)
    assert report.hub_commits == {"org/lora": OLD}
    (warning,) = report.warnings
    assert "local cache, at commit 1111111" in warning and "out of date" in warning
