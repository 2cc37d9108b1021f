"""64 clients at once against `aoquant serve`: its batches, its memory, and whether each answer is the one given alone.

    python -m benchmarks.serving_answers --dtype float32

The clients mix the fields of all three routes. Some send bad requests, and some hang up in the middle of a stream.
"""

import argparse
import math
import re
import statistics
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import openai
import psutil

CLIENTS = 64
TOPICS = ["rain", "the moon", "bread", "a cat", "the Roman empire", "sorting a list in Python", "tea", "jazz"]
RATING = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
RATING |= {"additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "rate", "parameters": RATING}}]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "rating", "schema": schema}}


CHATS = [
    {},
    {"temperature": 0.9, "frequency_penalty": 1, "presence_penalty": 0.5, "extra_body": {"min_p": 0.05}},
    {"logit_bias": {"40": 6, "50": -100}, "extra_body": {"min_tokens": 3, "stop_token_ids": [40]}},
    {"logprobs": True, "top_logprobs": 2, "stop": "e "},
    {"response_format": as_format(RATING), "temperature": 1},
    {"response_format": {"type": "json_object"}, "logprobs": True},
    {"tools": TOOLS, "tool_choice": "required", "max_tokens": 48},
]
BAD = [{"temperature": -1}, {"tools": TOOLS}, {"max_tokens": 10**6}, {"model": "another"}, {"user": "a" * 5_000_000}]
BAD += [{"response_format": as_format({"type": "array", "uniqueItems": True})}, {"logit_bias": {"9999999": 1}}]
KINDS = [*range(len(CHATS)), "echo", "response", "bad", "hang up"]


class Outcome(NamedTuple):
    said: object  # the answer, the status of a refusal, or None after hanging up
    tokens: int = 0
    logprobs: tuple = ()

    def matches(self, other):
        """Another batch changes the order of sums, and so the last digits of a float32."""
        close = partial(math.isclose, abs_tol=1e-3)
        return self[:2] == other[:2] and all(map(close, self.logprobs, other.logprobs))


def ask(client, model, most, turn, number):
    text = f"Question {turn}.{number}: tell me about {TOPICS[(number + turn) % len(TOPICS)]}" + ", please" * (
        number % 5
    )
    kind, max_tokens = KINDS[number % len(KINDS)], most - number % (most // 2)
    if kind == "echo":
        reply = client.completions.create(model=model, prompt=text, max_tokens=max_tokens, echo=True, logprobs=1)
        (choice,) = reply.choices
        return Outcome(choice.text, reply.usage.completion_tokens, choice.logprobs.token_logprobs[1:])
    if kind == "response":
        reply = client.responses.create(model=model, input=text, max_output_tokens=max_tokens)
        return Outcome(reply.output_text, reply.usage.output_tokens)
    request = {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0, "seed": number}
    request |= {"max_tokens": max_tokens}
    if kind == "hang up":
        request |= {"max_tokens": 10 * most, "logprobs": True, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(**request, stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].logprobs)
        return Outcome(None)
    try:
        own = BAD[(number // len(KINDS) + turn) % len(BAD)] if kind == "bad" else CHATS[kind]
        return chat(client, request | own, streamed=number % 2)
    except openai.APIStatusError as error:
        return Outcome(error.status_code)


def chat(client, request, streamed):
    if streamed:
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        choices = [chunk.choices[0] for chunk in chunks]
    else:
        choices = (last := client.chat.completions.create(**request)).choices
    messages = [choice.delta if streamed else choice.message for choice in choices]
    calls = [call.function.to_dict() for message in messages for call in message.tool_calls or []]
    said = "".join(message.content or "" for message in messages), calls, choices[-1].finish_reason
    logprobs = [each.logprob for choice in choices if choice.logprobs for each in choice.logprobs.content]
    return Outcome(said, last.usage.completion_tokens, logprobs)


def measure(client, health, process, args):
    def memory():
        time.sleep(1)
        return f"{process.memory_info().rss / 1e6:,.0f} MB resident"

    print(f"before: {memory()}", flush=True)
    for turn in range(args.rounds):
        one, sizes, start = partial(ask, client, args.model, args.max_tokens, turn), [], time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            futures = [pool.submit(one, number) for number in range(CLIENTS)]
            while wait(futures, 0.1).not_done:
                sizes.append(health()["running"])
        together, seconds = [future.result() for future in futures], time.perf_counter() - start
        tokens, batch = (
            sum(each.tokens for each in together),
            f"{statistics.mean(sizes):.1f} on average, {max(sizes)} at most",
        )
        print(f"round {turn + 1}: {tokens / seconds:.1f} tokens/s, batches of {batch}; then {memory()}", flush=True)
    start = time.perf_counter()
    alone = [one(number) for number in range(CLIENTS)]
    print(f"one at a time: {sum(each.tokens for each in alone) / (time.perf_counter() - start):.1f} tokens/s")
    same = [mine.matches(other) for mine, other in zip(together, alone, strict=True) if mine.tokens]
    statuses = [each.said for each in together if not each.tokens]
    print(f"the same as alone: {sum(same)} of {len(same)}")
    print(f"hung up: {statuses.count(None)}; refused: {[*filter(None, statuses)]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=24)
    args, flags = parser.parse_known_args()
    warnings.filterwarnings("ignore", "deprecated$")  # all that the client says of /v1/completions
    line = [sys.executable, "-m", "aoquant", "serve", "--model", args.model, "--port", "0", *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as server:
        try:
            for row in server.stderr:
                print(row, end="")
                if found := re.search(r" at (http://\S+)/v1 ", row):
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=server.stderr.read, daemon=True).start()
            http = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"{found[1]}/v1", api_key="none", max_retries=0, http_client=http)
            measure(client, lambda: http.get(f"{found[1]}/health").json(), psutil.Process(server.pid), args)
        finally:
            server.terminate()
            server.wait()


if __name__ == "__main__":
    main()
