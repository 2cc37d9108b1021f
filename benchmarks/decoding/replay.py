"""A peer at its best: transformers' own attention, MLP and norms, compiled, captured as one graph and replayed.

One block is compiled and serves for all, which takes seconds where a whole model takes minutes. It ends with the next
block's norm, so each residual sum is still fused into the norm that reads it. The cache is no longer than the case, its
shape is static, and the token is a plain argmax. This fits the families whose blocks are laid out as Llama's are.
"""

import torch

from aoquant.engine import graphs

_MASKED = -30000.0  # finite, since some attention kernels make NaN of a tile that is all minus infinity


class _Cache:
    """One block's keys and values, as its attention calls for them."""

    def __init__(self, keys, values, columns):
        self.keys, self.values, self.columns = keys, values, columns

    def update(self, keys, values, *args, **kwargs):
        self.keys.index_copy_(2, self.columns, keys)
        self.values.index_copy_(2, self.columns, values)
        return (self.keys, self.values) if len(self.columns) == 1 else (keys, values)


def _embed(table, norm, rotary, ids, column, span):
    """A prompt needs no mask, which leaves it the causal kernel."""
    hidden, columns = table(ids), column + torch.arange(ids.shape[1], device=ids.device)
    mask = None
    if ids.shape[1] == 1:
        later = torch.arange(span, device=ids.device) > column
        mask = hidden.new_zeros(len(ids), 1, 1, span).masked_fill(later, _MASKED)
    return hidden, norm(hidden), (columns, rotary(hidden, columns[None]), mask)


def _block(layer, next_norm, hidden, normed, places, keys, values):
    columns, turns, mask = places
    cache = _Cache(keys, values, columns)  # passed by position, since its keyword changes with transformers' version
    hidden = hidden + layer.self_attn(normed, turns, mask, cache)[0]
    hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
    return hidden, next_norm(hidden)


def _pick(head, normed, tokens, last, column):
    chosen, after = head(normed[:, -1]).argmax(-1, keepdim=True), column + normed.shape[1]
    tokens.index_copy_(1, after, chosen)
    last.copy_(chosen)
    column.copy_(after)


_PARTS = _embed, _block, _pick


class Replay:
    """Greedy tokens after these prompts. If `count` is 1, a step is the prefill; otherwise it is one more token."""

    def __init__(self, model, ids, count, *, compile, capture, tune):
        self._model, self._ids, (batch, length) = model, ids, ids.shape
        self.tokens = torch.cat([ids, ids.new_zeros(batch, count)], 1)
        self._last, self._column = ids.new_zeros(batch, 1), ids.new_zeros(1)
        self._span = -(-(length + count) // 16) * 16  # attention kernels want aligned masks
        shape = batch, model.config.num_key_value_heads, self._span, model.model.layers[0].self_attn.head_dim
        self._caches = [[ids.new_zeros(shape, dtype=model.dtype) for _ in "kv"] for _ in model.model.layers]

        options = {"coordinate_descent_tuning": True} if tune and count > 1 and ids.is_cuda else None
        parts = [torch.compile(p, fullgraph=True, dynamic=False, options=options) if compile else p for p in _PARTS]
        choose_experts(model, "grouped_mm")
        if count > 1:
            self._prefill(_PARTS)
            # Indexing is the fastest for one token, and only float experts allow it.
            if batch == 1 and all(type(p) is torch.nn.Parameter for p in model.parameters() if p.ndim == 3):
                choose_experts(model, "batched_mm")
        self.step = (lambda: self._run(parts, self._last)) if count > 1 else (lambda: self._prefill(parts))
        if capture:
            self.step = graphs.capture(self.step, lambda _: None, ids.device, None).replay

    def rewind(self):
        """Go back to just after the first new token, and forget the later ones."""
        length = self._ids.shape[1]
        self._column.fill_(length)
        self._last.copy_(self.tokens[:, length : length + 1])
        self.tokens[:, length + 1 :] = 0

    def _prefill(self, parts):
        self._column.zero_()
        self._run(parts, self._ids)

    def _run(self, parts, ids):
        (embed, block, pick), body = parts, self._model.model
        first, *norms = *(layer.input_layernorm for layer in body.layers), body.norm
        hidden, normed, places = embed(body.embed_tokens, first, body.rotary_emb, ids, self._column, self._span)
        for layer, norm, cache in zip(body.layers, norms, self._caches, strict=True):
            hidden, normed = block(layer, norm, hidden, normed, places, *cache)
        pick(self._model.lm_head, normed, self.tokens, self._last, self._column)


def has_experts(model):
    return hasattr(model.model.layers[0].mlp, "experts")


def choose_experts(model, implementation):
    if has_experts(model):
        model.config._experts_implementation_internal = implementation
