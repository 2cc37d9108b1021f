"""Asking the vLLM of another environment, whose Python `AOQUANT_TEST_VLLM` names, and scoring its answers."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

PYTHON = os.environ.get("AOQUANT_TEST_VLLM")
needs_vllm = pytest.mark.skipif(not PYTHON, reason="AOQUANT_TEST_VLLM does not name a Python that has vLLM")

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Why is the sky blue? Because", "Once upon a time,"]
LENGTH = 12
# Processes that talk to no other machine.
ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
ENVIRONMENT |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def ask(model, scratch, prompts=PROMPTS, **options):
    """`options` are those of `vllm.LLM`. `AOQUANT_TEST_VLLM_OPTIONS` may hold more, as JSON."""
    options |= json.loads(os.environ.get("AOQUANT_TEST_VLLM_OPTIONS", "{}"))
    request, answers = scratch / "request.json", scratch / "answers.json"
    request.write_text(json.dumps({"folder": str(model), "options": options, "prompts": prompts, "length": LENGTH}))
    command = [PYTHON, Path(__file__).with_name("answer.py"), request, answers]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"vLLM failed:\n{done.stdout[-6000:]}\n{done.stderr[-6000:]}")
    return json.loads(answers.read_text()) | {"log": done.stdout + done.stderr}


def score(model, answers):
    """How many of vLLM's tokens the model would choose too, the mean difference in log-probability, and the most by
    which it prefers another token. It reads vLLM's text, so that a near tie does not send the two down different paths.
    """
    with torch.no_grad():
        texts = [torch.tensor([answer["prompt"] + answer["tokens"][:-1]], device=model.device) for answer in answers]
        ours = torch.cat([model(ids).logits[0, -LENGTH:].float().log_softmax(1) for ids in texts]).cpu()
    tokens, theirs = (torch.tensor([answer[key] for answer in answers]).flatten() for key in ("tokens", "logprobs"))
    chosen = ours[torch.arange(len(tokens)), tokens]
    return int((ours.argmax(1) == tokens).sum()), (chosen - theirs).abs().mean(), (ours.amax(1) - chosen).max()
