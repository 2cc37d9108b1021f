"""`aoquant generate`: one prompt, one streamed answer."""

from __future__ import annotations

import argparse
import io
import sys
import time
from typing import Any

from aoquant.cli import options, ranks
from aoquant.cli.options import number
from aoquant.utils import texts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    options.add_compile_argument(parser)
    options.add_kv_cache_argument(parser)
    options.add_speculation_arguments(parser)
    ranks.add_arguments(parser)
    group = parser.add_argument_group("prompt")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT", help="what to ask")
    source.add_argument("--prompt-file", metavar="FILE", help="a file that holds it; - is stdin")
    form = group.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="a system message")
    form.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    group.add_argument("--encoding", **options.READING["--encoding"])

    add = parser.add_argument_group("sampling", "The model's generation config gives the defaults.").add_argument
    add("--max-new-tokens", type=number(int, 1), default=256, metavar="N", help="stop after N tokens (default: 256)")
    add("--temperature", type=number(float, 0), metavar="T", help="0 always takes the likeliest token")
    add("--top-k", type=number(int, 0), metavar="K", help="sample among the K likeliest tokens; 0 is all")
    add("--top-p", type=number(float, 0, 1), metavar="P", help="sample among the likeliest tokens that add up to P")
    add("--repetition-penalty", type=number(float, 0.01), metavar="R", help="above 1, avoid repeating tokens")
    add("--seed", type=number(int, 0, 2**64 - 1), metavar="N", help="make the sampling repeatable")


def run(args: argparse.Namespace) -> None:
    options.check_speculation(args)
    prompt = args.prompt
    if prompt is None:
        prompt = texts.read_text(args.prompt_file, args.encoding).rstrip("\n")
    if not prompt.strip():
        raise ValueError("the prompt is empty.")
    ranks.run(_answer, args, prompt)


def _answer(args: argparse.Namespace, prompt: str) -> None:
    load_options = options.load_options(args)

    import torch

    from aoquant.checkpoint.load.loader import load
    from aoquant.engine.chat import encode_prompt, room_to_answer, stream_answer
    from aoquant.hub.repo import locate
    from aoquant.hub.tokenizer import load_tokenizer

    folder = locate(args.model, code=args.trust_remote_code, revision=args.revision)
    tokenizer = load_tokenizer(args.model, folder, args.trust_remote_code)
    ids = encode_prompt(tokenizer, prompt, system=args.system, raw=args.raw)
    room = room_to_answer(folder, len(ids), args.trust_remote_code)
    max_tokens = min(args.max_new_tokens, room or args.max_new_tokens)
    model = load(args.model, **load_options)
    options.show_model(model, args)
    settings = _sampling(args) | options.speculation_options(args, model)

    if args.seed is not None:
        torch.manual_seed(args.seed)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the terminal's encoding lacks
    start = time.perf_counter()
    compile, kv_cache_dtype = args.enable_torch_compile, args.kv_cache_dtype
    count, ended, how = stream_answer(model, tokenizer, ids, max_tokens, compile, kv_cache_dtype, **settings)
    seconds = time.perf_counter() - start
    limit = "--max-new-tokens" if max_tokens == args.max_new_tokens else "the model's length limit"
    cut = "" if ended else f", stopped by {limit}"
    print(f"{count} token{'s' * (count != 1)} in {seconds:.1f} s{cut} ({how})", file=sys.stderr)


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling parameters that flags gave. The model's generation config supplies the rest."""
    params = {name: value for name in ("temperature", "top_k", "top_p") if (value := getattr(args, name)) is not None}
    if args.temperature == 0:
        params = {"do_sample": False, "temperature": None, "top_k": None, "top_p": None}
    elif params:
        params["do_sample"] = True
    return params | ({} if args.repetition_penalty is None else {"repetition_penalty": args.repetition_penalty})
