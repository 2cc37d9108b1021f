import pytest
import torch

from tests.engine.batches import lively
from tests.serve.scripted import scripted
from tests.serve.servers import byte_tokenizer, generating


@pytest.fixture(scope="module")
def model():
    """Its answers are random bytes, so characters are often split over tokens, or broken."""
    torch.manual_seed(0)
    return lively("llama", vocab_size=len(byte_tokenizer()), num_hidden_layers=1)


@pytest.fixture(scope="module")
def server(model):
    with generating(model) as server:
        yield server


@pytest.fixture(scope="module")
def qwen():
    with scripted() as server:
        yield server


@pytest.fixture(scope="module")
def thinker():
    with scripted(split_reasoning=True) as server:
        yield server
