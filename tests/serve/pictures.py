"""A real processor for the tiny Gemma 3, and images to send it."""

import base64
import io

import numpy as np
import tokenizers
import transformers
from PIL import Image

from tests.engine.families.tiny import IMAGE, IMAGE_END, IMAGE_START

TEMPLATE = (
    "{% for turn in messages %}{% if turn.content is string %}{{ turn.content }}{% else %}"
    "{% for part in turn.content %}{{ '<start>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}{% endfor %}:"
)


def save_processor(model, folder, template=TEMPLATE):
    named = {0: "<pad>", 1: "</s>", 10: "\n", IMAGE: "<image>", IMAGE_START: "<start>", IMAGE_END: "<end>"}
    size = model.config.text_config.vocab_size
    symbols = {named.get(id, chr(id) if 31 < id < 127 else chr(0x400 + id)): id for id in range(size)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(symbols, []))
    backend.decoder = tokenizers.decoders.Fuse()
    extra = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", extra_special_tokens=extra, chat_template=template
    )
    pixels = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    transformers.Gemma3Processor(pixels, tokenizer, template, image_seq_length=4).save_pretrained(folder)
    return folder


def noise(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 20, 3), np.uint8))


def url(image, format="PNG", cut=None, **options):
    image.save(file := io.BytesIO(), format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()[:cut]).decode()}"


def ask(server, *urls, text="What is it?", **options):
    parts = [{"type": "image_url", "image_url": {"url": each, "detail": "auto"}} for each in urls]
    reply = server.chat(messages=[{"role": "user", "content": [*parts, {"type": "text", "text": text}]}], **options)
    return [choice.message.content for choice in reply.choices]
