"""Real servers on a free port of this machine, and what their answers should be."""

import copy
import functools
import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager

import openai
import tokenizers
import torch
import transformers

from aoquant.serve.app import create_app
from aoquant.serve.generation import Generation
from aoquant.serve.server import serve
from tests.pretrained import CHAT_TEMPLATE

NAME = "org/tiny"
END = 2


@functools.cache
def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    symbols = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": chat_template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def encode(text):
    return byte_tokenizer()(text, add_special_tokens=False)["input_ids"]


@torch.no_grad()
def greedy_tokens(model, text, count):
    """With no cache, batch or padding."""
    ids, new = encode(text), []
    while len(new) < count and END not in new:
        new.append(int(model(torch.tensor([ids + new], device=model.device)).logits[0, -1].argmax()))
    return new


def greedy(model, text, count):
    return byte_tokenizer().decode(greedy_tokens(model, text, count), skip_special_tokens=True)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Client:
    def __init__(self, port, key="none", name=NAME):
        self.port = port
        direct = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
        self.openai = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct
        )
        self.complete = functools.partial(self.openai.completions.create, model=name)
        self.chat = functools.partial(self.openai.chat.completions.create, model=name)
        self.respond = functools.partial(self.openai.responses.create, model=name)
        self.embed = functools.partial(self.openai.embeddings.create, model=name)

    def text(self, prompt, count, **options):
        return self.complete(prompt=prompt, max_tokens=count, **options).choices[0].text

    def send(self, path, body=None, **headers):
        """A connection whose reply is not yet read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(
            "GET" if body is None else "POST", path, json.dumps(body) if type(body) is dict else body, headers
        )
        return connection

    def raw(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read())

    def load(self, name):
        return self.raw("/health")[1][name]


@contextmanager
def serving(worker, api_key=None, allowed_origins=(), max_request_bytes=100_000):
    app = create_app(
        worker, NAME, api_key=api_key, max_request_bytes=max_request_bytes, allowed_origins=allowed_origins
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = Client(listener.getsockname()[1], api_key or "none")
        client.worker, client.thread = worker, threading.Thread(target=serve, args=(app, worker, listener))
        client.thread.start()
        try:
            with client.openai:
                yield client
        finally:
            worker.stop()
            client.thread.join()


def generating(model, tokenizer=None, api_key=None, allowed_origins=(), max_request_bytes=100_000, **limits):
    limits = {"max_length": 128, "max_batch_size": 8, "max_requests": 64, "compile": False} | limits
    worker = Generation(model, tokenizer or byte_tokenizer(), **limits)
    worker.warm_up()
    return serving(worker, api_key, allowed_origins, max_request_bytes)


class Gate:
    """Lists the shape of each input that a model reads, and holds the model back until it is opened."""

    def __init__(self, model, fails=lambda ids: False, pause=0):
        self.shapes, self._open, self._fails, self._pause = [], threading.Event(), fails, pause
        self._hook = model.get_input_embeddings().register_forward_pre_hook(self._enter)
        self.open = self._open.set

    def _enter(self, module, inputs):
        self.shapes.append(tuple(inputs[0].shape))
        assert self._open.wait(60)
        time.sleep(self._pause)
        if self._fails(inputs[0]):
            raise torch.OutOfMemoryError("no room\nand a page of detail")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.open()
        self._hook.remove()


class StepGate(Gate):
    """A gate before a generating server's runner. It lists each step as the `(start, count)` of its chunks."""

    def __init__(self, server, fails=lambda chunks: False, pause=0):
        self.steps, self._open, self._runner = [], threading.Event(), server.worker.engine.runner
        self.open, original = self._open.set, self._runner.forward

        def forward(batch, previous):
            self.steps.append([(chunk.start, chunk.count) for chunk in batch.chunks])
            assert self._open.wait(60)
            time.sleep(pause)
            if fails(batch.chunks):
                raise torch.OutOfMemoryError("no room\nand a page of detail")
            return original(batch, previous)

        self._runner.forward = forward

    @property
    def sizes(self):
        return [len(step) for step in self.steps]

    def __exit__(self, *_):
        self.open()
        del self._runner.forward


def unpaged(model):
    """A copy that only its own forward pass can run, since it has a hook."""
    model = copy.deepcopy(model)
    model.model.layers[0].register_forward_hook(lambda *_: None)
    return model


def queued(server, gate, pool, calls):
    """Futures of the calls. The first is held alone at the gate until the others have reached the server, in order."""
    futures = []
    for count, call in enumerate(calls, 1):
        futures.append(pool.submit(call))
        until(lambda count=count: (load := server.worker.load())["running"] + load["waiting"] == count)
        until(lambda: gate.steps)
    gate.open()
    return futures
