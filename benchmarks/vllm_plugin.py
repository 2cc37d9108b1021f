"""vLLM's tokens a second with aoquant's plug-in, and with its own kernels, on random weights of a well-known shape.

    python -m benchmarks.vllm_plugin llama-3-8b int4wo-128
    python -m benchmarks.vllm_plugin llama-3-8b bf16
    python -m benchmarks.vllm_plugin llama-3-8b gptq      # vLLM's own symmetric int4 in groups of 128

Run it with a Python that has both. It prints one line of JSON, which counts vLLM's own work between steps too.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time

import filelock

from aoquant.models.shapes import SHAPES

PROMPT, ANSWER, LONG_PROMPT = 128, 128, 2048
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
GPTQ["modules_in_block_to_quantize"] = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def start(shape, weights, batches, folder, options):
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import LLM

    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    if weights == "gptq":
        config.quantization_config = GPTQ
    elif weights != "bf16":
        options = {"quantization": "aoquant", "additional_config": {"torchao_config": weights}, **options}
    config.save_pretrained(folder)
    sizes = {
        "max_model_len": LONG_PROMPT + 16,
        "max_num_batched_tokens": LONG_PROMPT + 16,
        "max_num_seqs": max(batches),
    }
    options = {**sizes, "compilation_config": {"cudagraph_capture_sizes": batches}, **options}
    return LLM(
        folder, load_format="dummy", dtype="bfloat16", skip_tokenizer_init=True, enable_prefix_caching=False, **options
    )


def seconds(engine, batch, prompt, answer, repeats):
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(i, i + prompt))} for i in range(batch)]
    greedy, times = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True, detokenize=False), []
    for _ in range(repeats):
        began = time.perf_counter()
        engine.generate(prompts, greedy, use_tqdm=False)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(engine, batches, answer, repeats):
    """Decoding is timed as the difference from a call that stops at the first token."""
    result = {}
    for batch in batches:
        first, whole = (seconds(engine, batch, PROMPT, length, repeats) for length in (1, answer + 1))
        result[f"decode_{batch}"] = round(batch * answer / (whole - first))
    return result | {"prefill": round(LONG_PROMPT / seconds(engine, 1, LONG_PROMPT, 1, repeats))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("weights", help="a config string, bf16 or gptq")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    parser.add_argument("--lock", help="a file to lock while timing, where other programs share the GPU")
    args = parser.parse_args()
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    import torch
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        engine = start(args.shape, args.weights, args.batches, folder, args.options)
        measure(engine, args.batches, 16, 1)
        print("warmed up", file=sys.stderr, flush=True)
        with filelock.FileLock(args.lock) if args.lock else contextlib.nullcontext():
            result = measure(engine, args.batches, ANSWER, args.repeats)
    setting = {"shape": args.shape, "weights": args.weights, "vllm": vllm.__version__}
    print(json.dumps({**setting, "gpu": torch.cuda.get_device_name(), **result}), flush=True)


if __name__ == "__main__":
    main()
