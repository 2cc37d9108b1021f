"""`evaluate`: a model's perplexity, and its KL divergence or cosine similarity against the float model."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from aoquant.engine.settings import is_fp8
from aoquant.evaluation.kv_cache import Fp8Logits
from aoquant.models import running
from aoquant.utils import windows
from aoquant.utils.progress import progress
from aoquant.utils.texts import read_texts

_DEFAULT_WINDOW = 2048
_CHUNK_TOKENS = 128  # of logits, taken to float32 at once
_POOL_SIZE = 1024  # texts among which neighbours are sought
_NEIGHBOURS = 10
LABELS = {
    "perplexity": "perplexity",
    "reference_perplexity": "reference's perplexity",
    "kl": "KL divergence",
    "top1": "top-1 agreement",
    "cosine": "cosine",
    "neighbours": "neighbours kept",
}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The metrics from `evaluate`. One that does not apply, or that needs a reference that was not given, is None."""

    perplexity: float | None = None
    reference_perplexity: float | None = None
    kl: float | None = None  # KL(reference || model), in nats per token
    top1: float | None = None  # the share of tokens where both models' argmax is the same
    cosine: float | None = None
    neighbours: float | None = None  # the share of a text's ten nearest neighbours that both models name
    tokens: int = 0
    standard_errors: dict[str, float] = field(default_factory=dict)  # by metric; none from a single sample
    samples: dict[str, list[float]] = field(default_factory=dict)  # by metric; a perplexity's are its logarithms
    layers: dict[str, float] = field(default_factory=dict)  # the relative error of each block's output

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dumps`."""
        return asdict(self)

    def __repr__(self) -> str:
        rows = [(LABELS[name], figure(self, name)) for name in self.samples]
        count = len(next(iter(self.samples.values()), ()))
        rows.append(("measured on", f"{self.tokens:,} tokens in {count:,} {'windows' if self.perplexity else 'texts'}"))
        rows += [(f"error after {name}", f"{error:.2%}") for name, error in self.layers.items()]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def figure(result: Evaluation, name: str) -> str:
    """One metric with its standard error, formatted for a table."""
    style = {"kl": ".5f", "cosine": ".5f", "top1": ".2%", "neighbours": ".2%"}.get(name, ".2f")
    found = (getattr(result, name), result.standard_errors.get(name))
    return " ± ".join(format(value, style) for value in found if value is not None)


def evaluate(
    model: nn.Module,
    texts: Any,
    *,
    reference: nn.Module | None = None,
    tokenizer: Any = None,
    window: int | None = None,
    limit: int | None = None,
    kv_cache_dtype: str = "auto",
) -> Evaluation:
    """Measure a language model's perplexity, and how far it or an embedding model is from `reference`.

    Args:
        model: A causal language model, or an embedding model. Neither it nor the reference is changed.
        texts: A string, any iterable of strings, or the path of a text or JSON Lines file. A language model also takes
            token ids: one sequence, or rows.
        reference: The float model, which may be on another device.
        tokenizer: The default is the one in the files that the model was loaded from.
        window: Tokens that the model sees at once. The default is 2048, or the model's own limit if that is lower.
        limit: Stop after so many windows, or so many texts for an embedding model.
        kv_cache_dtype: As in `Decoder`, for the model alone. With `"fp8"` the model may be its own reference.
    """
    models, fp8_kv = [model] if reference is None else [reference, model], is_fp8(kv_cache_dtype)
    _check(models, window, limit, fp8_kv)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for each in models:
            stack.enter_context(running.evaluating(each))
        logits_of: list[Callable[[Tensor], Tensor]] = [partial(running.logits, each) for each in models]
        if fp8_kv:
            logits_of[-1] = Fp8Logits(model)
        metrics = _Accumulator(stack, [] if fp8_kv else models)  # a runner does not call the model's blocks
        if running.predicts_tokens(model):
            length = _window_length(models, window)
            rows = windows.windows(texts, lambda: tokenizer or running.own_tokenizer(models[0]), length)
            for row in stack.enter_context(progress("Evaluating", limit, "window", islice(rows, limit))):
                _score_window(row, models, logits_of, metrics)
        else:
            file = windows.as_file(texts)
            lines = read_texts(file.path, **file.options) if file else windows.items(texts)
            filled = islice((line for line in windows.checked(lines) if line.strip()), limit)
            bar = stack.enter_context(progress("Evaluating", limit, "text", filled))
            _score_embeddings(bar, models, tokenizer, window, metrics)
    return metrics.result()


def _check(models: list[nn.Module], window: int | None, limit: int | None, fp8_kv: bool) -> None:
    for model in models:
        if not isinstance(model, nn.Module):
            raise TypeError(f"evaluate takes loaded models, not a {type(model).__name__}. Load it with aoquant.load.")
    if len(models) == 2 and models[0] is models[1] and not fp8_kv:
        raise ValueError(
            "the reference is the model itself, since apply_quant works in place. Load the float model a second time, "
            "or quantize copy.deepcopy(model)."
        )
    if len(set(map(running.predicts_tokens, models))) > 1:
        raise ValueError("only one of the model and the reference is a language model. Load both in the same way.")
    for name, value, minimum in (("window", window, 2), ("limit", limit, 1)):
        if value is not None and (not isinstance(value, Integral) or value < minimum):
            raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r:.60}.")


def _window_length(models: list[nn.Module], window: int | None) -> int:
    max_len = min(filter(None, map(running.context_limit, models)), default=None)
    if window and max_len and window > max_len:
        raise ValueError(f"the window is {window} tokens, and the model holds {max_len}.")
    return window or min(_DEFAULT_WINDOW, max_len or _DEFAULT_WINDOW)


class _Accumulator:
    """Each metric's samples, and the error of each block that both models have, gathered while they run in turn."""

    def __init__(self, stack: ExitStack, models: list[nn.Module]) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.weights: list[int] = []  # of the samples; empty where they are equal
        self.tokens = 0
        self.attention_mask: Tensor | None = None  # which positions of a batch are not padding
        self._expected: dict[str, Tensor] = {}
        self._errors: dict[str, Tensor] = {}
        self._counts: dict[str, int] = defaultdict(int)
        if len(models) == 2:
            reference, quantized = map(running.blocks, models)
            for name in (name for name in quantized if name in reference):
                stack.enter_context(self._hooked(name, reference[name], quantized[name]))

    @contextmanager
    def _hooked(self, name: str, reference: nn.Module, quantized: nn.Module) -> Iterator[None]:
        def states(output: Any) -> Any:
            return output[0] if isinstance(output, tuple | list) else output

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            if isinstance(states(output), Tensor):
                self._expected[name] = states(output).clone()

        def compare(module: nn.Module, inputs: Any, output: Any) -> None:
            expected, found = self._expected.pop(name, None), states(output)
            if expected is not None and expected.shape == found.shape:
                # Token by token, because a few tokens' states are so large that they would hide all the others.
                expected = expected.to(found.device, torch.float32)
                errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
                if self.attention_mask is not None and self.attention_mask.shape == errors.shape:
                    errors = errors[self.attention_mask.to(errors.device)]
                self._errors[name] = self._errors.get(name, 0) + errors.sum()
                self._counts[name] += errors.numel()

        with reference.register_forward_hook(keep), quantized.register_forward_hook(compare):
            yield

    def result(self) -> Evaluation:
        if not self.samples:
            raise ValueError("there is nothing to score: the text is empty, or is a single token.")
        figures: dict[str, Any] = {}
        errors = {}
        for name, values in self.samples.items():
            weights = self.weights or [1] * len(values)
            mean = statistics.fmean(values, weights)
            exact = torch.tensor(mean, dtype=torch.float64, device="cpu")  # math.exp raises where this gives inf
            figures[name] = exact.exp().item() if "perplexity" in name else mean
            if (count := len(values)) > 1:
                spread = math.hypot(*(weight * (value - mean) for weight, value in zip(weights, values, strict=True)))
                error = spread / sum(weights) * math.sqrt(count / (count - 1))
                errors[name] = error * figures[name] if "perplexity" in name else error
        layers = {name: total.item() / self._counts[name] for name, total in self._errors.items()}
        samples = {name: self.samples[name] for name in LABELS if name in self.samples}
        return Evaluation(**figures, tokens=self.tokens, standard_errors=errors, samples=samples, layers=layers)


def _score_window(
    token_ids: list[int], models: list[nn.Module], logits_of: list[Callable[[Tensor], Tensor]], metrics: _Accumulator
) -> None:
    ids = torch.tensor([token_ids])
    for model in models:
        running.check_ids(model, ids)
    logits = [each(ids)[0, :-1] for each in logits_of]
    if logits[0].shape != logits[-1].shape:
        raise ValueError(
            f"the reference has {logits[0].shape[-1]} tokens in its vocabulary and the model has "
            f"{logits[-1].shape[-1]}, so they cannot be compared."
        )
    device = logits[-1].device
    sums: dict[str, Any] = defaultdict(int)
    for targets, *parts in zip(*(each.split(_CHUNK_TOKENS) for each in (ids[0, 1:].to(device), *logits)), strict=True):
        *references, logprobs = (part.to(device, torch.float32).log_softmax(-1) for part in parts)
        sums["perplexity"] += nn.functional.nll_loss(logprobs, targets, reduction="sum")
        for ref in references:
            sums["reference_perplexity"] += nn.functional.nll_loss(ref, targets, reduction="sum")
            sums["kl"] += (ref - logprobs).masked_fill_(ref == -math.inf, 0).mul_(ref.exp()).sum()
            sums["top1"] += (ref.argmax(-1) == logprobs.argmax(-1)).sum()
    for name, total in sums.items():
        if "perplexity" in name and total.isnan():
            raise _not_finite(name != "perplexity", f"window {len(metrics.weights) + 1}")
        metrics.samples[name].append(total.item() / (len(token_ids) - 1))
    metrics.weights.append(len(token_ids) - 1)
    metrics.tokens += len(token_ids) - 1


def _not_finite(reference: bool, where: str) -> ValueError:
    return ValueError(
        f"the {'reference' if reference else 'model'} gave NaN or infinite values for {where}. "
        "If it is in float16, load it in bfloat16 or float32."
    )


def _score_embeddings(
    texts: Iterable[str], models: list[Any], tokenizer: Any, max_length: int | None, metrics: _Accumulator
) -> None:
    from aoquant.embedding.embedder import Embedder

    if len(models) == 1:
        raise ValueError(
            f"a {type(models[0]).__name__} does not predict the next token, so it has no perplexity. "
            "Give the float model as the reference, to compare their vectors."
        )
    reference = Embedder(models[0], tokenizer=tokenizer, max_length=max_length)
    quantized = Embedder(models[1], tokenizer=reference.tokenizer, max_length=max_length)
    for pool in _pools(iter(texts)):
        rows = reference.tokenize(pool, reference.max_length)
        order = sorted(
            (n for n, row in enumerate(rows) if len(row) > reference.pool_start), key=lambda n: -len(rows[n])
        )
        if not order:
            continue
        found = []
        for start in range(0, len(order), 16):
            batch = [rows[n] for n in order[start : start + 16]]
            metrics.attention_mask = torch.arange(len(batch[0])) < torch.tensor([[len(row)] for row in batch])
            found.append(torch.stack([torch.from_numpy(each.forward(batch)) for each in (reference, quantized)]))
        vectors = nn.functional.normalize(torch.cat(found, 1).double(), dim=2)[:, torch.tensor(order).argsort()]
        if not vectors.isfinite().all():
            raise _not_finite(not vectors[0].isfinite().all(), "some of the texts")
        metrics.tokens += sum(len(rows[n]) for n in order)
        metrics.samples["cosine"] += (vectors[0] * vectors[1]).sum(1).tolist()
        # Among a handful of texts, any ten would be the nearest.
        if count := min(_NEIGHBOURS, (len(order) - 1) // 2):
            nearest = [(each @ each.T).fill_diagonal_(-2).topk(count).indices for each in vectors]
            kept = (nearest[0].unsqueeze(2) == nearest[1].unsqueeze(1)).any(2)
            metrics.samples["neighbours"] += kept.double().mean(1).tolist()


def _pools(texts: Iterator[str]) -> Iterator[list[str]]:
    """The texts in neighbour-search pools. The last takes in the remainder, which alone would be too easy a search."""
    pool = list(islice(texts, _POOL_SIZE))
    while len(following := list(islice(texts, _POOL_SIZE))) == _POOL_SIZE:
        yield pool
        pool = following
    if pool:
        yield pool + following
