"""The intake: a request's body as answers for the engine, with all that can be checked before the model runs."""

from __future__ import annotations

import threading
import warnings
from dataclasses import replace
from typing import Any

from aoquant.engine import causal, media, settings
from aoquant.engine.chat import end_tokens
from aoquant.engine.request import Request, Sampling
from aoquant.serve import bodies
from aoquant.serve.answer import Answer, Echo
from aoquant.serve.chat_format import ChatFormat
from aoquant.serve.conversation import prompt_text
from aoquant.serve.errors import ApiError, too_long
from aoquant.serve.grammars import Grammars, Reasoning
from aoquant.serve.images import Images
from aoquant.serve.masks import Grammar, RequestGrammar
from aoquant.serve.parsing import MessageStream
from aoquant.serve.text import TextStream
from aoquant.serve.vocabulary import Vocabulary
from aoquant.serve.worker import Job, check_ids

MAX_LOGPROBS = 1_000_000  # that one reply may hold
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
_LONG_TOKEN = 16  # characters; few texts average more
_AS_IN_TRANSFORMERS = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
_Body = bodies.Chat | bodies.Completion


class Intake:
    """The intake of one model, for any thread. `processor` reads its images, or is the reason why none does."""

    def __init__(self, model: Any, tokenizer: Any, max_length: int, processor: Any, split_reasoning: bool) -> None:
        self._tokenizer, self._encoding = tokenizer, threading.Lock()  # it encodes for one thread at a time
        self._max_length, self._vocab_size = max_length, causal.vocabulary(model)
        self._eos_token_ids = frozenset(end_tokens(model, tokenizer))
        self._special = {str(token): id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._defaults = _defaults(model, max_length)
        tokenizer("")  # the first call resets what the tokenizer's file says, which must not happen beside a decode
        self._format, self._split_reasoning = ChatFormat(tokenizer), split_reasoning
        if split_reasoning and "reasoning" not in self._format.fields:
            raise ValueError("this model has no known markers around its reasoning. Leave --split-reasoning out.")
        head = model.get_output_embeddings()
        self._num_logits = min(self._vocab_size, head.weight.shape[0]) if head is not None else self._vocab_size
        ends = [token for token in self._eos_token_ids if 0 <= token < self._num_logits]
        self._vocabulary = Vocabulary(tokenizer, self._vocab_size, ends)
        exact = None if self._vocabulary.why_no_grammars else self._vocabulary.exact
        self._grammars = Grammars(exact, tokenizer.get_added_vocab()) if exact else None
        if "pixel_values" not in media.input_names(model):
            processor = f"the engine knows no vision tower in a {type(model).__name__}"
        self._images = processor if isinstance(processor, str) else Images(processor)

    def answers(self, job: Job, body: _Body) -> tuple[list[Answer], int]:
        """An answer for each choice, and how many tokens the prompts have."""
        check_ids(list(body.logit_bias), self._num_logits, "logit_bias")
        check_ids(body.stop_token_ids, self._num_logits, "stop_token_ids")
        answers = self._chat(job, body) if isinstance(body, bodies.Chat) else self._completions(job, body)
        if body.num_logprobs is not None:
            own = [each.request.max_new_tokens + len(each.tokens) * bool(each.echo) for each in answers]
            if (count := sum(own) * (1 + body.num_logprobs)) > MAX_LOGPROBS:
                message = f"the reply could hold {count} log-probabilities, and the limit is {MAX_LOGPROBS}."
                raise ApiError(400, f"{message} Lower max_tokens, or ask for fewer at once.", "logprobs")
        return answers, sum(len(each.tokens) for each in answers if each.counts_prompt)

    def _chat(self, job: Job, body: bodies.Chat) -> list[Answer]:
        images = self._images_for(body)  # first, since a text model's template fails obscurely at an image
        prompt, markers = prompt_text(body, self._tokenizer, self._format), self._format.markers
        reasoning = None
        if body.is_constrained and markers and not markers.closed_in(prompt):
            if self._split_reasoning:
                reasoning = Reasoning(markers, markers.open_in(prompt))
            elif markers.open_in(prompt):
                prompt += f"{markers.close}\n\n"  # reasoning in the content would keep it from being JSON
        ids = self._encode(prompt, "messages", add_special_tokens=False)
        urls = [url for message in body.messages for url in message.images]
        pictures = images.process(prompt, urls) if images else None
        if pictures:
            ids = self._encode(pictures.ids, "messages", add_special_tokens=False)
        answers, is_parsed = [], MessageStream.is_needed(body, self._split_reasoning)
        closing = self._grammars.special_token(reasoning.markers.close) if reasoning and self._grammars else None
        grammar = self._grammar(body, reasoning).for_request(body.n) if body.is_constrained else None
        for choice, request in enumerate(self._requests(body, ids, "messages", grammar)):
            text = TextStream(self._tokenizer, _stop_strings(body), keep_special=is_parsed)
            answer = Answer(job, choice, request.tokens, request, text, self._vocabulary, counts_prompt=not choice)
            if is_parsed:
                answer.message = MessageStream(self._format, body, prompt, self._split_reasoning, closing)
            answer.pictures, answer.is_chat = pictures, True
            answers.append(answer)
        return answers

    def _completions(self, job: Job, body: bodies.Completion) -> list[Answer]:
        if len(body.prompt) * body.n > bodies.MAX_CHOICES:
            message = f"{len(body.prompt)} prompts with n={body.n} make over {bodies.MAX_CHOICES} choices."
            raise ApiError(400, f"{message} Send fewer at once.", "prompt")
        answers: list[Answer] = []
        grammar = self._grammar(body, None).for_request(len(body.prompt) * body.n) if body.is_constrained else None
        for prompt in body.prompt:
            ids, echo = self._encode(prompt, "prompt", add_special_tokens=True), None
            if body.echo:
                given = prompt if isinstance(prompt, str) else self._vocabulary.text(ids)
                offsets = [] if body.num_logprobs is None else self._vocabulary.offsets(ids, given)
                echo = Echo(given, offsets, is_all=body.max_tokens == 0)
            for choice, request in enumerate(self._requests(body, ids, "prompt", grammar)):
                text = TextStream(self._tokenizer, _stop_strings(body), ids)
                answers.append(Answer(job, len(answers), request.tokens, request, text, self._vocabulary, not choice))
                answers[-1].echo = echo
        return answers

    def _images_for(self, body: bodies.Chat) -> Images | None:
        if not any(message.images for message in body.messages):
            return None
        if isinstance(self._images, str):
            raise ApiError(400, f"this server takes no images, since {self._images}.", "messages")
        return self._images

    def _encode(self, prompt: str | list[int], param: str, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            # Megabytes take seconds to tokenize, and their start is enough to tell that they are too long.
            for text in dict.fromkeys([prompt[: _LONG_TOKEN * self._max_length], prompt]):
                with self._encoding:
                    ids = self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
                if text != prompt and len(ids) > self._max_length + _LONG_TOKEN:
                    raise too_long(f"the prompt has far more than this server's {self._max_length} tokens.", param)
            prompt = ids
        if not prompt:
            raise ApiError(400, "the prompt is empty.", param)
        check_ids(prompt, self._vocab_size, param)
        return prompt

    def _requests(self, body: _Body, prompt: list[int], param: str, grammar: RequestGrammar | None) -> list[Request]:
        wanted = self._settings(body, len(prompt), param)
        sampling = replace(
            wanted.sampling,
            frequency_penalty=body.frequency_penalty,
            presence_penalty=body.presence_penalty,
            logit_bias=tuple(body.logit_bias.items()),
            grammar=grammar,
            logprobs=body.num_logprobs,
            scores_prompt=isinstance(body, bodies.Completion) and body.echo and body.num_logprobs is not None,
        )
        # A special token leaves no text for its stop string to match.
        ends = {*body.stop_token_ids, *(self._special[stop] for stop in _stop_strings(body) if stop in self._special)}
        ends |= set() if body.ignore_eos else self._eos_token_ids
        return [
            Request(list(prompt), wanted.max_new_tokens, own, frozenset(ends), wanted.min_new_tokens)
            for own in _seeded(sampling, body)
        ]

    def _settings(self, body: _Body, length: int, param: str) -> settings.Settings:
        max_tokens = getattr(body, "max_completion_tokens", None) or body.max_tokens
        if length + (max_tokens or 1) > self._max_length:
            raise too_long(
                f"the prompt's {length} tokens and {max_tokens or 1!s:.30} new exceed this server's "
                f"{self._max_length}. Shorten the prompt{', or lower max_tokens' * bool(max_tokens)}.",
                param,
            )
        if max_tokens is None and isinstance(body, bodies.Completion):
            max_tokens = min(_COMPLETION_TOKENS, self._max_length - length)
        asked = body.model_dump(include=_AS_IN_TRANSFORMERS, exclude_none=True)
        asked |= {} if max_tokens is None else {"max_new_tokens": max_tokens or 1}  # an echo alone drops its token
        asked |= {"do_sample": True} if body.n > 1 else {}
        if body.is_constrained or body.min_tokens is not None:
            asked["min_new_tokens"] = body.min_tokens or 0
        wanted = settings.resolve(settings.merge(self._defaults, asked), length, self._max_length)
        if (body.min_tokens or 0) > wanted.max_new_tokens:
            message = f"min_tokens is more than the {wanted.max_new_tokens} that the answer may have. Raise max_tokens."
            raise ApiError(400, message, "min_tokens")
        return wanted

    def _grammar(self, body: _Body, reasoning: Reasoning | None) -> Grammar:
        forced, offered = (body.forced, body.offered) if isinstance(body, bodies.Chat) else ([], [])
        if self._grammars is None:
            message = f"this server cannot force JSON or a call, since {self._vocabulary.why_no_grammars}."
            raise ApiError(400, message, "tool_choice" if forced else "response_format")
        if forced:
            return self._grammars.of_calls(forced, reasoning)
        if offered and self._format.call_token is None:
            message = "this model's calls start with no token of their own, so a response_format would rule them out."
            raise ApiError(400, f"{message} Leave out the one or the other.", "response_format")
        schema = body.response_format.wanted_schema or {}
        return self._grammars.of_schema(schema, reasoning, self._format.call_token if offered else None)


def _defaults(model: Any, max_length: int) -> dict[str, Any]:
    config = vars(model.generation_config)
    if lacking := settings.unsupported(config):
        warnings.warn(f"the model's generation config sets {', '.join(lacking)}, which the server lacks.", stacklevel=4)
    # OpenAI's API has no top-k, so transformers' default of 50 would be a surprise.
    defaults = config | dict.fromkeys(lacking) | {"top_k": config.get("top_k") or 0}
    settings.resolve(settings.merge(defaults, {}), 1, max_length)  # a bad value fails here, and not in each request
    return defaults


def _stop_strings(body: _Body) -> list[str]:
    """None may cut JSON short. Some agents send theirs with every request."""
    return [] if body.is_constrained else body.stop


def _seeded(sampling: Sampling, body: _Body) -> list[Sampling]:
    seeds = [None if body.seed is None else hash((body.seed % 2**64, choice)) for choice in range(body.n)]
    return [replace(sampling, seed=seed) for seed in seeds]
