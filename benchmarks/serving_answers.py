"""32 clients at once against `aoquant serve`: its batches, its memory, and whether each answer is the one given alone.

python -m benchmarks.serving_answers --torchao-config int8wo --dtype float32 --kernel reference
"""

import argparse
import re
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import openai
import psutil

CLIENTS = 32
TOPICS = ["rain", "the moon", "bread", "a cat", "the Roman empire", "sorting a list in Python", "tea", "jazz"]
BAD = [{"temperature": -1}, {"logprobs": True}, {"max_tokens": 10**6}, {"model": "another"}, {"user": "a" * 5_000_000}]


def ask(client, model, most, turn, number):
    """The answer and its tokens, or the status of a refusal. Every fourth request is bad, and every other streams."""
    text = f"Question {turn}.{number}: tell me about {TOPICS[(number // 4 + turn) % len(TOPICS)]}" + ", please" * (
        number % 5
    )
    request = {"model": model, "messages": [{"role": "user", "content": text}], "temperature": 0}
    request |= {"max_tokens": most - number % (most // 2)} | (BAD[number // 4 % len(BAD)] if number % 4 == 3 else {})
    try:
        if number % 2:
            *chunks, last = client.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            )
            return "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage.completion_tokens
        reply = client.chat.completions.create(**request)
        return reply.choices[0].message.content, reply.usage.completion_tokens
    except openai.APIStatusError as error:
        return error.status_code, 0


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
            sum(count for _, count in together),
            f"{statistics.mean(sizes):.1f} on average, {max(sizes)} at most",
        )
        print(f"round {turn + 1}: {tokens / seconds:.1f} tokens/s, batches of {batch}; then {memory()}", flush=True)
    start = time.perf_counter()
    alone = [one(number) for number in range(CLIENTS)]
    print(f"one at a time: {sum(count for _, count in alone) / (time.perf_counter() - start):.1f} tokens/s")
    same = [mine == other for mine, other in zip(together, alone, strict=True) if mine[1]]
    print(
        f"the same as alone: {sum(same)} of {len(same)}; refused: {[status for status, count in together if not count]}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=24)
    args, flags = parser.parse_known_args()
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
