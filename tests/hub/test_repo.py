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
        elif path.endswith("/refs"):
            refs = [{"name": key, "ref": key, "targetCommit": commit} for key, commit in self.server.refs.items()]
            self.reply(200, json.dumps({"branches": refs[:1], "tags": refs[1:], "converts": []}).encode())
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
    server.refs = {"main": COMMIT}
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


@pytest.mark.parametrize("case", ["one commit", "an older tag", "no list of tags", "other weights"])
def test_the_tokenizer_of_a_model_from_another_cache(hub, tmp_path, case):
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, cache_dir=tmp_path / "elsewhere")
    vars(model.config).pop("_commit_hash", None)  # older releases of transformers keep it
    hub.refs["v1"] = "b" * 40 if case == "an older tag" else COMMIT
    if case == "no list of tags":
        hub.gated = lambda path: path.endswith("/refs")
    elif case == "other weights":
        aoquant.load(NAME)
        model = tiny("llama", num_hidden_layers=1)
        model.name_or_path = NAME
        model.model.embed_tokens.weight = torch.nn.Parameter(model.model.embed_tokens.weight + 1)
    with pytest.warns(UserWarning) as seen:
        aoquant.save(aoquant.apply_quant(model, "int8wo"), tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists() == (case == "one commit")
    assert ("is the latest" if case == "one commit" else "no tokenizer was saved") in str(seen[-1].message)
