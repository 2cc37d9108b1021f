"""Tiny models and tokenizers to write as GGUF."""

import json
from functools import cache

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.engine.families import tiny

VOCABULARY = 416
TEXT = (
    "It's 12345 steps to the mill, and we'll say that they've   counted   them twice.\n\n"
    "\tThe naïve miller paid €7.50 for 2024's flour; 小麦 costs more, and so does नमस्ते bread!\n"
    "def total(steps):\n    return sum(step for step in steps) / 1000"
)
TEMPLATE = "{% for message in messages %}<|turn|>{{ message.content }}{% endfor %}"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CLASSES = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3_5": "Qwen3_5Tokenizer"}
TOKENIZERS = [*_CLASSES, "llama3", "tekken", "llama2", "gemma"]

# What llama.cpp needs of the tiny configs, where they try options that it lacks
_EVEN = {"mlp_only_layers": []}
_GEMMA = {"query_pre_attn_scalar": 32}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "qwen2": {"use_sliding_window": False},
    "qwen2_moe": {},
    "qwen3": {},
    "qwen3_moe": _EVEN,
    "qwen3_next": _EVEN | {"linear_value_head_dim": 32},
    "qwen3_5": {},
    "qwen3_5_moe_vl": {"linear_key_head_dim": 32},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "gemma3_vl": _GEMMA,
    "gemma4": {},
    "gemma4_moe": {},
    "gemma4_edge": {
        "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention", "full_attention"]
    },
    "gemma4_unified_vl": {},
}


def model(name, **overrides):
    sizes = {"vocab_size": VOCABULARY} | ({"vocab_size_per_layer_input": VOCABULARY} if "edge" in name else {})
    return tiny.build(name, steady=True, **sizes | MODELS.get(name, {}) | overrides)


@cache
def _trained(byte_level):
    """Merges that cross words, so that it shows where a text is split."""
    learner = Tokenizer(models.BPE())
    splitter = pre_tokenizers.ByteLevel(False, use_regex=False)
    learner.pre_tokenizer = splitter if byte_level else pre_tokenizers.Metaspace(split=False)
    first = [] if byte_level else ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    options = {"initial_alphabet": splitter.alphabet() * byte_level, "special_tokens": first, "max_token_length": 5}
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 24, show_progress=False, **options)
    learner.train_from_iterator(TEXT.replace("€", "").split("\n") * 2 + ["\n"], trainer)
    learned = json.loads(learner.to_str())["model"]
    vocab = learned["vocab"]
    if byte_level:
        return vocab, [tuple(pair) for pair in learned["merges"]]
    # As for a SentencePiece model, every way to make a token is a merge.
    pairs = [(token[:at], token[at:]) for token in sorted(vocab, key=vocab.get) for at in range(1, len(token))]
    return vocab, [pair for pair in pairs if {*pair} <= vocab.keys()]


def tokenizer(kind="qwen2"):
    vocab, merges = _trained(kind not in ("llama2", "gemma"))
    if kind in _CLASSES:
        made = getattr(transformers, _CLASSES[kind])(vocab=dict(vocab), merges=merges)
    elif kind in ("llama2", "gemma"):
        make = transformers.LlamaTokenizer if kind == "llama2" else transformers.GemmaTokenizer
        made = make(vocab=dict(vocab), merges=merges, bos_token="<s>", eos_token="</s>", add_bos_token=True)
    else:
        inner = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
        split = pre_tokenizers.Split(Regex(_TEKKEN if kind == "tekken" else TikTokenConverter().pattern), "isolated")
        inner.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        inner.add_special_tokens(["<s>", "</s>"])
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(vocab))])
        inner.decoder = decoders.ByteLevel()
        made = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    made.add_tokens(["<|turn|>"], special_tokens=True)
    made.add_tokens(["<think>"])
    made.chat_template = TEMPLATE
    return made
