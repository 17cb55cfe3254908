"""A model's name is looked up by the hub's own client, here on a server that the test runs."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

TOKEN = "a-token-of-this-test"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "intermediate_size": 1024,
    "vocab_size": 1000,
}
FILES = {
    "config.json": CONFIG,
    "hf_quant_config.json": {"quantization": {"quant_algo": "W4A16_NVFP4"}},
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.removeprefix("/acme/small/resolve/main/")
        is_known = name != self.path and self.headers["Authorization"] == f"Bearer {TOKEN}"
        is_found = is_known and name in FILES
        self.body = json.dumps(FILES[name]).encode() if is_found else b""
        self.send_response(200 if is_found else 404)
        if not is_found:
            self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield
        server.shutdown()


def test_a_config_is_downloaded_and_then_found_offline(hub, command, monkeypatch):
    command("kernproof", "model", "acme/small").expect(0, "2048 x 512, nvfp4")
    command("kernproof", "model", "acme/other").expect(2, "acme/other", "RepositoryNotFoundError")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command("kernproof", "model", "acme/small").expect(0, "2048 x 512, nvfp4")
