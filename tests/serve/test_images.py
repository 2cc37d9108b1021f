"""Images through a tiny Gemma 3 and its real processor, against transformers' `generate`."""

import numpy as np
import openai
import pytest
from PIL import Image

from aoquant.hub.tokenizer import load_processor
from aoquant.serve import images
from tests.engine.families import tiny
from tests.engine.media_prompts import vision_model
from tests.serve.pictures import ask, noise, save_processor, url
from tests.serve.servers import StepGate, byte_tokenizer, generating


@pytest.fixture(scope="module")
def model():
    return vision_model("gemma3_vl")


@pytest.fixture(scope="module")
def processor(model, tmp_path_factory):
    return load_processor(save_processor(model, tmp_path_factory.mktemp("processor")))


@pytest.fixture(scope="module")
def server(model, processor):
    with generating(model, processor.tokenizer, processor=processor) as server:
        yield server


def test_the_answer_is_transformers_own_and_follows_the_image(server, model, processor):
    answers = []
    for own in [noise(0)], [noise(1)], [noise(0), noise(1)]:
        inputs = processor(text=["<start>" * len(own) + "What is it?:"], images=[own], return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, -12:]
        answers.append(processor.tokenizer.decode(new, skip_special_tokens=True))
        assert ask(server, *map(url, own), max_tokens=12, n=2, temperature=0) == [answers[-1]] * 2
    assert len(set(answers)) == 3
    parts = [{"type": "input_image", "image_url": url(noise(0))}, {"type": "input_text", "text": "What is it?"}]
    assert server.respond(input=[{"role": "user", "content": parts}], max_output_tokens=12).output_text == answers[0]


def test_an_image_is_read_as_a_viewer_shows_it():
    def decoded(*given, **options):
        return np.array(images._decode(1, images._open(1, url(*given, **options))))

    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    assert (decoded(noise(0).rotate(180), exif=exif) == np.array(noise(0))).all()
    assert (decoded(Image.new("RGBA", (2, 2), (0, 0, 0, 0))) == 255).all()
    assert (decoded(Image.new("I;16", (2, 2), 257 * 100)) == 100).all()


@pytest.mark.parametrize(
    ("urls", "words"),
    [
        ([url(noise(0))] * 17, "limit is 16"),
        ([url(Image.new("1", (4096, 2049)), cut=100)] * 2, "16777216 pixels"),  # refused by their headers alone
        ([url(noise(0)), url(noise(0), cut=200)], "image 2 is damaged"),
        ([url(noise(0), "BMP")], "not a PNG"),
        (["data:image/png;base64,é"], "not a PNG"),
        (["data:image/png,abcd"], "in base64"),
    ],
    ids=range(6),
)
def test_an_image_past_a_limit_is_refused_before_the_model_runs(server, urls, words):
    with StepGate(server) as gate, pytest.raises(openai.BadRequestError, match=words):
        ask(server, *urls)
    assert not gate.steps


@pytest.mark.parametrize("text", ["<start>", "<image>"])
def test_a_placeholder_too_many_is_refused(server, text):
    with pytest.raises(openai.BadRequestError, match="these images"):
        ask(server, url(noise(0)), text=text)
    assert server.worker.engine.runner.path == "paged"


def test_a_server_that_cannot_read_images_says_why(model, processor, tmp_path):
    def refusal(model, own):
        with generating(model, processor.tokenizer, processor=own) as server:
            with pytest.raises(openai.BadRequestError) as caught:
                ask(server, url(noise(0)))
            return str(caught.value)

    assert "processor cannot be loaded" in refusal(model, load_processor(tmp_path))
    with model.model.language_model.layers[0].register_forward_hook(lambda *_: None):
        assert "only the fused and paged paths" in refusal(model, processor)


def test_a_text_model_refuses_an_image_before_its_template_sees_it():
    tokenizer = byte_tokenizer("{% for turn in messages %}{{ '>' + turn.content }}{% endfor %}")
    model = tiny.build("llama", vocab_size=len(tokenizer))
    with generating(model, tokenizer) as server, pytest.raises(openai.BadRequestError, match="takes no images"):
        ask(server, url(noise(0)))
