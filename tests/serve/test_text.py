import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from aoquant.serve.text import TextStream
from tests.serve.servers import byte_tokenizer, encode

quick = settings(max_examples=60, derandomize=True, deadline=None)


def piece_tokenizer():
    """As Llama 2's: a word's token holds the space before it, and what has no token is spelled in bytes."""
    symbols = ["<s>", "▁", "▁a", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({symbol: n for n, symbol in enumerate(symbols)}, [("▁", "a")], byte_fallback=True)
    backend, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")


def pieces(stream, tokens):
    return [*(stream.add(token) for token in tokens if not stream.stopped), stream.rest()]


def test_a_character_is_sent_once_it_is_whole():
    assert pieces(TextStream(byte_tokenizer()), encode("aé😀")) == ["a", "", "é", "", "", "", "😀", ""]
    assert pieces(TextStream(byte_tokenizer()), encode("a😀")[:-1]) == ["a", "", "", "", "\ufffd"]


def test_a_tokenizers_own_way_of_decoding_is_followed():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def _decode(self, *args, **options):
            return super()._decode(*args, **options).upper()

    tokenizer = Shouting(tokenizer_object=byte_tokenizer().backend_tokenizer)
    assert pieces(TextStream(tokenizer), encode("ab")) == ["A", "B", ""]


def test_only_what_may_start_a_stop_string_is_held_back():
    stream = TextStream(byte_tokenizer(), ["abc"])
    assert pieces(stream, encode("xabaabcy")) == ["x", "", "", "ab", "a", "", "", ""] and stream.stopped
    stream = TextStream(byte_tokenizer(), ["abc"])
    assert pieces(stream, encode("xab")) == ["x", "", "", "ab"] and not stream.stopped


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), piece_tokenizer()], ids=["bytes", "pieces"])
@quick
@given(
    st.sampled_from(["b", "b語語"]),
    st.lists(st.sampled_from([*"ab  é語😀\n", "<s>"])).map("".join),
    st.lists(st.text("ab 語", min_size=2, max_size=2), max_size=2),
)
def test_the_pieces_add_up_to_what_follows_the_prompt(tokenizer, prompt, text, stops):
    context, whole = (tokenizer(each, add_special_tokens=False)["input_ids"] for each in (prompt, prompt + text))
    text = text.replace("<s>", "")
    end = min((text.index(stop) for stop in stops if stop in text), default=None)
    stream = TextStream(tokenizer, stops, context)
    assert "".join(pieces(stream, whole[len(context) :])) == text[:end] and stream.stopped == (end is not None)


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), piece_tokenizer()], ids=["bytes", "pieces"])
@pytest.mark.parametrize("prompt", ["b", "b語語", "b\ufffd"])
@pytest.mark.parametrize("text", ["😀", "😀 a", "😀語é b"])
@pytest.mark.parametrize("cut", [0, 1, 2, 3])
def test_a_character_that_the_prompt_begins_is_sent_whole(tokenizer, prompt, text, cut):
    context, whole = (tokenizer(each, add_special_tokens=False)["input_ids"] for each in (prompt, prompt + text))
    end = len(context) + cut
    assert "".join(pieces(TextStream(tokenizer, context=whole[:end]), whole[end:])) == text


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), piece_tokenizer()], ids=["bytes", "pieces"])
@pytest.mark.parametrize("text", ["", "ab"])
def test_a_character_that_is_never_finished_stays_the_prompts(tokenizer, text):
    context, whole = (tokenizer(each, add_special_tokens=False)["input_ids"] for each in ("b語😀", f"b語😀{text}"))
    assert "".join(pieces(TextStream(tokenizer, context=context[:-1]), whole[len(context) :])) == text


@quick
@given(st.lists(st.integers(0, 258)))
def test_broken_bytes_read_as_they_do_all_at_once(tokens):
    expected = byte_tokenizer().decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert "".join(pieces(TextStream(byte_tokenizer()), tokens)) == expected
