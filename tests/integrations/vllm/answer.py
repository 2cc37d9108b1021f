"""Run by a Python that has vLLM: continue each prompt greedily, and write the tokens and their log-probabilities.

python answer.py REQUEST.json ANSWERS.json
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    request, used = json.loads(Path(sys.argv[1]).read_text()), ()
    if "quantization" not in request["options"]:  # the plug-in needs no stand-in
        import stand_ins

        stand_ins.register()
        used = stand_ins.USED
    options = {"enforce_eager": True, "max_model_len": 128, "max_num_batched_tokens": 128, "generation_config": "vllm"}
    options |= {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.15, **request["options"]}
    engine = LLM(request["folder"], max_num_seqs=len(request["prompts"]), **options)
    greedy = SamplingParams(temperature=0, max_tokens=request["length"], ignore_eos=True, logprobs=0)
    answers = []
    for result in engine.generate(request["prompts"], greedy):
        tokens, steps = result.outputs[0].token_ids, result.outputs[0].logprobs
        logprobs = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
        answers.append({"prompt": result.prompt_token_ids, "tokens": list(tokens), "logprobs": logprobs})
    Path(sys.argv[2]).write_text(json.dumps({"answers": answers, "stand_ins": sorted(used)}))
