"""The hub, as a server on loopback that has one sharded model."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants

import aoquant
from tests.tiny_models import outputs, tiny

NAME, COMMIT = "org/model", "a" * 40
ADVICE = "Your request to access model org/model is awaiting a review from the repo authors."


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.asked.append(path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        if f"/{NAME}/" not in f"{path}/":
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif self.server.gated(path):
            self.reply(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": ADVICE})
        elif path.endswith((f"/tree/{COMMIT}", "/tree/main")):
            tree = [{"type": "file", "path": key, "size": len(data), "oid": oid(data)} for key, data in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/") and "/tree/" not in path:
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": key} for key in files]}
            self.reply(200, json.dumps(info).encode())
        elif name in files:
            self.reply(200, files[name], {"ETag": f'"{oid(files[name])}"'})
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    model = tiny("llama", num_hidden_layers=1)
    model.save_pretrained(tmp_path / "repo", max_shard_size="400KB")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {path.name: path.read_bytes() for path in (tmp_path / "repo").iterdir()}
    server.files |= {"tokenizer_config.json": b"{}", "tokenizer.json": b"{}"}
    server.model, server.asked, server.gated = model, [], lambda path: False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for key, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, key, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def test_a_sharded_model_is_fetched_and_then_loads_offline(hub, monkeypatch):
    assert torch.equal(outputs(aoquant.load(NAME)), outputs(hub.model))
    assert torch.equal(outputs(aoquant.load(NAME, force_download=True)), outputs(hub.model))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert torch.equal(outputs(aoquant.load(NAME)), outputs(hub.model))


@pytest.mark.parametrize("by_keyword", [False, True])
def test_offline_with_what_transformers_cached(hub, monkeypatch, tmp_path, by_keyword):
    transformers.AutoModelForCausalLM.from_pretrained(NAME)
    assert not list((tmp_path / "cache").rglob("snapshots/*/tokenizer.json"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not by_keyword)
    hub.asked.clear()
    assert torch.equal(outputs(aoquant.load(NAME, local_files_only=by_keyword)), outputs(hub.model))
    (shard := min((tmp_path / "cache").rglob("snapshots/*/*.safetensors"))).unlink()
    with pytest.raises((OSError, ValueError), match=shard.name):
        aoquant.load(NAME, local_files_only=by_keyword)
    assert not hub.asked


@pytest.mark.parametrize("behind_the_gate", ["/", "/resolve/", ".safetensors"])
def test_a_gated_model_gets_the_hubs_own_advice(hub, behind_the_gate):
    hub.gated = lambda path: behind_the_gate in path
    with pytest.raises(PermissionError, match=f"gated model.*{ADVICE}") as caught:
        aoquant.load(NAME)
    assert isinstance(caught.value, FileNotFoundError)


def test_a_name_that_the_hub_does_not_have(hub):
    with pytest.raises(FileNotFoundError, match="no model of that name"):
        aoquant.load("org/other")
