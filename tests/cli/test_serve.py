import importlib.util
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import openai
import pytest
import transformers

import aoquant
from aoquant.serve import server
from tests.engine.media_prompts import vision_model
from tests.pretrained import embedding_model, language_model, letter_tokenizer
from tests.serve import pictures
from tests.serve.servers import Client, until


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("AOQUANT_API_KEY", raising=False)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return language_model(tmp_path_factory.mktemp("llama"), vocab_size=98, initializer_range=0.2)


@pytest.fixture
def served(command, monkeypatch):
    """Run the command here, call `visit(client)` on another thread, and then send this process a signal."""

    def served(visit, stop, *flags, key="none", name="it"):
        original, visits = server.serve, []

        def serve(app, worker, listener):
            def visit_and_stop():
                try:
                    assert host == "127.0.0.1"
                    with (client := Client(port, key, name)).openai:
                        return visit(client)
                finally:
                    os.kill(os.getpid(), stop)

            host, port = listener.getsockname()
            visits.append(pool.submit(visit_and_stop))
            original(app, worker, listener)

        monkeypatch.setattr(server, "serve", serve)
        before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        try:
            with ThreadPoolExecutor(1) as pool:
                result = command("serve", "--port", 0, "--device", "cpu", "--served-model-name", name, *flags)
        finally:
            signal.signal(signal.SIGINT, before)
        assert visits, result.err
        return result, visits[0].result()

    return served


def test_a_quantized_model_is_served_with_a_key_until_sigterm(served, llama, monkeypatch):
    def visit(client):
        assert client.raw("/v1/models")[0] == 401
        return client.text("Hi", 8), client.openai.models.retrieve("it").max_model_len

    monkeypatch.setenv("AOQUANT_API_KEY", "secret\r\n")
    flags = "--model", llama, "--torchao-config", "int4wo-32", "--context-length", 64
    (status, out, err), found = served(visit, signal.SIGTERM, *flags, key="secret")
    tokenizer, model = letter_tokenizer("<s> $A"), aoquant.load(llama, torchao_config="int4wo-32")
    ids = model.generate(tokenizer("Hi", return_tensors="pt")["input_ids"], max_new_tokens=8)
    assert found == (tokenizer.decode(ids[0, 3:], skip_special_tokens=True), 64) and (status, out) == (0, "")
    assert "int4wo-32" in err and "Serving it at http://127.0.0.1:" in err and "POST /v1/completions" in err
    assert "secret" not in err and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_vision_model_with_its_reasoning_split_off_and_a_web_page(served, tmp_path):
    def visit(client):
        message = client.chat(messages=[{"role": "user", "content": "Hi"}], max_tokens=4).choices[0].message
        with closing(client.send("/v1/models", Origin="http://localhost")) as connection:
            allowed = connection.getresponse().getheader("Access-Control-Allow-Origin")
        return pictures.ask(client, pictures.url(pictures.noise(0)), max_tokens=4), message.reasoning_content, allowed

    (model := vision_model("gemma3_vl")).save_pretrained(tmp_path)
    pictures.save_processor(model, tmp_path, pictures.TEMPLATE + "<think>{# up to </think> #}")
    flags = "--model", tmp_path, "--torchao-config", "int8wo", "--split-reasoning"
    _, (contents, reasoning, allowed) = served(
        visit, signal.SIGTERM, *flags, "--allowed-origins", "HTTP://localhost:80/"
    )
    assert reasoning and (contents, allowed) == ([None], "http://localhost")


def test_an_embedding_model_is_served_until_ctrl_c(served, tmp_path):
    folder = embedding_model(tmp_path)
    result, reply = served(lambda client: client.embed(input="Hi"), signal.SIGINT, "--model", folder)
    np.testing.assert_allclose(reply.data[0].embedding, aoquant.embed(folder, "Hi"), atol=1e-6)
    assert result.status == 130 and "Traceback" not in result.err


def test_what_cannot_work_is_one_line_before_the_model_is_loaded(refusal, llama, monkeypatch):
    flags = "serve", "--model", llama, "--port", 0
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use. Choose another --port" in refusal(*flags, "--port", taken.getsockname()[1])
    assert "API key is empty" in refusal(*flags, "--api-key", "")
    assert "65535" in refusal(*flags, "--port", 70000)
    assert "holds only 512" in refusal(*flags, "--max-length", 513)
    assert "takes origins" in refusal(*flags, "--allowed-origins", "localhost:3000")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install '.[serve]'" in refusal(*flags)


@pytest.mark.parametrize("kind", ["a head of one score", "a causal model"])
def test_a_reranker_is_not_served_as_an_embedder(refusal, llama, tmp_path, kind):
    folder = shutil.copytree(llama, tmp_path / "reranker")
    if kind == "a causal model":
        (folder / "config_sentence_transformers.json").write_text('{"model_type": "CrossEncoder"}')
    else:
        transformers.AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1).save_pretrained(folder)
    assert "is a reranker" in refusal("serve", "--model", folder, "--port", 0)


@contextmanager
def process(name, *flags):
    line = [sys.executable, "-m", "aoquant", "serve", "--model", name, "--port", "0", *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as child:
        try:
            port = next(int(found[1]) for row in child.stderr if (found := re.search(r"Serving .*:(\d+)/v1", row)))
            with (client := Client(port, name=name)).openai:
                yield child, client
        finally:
            child.kill()


@pytest.mark.slow
@pytest.mark.real
def test_smollm2_answers_and_a_stream_is_told_of_sigterm():
    with process("HuggingFaceTB/SmolLM2-135M-Instruct", "--torchao-config", "int8wo") as (child, client):
        (choice,) = client.chat(messages=[{"role": "user", "content": "What is the capital of France?"}]).choices
        assert "Paris" in choice.message.content and choice.finish_reason == "stop"
        pieces = [
            chunk.choices[0].text for chunk in client.complete(prompt="語🦊" * 12 + "語", max_tokens=16, stream=True)
        ]
        assert "".join(pieces).startswith("🦊語🦊語") and "\ufffd" not in "".join(pieces[:-1])
        stream = client.complete(prompt="Once", max_tokens=4000, stream=True, extra_body={"ignore_eos": True})
        until(lambda: client.load("running"))
        child.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert child.wait(30) == 0 and "Traceback" not in child.stderr.read()


@pytest.mark.slow
@pytest.mark.real
def test_minilm_gives_the_vectors_of_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A cat sat on the mat.", "Ça va? 語", "", "word " * 200]
    with process(name) as (_, client):
        found = [row.embedding for row in client.embed(input=texts).data]
        with pytest.raises(openai.BadRequestError, match="more than 256 tokens"):
            client.embed(input="word " * 300)
    np.testing.assert_allclose(found, SentenceTransformer(name, device="cpu").encode(texts), atol=1e-5)
