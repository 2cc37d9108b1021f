"""The speed of `aoquant serve` under load, with random weights, and transformers' `generate_batch` beside it.

    python -m benchmarks.serving [--shape llama-3-8b] [--torchao-config int4wo-128] [--peer] [--output FILE]

Prompts have 200 to 1,000 random tokens and share no prefix. Answers have 50 to 400, and are greedy and streamed, over
HTTP on loopback. Each client sends its next request when the last has ended. `--simulate` needs no GPU: the model's
steps only take an H100's time, so what it measures is the server's own work.

    python -m benchmarks.serving --saturate 256 --torchao-config fp8dq --kv-cache-dtype fp8 --output FILE

With `--saturate`, so many clients each send one prompt of 1,000 tokens at once, and get an answer of 1,000.

    python -m benchmarks.serving --beside 8 32 --output FILE

With `--beside`, so many plain clients are timed beside as many more: first plain ones, and then ones under a JSON
schema, in turns. All prompts have 16 tokens, and all answers the same length.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import closing, contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

from aoquant.models.shapes import SHAPES

PROMPT_TOKENS, ANSWER_TOKENS = (200, 1000), (50, 400)
WARM_UP = {1: 2, 8: 8, 64: 64}  # clients: requests
LOADS = {1: 6, 8: 40, 64: 192}
SATURATING = (1000, 1000), (1000, 1000)
BESIDE_ROUNDS, BESIDE_TOKENS = 5, {"cuda": 200, "cpu": 32}
_FIELDS = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
_FIELDS |= {"kind": {"enum": ["cat", "dog"]}, "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}}
_RECORD = {"type": "object", "properties": _FIELDS, "required": [*_FIELDS], "additionalProperties": False}
SCHEMA = {"type": "array", "items": _RECORD, "minItems": 100}  # so that no answer ends early
TINY = SHAPES["llama-3-8b"] | {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 1024}


def random_prompt(rng, vocab_size, lengths=PROMPT_TOKENS):
    return [rng.randrange(vocab_size) for _ in range(rng.randint(*lengths))]


def random_request(rng, vocab_size, prompt=PROMPT_TOKENS, answer=ANSWER_TOKENS, schema=None):
    """Its bytes, and how many tokens it asks for."""
    fields = {"prompt": random_prompt(rng, vocab_size, prompt), "max_tokens": rng.randint(*answer), "temperature": 0}
    format = {"type": "json_schema", "json_schema": {"schema": schema}}
    fields |= {"response_format": format} if schema else {"ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
    return (head + body).encode(), fields["max_tokens"]


async def client(port, requests):
    """The seconds to the first token, and the reply, of each request that it takes. It parses nothing meanwhile."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 24)
    results = []
    with closing(writer):
        for data, max_tokens in requests:
            start = time.perf_counter()
            writer.write(data)
            if not (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
                raise RuntimeError(f"the server refused a request: {head + await reader.read(1000)}")
            first = await reader.readuntil(b"\n\n")
            wait = time.perf_counter() - start
            results.append((wait, first + await reader.readuntil(b"\r\n0\r\n\r\n"), max_tokens))
    return results


def tokens_of(reply, max_tokens, word_each=True):
    *events, last = map(json.loads, re.findall(rb"^data: (\{.*)$", reply, re.MULTILINE))
    usage = last.get("usage")
    if not usage or usage["completion_tokens"] != max_tokens or usage["prompt_tokens_details"]["cached_tokens"]:
        raise RuntimeError(f"a request for {max_tokens} tokens, with no cached prefix, ended with {last}")
    words = sum(len(event["choices"][0]["text"].split()) for event in events)
    if word_each and words != max_tokens:
        raise RuntimeError(f"an answer of {max_tokens} tokens, which are a word each, came as {words} words")
    return usage["completion_tokens"]


async def measure(port, process, clients, requests):
    queue, cpu_before, start = iter(requests), sum(process.cpu_times()[:2]), time.perf_counter()
    results = [each for own in await asyncio.gather(*(client(port, queue) for _ in range(clients))) for each in own]
    seconds, cpu = time.perf_counter() - start, sum(process.cpu_times()[:2]) - cpu_before
    tokens = sum(tokens_of(reply, max_tokens) for _, reply, max_tokens in results)
    waits = [1e3 * wait for wait, *_ in results]
    return {
        "clients": clients,
        "requests": len(results),
        "tokens/s": round(tokens / seconds, 1),
        "median first token, ms": round(statistics.median(waits), 1),
        "worst first token, ms": round(max(waits), 1),
        "server's CPU time a token, us": round(1e6 * cpu / tokens, 1),  # with a GPU, much of it is waiting
    }


async def speeds_together(port, plain, others):
    """The tokens a second of the plain requests, and of the others, which start together with them."""

    async def timed(request):
        ((_, reply, max_tokens),) = await client(port, [request])
        return time.perf_counter() - start, reply, max_tokens

    start = time.perf_counter()
    results = await asyncio.gather(*(timed(each) for pair in zip(plain, others, strict=True) for each in pair))
    tokens = [tokens_of(reply, max_tokens, word_each=False) for _, reply, max_tokens in results]
    return [sum(tokens[at::2]) / max(seconds for seconds, *_ in results[at::2]) for at in (0, 1)]


def beside(port, clients, tokens, request):
    """The first round is a warm-up, which also tries the schema."""
    rounds = defaultdict(list)
    for _ in range(1 + BESIDE_ROUNDS):
        for kind, schema in ("plain", None), ("constrained", SCHEMA):
            groups = [[request((16, 16), (tokens, tokens), own) for _ in range(clients)] for own in (None, schema)]
            plain, others = asyncio.run(speeds_together(port, *groups))
            rounds[f"tokens/s beside {kind} ones"].append(round(plain, 1))
        rounds["tokens/s of the constrained ones"].append(round(others, 1))
    figures = {name: own[1:] for name, own in rounds.items()}
    beside_plain, beside_constrained, _ = map(statistics.median, figures.values())
    return figures | {"slower, %": round(100 * (beside_plain / beside_constrained - 1), 1)}


def child(role, args):
    return [sys.executable, "-m", "benchmarks.serving_models", role, args.shape, args.device]


@contextmanager
def server(args):
    """Its process and port, and what it says of itself."""
    line = [*child("simulate" if args.simulate else "json" if args.beside else "serve", args)]
    line += ["--torchao-config", args.torchao_config]
    line += ["--max-length", "2048", "--max-batch-size", str(max(args.saturate or [64])), "--max-requests", "1024"]
    start, log = time.perf_counter(), ""
    with subprocess.Popen(
        [*line, "--kv-cache-dtype", args.kv_cache_dtype], stderr=subprocess.PIPE, text=True
    ) as process:

        def show_log():
            sys.stderr.writelines(row for row in process.stderr if not row.endswith('HTTP/1.1" 200\n'))

        try:
            while not (found := re.search(r"^Serving .*:(\d+)/v1 .*?\(path (\S+):", log, re.MULTILINE)):
                if not (row := process.stderr.readline()):
                    sys.exit("the server did not start")
                print(row, end="", file=sys.stderr)
                log += row
            threading.Thread(target=show_log, daemon=True).start()
            facts = {"device": re.search("^device: (.*)", log, re.MULTILINE)[1], "path": found[2]}
            yield (
                psutil.Process(process.pid),
                int(found[1]),
                facts | {"start, s": round(time.perf_counter() - start, 1)},
            )
        finally:
            process.terminate()
            process.wait()


def peer(args):
    try:
        done = subprocess.run(child("peer", args), stdout=subprocess.PIPE, text=True, timeout=args.peer_timeout)
    except subprocess.TimeoutExpired:
        return {"error": f"it had not finished after {args.peer_timeout} s"}
    return (
        {"error": f"it ended with status {done.returncode}"}
        if done.returncode
        else json.loads(done.stdout.splitlines()[-1])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=[*SHAPES, "tiny"], default="llama-3-8b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--torchao-config", default="int4wo-128")
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--saturate", type=int, nargs="+", metavar="CLIENTS")
    parser.add_argument("--beside", type=int, nargs="+", metavar="CLIENTS", help="at most 32")
    parser.add_argument("--simulate", action="store_true", help="sleep for an H100's steps, with no model")
    parser.add_argument("--peer", action="store_true", help="then run transformers' generate_batch in bfloat16")
    parser.add_argument("--peer-timeout", type=float, default=120, metavar="SECONDS")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "serving.json")
    args = parser.parse_args()
    if args.beside and (args.simulate or args.saturate or max(args.beside) > 32):
        parser.error("--beside takes at most 32 clients, and neither --simulate nor --saturate")
    if args.simulate:
        args.shape, args.device = "tiny", "cpu"
    rng, vocab_size = random.Random(0), SHAPES.get(args.shape, TINY)["vocab_size"]
    results = {name: version(name) for name in ("torch", "transformers")}
    results |= {"shape": args.shape, "scheme": args.torchao_config, "kv_cache_dtype": args.kv_cache_dtype}

    def record(name, figures):
        results[name] = figures
        print(f"{name}: {figures}", flush=True)
        args.output.write_text(json.dumps(results, indent=1) + "\n")

    with server(args) as (process, port, facts):
        record("server", facts)
        for clients in args.saturate or []:
            requests = [random_request(rng, vocab_size, *SATURATING) for _ in range(clients)]
            record(f"{clients} at once", asyncio.run(measure(port, process, clients, requests)))
        for clients in args.beside or []:
            figures = beside(port, clients, BESIDE_TOKENS[args.device], partial(random_request, rng, vocab_size))
            record(f"{clients} plain beside {clients}", figures)
        for load in () if args.saturate or args.beside else (WARM_UP, LOADS):
            for clients, count in load.items():
                requests = [random_request(rng, vocab_size) for _ in range(count)]
                figures = asyncio.run(measure(port, process, clients, requests))
                if load is LOADS:
                    record(f"{clients} at once", figures)
    if args.peer:
        record("generate_batch", peer(args))


if __name__ == "__main__":
    main()
