"""A model's tokenizer, and the checks on what it is given."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, AutoTokenizer

from aoquant.hub import limits, repo, text_repair
from aoquant.hub.model_config import read_config
from aoquant.utils import texts as text_files
from aoquant.utils import windows


def load_tokenizer(name: str, folder: Path, trust_remote_code: bool = False) -> Any:
    """The tokenizer of the model `name`, whose files `repo.locate` found in `folder`."""
    repo.require_config(name, folder)
    config, _ = read_config(folder, trust_remote_code, {})
    config.name_or_path = name  # transformers corrects some models' tokenizers by their hub name
    advice = "Copy its files there from the model that this one was made from."
    files = [file for file in repo.companions(folder, stages=False) if repo.is_tokenizer_file(file)]
    for file in files:
        if file.endswith(("_config.json", "_map.json", "added_tokens.json")):  # the rest are large
            limits.check_nesting(folder / file, text_files.read_config(folder / file, legacy=False))
    readable = text_repair.view(folder, ["config.json", *files])
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(readable, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises nothing narrower
        for file in files:
            if file.endswith(".json"):
                limits.read_json(folder / file)  # transformers does not say which file is broken
        if files or any(folder.glob("*token*")):
            raise ValueError(f"the tokenizer of {name} cannot be loaded: {error}") from error
        raise ValueError(f"{name} has no tokenizer. {advice}") from error
    # Without the files, transformers may also make a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError(f"{name} has no tokenizer. {advice}")
    # Some vision-language models give their template only to the processor.
    if not tokenizer.chat_template and (path := folder / "chat_template.json").is_file():
        tokenizer.chat_template = limits.read_json(path).get("chat_template")
    return tokenizer


def load_processor(folder: Path, trust_remote_code: bool = False) -> Any:
    """The processor of a model that reads images, or the reason why there is none."""
    try:
        processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # a missing library, such as torchvision, or a missing or broken file
        cause = " ".join(str(error).split()).partition(". ")[0]
        return f"the model's processor cannot be loaded ({cause[:300].rstrip('.')})"
    return processor if getattr(processor, "image_processor", None) else "the model has no image processor"


def check_texts(texts: Iterable[str], noun: str = "text") -> list[str]:
    """The texts as a checked list. A tokenizer's own error would not say which one is at fault."""
    if not windows.is_ordered(texts):
        raise TypeError(f"a list of strings is needed, not a {type(texts).__name__}.")
    return list(windows.checked(texts, noun))
