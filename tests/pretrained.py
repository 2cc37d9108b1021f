"""Tiny models saved as folders, with a tokenizer and, for embedding models, sentence-transformers files."""

import json
import string

import tokenizers
import transformers

from tests.tiny_models import tiny

CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def letter_tokenizer(template="$A", **options):
    """A token for each character. `template` may put <s> and </s> around the text, which is $A."""
    # Byte-level, with Ġ for the space, because transformers rebuilds a Qwen tokenizer that way whatever was saved.
    symbols = ["<pad>", "<s>", "</s>", "Ġ", *string.ascii_letters, *string.digits, *string.punctuation]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("<s>", 1), ("</s>", 2)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **(special | options))


def write_json(path, data):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(data))


def language_model(folder, family="llama", chat_template=CHAT_TEMPLATE, **config):
    tiny(family, **config).save_pretrained(folder)
    letter_tokenizer("<s> $A", chat_template=chat_template).save_pretrained(folder)
    return folder


def embedding_model(folder, family="bert", pooling=None, after=("Normalize",), template="<s> $A </s>", **tokenizer):
    """In the layout of most published models. The modules in `after` still need their own files."""
    model = tiny(family)
    model.base_model.save_pretrained(folder)
    if family.startswith("qwen"):
        # As Qwen's own embedding models are: the config names the causal model, and the file has no head.
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
    letter_tokenizer(template, **tokenizer).save_pretrained(folder)
    kinds = ["Transformer", "Pooling", *after]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    pooling = pooling or {"pooling_mode_mean_tokens": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 128} | pooling)
    return folder
