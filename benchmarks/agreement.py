"""How often `model.generate`'s greedy tokens are the first choice of the same weights in float32, on real weights.

    python -m benchmarks.agreement [--model NAME_OR_FOLDER] [--torchao-config int4wo-256] [--output FILE]

The prompts are text that the float32 model sampled, cut to many lengths. Each answer is then read by that model in one
uncached pass. A miss's gap is how far the float32 logit of the token taken lies below the best one.
"""

import argparse
import json
from pathlib import Path

import torch

import aoquant

LENGTHS, NEW_TOKENS = (1, 7, 16, 33, 90, 150, 220, 300), 64


@torch.no_grad()
def score(exact, answers):
    gaps = []
    for tokens in answers:
        logits = exact(tokens[None]).logits[0, -NEW_TOKENS - 1 : -1]
        gaps.append(logits.amax(1) - logits.gather(1, tokens[-NEW_TOKENS:, None])[:, 0])
    gaps = torch.cat(gaps)
    return {
        "tokens": len(gaps),
        "first choice": round((gaps == 0).float().mean().item(), 4),
        "largest gap": round(gaps.max().item(), 3),
    }


def answers(model, text, together):
    """Each prompt and its answer, from one left-padded batch or from a call each."""
    options, lengths = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None}, torch.tensor(LENGTHS, device=text.device)
    if not together:
        prompts = [row[None, -length:] for row, length in zip(text, LENGTHS, strict=True)]
        return [model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0] for ids in prompts]
    mask = torch.arange(text.shape[1], 0, -1, device=text.device) <= lengths[:, None]
    rows = model.generate(text, attention_mask=mask.long(), **options)
    return [row[-length - NEW_TOKENS :] for row, length in zip(rows, LENGTHS, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--torchao-config", default="int4wo-256", help="none for a checkpoint that is quantized already"
    )
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / "agreement.json")
    args = parser.parse_args()

    def load(dtype, **more):
        return aoquant.load(args.model, torchao_config=args.torchao_config, **more).to("cuda", dtype)

    torch.manual_seed(0)
    exact = aoquant.dequantize(load(torch.float32))
    start = torch.ones(len(LENGTHS), 1, dtype=torch.long, device="cuda")
    text = exact.generate(start, do_sample=True, max_new_tokens=max(LENGTHS) - 1, eos_token_id=None)
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for dtype in torch.float16, torch.bfloat16:
        for fast, together in (True, False), (True, True), (False, True):
            model = load(dtype, fast_generate=fast)
            figures = score(exact, answers(model, text, together))
            name = f"{str(dtype).removeprefix('torch.')}, {aoquant.report(model).generate_path}"
            name += ", one batch" if together else ", one at a time"
            results[name] = figures
            print(name, figures, flush=True)
    args.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
