"""`aoquant serve`: one model behind OpenAI's HTTP API."""

from __future__ import annotations

import argparse
import errno
import gc
import importlib.util
import ipaddress
import logging
import os
import re
import signal
import socket
import sys
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING

from aoquant.cli import options

if TYPE_CHECKING:
    from aoquant.serve.embedding import Embedding
    from aoquant.serve.generation import Generation

_KEY = "AOQUANT_API_KEY"
_LIBRARIES = ("fastapi", "uvicorn", "llguidance", "prometheus_client", "PIL")
_LENGTH = 4096
_SWITCH_INTERVAL = 0.0005  # seconds; at Python's 5 ms, a GPU could finish two steps while its thread waits for the GIL
_LOGS = {"uvicorn.access": logging.INFO, "uvicorn.error": logging.WARNING, "aoquant.serve": logging.WARNING}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_compile_argument(parser)
    options.add_kv_cache_argument(parser)
    options.add_speculation_arguments(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, for this machine alone)")
    add("--port", type=options.number(int, 0, 65535), default=8000, help="0 takes a free one (default: 8000)")
    add("--api-key", metavar="KEY", help=f"the key that clients must send (default: ${_KEY}, or none)")
    add("--served-model-name", metavar="NAME", help="what clients call the model (default: as in --model)")
    add(
        "--allowed-origins",
        nargs="+",
        default=[],
        metavar="ORIGIN",
        help="let web pages of these origins use the server (CORS), such as http://localhost:3000, or '*' for all",
    )
    add("--split-reasoning", action="store_true", help="give a model's reasoning as reasoning_content, not in content")
    add, count = parser.add_argument_group("limits").add_argument, options.number(int, 1)
    add(
        *("--max-length", "--max-model-len", "--context-length"),
        type=options.number(int, 2),
        metavar="N",
        help=f"tokens in a prompt and its answer (default: {_LENGTH}, if the model can), or in a text to embed",
    )
    add("--max-batch-size", type=count, default=16, metavar="N", help="sequences at a time (default: 16)")
    add("--max-requests", type=count, default=256, metavar="N", help="running and waiting; then 429 (default: 256)")
    add("--max-request-bytes", type=count, default=4_000_000, metavar="N", help="then 413 (default: 4000000)")


def run(args: argparse.Namespace) -> None:
    if missing := [name for name in _LIBRARIES if importlib.util.find_spec(name) is None]:
        raise ImportError(f"serve needs {', '.join(missing)}. In aoquant's folder, run: pip install '.[serve]'")
    origins = [_origin(each) for each in args.allowed_origins]
    options.check_speculation(args)
    key = os.environ.get(_KEY) if args.api_key is None else args.api_key
    if key is not None and not (key := key.strip()):
        raise ValueError(f"the API key is empty. Give one, or leave out --api-key and unset {_KEY}.")
    with ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0)))
        listener = stack.enter_context(_listen(args.host, args.port))  # first, as loading can take minutes
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            warnings.warn(f"anyone who can reach {host} can use the model. Consider --api-key.", stacklevel=2)
        worker, routes = _load(args)

        from aoquant.serve.app import create_app
        from aoquant.serve.server import serve

        name = args.served_model_name or args.model
        app = create_app(worker, name, api_key=key, max_request_bytes=args.max_request_bytes, allowed_origins=origins)
        handler = logging.StreamHandler()
        for source, level in _LOGS.items():
            (logger := logging.getLogger(source)).setLevel(level)
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_INTERVAL)
        gc.collect()
        gc.freeze()  # a full collection over torch's and transformers' objects would stall every stream
        stack.callback(gc.unfreeze)
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        print(f"Serving {name} at {address} for {routes}. Ctrl-C stops it.", file=sys.stderr, flush=True)
        serve(app, worker, listener)


def _origin(given: str) -> str:
    """An origin as a browser writes it."""
    origin = given.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s,*]+", origin):
        raise ValueError(f"--allowed-origins takes origins such as http://localhost:3000, or '*', not {given!r:.100}.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _listen(host: str, port: int) -> socket.socket:
    if not (host := host.strip().strip("[]")):
        raise ValueError("--host is empty. To listen on every address, write 0.0.0.0.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else "it is not an address or a known name"
        flag = "--port" if code in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise OSError(f"cannot listen on {host!r:.100}, port {port}: {cause}. Choose another {flag}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token should not wait for the next
    return listener


def _load(args: argparse.Namespace) -> tuple[Generation | Embedding, str]:
    """The model, tried once, and words for what it serves."""
    load_options = options.load_options(args)

    from aoquant.checkpoint.load.loader import load
    from aoquant.embedding.embedder import Embedder
    from aoquant.engine import media
    from aoquant.hub import repo
    from aoquant.hub.model_config import read_config
    from aoquant.hub.tokenizer import load_processor, load_tokenizer
    from aoquant.models.running import context_limit
    from aoquant.serve.embedding import Embedding, is_reranker
    from aoquant.serve.generation import Generation

    folder = repo.locate(args.model, code=args.trust_remote_code, revision=args.revision)
    tokenizer = load_tokenizer(args.model, folder, args.trust_remote_code)
    config, _ = read_config(folder, args.trust_remote_code, {})
    if is_reranker(folder, config):
        raise ValueError(
            f"{args.model} is a reranker or a classifier, for which the server has no route, and its vectors would "
            "mean nothing. Use sentence-transformers' CrossEncoder with aoquant.apply_quant."
        )
    limit = context_limit(config)
    if limit and limit < (args.max_length or 0):
        raise ValueError(f"--max-length is {args.max_length}, and this model holds only {limit} tokens.")
    model = load(args.model, **load_options)
    options.show_model(model, args)
    limits = {"max_batch_size": args.max_batch_size, "max_requests": args.max_requests}
    fp8_kv = args.kv_cache_dtype != "auto"
    if repo.modules(folder) or not model.can_generate():
        if fp8_kv or args.prompt_lookup_num_tokens or args.assistant_model or args.use_mtp or args.split_reasoning:
            raise ValueError(f"{args.model} gives embeddings, with no KV cache, drafts or reasoning. Leave those out.")
        embedding = Embedding(Embedder(model, tokenizer=tokenizer, max_length=args.max_length), **limits)
        return embedding, f"embeddings of up to {embedding.max_length} tokens"
    length = args.max_length or _LENGTH
    limits |= {"fp8_kv": fp8_kv, "drafting": options.speculation_options(args, model)}
    limits["split_reasoning"] = args.split_reasoning
    if "pixel_values" in media.input_names(model):
        limits["processor"] = processor = load_processor(folder, args.trust_remote_code)
        if isinstance(processor, str):
            warnings.warn(f"the server takes no images, since {processor}.", stacklevel=2)
    worker = Generation(model, tokenizer, max_length=length, compile=args.enable_torch_compile, **limits)
    outcome = worker.warm_up()
    path = f"path {worker.engine.runner.path}: {worker.engine.reason}" + "; the KV cache is in fp8" * fp8_kv
    if outcome:
        path += f"; no drafts, since {outcome.reason}" if outcome.reason else f"; drafts by {outcome.drafter}"
    return worker, f"completions of up to {worker.max_length} tokens ({path})"
